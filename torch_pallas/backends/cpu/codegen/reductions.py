"""Reductions and cumulative operations. Narrow floats are added up as float32, and long sums in two levels."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_pallas._private.types import Equation
from torch_pallas.backends.cpu.codegen import arrays, elementwise, functions, moves, numbers
from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.arrays import Array, Stored
from torch_pallas.backends.cpu.codegen.indices import Index, Point, loop, pieces, points, with_index
from torch_pallas.backends.cpu.codegen.instructions import Reg, Variable
from torch_pallas.ir.traits import REDUCTIONS, for_sums, identity_of

Join = Callable[[Reg, Reg], Reg]

_RUN = 128  # terms that are added one after another
_STREAMS = 16  # rows of a wide array that a processor's prefetcher follows at once
_OPERATORS = {
    "add": operator.add,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_SCANS = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min", "cumlogsumexp": "logaddexp"}


@dataclass(frozen=True)
class Fold:
    join: Join
    start: Reg

    @staticmethod
    def of(combine: str, dtype: np.dtype) -> "Fold":
        if combine == "logaddexp":
            return Fold(_log_add_exp, numbers.literal(-math.inf, dtype))
        join = _OPERATORS.get(combine) or functools.partial(elementwise.extreme, combine, dtype)
        return Fold(join, numbers.literal(identity_of(combine, dtype), dtype))


def _log_add_exp(a: Reg, b: Reg) -> Reg:
    rest = functions.elementary("log1p", functions.elementary("exp", -abs(a - b)))
    return ir.select(numbers.is_nan(a - b), a + b, ir.select(a > b, a, b) + rest)


def across_lanes(vectors: Sequence[Reg], join: Join) -> Reg:
    """Join the lanes of each vector, whose number is a power of two. Lane `n` of the result is that of vector `n`."""
    count = 1 << (len(vectors) - 1).bit_length()
    left, share = [*vectors, *[vectors[0]] * (count - len(vectors))], vectors[0].lanes
    while share > 1 and count == 1:
        share //= 2
        left = [join(ir.part(left[0], 0, share), ir.part(left[0], share, share))]
    while share > 1:
        pairs, lanes = (list(zip(left[::2], left[1::2])), 2) if len(left) > 1 else ([(left[0], left[0])], 1)
        halves = [range(first, lanes * left[0].lanes, 2) for first in (0, 1)]
        left, share = [join(*(ir.shuffle(a, b, half) for half in halves)) for a, b in pairs], share // 2
    return functools.reduce(ir.joined, left)


def _width(x: Array) -> int:
    """The elements to accumulate at once. Several accumulator registers hide the latency of each addition."""
    return ir.function().processor.width * (2 if x.cost < 16 else 1)


def _in_lanes(x: Array, axis: int, fold: Fold, point: Point) -> Reg:
    """Join the elements along `axis` until one register holds what is left."""
    size, lanes = x.shape[axis], ir.function().processor.lanes
    width = min(_width(x), max(lanes, 1 << (size // 2).bit_length() >> 1), 1 << (size - 1).bit_length())
    start = ir.splat(fold.start, width)

    def term(first: Index, count: int) -> Reg:
        return ir.padded(ir.splat(x.at(with_index(point, axis, first.run(count))), count), width, fold.start)

    def run(first: Index, count: int) -> Reg:
        if count <= 2 * width:
            return functools.reduce(
                fold.join, (term(first + n, min(width, count - n)) for n in range(0, count, width))
            )
        total = Variable(start)
        for offset, own in pieces(count, width):
            total.set(fold.join(total.get(), term(first + offset, own)))
        return total.get()

    total = Variable(start)
    for first, count in pieces(size, _RUN * width):
        total.set(run(first, count) if count == size else fold.join(run(first, count), total.get()))
    return functools.reduce(
        fold.join, (ir.part(total.get(), n, min(lanes, width)) for n in range(0, width, lanes))
    )


def _along(x: Array, axis: int, fold: Fold) -> Stored:
    """The lanes of several rows are joined together, which takes fewer shuffles than one row at a time."""
    shape = [1 if dim == axis else size for dim, size in enumerate(x.shape)]
    out = arrays.temporary(shape, x.dtype)
    lanes = min(ir.function().processor.lanes, 1 << (x.shape[axis] - 1).bit_length())
    dim = axis if out.inner is None else out.inner
    for point in points(shape, dim, ir.function().processor.lanes):
        rows = arrays.temporary((point[dim].lanes, lanes), x.dtype)
        with loop(point[dim].lanes) as n:
            rows.put(
                (n, Index().run(lanes)),
                _in_lanes(x, axis, fold, with_index(point, dim, point[dim].first + n)),
            )
        vectors = [rows.at((Index(n), Index().run(lanes))) for n in range(point[dim].lanes)]
        out.put(point, ir.part(across_lanes(vectors, fold.join), 0, len(vectors)))
    return out


def _down(x: Array, axis: int, fold: Fold) -> Stored:
    size, shape, dim = (
        x.shape[axis],
        [1 if dim == axis else size for dim, size in enumerate(x.shape)],
        x.grain,
    )
    out, run = arrays.temporary(shape, x.dtype, dim), _STREAMS if x.shape[dim or 0] > 2 * _width(x) else _RUN
    if size > run:
        arrays.store(out, arrays.uniform(shape, x.dtype, fold.start))
    for first, count in pieces(size, run):
        for point in points(shape, dim, _width(x)):
            total = Variable(ir.splat(fold.start, point[dim or 0].lanes))
            with loop(count) as n:
                total.set(fold.join(total.get(), x.at(with_index(point, axis, first + n))))
            out.put(point, fold.join(out.at(point), total.get()) if size > run else total.get())
    return out


def reduced(x: Array, combine: str, axes: Sequence[int]) -> Array:
    """The result keeps the axes, with a size of 1."""
    y = elementwise.as_type(x, for_sums(x.dtype))
    fold, grain = Fold.of(combine, y.dtype), y.grain
    is_long = grain is not None and y.shape[grain] > 2 * _width(y)
    for axis in sorted(axes, key=lambda axis: (axis == grain) != is_long):
        if y.shape[axis] > 1:
            y = (_along if axis == y.grain else _down)(y, axis, fold)
    return elementwise.as_type(y, x.dtype)


def _reduce(eqn: Equation, x: Array) -> Array:
    aval = eqn.outvars[0].aval
    total = reduced(elementwise.as_type(x, aval.dtype), REDUCTIONS[eqn.primitive.name], eqn.params["axes"])
    return moves.reshaped(total, aval.shape)


def _scan(eqn: Equation, given: Array) -> Array:
    axis, x = eqn.params["axis"], elementwise.as_type(given, for_sums(given.dtype))
    fold, dim = Fold.of(_SCANS[eqn.primitive.name], x.dtype), x.grain
    if x.shape[axis] == 1:
        return given
    out = result = arrays.temporary(x.shape, x.dtype, dim)
    if eqn.params["reverse"]:
        x, out = moves.flipped(x, [axis]), moves.flipped(out, [axis])
    (_scan_along if axis == dim else _scan_down)(x, axis, fold, out)
    return elementwise.as_type(result, given.dtype)


def _scan_along(x: Array, axis: int, fold: Fold, out: Stored) -> None:
    """Within a vector, each lane takes in the one 1, 2, 4, ... lanes before it."""
    for row in points([1 if dim == axis else size for dim, size in enumerate(x.shape)]):
        before = Variable(fold.start)
        for first, lanes in pieces(x.shape[axis], ir.function().processor.lanes):
            point = with_index(row, axis, first.run(lanes))
            total = ir.splat(x.at(point), lanes)
            for gap in (1 << power for power in range((lanes - 1).bit_length())):
                earlier = ir.shuffle(
                    total, fold.start, (n - gap if n >= gap else lanes for n in range(lanes))
                )
                total = fold.join(earlier, total)
            out.put(point, fold.join(before.get(), total))
            before.set(fold.join(before.get(), ir.part(total, lanes - 1, 1)))


def _scan_down(x: Array, axis: int, fold: Fold, out: Stored) -> None:
    shape = [1 if dim == axis else size for dim, size in enumerate(x.shape)]
    row = lambda array, n: arrays.window(array, with_index((Index(),) * len(shape), axis, n), shape)
    arrays.store(row(out, Index()), row(x, Index()))
    with loop(x.shape[axis] - 1) as n:
        for point in points(shape, x.grain, _width(x)):
            row(out, n + 1).put(point, fold.join(row(out, n).at(point), row(x, n + 1).at(point)))


RULES: dict[str, Callable[..., Any]] = {**dict.fromkeys(REDUCTIONS, _reduce), **dict.fromkeys(_SCANS, _scan)}
