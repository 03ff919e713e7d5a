"""Rewrite what the SSA form cannot express, such as pipelines and aliased pairs, before a call is translated."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private.types import Array
from torch_pallas.autograd.body.nodes import Underivable
from torch_pallas.autograd.common import holds
from torch_pallas.autograd.derived.aliasing import with_pairs_joined
from torch_pallas.ir.analyses.ramps import with_masked_ramps_as_slices
from torch_pallas.ir.interpret import KEEP_CUSTOM
from torch_pallas.ir.record import Call
from torch_pallas.ir.validate import with_idle_blocks_in_range
from torch_pallas.layouts.tidying import (
    with_new_refs_as_scratch,
    with_scalar_conditions,
    without_for_loops,
    without_pipelines,
    without_zero_strides,
)


def prepared(call: Call) -> Call:
    """Return an equivalent call that `read_kernel` accepts, or raise `Underivable`."""
    blocked = call.blocked
    if any(holds(call.index_map_jaxpr(ref), "program_id", "num_programs") for ref in blocked):
        raise Underivable("an index map asks for `program_id`")
    if any(isinstance(dim, pl.BoundedSlice) for operand in call.operands for dim in operand.block):
        raise Underivable("a block has a dynamic size")
    if holds(call.jaxpr, "nextafter"):
        call = call.replaying({**KEEP_CUSTOM, "nextafter": lambda eqn, *args: _next_after(*args)})
    call = with_scalar_conditions(with_idle_blocks_in_range(call))
    tidy = without_zero_strides(without_pipelines(without_for_loops(with_new_refs_as_scratch(call))))
    return with_pairs_joined(with_masked_ramps_as_slices(tidy))


@jax.custom_jvp
def _next_after(x: Array, towards: Array) -> Array:
    """JAX has no derivative for `nextafter`. As in torch, it is 1 with respect to `x`."""
    return lax.nextafter(x, towards)


_next_after.defjvps(lambda tangent, result, *_: jnp.broadcast_to(tangent, result.shape), None)
