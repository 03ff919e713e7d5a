"""Kinds of primitive that several passes tell apart."""

import jax.numpy as jnp
import numpy as np


def for_sums(dtype: np.dtype) -> np.dtype:
    """Return the type in which terms may be added in another order than the kernel's."""
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def overflows_early(dtype: np.dtype) -> bool:
    """Whether a sum of this type can overflow where a float32 one would not."""
    return for_sums(dtype) != dtype and dtype != jnp.bfloat16


ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bitcast_convert_type cbrt ceil clamp clz
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow
    is_finite le lgamma log log1p log2 logistic lt max min mul ne neg nextafter not one_minus_square or
    population_count pow reciprocal reduce_precision rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
# Each element of their results is an element of an operand.
MOVES = frozenset(
    """broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather pad pvary repeat reshape rev roll
    select_n sharding_constraint slice split squeeze stack stage stop_gradient tile transpose unstack""".split()  # noqa: SIM905
)
