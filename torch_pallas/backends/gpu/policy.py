"""A GPU's schedule: enough programs to fill the card, each with values that fit in its registers.

`reshaped` brings a kernel into one form however it was written, and may make several kernels of one. `in_tiles` then
cuts each for the room that a program has, and runs again with less room if Triton finds the kernel too large.
"""

import dataclasses
import itertools
import math

from jax.experimental import pallas as pl

from torch_pallas._private import gpu
from torch_pallas.backends.gpu import tiling
from torch_pallas.backends.gpu.loops import is_tuned, written_for_triton
from torch_pallas.backends.gpu.resources import DEPTH_BYTES, Room
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import needed
from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.record import Call, describe
from torch_pallas.schedule import (
    Kind,
    Merge,
    Owners,
    Reorder,
    Separate,
    Stage,
    Tile,
    apply,
    axes_of,
    groups,
    is_legal,
)
from torch_pallas.schedule.partial_sums import shared_out
from torch_pallas.schedule.plain_form import in_plain_form
from torch_pallas.schedule.tiles import in_whole_blocks

_FULL = 0.9  # of the multiprocessors: with fewer programs, a reduction is shared out
_WAVES = 4  # programs for each multiprocessor, where a reduction is shared out
_LEAST_WORK = 2**17  # elements that a program reads; less takes about as long as another launch
_MOST_PARTIAL = 2**22  # elements in all the partial sums
_LEAST_ROWS = 64  # of a product on the tensor cores
_MOST_STAGED = 2  # times the bytes of the operands
_LEAST_STEPS = 64  # fewer take about as long as the launch
_SMALL, _WIDEST = 1024, 256  # merging aims for values of so many elements, and for products with such sides


def prepared(call: Call, room: Room) -> Call:
    if _is_left_alone(call):
        return call
    plain = in_plain_form(call, lifts=tiling.is_worth_sharing(call))
    return apart if (apart := _apart(plain, room)) is not plain else _in_stages(plain, room)


def _is_left_alone(call: Call) -> bool:
    return gpu.back_end_of(call) == "mosaic_gpu" or is_tuned(call)


def _apart(call: Call, room: Room) -> Call:
    """Outputs that share no dimension, such as the two gradients of a product, cannot share tiles."""
    if len(call.outputs) > 1 and tiling.is_worth_sharing(call) and not tiling.has_good_tile(call, room):
        for op in (Separate(output) for output in range(len(call.outputs))):
            if is_legal(call, op):
                return apply(call, op, "no tile suits all the outputs")
    return call


def _in_stages(call: Call, room: Room) -> Call:
    """Keep a product in main memory where the product that takes it is too wide for one program to have whole rows."""
    if not tiling.has_products(call) or not tiling.is_worth_sharing(call):
        return call
    body, operands = inlined_body(call), sum(math.prod(o.shape) * o.dtype.itemsize for o in call.operands)
    for dot in (eqn for eqn in body.eqns if eqn.primitive.name == "dot_general"):
        for side, (position, maker) in itertools.product((0, 1), enumerate(body.eqns)):
            if not any(var is dot.invars[side] for var in maker.outvars) or dot.outvars[0].aval.ndim != 2:
                continue
            sources, op = needed(body.eqns, maker.outvars), Stage(position)
            is_wide = dot.outvars[0].aval.shape[1 - side] * _LEAST_ROWS > room.value
            if is_wide and any(eqn.primitive.name == "dot_general" for eqn in sources) and is_legal(call, op):
                kept = op.kept(call)
                if math.prod(kept.shape) * kept.dtype.itemsize <= _MOST_STAGED * operands:
                    return apply(
                        call,
                        op,
                        "the second is too wide for registers",
                        cost=f"{describe(kept)} in main memory",
                    )
    return call


def reshaped(call: Call, room: Room) -> Call:
    if _is_left_alone(call):
        return call
    if not tiling.is_worth_sharing(call):
        return _in_partial_sums(call, room, 1)
    call = _merged(_with_loops_last(call), room)
    pieces = tiling.pieces_for(call, dataclasses.replace(room, programs=1))
    tiles = tiling.programs_of(call, pieces) // tiling.programs_of(call, {})
    return _in_partial_sums(_cut(call, {c: n for c, n in pieces.items() if c.kind is not Tile}), room, tiles)


def in_tiles(call: Call, room: Room) -> Call:
    """The operands of the result may be rounded up to whole blocks, which the kernel must mask."""
    if is_tuned(call) and tiling.largest_value(call) <= room.value:
        return call
    return _cut(call, tiling.pieces_for(call, room))


def _cut(call: Call, pieces: tiling.Pieces) -> Call:
    for cut, piece in sorted(pieces.items(), key=lambda item: item[0].kind is not Tile):
        whole = in_whole_blocks(call) if cut.kind is Tile else call
        if is_legal(whole, cut.op(piece)):
            call = apply(whole, cut.op(piece), "a smaller tile fits in registers, and fills the card")
    return call


def _with_loops_last(call: Call) -> Call:
    """A program runs them innermost anyway, and only the last axis can take the pieces of a reduction."""
    op = Reorder(
        tuple(sorted(range(len(call.grid)), key=lambda a: axes_of(call)[a].kind is not Kind.PARALLEL))
    )
    return apply(call, op) if list(op.order) != sorted(op.order) and is_legal(call, op) else call


def _merged(call: Call, room: Room) -> Call:
    for axis in reversed(range(len(call.static_grid or ()))):
        dims = groups.followed_dims(call, axis) or {}
        sides = [call.operands[ref].block[dim] for ref, dim in dims.items()]
        if not sides or not all(isinstance(side, pl.Blocked) for side in sides):
            continue
        is_parallel = axes_of(call)[axis].kind is Kind.PARALLEL
        if tiling.has_products(call):
            depth = DEPTH_BYTES // max(call.operands[ref].dtype.itemsize for ref in dims)
            most = (_WIDEST if is_parallel else depth) // max(side.block_size for side in sides)
        else:
            most = _SMALL // tiling.largest_value(call)
        most = min(most, tiling.programs_of(call, {}) // room.programs) if is_parallel else most
        factor = math.gcd(call.grid[axis] or 1, 1 << max(most, 1).bit_length() - 1)
        while factor > 1 and not is_legal(call, Merge(axis, factor)):
            factor //= 2
        if factor > 1:
            call = apply(call, Merge(axis, factor), "small blocks leave most of a program's threads idle")
    return call


def _in_partial_sums(call: Call, room: Room, tiles: int) -> Call:
    """Each step is still to be cut into so many `tiles`."""
    owners = call.outputs[0].index_limit(op.dim) if (op := _owners(call)) else 1
    if tiling.programs_of(call, {}) * tiles * owners >= room.programs * _FULL:
        return call
    why = "one loop would leave most of the card idle"
    return shared_out(call, _WAVES * room.programs // tiles, _LEAST_WORK * tiles, _MOST_PARTIAL, why)


def _owners(call: Call) -> Owners | None:
    """The operation, where a table chooses among the blocks of the one output at many steps."""
    placement = analyse(call).placements[call.first_output] if call.outputs else None
    if (
        call.static_grid is None
        or placement is None
        or not placement.data_dependent
        or written_for_triton(call)
    ):
        return None
    operand, chosen = call.outputs[0], [dim for dim, index in enumerate(placement.indices) if index is None]
    op = Owners(max(chosen, key=operand.index_limit, default=0))
    if not chosen or operand.index_limit(op.dim) < 2 or not is_legal(call, op):
        return None
    return op if math.prod(call.static_grid[axis] for axis in op.sorted_axes(call)) >= _LEAST_STEPS else None


def among_owners(call: Call) -> Call:
    if (op := _owners(call)) is None:
        return call
    why = "a table chooses them, and one loop over all the steps would leave most of the card idle"
    return apply(call, op, why, argument=call.outputs[0].name, cost="a sort of the steps")
