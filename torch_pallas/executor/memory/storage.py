"""The arrays that hold the contents of refs, and how a box of elements is read from one or written to one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private import kernels
from torch_pallas._private.types import Array
from torch_pallas.executor.indices import Index, is_static, typed
from torch_pallas.executor.memory.bits import Bits, packed

# Copying an array costs little below this many elements, or this many times the part that is read.
SMALL_ARRAY, FEW_PARTS = 2**14, 16


@dataclass(eq=False)
class Cell:
    """What a ref holds at this point of the trace."""

    value: Any


@dataclass(frozen=True)
class Mode:
    """Options that depend on the use of the program: running it on a CPU, or differentiating it."""

    for_cpu: bool = True  # for XLA's CPU compiler
    differentiable: bool = False
    printing: bool = False  # whether host callbacks may be used for debug_print

    def blank(self, shape: Sequence[int], dtype: Any) -> Any:
        """Return memory that nothing has written, filled as Pallas's interpreter fills it."""
        if kernels.is_semaphore(dtype):
            return jnp.zeros(shape, np.int32)
        # A NaN that the kernel discards would still reach a gradient, as 0 * NaN.
        if self.differentiable:
            return jnp.zeros(shape, dtype)
        if jnp.issubdtype(dtype, jnp.integer):
            return jnp.full(shape, jnp.iinfo(dtype).min, dtype)
        return (
            jnp.full(shape, np.nan, dtype) if jnp.issubdtype(dtype, jnp.floating) else jnp.zeros(shape, dtype)
        )

    def take(self, array: Array, starts: Sequence[Index], sizes: Sequence[int]) -> Any:
        """Return a box that lies inside `array`."""
        if tuple(sizes) == array.shape:
            return array
        if isinstance(array, Bits):
            return array.take(starts, sizes, self)
        if is_static(*starts):
            return lax.slice(array, starts, [start + size for start, size in zip(starts, sizes)])
        return lax.dynamic_slice(array, [typed(s) for s in starts], sizes, allow_negative_indices=False)

    def place(self, array: Array, box: Array, starts: Sequence[Index]) -> Any:
        """Return `array` with a box inside it replaced."""
        if box.shape == array.shape:
            return in_form_of(array, box)
        if isinstance(array, Bits):
            return array.place(box, starts, self)
        return lax.dynamic_update_slice(array, box, [typed(s) for s in starts], allow_negative_indices=False)

    def detached(self, part: Array, cell: Cell) -> Any:
        """Return a slice that was read from `cell`, with a fence so that XLA reads it before the cell's next write.

        XLA would otherwise put the read off until the part is used, and copy the whole array to keep it.
        """
        is_small = math.prod(cell.value.shape) <= max(SMALL_ARRAY, FEW_PARTS * math.prod(part.shape))
        if not self.for_cpu or self.differentiable or is_small:
            return part
        origin = [0] * len(cell.value.shape)
        corner = dense(self.take(cell.value, origin, [1] * len(origin)))
        part, corner = fenced(part, corner)
        cell.value = self.place(cell.value, corner, origin)
        return part

    def kept(self, array: Array) -> Any:
        """Return `array` in the representation that a cell stores it in."""
        return packed(array) if self.for_cpu and not self.differentiable else array


def fenced(*arrays: Array) -> tuple[Any, ...]:
    """Return the arrays behind a barrier that XLA cannot fuse across. The last one must not be empty."""
    corner = lax.slice(arrays[-1], [0] * arrays[-1].ndim, [1] * arrays[-1].ndim)
    # Older XLA drops a barrier before it fuses, but after it has folded the branches that it can.
    always = lax.optimization_barrier((corner == corner) | (corner != corner)).reshape(())
    return lax.cond(always, lambda: arrays, lambda: tuple(map(jnp.zeros_like, arrays)))


def dense(array: Array) -> Any:
    """Return a cell's contents as an ordinary JAX array."""
    return lax.bitcast_convert_type(array.words, array.dtype) if isinstance(array, Bits) else array


def in_form_of(old: Array, new: Array) -> Any:
    """Return `new` in the representation of `old`, since a loop's carry must keep its type."""
    if isinstance(old, Bits) and not isinstance(new, Bits):
        return Bits(lax.bitcast_convert_type(new, old.words.dtype), old.dtype)
    return new if isinstance(old, Bits) else dense(new)


def reshaped(array: Array, shape: Sequence[int]) -> Any:
    return array if array.shape == tuple(shape) else lax.reshape(dense(array), tuple(shape))


def strong(value: Array, dtype: Any) -> Any:
    """Return `value` as an array that is not weakly typed, as a loop's carry must be."""
    if isinstance(value, Bits) or jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return value
    return lax.convert_element_type(value, dtype)
