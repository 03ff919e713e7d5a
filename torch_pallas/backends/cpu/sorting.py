"""Sorting on the CPU: a bitonic network on the keys and their positions, with a row of the array in each lane."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private.types import Array, Ref
from torch_pallas.rewrites.portable import sorting

_FEW = 8  # the largest elements, up to which finding each in turn is faster


def _order(keys: Sequence[Array]) -> Array:
    """Where each element along the last axis comes from. Equal keys keep their order."""
    *rows, count = keys[0].shape
    levels = (count - 1).bit_length()
    columns = [key.reshape(-1, count).T for key in keys]
    columns.append(lax.broadcasted_iota(np.int32, columns[0].shape, 0))
    repeat = lambda end, turn: lax.fori_loop(np.int32(0), jnp.int32(end), lambda n, _: turn(n), None)

    def network(*state: Ref) -> Array:
        def exchange(level: Array, stage: Array, pair: Array) -> None:
            gap = np.int32(1) << (level - stage)
            low = pair + (pair & -gap)
            # Each merge starts by mirroring, so every pair ascends and those past the end can be left out.
            high = low ^ jnp.where(stage == 0, 2 * gap - 1, gap)

            @pl.when(high < count)
            def _() -> None:
                pairs = [(ref[low], ref[high]) for ref in state]
                swaps = sorting.precedes([b for _, b in pairs], [a for a, _ in pairs])
                for ref, (a, b) in zip(state, pairs):
                    ref[low], ref[high] = jnp.where(swaps, b, a), jnp.where(swaps, a, b)

        for ref, column in zip(state, columns):
            ref[...] = column
        repeat(levels, lambda a: repeat(a + 1, lambda b: repeat(2**levels // 2, lambda c: exchange(a, b, c))))
        return state[-1][...]

    return pl.run_scoped(network, *(pltpu.VMEM(x.shape, x.dtype) for x in columns)).T.reshape(*rows, count)


sort = functools.partial(sorting.sort_by, _order)
top_k = functools.partial(sorting.top_k_by, _order, _FEW)
