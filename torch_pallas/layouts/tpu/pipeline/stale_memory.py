"""A TPU's outputs and scratch start with whatever the last kernel left there. Clear what could reach a result."""

import functools
from collections.abc import Collection
from typing import Any

from jax.experimental import pallas as pl

from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import ALWAYS
from torch_pallas.ir.operands import step_of, with_zeroed_outputs
from torch_pallas.ir.record import Call, space_of
from torch_pallas.layouts.clearing import clearing, stale_scratch, unfilled_outputs
from torch_pallas.layouts.tpu.blocks.staging import all_of
from torch_pallas.layouts.tpu.pipeline.aliased_outputs import arrives
from torch_pallas.layouts.tpu.pipeline.dimension_semantics import in_order, parallel_axes
from torch_pallas.layouts.tpu.pipeline.write_back import loses_writes

_WHY = "it may be read or returned before it is written, and would show what other kernels left in memory"


def clear_stale_memory(call: Call, unused: Collection[int], cores: int) -> Call:
    if call.is_derived:  # these write all that is read later
        return call
    analysis, first = analyse(call), call.first_output
    outputs = [ref for ref in unfilled_outputs(call) if ref - first not in unused]
    outputs += [
        ref
        for ref in range(first, len(call.operands))
        if ref not in (*outputs, *call.donors) and analysis.usages[ref].reads_old.values.flat[0]
        if space_of(call.operands[ref]) != "hbm"
    ]
    in_body = [ref for ref in outputs if _visits_each_block_once(call, ref)]
    scratch = [ref for ref in stale_scratch(call) if space_of(call.jaxpr.invars[ref].aval) == "vmem"]
    # Each core has scratch of its own, and starts somewhere along the parallel axes that hand nothing on.
    shared = parallel_axes(call) if cores > 1 else set()
    carried = shared & frozenset().union(*map(analysis.carried_axes, scratch))
    at_start = lambda _: all_of(
        [pl.program_id(axis) == 0 for axis in range(len(call.grid)) if axis not in shared - carried]
    )
    conditions = {ref: functools.partial(_is_new_block, call, ref) for ref in in_body} | dict.fromkeys(
        scratch, at_start
    )
    cleared = with_zeroed_outputs(clearing(call, conditions), [ref for ref in outputs if ref not in in_body])
    for ref in outputs:
        cost = None if ref in in_body else "one pass over the array"
        cleared = cleared.guarding(
            "started an output as zeros", _WHY, argument=call.operands[ref].name, cost=cost
        )
    cost = "a chip with two cores cannot share out the axes that hand it on" if carried else None
    return (
        in_order(cleared, carried).guarding("started scratch as zeros", _WHY, cost=cost)
        if scratch
        else cleared
    )


def _visits_each_block_once(call: Call, ref: int) -> bool:
    """Whether one run of steps gets each of the output's blocks, in VMEM."""
    operand, met = call.operands[ref], analyse(call).visits(ref)
    is_whole = met is not None and operand.is_tiled and met.count(ALWAYS) == operand.block_count
    return is_whole and space_of(operand) == "vmem" and not loses_writes(call, ref)


def _is_new_block(call: Call, ref: int, body_refs: Any) -> Any:
    return not analyse(call).revisited(ref) or arrives(call, call.operands[ref], step_of(call, body_refs))
