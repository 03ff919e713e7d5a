"""Merge an aliased input and its output into one ref, so that gradients flow between the two."""

from typing import Any

from jax.experimental import pallas as pl

from torch_pallas._private import refs
from torch_pallas.autograd.body.nodes import Underivable
from torch_pallas.ir.analyses.aliases import is_one_ref, keeps_pace, same_blocks, shared_pairs
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import redirected
from torch_pallas.ir.record import Call


def with_pairs_joined(call: Call) -> Call:
    """Return an equivalent call in which no write to an output is read through its aliased input, or the reverse."""
    for source, result in shared_pairs(call).items():
        if is_one_ref(call, source, result):
            call = redirected(call, source, result)
        elif analyse(call).is_written(source) or not keeps_pace(call, source, result):
            call = _as_copy_of_output(call, source, result)
    return call


def _as_copy_of_output(call: Call, source: int, result: int) -> Call:
    """Give the input a copy of the output's block for each step. If the body writes the input, copy it back."""
    if not same_blocks(call, source, result):
        raise Underivable("an aliased input shows what was written to its output in other blocks")

    def body(*body_refs: Any) -> None:
        def step(block: Any) -> None:
            block[...] = body_refs[result][...]
            evaluate(call.jaxpr, [*body_refs[:source], block, *body_refs[source + 1 :]])
            if analyse(call).is_written(source):
                body_refs[result][...] = block[...]

        pl.run_scoped(step, refs.Allocation(call.jaxpr.invars[source].aval))

    return call.replace(body=body)
