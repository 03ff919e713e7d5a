"""Where an operand's block lies in its array."""

from collections.abc import Iterable, Sequence
from typing import Any

from jax.experimental import pallas as pl

from torch_pallas.executor.indices import clamp, index, plus, times, typed, wrap
from torch_pallas.executor.machine import Machine
from torch_pallas.executor.memory.boxes import Box
from torch_pallas.executor.memory.storage import Cell
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call, Operand
from torch_pallas.ir.window import Span


def pitch(dim: Any) -> int:
    """The number of elements by which the block moves when the index map's result goes up by 1."""
    return dim.block_size if isinstance(dim, pl.Blocked) else 1


def padding(dim: Any) -> tuple[int, int]:
    return tuple(dim.padding) if isinstance(dim, pl.Element) else (0, 0)


def last_start(dim: Any, size: int) -> int:
    """The furthest that a block may start, in the array padded to a whole number of blocks."""
    block = max(getattr(dim, "block_size", 1), 1)
    return (-(-(size + sum(padding(dim))) // block) - 1) * block


def padded_window(operand: Operand) -> Box:
    """Return the operand's array with the padding that its blocks may cover."""
    dims = zip(operand.block, operand.shape, operand.block_shape)
    return Box(
        tuple(Span(-padding(d)[0], last_start(d, size) + block, loose=True) for d, size, block in dims)
    )


def mapped(call: Call, ref: int, machine: Machine, scalars: Sequence[Any]) -> tuple[Any, ...]:
    """Return what the ref's index map gives at the machine's step."""
    jaxpr, structure = call.traced_index_map(ref)
    return structure(machine.run(jaxpr, [*map(typed, machine.ids), *map(Cell, scalars)]))


def rereads_padding(call: Call, ref: int, outer: Iterable[int]) -> bool:
    """Whether a later step may read what an earlier one stored in a block's padding.

    The block is taken from its array inside the loops over the `outer` axes.
    """
    analysis, placement = analyse(call), analyse(call).placements[ref]
    is_taken_once = all(axis in placement.follows or call.grid[axis] == 1 for axis in outer)
    is_cache = placement.data_dependent and ref in call.donors
    meets_again = analysis.blocks_overlap(ref) or (analysis.revisited(ref) and not is_taken_once)
    return analysis.usages[ref].reads_old.any() and meets_again and not is_cache


def window_of(call: Call, ref: int, machine: Machine, scalars: Sequence[Any], padded: bool) -> Box:
    """Return the ref's block in its array, or in `padded_window` of it."""
    operand, placement = call.operands[ref], analyse(call).placements[ref]
    indices: tuple[Any, ...] = ()
    spans = []
    for n, (dim, size, block) in enumerate(zip(operand.block, operand.shape, operand.block_shape)):
        known = placement.indices[n]
        low, high = (None, None) if known is None else (int(known.min()), int(known.max()))
        position: Any
        if low is not None and low == high:
            position = low
        elif (axis := placement.follows[n]) is not None:
            position = machine.ids[axis]
        else:
            indices = indices or mapped(call, ref, machine, scalars)
            position = indices[n]
        if isinstance(dim, pl.BoundedSlice):
            spans.append(Span(index(position.start), block, loose=True, count=typed(index(position.size))))
            continue
        start, furthest = times(index(position), pitch(dim)), last_start(dim, size)
        if low is not None and high is not None and low >= 0 and high * pitch(dim) <= furthest:
            nearest, furthest = low * pitch(dim), high * pitch(dim)
        else:
            # The interpreter moves a block that is out of range to the nearest place in range.
            start, nearest = clamp(wrap(start, furthest + block), furthest), 0
        before = 0 if padded else padding(dim)[0]
        loose = not padded and (nearest < before or furthest - before + block > size)
        spans.append(Span(plus(start, -before), block, squeezed=isinstance(dim, pl.Squeezed), loose=loose))
    return Box(tuple(spans))
