"""Windows of a value at a position that is known only when the kernel runs."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private.types import Array, Ref
from torch_pallas.rewrites.constants import constant
from torch_pallas.rewrites.rules import NO_RULE, Table
from torch_pallas.rewrites.tpu.chip import SUBLANES
from torch_pallas.rewrites.tpu.moves import extend, iota, narrow, part, rotate, tile_size, wide_type, widen
from torch_pallas.rewrites.values import Site, Tracked

RULES = Table()


def clamp(start: Any, last: int) -> Any:
    """Limit a start to [0, last]. One that is known while tracing comes back as an int."""
    if isinstance(start, int) or last == 0:
        return min(max(start, 0), last) if last else 0
    if start.dtype == jnp.uint32:
        start = jnp.minimum(start, last)
    return jnp.clip(start.astype(jnp.int32), 0, last)


def starts_of(values: Sequence[Tracked], arrays: Sequence[Any], shape: Any, sizes: Any) -> list[Any]:
    known = [array if (c := constant(value)) is None else int(c) for value, array in zip(values, arrays)]
    return [clamp(start, whole - size) for start, whole, size in zip(known, shape, sizes)]


def scratch_for(value: Array) -> Any:
    """Return a buffer for `value` from which `load_window` can take any window."""
    shape = value.shape if len(value.shape) > 1 else (1, *value.shape)
    tiles = [tile_size(len(shape), axis) for axis in range(len(shape))]
    # A window that spans tiles is loaded with one tile more than it covers.
    padded = [
        size if size == 1 or tile == 1 else pl.cdiv(size, tile) * tile + tile * (size > tile)
        for size, tile in zip(shape, tiles)
    ]
    return pltpu.VMEM(tuple(padded), wide_type(value.dtype))


def fill(ref: Ref, x: Array) -> None:
    x = widen(x if x.ndim > 1 else x[None])
    ref[tuple(slice(0, size) for size in x.shape)] = x


def load_window(ref: Ref, starts: Sequence[Any], sizes: Sequence[int], dtype: Any) -> Any:
    """Load whole tiles around a window and rotate the window to their corner."""
    rank, shape = len(ref.shape), tuple(sizes)
    starts, sizes = [0, *starts][-rank:], [1, *sizes][-rank:]
    indices, shifts = [], {}
    for axis, (start, size) in enumerate(zip(starts, sizes)):
        tile = tile_size(rank, axis)
        if isinstance(start, int) or tile == 1 or (tile == SUBLANES and size == 1):
            indices.append(pl.ds(start, size))
            continue
        length = min(pl.cdiv(size + tile - 1, tile) * tile, ref.shape[axis])
        base = jnp.minimum(start & -tile, ref.shape[axis] - length) if length < ref.shape[axis] else 0
        indices.append(pl.ds(0 if isinstance(base, int) else pl.multiple_of(base, tile), length))
        shifts[axis] = lax.rem(length - (start - base), length)
    x = ref[tuple(indices)]
    for axis, amount in shifts.items():
        x = part(rotate(x, amount, axis), axis, 0, sizes[axis])
    return narrow(x.reshape(shape), dtype)


def window(x: Array, starts: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Like `lax.dynamic_slice`, for starts that `clamp` has limited."""
    for axis, (start, size) in enumerate(zip(starts, sizes)):
        if isinstance(start, int):
            x = part(x, axis, start, start + size)
    if all(isinstance(start, int) for start in starts):
        return x

    def through(ref: Ref) -> Any:
        fill(ref, x)
        return load_window(ref, [0 if isinstance(start, int) else start for start in starts], sizes, x.dtype)

    return pl.run_scoped(through, scratch_for(x))


def place(update: Array, starts: Sequence[Any], shape: Sequence[int]) -> tuple[Any, Any]:
    """Return an array of `shape` that holds `update` at `starts`, and the mask of that window.

    A start is an int, a scalar, or an array of `shape` that is constant along the window.
    """
    update, inside = widen(update), jnp.full(shape, True)
    for axis, (start, whole) in enumerate(zip(starts, shape)):
        size = update.shape[axis]
        if size == whole:
            continue
        offset = iota(shape, axis) - start
        inside &= (offset >= 0) & (offset < size)
        if size == 1:
            continue
        if isinstance(start, int):
            update = extend(update, axis, start, whole - start - size)
        elif start.ndim:
            rows = [part(update, axis, i, i + 1) for i in range(size)]
            update = rows[0]
            for i, row in enumerate(rows[1:], 1):
                update = jnp.where(offset == i, row, update)
        else:
            padded = extend(update, axis, 0, whole - size + -whole % tile_size(len(shape), axis))
            update = part(rotate(padded, start, axis), axis, 0, whole)
    return jnp.broadcast_to(update, shape), inside


@RULES.rule("dynamic_slice", "through scratch memory", NO_RULE)
def _dynamic_slice(site: Site, x: Array, *starts: Array) -> Any:
    sizes = site.out.shape
    return window(x, starts_of(site.inputs[1:], starts, x.shape, sizes), sizes)


@RULES.rule("dynamic_update_slice", "as a rotation and a select", NO_RULE)
def _dynamic_update_slice(site: Site, x: Array, update: Array, *starts: Array) -> Any:
    if update.shape == x.shape:
        return update
    placed, inside = place(update, starts_of(site.inputs[2:], starts, x.shape, update.shape), x.shape)
    return narrow(jnp.where(inside, placed, widen(x)), x.dtype)
