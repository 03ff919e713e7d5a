"""Which steps of a grid share a block, answered on a small grid that behaves as the real one does.

Along a long segment of an axis, either the blocks repeat with each period, or some index keeps moving one way, so that
only neighbouring steps can meet. In both cases whole periods from the middle tell nothing new, and are left out:

    out[i // 8]  on 10**8 steps     steps 0 to 31 and the last 16 or so; block 2 stands for 12,499,995

Any other axis is enumerated. Past `MOST_STEPS` there is no answer, and each caller takes the safe one.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torch_pallas.ir.grid.per_step import Axes, Axis, PerStep, enumerating, merged_axes, without_gaps

MOST_STEPS = 2**21


@dataclass(frozen=True)
class Visits:
    """Which block each step of the reduced grid gets. Each array has one entry for each step, in grid order."""

    indices: Sequence[np.ndarray]  # that were kept, for each axis
    weights: Sequence[np.ndarray]  # for how many blocks the one at each of those stands
    labels: Sequence[PerStep]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.indices))

    def sparse(self, value: PerStep) -> np.ndarray:
        """Return a label or a condition that these visits were made for, broadcastable to `shape`."""
        return value.at(dict(enumerate(self.indices, -len(self.indices))))

    def at(self, value: PerStep) -> np.ndarray:
        return self._flat(self.sparse(value))

    def _flat(self, values: np.ndarray) -> np.ndarray:
        return np.broadcast_to(values, self.shape).reshape(-1)

    @functools.cached_property
    def blocks(self) -> np.ndarray:
        """A block id for each step. Two steps have the same id if all their labels are equal."""
        numbers = np.zeros((), np.int64)
        for label in self.labels:
            values = self.sparse(label)
            numbers = _ranks(_ranks(numbers) * values.size + _ranks(values))
        return self._flat(numbers)

    @property
    def repeats(self) -> bool:
        """Whether two steps get the same block."""
        return len(np.unique(self.blocks)) < len(self.blocks)

    @property
    def in_sequence(self) -> bool:
        """Whether the steps that share a block are always consecutive."""
        return not bool(np.count_nonzero(np.diff(self.blocks)) + 1 > len(np.unique(self.blocks)) > 0)

    def firsts(self, chosen: PerStep) -> np.ndarray:
        """For each block that a chosen step gets, the first such step."""
        steps = np.flatnonzero(self.at(chosen))
        return steps[np.unique(self.blocks[steps], return_index=True)[1]]

    def count(self, chosen: PerStep) -> int:
        """How many blocks of the real grid some chosen step gets."""
        places = np.unravel_index(self.firsts(chosen), self.shape) if self.shape else ()
        ones = np.ones(len(self.firsts(chosen)), np.int64)
        return int(math.prod((weights[at] for weights, at in zip(self.weights, places)), start=ones).sum())

    def linked_axes(self, chosen: PerStep, live: tuple[PerStep, PerStep] | None = None) -> frozenset[int]:
        """The axes that differ between consecutive chosen steps that share a block.

        `live` holds the steps that read a block's old contents and those that replace them. A block is then
        handed on only if that step or a later one reads it.
        """
        steps = np.flatnonzero(self.at(chosen))
        steps = steps[np.argsort(self.blocks[steps], kind="stable")]
        linked = np.diff(self.blocks[steps]) == 0
        if live is not None:
            reads, replaces = (self.at(condition)[steps] for condition in live)
            deciding = np.flatnonzero(reads | replaces)
            linked &= np.append(reads[deciding], False)[np.searchsorted(deciding, np.arange(len(steps)))][1:]
        if not linked.any():
            return frozenset()
        earlier, later = (np.unravel_index(ends[linked], self.shape) for ends in (steps[:-1], steps[1:]))
        return frozenset(axis for axis, (a, b) in enumerate(zip(earlier, later)) if (a != b).any())


def _ranks(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1].reshape(values.shape)


def visits(
    grid: Sequence[int], labels: Sequence[PerStep], conditions: Sequence[PerStep] = (), *, exact: bool = False
) -> Visits | None:
    """Steps share a block where all their `labels` are equal. Only the `conditions` may be asked about later.

    With `exact`, every value of each label is kept, so that different labels can be compared too.
    """
    axes = ((None,) * len(grid) + merged_axes([*labels, *conditions]))[::-1][: len(grid)][::-1]
    drifts = frozenset[int]().union(*(label.drifts for label in labels))
    if not exact and _count(axes) > MOST_STEPS:
        return None
    starts = {dim: None if exact else _run_starts(labels, axes, dim) for dim in drifts}
    axes = enumerating(axes, frozenset(dim for dim in drifts if starts[dim] is None))
    if _count(axes) > MOST_STEPS:
        return None
    kept = [_kept(size, axes[dim], starts.get(dim)) for dim, size in enumerate(grid, -len(grid))]
    return Visits([indices for indices, _ in kept], [weights for _, weights in kept], labels)


def _count(axes: Axes) -> int:
    return math.prod(axis.count if axis else 1 for axis in axes)


def _kept(size: int, axis: Axis | None, starts: Sequence[int | None] | None) -> tuple[np.ndarray, np.ndarray]:
    """Leave out whole periods, from one start of a run of steps that may share blocks to another."""
    if axis is None:
        return np.arange(min(size, 2)), np.ones(min(size, 2), np.int64)
    gaps, period = [], axis.period
    for (low, high), start in zip(axis.long, starts or [None] * len(axis.long)):
        first = (start or low) + 2 * period
        gaps.append((first, first + (high - period - first) // period * period))
    indices = without_gaps(size, gaps)
    weights = np.ones(len(indices), np.int64)
    for (first, end), start in zip(gaps, starts or ()):
        weights[(first - period <= indices) & (indices < first)] += (
            0 if start is None else (end - first) // period
        )
    return indices, weights


def _run_starts(labels: Sequence[PerStep], axes: Axes, dim: int) -> list[int | None] | None:
    """For each long segment in which labels drift, a step in its first period that shares no block with earlier ones.

    None if some segment has no such step, so that steps far apart may meet.
    """
    axis = axes[dim]
    assert axis is not None
    moving = [label.refined(axes) for label in labels if label.moves_along(dim)]
    breaks = np.any([_breaks(label, dim) for label in moving], axis=0)
    starts: list[int | None] = []
    for (low, _), *slopes in zip(axis.long, *(label.slopes(dim) for label in moving)):
        place = int(np.searchsorted(axis.indices, low))
        offsets = np.flatnonzero(breaks[place : place + axis.period])
        drifts = any(slope.any() for slope in slopes)
        if drifts and (not len(offsets) or any(np.ptp(slope) for slope in slopes)):
            return None
        starts.append(low + int(offsets[0]) + 1 if drifts else None)
    return starts


def _breaks(label: PerStep, dim: int) -> np.ndarray:
    """Between which neighbours along an axis the label never returns to a value that it had before.

    It is read as digits, as in `8 * i + j`: an axis is the next digit if it moves the label one way, and past all
    that the remaining axes add.
    """
    values = label.values.astype(np.int64)
    rest = {d for d in range(-len(label.axes), 0) if label.moves_along(d)}
    while True:
        digits = ((digit, _digit(values, digit, tuple(rest - {digit}))) for digit in sorted(rest))
        digit, moves = next(((digit, moves) for digit, moves in digits if moves is not None), (dim, None))
        if digit == dim:
            return np.zeros(values.shape[dim] - 1, bool) if moves is None else moves
        rest.remove(digit)


def _digit(values: np.ndarray, dim: int, lower: tuple[int, ...]) -> np.ndarray | None:
    everywhere = lambda holds: np.moveaxis(holds, dim, 0).reshape(holds.shape[dim], -1).all(1)
    stays = everywhere(np.diff(values, axis=dim) == 0)
    for signed in (values, -values):
        lows, highs = signed.min(lower, keepdims=True), signed.max(lower, keepdims=True)
        moves = everywhere(np.delete(lows, 0, dim) > np.delete(highs, -1, dim))
        if (moves | stays).all():
            return moves
    return None


def are_apart(grid: Sequence[int], low: PerStep, high: PerStep) -> bool:
    """Whether the intervals from `low` to `high` are sure to be the same or disjoint at any two steps."""
    met = visits(grid, [low, high], exact=bool((high - low).drifts))
    if met is None:
        return False
    spans = np.unique(np.stack([met.at(low), met.at(high)], axis=1), axis=0)
    return bool((spans[1:, 0] > spans[:-1, 1]).all())
