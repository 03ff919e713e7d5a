"""Operations that only move elements. Each says which elements of its operands a window of its result is."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torch_pallas._private.types import Equation
from torch_pallas.backends.gpu.codegen import arrays, tiles
from torch_pallas.backends.gpu.codegen.arrays import Array
from torch_pallas.backends.gpu.codegen.tiles import Window
from torch_pallas.backends.gpu.codegen.unit import Emitter
from torch_pallas.backends.gpu.ttir import arith, casts, tensors
from torch_pallas.backends.gpu.ttir.ops import Shape, Value


def moved(like: Any, x: Array, source: Callable[[Window], Window], *, zero_padded: bool = False) -> Array:
    array = arrays.computed(
        like, lambda window: x.at(source(window)), [x], view=True, zero_padded=zero_padded
    )
    return dataclasses.replace(array, exact_in=x.exact_in)


def _result(eqn: Equation) -> Any:
    return eqn.outvars[0].aval


def _iota(eqn: Equation) -> Array:
    aval, axis = _result(eqn), eqn.params["dimension"]
    return arrays.computed(aval, lambda window: casts.convert(window[axis], aval.dtype))


def _broadcast(eqn: Equation, x: Array) -> Array:
    rank = len(_result(eqn).shape)
    axes = eqn.params.get("broadcast_dimensions", range(rank - len(x.shape), rank))
    return moved(_result(eqn), x, lambda window: [window[axis] for axis in axes])


def _transpose(eqn: Equation, x: Array) -> Array:
    back = np.argsort(eqn.params["permutation"])
    return moved(_result(eqn), x, lambda window: [window[axis] for axis in back], zero_padded=x.zero_padded)


def _reshape(eqn: Equation, x: Array) -> Any:
    if eqn.params.get("dimensions") is not None and eqn.primitive.name == "reshape":
        return NotImplemented
    old, new = x.shape, tuple(_result(eqn).shape)
    same_sides = tensors.extent(old) == tensors.extent(new)
    source = lambda window: tiles.before_reshape(window, old, new)
    result = moved(_result(eqn), x, source, zero_padded=x.zero_padded and same_sides)
    if same_sides or x.tensor is None or result.tensor is None or not _keeps_padding(old, new):
        return result
    return dataclasses.replace(
        result, tensor=tensors.reshape(x.full_tensor, tensors.extent(tiles.padded(new)))
    )


def _keeps_padding(old: Shape, new: Shape) -> bool:
    """Whether reshaping the padded tensor puts every element in its place."""
    groups = tiles.reshaped_groups(old, new) if 0 not in old else []
    minor = [old[axis] for axes, _ in groups for axis in axes[1:]]
    minor += [new[axis] for _, axes in groups for axis in axes[1:]]
    return bool(groups) and tiles.padded(minor) == tuple(minor)


def _shifted(window: Window, starts: Sequence[Any], strides: Sequence[int] | None = None) -> Window:
    steps = strides or [1] * len(window)
    return [arith.add(arith.mul(index, step), start) for index, start, step in zip(window, starts, steps)]


def _slice(eqn: Equation, x: Array) -> Array:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"]
    return moved(_result(eqn), x, lambda window: _shifted(window, starts, strides))


def _split(eqn: Equation, x: Array) -> list[Array]:
    axis, rank = eqn.params["axis"], len(x.shape)
    offsets = itertools.accumulate(map(int, eqn.params["sizes"]), initial=0)
    corners = [[offset * (a == axis) for a in range(rank)] for offset in offsets]
    return [moved(var.aval, x, lambda w, at=at: _shifted(w, at)) for var, at in zip(eqn.outvars, corners)]  # type: ignore[misc]


def _clamped_starts(starts: Sequence[Array], outer: Shape, inner: Sequence[int]) -> list[Value]:
    return [
        arith.clamp(arrays.as_index(s.scalar), 0, size - part) for s, size, part in zip(starts, outer, inner)
    ]


def _dynamic_slice(eqn: Equation, x: Array, *starts: Array) -> Array:
    corner = _clamped_starts(starts, x.shape, _result(eqn).shape)
    return moved(_result(eqn), x, lambda window: _shifted(window, corner))


def _either(condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
    known = tensors.number_of(condition)
    if known is not None:
        return if_true() if known else if_false()
    return arith.select(condition, if_true(), if_false())


def _dynamic_update_slice(eqn: Equation, x: Array, update: Array, *starts: Array) -> Array:
    corner = _clamped_starts(starts, x.shape, update.shape)

    def formula(window: Window) -> Value:
        inner = [arith.sub(index, start) for index, start in zip(window, corner)]
        return _either(tiles.inside(inner, update.shape), lambda: update.at(inner), lambda: x.at(window))

    return arrays.computed(x, formula, [x, update])


def _concatenate(eqn: Equation, *parts: Array) -> Array:
    axis = eqn.params["dimension"]
    ends = list(itertools.accumulate(part.shape[axis] for part in parts))

    def formula(window: Window, low: int = 0, high: int = len(parts)) -> Value:
        if high - low == 1:
            index = arith.sub(window[axis], ends[low] - parts[low].shape[axis])
            return parts[low].at([*window[:axis], index, *window[axis + 1 :]])
        middle = (low + high) // 2
        early = arith.compare("lt", window[axis], ends[middle - 1])
        return _either(early, lambda: formula(window, low, middle), lambda: formula(window, middle, high))

    return arrays.computed(_result(eqn), formula, parts)


def _pad(eqn: Equation, x: Array, filler: Array) -> Array:
    config = eqn.params["padding_config"]

    def formula(window: Window) -> Value:
        spaced = [arith.sub(index, low) for index, (low, _, _) in zip(window, config)]
        steps = [between + 1 for _, _, between in config]
        inner = [arith.div(index, step) for index, step in zip(spaced, steps)]
        on_grid = [arith.compare("eq", arith.rem(i, step), 0) for i, step in zip(spaced, steps) if step > 1]
        return _either(
            arith.all_of(tiles.inside(inner, x.shape), *on_grid), lambda: x.at(inner), lambda: filler.scalar
        )

    return arrays.computed(_result(eqn), formula, [x])


def flipped(x: Array, axes: Sequence[int]) -> Array:
    return moved(x, x, lambda w: [arith.sub(x.shape[a] - 1, i) if a in axes else i for a, i in enumerate(w)])


def _roll(eqn: Equation, x: Array, shift: Array) -> Array:
    axis, stride, along = eqn.params["axis"], eqn.params["stride"], eqn.params["stride_axis"]
    size = x.shape[axis]

    def source(window: Window) -> Window:
        amount = arrays.as_index(shift.scalar)
        amount = amount if stride is None else arith.add(amount, arith.mul(window[along], stride))
        index = arith.rem(arith.add(window[axis], arith.sub(size, arith.rem(amount, size))), size)
        return [*window[:axis], index, *window[axis + 1 :]]

    return moved(x, x, source)


def _tile(eqn: Equation, x: Array) -> Array:
    rank = len(x.shape)
    return moved(_result(eqn), x, lambda w: [arith.rem(i, n) for i, n in zip(w[len(w) - rank :], x.shape)])


RULES: dict[str, Emitter] = {
    "iota": _iota,
    **dict.fromkeys(("broadcast_in_dim", "broadcast_to"), _broadcast),
    "transpose": _transpose,
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    "slice": _slice,
    "split": _split,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "concatenate": _concatenate,
    "pad": _pad,
    "rev": lambda eqn, x: flipped(x, eqn.params["dimensions"]),
    "roll": _roll,
    **dict.fromkeys(("tile", "repeat"), _tile),
}
