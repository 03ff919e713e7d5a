"""Gathers from values and scatters into them."""

import functools
from typing import Any

import numpy as np
from jax import lax

from torch_pallas._private.types import Equation
from torch_pallas.backends.gpu.codegen import arrays, memory, tiles
from torch_pallas.backends.gpu.codegen.arrays import Array
from torch_pallas.backends.gpu.codegen.reductions import working_dtype
from torch_pallas.backends.gpu.codegen.tiles import Window
from torch_pallas.backends.gpu.codegen.unit import Emitter, unit
from torch_pallas.backends.gpu.ttir import arith, casts, tensors
from torch_pallas.backends.gpu.ttir.ops import I32, Shape, Value
from torch_pallas.ir.traits import gather_axes


def _place(eqn: Equation, indices: Array, window: Window, sides: Shape) -> tuple[Window, Value]:
    """Where a window of a gather's result or a scatter's updates lies in the operand, and whether it was inside."""
    (follows, rows, lasts), zero, valid = gather_axes(eqn, sides), tensors.constant(0, I32), []
    place = [window[follows[axis]] if axis in follows else zero for axis in range(eqn.invars[0].aval.ndim)]
    for n, (axis, last) in enumerate(lasts.items()):
        start = arrays.as_index(indices.at([*(window[row] for row in rows), tensors.constant(n, I32)]))
        valid.append(arith.within(start, last + 1))
        place[axis] = arith.add(place[axis], arith.clamp(start, 0, last))
    return place, arith.all_of(*valid)


def _gather(eqn: Equation, x: Array, indices: Array) -> Array:
    aval, params = eqn.outvars[0].aval, eqn.params

    def formula(window: Window) -> Value:
        place, valid = _place(eqn, indices, window, aval.shape)
        if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return x.at(place)
        return arith.select(valid, x.at(place), tensors.constant(params["fill_value"], x.dtype))

    return arrays.computed(aval, formula, [x, indices])


def _scatter(kind: str | None, eqn: Equation, x: Array, indices: Array, updates: Array) -> Any:
    """Go through global memory. Without an atomic `kind`, a function takes the updates one at a time."""
    dtype = x.dtype if kind is None else working_dtype(x.dtype)
    function = None if kind else eqn.params["update_jaxpr"]
    result = memory.allocate(x.shape, dtype)
    tiles.each_window(x.shape, lambda window: result.store(window, casts.convert(x.at(window), dtype)))
    clips = eqn.params["mode"] == lax.GatherScatterMode.CLIP

    def scatter(window: Window) -> None:
        place, valid = _place(eqn, indices, window, updates.shape)
        mask = arith.all_of(tiles.inside(window, updates.shape), *([] if clips else [valid]))
        value = tensors.aligned(casts.convert(updates.at(window), dtype), *window)[0]
        if kind is not None:
            result.update(kind, place, value, mask)
            return
        if function is not None:
            old, new = arrays.in_registers((), result.load(place, mask)), arrays.in_registers((), value)
            value = unit().run(function, [old, new])[0].scalar
        result.store(place, value, mask)

    tile = None if function is None else (1,) * len(updates.shape)
    tiles.each_window(updates.shape, scatter, tile, disjoint=kind is not None)
    return arrays.computed(x, lambda window: casts.convert(result.load(window), np.dtype(x.dtype)))


def _scatter_sub(eqn: Equation, x: Array, indices: Array, updates: Array) -> Array:
    return _scatter("add", eqn, x, indices, unit().apply(lax.neg, updates)[0])


RULES: dict[str, Emitter] = {
    "gather": _gather,
    **dict.fromkeys(("scatter-sub", "scatter_sub"), _scatter_sub),
    **dict.fromkeys(("scatter", "scatter-mul", "scatter_mul"), functools.partial(_scatter, None)),
    **{f"scatter{s}{k}": functools.partial(_scatter, k) for s in "-_" for k in ("add", "max", "min")},
}
