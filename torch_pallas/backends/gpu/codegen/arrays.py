"""The values of a kernel's body.

A value that fits is a tensor in registers, with each side padded to a power of two. It may also have a
formula for any window of it, so that a slice of a loaded block is just another load. A value that does not
fit has only the formula, and whatever uses it loops over tiles.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_pallas._private import gpu
from torch_pallas.backends.gpu.codegen import memory, tiles
from torch_pallas.backends.gpu.codegen.memory import Memory
from torch_pallas.backends.gpu.codegen.tiles import Window
from torch_pallas.backends.gpu.codegen.unit import unit
from torch_pallas.backends.gpu.ttir import arith, casts, tensors
from torch_pallas.backends.gpu.ttir.control import Values
from torch_pallas.backends.gpu.ttir.ops import BOOL, I8, I32, Shape, Value, once

Formula = Callable[[Window], Value]

# The most operations that a formula may repeat, for a value that fits and for one that does not.
_SMALL_COST, _LARGE_COST = 48, 160


@dataclass(frozen=True, eq=False)
class Array:
    shape: Shape
    dtype: np.dtype
    tensor: Value | None = None  # broadcasts to the padded shape, less its sides of 1
    formula: Formula | None = None
    cost: int = 0  # the operations behind `formula`
    shuffles: bool = False  # whether taking a part of it moves data between threads
    zero_padded: bool = False  # whether it is 0 at indices past its shape
    exact_in: np.dtype | None = None  # the narrow float that it was widened from

    def at(self, window: Window) -> Value:
        """The elements at `window`. Those at indices outside the shape may be anything."""
        zero = tensors.constant(0, I32)
        window = [index if size != 1 else zero for index, size in zip(window, self.shape)]
        if self.tensor is not None:
            indices = [index for index, size in zip(window, self.shape) if size > 1]
            # When an integer tensor gains an axis, Triton may think it a multiple of more than it is.
            spreads = self.dtype.kind in "iu" and any(len(i.shape) > len(self.tensor.shape) for i in indices)
            if self.formula is None or (_lanes_of(self.tensor, indices) is not None and not spreads):
                return _read(self.tensor, indices)
        formula = self.formula
        assert formula is not None
        return once((self, *window), lambda: formula(window))

    @property
    def scalar(self) -> Value:
        return self.at([tensors.constant(0, I32)] * len(self.shape))

    @property
    def full_tensor(self) -> Value:
        assert self.tensor is not None
        return tensors.broadcast(self.tensor, tensors.extent(tiles.padded(self.shape)))


def _lanes_of(tensor: Value, indices: Window) -> list[int] | None:
    """Where the tensor's axes lie in the window, if the window takes all of it in order."""
    pairs = [(size, index) for size, index in zip(tensor.shape, indices) if size > 1]
    lanes = [i.lane for size, i in pairs if i.lane is not None and i.shape[i.lane] == size]
    return lanes if len(set(lanes)) == len(pairs) else None


def _read(tensor: Value, indices: Window) -> Value:
    if not tensor.shape:
        return tensor
    indices = [index for size, index in zip(tensor.shape, indices) if size > 1]
    dense = tensors.extent(tensor.shape)
    rank, axes = max(len(index.shape) for index in indices), [a for a, n in enumerate(tensor.shape) if n > 1]
    if rank == len(tensor.shape) and _lanes_of(Value(dense, I32), indices) == axes:
        return tensor
    tensor = tensors.reshape(tensor, dense)
    if (lanes := _lanes_of(tensor, indices)) is not None:
        return tensors.spread(tensor, lanes, rank)
    bits = (
        casts.convert(tensor, I8)
        if tensor.dtype == BOOL
        else casts.bitcast(tensor, tensors.bits_of(tensor.dtype))
    )
    for axis in reversed(range(len(indices))):
        if not indices[axis].shape:
            bits = _picked(bits, axis, indices.pop(axis))
    if (lanes := _lanes_of(bits, indices)) is not None:
        bits = tensors.spread(bits, lanes, rank)
    else:
        wrapped = [
            i if tensors.number_of(arith.within(i, n)) else arith.both(i, n - 1)
            for i, n in zip(indices, bits.shape)
        ]
        flat = tiles.ravel(wrapped, bits.shape)
        bits = tensors.take(bits, flat)
    return casts.convert(bits, BOOL) if tensor.dtype == BOOL else casts.bitcast(bits, tensor.dtype)


def _picked(bits: Value, axis: int, index: Value) -> Value:
    """One slice across `axis`, as an integer sum in which every other slice is 0."""
    wide = casts.convert(bits, max(bits.dtype, I32, key=lambda dtype: dtype.itemsize))
    chosen = arith.select(arith.compare("eq", tensors.lanes(bits.shape)[axis], index), wide, 0)
    return casts.convert(arith.fold("add", tensors.broadcast(chosen, bits.shape), axis), bits.dtype)


def dtype_of(like: Any) -> np.dtype:
    """A Threefry key is kept as one 64-bit number."""
    return np.dtype(np.uint64) if gpu.key_functions(like.dtype) else like.dtype


def in_registers(shape: Shape, tensor: Value, *, zero_padded: bool = False) -> Array:
    return Array(shape, tensor.dtype, tensor, shuffles=bool(tensor.shape), zero_padded=zero_padded)


def computed(
    like: Any,
    formula: Formula,
    operands: Sequence[Array] = (),
    *,
    view: bool = False,
    zero_padded: bool = False,
) -> Array:
    """An array with the shape and dtype of `like`. A `view` only moves the elements of its operands."""
    shape, dtype = tuple(like.shape), dtype_of(like)
    cost, shuffles = 1 + sum(a.cost for a in operands), any(a.shuffles for a in operands)
    if not tiles.fits(shape):
        unit().note(
            "worked through large values one tile at a time",
            f"one program's registers hold about {unit().room.value} elements of a value",
        )
        array = Array(shape, dtype, None, formula, cost, shuffles, zero_padded)
        return array if cost <= _LARGE_COST else spilled(array)
    tensor = formula(tensors.lanes(tiles.padded(shape)))
    if not tensor.shape or cost > _SMALL_COST or (shuffles and not view):
        return in_registers(shape, tensor, zero_padded=zero_padded)
    return Array(shape, dtype, tensor, formula, cost, shuffles, zero_padded)


def loaded(source: Memory) -> Array:
    """What `source` holds, which must not change while the array is in use."""
    return computed(source, source.load, zero_padded=True)


def write(destination: Memory, array: Array) -> None:
    tiles.each_window(array.shape, lambda window: destination.store(window, array.at(window)))


def spilled(array: Array) -> Array:
    """A copy of `array` in global memory."""
    copy = memory.allocate(array.shape, array.dtype)
    write(copy, array)
    return loaded(copy)


def frozen(like: Any, formula: Formula, *, zero_padded: bool = False) -> Array:
    """What `formula` gives now, once for each element."""
    shape = tuple(like.shape)
    if tiles.fits(shape):
        return in_registers(shape, formula(tensors.lanes(tiles.padded(shape))), zero_padded=zero_padded)
    return spilled(computed(like, formula))


def produced(shape: Shape, dtype: np.dtype, tile: Shape, make: Callable[[Window], Value]) -> Array:
    """The array whose tile at `starts` is `make(starts)`."""
    if tile == tiles.padded(shape):
        return in_registers(shape, make([tensors.constant(0, I32)] * len(shape)))
    result = memory.allocate(shape, dtype)

    def step(starts: Window, carried: Values) -> Values:
        result.store(tiles.window_at(starts, tile), make(starts))
        return ()

    tiles.over_tiles(shape, tile, step)
    return loaded(result)


def literal(value: Any, like: Any) -> Array:
    numbers, shape, dtype = np.asarray(value).reshape(-1), tuple(like.shape), np.dtype(like.dtype)
    if math.prod(shape) == 1:
        return in_registers(shape, tensors.constant(numbers[0], dtype))

    def formula(window: Window) -> Value:
        flat, result = tiles.ravel(window, shape), tensors.constant(0, dtype)
        for position, number in enumerate(numbers):
            if not position or number.tobytes() != numbers[position - 1].tobytes():
                result = arith.select(
                    arith.compare("ge", flat, position), tensors.constant(number, dtype), result
                )
        return result

    return computed(like, formula)


def as_index(value: Value) -> Value:
    """An integer as int32. One that is too large for that stays too large for any array."""
    low, high = arith.limits(value.dtype)
    return casts.convert(arith.clamp(value, max(low, -(2**31)), min(high, 2**31 - 1)), I32)
