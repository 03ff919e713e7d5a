"""Masked loads and stores, and a bound on an index that only a simulation checks."""

from typing import Any, Literal

import jax.numpy as jnp
from jax._src import core
from jax._src.interpreters import batching, mlir
from jax._src.pallas.mosaic import lowering

from torch_pallas._private.refs import masked_load, masked_store

# What a simulation does with an index that is out of range: raise, see whether the value is used, or warn.
Stray = Literal["error", "read", "store"]

_within = core.Primitive("within")
_within.def_impl(lambda index, **_: index)
_within.def_abstract_eval(lambda index, **_: index)
mlir.register_lowering(_within, lambda context, index, **_: [index])
lowering.register_lowering_rule(_within)(lambda context, index, **_: index)
batching.defvectorized(_within)


def within(index: Any, limit: int, kind: Stray = "error", what: str = "a read or write") -> Any:
    """Return `index`, which the user's access needs to be from 0 to `limit`. This costs nothing on a chip."""
    return _within.bind(index, limit=limit, kind=kind, what=what)


def load(ref: Any, mask: Any, other: Any) -> Any:
    if mask is None:
        return ref[...]
    return masked_load(ref, None, jnp.broadcast_to(mask, ref.shape), other)


def store(ref: Any, value: Any, mask: Any) -> None:
    if mask is None:
        ref[...] = value
    else:
        masked_store(ref, None, value, jnp.broadcast_to(mask, ref.shape))


def compare_and_swap(ref: Any, expected: Any, value: Any) -> Any:
    """The atomic operation, for a target whose steps run in order."""
    old = ref[...]
    ref[...] = jnp.where(old == expected, value, old)
    return old
