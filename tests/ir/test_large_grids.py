"""Grids far too large to list are lowered, repaired and checked as small ones are."""

import jax.numpy as jnp
import pytest
import torch
from corpus.case import like
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention

import torch_pallas as tp
from torch_pallas.ir.analysis import analyse


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@tp.kernel(optimize=False)
def accumulated(x, rows, grid, source, result):
    def body(x, out):
        out[...] = jnp.where(pl.program_id(len(grid) - 1) == 0, 0, out[...]) + jnp.sin(x[...])

    spec = lambda index_map: pl.BlockSpec((8, 128), lambda *step: (index_map(*step), 0))
    return pl.pallas_call(
        body, like(x, rows, 128), grid=grid, in_specs=[spec(source)], out_specs=spec(result)
    )(x)


def repairs(*args, **options):
    return [
        each.what for each in tp.lower(accumulated, args, **options).rewrites if "as zeros" not in each.what
    ]


@pytest.mark.filterwarnings("error::torch_pallas.KernelWarning")
@pytest.mark.parametrize("target", ["cpu", "v5e", "sm90"])
@pytest.mark.parametrize("backward", [False, True])
def test_a_hundred_million_steps_get_the_repairs_of_a_hundred(target, backward):
    def of_size(n):
        args = meta(8 * n * n, 128), 8 * n, (n, n), lambda i, k: i * n + k, lambda i, k: i
        return repairs(*args, target=target, backward=backward)

    assert [what for what in of_size(10**4) if "parts" not in what] == of_size(10)


def test_a_revisit_far_apart_is_seen():
    n = 10**8
    assert repairs(meta(8 * n, 128), 8 * 10**5, (n,), lambda i: i, lambda i: i // 1000) == []
    (repair,) = repairs(meta(8 * n, 128), 8 * 10**3, (n,), lambda i: i, lambda i: i % 1000)
    assert "to and from HBM" in repair


def test_one_step_out_of_range_is_named():
    n = 10**8
    with pytest.raises(tp.KernelError, match=rf"at grid step \({n - 3},\) it gives {n} for"):
        repairs(meta(8 * n, 128), 8 * n, (n,), lambda i: i + 3, lambda i: i)


def test_unwritten_blocks_are_counted():
    n = 10**8
    with pytest.warns(tp.KernelWarning, match=f"{n // 2} of the {n} blocks"):
        repairs(meta(8 * n, 128), 8 * n, (n,), lambda i: i, lambda i: i // 2)


def test_a_map_with_no_closed_form_gets_the_safe_repair():
    n = 10**4
    (repair,) = repairs(meta(8 * n, 128), 8 * n, (n, n), lambda i, j: j, lambda i, j: jnp.minimum(i, j))
    assert "to and from HBM" in repair


@pytest.mark.parametrize("tokens", [2**17, 2**21])
def test_attention_over_a_long_context_needs_no_repair(tokens):
    kernel = tp.kernel(lambda q: flash_attention(q, q, q, causal=True))
    lowered = tp.lower(kernel, (meta(1, 32, tokens, 128, dtype=torch.bfloat16),))
    assert lowered.rewrites == []
    assert analyse(lowered.program.calls[0]).independent_axes == (0, 1, 2)


@pytest.mark.parametrize("blocked", [True, False])
def test_offsets_past_32_bits_are_refused(blocked):
    @tp.kernel
    def peak(x):
        def body(x, out):
            out[...] = (x[...] if blocked else x[pl.ds(pl.program_id(0) * 2**24, 2**24)]).max(keepdims=True)

        spec = pl.BlockSpec((2**24,), lambda i: (i,)) if blocked else pl.BlockSpec()
        return pl.pallas_call(body, like(x, 1), grid=(len(x) // 2**24,), in_specs=[spec])(x)

    tp.lower(peak, (meta(2**31 - 2**24, dtype=torch.int8),), target="cpu")
    with pytest.raises(tp.UnsupportedError, match=r"2\*\*31 elements or more"):
        tp.lower(peak, (meta(2**31 + 2**24, dtype=torch.int8),), target="cpu")
