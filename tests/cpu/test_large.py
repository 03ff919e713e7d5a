"""Kernels that are large enough to be tiled and shared among threads."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
import torch
from cpu.support import whole
from jax import lax
from jax.experimental import pallas as pl

import torch_pallas as tp
from torch_pallas.comparison import mismatch


def normal(*shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))) * 9).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.bool])
@pytest.mark.parametrize("order", [(2, 1, 0), (0, 2, 1), (1, 2, 0)])
def test_a_transpose_moves_every_element(order, dtype):
    x = normal(33, 65, 512, dtype=dtype)
    assert torch.equal(whole(lambda x: x.transpose(order))(x), x.permute(order))


def test_a_transpose_over_a_grid_stores_no_second_array():
    @tp.kernel
    def transpose(x):
        def body(x, out):
            out[...] = x[...].T * 2

        here, there = (pl.BlockSpec((256, 256), at) for at in (lambda i, j: (i, j), lambda i, j: (j, i)))
        out = jax.ShapeDtypeStruct(x.shape[::-1], x.dtype)
        return pl.pallas_call(body, out, grid=(8, 8), in_specs=[here], out_specs=there)(x)

    x = normal(2000, 2048)
    x[0, :3] = torch.tensor([torch.nan, torch.inf, -0.0])
    assert torch.equal(transpose(x).view(torch.int32), (x.T * 2).contiguous().view(torch.int32))
    large = torch.empty(2048, 2048, device="meta")
    assert tp.lower(transpose, (large,), target="cpu").compile().temp_bytes < large.nbytes


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("summed", [(1, 0), (1, 1), (0, 0), (0, 1)])
def test_a_large_bfloat16_product_runs_in_every_arrangement(summed, turned):
    def product(a, b):
        numbers = ((summed[:1], summed[1:]), ((), ()))
        result = lax.dot_general(a, b, numbers, preferred_element_type=jnp.float32)
        return result.T if turned else result

    a, b = normal(256, 320, dtype=torch.bfloat16), normal(320, 384, dtype=torch.bfloat16)
    found = whole(product)(a if summed[0] else a.T, b.T if summed[1] else b)
    assert mismatch(found.T if turned else found, a.float() @ b.float(), 1e-5) is None


def test_a_softmax_stores_only_a_few_rows():
    @tp.kernel
    def softmax(x):
        def body(x, out):
            out[...] = jax.nn.softmax(x[...], axis=1)

        rows = pl.BlockSpec((32, x.shape[1]), lambda i: (i, 0))
        out = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(body, out, grid=(len(x) // 32,), in_specs=[rows], out_specs=rows)(x)

    x = normal(256, 1024)
    assert mismatch(softmax(x), x.softmax(1), 1e-5) is None
    assert tp.lower(softmax, (x,), target="cpu").compile().temp_bytes < x.nbytes / 4


@pytest.mark.parametrize("variant", ["plain", "a term that is not the product", "a ragged depth"])
def test_the_steps_of_a_large_product_give_the_same_sum_and_see_their_own_indices(variant):
    @tp.kernel
    def matmul(a, b):
        def body(a, b, out):
            @pl.when(pl.program_id(2) == 0)
            def _():
                out[...] = jnp.full_like(out, 1000) * pl.num_programs(2)

            left = a[...]
            if variant == "a ragged depth":
                left = jnp.nan_to_num(left)
            product = left @ (jnp.nan_to_num(b[...]) if variant == "a ragged depth" else b[...])
            out[...] += jnp.abs(product) if variant == "a term that is not the product" else product

            @pl.when(pl.program_id(2) == 5)
            def _():
                out[...] *= pl.program_id(2).astype(out.dtype)

        maps = (lambda i, j, r: (i, r)), (lambda i, j, r: (r, j)), (lambda i, j, r: (i, j))
        left, right, made = (pl.BlockSpec((256, 256), index_map) for index_map in maps)
        out = jax.ShapeDtypeStruct((500, 512), a.dtype)
        return pl.pallas_call(body, out, grid=(2, 2, 6), in_specs=[left, right], out_specs=made)(a, b)

    depth = 1500 if variant == "a ragged depth" else 1536
    a, b = normal(500, depth), normal(depth, 512)
    terms = torch.stack([x @ y for x, y in zip(a.split(256, 1), b.split(256))])
    expected = 5 * (6000 + (terms.abs() if variant == "a term that is not the product" else terms).sum(0))
    assert mismatch(matmul(a, b), expected, 1e-5) is None


@pytest.mark.parametrize("target", ["cpu", "sm90"])
def test_a_ragged_output_that_is_aliased_to_a_whole_input_is_tiled(target):
    @tp.kernel
    def add_to(x, total):
        def body(x, _, out):
            out[...] += jnp.tanh(x[...])

        rows = pl.BlockSpec((256, 1024), lambda i: (i, 0))
        specs = {"in_specs": [rows, pl.BlockSpec(memory_space=pl.ANY)], "out_specs": rows}
        out = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pl.pallas_call(body, out, grid=(2,), input_output_aliases={1: 0}, **specs)(x, total)

    x = normal(300, 1024)
    assert any("split" in rewrite.what for rewrite in tp.lower(add_to, (x, x), target=target).rewrites)
    with contextlib.nullcontext() if target == "cpu" else tp.simulate(target):
        assert mismatch(add_to(x, x + 1), x + 1 + x.tanh(), 1e-5) is None
