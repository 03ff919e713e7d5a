"""Our kernel for attention over a paged cache, and the same function in plain JAX.

Queries come in tiles, each a run of consecutive positions of one sequence. A step takes several pages: the cache is
passed once for each, with an index map that looks the page up, and Pallas's pipeline does the copying. The cache is
never reshaped, which under a TPU's tiling would copy it. A GPU has `page_kernel_gpu.py`.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private.types import Ref

_LOWEST = float(np.finfo(np.float32).min)
MASK_VALUE = 0.7 * _LOWEST


class State(NamedTuple):
    """An online softmax: each query's highest score so far, its sum of weights, and its sum of weighted values."""

    peak: Any
    mass: Any
    sums: Any

    @staticmethod
    def empty(rows: int, width: int) -> "State":
        filled = lambda columns, value: jnp.full((rows, columns), value, jnp.float32)
        return State(filled(1, _LOWEST), filled(1, 0), filled(width, 0))


def normalized(sums: jax.Array, mass: jax.Array) -> jax.Array:
    return sums / jnp.where(mass == 0, 1, mass)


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

    def sound(self, k: jax.Array, v: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Let a value that is not finite spoil its key instead, and so only the queries that see it."""
        k, v = k.astype(jnp.float32), v.astype(jnp.float32)
        faults = _faults(v)
        return jnp.where(faults, jnp.nan, k).astype(self.page_dtype), jnp.where(faults, 0, v).astype(
            self.page_dtype
        )

    def folded(self, state: State, q: jax.Array, k: jax.Array, v: jax.Array, *places: jax.Array) -> State:
        """Add these keys and values to `state`. `places` are as for `scores`."""
        scores = self.scores(q, k, *places)
        peak = jnp.maximum(state.peak, scores.max(1, keepdims=True))
        weights, fade = jnp.exp(scores - peak), jnp.exp(state.peak - peak)
        mass = fade * state.mass + weights.sum(1, keepdims=True)
        return State(peak, mass, fade * state.sums + self.mix(weights, v, q.dtype))


def _dequantized(x: jax.Array, scale: float | None, dtype: jnp.dtype) -> jax.Array:
    return (x if scale is None else x.astype(jnp.float32) * scale).astype(dtype)


def _faults(x: jax.Array) -> jax.Array:
    """Say of each row whether it is not finite. Unused and freed pages may hold anything, and zero times NaN is NaN."""
    return jnp.where(jnp.isfinite(x), 0.0, 1.0).astype(jnp.float32).max(-1, keepdims=True) > 0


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
    caches: tuple[jax.Array, ...],
    table: jax.Array,
    tiles: tuple[jax.Array, jax.Array, jax.Array],
    pages_per_step: int,
) -> jax.Array:
    """`q` is [tiles, queries, heads, head_dim]. `tiles` has each one's sequence, first position and length.

    `caches` is the keys and the values, each [kv_heads, pages, page_size, head_dim], of which a step takes one head.
    Or it is one array [pages, page_size, 2 * kv_heads, head_dim], of which a step takes every head.
    """
    (count, queries, heads, head_dim), shape = q.shape, caches[0].shape
    is_joint = len(caches) == 1
    kv_heads, page_size = (shape[2] // 2, shape[1]) if is_joint else (shape[0], shape[2])
    group, width, together = heads // kv_heads, table.shape[1], kv_heads if is_joint else 1
    rows, pages_per_step = queries * group, min(pages_per_step, width)
    sequence, first, length = tiles
    # The keys that a tile can see. Under a mask value of the caller's own, hidden keys may count too.
    start, end = jnp.zeros_like(first), length
    if scoring.mask_value == MASK_VALUE:
        end = jnp.clip(first + queries, 0, length)
        start = start if scoring.window is None else jnp.maximum(first - scoring.window + 1, 0)

    def page_spec(slot: int) -> pl.BlockSpec:
        def index(tile: jax.Array, head: jax.Array, step: jax.Array, *refs: Ref) -> tuple[object, ...]:
            table_ref, sequence_ref, _, _, end_ref = refs
            # Past the last page that is needed, the index stays where it is and nothing more is copied.
            last = jax.lax.div(jnp.maximum(end_ref[tile] - 1, 0), np.int32(page_size))
            page = jnp.minimum(step * pages_per_step + slot, last)
            page = table_ref[sequence_ref[tile] * width + page]
            return (page, 0, 0, 0) if is_joint else (head, page, 0, 0)

        return pl.BlockSpec((None, *shape[1:]) if is_joint else (None, None, *shape[2:]), index)

    tile_spec = pl.BlockSpec((None, together, rows, head_dim), lambda tile, head, *_: (tile, head, 0, 0))
    q = q.reshape(count, queries, kv_heads, group, head_dim).swapaxes(1, 2).reshape(count, kv_heads, rows, -1)
    out = pl.pallas_call(
        functools.partial(_step, scoring, group),
        out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=5,
            grid=(count, kv_heads // together, pl.cdiv(width, pages_per_step)),
            in_specs=[tile_spec, [[page_spec(slot)] * len(caches) for slot in range(pages_per_step)]],
            out_specs=tile_spec,
            scratch_shapes=[
                pltpu.VMEM((together, rows, columns), jnp.float32) for columns in (1, 1, head_dim)
            ],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        name="paged_tiles",
    )(table.ravel(), sequence, first, start, end, q, [list(caches)] * pages_per_step)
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
    pages: list[list[Ref]],
    out_ref: Ref,
    *state: Ref,
) -> None:
    (heads, rows, head_dim), tile, step = q_ref.shape, pl.program_id(0), pl.program_id(2)
    shape = rows, len(pages) * pages[0][0].shape[0]
    offset = step * shape[1]

    @pl.when(step == 0)
    def _() -> None:
        for ref, value in zip(state, State.empty(rows, head_dim)):
            ref[...] = jnp.broadcast_to(value, ref.shape)

    @pl.when((offset < end_ref[tile]) & (offset + shape[1] > start_ref[tile]))
    def _() -> None:
        at = first_ref[tile] + jax.lax.div(jax.lax.broadcasted_iota(jnp.int32, shape, 0), np.int32(group))
        keys = offset + jax.lax.broadcasted_iota(jnp.int32, shape, 1)
        loaded = [jnp.concatenate([ref[...].astype(jnp.float32) for ref in each]) for each in zip(*pages)]
        # Each head's keys, and then its values.
        halves = loaded if len(loaded) == 2 else loaded[0].swapaxes(0, 1)
        for head in range(heads):
            k, v = scoring.sound(halves[2 * head], halves[2 * head + 1])
            before = State(*(ref[head] for ref in state))
            for ref, value in zip(state, scoring.folded(before, q_ref[head], k, v, at, keys, end_ref[tile])):
                ref[head] = value

    @pl.when(step == pl.num_programs(2) - 1)
    def _() -> None:
        out_ref[...] = normalized(state[2][...], state[1][...]).astype(out_ref.dtype)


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
