"""Changes of shape that are several simpler ones."""

from collections.abc import Callable
from typing import Any

from jax import lax

from torch_pallas._private.jaxprs import Equation


def _stack(eqn: Equation, *parts: Any) -> Any:
    axis = eqn.params["axis"]
    return lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis)


def _unstack(eqn: Equation, x: Any) -> list[Any]:
    axis = eqn.params["axis"]
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


def _reshape(eqn: Equation, x: Any) -> Any:
    return x.transpose(eqn.params["dimensions"]).reshape(eqn.params["new_sizes"])


EXPANSIONS: dict[str, Callable[..., Any]] = {
    "stack": _stack,
    "unstack": _unstack,
    "reshape": _reshape,
}
