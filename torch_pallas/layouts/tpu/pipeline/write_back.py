"""When a chip, which keeps a block only for as long as consecutive steps use it, loses what was written."""

import itertools
from collections.abc import Sequence

import numpy as np

from torch_pallas._private import jaxprs, refs
from torch_pallas.ir.analyses.boxes import boxes_of
from torch_pallas.ir.analyses.places import places_of
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import PerStep, compute
from torch_pallas.ir.grid.visits import visits
from torch_pallas.ir.record import Call, space_of
from torch_pallas.layouts.tpu.blocks.reshaping import reach_of


def moving_axes(call: Call) -> list[int]:
    return sorted(analyse(call).moving_axes)


def keeps_writes(call: Call, ref: int) -> bool:
    """Whether what a step writes to the ref's block matters after the step."""
    analysis = analyse(call)
    if space_of(call.operands[ref]) not in ("vmem", "smem") or 0 in call.grid:
        return False
    return ref >= call.first_output or (
        analysis.is_written(ref)
        and bool(analysis.usages[ref].reads_old.any())
        and not _stores_anew(call, ref)
    )


def _stores_anew(call: Call, ref: int) -> bool:
    """Whether all steps that get a block of an input store to the same parts of it before they read it.

    A kernel that clears the padding of a ragged block does so, and no step then sees what another wrote.
    """
    places = [place for place in places_of(call) if place.origin is call.jaxpr.invars[ref]]
    stores = list(itertools.takewhile(lambda place: place.eqn.primitive.name == "swap", places))
    placement, grid = analyse(call).placements[ref], call.static_grid
    if grid is None or not placement.known or analyse(call).blocks_overlap(ref) or ref in dict(call.aliases):
        return False
    if any(place.eqn.primitive.name not in refs.READS for place in places[len(stores) :]):
        return False
    for store in stores:
        runs = store.surely_runs
        is_fixed = len(boxes_of(store.end.transforms, store.facts.__getitem__)) == 1
        is_sure = len(runs.axes) <= len(grid) and (runs | ~store.may_run).all()
        met = visits(grid, placement.known_indices, [runs]) if is_fixed and is_sure else None
        if met is None or np.intersect1d(met.blocks[met.at(runs)], met.blocks[~met.at(runs)]).size:
            return False
        if not jaxprs.used_by(store.facts.jaxpr.eqns, store.facts.jaxpr.outvars).isdisjoint(
            store.eqn.outvars
        ):
            return False
    return True


def is_scheduled(call: Call, ref: int) -> bool:
    """Whether the kernel's author has promised that a table visits the ref's blocks in sequence.

    A grouped matmul does so: it states its axes' semantics for a TPU, and computes both the table and the
    number of steps that run over it. The other indices must keep the sequence by their form.
    `tables.repair_schedules` has withdrawn the promise where the table was not made to be in order.
    """
    placement, fixed = analyse(call).placements[ref], analyse(call).separating_axes(ref)
    rest = (placement.all_axes & set(moving_axes(call))) - fixed
    if (
        not placement.data_dependent
        or len(rest) != 1
        or not getattr(call.compiler_params, "dimension_semantics", 0)
    ):
        return False
    [axis] = rest
    return call.grid[axis] is None and all((other < axis) == (other in fixed) for other in moving_axes(call))


def loses_writes(call: Call, ref: int) -> bool:
    if not keeps_writes(call, ref) or not moving_axes(call) or is_scheduled(call, ref):
        return False
    return analyse(call).blocks_overlap(ref) or analyse(call).revisited_out_of_sequence(ref) is not False


def stays_in_sequence(call: Call, ref: int, sizes: Sequence[int]) -> bool:
    """Whether no write is lost if the ref's blocks grow to `sizes`."""
    if not keeps_writes(call, ref):
        return True
    analysis, operand = analyse(call), call.operands[ref]
    placement, moving = analysis.placements[ref], moving_axes(call)
    dims = [dim for dim, (size, reach) in enumerate(zip(sizes, reach_of(operand))) if size < reach]
    ratios = {dim: sizes[dim] // operand.block_shape[dim] for dim in dims}
    wider = [
        compute("div", i, PerStep.of(ratios[d])) for d in dims if (i := placement.indices[d]) is not None
    ]
    if call.static_grid is not None and len(wider) == len(dims) and (met := visits(call.static_grid, wider)):
        return met.in_sequence
    # Leading axes that number blocks directly keep the sequence, and the last of them may share blocks.
    used = set().union(*(placement.axes[dim] for dim in dims)) & set(moving)
    direct = {placement.follows[dim] for dim in dims if ratios[dim] == 1}
    leading = [axis for axis in moving if axis <= max(used, default=-1)]
    last = [dim for dim in dims if leading and leading[-1] in placement.axes[dim]]
    ordered = all(placement.follows[dim] is not None for dim in last) or set(leading[-1:]) <= direct
    return ordered and set(leading[:-1]) <= direct
