"""Products: `tt.dot` where it takes them, in tiles that fit shared memory, or else multiply and add."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from torch_pallas._private.types import Equation
from torch_pallas.backends.gpu.codegen import arrays, reductions, tiles
from torch_pallas.backends.gpu.codegen.arrays import Array
from torch_pallas.backends.gpu.codegen.tiles import Window
from torch_pallas.backends.gpu.codegen.unit import Emitter, unit
from torch_pallas.backends.gpu.loops import is_tuned
from torch_pallas.backends.gpu.resources import DEPTH_BYTES
from torch_pallas.backends.gpu.ttir import arith, casts, tensors
from torch_pallas.backends.gpu.ttir.control import Values
from torch_pallas.backends.gpu.ttir.ops import F32, F64, I8, I32, Shape, Value, emit

_SIDE = 16  # the least that tensor cores contract over
_RESULT_TILE = 128 * 128
_EXACT_VOLUME = 2**18  # Triton unrolls every multiply of a dot that is not for tensor cores


@dataclass(frozen=True)
class _Factor:
    """An operand, with its dimensions sorted into batch, free and contracted ones."""

    array: Array
    batch: Sequence[int]
    contracted: Sequence[int]

    @property
    def free(self) -> list[int]:
        return [a for a in range(len(self.array.shape)) if a not in (*self.batch, *self.contracted)]

    def sizes(self, axes: Sequence[int]) -> Shape:
        return tuple(self.array.shape[axis] for axis in axes)

    def at(self, batch: Window, free: Window, contracted: Window) -> Value:
        by_axis = dict(zip([*self.batch, *self.free, *self.contracted], [*batch, *free, *contracted]))
        return self.array.at([by_axis[axis] for axis in range(len(by_axis))])

    def matrix(self, starts: Sequence[Window], tile: Sequence[Shape], dtype: np.dtype, right: bool) -> Value:
        """One tile as `[batch,] free, contracted`, or with the last two swapped for the `right` operand."""
        order = (0, 2, 1) if right else (0, 1, 2)
        sides = tuple(side for group in order for side in tile[group])
        indices = iter(tiles.window_at([start for group in order for start in starts[group]], sides))
        window = {group: [next(indices) for _ in tile[group]] for group in order}
        value = casts.convert(self.at(window[0], window[1], window[2]), dtype)
        if not self.array.zero_padded:
            value = arith.select(tiles.inside(window[2], self.sizes(self.contracted)), value, 0)
        shape = tensors.extent(tuple(math.prod(tile[group]) for group in order))
        return tensors.reshape(tensors.broadcast(value, tensors.extent(sides)), shape)


def _precision(eqn: Equation, dtype: np.dtype) -> tuple[np.dtype, str]:
    """The type in which the operands go to `tt.dot`, and its `inputPrecision`."""
    asked, fast = eqn.params["precision"], unit().target.platform == "cuda"
    if isinstance(asked, lax.DotAlgorithmPreset) and asked != lax.DotAlgorithmPreset.DEFAULT:
        halves = {"BF16_BF16": np.dtype(jax.numpy.bfloat16), "F16_F16": np.dtype(np.float16)}
        if "_X" not in asked.name and (narrow := halves.get(asked.name.rpartition("_")[0])) is not None:
            return narrow, "ieee"
        mode = "tf32" if asked.name == "TF32_TF32_F32" else "tf32x3" if "_X3" in asked.name else "ieee"
    else:
        exact = isinstance(asked, lax.DotAlgorithm) or (
            isinstance(asked, tuple) and lax.Precision.HIGHEST in asked
        )
        mode = "ieee" if exact else "tf32"
    return dtype, mode if fast and dtype == F32 else "ieee"


def _operand_dtype(a: np.dtype, b: np.dtype, result: np.dtype) -> np.dtype:
    if not tensors.is_float(result):
        return I8 if a == b == I8 and result.itemsize <= 4 else reductions.working_dtype(result)
    # Every 8-bit number is exactly a bfloat16.
    a, b = (np.dtype(jax.numpy.bfloat16) if dtype.itemsize == 1 else dtype for dtype in (a, b))
    return F64 if F64 in (a, b, result) else a if a == b and tensors.is_float(a) else F32


def _has_tensor_cores() -> bool:
    """Triton uses none before sm80. It multiplies in floats there, which its verifier refuses for int8."""
    target = unit().target
    return target.platform != "cuda" or int(target.arch) >= 80


def _dot(eqn: Equation, a: Array, b: Array) -> Array:
    (a_contracted, b_contracted), (a_batch, b_batch) = eqn.params["dimension_numbers"]
    left, right = _Factor(a, a_batch, a_contracted), _Factor(b, b_batch, b_contracted)
    aval = eqn.outvars[0].aval
    dtype, precision = _precision(
        eqn, _operand_dtype(a.exact_in or a.dtype, b.exact_in or b.dtype, aval.dtype)
    )
    groups = [left.sizes(a_batch), left.sizes(left.free), right.sizes(right.free), left.sizes(a_contracted)]
    batch, rows, columns, depth = (math.prod(tiles.padded(group)) for group in groups)
    supported = _has_tensor_cores() if dtype == I8 else tensors.is_float(dtype) and dtype != F64
    if not supported or depth < _SIDE * (2 if dtype == I8 else 1) or min(rows, columns) < 2:
        why = "it takes matrices of floats, or from sm80 on of int8, with at least 16 elements to sum over"
        unit().note("wrote a product as multiplications and a sum", f"tt.dot refuses it: {why}")
        return _multiplied(left, right, groups, aval)
    sides = _tile_sides(left, right, (batch, rows, columns, depth), dtype, precision)
    if sides != (batch, rows, columns, depth):
        unit().note("cut a product into tiles", "the operands of tt.dot must fit in shared memory")
        left, right = (_sliceable(factor) for factor in (left, right))
    elif any(len(tensors.extent(group)) > 1 for group in groups) or batch > 1:
        unit().note("flattened a product's operands to matrices", "tt.dot takes one dimension of each kind")
    return _in_tiles(
        left, right, groups, [tiles.bounded(g, n) for g, n in zip(groups, sides)], aval, dtype, precision
    )


def _sliceable(factor: _Factor) -> _Factor:
    array = arrays.spilled(factor.array) if factor.array.shuffles else factor.array
    return _Factor(array, factor.batch, factor.contracted)


def _tile_sides(left: _Factor, right: _Factor, sides: Shape, dtype: np.dtype, precision: str) -> Shape:
    current, (batch, rows, columns, depth) = unit(), sides
    least = _SIDE * (2 if dtype == I8 else 1)
    if batch * rows * columns > current.room.value or min(rows, columns) < _SIDE:
        batch = 1
    if rows * columns > current.room.value:
        while rows * columns > min(_RESULT_TILE, current.room.value):
            rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    # Operands that come straight from memory are cheap to cut, and smaller tiles leave room to pipeline.
    cheap = not (left.array.shuffles or right.array.shuffles or is_tuned(current.call))
    room = current.room.shared // (2 if cheap else 1) // dtype.itemsize
    is_exact = dtype == F32 and precision == "ieee" and current.target.platform == "cuda"
    unrolled = is_exact or not _has_tensor_cores()

    if cheap and (rows + columns) * depth > room and min(rows, columns) >= 4 * _SIDE:
        depth = min(depth, DEPTH_BYTES // dtype.itemsize)

    def too_big() -> bool:
        operands = (
            batch * max(rows, columns) * depth > current.room.value or batch * (rows + columns) * depth > room
        )
        return operands or (unrolled and batch * rows * columns * depth > _EXACT_VOLUME)

    while too_big() and (batch > 1 or depth > least or max(rows, columns) > _SIDE):
        if batch > 1:
            batch = 1
        elif depth > least:
            depth //= 2
        else:
            rows, columns = (rows // 2, columns) if rows > columns else (rows, columns // 2)
    return batch, rows, columns, depth


def _in_tiles(
    left: _Factor,
    right: _Factor,
    groups: list[Shape],
    tile: list[Shape],
    aval: Any,
    dtype: np.dtype,
    precision: str,
) -> Array:
    batch, rows, columns, depth = tile
    result_tile, total_dtype = (*batch, *rows, *columns), I32 if dtype == I8 else F32
    shape = tensors.extent(tuple(map(math.prod, tile[:3])))

    def make(starts: Window) -> Value:
        at_batch, at_rows, at_columns = _grouped(starts, tile[:3])

        def step(at_depth: Window, carried: Values) -> Values:
            a = left.matrix([at_batch, at_rows, at_depth], [batch, rows, depth], dtype, right=False)
            b = right.matrix([at_batch, at_columns, at_depth], [batch, columns, depth], dtype, right=True)
            return [emit("tt.dot", [a, b, carried[0]], carried[0].like(), precision=precision)]

        (total,) = tiles.over_tiles(groups[3], depth, step, [tensors.constant(0, total_dtype, shape)])
        return casts.convert(tensors.reshape(total, tensors.extent(result_tile)), aval.dtype)

    return arrays.produced(tuple(aval.shape), aval.dtype, result_tile, make)


def _grouped(window: Window, groups: Sequence[Shape]) -> list[Window]:
    indices = iter(window)
    return [[next(indices) for _ in group] for group in groups]


def _multiplied(left: _Factor, right: _Factor, groups: list[Shape], aval: Any) -> Array:
    """Exact, whatever the precision. The summed dimensions go where a row-major right operand has them."""
    dtype, (batch, rows, columns, depth) = reductions.working_dtype(aval.dtype), groups
    rows_first = bool(right.free) and right.free[-1] == len(right.array.shape) - 1
    order = [batch, rows, depth, columns] if rows_first else groups

    def formula(window: Window) -> Value:
        at_batch, at_rows, third, fourth = _grouped(window, order)
        at_depth, at_columns = (third, fourth) if rows_first else (fourth, third)
        a, b = left.at(at_batch, at_rows, at_depth), right.at(at_batch, at_columns, at_depth)
        return arith.mul(casts.convert(a, dtype), casts.convert(b, dtype))

    shape = tuple(size for group in order for size in group)
    products = arrays.computed(jax.ShapeDtypeStruct(shape, dtype), formula, [left.array, right.array])
    first = len(batch) + len(rows) + (0 if rows_first else len(columns))
    return reductions.reduced("add", products, range(first, first + len(depth)), aval.dtype)


RULES: dict[str, Emitter] = {"dot_general": _dot}
