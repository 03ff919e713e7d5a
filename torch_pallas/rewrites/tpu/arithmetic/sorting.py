"""`sort` and `top_k`, both stable."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.rewrites.rules import NO_RULE, Table
from torch_pallas.rewrites.tpu.arithmetic.dtypes import SIGN
from torch_pallas.rewrites.tpu.chip import is_float, lacks_rule
from torch_pallas.rewrites.tpu.choices import Way
from torch_pallas.rewrites.tpu.moves import (
    extend,
    iota,
    narrow,
    next_power,
    part,
    partner,
    powers_below,
    resized,
    widen,
)
from torch_pallas.rewrites.values import Site

RULES = Table()
LARGEST = 2**31 - 1
_MOST_ROUNDS = 16
_TOTAL_ORDER = {"eq_to": lax.eq, "le_to": lax.le, "lt_to": lax.lt}


def _flip_negatives(words: Array) -> Any:
    return jnp.where(words < 0, words ^ LARGEST, words)


def key_of(x: Array) -> Any:
    """Return int32s in the order of a 32-bit array. Floats run from -NaN through -0 and 0 to NaN."""
    if is_float(x.dtype):
        return _flip_negatives(lax.bitcast_convert_type(x, jnp.int32))
    return x.astype(jnp.int32) ^ SIGN if x.dtype == jnp.uint32 else x


def from_key(key: Any, dtype: Any) -> Any:
    if is_float(dtype):
        return lax.bitcast_convert_type(_flip_negatives(key), jnp.float32).astype(dtype)
    return narrow(key ^ SIGN if dtype == jnp.uint32 else key, dtype)


def _sort_key(x: Array) -> Any:
    """Return the key that `lax.sort` orders by: the two zeros are equal, and every NaN comes last."""
    if not is_float(x.dtype):
        return key_of(x)
    return jnp.where(x == x, jnp.where(x == 0, 0, key_of(x)), LARGEST)


@RULES.rule(_TOTAL_ORDER, "on integer keys", NO_RULE)
def _compare_totally(site: Site, *args: Any) -> Any:
    return _TOTAL_ORDER[site.name](*(key_of(widen(jnp.asarray(x))) for x in args))


def _bitonic(keys: Sequence[Any], payloads: Sequence[Any], axis: int) -> list[Any]:
    """Return the keys, the positions that they came from and the payloads, in the keys' order."""
    size = keys[0].shape[axis]
    arrays = [extend(x, axis, 0, next_power(size) - size, LARGEST) for x in (*keys, *payloads)]
    index = iota(arrays[0].shape, axis)
    arrays.insert(len(keys), index)
    for half in powers_below(size):
        for distance in reversed(powers_below(2 * half)):
            others = [partner(x, distance, axis) for x in arrays]
            is_after = arrays[len(keys)] > others[len(keys)]
            for mine, other in reversed(list(zip(arrays, others))[: len(keys)]):
                is_after = (mine > other) | ((mine == other) & is_after)
            wants_larger = ((index & distance) != 0) ^ ((index & (2 * half)) != 0)
            arrays = [jnp.where(is_after ^ wants_larger, other, mine) for mine, other in zip(arrays, others)]
    return [part(x, axis, 0, size) for x in arrays]


@RULES.rule("sort", "as a bitonic network", NO_RULE)
def _sort(site: Site, *arrays: Array) -> list[Any]:
    count, wide = site.params["num_keys"], [widen(x) for x in arrays]
    results = _bitonic([_sort_key(x) for x in wide[:count]], wide, site.params["dimension"])[count + 1 :]
    return [narrow(result, x.dtype) for result, x in zip(results, arrays)]


def _largest(key: Any, count: int, axis: int) -> tuple[Any, Any]:
    if count > _MOST_ROUNDS:
        inverted, places = _bitonic([~key], [], axis)
        return ~part(inverted, axis, 0, count), part(places, axis, 0, count)
    size, index = key.shape[axis], iota(key.shape, axis).astype(jnp.float32)
    slot = iota(resized(key.shape, axis, count), axis)
    keys = places = jnp.zeros_like(slot)
    for rank in range(count):
        best = jnp.max(key, axis, keepdims=True)
        place = jnp.min(jnp.where(key == best, index, size), axis, keepdims=True)
        keys = jnp.where(slot == rank, best, keys)
        places = jnp.where(slot == rank, place.astype(jnp.int32), places)
        key, index = jnp.where(index == place, SIGN, key), jnp.where(index == place, size, index)
    return keys, places


def _top_k_fails(site: Site) -> bool:
    is_exact = site.name == "top_k"
    return is_exact or lacks_rule(site) or not site.chip.gathers_sublanes or not site.params["is_max_k"]


@RULES.rule(
    "top_k approx_top_k",
    "as repeated maxima or a sort",
    "Mosaic has no stable rule for it",
    lambda site: site.params.get("aggregate_to_topk", True) and _top_k_fails(site),
)
def _top_k(site: Site, x: Array) -> list[Any]:
    axis = site.params.get("axis", site.params.get("reduction_dimension", -1)) % x.ndim
    flip = 0 if site.params.get("is_max_k", True) else -1
    keys = key_of(widen(x)) ^ flip
    is_by_maxima = site.params["k"] <= _MOST_ROUNDS
    if is_by_maxima and x.ndim == 2 and axis == 1 and len(x) > 1 and site.chip.choices.take(Way.DOWN_ROWS):
        keys, places = (each.T for each in _largest(keys.T, site.params["k"], 0))
    else:
        keys, places = _largest(keys, site.params["k"], axis)
    return [from_key(keys ^ flip, x.dtype), places]
