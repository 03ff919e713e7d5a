"""A CPU's schedule: some tasks for each core, each with values that fit in its caches, taken in the order of memory."""

import math

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Var
from torch_pallas.backends.cpu.codegen.grid import Loops, overhangs
from torch_pallas.backends.cpu.processor import Processor
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.grid.per_step import ALWAYS
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import Loop, regions
from torch_pallas.ir.traits import MOVES
from torch_pallas.schedule import Kind, Tile, apply, axes_of
from torch_pallas.schedule.partial_sums import shared_out
from torch_pallas.schedule.tiles import Dimension, in_whole_blocks, must_divide, splittable

WORTH_THREADS = 2**16  # units of `work`, below which waking the other threads takes as long as they save
_TASKS = 2  # for each core
# Elements of the largest value: to stay in the first-level cache, and for a product to stay in the second.
_AIM, _AIM_WITH_DOTS = 2**12, 2**17
_LEAST_RUN = 512  # neighbouring elements, so that the prefetcher sees a stream
_LEAST_SIDE = 64  # of a product's result, which pays for packing an operand
_MOST_PARTIAL = 2**22  # elements in all the partial sums
_ACROSS_ROWS = frozenset({"sort", "top_k", "transpose"})  # their vectors take an element from each row


def work(call: Call) -> float:
    """About how many elements all the steps compute. A length that data decides counts as large."""

    def of(jaxpr: jaxprs.Jaxpr) -> float:
        total = 0.0
        for eqn in jaxpr.eqns:
            inner = sum(of(region.jaxpr) for region in regions(eqn))
            turns = Loop(eqn).length or 64 if eqn.primitive.name in ("scan", "while") else 1
            size = max(
                (
                    getattr(var.aval, "size", 1)
                    for var in (*eqn.outvars, *eqn.invars)
                    if not refs.is_ref(var.aval)
                ),
                default=1,
            )
            if eqn.primitive.name == "dot_general":
                depth = math.prod(
                    eqn.invars[0].aval.shape[dim] for dim in eqn.params["dimension_numbers"][0][0]
                )
                size += eqn.outvars[0].aval.size * depth / 2
            total += inner * turns or size
        return total

    return math.prod(size or 64 for size in call.grid) * of(call.jaxpr) / 4


def in_partial_sums(call: Call, processor: Processor) -> Call:
    """A total that starts unwritten must stay NaN, and an error in an index map must name the user's step."""
    analysis = analyse(call)
    if processor.cores == 1 or not all(analysis.placements[ref].known for ref in call.blocked):
        return call
    shared = shared_out(
        call, _TASKS * processor.cores, WORTH_THREADS, _MOST_PARTIAL, "one loop would use one core"
    )
    aliased = {call.first_output + result for _, result in call.aliases}
    written = (
        ref for ref in range(len(call.jaxpr.invars)) if ref not in aliased and analysis.is_written(ref)
    )
    return call if shared is call or any(analysis.blocks_filled(ref) is None for ref in written) else shared


def tiled(call: Call, processor: Processor) -> Call:
    """The operands of the result may be rounded up to whole blocks."""
    while work(call) >= 4 * WORTH_THREADS:
        parallel = [
            size or 64 for size, order in zip(call.grid, axes_of(call)) if order.kind is Kind.PARALLEL
        ]
        wanted = 1 if processor.cores == 1 else -(-_TASKS * processor.cores // math.prod(parallel))
        pieces = ((dimension, _piece(call, dimension, wanted, processor)) for dimension in _candidates(call))
        dimension, piece = next(((d, piece) for d, piece in pieces if piece < d.size), (None, 0))
        if dimension is None:
            break
        why = "the cores need more tasks" if wanted > 1 else "the block's values would not stay in the cache"
        call = apply(in_whole_blocks(call), Tile.along(dimension, piece), why)
    return call


def _has_dots(call: Call) -> bool:
    return "dot_general" in jaxprs.primitives_in(call.jaxpr)


def _candidates(call: Call) -> list[Dimension]:
    """A product's tiles are best when they are square."""
    return (
        sorted(splittable(call), key=lambda dimension: -dimension.size)
        if _has_dots(call)
        else splittable(call)
    )


def _piece(call: Call, dimension: Dimension, parts: int, processor: Processor) -> int:
    size, axes = dimension.size, dimension.axes
    is_free = lambda eqn: eqn.primitive.name in MOVES | refs.READS
    computed = [var for eqn in jaxprs.equations(dimension.body) if not is_free(eqn) for var in eqn.outvars]
    own = [var.aval.size // size for var in computed if var in axes] or [1]
    piece = min(max((_AIM_WITH_DOTS if _has_dots(call) else _AIM) // max(own), 1), -(-size // parts))
    # What lacks the dimension is computed again for each piece.
    least = 8 * sum(getattr(var.aval, "size", 0) for var in computed if var not in axes) // sum(own)
    run = min(
        _run_of(var, axis)
        for var, axis in axes.items()
        if refs.is_ref(var.aval) and var.aval.size > size or var.aval.size == max(v.aval.size for v in axes)
    )
    least = max(least, -(-(_LEAST_RUN if parts == 1 else processor.width * 2) // run))
    if _has_dots(call):
        is_batch = all(axis < var.aval.ndim - 2 for var, axis in axes.items() if var.aval.ndim > 2) and any(
            var.aval.ndim > 2 for var in axes
        )
        least = (
            least if is_batch else max(least, _LEAST_SIDE, min(math.isqrt(_AIM_WITH_DOTS), -(-size // parts)))
        )
    elif not _ACROSS_ROWS.isdisjoint(jaxprs.primitives_in(call.jaxpr)):
        least = max(least, processor.lanes)
    piece = max(piece, least)
    if piece >= size:
        return size
    divisor = next(n for n in range(piece, 0, -1) if size % n == 0)
    return divisor if 2 * divisor > piece else size if must_divide(call, dimension) else piece


def _run_of(var: Var, axis: int) -> int:
    """How many neighbouring elements one index along the axis stands for."""
    return int(math.prod(var.aval.shape[axis + 1 :]))


def loops_for(call: Call, shapes: list[tuple[int, ...]], *, in_order: bool) -> Loops:
    """`shapes` are those of the operands' arrays."""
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


def _jump(call: Call, axis: int) -> float:
    """How far one step along the axis moves the blocks in memory, in bytes."""
    total = 0.0
    for ref in call.blocked:
        operand, placement = call.operands[ref], analyse(call).placements[ref]
        for dim in (dim for dim, axes in enumerate(placement.axes) if axis in axes):
            index, rank = placement.indices[dim], len(call.grid)
            first, second = (
                (
                    index.extremes(
                        {a - rank: slice(n * (a == axis), n * (a == axis) + 1) for a in range(rank)}
                    )[0]
                    for n in (0, 1)
                )
                if index
                else (0, 1)
            )
            total += (
                abs(second - first)
                * operand.block_shape[dim]
                * math.prod(operand.shape[dim + 1 :])
                * operand.dtype.itemsize
            )
    return total
