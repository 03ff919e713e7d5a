"""FlexAttention's functions and masks in each target's kernel, run with NumPy and held against torch."""

# ruff: noqa: E501 (a case to a line)

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from compat.support import traced_for, with_numpy
from compat.test_flex import CALLS, call, causal, plainly
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, noop_mask
from torch.testing import assert_close

import torch_pallas as tp
from torch_pallas.compat import flex_attention
from torch_pallas.compat.attention.mods import Bound, evaluator, steps_of
from torch_pallas.compat.attention.tracing import trace

TABLE, ROWS = torch.arange(24.0).reshape(2, 3, 4), torch.tensor([[1.0, 2], [4, -1], [0, 3]])
SCORES = {
    "choices": lambda s, q: torch.where(q > 0, s, 2) + s.where(q < 1, -s) + s.masked_fill(q == 1, 5),
    "keywords": lambda s, q: torch.where(condition=q > 0, input=s, other=1.5) + torch.exp(input=s),
    "quotients": lambda s, q: q / 2 + q // 2 + q.div(2, rounding_mode="trunc") + s.div(0.75, rounding_mode="trunc"),
    "remainders": lambda s, q: q % 3 + torch.fmod(q, 3) + s.div(0.75, rounding_mode="floor") + 7 % (q * q + 1),
    "reflected": lambda s, q: 1 - s + 2 / (s + 9) + 2**s + (1 << q.abs()) + torch.rsub(s, 3) + (s + 9).reciprocal(),
    "powers": lambda s, q: s**2 + q**3 + s**4 + s**1 + s.abs() ** 2.5 + q.abs() ** 5 + s.square() + (q**2.0 > 3),
    "limits": lambda s, q: s.clamp(-1, 0.5) + s.clamp_min(0.5) + 2 * s.clamp_max(-1) + torch.max(s, -s) + q.minimum(-q),
    "activations": lambda s, q: F.relu(s) + 2 * F.leaky_relu(s, 0.3) + 3 * F.hardtanh(s) + F.silu(s) + F.logsigmoid(s),
    "gelu": lambda s, q: F.gelu(s) + 100 * (F.gelu(s, approximate="tanh") - s),
    "softplus": lambda s, q: F.softplus(s) + F.softplus(s, 2.0, 1.0),
    "weighted": lambda s, q: s.lerp(s * s, 0.25) + torch.add(s, q, alpha=3) + s.sub(q, alpha=0.5),
    "rounding": lambda s, q: s.floor() + 2 * s.ceil() + 4 * s.round() + 8 * s.trunc() + q.floor() + q.exp(),
    "types": lambda s, q: (q * 0.5).int() + s.to(torch.int16) + s.type_as(q) + (q > 0) * 2.5 + ((q > 0) + 2) + (q + True),
    "logic": lambda s, q: torch.logical_and(q, s) + 2 * q.logical_not() + 4 * ((q > 0) ^ (s > 1)) + (~q & 6 | 1),
    "fills": lambda s, q: s.new_full((), 2.5) + q.new_ones(1) + torch.zeros_like(s) + torch.full_like(q, 3) * s,
}  # fmt: skip


@pytest.mark.parametrize("name", SCORES)
def test_each_operation_means_what_it_does_in_torch(name):
    s, q = torch.arange(-4, 5) / 2, torch.arange(-4, 5, dtype=torch.int32)
    steps = steps_of(trace(lambda s, b, h, q, kv: SCORES[name](s, q), s.device, s.dtype))
    run = lambda s, q: evaluator(steps, lambda n, _: {"score": s, "query": q}[steps[n].name])(len(steps) - 1)
    assert_close(with_numpy(run, "cpu", s, q), SCORES[name](s, q).float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "load",
    [
        lambda b, h, q, kv: TABLE[b, q, kv],
        lambda b, h, q, kv: TABLE[b][q][kv] + TABLE[1, q, 2],
        lambda b, h, q, kv: TABLE[..., kv][b, q] + TABLE[b, ..., kv][q] + TABLE[:, 1:, kv][h, 0],
        lambda b, h, q, kv: TABLE[h, kv // 2, q] + TABLE[h, q, q] + TABLE[b, -1 - q, 0],
        lambda b, h, q, kv: (ROWS[q] - ROWS[kv % 3]).square().sum() + (ROWS[q] * ROWS[0]).mean() + ROWS[q].amax(),
        lambda b, h, q, kv: (ROWS[q] > 1).sum() + (ROWS[q] > 0).all() + (ROWS[h] + 1)[1] + ROWS[:, :1][q] * ROWS[0, :1],
    ],
)  # fmt: skip
def test_each_way_to_index_a_tensor(load):
    shape = 2, 2, 3, 4
    places = torch.cartesian_prod(*map(torch.arange, shape))
    expected = torch.stack([load(*at).reshape(()) for at in places]).reshape(shape)
    mod = trace(lambda s, *at: load(*at), TABLE.device, torch.float32)
    everywhere = lambda mod: jnp.broadcast_to(Bound(mod, shape).everywhere(-1), shape)
    assert_close(with_numpy(everywhere, "cpu", mod), expected)


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda b, h, q, kv: q + kv, "returns torch.int32"),
        (lambda b, h, q, kv: q > "a", "uses 'a' as a number"),
        (lambda b, h, q, kv: q > TABLE, r"shape \[2, 3, 4\]"),
        (lambda b, h, q, kv: q > TABLE[b], r"shape \[3, 4\]"),
        (lambda b, h, q, kv: ROWS[q, 0, 0] > 0, "too many indices"),
        (lambda b, h, q, kv: ROWS[q / 2, 0] > 0, "not an integer"),
        (lambda b, h, q, kv: (ROWS[q] + TABLE[b, q]).sum() > 0, "different lengths"),
        (lambda b, h, q, kv: q.round(decimals=1) > 0, "with `decimals`"),
        (lambda b, h, q, kv: q.new_ones(2) > 0, "only scalars"),
        (lambda b, h, q, kv: q.max() > 0, "max over a dimension"),
        (lambda b, h, q, kv: torch.neg(q, out=ROWS) > 0, "calls `neg`"),
        (lambda b, h, q, kv: ROWS.to("meta")[q, 0] > 0, "on meta"),
    ],
)
def test_what_cannot_be_translated_is_named(function, message):
    with pytest.raises(tp.UnsupportedError, match=message):
        trace(function, TABLE.device)


def attended(target, *args, **kwargs):
    args, kwargs = flex_attention.prepared(args, kwargs)
    return with_numpy(flex_attention, target, *args, **kwargs)


def by_table(index):
    return call(20, 150, (1, 1), (1, 1), lambda x, s, b, h, q, kv: s + x[index(q, kv)], captured=[lambda: torch.randn(700)])  # fmt: skip


ON_A_TPU = {
    "a diagonal": by_table(lambda q, kv: (kv - q).abs().long()),
    "a diagonal of multiples": by_table(lambda q, kv: 2 * kv + -(q * 2) + 40 + (q < kv)),
    "no diagonal": by_table(lambda q, kv: 2 * kv - q + 20),
    "no diagonal either": by_table(lambda q, kv: (q < 2 * kv) + q * kv % 7 + (kv // 2 - q // 2)),
    "by the score": call(8, 9, score=lambda x, s, *_: s + x[(s > 0).int()], captured=[lambda: torch.randn(2)]),
    "many tiles of keys": call(20, 9300, (1, 1), (1, 1), mask=lambda b, h, q, kv: (kv > 5000) & (kv % 7 != q), dim=2),
    "small blocks": call(300, 140, (1, 1), (1, 1), mask=lambda b, h, q, kv: (q // 4 + kv // 32) % 3 > 0, block=(4, 32)),
}  # fmt: skip
COARSE = call(150, 300, (2, 1), (2, 1), mask=lambda b, h, q, kv: kv < 2 * q + 20 * h, block=(256, 256))


@pytest.mark.parametrize(
    "target, case",
    [
        *(pytest.param("cpu", case, id=f"cpu {name}") for name, case in CALLS.items()),
        *(pytest.param("v5e", case, id=f"v5e {name}") for name, case in ON_A_TPU.items()),
        *(
            pytest.param("v4", CALLS[name], id=f"v4 {name}")
            for name in ("window", "relative bias", "bias by kinds")
        ),
        *(pytest.param("sm90", CALLS[name], id=f"sm90 {name}") for name in ("window", "odd blocks")),
        pytest.param("cpu", COARSE, id="blocks of several tiles"),
    ],
)
def test_attention_with_functions(target, case):
    args = case()[0]
    assert_close(attended(target, *args, return_lse=True), list(plainly(*args)), atol=1e-4, rtol=1e-4)


Q, K = torch.randn(2, 2, 40, 8), torch.randn(2, 2, 200, 8)
MASK = create_block_mask(causal, None, None, 40, 200, "cpu")


def test_a_mask_with_no_list_of_full_blocks_and_one_with_no_blocks():
    listed = BlockMask.from_kv_blocks(
        MASK.kv_num_blocks, MASK.kv_indices, mask_mod=causal, seq_lengths=(40, 200)
    )
    one = torch.ones(1, 1, 1, dtype=torch.int32)
    endless = BlockMask.from_kv_blocks(
        one, 0 * one[None], BLOCK_SIZE=2**30, mask_mod=noop_mask, seq_lengths=(1, 1)
    )
    assert_close(attended("cpu", Q, K, K, None, listed), plainly(Q, K, K, None, MASK)[0])
    assert_close(attended("cpu", Q, K, K, None, endless), plainly(Q, K, K)[0])


def test_the_statistics_that_are_asked_for():
    out, peak = attended("v5e", Q, K, K, scale=0.5, return_aux=AuxRequest(max_scores=True))
    assert_close((out, peak), (plainly(Q, K, K, scale=0.5)[0], (Q @ K.mT / 2).amax(-1)), atol=1e-5, rtol=1e-5)
    out, lse = attended("cpu", Q, K[:, :, :0], K[:, :, :0], return_lse=True)
    assert_close((out, lse), (0 * Q, torch.full(Q.shape[:3], -torch.inf)))


@pytest.mark.parametrize(
    "args, options, message",
    [
        ((Q, K[[0, 1, 1]], K[[0, 1, 1]]), {}, "must be 1 or that of `query`"),
        ((Q, K, K), {"return_lse": True, "return_aux": AuxRequest()}, "cannot both"),
        ((Q, K, K, "causal"), {}, "must be a function"),
        ((Q, K, K, None, "causal"), {}, "must be a function"),
        ((Q, K[:, :, :99], K[:, :, :99], None, MASK), {}, "created for 40 queries and 200 keys"),
        ((Q[[0, 1, 1]], K[:1], K[:1], None, create_block_mask(causal, 2, 1, 40, 200, "cpu")), {}, "batch=3 or 1"),
        ((Q, K, K, lambda s, b, h, q, kv: s + ROWS[q, 0]), {}, "at every query, and there are 40"),
    ],
)  # fmt: skip
def test_arguments_that_do_not_fit(args, options, message):
    with pytest.raises(ValueError, match=message):
        args, options = flex_attention.prepared(args, options)
        traced_for("cpu", flex_attention.__wrapped__, *args, **options)
