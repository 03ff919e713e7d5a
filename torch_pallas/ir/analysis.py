"""What the executor, the repairs and the derived backward all need to know about a call."""

import functools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs
from torch_pallas.ir import flow
from torch_pallas.ir.record import Call
from torch_pallas.ir.scalars import Known, evaluate_known, grid_indices
from torch_pallas.ir.usage import Usage, usage_of

_ANALYSES: weakref.WeakKeyDictionary[Call, "Analysis"] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Placement:
    """Where an operand's block lies at each step."""

    indices: tuple[Known, ...]  # what the index map gives for each dimension; each broadcasts to the grid
    axes: tuple[frozenset[int], ...]  # the grid axes that each of those is computed from
    follows: tuple[int | None, ...]  # for each dimension, the grid axis whose index it is, unchanged
    data_dependent: bool  # whether the index map reads a scalar prefetch array

    @property
    def known(self) -> bool:
        return all(index is not None for index in self.indices)

    @property
    def all_axes(self) -> frozenset[int]:
        return frozenset().union(*self.axes)


def analyse(call: Call) -> "Analysis":
    """Return the analysis of `call`. Each part is computed once, when it is first asked for."""
    if call not in _ANALYSES:
        _ANALYSES[call] = Analysis(weakref.proxy(call))
    return _ANALYSES[call]


class Analysis:
    """Refs are numbered as the body's parameters are: scalar prefetch, inputs, outputs, scratch."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._ids = grid_indices(call.grid)

    @functools.cached_property
    def usages(self) -> list[Usage]:
        return usage_of(self._call.jaxpr, self._ids)

    def is_read(self, ref: int) -> bool:
        return bool(self.usages[ref].reads.any())

    def is_written(self, ref: int) -> bool:
        return bool(self.usages[ref].writes.any())

    @functools.cached_property
    def placements(self) -> list[Placement]:
        """One for each ref. Scalar prefetch and scratch refs stay where they are."""
        call, still = self._call, Placement((), (), (), False)
        blocked = range(len(call.prefetch), len(call.operands))
        return [self._placement(ref) if ref in blocked else still for ref in range(len(call.jaxpr.invars))]

    def _placement(self, ref: int) -> Placement:
        call = self._call
        jaxpr, rank = jaxprs.opened(call.index_map_jaxpr(ref)), len(call.grid)
        values = evaluate_known(jaxpr, [*self._ids, *[None] * len(call.prefetch)], self._ids)
        labels = flow.propagate(
            jaxpr,
            [frozenset({min(position, rank)}) for position in range(len(jaxpr.invars))],
            lambda eqn, found: found | {eqn.params["axis"]} if eqn.primitive.name == "program_id" else found,
        )
        axes = [frozenset(axis for axis in range(rank) if axis in found) for found in labels]
        data_dependent = any(rank in found for found in labels)
        block = call.operands[ref].block
        if any(isinstance(dim, pl.BoundedSlice) for dim in block):
            everything = frozenset().union(*axes)
            return Placement(
                (None,) * len(block), (everything,) * len(block), (None,) * len(block), data_dependent
            )
        position = {id(var): axis for axis, var in enumerate(jaxpr.invars[:rank])}
        follows = tuple(position.get(id(atom)) for atom in jaxpr.outvars)
        return Placement(tuple(values), tuple(axes), follows, data_dependent)

    def per_step(self, values: np.ndarray) -> np.ndarray:
        """Flatten an array that broadcasts to a static grid into the order of the steps."""
        return np.broadcast_to(values, self._static_grid).reshape(-1)

    @property
    def _static_grid(self) -> tuple[int, ...]:
        return tuple(size for size in self._call.grid if size is not None)

    def block_numbers(self, ref: int) -> np.ndarray | None:
        """Number the ref's blocks and return the one at each step, or None where that is not known."""
        indices = self.placements[ref].indices
        if self._call.dynamic_sizes or any(index is None for index in indices):
            return None
        numbers = np.zeros((), np.int64)
        for index in (np.asarray(index, np.int64) for index in indices):
            if index.size:
                numbers = numbers * (index.max() - index.min() + 1) + (index - index.min())
        return self.per_step(numbers)

    def blocks_overlap(self, ref: int) -> bool:
        """Whether two different blocks of the ref may share an element."""
        if ref >= len(self._call.operands):
            return False
        return any(
            not isinstance(dim, pl.Blocked | pl.Squeezed)
            and (index is None or bool((np.diff(np.unique(index)) < dim.block_size).any()))
            for dim, index in zip(self._call.operands[ref].block, self.placements[ref].indices)
        )

    def revisited(self, ref: int) -> bool:
        """Whether two steps may get the same block."""
        numbers = self.block_numbers(ref)
        if numbers is None:
            return bool(self._moving_axes - self._separating_axes(ref))
        return len(np.unique(numbers)) < len(numbers)

    def revisited_out_of_sequence(self, ref: int) -> bool | None:
        """Whether a step gets a block that an earlier step left behind. None where data decides."""
        numbers = self.block_numbers(ref)
        if numbers is not None:
            return bool(np.count_nonzero(np.diff(numbers)) + 1 > len(np.unique(numbers)) > 0)
        used = self.placements[ref].all_axes & self._moving_axes
        leading = frozenset(axis for axis in self._moving_axes if axis <= max(used, default=-1))
        if used <= self._separating_axes(ref):
            return leading != used
        return None

    @property
    def _moving_axes(self) -> frozenset[int]:
        return frozenset(axis for axis, size in enumerate(self._call.grid) if size is None or size > 1)

    def _separating_axes(self, ref: int) -> frozenset[int]:
        """The axes along which steps are sure to get disjoint blocks, from the index map's form alone."""
        block = self._call.operands[ref].block if ref < len(self._call.operands) else ()
        pairs = zip(block, self.placements[ref].follows)
        return frozenset(a for dim, a in pairs if a is not None and isinstance(dim, pl.Blocked | pl.Squeezed))

    def carried_axes(self, ref: int) -> frozenset[int]:
        """The grid axes along which the order of steps matters because of this ref."""
        if not self.is_written(ref):
            return frozenset()
        usage, call = self.usages[ref], self._call
        is_output = call.first_output <= ref < len(call.operands)
        if not is_output and not usage.reads_old.any():
            return frozenset()
        numbers = self.block_numbers(ref)
        if numbers is None or self.blocks_overlap(ref):
            return self._moving_axes - self._separating_axes(ref)
        steps = np.flatnonzero(self.per_step(usage.reads | usage.writes))
        steps = steps[np.argsort(numbers[steps], kind="stable")]
        linked = np.diff(numbers[steps]) == 0
        if not is_output:
            linked &= live_visits(
                self.per_step(usage.reads_old)[steps], self.per_step(usage.overwrites)[steps]
            )[1:]
        return axes_between(self._static_grid, steps[:-1][linked], steps[1:][linked])

    @functools.cached_property
    def independent_axes(self) -> tuple[int, ...]:
        """The grid axes whose indices may run in any order or at once, each with scratch of its own.

        This concerns refs alone: effects such as remote copies and random state are not counted.
        """
        carried = frozenset().union(*(self.carried_axes(ref) for ref in range(len(self.usages))))
        return tuple(axis for axis in range(len(self._call.grid)) if axis not in carried)


def axes_between(grid: Sequence[int], earlier: np.ndarray, later: np.ndarray) -> frozenset[int]:
    """The axes along which some pair of steps, given by their numbers, differ."""
    strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
    return frozenset(
        axis
        for axis, (size, stride) in enumerate(zip(grid, strides))
        if len(earlier) and (earlier // stride % size != later // stride % size).any()
    )


def live_visits(reads_old: np.ndarray, overwrites: np.ndarray) -> np.ndarray:
    """For each visit, whether it or a later one reads what the ref held before it."""
    deciding = np.flatnonzero(reads_old | overwrites)
    return np.append(reads_old[deciding], False)[np.searchsorted(deciding, np.arange(len(reads_old)))]
