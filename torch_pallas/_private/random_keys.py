"""The operations on JAX's random keys, written out on the keys' words. Every target gets the same numbers."""

from typing import Any

import jax
import jax.numpy as jnp

from torch_pallas._private.jaxprs import is_key
from torch_pallas._private.types import Equation

OPERATIONS = ("random_seed", "random_split", "random_fold_in", "random_bits")


def on_words(eqn: Equation, *operands: Any) -> Any:
    """Compute one of the `OPERATIONS`. Each key, among the operands and in the result, is a last axis of words."""
    name, params, first = eqn.primitive.name, eqn.params, eqn.invars[0].aval
    generator, shape = params["impl"] if name == "random_seed" else first.dtype._impl, first.shape  # type: ignore[attr-defined]
    function = {
        "random_seed": generator.seed,
        "random_split": lambda key: generator.split(key, params["shape"]),
        "random_fold_in": generator.fold_in,
        "random_bits": lambda key: generator.random_bits(key, params["bit_width"], params["shape"]),
    }[name]
    if name == "random_fold_in":
        (words, data), shape = operands, eqn.outvars[0].aval.shape
        operands = jnp.broadcast_to(words, (*shape, words.shape[-1])), jnp.broadcast_to(data, shape)
    for _ in shape:
        function = jax.vmap(function)
    return function(*operands)


def written_out(eqn: Equation, *operands: Any) -> Any:
    """The same on keys, or on their words."""
    result = on_words(eqn, *(jax.random.key_data(x) if is_key(x.dtype) else x for x in operands))
    dtype: Any = eqn.outvars[0].aval.dtype
    return jax.random.wrap_key_data(result, impl=dtype._impl) if is_key(dtype) else result
