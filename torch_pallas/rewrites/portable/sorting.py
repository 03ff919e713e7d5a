"""Sorting and searching. An array of all pairs costs no memory: it is computed tile by tile."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.rewrites.rules import Decompositions
from torch_pallas.rewrites.values import Site

RULES = Decompositions()


@RULES.of("argmax argmin", "as two reductions")
def _arg_best(site: Site, x: Array) -> Any:
    (axis,), best = site.params["axes"], jnp.max if site.name == "argmax" else jnp.min
    wins = (x == best(x, axis=axis, keepdims=True)) | (x != x)
    positions = lax.broadcasted_iota(np.int32, x.shape, axis)
    return jnp.where(wins, positions, np.int32(x.shape[axis])).min(axis).astype(site.params["index_dtype"])


def ordinal(x: Array, *, canonical: bool) -> Any:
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


@RULES.of("sort", "by ranking all pairs")
def _sort(site: Site, *operands: Array) -> list[Any]:
    axis = site.params["dimension"]
    moved = [jnp.moveaxis(x, axis, -1) for x in operands]
    sources = _sources(
        [ordinal(x, canonical=True) for x in moved[: site.params["num_keys"]]], moved[0].shape[-1]
    )
    return [jnp.moveaxis(jnp.take_along_axis(x, sources, -1, mode="clip"), -1, axis) for x in moved]


def top_k(x: Array, k: int, axis: int) -> list[Any]:
    x = jnp.moveaxis(x, axis, -1)
    keys, positions = ordinal(x, canonical=False), lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1)

    def take_best(turn: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        left, selected = state
        best = jnp.where(left, keys, np.iinfo(keys.dtype).min).max(-1, keepdims=True)
        source = jnp.where(left & (keys == best), positions, np.int32(x.shape[-1])).min(-1, keepdims=True)
        return left & (positions != source), jnp.where(
            jnp.arange(k, dtype=np.int32) == turn, source, selected
        )

    start = jnp.ones(x.shape, bool), jnp.zeros((*x.shape[:-1], k), np.int32)
    _, sources = lax.fori_loop(0, k, take_best, start)
    return [jnp.moveaxis(y, -1, axis) for y in (jnp.take_along_axis(x, sources, -1, mode="clip"), sources)]


@RULES.of("approx_top_k", "exactly")
def _approximate_top_k(site: Site, x: Array) -> Any:
    """Exact, as on the CPU."""
    axis, sign = site.params["reduction_dimension"], 1 if site.params["is_max_k"] else -1
    values, sources = top_k(sign * x, site.out.shape[axis], axis)
    return [sign * values, sources]


@RULES.of("cumlogsumexp", "as a masked sum")
def _cumlogsumexp(site: Site, x: Array) -> Any:
    moved = jnp.moveaxis(x, site.params["axis"], -1)
    positions = jnp.arange(moved.shape[-1], dtype=np.int32)
    seen = (jnp.greater_equal if site.params["reverse"] else jnp.less_equal)(positions[:, None], positions)
    totals = jax.nn.logsumexp(jnp.where(seen, moved[..., :, None], -np.inf), axis=-2)
    return jnp.moveaxis(totals, -1, site.params["axis"])


@RULES.of("lt_to le_to", "on integer keys")
def _total_order(site: Site, a: Array, b: Array) -> Any:
    a, b = ordinal(a, canonical=False), ordinal(b, canonical=False)
    return a < b if site.name == "lt_to" else a <= b


RULES.of("top_k", "one at a time")(lambda site, x: top_k(x, site.params["k"], site.params.get("axis", -1)))
