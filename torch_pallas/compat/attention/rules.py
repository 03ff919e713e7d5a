"""The rules of the attention kernel that are not written by the user."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from torch_pallas._private.types import Array, Ref
from torch_pallas.compat.attention.kernel import Place, Term, TileRule


def same_segment(q_ids: Array, kv_ids: Array) -> TileRule:
    """A query sees the keys of its own segment. The ids are [batch, length]."""
    is_float = any(jnp.issubdtype(ids.dtype, jnp.floating) for ids in (q_ids, kv_ids))
    q_ids, kv_ids = (ids.astype(np.float32 if is_float else np.int32) for ids in (q_ids, kv_ids))
    terms = Term(q_ids[:, None, :, None]), Term(kv_ids[:, None, None, :])
    return TileRule(lambda _, ids, __: ids[0][...] == ids[1][...], terms)


def capped_and_biased(
    soft_cap: float | None, bias: Array | None = None, scale: float = 1.0
) -> TileRule | None:
    """Limit the scores smoothly, then add a bias of [batch, heads, queries, keys], and then scale them."""

    def apply(_: Place, refs: Sequence[Ref], scores: Array) -> Array:
        scores = scores if soft_cap is None else soft_cap * jnp.tanh(scores / soft_cap)
        scores = sum((ref[...].astype(scores.dtype) for ref in refs), scores)
        return scores if scale == 1 else scores * scale

    return (
        None if soft_cap is None and bias is None else TileRule(apply, () if bias is None else (Term(bias),))
    )


def dropout(rate: float, seeds: Array) -> TileRule:
    """Drop weights by a hash of their position and their head's seed, so every device and tiling drops the same."""

    def apply(place: Place, refs: Sequence[Ref], weights: Array) -> Array:
        seed, query, key = (x.astype(np.uint32) for x in (refs[0][...], place.query, place.key))
        bits = _mixed(_mixed(_mixed(seed) ^ query) + key * np.uint32(0x9E3779B9))
        is_kept = (bits >> 8).astype(np.int32) >= round(rate * 2**24)
        return jnp.where(is_kept, weights * (1 / (1 - rate) if rate < 1 else 0), 0)

    return TileRule(apply, (Term(seeds[:, :, None, None]),))


def _mixed(x: Array) -> Array:
    """MurmurHash3's finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
