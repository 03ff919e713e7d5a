"""Which neighbouring steps of a grid may run as one, and what their blocks and scratch then become."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private.types import Equation, Ref
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call, Operand, space_of
from torch_pallas.schedule.edges import Edges
from torch_pallas.schedule.ops import check_refs_tell_all, require
from torch_pallas.schedule.remap import Remap

Factors = Mapping[int, int]  # for some axes of the grid, how many steps become one


def check_steps_may_merge(call: Call, factors: Factors) -> None:
    check_refs_tell_all(call)
    require(call.static_grid and 0 not in call.grid, "data decides the size of the grid")
    require(scratch_copies(call, factors) is not None, "steps that hand on a ref would change places")


def in_groups(call: Call, factors: Factors) -> Remap:
    """Each new step stands for the first of its group."""
    firsts = {axis: lambda at, axis=axis: at(axis) * np.int32(factors[axis]) for axis in factors}
    return Remap(call, merged_grid(call, factors), range(len(call.grid)), firsts)


@contextlib.contextmanager
def between_edges(edges: Edges, given: Sequence[Ref], axis: int, factor: int) -> Iterator[None]:
    """Run the prologue as the first step of a group, and afterwards the epilogue as its last."""

    def replay(eqns: Sequence[Equation], place: int) -> None:
        index = lambda eqn: (
            pl.program_id(axis) * factor + place if eqn.params["axis"] == axis else NotImplemented
        )
        edges.replay(eqns, given, {"program_id": index})

    replay(edges.first, 0)
    yield
    replay(edges.last, factor - 1)


def covers_short_group(call: Call, axis: int, dims: Mapping[int, int]) -> bool:
    """A last group that is short works on garbage, which must lie outside every array that is written."""
    written = [ref for ref in dims if analyse(call).is_written(ref)]
    return all(call.operands[ref].index_limit(dims[ref]) <= (call.grid[axis] or 0) for ref in written)


def merged_grid(call: Call, factors: Factors) -> tuple[int, ...]:
    return tuple(pl.cdiv(size, factors.get(axis, 1)) for axis, size in enumerate(call.static_grid or ()))


def scratch_copies(call: Call, factors: Factors) -> dict[int, list[int]] | None:
    """For each scratch ref, the axes along which merged steps each need their own. None if they may not merge.

    Merging an axis moves its steps inside every later axis that still has several.
    """
    analysis, grid = analyse(call), merged_grid(call, factors)
    passed = {axis: {b for b in range(axis + 1, len(grid)) if grid[b] > 1} for axis in factors}
    if not any(passed.values()):
        return {}
    carried = analysis.moving_axes - set(analysis.independent_axes)
    if any(axis in carried and carried & later for axis, later in passed.items()):
        return None
    copies = {}
    for ref in call.unblocked:
        if not (own := analysis.carried_axes(ref)):
            continue
        if own != {axis for axis in analysis.moving_axes if axis >= min(own)}:
            return None  # other steps come between those that hand it on
        if axes := [axis for axis in sorted(factors) if own & passed[axis]]:
            if ref < len(call.prefetch):
                return None
            copies[ref] = axes
    return copies


def followed_dims(call: Call, axis: int) -> dict[int, int] | None:
    """For each ref that moves along `axis`, the one dimension that it numbers. None if some ref has no such."""
    dims = {}
    for ref in call.blocked:
        placement = analyse(call).placements[ref]
        if moved := [dim for dim, axes in enumerate(placement.axes) if axis in axes]:
            operand = call.operands[ref]
            is_vmem = operand.is_tiled and isinstance(operand.dtype, np.dtype) and space_of(operand) == "vmem"
            if len(moved) > 1 or placement.follows[moved[0]] != axis or not is_vmem:
                return None
            dims[ref] = moved[0]
    return dims


def lengthened(operand: Operand, dim: int, factor: int) -> Operand:
    block = list(operand.block)
    block[dim] = pl.Blocked(operand.block_shape[dim] * factor)
    return operand.replace(block=tuple(block))


def ref_position(operand: Operand, dim: int) -> int:
    """Where a dimension of the array lies in the ref, or would if it were not squeezed."""
    return sum(not isinstance(each, pl.Squeezed) for each in operand.block[:dim])
