"""compat's kernels on drawn sizes, as each target gets them, run with NumPy against plain torch."""

# ruff: noqa: E501 (a table of calls)
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from compat import test_flash, test_quantized, test_splash
from compat.support import attention, ints, with_numpy
from compat.test_delta_rule import recurrence, tokens, with_states
from compat.test_grouped import plain_gmm, plain_tgmm
from compat.test_paged import paged, ragged
from drawn_kernels import seeds
from torch.nn.attention.flex_attention import BlockMask
from torch.testing import assert_close

from torch_pallas import compat
from torch_pallas.compat import page_kernel_gpu
from torch_pallas.compat.rows import moved_rows

TARGETS = "cpu", "sm90", "v5e"


@pytest.fixture
def rng(seed):
    torch.manual_seed(seed)
    return random.Random(seed)


def drawn_pages(rng, kind):
    """Short sequences in pages of four keys. What no sequence uses holds NaN, or names no page."""
    lengths = [rng.randint(1, 26) for _ in range(rng.choice([1, 3, 5]))]
    q_lens = [rng.randint(kind == "several", length) for length in lengths]
    sizes = {"heads": rng.choice([(2, 2), (3, 1)]), "head_dim": 4}
    if kind == "ragged":
        options = {"sliding_window": rng.choice([None, *range(1, 12)]), "soft_cap": rng.choice([None, 3.0])}
        options |= {"num_kv_pages_per_block": rng.randint(1, 3), "num_queries_per_block": rng.randint(2, 7)}
        kernel, plain, (q, *args), options = ragged(lengths, q_lens, page_size=4, **sizes, **options)
        args[1][-1], args[3][-1] = 3, len(q)  # a sequence past `num_seqs`
    else:
        kernel, plain, (q, *args), options = paged(
            lengths, q_lens if kind == "several" else None, page_size=4, **sizes
        )
    args = [q * rng.choice([1, 80]), *args]  # scores this large overflow without the right maximum
    expected, at = plain(*args, **options), 3 if kind == "ragged" else 4
    table, is_used = args[at], torch.zeros(args[at].numel(), 4, dtype=torch.bool)
    for pages, length in zip(table, lengths):
        is_used[pages[torch.arange(length) // 4], torch.arange(length) % 4] = True
    for cache in args[1 : at - 1]:
        (cache if kind == "ragged" else cache.movedim(0, 2))[~is_used] = torch.nan
    args[at] = table.masked_fill(table < 0, 999)
    return kernel, args, options, expected


@pytest.fixture
def small_tiles(monkeypatch):
    for name, size in {"_KEYS": 4, "_ROWS": 8, "_LEAST_ROWS": 2}.items():
        monkeypatch.setattr(page_kernel_gpu, name, size)


@seeds(48, 600)
def test_paged_attention(seed, rng, small_tiles):
    kind = ["decode", "several", "ragged", "ragged"][seed % 4]
    kernel, args, options, expected = drawn_pages(rng, kind)
    target = ["sm90", "v3", "sm90", "cpu"][seed // 4 % 4]
    options |= {"use_kernel": False} if target == "cpu" and kind != "decode" else {}
    assert_close(with_numpy(kernel, target, *args, **options), expected, atol=1e-3, rtol=1e-3)


@seeds(12, 100)
def test_tables_out_of_range_send_no_access_out_of_bounds(seed, rng, small_tiles):
    kernel, args, options, expected = drawn_pages(rng, ["decode", "several", "ragged"][seed % 3])
    wild = lambda x: torch.where(torch.rand(x.shape) < 0.5, x, torch.randint_like(x, -99, 99))
    args = [wild(x) if getattr(x, "dtype", None) == torch.int32 else x for x in args]
    assert with_numpy(kernel, ["sm90", "v3"][seed % 2], *args, **options).shape == expected.shape


@seeds(24, 300)
def test_each_block_of_a_mask_keeps_its_meaning(seed, rng):
    q_len, kv_len = rng.choices([7, 64, 100, 129, 200, 260], k=2)
    size = tuple(rng.choices([8, 24, 32, 64, 128, 256], k=2))
    counts = -(-q_len // size[0]), -(-kv_len // size[1])
    states = torch.randint(3, (rng.choice([1, 2]), rng.choice([1, 2]), *counts))
    states = states[..., :1, :1].expand_as(states).tril(rng.randint(-1, 2)) if seed % 2 else states
    lists = [x.int() for n in (1, 2) for x in ((states == n).sum(-1), (states != n).argsort(stable=True))]
    mod = rng.choice([lambda b, h, q, kv: (q + kv + h) % 3 > 0, lambda b, h, q, kv: kv <= q + 5])
    mask = BlockMask.from_kv_blocks(*lists, size, mod, (q_len, kv_len))
    q, k, v = (torch.randn(2, 2, length, 4) for length in (q_len, kv_len, kv_len))
    at = torch.meshgrid(*map(torch.arange, (2, 2, q_len, kv_len)), indexing="ij")
    own = states[..., at[2][0, 0] // size[0], at[3][0, 0] // size[1]]
    expected = attention(q, k, v, (own == 2) | ((own == 1) & mod(*at)), scale=0.5).nan_to_num()
    args, options = compat.flex_attention.prepared((q, k, v), {"block_mask": mask})
    assert_close(with_numpy(compat.flex_attention, TARGETS[seed % 3], *args, **options), expected)


@seeds(12, 200)
def test_flash_attention(seed, rng):
    q_len, kv_len = rng.choices([3, 64, 65, 129, 200], k=2)
    batch, heads = rng.choice([(1,), (2,), (2, 2)]), rng.choice([(2, 2), (4, 2)])
    bias = rng.choice([None, [rng.choice([1, n]) for n in (*batch, heads[0], q_len, kv_len)]])
    options = {
        "causal": seed % 2 == 0,
        "sm_scale": rng.choice([1.0, 0.3]),
        "ids": rng.choice([None, torch.int32]),
    }
    args, options = test_flash.call(q_len, kv_len, batch, heads, (4, 2), bias=bias, **options)
    expected = test_flash.plain(*args, **options).nan_to_num()
    assert_close(with_numpy(compat.flash_attention, TARGETS[seed % 3], *args, **options), expected)


@seeds(8, 100)
def test_splash_attention(seed, rng):
    window = rng.choice(
        [{}, *[{"attentiontype_local_sliding": True, "slide_window_size": n} for n in (1, 63, 64, 128)]]
    )
    options = {
        "ids": rng.random() < 0.5,
        "causal": rng.random() < 0.5,
        "attn_logits_soft_cap": rng.choice([None, 2.0]),
    }
    args, options = test_splash.call(rng.choice([65, 129, 260]), 2, head_dim=4, config=window, **options)
    found = with_numpy(compat.splash_attention, TARGETS[seed % 2], *args, **options)
    assert_close(found, test_splash.plain(*args, **options))


@seeds(6, 100)
def test_quantized_products(seed, rng):
    names = "batch_block_size", "out_block_size", "in_block_size"
    options = {name: rng.choice([4, 8, None]) for name in names} | {"quantize_activation": seed % 2 == 0}
    args, options = test_quantized.call(*rng.choices([3, 8, 9, 17], k=3), **options)
    found = with_numpy(compat.quantized_matmul_int8, TARGETS[seed % 3], *args, **options)
    assert_close(found, test_quantized.plain(*args, **options), atol=1e-4, rtol=1e-4)


@seeds(9, 100)
def test_packed_sequences_of_the_delta_rule(seed, rng):
    starts = torch.tensor(
        [rng.choice([0, 3]), *rng.choices([0, 1, 15, 16, 17, 32, 40], k=rng.randint(1, 4))]
    ).cumsum(0)
    args = tokens(1, int(starts[-1]) + rng.choice([0, 5]) or 1, rng.choice([(1, 2), (2, 2)]), (4, 2))
    options = with_states(len(starts) - 1, (4, 2)) if seed % 2 else {"output_final_state": True}
    options |= {"cu_seqlens": starts.int(), "chunk_size": rng.choice([16, 32])}
    found = with_numpy(compat.chunk_gated_delta_rule, TARGETS[seed % 3], *args, **options)
    assert_close(found, list(recurrence(*args, **options)), atol=1e-4, rtol=1e-4)


@seeds(8, 100)
def test_grouped_products(seed, rng):
    sizes = ints(*rng.choices([0, 1, 15, 16, 17, 33], k=rng.choice([3, 17])))
    count, transposed = rng.choice([len(sizes), 2]), seed % 2 == 1
    offset = rng.choice([int, torch.tensor])(rng.randint(0, len(sizes) - count))
    m, k, n = int(sizes.sum()) + rng.choice([0, 3]) or 1, rng.choice([16, 33, 64]), rng.choice([16, 17, 129])
    lhs, rhs, grad = torch.randn(m, k), torch.randn(count, k, n), torch.randn(m, n)
    args = lhs, rhs.mT if transposed else rhs, sizes, None, offset, transposed
    assert_close(with_numpy(compat.gmm, "sm90", *args), plain_gmm(*args), atol=1e-4, rtol=1e-4)
    args = lhs.T, grad, sizes, None, offset, count
    assert_close(with_numpy(compat.tgmm, "sm90", *args), plain_tgmm(*args), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("groups", [3, 17])
@pytest.mark.parametrize("offset", [-5, 99])
def test_an_offset_out_of_range_is_clamped(offset, groups):
    sizes, lhs, rhs = ints(*[2] * groups), torch.randn(2 * groups, 4), torch.randn(2, 4, 4)
    expected = plain_gmm(lhs, rhs, sizes, None, min(max(offset, 0), groups - 2))
    assert_close(with_numpy(compat.gmm, "sm90", lhs, rhs, sizes, None, torch.tensor(offset)), expected)


def test_tokens_outside_every_sequence_reach_no_result():
    options = with_states(2) | {"cu_seqlens": ints(2, 9, 18), "chunk_size": 16}
    args = tokens(1, 20)
    for x in args:
        x[:, :2] = x[:, 18:] = torch.nan
    found = with_numpy(compat.chunk_gated_delta_rule, "cpu", *args, **options)
    assert_close(found, list(recurrence(*args, **options)), atol=1e-4, rtol=1e-4)


HALF = torch.bfloat16
IN_BFLOAT16 = {
    "flash": lambda: (compat.flash_attention, test_flash.plain, *test_flash.call(70, dtype=HALF, bias=(1, 1, 70, 70), sm_scale=0.25)),
    "splash": lambda: (compat.splash_attention, test_splash.plain, *test_splash.call(70, head_dim=16, dtype=HALF, attn_logits_soft_cap=2.0)),
    "decode": lambda: paged([9, 70], head_dim=16, dtype=HALF),
    "several": lambda: paged([9, 70], [3, 5], head_dim=16, dtype=HALF),
    "ragged": lambda: ragged([9, 70], [3, 5], head_dim=16, dtype=HALF),
    "int8 pages": lambda: ragged([9, 70], [3, 5], head_dim=16, dtype=HALF, pages_dtype=torch.int8, k_scale=0.03125, v_scale=0.0625),
    "delta rule": lambda: (compat.chunk_gated_delta_rule, lambda *args: recurrence(*args)[0], tokens(1, 20, dtype=HALF), {}),
}  # fmt: skip


@pytest.mark.parametrize("target", ["cpu", "sm90", "v3"])
@pytest.mark.parametrize("name", IN_BFLOAT16)
def test_bfloat16_gives_bfloat16(name, target):
    kernel, plain, args, options = IN_BFLOAT16[name]()
    assert_close(with_numpy(kernel, target, *args, **options), plain(*args, **options), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("target", TARGETS)
def test_bfloat16_activations_are_rounded_by_a_float32_scale(target):
    args, options = test_quantized.call(9, 8, 64, HALF, quantize_activation=True)
    found, expected = (
        with_numpy(compat.quantized_matmul_int8, target, *args, **options),
        test_quantized.plain(*args, **options),
    )
    assert (found != expected).float().mean() < 0.05


@pytest.mark.parametrize("copies", [1, 300])
def test_the_gradient_of_moved_rows_is_summed_in_float32(copies):
    uses = np.arange(2 * copies).reshape(2, copies)
    x, sources = jnp.ones((2, 1), jnp.bfloat16), np.arange(2).repeat(copies)
    moved, pullback = jax.vjp(lambda x: moved_rows(x, sources, uses), x)
    (grad,) = pullback(moved)
    assert grad.dtype == x.dtype and (grad == copies).all()
