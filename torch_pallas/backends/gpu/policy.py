"""A GPU's schedule: enough programs to fill the card, each with values that fit in its registers."""

import math

from jax.experimental import pallas as pl

from torch_pallas._private import gpu, jaxprs, refs
from torch_pallas.backends.gpu.loops import written_for_triton
from torch_pallas.ir.analyses.collisions import colliding_axes
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call
from torch_pallas.schedule import Owners, Tile, apply, is_legal
from torch_pallas.schedule.partial_sums import shared_out
from torch_pallas.schedule.tiles import Dimension, in_whole_blocks, must_divide, splittable

# Elements of the largest value: where splitting starts, and what it aims for without dots and with them.
_LARGE, _AIM, _AIM_WITH_DOTS = 128 * 128, 64 * 64, 128 * 128


_PROGRAMS = 512  # enough for every card
_LEAST_WORK = 2**17  # elements that a program reads; less takes about as long as another launch
_MOST_PARTIAL = 2**22  # elements in all the partial sums
_LEAST_STEPS = 64  # fewer take about as long as the launch


def in_partial_sums(call: Call) -> Call:
    """A reduction over the whole grid would run on one of the card's hundred or so multiprocessors."""
    if gpu.back_end_of(call) in ("triton", "mosaic_gpu"):
        return call
    return shared_out(
        call, _PROGRAMS, _LEAST_WORK, _MOST_PARTIAL, "one loop would leave most of the card idle"
    )


def among_owners(call: Call) -> Call:
    """Apply where a table chooses among the blocks of the one output."""
    grid, placement = call.static_grid, analyse(call).placements[call.first_output] if call.outputs else None
    if grid is None or placement is None or not placement.data_dependent or written_for_triton(call):
        return call
    operand, chosen = call.outputs[0], [dim for dim, index in enumerate(placement.indices) if index is None]
    steps = math.prod(grid[axis] for axis in colliding_axes(call)[call.first_output])
    if not chosen or steps < _LEAST_STEPS:
        return call
    dim = max(chosen, key=operand.index_limit)
    blocks = operand.index_limit(dim)
    most = min(_PROGRAMS * steps // math.prod(grid), steps, blocks)
    # A number that divides the blocks needs no padding.
    op = Owners(dim, next((n for n in range(most, most // 2, -1) if blocks % n == 0), most))
    if op.count < 2 or not is_legal(call, op):
        return call
    is_padded = blocks % op.count or operand.shape[dim] % operand.block_shape[dim]
    cost = "each program reads the whole table" + ", and the array is padded" * bool(is_padded)
    why = "a table chooses them, and one loop over all the steps would leave most of the card idle"
    return apply(call, op, why, argument=operand.name, cost=cost)


def _elements(shape: tuple[int, ...]) -> int:
    return math.prod(map(pl.next_power_of_2, shape))


def _largest(call: Call) -> int:
    values = [var.aval for eqn in jaxprs.equations(call.jaxpr) for var in eqn.outvars]
    return max((_elements(aval.shape) for aval in values if hasattr(aval, "shape")), default=1)


def split_blocks(call: Call, budget: int) -> Call:
    """The operands of the result may be rounded up to whole blocks, which the kernel must mask."""
    if _largest(call) <= (budget if written_for_triton(call) else min(budget, _LARGE)):
        return call
    has_dots = any(eqn.primitive.name == "dot_general" for eqn in jaxprs.equations(call.jaxpr))
    aim = min(budget, _AIM_WITH_DOTS if has_dots else _AIM)
    while True:
        pieces = ((d, _piece(call, d, aim, has_dots)) for d in splittable(call))
        dimension, piece = next(((d, piece) for d, piece in pieces if piece < d.size), (None, 0))
        if dimension is None:
            return call
        why = "the block is too big for one program's registers"
        call = apply(in_whole_blocks(call), Tile.along(dimension, piece), why)


def _piece(call: Call, dimension: Dimension, aim: int, has_dots: bool) -> int:
    shapes = [(var.aval.shape, axis) for var, axis in dimension.axes.items() if not refs.is_ref(var.aval)]
    across = [_elements(shape) // pl.next_power_of_2(dimension.size) for shape, _ in shapes] or [1]
    piece = max(aim // max(across), 1)
    if has_dots and any(axis >= len(shape) - 2 for shape, axis in shapes):
        # A product cuts its own operands along the depth, so only its result needs to shrink.
        piece = max(piece, pl.next_power_of_2(math.isqrt(aim)))
    while piece < dimension.size and dimension.size % piece and must_divide(call, dimension):
        piece -= 1
    return piece
