"""A bounded sample of a grid's steps, so that an estimate costs the same however large the grid is.

A long axis keeps its first and last index, where kernels start and finish their sums, and one index from each of
some equal stretches between. An index has the weight of its stretch:

    size 1002, 6 indices:    index  0   155  310  714  869  1001
                             weight 1   250  250  250  250  1
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_MOST_STEPS, _LEAST_INDICES = 2**14, 3
# Multiples of this fall evenly in [0, 1) with no period, so a sample does not fall in step with `i % 4 == 0`.
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Steps:
    grid: tuple[int, ...]
    indices: tuple[np.ndarray, ...]  # for each axis, its index at each sampled step
    weights: np.ndarray  # how many steps each stands for

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    def total(self, values: np.ndarray | float) -> float:
        """Sum over the whole grid what is known at each sampled step."""
        return float(np.sum(self.weights * values))

    def neighbours(self, direction: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
        """Return the indices of the step before (-1) or after (1) each, and where there is no such step."""
        moved, carry = [], np.full(self.weights.shape, direction)
        for size, index in zip(reversed(self.grid), reversed(self.indices)):
            carry, wrapped = np.divmod(index + carry, max(size, 1))
            moved.append(wrapped.astype(np.int32))
        return tuple(reversed(moved)), carry != 0


def sample(grid: Sequence[int], most: int = _MOST_STEPS) -> Steps:
    """A small grid is taken whole."""
    kept = list(grid)
    while math.prod(kept) > most and max(kept) > _LEAST_INDICES:
        kept[kept.index(max(kept))] = max(max(kept) // 2, _LEAST_INDICES)
    indices, weights = [], np.ones(math.prod(kept))
    for axis, position in enumerate(np.indices(kept).reshape(len(kept), len(weights))):
        if kept[axis] < grid[axis]:
            phase = np.arange(len(weights)) * (axis + 1)
            position, weight = spread(np.asarray(grid[axis]), position, kept[axis], phase)
            weights = weights * weight
        indices.append(position.astype(np.int32))
    return Steps(tuple(grid), tuple(indices), weights)


def spread(
    size: np.ndarray, position: np.ndarray, kept: int, phase: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index and the weight of sample number `position`, of `kept` that stand for `range(size)`."""
    between, stretches = np.maximum(size - 2, 0).astype(np.int64), kept - 2
    start, stop = (1 + between * (position - shift) // stretches for shift in (1, 0))
    inside = start + ((stop - start) * (phase * _GOLDEN % 1)).astype(np.int64)
    ends = [position == 0, position == kept - 1]
    return np.select(ends, [0, size - 1], inside), np.select(ends, [size > 0, size > 1], stop - start)


def sample_of_turns(count: int, kept: int, phase: int) -> list[tuple[int, int]]:
    """The same for a loop: each turn that is kept, and its weight."""
    position = np.arange(kept)
    turns, weights = spread(np.asarray(count), position, kept, position + phase)
    return list(zip(turns.tolist(), weights.tolist()))
