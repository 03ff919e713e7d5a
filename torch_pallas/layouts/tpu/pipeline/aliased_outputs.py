"""Make an aliased pair mean on a chip what it means in sequence.

In sequence, the output starts as a copy of the input, which keeps its values unless `sharing` has joined the
two. On a chip they are one array in HBM, and the output's block arrives empty.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl

from torch_pallas.ir.analyses import aliases
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import ALWAYS
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import Change, change_operands, step_of, with_donor
from torch_pallas.ir.record import Call, Operand, space_of
from torch_pallas.layouts.tpu.blocks.staging import all_of
from torch_pallas.layouts.tpu.pipeline.dimension_semantics import parallel_axes
from torch_pallas.layouts.tpu.pipeline.write_back import is_scheduled, moving_axes


def repair_aliases(call: Call) -> Call:
    for _, output in call.aliases:
        name = call.outputs[output].name
        if _fills_itself(call, output):
            continue
        if _may_see_writes(call, output):
            call = with_donor(call, output).noting(
                "read an aliased input from a copy",
                "a later step would see what an earlier one wrote to the output",
                argument=name,
                cost="one copy of the array",
            )
        if _needs_first_contents(call, call.first_output + output):
            call = _fetching_first_contents(call, output).noting(
                "filled each block of an aliased output from its input",
                "a TPU does not fetch an output's block, and the kernel reads it or writes only part of it",
                argument=name,
            )
    return call


def _source(call: Call, output: int) -> int:
    return call.donors[call.first_output + output]


def _fills_itself(call: Call, output: int) -> bool:
    """Whether the kernel reads each block's first contents from the input, as a grouped matmul does."""
    source, ref = _source(call, output), call.first_output + output
    return is_scheduled(call, ref) and analyse(call).is_read(source) and same_blocks(call, source, ref)


def same_blocks(call: Call, source: int, ref: int) -> bool:
    """Whether the two get the same block, in the same memory, at every step."""
    return space_of(call.operands[source]) == space_of(call.operands[ref]) and aliases.same_blocks(
        call, source, ref
    )


def _may_see_writes(call: Call, output: int) -> bool:
    source, ref = _source(call, output), call.first_output + output
    spaces = {space_of(call.operands[n]) for n in (source, ref)}
    # A kernel that copies to and from one array in HBM orders those copies itself.
    if not analyse(call).is_read(source) or spaces == {"hbm"} or source < len(call.prefetch):
        return False
    moves = analyse(call).placements[source].all_axes & set(moving_axes(call))
    fetched_once = not moves and not parallel_axes(call)
    return space_of(call.operands[source]) == "hbm" or not (fetched_once or same_blocks(call, source, ref))


def _needs_first_contents(call: Call, ref: int) -> bool:
    if space_of(call.operands[ref]) == "hbm" or 0 in call.grid:
        return False
    usage, met = analyse(call).usages[ref], analyse(call).visits(ref)
    if met is None:
        return usage.reads_old.any() or not usage.overwrites.all()
    return analyse(call).blocks_filled(ref) != met.count(ALWAYS)


def _fetching_first_contents(call: Call, output: int) -> Call:
    source = _source(call, output)
    if analyse(call).is_unused(source) or not same_blocks(call, source, call.first_output + output):
        call = with_donor(call, output)
        source = _source(call, output)
        twin = call.outputs[output].replace(name=call.operands[source].name)
        call = change_operands(call, {source: Change(twin)})
    jaxpr, ref = call.jaxpr, call.first_output + output
    revisited = analyse(call).revisited(ref)

    def body(*refs: Any) -> None:
        @pl.when(not revisited or arrives(call, call.outputs[output], step_of(call, refs)))
        def _() -> None:
            refs[ref][...] = refs[source][...]

        evaluate(jaxpr, refs)

    return call.replace(body=body)


def arrives(call: Call, operand: Operand, step: Sequence[Any]) -> Any:
    """Whether the step before this one had another block."""
    rank = len(call.grid)
    earlier, borrows = list(step), jnp.asarray(True)
    for axis in reversed(range(rank)):
        wraps = borrows & (step[axis] == 0)
        earlier[axis] = jnp.where(wraps, pl.num_programs(axis) - 1, step[axis] - borrows.astype(jnp.int32))
        borrows = wraps
    pairs = zip(operand.index_map(*step), operand.index_map(*earlier))
    return borrows | ~jnp.asarray(all_of([now == before for now, before in pairs]))
