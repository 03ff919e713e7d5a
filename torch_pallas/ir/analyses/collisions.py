"""Which grid axes may run in parallel when all steps access the same memory, as on a GPU.

This is finer than `Analysis.carried_axes`: steps that touch different parts of one block do not collide, and
it also decides for grids and index maps that depend on data in part.
"""

from torch_pallas.ir.analyses.footprints import Range, footprints_of
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.grid.per_step import PerStep, compute, grid_indices, static_indices
from torch_pallas.ir.grid.visits import are_apart, visits
from torch_pallas.ir.record import Call, is_tiled

_ATOMICS = ("atomic_rmw", "atomic_cas")


def colliding_axes(call: Call, *, trust_indices: bool = False) -> list[frozenset[int]]:
    """For each ref, the axes along which its accesses must keep their order. Each step has its own scratch.

    With `trust_indices`, indices that are computed from an axis and cannot be shown to collide are taken to
    differ along it. Atomics never collide with each other.
    """
    analysis = analyse(call)
    # Every step of a dynamic axis looks alike here, so two stand for any number.
    grid = tuple(2 if size is None else size for size in call.grid)
    collisions = []
    for ref, footprint in enumerate(footprints_of(call.jaxpr, grid_indices(call.grid))):
        uses, shared = uses_of(call.jaxpr, call.jaxpr.invars[ref]), ref < len(call.operands)
        atomic = shared and all(eqn.primitive.name in _ATOMICS for eqn in uses)
        if footprint is None or 0 in grid or atomic or not analysis.is_written(ref):
            collisions.append(frozenset[int]())
            continue
        labels, usage = _block_labels(call, ref, grid), analysis.usages[ref]
        if not analysis.blocks_overlap(ref):
            trusting = trust_indices and shared
            labels += [label for part in footprint for label in _part_labels(part, grid, trusting)]
        met = visits(grid, labels, usage.conditions)
        live = None if shared else (usage.reads_old, usage.overwrites)
        unsure = analysis.moving_axes - analysis.separating_axes(ref)
        collisions.append(unsure if met is None else met.linked_axes(usage.reads | usage.writes, live))
    return collisions


def _block_labels(call: Call, ref: int, grid: tuple[int, ...]) -> list[PerStep]:
    """Return values for each step. Two steps that differ in any of them get disjoint blocks."""
    if not len(call.prefetch) <= ref < len(call.operands):
        return []
    operand, placement, labels = call.operands[ref], analyse(call).placements[ref], []
    for dim, (side, index, axis) in enumerate(zip(operand.block_shape, placement.indices, placement.follows)):
        if not is_tiled(operand.block[dim]):
            labels += [] if index is None else _part_labels(Range((index, index + (side - 1))), grid, False)
        elif index is not None:
            blocks = operand.index_limit(dim)
            wrapped = compute("select_n", index < 0, index, index + blocks)
            labels.append(compute("clamp", PerStep.of(0), wrapped, PerStep.of(blocks - 1)))
        elif axis is not None:
            labels.append(static_indices(grid)[axis])
    return labels


def _part_labels(part: Range, grid: tuple[int, ...], trusting: bool) -> list[PerStep]:
    if part.ends is not None and are_apart(grid, *part.ends):
        return [part.ends[0]]
    if not trusting:
        return []
    return [static_indices(grid)[axis] for axis in part.axes] if part.ends is None else list(part.ends)
