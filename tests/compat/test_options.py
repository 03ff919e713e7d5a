"""Each option and each empty input of compat's kernels, run with NumPy as a target gets them."""

import pytest
import torch
import torch.nn.functional as F
from compat.support import ints, traced_for, with_numpy
from compat.test_delta_rule import recurrence, tokens, with_states
from compat.test_grouped import plain_gmm, plain_tgmm
from torch.testing import assert_close

from torch_pallas import compat
from torch_pallas.compat.splash import SplashAttentionConfig

MANY = ints(*[0, 9, 3, 0, 1] * 3, 20, 0, 70, 5)


@pytest.mark.parametrize("sizes", [ints(130, 0, 1, 28), MANY], ids=["few groups", "many groups"])
@pytest.mark.parametrize("offset, transposed", [(None, False), (1, True), (ints(2)[0], False)])
def test_grouped_products_on_a_gpu(sizes, offset, transposed):
    count, (k, n) = len(sizes) - 2 * (offset is not None), (70, 24) if transposed else (32, 130)
    lhs, rhs, grad = torch.randn(170, k), torch.randn(count, k, n), torch.randn(170, n)
    args = lhs, rhs.mT if transposed else rhs, sizes, None, offset, transposed
    assert_close(with_numpy(compat.gmm, "sm90", *args), plain_gmm(*args), atol=1e-4, rtol=1e-4)
    args = lhs.T, grad, sizes, None, offset, count
    assert_close(with_numpy(compat.tgmm, "sm90", *args), plain_tgmm(*args), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("doubles", [False, True])
def test_the_delta_rule_with_its_gates_in_the_kernel(doubles):
    (q, k, v, g, beta), (rate, bias), states = tokens(length=20), torch.randn(2, 2), with_states(2)
    gates = -rate.exp() * F.softplus(g + doubles * bias), (1 + doubles) * beta.sigmoid()
    out, state = recurrence(3 * q, 2 * k, v, *gates, use_qk_l2norm_in_kernel=True, **states)
    names = "use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "state_v_first", "use_gate_in_kernel"
    options = dict.fromkeys(names, True) | {"A_log": rate, "dt_bias": bias if doubles else None}
    args = 3 * q, 2 * k, v, g, beta, None, states["initial_state"].mT, True
    found = with_numpy(
        compat.chunk_gated_delta_rule, "v5e", *args, allow_neg_eigval=doubles, chunk_size=16, **options
    )
    assert_close(found, [out, state.mT], atol=1e-4, rtol=1e-4)


def test_packed_sequences_at_every_edge_of_a_chunk():
    options = with_states(6) | {"cu_seqlens": ints(2, 2, 18, 19, 36, 51, 51), "chunk_size": 16}
    args = tokens(1, 54)
    found = with_numpy(compat.chunk_gated_delta_rule, "cpu", *args, **options)
    assert_close(found, list(recurrence(*args, **options)), atol=1e-4, rtol=1e-4)


def test_the_delta_rule_on_no_tokens_keeps_its_state():
    args, state = tokens(length=0), torch.randn(2, 2, 32, 16)
    run = lambda **more: with_numpy(
        compat.chunk_gated_delta_rule, "cpu", *args, output_final_state=True, **more
    )
    assert_close(run(initial_state=state, state_v_first=True), [args[2], state])
    assert_close(run(state_v_first=True)[1], 0 * state)
    assert_close(run()[1], 0 * state.mT)


z = torch.zeros
PAGES, TABLE, CONFIG = z(1, 2, 4, 8), ints(0)[None], SplashAttentionConfig().to_json()
WEIGHTS = z(3, 8, dtype=torch.int8)


@pytest.mark.parametrize(
    "kernel, args, shape",
    [
        (compat.gmm, (z(0, 4), z(2, 4, 3), ints(0, 0)), (0, 3)),
        (compat.gmm, (z(5, 0), z(2, 0, 3), ints(1, 2)), (5, 3)),
        (compat.tgmm, (z(4, 0), z(0, 3), ints(0, 0)), (2, 4, 3)),
        (compat.quantized_matmul_int8, (z(2, 0), WEIGHTS[:, :0], z(3)), (2, 3)),
        (compat.splash_attention, (z(1, 2, 0, 8), z(1, 2, 0, 8), z(1, 2, 0, 4), CONFIG), (1, 2, 0, 4)),
        (compat.paged_attention, (z(0, 1, 8), PAGES, PAGES, ints(), TABLE[:0], 1), (0, 1, 8)),
        (compat.ragged_paged_attention, (z(0, 1, 8), z(2, 4, 2, 8), ints(1), TABLE, ints(0, 0), ints(1)), (0, 1, 8)),
    ],
)  # fmt: skip
def test_an_empty_input_gives_zeros(kernel, args, shape):
    assert_close(with_numpy(kernel, "v5e", *args), z(shape))


Q, DELTA = z(1, 2, 4, 8), tokens(1, 4)
DECODE = z(1, 1, 8), PAGES, PAGES, ints(1), TABLE


@pytest.mark.parametrize(
    "kernel, args, options, message",
    [
        (compat.splash_attention, (Q, Q, None, CONFIG), {}, "`v` must be a tensor"),
        (compat.splash_attention, (Q, Q[:, :0], Q[:, :0], CONFIG), {}, "not a multiple of the 0"),
        (compat.splash_attention, (Q, Q, Q, "{"), {}, "cannot be read"),
        (compat.splash_attention, (Q, Q, Q, CONFIG), {"causal": z(())}, "True or False"),
        (compat.splash_attention, (Q, Q, Q, CONFIG), {"attn_logits_soft_cap": 0}, "finite and not 0"),
        (compat.splash_attention, (Q, Q, Q, CONFIG), {"attn_logits_soft_cap": True}, "a Python number"),
        (compat.splash_attention, (Q, Q, Q, CONFIG), {"attn_logits_soft_cap": torch.nan}, "a Python number"),
        (compat.paged_attention, (*DECODE, True), {}, "an integer of at least 1"),
        (compat.paged_attention, (*DECODE, 1, "heads"), {}, "`megacore_mode` must be"),
        (compat.paged_attention, (*DECODE[:4], TABLE[:, :0], 1), {}, "pages_per_sequence is 0"),
        (compat.chunk_gated_delta_rule, tokens(heads=(2, 3)), {}, "not a multiple"),
        (compat.chunk_gated_delta_rule, DELTA, {"chunk_size": 8}, "16, 32 or 64"),
        (compat.chunk_gated_delta_rule, DELTA, {"allow_neg_eigval": True}, "needs"),
        (compat.chunk_gated_delta_rule, DELTA, {"cu_seqlens": ints(0)}, "holds 0"),
        (compat.gmm, (z(2, 4), z(2, 4, 3), ints(1, 1), 128), {}, "tiling"),
    ],
)
def test_a_bad_argument_is_named(kernel, args, options, message):
    with pytest.raises(ValueError, match=message):
        traced_for("cpu", kernel.__wrapped__, *args, **options)


@pytest.mark.parametrize(
    "chip, heads, dim, pages, scales, is_shipped",
    [
        ("v4", 2, 128, torch.float32, {}, True),
        ("v3", 2, 128, torch.float32, {}, False),
        ("v5e", 8, 128, torch.float32, {}, True),
        ("v5e", 3, 128, torch.float32, {}, False),
        ("v5e", 2, 64, torch.float32, {}, False),
        ("v5e", 2, 128, torch.float16, {"k_scale": 2.0, "v_scale": 2.0}, False),
        ("v5e", 2, 128, torch.int8, {"k_scale": 2.0, "v_scale": 2.0}, True),
        ("v5e", 2, 128, torch.int8, {"k_scale": 2.0}, False),
        ("v5e", 3, 128, torch.int8, {"k_scale": 2.0, "v_scale": 2.0}, False),
    ],
)
def test_which_pages_jaxs_ragged_kernel_gets(chip, heads, dim, pages, scales, is_shipped):
    args = z(2, heads, dim), z(2, 16, 2 * heads, dim, dtype=pages), ints(2), TABLE, ints(0, 2), ints(1)
    program, _ = traced_for(chip, compat.ragged_paged_attention.__wrapped__, *args, **scales)
    assert (program.calls[0].name != "paged_tiles") == is_shipped


def test_ragged_attention_with_no_kernel_gives_only_the_real_rows():
    args = (
        torch.randn(5, 1, 8),
        torch.randn(2, 4, 2, 8),
        ints(3, 4),
        ints(0, 1)[:, None],
        ints(0, 3, 5),
        ints(1),
    )
    expected = with_numpy(compat.ragged_paged_attention, "cpu", *args)[:3]
    assert_close(compat.ragged_paged_attention(*args, use_kernel=False), expected)
