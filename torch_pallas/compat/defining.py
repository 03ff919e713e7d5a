"""What compat's kernels have in common: their ops' names, and result shapes that need no trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import export

from torch_pallas.bridge.kernel import Kernel
from torch_pallas.bridge.keys.definition import OWN_NAMESPACE, define


def own_kernel(
    shape: Callable[..., Sequence[Any]] | None = None,
    validate: Callable[..., None] | None = None,
    name: str | None = None,
    kind: type[Kernel[Any]] = Kernel,
    blank: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Kernel[Any]]:
    """Make a kernel of a function whose result has its first argument's dtype, and the shape that `shape` gives.

    For any other result, `blank` makes zeros in its place. All three functions take the function's own arguments.
    """

    def decorate(function: Callable[..., Any]) -> Kernel[Any]:
        @functools.wraps(function)
        def traced(*args: Any, **kwargs: Any) -> Any:
            arrays = [x for x in jax.tree.leaves((args, kwargs)) if isinstance(x, jax.Array)]
            if not any(export.is_symbolic_dim(size) for array in arrays for size in array.shape):
                return function(*args, **kwargs)
            if shape is None:
                assert blank is not None
                return blank(*args, **kwargs)
            first = args[0] if args else kwargs[function.__code__.co_varnames[0]]
            return jnp.zeros(shape(*args, **kwargs), first.dtype)

        return kind(define(traced, f"{OWN_NAMESPACE}::{name or function.__name__}", validate=validate))

    return decorate


def like_q(q: jax.Array, *_: Any, **__: Any) -> Sequence[Any]:
    return q.shape


def like_attention(q: jax.Array, k: jax.Array, v: jax.Array, *_: Any, **__: Any) -> Sequence[Any]:
    return (*q.shape[:-1], v.shape[-1])
