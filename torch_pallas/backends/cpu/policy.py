"""The CPU's scheduling policy: a few tasks for each core, tiles that fit in cache, and loops in memory order."""

import math

import numpy as np

from torch_pallas._private import jaxprs, refs
from torch_pallas.backends.cpu.codegen.grid import Loops, overhangs
from torch_pallas.backends.cpu.processor import Processor
from torch_pallas.ir.analyses.work import UNKNOWN_COUNT, work_of
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.grid.per_step import ALWAYS
from torch_pallas.ir.record import Call
from torch_pallas.ir.traits import MOVES
from torch_pallas.schedule import Kind, Tile, apply, axes_of
from torch_pallas.schedule.partial_sums import shared_out
from torch_pallas.schedule.tiles import Dimension, in_whole_blocks, must_divide, splittable

WORTH_THREADS = 2**18  # operations, below which waking the other threads takes as long as they save
_TASKS = 2  # for each core
# Elements of the largest value: to stay in the first-level cache, and for a product to stay in the second.
_AIM, _AIM_WITH_DOTS = 2**12, 2**17
_LEAST_RUN = 512  # neighbouring elements, so that the prefetcher sees a stream
_LEAST_SIDE = 64  # of a product's result, which pays for packing an operand
_MOST_PARTIAL = 2**22  # elements in all the partial sums
_ACROSS_ROWS = frozenset({"sort", "top_k", "transpose"})  # their vectors take an element from each row


def _tasks_wanted(processor: Processor) -> int:
    return 1 if processor.cores == 1 else _TASKS * processor.cores


def in_partial_sums(call: Call, processor: Processor) -> Call:
    """Split a reduction among cores, unless a total starts uninitialised or an index map depends on data."""
    analysis = analyse(call)
    if not all(analysis.placements[ref].known for ref in call.blocked):
        return call
    shared = shared_out(
        call, _tasks_wanted(processor), WORTH_THREADS // 4, _MOST_PARTIAL, "one loop would use one core"
    )
    aliased = call.donors
    written = (
        ref for ref in range(len(call.jaxpr.invars)) if ref not in aliased and analysis.is_written(ref)
    )
    return call if shared is call or any(analysis.blocks_filled(ref) is None for ref in written) else shared


def tiled(call: Call, processor: Processor) -> Call:
    """Tile blocks for the cores and their caches. The result's operands may be rounded up to whole blocks."""
    while work_of(call) >= 4 * WORTH_THREADS:
        sizes = [
            n or UNKNOWN_COUNT for n, order in zip(call.grid, axes_of(call)) if order.kind is Kind.PARALLEL
        ]
        parts, dimensions = -(-_tasks_wanted(processor) // math.prod(sizes)), splittable(call)
        if "dot_general" in jaxprs.primitives_in(call.jaxpr):  # whose tiles are best when they are square
            dimensions = sorted(dimensions, key=lambda dimension: -dimension.size)
        pieces = ((dimension, _piece(call, dimension, parts, processor)) for dimension in dimensions)
        dimension, piece = next(((d, piece) for d, piece in pieces if piece < d.size), (None, 0))
        if dimension is None:
            break
        why = "the cores need more tasks" if parts > 1 else "the block's values would not stay in the cache"
        call = apply(in_whole_blocks(call), Tile.along(dimension, piece), why)
    return call


def _piece(call: Call, dimension: Dimension, parts: int, processor: Processor) -> int:
    size, axes, eqns = dimension.size, dimension.axes, list(jaxprs.equations(dimension.body))
    computed = [var for eqn in eqns if eqn.primitive.name not in MOVES | refs.READS for var in eqn.outvars]
    own = [var.aval.size // size for var in computed if var in axes] or [1]
    products = [eqn.outvars[0] for eqn in eqns if eqn.primitive.name == "dot_general"]
    share, largest = -(-size // parts), max(axes, key=lambda var: var.aval.size)
    lower_bounds = [
        min((_AIM_WITH_DOTS if products else _AIM) // max(own), share),
        # What lacks the dimension is computed again for each piece.
        8 * sum(getattr(var.aval, "size", 0) for var in computed if var not in axes) // sum(own),
        -(
            -(_LEAST_RUN if parts == 1 else 2 * processor.width)
            // math.prod(largest.aval.shape[axes[largest] + 1 :])
        ),
    ]
    if any(var in axes and axes[var] >= var.aval.ndim - 2 for var in products):
        lower_bounds += [_LEAST_SIDE, min(math.isqrt(_AIM_WITH_DOTS), share)]
    if any(eqn.primitive.name in _ACROSS_ROWS for eqn in eqns):
        lower_bounds.append(processor.lanes)
    piece = min(max(lower_bounds), size)
    divisor = next(n for n in range(piece, 0, -1) if size % n == 0)
    return divisor if 2 * divisor > piece else size if must_divide(call, dimension) else piece


def loops_for(call: Call, shapes: list[tuple[int, ...]], *, in_order: bool) -> Loops:
    """Choose the parallel and the serial loops. `shapes` are those of the operands' arrays."""
    analysis, moving = analyse(call), sorted(analyse(call).moving_axes)
    serial = {axis for axis in moving if in_order or axes_of(call)[axis].kind is not Kind.PARALLEL}
    for ref in filter(analysis.is_written, range(len(shapes))):
        # A staged block is put back whole, and atomics keep their order so that results repeat.
        is_atomic = any(
            eqn.primitive.name.startswith("atomic_") for eqn in uses_of(call.jaxpr, call.jaxpr.invars[ref])
        )
        if is_atomic or (ref in call.blocked and any(overhangs(call, ref, shapes[ref]))):
            met = None if analysis.blocks_overlap(ref) else analysis.visits(ref)
            serial |= (
                analysis.moving_axes - analysis.separating_axes(ref)
                if met is None
                else met.linked_axes(ALWAYS)
            )
    parallel = sorted((axis for axis in moving if axis not in serial), key=lambda axis: -_jump(call, axis))
    return Loops(tuple(parallel), tuple(sorted(serial)))


def _jump(call: Call, axis: int) -> int:
    """How far the first step along the axis moves all the blocks in memory, in bytes."""
    total, rank = 0, len(call.grid)
    steps = {a - rank: np.arange(2 if a == axis else 1) for a in range(rank)}
    for ref in call.blocked:
        operand, placement = call.operands[ref], analyse(call).placements[ref]
        for dim, (index, axes) in enumerate(zip(placement.indices, placement.axes)):
            blocks = (
                0
                if axis not in axes
                else 1
                if index is None
                else int(np.ptp(index.at(steps).astype(np.int64)))
            )
            total += (
                blocks
                * operand.block_shape[dim]
                * math.prod(operand.shape[dim + 1 :])
                * operand.dtype.itemsize
            )
    return total
