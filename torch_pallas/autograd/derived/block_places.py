"""Where the blocks of one operand lie."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas.ir.analysis import Placement
from torch_pallas.ir.grid.per_step import PerStep, static_indices
from torch_pallas.ir.grid.visits import visits
from torch_pallas.ir.record import Operand, is_tiled


def nbytes(operand: Operand) -> int:
    return math.prod(operand.shape) * operand.dtype.itemsize


def tiled_bytes(array: Any) -> int:
    """About what an array takes on a TPU, where a column is as big as 128 of them."""
    *leading, rows, columns = [1, 1] + list(array.shape)
    height = 1 if rows == 1 else pl.cdiv(rows, 8) * 8
    return math.prod(leading) * height * pl.cdiv(columns, 128) * 128 * max(array.dtype.itemsize, 4)


@dataclass(frozen=True)
class Tiling:
    """How the grid cuts up one operand."""

    operand: Operand
    placement: Placement
    grid: tuple[int, ...]

    @functools.cached_property
    def axes(self) -> frozenset[int]:
        """The grid axes that move the block."""
        return frozenset(axis for axis in self.placement.all_axes if self.grid[axis] > 1)

    @functools.cached_property
    def starts(self) -> list[PerStep] | None:
        """Where the block starts in each dimension. None where data decides."""
        indices = self.placement.known_indices or [PerStep.of(0)] * len(self.operand.block)  # a table's
        return list(map(start_of, self.operand.block, indices)) if self.placement.known else None

    def listed_starts(self) -> np.ndarray:
        """The same, as a row for each index along `axes`."""
        shape = [size if axis in self.axes else 1 for axis, size in enumerate(self.grid)]
        columns = [start.listed(shape).reshape(-1) for start in self.starts or ()]
        return np.array(columns, np.int64).reshape(-1, self.blocks).T

    @functools.cached_property
    def is_ragged(self) -> bool:
        return bool(self.ragged_dims)

    @functools.cached_property
    def ragged_dims(self) -> list[int]:
        """The dimensions in which a block may reach beyond the array."""

        def ragged(dim: int, size: int, extent: int) -> bool:
            if self.starts is not None:
                return self.starts[dim].min() < 0 or self.starts[dim].max() + extent > size
            return isinstance(self.operand.block[dim], pl.Element) or size % extent != 0

        sizes = zip(self.operand.shape, self.operand.block_shape)
        return [dim for dim, (size, extent) in enumerate(sizes) if ragged(dim, size, extent)]

    @functools.cached_property
    def is_regular(self) -> bool:
        """Whether each index along `axes` has a block of its own, which lies in the array."""
        if self.starts is None or any(isinstance(dim, pl.Element) for dim in self.operand.block):
            return False
        if any(
            start.min() < 0 or start.max() >= size for start, size in zip(self.starts, self.operand.shape)
        ):
            return False
        met = visits([size if axis in self.axes else 1 for axis, size in enumerate(self.grid)], self.starts)
        return met is not None and not met.repeats

    @functools.cached_property
    def separating(self) -> frozenset[int]:
        """The axes along which steps are sure to get blocks that lie apart, whatever data decides."""
        pairs = zip(self.operand.block, self.placement.follows)
        return self.axes.intersection(axis for dim, axis in pairs if is_tiled(dim))

    def where_used(self, used: PerStep) -> "Tiling":
        """Undo what an index map does only for the steps that leave the block alone, as `min(i, j)` may."""
        operand, old, ids = self.operand, self.placement, static_indices(self.grid)
        followed = {
            dim: axis
            for dim, (index, axes) in enumerate(zip(old.indices, old.axes))
            if index is not None and old.follows[dim] is None and is_tiled(operand.block[dim])
            for axis in axes
            if self.grid[axis] <= operand.index_limit(dim) and not (used & index.differs(ids[axis])).any()
        }

        def each(own: Sequence[Any], new: Callable[[int], Any]) -> tuple[Any, ...]:
            return tuple(new(followed[dim]) if dim in followed else item for dim, item in enumerate(own))

        placement = Placement(
            each(old.indices, ids.__getitem__),
            each(old.axes, lambda axis: frozenset({axis})),
            each(old.follows, int),
            old.data_dependent,
        )
        index_map = lambda *args: each(operand.index_map(*args), args.__getitem__)
        return Tiling(operand.replace(index_map=index_map), placement, self.grid) if followed else self

    @property
    def blocks(self) -> int:
        return math.prod(self.grid[axis] for axis in self.axes)

    @property
    def covers(self) -> bool:
        """Whether the blocks of a regular tiling leave nothing out."""
        return self.blocks == math.prod(map(pl.cdiv, self.operand.shape, self.operand.block_shape))


def start_of(block: Any, index: Any) -> Any:
    """Where a block starts in one dimension, given what the index map says."""
    if isinstance(block, pl.Element):
        return index - block.padding[0]
    return index * getattr(block, "block_size", 1)


def all_differ(rows: np.ndarray) -> bool:
    return len(rows) < 2 or bool(rows.size) and len(np.unique(rows, axis=0)) == len(rows)
