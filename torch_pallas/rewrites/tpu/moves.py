"""The data movements that the TPU rewrites are written with. None of them changes a value."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private.types import Array
from torch_pallas.rewrites.tpu.chip import LANES, SUBLANES, is_float, is_word


def wide_type(dtype: Any) -> Any:
    return jnp.dtype(dtype if is_word(dtype) else jnp.float32 if is_float(dtype) else jnp.int32)


def widen(x: Any) -> Any:
    """Convert a packed or boolean array to 32 bits."""
    return x if is_word(x.dtype) else x.astype(wide_type(x.dtype))


def narrow(x: Array, dtype: Any) -> Any:
    """Undo `widen`."""
    return x if x.dtype == dtype else x != 0 if dtype == jnp.bool_ else x.astype(dtype)


def iota(shape: Sequence[int], axis: int) -> Any:
    return lax.broadcasted_iota(jnp.int32, tuple(shape), axis % len(shape))


def resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return tuple(size if dim == axis % len(shape) else old for dim, old in enumerate(shape))


def part(x: Array, axis: int, start: int, stop: int) -> Any:
    return x if (start, stop) == (0, x.shape[axis]) else lax.slice_in_dim(x, start, stop, axis=axis % x.ndim)


def extend(x: Array, axis: int, before: int, after: int, fill: Any = 0) -> Any:
    """Pad one axis of `x`."""
    first, last = (jnp.full(resized(x.shape, axis, n), fill, x.dtype) if n else None for n in (before, after))
    parts = [piece for piece in (first, x, last) if piece is not None]
    return lax.concatenate(parts, axis % x.ndim) if len(parts) > 1 else x


def tile_size(rank: int, axis: int) -> int:
    """Return how far a vector register reaches along an axis."""
    return {1: LANES, 2: SUBLANES}.get(rank - axis % rank, 1)


def rotate(x: Array, amount: Any, axis: int) -> Any:
    """Move each element towards the end of `axis`, cyclically. A traced `amount` must not be negative."""
    if isinstance(amount, int):
        amount %= x.shape[axis]
        if not amount:
            return x
    return pltpu.roll(x, amount, axis % x.ndim)


def partner(x: Array, distance: int, axis: int) -> Any:
    """Swap the elements whose indices differ in the bit `distance`. The axis is a power of two long."""
    upper = (iota(x.shape, axis) & distance) != 0
    return jnp.where(upper, rotate(x, distance, axis), rotate(x, -distance, axis))


def settle(x: Array) -> Any:
    """Return `x` in the default vector layout, with its first element at the corner of a register.

    A rotation makes Mosaic choose that layout, and keeps it from merging the reshapes on either side.
    """
    slab = widen(x).reshape(1, *(x.shape if x.ndim > 1 else (1, x.size)))
    return narrow(pltpu.roll(slab, 0, 0).reshape(x.shape), x.dtype)


def swap_minor(x: Array) -> Any:
    return jnp.swapaxes(x, -1, -2)


def lay_flat(x: Array) -> Any:
    """Return an array whose last axis runs down the sublanes with that axis along the lanes."""
    return narrow(swap_minor(widen(x).reshape(*x.shape, 1)).reshape(x.shape), x.dtype)


def powers_below(limit: int) -> list[int]:
    return [1 << bit for bit in range(max(limit - 1, 0).bit_length())]


def next_power(size: int) -> int:
    return 1 << len(powers_below(size))


def gather_lanes(x: Array, wanted: Array, registers: Iterable[int]) -> Any:
    """Return `x[row, wanted[row, lane]]` for 128 lanes. `registers` has the first lane of each that may hold one."""
    numbers, shape, result = lax.GatherDimensionNumbers((), (1,), (1,), (0,), (0,)), (len(x), LANES), None
    lanes = jnp.broadcast_to(wanted & (LANES - 1), shape)[..., None]
    for base in registers:
        one = lax.gather(part(x, 1, base, base + LANES), lanes, numbers, (1, 1), mode="promise_in_bounds")
        result = one if result is None else jnp.where(jnp.broadcast_to(wanted, shape) >= base, one, result)
    return result
