"""`table[ids]` and its backward as one load or store for each row. A one-hot matmul's cost grows with the table."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import refs
from torch_pallas._private.types import Array, Ref
from torch_pallas.ir import window
from torch_pallas.rewrites.tpu.chip import SUBLANES, is_word
from torch_pallas.rewrites.tpu.moves import extend, part, wide_type, widen
from torch_pallas.rewrites.values import Tracked


def _ref_holding(table: Tracked) -> Ref | None:
    """The ref that all of `table` was loaded from, if the kernel never changes it."""
    load = table.maker
    if load is None or load.name != "get" or not load.first.read_only or not is_word(table.dtype):
        return None
    is_whole = window.covers(refs.transforms_of(load.eqn)) and load.first.shape == table.shape
    return load.first.array if is_whole else None


def load_rows(table: Tracked, ids: Array) -> Array:
    """Return the rows of a matrix at a column of indices that lie within it, as 32-bit values."""
    count, dtype, held = len(ids), wide_type(table.dtype), _ref_holding(table)
    ids = extend(ids, 0, 0, -count % SUBLANES)

    def through(indices: Ref, rows: Ref, source: Ref) -> Array:
        if held is None:
            source[...] = widen(table.array)
        indices[...] = ids

        def copy(row: Array) -> None:
            rows[pl.ds(row, 1), :] = source[pl.ds(indices[row, 0], 1), :]

        _for_each_row(len(ids), copy)
        return part(rows[...], 0, 0, count)

    scratch = [pltpu.VMEM(ids.shape, jnp.int32), pltpu.VMEM((len(ids), table.shape[1]), dtype)]
    if held is None:
        return pl.run_scoped(through, *scratch, pltpu.VMEM(table.shape, dtype))
    return pl.run_scoped(functools.partial(through, source=held), *scratch)


def update_rows(x: Array, ids: Array, updates: Array, combine: Callable[[Array, Array], Array]) -> Array:
    """Combine each row of `updates` into the row of `x` that a column of indices names, in order.

    The arrays are of 32 bits. An index of `len(x)` drops its update.
    """
    extra = -len(ids) % SUBLANES
    ids, updates = extend(ids, 0, 0, extra, len(x)), extend(updates, 0, 0, extra)

    def through(indices: Ref, rows: Ref, table: Ref) -> Array:
        indices[...], rows[...], table[...] = ids, updates, extend(x, 0, 0, table.shape[0] - len(x))

        def update(row: Array) -> None:
            place = pl.ds(indices[row, 0], 1)
            table[place, :] = combine(table[place, :], rows[pl.ds(row, 1), :])

        _for_each_row(len(ids), update)
        return table[: len(x)]

    height = (len(x) // SUBLANES + 1) * SUBLANES
    shapes = ((ids.shape, jnp.int32), (updates.shape, x.dtype), ((height, x.shape[1]), x.dtype))
    return pl.run_scoped(through, *(pltpu.VMEM(*each) for each in shapes))


def _for_each_row(count: int, visit: Callable[[Array], None]) -> None:
    def eight(turn: Array, _: None) -> None:
        for offset in range(SUBLANES):
            visit(turn * SUBLANES + offset)

    lax.fori_loop(np.int32(0), np.int32(count // SUBLANES), eight, None)
