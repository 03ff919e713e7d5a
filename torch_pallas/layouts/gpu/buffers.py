"""What each output holds when the kernel starts, and which inputs share its memory.

Pallas gives an aliased input and its output a block each. On a GPU they are one piece of memory, so they
share it only where no step can tell the difference.
"""

import math
from typing import Any

import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas.errors import UnsupportedError
from torch_pallas.executor import aliases
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.collisions import colliding_axes
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call
from torch_pallas.ir.usage import uses_of


def needs_zeros(call: Call, ref: int) -> bool:
    """Whether an output must start as zeros. One that gets only masked stores is left to those, as in Triton."""
    masked = all(eqn.primitive.name == "masked_swap" for eqn in uses_of(call.jaxpr, call.jaxpr.invars[ref]))
    return not fills_all(call, ref, in_part=masked)


def fills_all(call: Call, ref: int, *, in_part: bool = False) -> bool:
    """Whether the kernel surely writes every block of an output, in full unless `in_part`, before it reads any."""
    analysis, operand = analyse(call), call.operands[ref]
    numbers, usage = analysis.block_numbers(ref), analysis.usages[ref]
    if numbers is None or not all(isinstance(dim, pl.Blocked | pl.Squeezed) for dim in operand.block):
        return False
    counts = [-(-size // max(side, 1)) for size, side in zip(operand.shape, operand.block_shape)]
    indices = map(np.asarray, analysis.placements[ref].indices)
    if any(((index < 0) | (index >= count)).any() for index, count in zip(indices, counts)):
        return False
    reads_old = analysis.per_step(usage.reads_old)
    deciding = np.flatnonzero(reads_old | analysis.per_step(usage.writes if in_part else usage.overwrites))
    blocks, first = np.unique(numbers[deciding], return_index=True)
    return len(blocks) == math.prod(counts) and not reads_old[deciding[first]].any()


def merge_aliases(call: Call, *, in_place: bool) -> tuple[Call, list[int]]:
    """Point the body at the output wherever an aliased input can use that instead.

    Also return the inputs that have blocks of their own but must see what the output's steps write.
    Without `in_place`, an alias that would only cost a copy is dropped.
    """
    watching, shared = list[int](), aliases.shared_pairs(call)
    for source, result in call.aliases:
        analysis, output = analyse(call), call.first_output + result
        writes, same = analysis.is_written(source), _same_blocks(call, source, output)
        if source in shared and aliases.is_one_ref(call, source, output):
            call = _redirected(call, source, output)
        elif source in shared and writes:
            if analysis.is_written(output) or not same:
                raise UnsupportedError(
                    f"{call.name} writes to {call.operands[source].name}, an input that is aliased to an output.",
                    location=call.location,
                    remedy=f"Write to {call.operands[output].name} alone.",
                )
            call = _redirected(call, source, output)
        elif source in shared and not (same and _apart(call, source, output)):
            call = call if _reads_first(call, source, output) else _with_snapshot(call, source)
            if same:
                call = _redirected(call, source, output)
            else:
                watching.append(source)
        elif not in_place and fills_all(call, output):
            call = call.replace(aliases=tuple(pair for pair in call.aliases if pair != (source, result)))
        elif same and not writes and _reads_first(call, source, output) and _apart(call, source, output):
            call = _redirected(call, source, output)
    return call, watching


def _apart(call: Call, source: int, output: int) -> bool:
    """Whether no step would read, through the input, what another writes to the output."""
    return not colliding_axes(_redirected(call, source, output))[output]


def _same_blocks(call: Call, first: int, second: int) -> bool:
    if first < len(call.prefetch) or call.operands[first].block != call.operands[second].block:
        return False
    a, b = (analyse(call).placements[ref] for ref in (first, second))
    if a.known and b.known:
        return all(np.all(x == y) for x, y in zip(a.indices, b.indices))
    return str(call.index_map_jaxpr(first)) == str(call.index_map_jaxpr(second))


def _reads_first(call: Call, source: int, output: int) -> bool:
    """Whether each step is done with the input before it touches the output."""
    body = call.jaxpr
    places = [
        [n for n, eqn in enumerate(body.eqns) if any(a is body.invars[ref] for a in eqn.invars)]
        for ref in (source, output)
    ]
    return max(places[0], default=-1) < min(places[1], default=len(body.eqns))


def _redirected(call: Call, source: int, output: int) -> Call:
    body = call.jaxpr

    def redirect(*held: Any) -> None:
        evaluate(
            body,
            [held[output if ref == source else ref] for ref in range(len(held))],
            {"*": lambda *_: NotImplemented},
        )

    return call.replace(body=redirect)


def _with_snapshot(call: Call, source: int) -> Call:
    body, operand = call.jaxpr, call.operands[source]

    def snapshot(*held: Any) -> None:
        *others, copy = held
        copy[...] = held[source][...]
        evaluate(body, [copy if ref == source else other for ref, other in enumerate(others)])

    return call.replace(
        body=snapshot, scratch=(*call.scratch, pltpu.VMEM(operand.ref_shape, operand.dtype))
    ).noting(
        f"copied each block of {operand.name} before the step",
        "the step overwrites it through an aliased output while it is still being read",
        argument=operand.name,
        cost="a copy of the block",
    )
