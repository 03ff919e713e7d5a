"""An integer or a condition at each step of a grid, in closed form.

Along each axis the value is cut into segments, and within a long segment it rises by a fixed amount every `period`
steps. So the first and last two periods of each segment tell all, and only those are stored:

    i           on 10**8 steps      period 1, cut after the first step and before the last     6 numbers
    i // 8 < 5                      period 8, cut around step 40 too                           about 100
    i * i                           no such form: enumerated, or `TooManySteps` past the limit

Sums, multiples, comparisons, selects, and quotients and remainders by constants keep the form.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from torch_pallas.errors import UnsupportedError

MOST_NUMBERS = 2**24  # that one value may hold
_SMALL_GRID = 4096  # steps; listing these costs less than finding their form
_MOST_CUTS = 256


class TooManySteps(UnsupportedError):
    def __init__(self, count: int, limit: int) -> None:
        super().__init__(
            f"An index map or a condition is not affine in the grid's indices, and checking it would take "
            f"{count} steps, where the limit is {limit}.",
            remedy="Use larger blocks, or pass the indices in a scalar prefetch array.",
        )


@dataclass(frozen=True)
class Axis:
    """The sample of a grid axis's indices from which the values at all the others follow."""

    size: int
    period: int
    cuts: tuple[int, ...]  # sorted, from 0 to `size`

    @staticmethod
    def enumerated(size: int) -> "Axis":
        return Axis(size, max(size, 1), (0, size))

    @functools.cached_property
    def long(self) -> list[tuple[int, int]]:
        """The segments whose middle is left out."""
        return [(low, high) for low, high in itertools.pairwise(self.cuts) if high - low > 4 * self.period]

    @property
    def count(self) -> int:
        return self.size - sum(high - low - 4 * self.period for low, high in self.long)

    @functools.cached_property
    def indices(self) -> np.ndarray:
        margin = 2 * self.period
        return without_gaps(self.size, [(low + margin, high - margin) for low, high in self.long])

    def merged(self, other: "Axis") -> "Axis":
        period = min(math.lcm(self.period, other.period), max(self.size, 1))
        return self if other == self else Axis(self.size, period, tuple(sorted({*self.cuts, *other.cuts})))


Axes = tuple[Axis | None, ...]  # aligned at the end, as in broadcasting; None where the value stays the same


def without_gaps(size: int, gaps: Sequence[tuple[int, int]]) -> np.ndarray:
    ends = [0, *itertools.chain(*gaps), size]
    return np.concatenate([np.arange(low, high) for low, high in zip(ends[::2], ends[1::2])])


def _operator(name: str) -> Callable[["PerStep", "PerStep | int"], "PerStep"]:
    return lambda a, b: compute(name, a, PerStep.of(b))


@dataclass(frozen=True, eq=False)
class PerStep:
    axes: Axes
    values: np.ndarray  # at the `indices` of each axis

    @staticmethod
    def of(value: "PerStep | int | np.generic | np.ndarray") -> "PerStep":
        return value if isinstance(value, PerStep) else PerStep((), np.asarray(value))

    @staticmethod
    def index(size: int, later_axes: int = 0, *, enumerated: bool = True) -> "PerStep":
        """The index along an axis. Kernels single out the first and last steps, so those start as segments."""
        axis = Axis.enumerated(size) if enumerated else Axis(size, 1, tuple(sorted({0, 1, size - 1, size})))
        values = axis.indices.astype(np.int32).reshape(-1, *[1] * later_axes)
        return PerStep((None if size == 1 else axis, *[None] * later_axes), values)

    __add__ = __radd__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __lt__ = _operator("lt")
    __gt__ = _operator("gt")
    __and__ = _operator("and")
    __or__ = _operator("or")
    equals = _operator("eq")
    differs = _operator("ne")

    def __rsub__(self, other: int) -> "PerStep":
        return PerStep.of(other) - self

    def __invert__(self) -> "PerStep":
        return compute("not", self)

    def any(self) -> bool:
        return bool(self.values.any())

    def all(self) -> bool:
        return bool(self.values.all())

    def min(self) -> int:
        return int(self.values.min())

    def max(self) -> int:
        return int(self.values.max())

    @property
    def constant(self) -> int | None:
        return int(self.values.flat[0]) if self.values.size == 1 else None

    def first(self, rank: int) -> tuple[int, ...]:
        """The first step of a grid of this rank at which a condition holds."""
        places = zip(self.axes, np.unravel_index(self.values.argmax(), self.values.shape))
        return (0,) * (rank - len(self.axes)) + tuple(
            int(axis.indices[at]) if axis else 0 for axis, at in places
        )

    def moves_along(self, axis: int) -> bool:
        """Axes are counted from the end, as -1, -2 and so on, since a loop's turns may come before the grid's."""
        return -axis <= len(self.axes) and self.axes[axis] is not None

    def at(self, indices: Mapping[int, np.ndarray]) -> np.ndarray:
        """Return the values at these indices of some axes. The others keep their own."""
        values = self.values
        for dim, wanted in indices.items():
            if self.moves_along(dim) and (axis := self.axes[dim]) and wanted is not axis.indices:
                values = _extrapolated(values, dim, axis, np.asarray(wanted))
        return values

    def listed(self, grid: Sequence[int]) -> np.ndarray:
        """Return the value at each step. An axis that does not matter may be given the size 1."""
        return np.broadcast_to(self.at(dict(enumerate(map(np.arange, grid), -len(grid)))), grid)

    def on(self, axes: Axes) -> np.ndarray:
        return self.at({dim: axis.indices for dim, axis in enumerate(axes, -len(axes)) if axis})

    def refined(self, axes: Axes) -> "PerStep":
        """Return the same value, on finer segments and longer periods."""
        own = tuple(axes[dim] if self.moves_along(dim) else None for dim in range(-len(self.axes), 0))
        return PerStep(own, self.on(axes))

    def slopes(self, dim: int) -> list[np.ndarray]:
        """For each long segment of an axis, what a period adds to the value at each of its first indices."""
        if not self.moves_along(dim) or (axis := self.axes[dim]) is None:
            return []
        periods = [np.arange(low, low + axis.period) for low, _ in axis.long]
        return [self.at({dim: p + axis.period}).astype(np.int64) - self.at({dim: p}) for p in periods]

    @functools.cached_property
    def drifts(self) -> frozenset[int]:
        """The axes along which the value changes from one period to the next."""
        dims = () if self.values.dtype == bool else range(-len(self.axes), 0)
        return frozenset(dim for dim in dims if any(slope.any() for slope in self.slopes(dim)))


ALWAYS, NEVER = PerStep.of(np.True_), PerStep.of(np.False_)
Known = PerStep | None  # None where data decides, or where there is no closed form and too many steps


def static_indices(grid: Sequence[int]) -> list[PerStep]:
    """Return the index along each axis."""
    small = math.prod(grid) <= _SMALL_GRID
    return [PerStep.index(size, len(grid) - axis - 1, enumerated=small) for axis, size in enumerate(grid)]


def grid_indices(grid: Sequence[int | None]) -> list[Known]:
    """The same, where the index along an axis with a dynamic size is unknown."""
    indices = static_indices([1 if size is None else size for size in grid])
    return [None if size is None else index for size, index in zip(grid, indices)]


def _extrapolated(values: np.ndarray, dim: int, axis: Axis, wanted: np.ndarray) -> np.ndarray:
    if not axis.long:
        return np.take(values, wanted, dim)
    own, cuts = axis.indices, np.asarray(axis.cuts)
    is_kept = own[np.searchsorted(own, wanted)] == wanted
    turns = np.where(is_kept, 0, (wanted - cuts[np.searchsorted(cuts, wanted, "right") - 1]) // axis.period)
    place = np.searchsorted(own, wanted - turns * axis.period)
    first = np.take(values, place, dim)
    if values.dtype == bool:
        return first
    slope = np.take(values, place + axis.period, dim, mode="clip").astype(np.int64) - first.astype(np.int64)
    return (first.astype(np.int64) + slope * turns.reshape(-1, *[1] * (-dim - 1))).astype(values.dtype)


def merged_axes(operands: Sequence[PerStep]) -> Axes:
    columns = itertools.zip_longest(*(reversed(operand.axes) for operand in operands))
    moving = ([axis for axis in column if axis] for column in columns)
    return tuple(functools.reduce(Axis.merged, axes) if axes else None for axes in moving)[::-1]


def _select(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return functools.reduce(
        lambda chosen, n: np.where(which == n, cases[n], chosen), range(len(cases)), cases[0]
    )


# By the name of JAX's primitive.
OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: np.sign(a) * np.sign(b) * (np.abs(a) // np.abs(b)),
    "rem": np.fmod,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "select_n": _select,
    **dict.fromkeys(("convert_element_type", "multiple_of", "max_contiguous", "copy", "pvary"), np.asarray),
}


def compute(
    name: str, *operands: PerStep, dtype: np.dtype | None = None, limit: int = MOST_NUMBERS
) -> PerStep:
    """Apply one of the `OPERATIONS` at every step. With a `dtype` the result wraps as JAX's does."""
    axes, drifts = merged_axes(operands), frozenset[int]().union(*(operand.drifts for operand in operands))

    def on(axes: Axes, dtype: np.dtype | None) -> np.ndarray:
        if (count := math.prod(axis.count for axis in axes if axis)) > limit:
            raise TooManySteps(count, limit)
        given = [operand.on(axes) for operand in operands]
        with np.errstate(all="ignore"):
            wide = given if dtype else [x if x.dtype == bool else x.astype(np.int64) for x in given]
            result = np.asarray(OPERATIONS[name](*wide))
        return result.astype(dtype or result.dtype)

    if not drifts:
        return PerStep(axes, on(axes, dtype))
    closed = _closed_form("ne" if dtype == np.bool_ and len(operands) == 1 else name, operands, axes)
    if closed is not None:
        values = on(closed, dtype)
        if values.dtype == bool or (values == on(closed, None)).all():  # or else it wraps somewhere
            return PerStep(closed, values)
    axes = enumerating(axes, drifts)
    return PerStep(axes, on(axes, dtype))


def enumerating(axes: Axes, dims: frozenset[int]) -> Axes:
    return tuple(
        Axis.enumerated(a.size) if a and dim in dims else a for dim, a in enumerate(axes, -len(axes))
    )


def _closed_form(name: str, operands: Sequence[PerStep], axes: Axes) -> Axes | None:
    """Return the segments and periods in which the operation keeps the form of its drifting operands."""
    first, second = operands[0], operands[1] if len(operands) > 1 else PerStep.of(0)
    if any(max(-operand.min(), operand.max()) > 2**31 for operand in operands):
        return None  # a product might not fit in the 64 bits that tell whether it wraps
    match name:
        case "mul":
            return None if first.drifts and second.drifts else axes
        case "shift_left":
            return None if second.drifts or not 0 <= second.min() <= second.max() < 31 else axes
        case "select_n":
            return None if first.drifts else axes
        case "abs" | "sign" | "min" | "max" | "eq" | "ne" | "lt" | "le" | "gt" | "ge":
            return _cut_at_zero(first - second, axes)
        case "clamp":
            return merged_axes([compute("min", compute("max", second, first), operands[2])])
        case "div" | "rem":
            cut = _cut_at_zero(first, axes) if second.constant else None
            return cut and _with_periods(first, abs(second.constant or 1), cut)
        case "shift_right_arithmetic" | "and" | "or" | "xor":
            if (number := second.constant) is None or not 0 <= number < (31 if "shift" in name else 2**31):
                return None
            return _with_periods(first, 2 ** (number if "shift" in name else number.bit_length()), axes)
    return axes


def _with_periods(value: PerStep, modulus: int, axes: Axes) -> Axes:
    """Lengthen the periods until each adds a multiple of `modulus` to `value`."""
    value, longer = value.refined(axes), list(axes)
    for dim in value.drifts:
        shared = math.gcd(modulus, *(int(np.gcd.reduce(slope, axis=None)) for slope in value.slopes(dim)))
        if axis := axes[dim]:
            longer[dim] = replace(axis, period=min(axis.period * modulus // shared, axis.size))
    return tuple(longer)


def _cut_at_zero(value: PerStep, axes: Axes) -> Axes | None:
    """Cut the segments until `value` keeps its sign from one period of each to the next."""
    dims = [dim for dim in value.drifts if len(_crossings(value, dim, axes))]
    if not dims:
        return axes
    if len(value.drifts) > 1 or (axis := axes[dims[0]]) is None:
        return None  # the sign changes along a diagonal
    crossings = _crossings(value, dims[0], axes)
    runs = np.split(crossings, np.flatnonzero(np.diff(crossings) > axis.period) + 1)
    cuts = sorted({*axis.cuts, *(int(run[0]) for run in runs), *(int(run[-1]) + 1 for run in runs)})
    finer = list(axes)
    finer[dims[0]] = replace(axis, cuts=tuple(cuts))
    return None if len(cuts) > _MOST_CUTS or len(_crossings(value, dims[0], tuple(finer))) else tuple(finer)


def _crossings(value: PerStep, dim: int, axes: Axes) -> np.ndarray:
    """The indices, in long segments of an axis, after or at which `value` changes its sign within a period."""
    axis, places = axes[dim], [np.zeros(0, np.int64)]
    others = {d: a.indices for d, a in enumerate(axes, -len(axes)) if a and d != dim}
    for low, high in axis.long if axis else ():
        assert axis is not None
        first = np.arange(low, low + axis.period)
        last = first + (high - 1 - first) // axis.period * axis.period
        start, then, end = (
            value.at({**others, dim: i}).astype(np.int64) for i in (first, first + axis.period, last)
        )
        changes = np.sign(start) != np.sign(end)
        origins = np.broadcast_to(first.reshape(-1, *[1] * (-dim - 1)), start.shape)[changes]
        places.append(origins + axis.period * (-start[changes] // (then - start)[changes]))
    return np.unique(np.concatenate(places))
