"""Kernels for the workloads, and the same in plain torch."""

import jax
import jax.numpy as jnp
import torch
from corpus.case import like
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp


def rms_norm_in_jax(x, weight, eps=1e-6):
    def body(x_ref, weight_ref, out_ref):
        x = x_ref[...]
        out_ref[...] = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * weight_ref[...]

    rows = pl.BlockSpec((8, x.shape[1]), lambda i: (i, 0))
    specs = [rows, pl.BlockSpec(weight.shape, lambda i: (0,))]
    return pl.pallas_call(body, like(x), grid=(pl.cdiv(len(x), 8),), in_specs=specs, out_specs=rows)(
        x, weight
    )


rms_norm = tp.kernel(rms_norm_in_jax, name="workloads::rms_norm")


def rms_norm_in_torch(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


@tp.kernel(mutates=("cache",))
def append(cache, row, slot):
    """Write `row` to `cache[slot]`, and return it doubled."""

    def body(slot_ref, cache_ref, row_ref, out_ref):
        out_ref[...] = row_ref[...]

    grid = pltpu.PrefetchScalarGridSpec(
        1,
        grid=(1,),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(row.shape, lambda i, slot: (0, 0))],
        out_specs=pl.BlockSpec((None, *row.shape), lambda i, slot: (slot[0], 0, 0)),
    )
    return pl.pallas_call(body, like(cache), grid_spec=grid, input_output_aliases={1: 0})(
        slot, cache, row
    ), 2 * row
