"""The reference gradient: differentiate a kernel's sequential meaning as plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.tree_util import Partial

from torch_pallas._private import jaxprs
from torch_pallas.autograd.common import (
    ASK_FOR_BACKWARD,
    Arrays,
    Flags,
    holds,
    is_inexact,
    like,
    merge,
    pick,
    present,
    reason,
    vjp,
)
from torch_pallas.autograd.custom import Rule
from torch_pallas.autograd.guard import guarded
from torch_pallas.autograd.whiles import reversible_while
from torch_pallas.errors import GradientError
from torch_pallas.executor import execute
from torch_pallas.ir.emit import emit
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call, Rewrite

REFERENCE_GRADIENT = "used the reference gradient"


def meaning(call: Call) -> Callable[..., list[Any]]:
    return lambda *args: execute(call, args, differentiable=True)


def reference_rule(call: Call, moving: Flags) -> Rule:
    """Return a forward for `with_rule` that runs the kernel itself, and whose backward is plain JAX."""

    def pull(args: Arrays, cotangents: Arrays) -> list[Any]:
        jaxpr = jaxprs.trace(meaning(call), [jaxprs.aval_of(arg) for arg in args])
        rules: dict[str, Any] = {
            "while": lambda eqn, *args: reversible_while(eqn, args, rules),
            **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), jaxprs.bind),
        }
        used = present(cotangents)
        linear = vjp(lambda *args: evaluate(jaxpr, args, rules), args, moving, used)
        given = pick(used, cotangents)
        return merge(moving, guarded(linear, given) if _may_see_padding(call) else linear(*given))

    def forward(args: Arrays) -> tuple[Arrays, Partial]:
        try:
            jax.eval_shape(pull, args, [like(out) if is_inexact(out) else None for out in call.outputs])
        except Exception as error:
            raise _no_derivative(call, reason(error), getattr(error, "location", None)) from error
        return emit(call, args), Partial(pull, args)

    return forward


def fallback_note(call: Call, error: Exception) -> Rewrite:
    """List that `error` kept a kernel from being derived. Raise where the reference gradient cannot stand in."""
    if holds(call.jaxpr, "prng_random_bits"):
        raise _no_derivative(call, f"{reason(error)}, and plain XLA would not draw the chip's random numbers")
    what = f"{REFERENCE_GRADIENT} for {call.name}, as plain XLA"
    return Rewrite.at(call.location, what, f"no kernel can be derived: {reason(error)}")


def _no_derivative(call: Call, why: str, location: Any = None) -> GradientError:
    return GradientError(
        f"{call.name} has no derivative: {why}", location=location or call.location, remedy=ASK_FOR_BACKWARD
    )


def _may_see_padding(call: Call) -> bool:
    return holds(call.jaxpr, "masked_load") or any(
        isinstance(block, pl.Element | pl.BoundedSlice) or size % max(extent, 1)
        for operand in call.operands
        for block, size, extent in zip(operand.block, operand.shape, operand.block_shape)
    )
