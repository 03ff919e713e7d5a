"""Attach one of our VJP rules to a function, with `jax.custom_vjp`."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.autograd.common import Arrays, Flags, is_inexact, present
from torch_pallas.ir.regions import CUSTOM_CALLS

# From the arguments to the results, and to a function from the results' cotangents to the arguments' gradients.
# That function is a `Partial`, so that JAX sees its residuals.
VjpRule = Callable[[Arrays], tuple[Arrays, Partial]]
Forward = Callable[[Arrays, Flags], tuple[Arrays, Partial]]  # the same, given which arguments need gradients


def with_rule(function: Callable[..., Arrays], forward: Forward, args: Arrays) -> list[Any]:
    """Return `function(*args)`. Under reverse mode, `forward` runs in its place."""
    avals = [jaxprs.aval_of(arg).to_tangent_aval() for arg in args]

    @jax.custom_vjp
    def torch_pallas_rule(*args: Any) -> list[Any]:
        return list(function(*args))

    def run(*args: Any) -> tuple[list[Any], Partial]:
        moving = tuple(arg.perturbed and is_inexact(jaxprs.aval_of(arg.value)) for arg in args)
        results, pullback = forward([arg.value for arg in args], moving)
        return list(results), pullback

    def run_back(pullback: Partial, cotangents: Arrays) -> tuple[Any, ...]:
        given = [None if isinstance(c, SymbolicZero) or not is_inexact(c) else c for c in cotangents]
        grads = pullback(given) if any(present(given)) else [None] * len(avals)
        # Not None: this may run again with other cotangents, and JAX wants the same structure each time.
        return tuple(SymbolicZero(aval) if grad is None else grad for aval, grad in zip(avals, grads))

    torch_pallas_rule.defvjp(run, run_back, symbolic_zeros=True)
    return torch_pallas_rule(*args)


def is_ours(eqn: Equation) -> bool:
    """Whether `eqn` is a call that still has one of our rules attached, and can be inlined."""
    return (
        eqn.primitive.name in CUSTOM_CALLS
        and jaxprs.opened(eqn.params["call_jaxpr"]).debug_info.func_name == "torch_pallas_rule"
    )
