"""Kernels whose costs can be worked out by hand."""

import jax
import jax.numpy as jnp
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def matmul(x, y, bm=128, bk=128, bn=128, precision=None, semantics=None):
    def body(x, y, out, total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros_like(total)

        total[...] += jnp.dot(x[...], y[...], precision=precision, preferred_element_type=jnp.float32)

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out[...] = total[...].astype(out.dtype)

    (m, k), n = x.shape, y.shape[1]
    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((m, n), x.dtype),
        grid=(m // bm, n // bn, k // bk),
        in_specs=[
            pl.BlockSpec((bm, bk), lambda i, j, k: (i, k)),
            pl.BlockSpec((bk, bn), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((bm, bn), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((bm, bn), jnp.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=semantics),
    )(x, y)


def by_rows(x, rows=8, f=lambda x: 2 * x, count=lambda size, rows: size // rows):
    def body(x, out):
        out[...] = f(x[...])

    block = pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
    return pl.pallas_call(body, like(x), grid=(count(len(x), rows),), in_specs=[block], out_specs=block)(x)


def column_sums(x, rows, count=lambda size, rows: size // rows):
    """A dropped tail leaves nothing unwritten here, and padding gets into the sums."""

    def body(x, out):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out[...] = jnp.zeros_like(out)

        out[...] += x[...].sum(0, keepdims=True)

    block, total = (
        pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0)),
        jax.ShapeDtypeStruct((1, x.shape[1]), x.dtype),
    )
    return pl.pallas_call(body, total, grid=(count(x.shape[0], rows),), in_specs=[block])(x)


def estimate(function, *args, target="v5e", backward=False, **statics):
    return tp.lower(tp.kernel(function), args, statics, target=target, backward=backward).estimate()


def part(*args, **options):
    [only] = [part for part in estimate(*args, **options).kernels if part.is_kernel]
    return only
