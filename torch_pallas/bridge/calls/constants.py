"""Run a function eagerly during Dynamo's trace, and put its result in the graph as a constant."""

import types
from collections.abc import Callable
from typing import Any

from torch_pallas._private import dynamo
from torch_pallas.bridge.calls.capture import put_together, take_apart
from torch_pallas.errors import KernelError

# Dynamo can use an object only if traced code reads it from somewhere.
_MADE = types.SimpleNamespace()


def constant(make: Callable[..., Any], *given: object) -> Any:
    """Return `make(*given)`. Dynamo guards on `given`, whose tensors `make` sees as fake ones."""
    arguments = take_apart(given, [])  # noqa: F841 (read by _make)
    outcome: Any = None  # set by _make
    dynamo.comptime(_make)
    fault, name = outcome
    if fault is not None:
        # Dynamo gives up on this frame and makes the call eagerly, which raises the error in full.
        raise KernelError(fault)
    return getattr(_MADE, name)


def _make(context: dynamo.Context) -> None:
    try:
        value = dynamo.local_value(context, "make")(*put_together(dynamo.local_value(context, "arguments")))
    except (KernelError, dynamo.NotConstant) as error:
        dynamo.set_local(context, "outcome", (str(error), None))
    else:
        setattr(_MADE, f"at_{id(value)}", value)
        dynamo.set_local(context, "outcome", (None, f"at_{id(value)}"))
