"""The operations on JAX's random keys that take or give 64-bit integers, written out on the keys' words."""

from typing import Any

import jax

from torch_pallas._private.types import Equation

ON_WORDS = frozenset({"random_seed", "random_bits"})


def written_out(eqn: Equation, operand: Any) -> Any:
    params, is_seed = eqn.params, eqn.primitive.name == "random_seed"
    impl = params["impl"] if is_seed else operand.dtype._impl
    function = (
        impl.seed if is_seed else lambda key: impl.random_bits(key, params["bit_width"], params["shape"])
    )
    for _ in operand.shape:
        function = jax.vmap(function)
    return (
        jax.random.wrap_key_data(function(operand), impl=impl)
        if is_seed
        else function(jax.random.key_data(operand))
    )
