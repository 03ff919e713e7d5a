"""Our kernel for attention over a paged cache, and the same function in plain JAX.

Queries come in tiles, each a run of consecutive positions of one sequence. No tile needs another, so a GPU runs
them side by side, where JAX's kernels chain all their steps to prefetch. A step takes several pages: the cache is
passed once for each, with an index map that looks the page up, and Pallas's pipeline does the copying.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private.types import Ref

_LOWEST = float(np.finfo(np.float32).min)
MASK_VALUE = 0.7 * _LOWEST


@dataclass(frozen=True)
class Scoring:
    sm_scale: float = 1.0
    soft_cap: float | None = None
    window: int | None = None
    mask_value: float = MASK_VALUE
    k_scale: float | None = None
    v_scale: float | None = None
    page_dtype: str = "float32"  # that the kernel rounds keys and values to

    def scores(
        self, q: jax.Array, k: jax.Array, at: jax.Array, keys: jax.Array, length: jax.Array
    ) -> jax.Array:
        """Score queries at positions `at` against those at `keys`, in a sequence of `length`."""
        k = _dequantized(k, self.k_scale, q.dtype)
        scores = jnp.einsum("...qd,...kd->...qk", q, k, preferred_element_type=jnp.float32) * self.sm_scale
        if self.soft_cap is not None:
            scores = self.soft_cap * jnp.tanh(scores / self.soft_cap)
        hidden = keys > at if self.window is None else (keys > at) | (keys <= at - self.window)
        if self.mask_value == MASK_VALUE:
            return jnp.where(hidden | (keys >= length), -jnp.inf, scores)
        return jnp.where(keys < length, jnp.where(hidden, scores + self.mask_value, scores), -jnp.inf)

    def mix(self, weights: jax.Array, v: jax.Array, dtype: jnp.dtype) -> jax.Array:
        v = _dequantized(v, self.v_scale, dtype)
        return jnp.einsum("...qk,...kd->...qd", weights.astype(dtype), v, preferred_element_type=jnp.float32)


def _dequantized(x: jax.Array, scale: float | None, dtype: jnp.dtype) -> jax.Array:
    return (x if scale is None else x.astype(jnp.float32) * scale).astype(dtype)


def _faults(x: jax.Array) -> jax.Array:
    """Say of each row whether it is not finite. Unused and freed pages may hold anything, and zero times NaN is NaN."""
    return jnp.where(jnp.isfinite(x), 0.0, 1.0).astype(jnp.float32).max(-1, keepdims=True) > 0


@dataclass(frozen=True)
class Cache:
    """Keys or values, and which block of them is one page of one head."""

    pages: jax.Array
    block: tuple[int | None, ...]
    index: Callable[[jax.Array, jax.Array], tuple[jax.Array | int, ...]]  # of (page, head)

    @property
    def page_size(self) -> int:
        return next(size for size in self.block if size is not None)


def usable_tables(
    table: jax.Array, lengths: jax.Array, pages: int, page_size: int
) -> tuple[jax.Array, jax.Array]:
    """Return a page table and lengths with which no kernel reads out of bounds, or a page of another sequence."""
    is_used = jnp.arange(table.shape[1], dtype=jnp.int32) * page_size < lengths[:, None]
    table = jnp.clip(jnp.where(is_used, table, table[:, :1]), 0, pages - 1)
    return table, jnp.clip(lengths, 0, table.shape[1] * page_size)


def attend_tiles(
    scoring: Scoring,
    q: jax.Array,
    caches: tuple[Cache, Cache],
    table: jax.Array,
    tiles: tuple[jax.Array, jax.Array, jax.Array],
    kv_heads: int,
    pages_per_step: int,
) -> jax.Array:
    """`q` is [tiles, queries, heads, head_dim]. `tiles` has each one's sequence, first position and length."""
    count, queries, heads, head_dim = q.shape
    group, page_size, width = heads // kv_heads, caches[0].page_size, table.shape[1]
    rows, pages_per_step = queries * group, min(pages_per_step, width)
    sequence, first, length = tiles
    # The keys that a tile can see. Under a mask value of the caller's own, hidden keys may count too.
    start, end = jnp.zeros_like(first), length
    if scoring.mask_value == MASK_VALUE:
        end = jnp.clip(first + queries, 0, length)
        start = start if scoring.window is None else jnp.maximum(first - scoring.window + 1, 0)

    def page_spec(cache: Cache, slot: int) -> pl.BlockSpec:
        def index(tile: jax.Array, head: jax.Array, step: jax.Array, *refs: Ref) -> tuple[object, ...]:
            table_ref, sequence_ref, _, _, end_ref = refs
            # Past the last page that is needed, the index stays where it is and nothing more is copied.
            last = jax.lax.div(jnp.maximum(end_ref[tile] - 1, 0), np.int32(page_size))
            page = jnp.minimum(step * pages_per_step + slot, last)
            return cache.index(table_ref[sequence_ref[tile] * width + page], head)

        return pl.BlockSpec(cache.block, index)

    tile_spec = pl.BlockSpec((None, None, rows, head_dim), lambda tile, head, *_: (tile, head, 0, 0))
    slots = range(pages_per_step)
    q = q.reshape(count, queries, kv_heads, group, head_dim).swapaxes(1, 2).reshape(count, kv_heads, rows, -1)
    out = pl.pallas_call(
        functools.partial(_step, scoring, group),
        out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=5,
            grid=(count, kv_heads, pl.cdiv(width, pages_per_step)),
            in_specs=[tile_spec, *([page_spec(cache, slot) for slot in slots] for cache in caches)],
            out_specs=tile_spec,
            scratch_shapes=[pltpu.VMEM((rows, columns), jnp.float32) for columns in (1, 1, head_dim)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        name="paged_tiles",
    )(table.ravel(), sequence, first, start, end, q, *([c.pages] * pages_per_step for c in caches))
    out = out.reshape(count, kv_heads, queries, group, head_dim)
    return out.swapaxes(1, 2).reshape(count, queries, heads, head_dim)


def _step(
    scoring: Scoring,
    group: int,
    table_ref: Ref,
    sequence_ref: Ref,
    first_ref: Ref,
    start_ref: Ref,
    end_ref: Ref,
    q_ref: Ref,
    k_refs: list[Ref],
    v_refs: list[Ref],
    *refs: Ref,
) -> None:
    out_ref, top_ref, sum_ref, mix_ref = refs
    tile, step = pl.program_id(0), pl.program_id(2)
    shape = q_ref.shape[0], len(k_refs) * k_refs[0].shape[0]
    offset = step * shape[1]

    @pl.when(step == 0)
    def _() -> None:
        top_ref[...] = jnp.full_like(top_ref, _LOWEST)
        sum_ref[...] = jnp.zeros_like(sum_ref)
        mix_ref[...] = jnp.zeros_like(mix_ref)

    @pl.when((offset < end_ref[tile]) & (offset + shape[1] > start_ref[tile]))
    def _() -> None:
        k, v = (jnp.concatenate([ref[...].astype(jnp.float32) for ref in each]) for each in (k_refs, v_refs))
        # A value that is not finite spoils its key, and so only the queries that see it.
        k, v = (
            jnp.where(_faults(v), filler, x).astype(scoring.page_dtype)
            for x, filler in ((k, jnp.nan), (v, 0))
        )
        at = first_ref[tile] + jax.lax.div(jax.lax.broadcasted_iota(jnp.int32, shape, 0), np.int32(group))
        keys = offset + jax.lax.broadcasted_iota(jnp.int32, shape, 1)
        scores = scoring.scores(q_ref[...], k, at, keys, end_ref[tile])
        top = jnp.maximum(top_ref[...], scores.max(1, keepdims=True))
        weights, decay = jnp.exp(scores - top), jnp.exp(top_ref[...] - top)
        top_ref[...] = top
        sum_ref[...] = decay * sum_ref[...] + weights.sum(1, keepdims=True)
        mix_ref[...] = decay * mix_ref[...] + scoring.mix(weights, v, q_ref.dtype)

    @pl.when(step == pl.num_programs(2) - 1)
    def _() -> None:
        out_ref[...] = (mix_ref[...] / jnp.where(sum_ref[...] == 0, 1, sum_ref[...])).astype(out_ref.dtype)


def attend_plainly(
    scoring: Scoring, q: jax.Array, k: jax.Array, v: jax.Array, first: jax.Array, length: jax.Array
) -> jax.Array:
    """One sequence: `q` is [queries, heads, head_dim], and `k` and `v` are [kv_heads, keys, head_dim]."""
    (queries, heads, head_dim), (kv_heads, keys, _) = q.shape, k.shape
    faults = _faults(k.astype(jnp.float32)) | _faults(v.astype(jnp.float32))
    k, v = (jnp.where(faults, 0, x.astype(jnp.float32)) for x in (k, v))
    group = heads // kv_heads
    rows = q.reshape(queries, kv_heads, group, head_dim).swapaxes(0, 1).reshape(kv_heads, -1, head_dim)
    at = first + np.arange(queries, dtype=np.int32).repeat(group)[:, None]
    scores = scoring.scores(rows, k, at, np.arange(keys, dtype=np.int32), length)
    is_seen = scores != -jnp.inf
    weights = jnp.where(is_seen, jax.nn.softmax(jnp.maximum(scores, _LOWEST)), 0)
    spoiled = jnp.where((is_seen & faults.mT).any(-1, keepdims=True), jnp.nan, 0)
    out = (scoring.mix(weights, v, q.dtype) + spoiled).astype(q.dtype)
    return out.reshape(kv_heads, queries, group, head_dim).swapaxes(0, 1).reshape(q.shape)


def gpu_blocks(page_size: int, group: int) -> tuple[int, int]:
    """Return the pages of a step and the queries of a tile, for 64 by 64 scores in a GPU's registers."""
    return max(64 // page_size, 1), max(64 // group, 1)
