"""Zero the memory that a kernel may leave unwritten, so that no stale data reaches a result."""

from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs
from torch_pallas.ir.analyses.places import is_data, is_surely_filled, places_of
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import talks_to_others
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call


def unfilled_outputs(call: Call) -> list[int]:
    """Return the refs of the outputs that start with no values, and that the kernel is not proved to write in full."""
    if not call.jaxpr.eqns and not call.inputs:
        return []  # this is how Pallas allocates an array, in pl.empty
    if talks_to_others(call):
        return []  # another device may write to an output before this one has cleared it
    outputs = range(call.first_output, len(call.operands))
    return [ref for ref in outputs if ref not in call.donors and not is_surely_filled(call, ref)]


def stale_scratch(call: Call) -> list[int]:
    """Return the scratch that the first step may read before anything has written it.

    A buffer that copies fill is left out: whether a read follows its copy is a matter of waits.
    """
    usages, body = analyse(call).usages, call.jaxpr
    copied = {place.origin for place in places_of(call) if place.end.role == "destination"}
    return [
        ref
        for ref in range(len(call.operands), len(usages))
        if is_data(body.invars[ref])
        and body.invars[ref] not in copied
        and usages[ref].reads_old.values.flat[0]
    ]


def clearing(call: Call, conditions: dict[int, Any]) -> Call:
    """Zero each of these refs at the start of the steps for which `conditions[ref](body_refs)` holds."""
    body = call.jaxpr

    def cleared(*body_refs: Any) -> None:
        for ref, condition in conditions.items():
            pl.when(condition(body_refs))(lambda ref=ref: body_refs[ref].set(jnp.zeros_like(body_refs[ref])))
        evaluate(jaxprs.opened(body), body_refs)

    return call.replace(body=cleared) if conditions else call
