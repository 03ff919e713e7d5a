"""`flex_attention` against the same functions applied to the whole array of scores."""

import io

import pytest
import torch
import torch.nn.functional as F
from compat.support import cases
from judges import judged
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask
from torch.testing import assert_close

import torch_pallas as tp
from torch_pallas.compat import flex_attention
from torch_pallas.compat.attention.tracing import trace

slow = pytest.mark.slow


def causal(b, h, q, kv):
    return q >= kv


def plainly(q, k, v, score_mod=None, block_mask=None, scale=None, enable_gqa=False):
    """Return the result and the log-sum-exp. Indexing with arrays of positions does what the mods do for one."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    at = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    is_seen = torch.ones_like(scores, dtype=torch.bool) if block_mask is None else block_mask.mask_mod(*at)
    scores = scores if score_mod is None else score_mod(scores.where(is_seen, 0), *at)
    scores, is_blind = scores.where(is_seen, -torch.inf), ~is_seen.any(-1, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)
    return (scores.softmax(-1) @ v).masked_fill(is_blind, 0), scores.logsumexp(-1).masked_fill(
        is_blind[..., 0], -torch.inf
    )


def call(
    q_len=200, kv_len=200, heads=(2, 2), batch=(2, 2), score=None, mask=None, block=128, captured=(), dim=16
):
    """`score` and `mask` take the captured tensors first."""

    def make(device="cpu"):
        torch.manual_seed(0)
        qkv = [
            torch.randn(batch[n], heads[n], length, dim)
            for n, length in ((0, q_len), (1, kv_len), (1, kv_len))
        ]
        held = [x() for x in captured]
        on_cpu = None if mask is None else lambda b, h, q, kv: mask(*held, b, h, q, kv)
        blocks = on_cpu and create_block_mask(on_cpu, batch[0], heads[0], q_len, kv_len, "cpu", block).to(
            device
        )
        qkv, held = ([x.to(device).requires_grad_(x.is_floating_point()) for x in xs] for xs in (qkv, held))
        score_mod = None if score is None else lambda s, b, h, q, kv: score(*held, s, b, h, q, kv)
        return (*qkv, score_mod, blocks, None, True), [x for x in (*qkv, *held) if x.requires_grad]

    return make


def documents():
    return torch.randint(0, 40, (2, 300)).eq(0).cumsum(1)


CALLS = {
    "plain": call(50, 70),
    "causal": call(300, 300, (4, 2), mask=causal),
    "window": call(
        400, 400, (1, 1), (1, 1), mask=and_masks(causal, lambda b, h, q, kv: q - kv < 70), block=64
    ),
    "alibi": call(
        score=lambda slopes, s, b, h, q, kv: s + slopes[h] * (kv - q) / 50, captured=[lambda: torch.rand(2)]
    ),
    "computed slopes": call(score=lambda s, b, h, q, kv: s - torch.exp2(-(h + 1) * 4.0) * (q - kv).abs()),
    "soft cap": call(score=lambda s, b, h, q, kv: 2 * torch.tanh(s / 2), mask=causal),
    "documents": call(
        300, 300, mask=lambda ids, b, h, q, kv: (ids[b, q] == ids[b, kv]) & (q >= kv), captured=[documents]
    ),
    "dense bias": call(
        score=lambda x, s, b, h, q, kv: s + x[h, q, kv], captured=[lambda: torch.randn(2, 200, 200)]
    ),
    "relative bias": call(
        score=lambda x, s, b, h, q, kv: s + x[q - kv + 199, h], captured=[lambda: torch.randn(399, 2)]
    ),
    "bias by kinds": call(
        score=lambda x, kinds, s, b, h, q, kv: s * x[kinds[q], kinds[kv]],
        captured=[lambda: torch.randn(3, 3), lambda: torch.randint(-3, 3, (200,))],
    ),
    "undefined where hidden": call(score=lambda s, b, h, q, kv: s * torch.log(q - kv + 2.0) / 4, mask=causal),
    "blind queries": call(mask=lambda b, h, q, kv: (q > 150) & (kv % (h + 2) == 0)),
    "odd blocks": call(150, 260, mask=lambda b, h, q, kv: q + 60 >= kv, block=(20, 50)),
    "decoding": call(
        1,
        300,
        (4, 1),
        (2, 1),
        mask=lambda at, b, h, q, kv: q + at >= kv,
        captured=[lambda: torch.tensor(140)],
    ),
}


def outcome(function, make, device="cpu"):
    args, leaves = make(device)
    out, lse = function(*args)
    weights = [
        torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).to(device) for x in (out, lse)
    ]
    return [x.cpu() for x in (out, lse, *torch.autograd.grad((out, lse), leaves, weights))]


def ours(*args):
    return flex_attention(*args, return_lse=True)


@cases(CALLS, quick={("documents", "cpu"), ("odd blocks", "v5e"), ("decoding", "sm90")})
def test_results_and_gradients(case, place):
    expected, args = outcome(plainly, case), case()[0]
    with tp.simulate(place):
        assert_close(outcome(ours, case), expected, atol=2e-4, rtol=1e-4)
        with torch.no_grad():
            assert_close(ours(*args), expected[:2], atol=1e-4, rtol=1e-4)
    for backward in (False, True) if place != "cpu" else ():
        judged(tp.lower(flex_attention, args, target=place, backward=backward))


@slow
@pytest.mark.parametrize("name", ["documents", "alibi", "relative bias", "decoding"])
def test_on_a_device_and_compiled(name, device, compiled):
    expected = outcome(plainly, CALLS[name])
    for function in (ours, compiled(ours, backend="aot_eager" if device == "cpu" else "openxla")):
        assert_close(outcome(function, CALLS[name], device), expected, atol=2e-4, rtol=1e-4)


def test_functions_that_are_made_in_compiled_code_capture_its_tensors(compiled):
    def layer(attend, x, weight):
        bias = x @ weight
        return attend(x, x, x, lambda s, b, h, q, kv: torch.where(q >= kv, s - bias[b, h, kv], -9))

    x, weight = torch.randn(1, 2, 20, 16), torch.randn(16, requires_grad=True)
    outs = compiled(layer, backend="aot_eager")(flex_attention, x, weight), layer(plainly, x, weight)[0]
    assert_close(
        *((out, torch.autograd.grad(out.square().sum(), weight)) for out in outs), atol=1e-4, rtol=1e-4
    )


@slow
def test_one_graph_serves_every_length(compiled):
    graphs = []
    attend = compiled(
        lambda q: flex_attention(q, q, q, lambda s, b, h, q, kv: s + q),
        backend=lambda graph, _: graphs.append(graph) or graph,
        dynamic=True,
    )
    assert [attend(torch.empty(2, 4, n, 16, device="meta")).shape[2] for n in (20, 131)] == [20, 131]
    assert len(graphs) == 1


@slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_module_is_saved_and_loaded(strict):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.slopes = torch.nn.Parameter(torch.rand(2))

        def forward(self, x):
            return flex_attention(x, x, x, lambda s, b, h, q, kv: s + self.slopes[h] * (kv - q))

    layer, x, file = Layer(), torch.randn(1, 2, 20, 16), io.BytesIO()
    torch.export.save(torch.export.export(layer, (x,), strict=strict), file)
    file.seek(0)
    assert_close(torch.export.load(file).module()(x), layer(x))


@pytest.mark.parametrize("place", ["cpu", pytest.param("v5e", marks=slow), pytest.param("sm90", marks=slow)])
def test_each_block_keeps_its_meaning(place):
    """Block 0 is full though the function hides some of it, 1 is left out though it shows some, and 2 is partial."""
    tables = [
        torch.tensor(x, dtype=torch.int32) for x in ([[[1]]], [[[[2, 7, 7]]]], [[[1]]], [[[[0, 7, 7]]]])
    ]
    mask = BlockMask.from_kv_blocks(*tables, 64, lambda b, h, q, kv: kv % 2 == 0, compute_q_blocks=False)
    q, (k, v), seen = (
        torch.randn(1, 1, 64, 16),
        torch.randn(2, 1, 1, 192, 16),
        [*range(64), *range(128, 192, 2)],
    )
    with tp.simulate(place):
        for query in (q, q.clone().requires_grad_()):
            found = flex_attention(query, k, v, block_mask=mask)
            assert_close(found, F.scaled_dot_product_attention(q, k[:, :, seen], v[:, :, seen]))


TABLE = torch.randn(5, 24)
SPELLINGS = [
    lambda s, h, q, kv: 2 ** -h.float() * s - (q - kv) // 3 + (kv - q) % 5 + torch.fmod(kv - q, 3),
    lambda s, h, q, kv: torch.div(kv - q, 4, rounding_mode="trunc") + torch.sub(1, s, alpha=2) + q / (kv + 1),
    lambda s, h, q, kv: s.clamp(-0.5, 0.5) + torch.clamp(s, min=0.2) + torch.max(s, s * 2) + s.relu() ** 2,
    lambda s, h, q, kv: (
        F.gelu(s) + F.gelu(s, approximate="tanh") + F.silu(s) + F.softplus(s) + F.logsigmoid(s)
    ),
    lambda s, h, q, kv: (
        s.where(q > kv, 0.5).masked_fill(~(q < 9) | torch.logical_not(kv), 1) * (q == kv).to(s.dtype)
    ),
    lambda s, h, q, kv: s + ((q ^ kv) >> 1 & 3) + (1 << h) + torch.ones_like(s) * (q * 2654435761 % 7),
    lambda s, h, q, kv: TABLE[1, 2] - s + TABLE[:, 3][h] * TABLE.exp()[h, -kv - 1] + TABLE[..., 2:][4, q],
    lambda s, h, q, kv: (
        s + TABLE[(s > 0).int(), kv] + (s.abs() + 1).rsqrt().log1p().sin() + s.sigmoid().round()
    ),
]


@pytest.mark.parametrize(
    "spelling", [pytest.param(x, marks=() if n in (0, 6) else slow) for n, x in enumerate(SPELLINGS)]
)
def test_operations_mean_what_they_do_in_torch(spelling):
    case = call(20, 24, score=lambda s, b, h, q, kv: spelling(s, h, q, kv))
    assert_close(outcome(ours, case), outcome(plainly, case), atol=1e-4, rtol=1e-4)


@slow
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_dynamo_traces_the_same_steps(spelling, compiled):
    steps = lambda: trace(lambda s, b, h, q, kv: spelling(s, h, q, kv), torch.device("cpu"), torch.float32)
    found, expected = compiled(steps, backend="eager")(), steps()
    assert found.steps == expected.steps
    assert_close(found.tensors, expected.tensors)


def test_short_vectors_are_unrolled_and_the_result_lies_as_the_queries_do(compiled):
    x, points, weights = torch.randn(1, 20, 2, 16).transpose(1, 2), torch.randn(20, 3), torch.rand(3)
    nearness = lambda s, b, h, q, kv: s - (weights * (points[q] - points[kv]).pow(2)).sum(-1)
    for attend in (flex_attention, compiled(lambda *args: flex_attention(*args))):
        found = attend(x, x, x, nearness)
        assert_close(found, plainly(x, x, x, nearness)[0])
        assert found.stride() == x.stride()


def test_indices_may_come_one_at_a_time_and_maxima_are_returned():
    x, bias = torch.randn(1, 2, 20, 16), torch.randn(20, 2, 20)
    _, found = flex_attention(
        x, x, x, lambda s, b, h, q, kv: bias[:, h][kv][q], return_aux=AuxRequest(max_scores=True)
    )
    assert found.lse is None
    assert_close(found.max_scores[0], bias.amax(0))


@slow
def test_higher_and_forward_derivatives():
    x, mask = (
        torch.randn(1, 1, 5, 4, dtype=torch.float64, requires_grad=True),
        create_block_mask(causal, 1, 1, 5, 5, "cpu"),
    )
    attend = lambda x: flex_attention(x, x, x, lambda s, b, h, q, kv: s.sin(), mask)
    assert torch.autograd.gradcheck(attend, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(attend, x, fast_mode=True)


@slow
def test_the_offline_checks_take_it():
    args = CALLS["soft cap"]()[0]
    tp.check_backward(flex_attention, args)
    tp.testing.assert_matches(flex_attention, lambda *args: plainly(*args)[0], args, compile="aot_eager")


X = torch.ones(1, 2, 8, 16)
REFUSED = {
    r"calls `cumsum`(.|\n)*s\.cumsum\(0\)": lambda: flex_attention(
        X, X, X, lambda s, b, h, q, kv: s.cumsum(0)
    ),
    r"needs the value(.|\n)*s if q > kv": lambda: flex_attention(
        X, X, X, lambda s, b, h, q, kv: s if q > kv else 0
    ),
    r"tensor of shape \[24\]": lambda: flex_attention(X, X, X, lambda s, b, h, q, kv: s + TABLE[h]),
    "read at every key": lambda: flex_attention(X, X, X, lambda s, b, h, q, kv: s + TABLE[kv, 0]),
    "enable_gqa=True": lambda: flex_attention(X, X[:, :1], X[:, :1]),
    "created for 9 queries": lambda: flex_attention(
        X, X, X, None, create_block_mask(causal, 1, 1, 9, 8, "cpu")
    ),
    "`query` must have shape": lambda: flex_attention(X[0], X, X, lambda s, b, h, q, kv: s),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_translated_is_refused(message):
    with pytest.raises(tp.KernelError, match=message):
        REFUSED[message]()
