"""Which grid axes may run at once when every ref lives in memory that all steps share.

This is finer than `Analysis.carried_axes`: steps that touch different parts of one block do not collide, and
it also decides for grids and index maps that depend on data in part.
"""

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas.ir.analysis import Analysis, analyse, axes_between, live_visits
from torch_pallas.ir.footprints import Range, footprints_of
from torch_pallas.ir.record import Call
from torch_pallas.ir.scalars import grid_indices
from torch_pallas.ir.usage import uses_of

_ATOMICS = ("atomic_rmw", "atomic_cas")


def colliding_axes(call: Call, *, trust_indices: bool = False) -> list[frozenset[int]]:
    """For each ref, the axes along which its accesses must keep their order. Each step has its own scratch.

    With `trust_indices`, indices that are computed from an axis and cannot be shown to collide are taken to
    differ along it. Atomics never collide with each other.
    """
    analysis = analyse(call)
    # Every step of a dynamic axis looks alike here, so two stand for any number.
    grid = tuple(2 if size is None else size for size in call.grid)
    found = []
    for ref, footprint in enumerate(footprints_of(call.jaxpr, grid_indices(call.grid))):
        uses, shared = uses_of(call.jaxpr, call.jaxpr.invars[ref]), ref < len(call.operands)
        atomic = shared and all(eqn.primitive.name in _ATOMICS for eqn in uses)
        if footprint is None or 0 in grid or atomic or not analysis.is_written(ref):
            found.append(frozenset[int]())
            continue
        labels = _block_labels(call, analysis, ref, grid)
        if not analysis.blocks_overlap(ref):
            trusting = trust_indices and shared
            labels += [label for part in footprint for label in _part_labels(part, grid, trusting)]
        found.append(_linked_axes(call, ref, grid, labels))
    return found


def _block_labels(call: Call, analysis: Analysis, ref: int, grid: tuple[int, ...]) -> list[np.ndarray]:
    """Arrays over the grid. Steps that differ in any of them get disjoint blocks."""
    if not len(call.prefetch) <= ref < len(call.operands):
        return []
    operand, placement, labels = call.operands[ref], analysis.placements[ref], []
    for dim, (side, index, axis) in enumerate(zip(operand.block_shape, placement.indices, placement.follows)):
        if not isinstance(operand.block[dim], pl.Blocked | pl.Squeezed):
            labels += [] if index is None else _part_labels(Range((index, index + side - 1)), grid, False)
        elif index is not None:
            blocks = operand.index_limit(dim)
            labels.append(np.clip(np.where(index < 0, index + blocks, index), 0, blocks - 1))
        elif axis is not None:
            labels.append(np.asarray(grid_indices(grid)[axis]))
    return labels


def _part_labels(part: Range, grid: tuple[int, ...], trusting: bool) -> list[np.ndarray]:
    if part.ends is not None:
        low, high = np.broadcast_arrays(*part.ends)
        spans = np.unique(np.stack([low.reshape(-1), high.reshape(-1)], axis=1), axis=0)
        if (spans[1:, 0] > spans[:-1, 1]).all():
            return [low]
        if trusting:
            return [low, high]
    return [np.asarray(grid_indices(grid)[axis]) for axis in part.axes] if trusting else []


def _linked_axes(call: Call, ref: int, grid: tuple[int, ...], labels: list[np.ndarray]) -> frozenset[int]:
    usage, flat = analyse(call).usages[ref], lambda values: np.broadcast_to(values, grid).reshape(-1)
    steps = np.flatnonzero(flat(usage.reads | usage.writes))
    keys = np.stack([flat(label)[steps] for label in (np.zeros((), np.int64), *labels)])
    order = np.lexsort(keys)
    steps, linked = steps[order], (np.diff(keys[:, order]) == 0).all(axis=0)
    if ref >= len(call.operands):
        linked &= live_visits(flat(usage.reads_old)[steps], flat(usage.overwrites)[steps])[1:]
    return axes_between(grid, steps[:-1][linked], steps[1:][linked])
