"""Classes of primitives, such as element-wise operations and reductions, for every pass to share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.types import Equation


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COMPARISONS = names("eq ne lt le gt ge")
# Tests of whether a running maximum is still `-inf`, each with what it gives where that is so.
EMPTY_IF = {"eq": True, "le": True, "ne": False, "gt": False, "is_finite": False}
BITWISE = names("and or xor not")
SHIFTS = names("shift_left shift_right_logical shift_right_arithmetic")
ARITHMETIC = names(
    """abs acos acosh add add_any asin asinh atan atan2 atanh cbrt ceil clamp clz cos cosh digamma div erf erf_inv
    erfc exp exp2 expm1 floor integer_pow is_finite lgamma log log1p log2 logistic max min mul neg one_minus_square
    population_count pow reciprocal rem round rsqrt sign sin sinh sqrt square sub tan tanh"""
)
# Their result has the values of their operand.
IDENTITIES = names("copy max_contiguous multiple_of pvary stage stop_gradient")
ELEMENTWISE = ARITHMETIC | COMPARISONS | BITWISE | SHIFTS
ELEMENTWISE |= names(
    "bitcast_convert_type convert_element_type copy nextafter reduce_precision select_n stage stop_gradient"
)
RESHAPES = names("reshape squeeze broadcast_in_dim")
# Each element of their results is an element of an operand.
MOVES = RESHAPES | names(
    """concatenate copy dynamic_slice dynamic_update_slice gather pad pvary repeat rev roll select_n
    sharding_constraint slice split stack stage stop_gradient tile transpose unstack"""
)
# For each reduction, the key of `COMBINES` that joins its results for two parts of its operand.
REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    **{f"reduce_{name}": name for name in ("max", "min", "and", "or", "xor")},
}
SCANS = names("cumsum cumprod cummax cummin cumlogsumexp")
# For each operation that mixes the elements along some axes and leaves the others apart, the parameter that says which.
ALONG = {
    **dict.fromkeys((*SCANS, "roll", "split"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    **dict.fromkeys((*REDUCTIONS, "argmax", "argmin"), "axes"),
    "rev": "dimensions",
}
_ORDERED = names(
    "check core_map emit_pipeline get_barrier_semaphore get_global io_callback pure_callback run_state"
)


def is_ordered(primitive: str) -> bool:
    """Whether it has an effect that is not a load or a store: a copy, a signal, a print or a draw of random bits."""
    return primitive in _ORDERED or primitive.startswith(("dma_", "semaphore_", "prng_", "rng_", "debug_"))


class Combine(NamedTuple):
    """An associative and commutative operation."""

    noun: str
    join: Callable[..., Any]
    fold: Callable[..., Any]  # of an array and an axis
    identity: Callable[[np.dtype], Any]


def _ends(dtype: np.dtype) -> tuple[Any, Any]:
    if jnp.issubdtype(dtype, jnp.floating):
        limit = np.asarray(np.inf).astype(dtype)  # some 8-bit floats have no infinity
        return (-limit, limit) if np.isinf(limit) else (jnp.finfo(dtype).min, jnp.finfo(dtype).max)
    return (False, True) if dtype == np.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)


COMBINES = {
    "add": Combine("sum", lax.add, lax.reduce_sum, lambda dtype: 0),
    "mul": Combine("product", lax.mul, lax.reduce_prod, lambda dtype: 1),
    "max": Combine("maximum", lax.max, lax.reduce_max, lambda dtype: _ends(dtype)[0]),
    "min": Combine("minimum", lax.min, lax.reduce_min, lambda dtype: _ends(dtype)[1]),
    "and": Combine("logical and", lax.bitwise_and, lax.reduce_and, lambda dtype: ~np.zeros((), dtype)),
    "or": Combine("logical or", lax.bitwise_or, lax.reduce_or, lambda dtype: 0),
    "xor": Combine("exclusive or", lax.bitwise_xor, lax.reduce_xor, lambda dtype: 0),
}
# The key of `COMBINES` by which each of these joins its second operand to its first.
JOINS = {**{name: name for name in COMBINES}, "add_any": "add", "sub": "add"}


def identity_of(combine: str, dtype: np.dtype) -> np.ndarray:
    return np.asarray(COMBINES[combine].identity(dtype)).astype(dtype)


def for_sums(dtype: np.dtype) -> np.dtype:
    """Return the accumulator dtype in which a sum may be reordered."""
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def overflows_early(dtype: np.dtype) -> bool:
    """Whether a sum of this type can overflow where a float32 one would not."""
    return for_sums(dtype) != dtype and dtype != jnp.bfloat16


def gather_axes(eqn: Equation, shape: Sequence[int]) -> tuple[dict[int, int], list[int], dict[int, int]]:
    """Relate a gather's result or a scatter's updates, of `shape`, to the operand.

    Return the axis of `shape` that each axis of the operand moves with, the axes of `shape` that choose a row of the
    indices, and for each entry of such a row the axis that it starts, with the last start that stays inside.
    """
    within, dropped, placed, batched, batches = eqn.params["dimension_numbers"]
    whole, rows = eqn.invars[0].aval.shape, [axis for axis in range(len(shape)) if axis not in within]
    spanned = dict(zip((axis for axis in range(len(whole)) if axis not in (*dropped, *batched)), within))
    lasts = {axis: whole[axis] - (shape[spanned[axis]] if axis in spanned else 1) for axis in placed}
    return spanned | {axis: rows[n] for axis, n in zip(batched, batches)}, rows, lasts
