"""The reference gradient: differentiate a kernel's sequential meaning as plain JAX."""

from collections.abc import Callable
from typing import Any

from torch_pallas._private import jaxprs
from torch_pallas.autograd.common import Arrays, Flags, pull_back
from torch_pallas.autograd.whiles import reversible_while
from torch_pallas.executor import execute
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call

REFERENCE_GRADIENT = "used the reference gradient"


def meaning(call: Call) -> Callable[..., list[Any]]:
    return lambda *args: execute(call, args, differentiable=True)


def reference_gradients(call: Call, args: Arrays, moving: Flags, cotangents: Arrays) -> list[Any]:
    """Return the gradient of each moving argument of `call`, and None for the rest."""
    jaxpr = jaxprs.trace(meaning(call), [jaxprs.aval_of(arg) for arg in args])
    rules: dict[str, Any] = {
        "while": lambda eqn, *args: reversible_while(eqn, args, rules),
        **dict.fromkeys(("custom_jvp_call", "custom_vjp_call"), jaxprs.bind),
    }
    return pull_back(lambda *args: evaluate(jaxpr, args, rules), args, moving, cotangents)
