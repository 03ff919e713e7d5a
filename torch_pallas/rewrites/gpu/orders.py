"""Sorting and searching. An array of all pairs costs no memory: it is computed tile by tile."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.jaxprs import Equation


def _arg_best(best: Callable[..., Any], eqn: Equation, x: Any) -> Any:
    (axis,) = eqn.params["axes"]
    wins = (x == best(x, axis=axis, keepdims=True)) | (x != x)
    positions = lax.broadcasted_iota(np.int32, x.shape, axis)
    return jnp.where(wins, positions, np.int32(x.shape[axis])).min(axis).astype(eqn.params["index_dtype"])


def _ordinal(x: Any, *, canonical: bool) -> Any:
    """Integers in the order of the floats. With `canonical`, the zeros are equal and every NaN is last."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(np.int32) if x.dtype == bool else x
    x = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    x = jnp.where(x != x, np.nan, jnp.where(x == 0, 0, x)).astype(x.dtype) if canonical else x
    bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _sources(keys: list[Any], count: int) -> Any:
    """Where each of the `count` least along the last axis comes from. Equal keys keep their order."""
    positions = jnp.arange(keys[0].shape[-1], dtype=np.int32)
    before = positions[:, None] < positions
    for key in reversed(keys):
        other, own = key[..., :, None], key[..., None, :]
        before = (other < own) | ((other == own) & before)
    ranks = before.sum(-2, dtype=np.int32)
    return jnp.where(ranks[..., :, None] == positions[:count], positions[:, None], 0).sum(-2, dtype=np.int32)


def _sort(eqn: Equation, *operands: Any) -> list[Any]:
    axis = eqn.params["dimension"]
    moved = [jnp.moveaxis(x, axis, -1) for x in operands]
    sources = _sources(
        [_ordinal(x, canonical=True) for x in moved[: eqn.params["num_keys"]]], moved[0].shape[-1]
    )
    return [jnp.moveaxis(jnp.take_along_axis(x, sources, -1, mode="clip"), -1, axis) for x in moved]


def _top_k(x: Any, k: int, axis: int) -> list[Any]:
    x = jnp.moveaxis(x, axis, -1)
    keys, positions = _ordinal(x, canonical=False), lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1)

    def take_best(turn: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        left, found = state
        best = jnp.where(left, keys, np.iinfo(keys.dtype).min).max(-1, keepdims=True)
        source = jnp.where(left & (keys == best), positions, np.int32(x.shape[-1])).min(-1, keepdims=True)
        return left & (positions != source), jnp.where(jnp.arange(k, dtype=np.int32) == turn, source, found)

    start = jnp.ones(x.shape, bool), jnp.zeros((*x.shape[:-1], k), np.int32)
    _, sources = lax.fori_loop(0, k, take_best, start)
    return [jnp.moveaxis(y, -1, axis) for y in (jnp.take_along_axis(x, sources, -1, mode="clip"), sources)]


def _approximate_top_k(eqn: Equation, x: Any) -> Any:
    """Exact, as on the CPU."""
    axis, sign = eqn.params["reduction_dimension"], 1 if eqn.params["is_max_k"] else -1
    values, sources = _top_k(sign * x, eqn.outvars[0].aval.shape[axis], axis)
    return [sign * values, sources]


def _cumlogsumexp(eqn: Equation, x: Any) -> Any:
    moved = jnp.moveaxis(x, eqn.params["axis"], -1)
    positions = jnp.arange(moved.shape[-1], dtype=np.int32)
    seen = (jnp.greater_equal if eqn.params["reverse"] else jnp.less_equal)(positions[:, None], positions)
    totals = jax.nn.logsumexp(jnp.where(seen, moved[..., :, None], -np.inf), axis=-2)
    return jnp.moveaxis(totals, -1, eqn.params["axis"])


EXPANSIONS: dict[str, Callable[..., Any]] = {
    "argmax": functools.partial(_arg_best, jnp.max),
    "argmin": functools.partial(_arg_best, jnp.min),
    "sort": _sort,
    "lt_to": lambda eqn, a, b: _ordinal(a, canonical=False) < _ordinal(b, canonical=False),
    "le_to": lambda eqn, a, b: _ordinal(a, canonical=False) <= _ordinal(b, canonical=False),
    "top_k": lambda eqn, x: _top_k(x, eqn.params["k"], eqn.params.get("axis", -1)),
    "approx_top_k": _approximate_top_k,
    "cumlogsumexp": _cumlogsumexp,
}
