"""Reductions and running totals. Padding is replaced by the operation's neutral element first."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_pallas._private.types import Equation
from torch_pallas.backends.gpu.codegen import arrays, memory, shapes, tiles
from torch_pallas.backends.gpu.codegen.arrays import Array
from torch_pallas.backends.gpu.codegen.tiles import Window
from torch_pallas.backends.gpu.codegen.unit import Emitter
from torch_pallas.backends.gpu.ttir import arith, casts, control, tensors
from torch_pallas.backends.gpu.ttir.control import Values
from torch_pallas.backends.gpu.ttir.ops import F32, I32, Shape, Value


def working_dtype(dtype: np.dtype) -> np.dtype:
    """Narrow types are combined in 32 bits."""
    return dtype if dtype.itemsize >= 4 else F32 if tensors.is_float(dtype) else I32


def _neutral(kind: str, dtype: np.dtype) -> Value:
    low, high = (-np.inf, np.inf) if tensors.is_float(dtype) else arith.limits(dtype)
    number = {"mul": 1, "and": -1, "max": low, "min": high}.get(kind, 0)
    return casts.convert(tensors.constant(number, dtype), working_dtype(dtype))


def _tile_at(kind: str, x: Array, starts: Window, tile: Shape, axes: Sequence[int]) -> Value:
    window = tiles.window_at(starts, tile)
    value = casts.convert(x.at(window), working_dtype(x.dtype))
    if not (x.zero_padded and kind == "add" and all(x.shape[axis] > 1 for axis in axes)):
        real = tiles.inside([window[axis] for axis in axes], [x.shape[axis] for axis in axes])
        value = arith.select(real, value, _neutral(kind, x.dtype))
    return tensors.broadcast(value, tensors.extent(tile))


def _lane(tile: Shape, axis: int) -> int:
    return len(tensors.extent(tile[:axis]))


def reduced(kind: str, x: Array, axes: Sequence[int], dtype: np.dtype) -> Array:
    axes, tile = sorted(axes), tiles.tile_of(x.shape)
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]

    def make(outer: Window) -> Value:
        def step(inner: Window, carried: Values) -> Values:
            by_axis = dict(zip([*kept, *axes], [*outer, *inner]))
            value = _tile_at(kind, x, [by_axis[axis] for axis in range(len(tile))], tile, axes)
            return [value if carried[0] is start else arith.binary(kind, carried[0], value)]

        start = tensors.broadcast(_neutral(kind, x.dtype), tensors.extent(tile))
        (total,) = tiles.over_tiles([x.shape[a] for a in axes], [tile[a] for a in axes], step, [start])
        for axis in reversed(axes):
            total = arith.fold(kind, total, _lane(tile, axis)) if tile[axis] > 1 else total
        return casts.convert(total, dtype)

    return arrays.produced(tuple(x.shape[a] for a in kept), dtype, tuple(tile[a] for a in kept), make)


def _reduce(kind: str, eqn: Equation, x: Array) -> Array:
    return reduced(kind, x, eqn.params["axes"], x.dtype)


def _running(kind: str, x: Array, axis: int) -> Array:
    tile = tiles.tile_of(x.shape)

    def within_tile(starts: Window) -> Value:
        window = tiles.window_at(starts, tile)
        value = tensors.broadcast(casts.convert(x.at(window), working_dtype(x.dtype)), tensors.extent(tile))
        return arith.running(kind, value, _lane(tile, axis)) if tile[axis] > 1 else value

    if tile[axis] >= x.shape[axis]:
        return arrays.produced(x.shape, x.dtype, tile, lambda at: casts.convert(within_tile(at), x.dtype))
    result = memory.allocate(x.shape, x.dtype)
    across = (*tile[:axis], 1, *tile[axis + 1 :])
    sides = [
        position
        for position in range(len(tensors.extent(tile)))
        if tile[axis] == 1 or position != _lane(tile, axis)
    ]

    def along(starts: Window, _: Values) -> Values:
        def step(start: Value, carried: Values) -> Values:
            corner = [*starts[:axis], start, *starts[axis + 1 :]]
            before = tensors.spread(carried[0], sides, len(tensors.extent(tile)))
            totals = arith.binary(kind, before, within_tile(corner))
            result.store(tiles.window_at(corner, tile), casts.convert(totals, x.dtype))
            last = tensors.lanes(across)
            last[axis] = tensors.constant(tile[axis] - 1, I32)
            return [arrays.in_registers(tile, totals).at(last)]

        first = tensors.broadcast(_neutral(kind, x.dtype), tensors.extent(across))
        control.loop(0, x.shape[axis], [first], step, step=tile[axis], disjoint=True)
        return ()

    tiles.over_tiles([*x.shape[:axis], 1, *x.shape[axis + 1 :]], across, along)
    return arrays.loaded(result)


def _cumulative(kind: str, eqn: Equation, x: Array) -> Any:
    axis = eqn.params["axis"]
    if not eqn.params["reverse"]:
        return _running(kind, x, axis)
    return shapes.flipped(_running(kind, shapes.flipped(x, [axis]), axis), [axis])


_KINDS = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
RULES: dict[str, Emitter] = {
    **{f"reduce_{name}": functools.partial(_reduce, kind) for name, kind in _KINDS.items()},
    **{f"reduce_{kind}": functools.partial(_reduce, kind) for kind in ("and", "or", "xor")},
    **{f"cum{name}": functools.partial(_cumulative, kind) for name, kind in _KINDS.items()},
}
