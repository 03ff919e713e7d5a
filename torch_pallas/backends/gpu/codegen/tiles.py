"""Windows onto an array, and loops that move one over all of it."""

import functools
import math
from collections.abc import Callable, Sequence

from jax.experimental import pallas as pl

from torch_pallas.backends.gpu.codegen.unit import unit
from torch_pallas.backends.gpu.ttir import arith, control, tensors
from torch_pallas.backends.gpu.ttir.control import Values
from torch_pallas.backends.gpu.ttir.ops import I32, Shape, Value

# An int32 index for each dimension of an array. Together they broadcast to the shape of one tensor.
Window = Sequence[Value]

# Elements: 32 for each thread. Few programs need more warps each to keep the card's memory busy.
_LOOP_TILE, _WIDE_LOOP_TILE = 4096, 16384
_FEW_PROGRAMS = 256


def padded(shape: Sequence[int]) -> Shape:
    return tuple(map(pl.next_power_of_2, shape))


def fits(shape: Sequence[int]) -> bool:
    """Whether registers can hold all of an array."""
    return math.prod(padded(shape)) <= unit().room.value


def bounded(shape: Sequence[int], elements: int) -> Shape:
    """The tile of at most `elements` that takes as much as it can of the last dimensions."""
    tile: list[int] = []
    for size in reversed(padded(shape)):
        tile.append(min(size, max(1, elements // math.prod(tile))))
    return tuple(reversed(tile))


def tile_of(shape: Sequence[int]) -> Shape:
    elements = _LOOP_TILE if unit().programs > _FEW_PROGRAMS else _WIDE_LOOP_TILE
    return padded(shape) if fits(shape) else bounded(shape, min(elements, unit().room.value // 2))


def window_at(starts: Window, tile: Shape) -> Window:
    return [arith.add(lane, start) for lane, start in zip(tensors.lanes(tile), starts, strict=True)]


def inside(window: Window, shape: Sequence[int]) -> Value:
    return arith.all_of(*(arith.within(index, size) for index, size in zip(window, shape, strict=True)))


def over_tiles(
    shape: Sequence[int],
    tile: Sequence[int],
    body: Callable[[Window, Values], Values],
    carried: Values = (),
    *,
    disjoint: bool = True,
) -> Values:
    """Run `body(starts, carried)` on each tile, in row-major order."""

    def descend(starts: Window, carried: Values) -> Values:
        if len(starts) == len(shape):
            return body(starts, carried)
        step = lambda start, carried: descend([*starts, start], carried)
        return control.loop(0, shape[len(starts)], carried, step, step=tile[len(starts)], disjoint=disjoint)

    return descend([], carried)


def each_window(
    shape: Sequence[int],
    body: Callable[[Window], object],
    sides: Shape | None = None,
    *,
    disjoint: bool = True,
) -> None:
    tile = tile_of(shape) if sides is None else sides

    def step(starts: Window, carried: Values) -> Values:
        body(window_at(starts, tile))
        return ()

    over_tiles(shape, tile, step, disjoint=disjoint)


def ravel(window: Window, shape: Sequence[int]) -> Value:
    terms = [arith.mul(index, math.prod(shape[axis + 1 :])) for axis, index in enumerate(window)]
    return functools.reduce(arith.add, terms) if terms else tensors.constant(0, I32)


def unravel(flat: Value, shape: Sequence[int]) -> Window:
    window = []
    for size in reversed(shape[1:]):
        window.append(arith.rem(flat, max(size, 1)))
        flat = arith.div(flat, max(size, 1))
    return [flat, *reversed(window)][: len(shape)]


def reshaped_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Pair up the runs of dimensions that a reshape merges or splits. Those of size 1 are in none."""
    sources, results = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    groups = []
    while sources and results:
        source, result = [sources.pop(0)], [results.pop(0)]
        while gap := math.prod(old[axis] for axis in source) - math.prod(new[axis] for axis in result):
            (source if gap < 0 else result).append((sources if gap < 0 else results).pop(0))
        groups.append((source, result))
    return groups


def before_reshape(window: Window, old: Shape, new: Shape) -> Window:
    """Where the elements at `window` of the shape `new` lay in the shape `old`."""
    coordinates = [tensors.constant(0, I32)] * len(old)
    for source, result in reshaped_groups(old, new) if math.prod(old) else ():
        flat = ravel([window[axis] for axis in result], [new[axis] for axis in result])
        for axis, index in zip(source, unravel(flat, [old[axis] for axis in source])):
            coordinates[axis] = index
    return coordinates
