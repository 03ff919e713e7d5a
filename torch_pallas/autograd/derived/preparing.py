"""Bring a call into a form whose body can be read."""

from typing import Any

from jax.experimental import pallas as pl

from torch_pallas._private import kernels
from torch_pallas._private.jaxprs import Equation
from torch_pallas.autograd.body.nodes import Underivable
from torch_pallas.autograd.common import holds
from torch_pallas.autograd.derived.aliasing import with_pairs_joined
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.ramps import with_masked_ramps_as_slices
from torch_pallas.ir.record import Call
from torch_pallas.layouts.tidying import without_for_loops


def prepared(call: Call) -> Call:
    """Return a call of the same meaning, or raise `Underivable`."""
    blocked = range(len(call.prefetch), len(call.operands))
    if any(holds(call.index_map_jaxpr(ref), "program_id", "num_programs") for ref in blocked):
        raise Underivable("an index map asks for `program_id`")
    if any(isinstance(dim, pl.BoundedSlice) for operand in call.operands for dim in operand.block):
        raise Underivable("a block has a dynamic size")
    return with_pairs_joined(with_masked_ramps_as_slices(_without_pipelines(without_for_loops(call))))


def _without_pipelines(call: Call) -> Call:
    """Write `emit_pipeline` as its copies and loops, which older JAX does while tracing."""
    if not holds(call.jaxpr, "emit_pipeline"):
        return call
    return call.replace(body=lambda *held: evaluate(call.jaxpr, held, _PIPELINES))


def _pipeline(eqn: Equation, *args: Any) -> list[Any]:
    return evaluate(kernels.expand_pipeline(eqn), args, _PIPELINES)


def _pipeline_body(eqn: Equation, *args: Any) -> list[Any]:
    return evaluate(eqn.params["jaxpr"], kernels.pipeline_body_arguments(eqn, args), _PIPELINES)


_PIPELINES: Rules = {"emit_pipeline": _pipeline, "pipeline_body": _pipeline_body}
