"""Put a record back into a JAX program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from torch_pallas._private import jaxprs, pallas
from torch_pallas.ir.record import Call

Handler = Callable[[Call, Sequence[Any]], Sequence[Any]]


def emit(call: Call, args: Sequence[Any], *, interpret: Any = False) -> list[Any]:
    """Apply `call` to `args` as a `pallas_call`. A record that no repair changed is the user's own equation."""

    def bind(call: Call, args: Sequence[Any]) -> list[Any]:
        if call.original is not None:
            return jaxprs.bind(call.original, *args, interpret=interpret)
        with pallas.unchecked_variance():
            return jaxprs.bind(call.equation, *args, interpret=interpret)

    return apply(call, args, bind)


def apply(call: Call, args: Sequence[Any], handler: Handler) -> list[Any]:
    """Run `call.before`, then `handler` in place of the kernel, then `call.after`."""
    if call.before is not None:
        args = call.before(*(jnp.asarray(x) if isinstance(x, int | float | complex) else x for x in args))
    results = handler(call, args)
    return list(results if call.after is None else call.after(*results))
