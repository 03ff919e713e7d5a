"""What the executor, the repairs and the derived backward all need to know about a call."""

import functools
import weakref
from dataclasses import dataclass

from jax.experimental import pallas as pl

from torch_pallas._private.jaxprs import opened
from torch_pallas.ir import flow
from torch_pallas.ir.analyses.scalars import Scalars, tables_of
from torch_pallas.ir.analyses.usage import Usage, usage_of
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.grid.per_step import Known, PerStep, grid_indices
from torch_pallas.ir.grid.visits import Visits, are_apart, visits
from torch_pallas.ir.record import Call, is_tiled, once_per_call
from torch_pallas.ir.walk import walk


@dataclass(frozen=True)
class Placement:
    """Where an operand's block lies at each step."""

    indices: tuple[Known, ...]  # what the index map gives for each dimension
    axes: tuple[frozenset[int], ...]  # the grid axes that each of those is computed from
    follows: tuple[int | None, ...]  # for each dimension, the grid axis whose index it is, unchanged
    data_dependent: bool  # whether the index map reads a scalar prefetch array

    @property
    def known(self) -> bool:
        return all(index is not None for index in self.indices)

    @property
    def known_indices(self) -> list[PerStep]:
        return [index for index in self.indices if index is not None]

    @property
    def all_axes(self) -> frozenset[int]:
        return frozenset().union(*self.axes)


@once_per_call
def analyse(call: Call) -> "Analysis":
    """Return the analysis of `call`. Each part is computed once, when it is first asked for."""
    return Analysis(weakref.proxy(call))


class Analysis:
    """Facts about a call's refs, which are numbered in the body's order: scalar prefetch, inputs, outputs, scratch."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._ids = grid_indices(call.grid)
        self._visits: dict[int, Visits | None] = {}

    @functools.cached_property
    def usages(self) -> list[Usage]:
        return usage_of(self._call.jaxpr, self._ids, tables_of(self._call))

    def is_read(self, ref: int) -> bool:
        return self.usages[ref].reads.any()

    def is_written(self, ref: int) -> bool:
        return self.usages[ref].writes.any()

    def is_unused(self, ref: int) -> bool:
        """Whether the ref may take any shape: no equation uses it, even in a branch that no step takes."""
        body = opened(self._call.jaxpr)
        return not any(uses_of(body, body.invars[ref]))

    @functools.cached_property
    def placements(self) -> list[Placement]:
        """The placement of each ref. Scalar prefetch and scratch refs never move."""
        call, still = self._call, Placement((), (), (), False)
        return [
            self._placement(ref) if ref in call.blocked else still for ref in range(len(call.jaxpr.invars))
        ]

    def _placement(self, ref: int) -> Placement:
        jaxpr = opened(self._call.index_map_jaxpr(ref))
        rank = len(self._call.grid)
        block = self._call.operands[ref].block
        labels = flow.propagate(
            jaxpr,
            [frozenset({min(position, rank)}) for position in range(len(jaxpr.invars))],
            lambda eqn, given: given | {eqn.params["axis"]} if eqn.primitive.name == "program_id" else given,
        )
        axes = [frozenset(axis for axis in range(rank) if axis in sources) for sources in labels]
        data_dependent = any(rank in sources for sources in labels)
        if any(isinstance(dim, pl.BoundedSlice) for dim in block):
            unknown = (None,) * len(block)
            return Placement(unknown, (frozenset().union(*axes),) * len(block), unknown, data_dependent)
        indices = walk(
            jaxpr, Scalars(self._ids), dict(zip(jaxpr.invars, [*self._ids, *tables_of(self._call)]))
        ).results
        position = {id(var): axis for axis, var in enumerate(jaxpr.invars[:rank])}
        follows = tuple(position.get(id(atom)) for atom in jaxpr.outvars)
        return Placement(tuple(indices), tuple(axes), follows, data_dependent)

    def visits(self, ref: int) -> Visits | None:
        """Which steps get which of the ref's blocks, and what they do to it. None where that is not known."""
        if ref not in self._visits:
            placement, grid = self.placements[ref], self._call.static_grid
            known = grid is not None and placement.known
            self._visits[ref] = (
                visits(grid or (), placement.known_indices, self.usages[ref].conditions) if known else None
            )
        return self._visits[ref]

    def leaves_array(self, ref: int) -> bool:
        """Whether a block index that is known is out of range at some step."""
        operand, indices = self._call.operands[ref], enumerate(self.placements[ref].indices)
        return any(i.min() < 0 or i.max() >= operand.index_limit(dim) for dim, i in indices if i)

    def blocks_overlap(self, ref: int) -> bool:
        """Whether two different blocks of the ref may share an element."""
        block = self._call.operands[ref].block if ref < len(self._call.operands) else ()
        grid = [1 if size is None else size for size in self._call.grid]
        return any(
            not is_tiled(dim) and (index is None or not are_apart(grid, index, index + (dim.block_size - 1)))
            for dim, index in zip(block, self.placements[ref].indices)
        )

    def revisited(self, ref: int) -> bool:
        """Whether two steps may get the same block."""
        met = self.visits(ref)
        return bool(self.moving_axes - self.separating_axes(ref)) if met is None else met.repeats

    def revisited_out_of_sequence(self, ref: int) -> bool | None:
        """Whether the grid returns to a block after moving off it. None if data decides."""
        if (met := self.visits(ref)) is not None:
            return not met.in_sequence
        used = self.placements[ref].all_axes & self.moving_axes
        leading = frozenset(axis for axis in self.moving_axes if axis <= max(used, default=-1))
        return leading != used if used <= self.separating_axes(ref) else None

    @property
    def moving_axes(self) -> frozenset[int]:
        return frozenset(axis for axis, size in enumerate(self._call.grid) if size is None or size > 1)

    def separating_axes(self, ref: int) -> frozenset[int]:
        """The axes along which steps are sure to get disjoint blocks, from the index map's form alone."""
        block = self._call.operands[ref].block if ref < len(self._call.operands) else ()
        return frozenset(
            a for dim, a in zip(block, self.placements[ref].follows) if a is not None and is_tiled(dim)
        )

    def carried_axes(self, ref: int) -> frozenset[int]:
        """The grid axes along which the order of steps matters because of this ref."""
        usage, is_output = self.usages[ref], self._call.first_output <= ref < len(self._call.operands)
        if not self.is_written(ref) or not (is_output or usage.reads_old.any()):
            return frozenset()
        if (met := self.visits(ref)) is None or self.blocks_overlap(ref):
            return self.moving_axes - self.separating_axes(ref)
        return met.linked_axes(
            usage.reads | usage.writes, None if is_output else (usage.reads_old, usage.overwrites)
        )

    @functools.cached_property
    def independent_axes(self) -> tuple[int, ...]:
        """The grid axes whose indices may run in any order or at once, each with scratch of its own.

        This concerns refs alone: effects such as remote copies and random state are not counted.
        """
        carried = frozenset().union(*(self.carried_axes(ref) for ref in range(len(self.usages))))
        return tuple(axis for axis in range(len(self._call.grid)) if axis not in carried)

    def blocks_filled(self, ref: int) -> int | None:
        """How many of the ref's blocks are surely written, in full, before they are read.

        None if some block may be read first, or if that is not known.
        """
        met, usage = self.visits(ref), self.usages[ref]
        deciding = usage.reads_old | usage.overwrites
        if met is None or met.at(usage.reads_old)[met.firsts(deciding)].any():
            return None
        return met.count(deciding)
