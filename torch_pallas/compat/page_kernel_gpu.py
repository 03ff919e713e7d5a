"""Attention over a paged cache on a GPU, where each program reads its own tables, and loops over the keys that it sees.

All the index work is in the kernel, since each operation outside it would be a launch. Lengths, pages and rows are
clamped there, so that no table can send an access out of bounds.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import gpu, refs
from torch_pallas._private.types import Array, Ref
from torch_pallas.compat.page_kernel import MASK_VALUE, Scoring, State, normalized

_KEYS, _ROWS = 64, 64  # of the scores that a program holds
_LEAST_ROWS = 16  # that tensor cores take
_PROGRAMS = 512  # that fill a card

# From the refs of the cache, a head, and columns of pages and of slots in them, to those keys and values.
Reader = Callable[[Any, Array, Array, Array], tuple[Array, Array]]


class Pages(NamedTuple):
    arrays: Any
    read: Reader
    kv_heads: int
    total: int
    size: int

    @staticmethod
    def apart(k_pages: Array, v_pages: Array) -> "Pages":
        read = lambda both, head, page, slot: tuple(ref[head, page, slot, _lanes(ref)] for ref in both)
        return Pages((k_pages, v_pages), read, *k_pages.shape[:3])

    @staticmethod
    def interleaved(kv_pages: Array) -> "Pages":
        read = lambda ref, head, page, slot: tuple(ref[page, slot, 2 * head + n, _lanes(ref)] for n in (0, 1))
        return Pages(kv_pages, read, kv_pages.shape[2] // 2, *kv_pages.shape[:2])


class Run(NamedTuple):
    """Consecutive queries of one sequence."""

    sequence: Array
    row: Array  # the first, in the queries
    end: Array  # of the sequence's rows
    position: Array  # of the first, among the keys


def _lanes(ref: Ref) -> Array:
    return lax.broadcasted_iota(np.int32, (1, ref.shape[-1]), 1)


def _column(size: int) -> Array:
    return lax.broadcasted_iota(np.int32, (size, 1), 0)


def _div(x: Array, divisor: int) -> Array:
    return lax.div(x, np.int32(divisor))


def _folded(
    scoring: Scoring,
    pages: Pages,
    cache: Any,
    table: Ref,
    sequence: Array,
    head: Array,
    q: Array,
    at: Array,
    keys: tuple[Array, Array],
    common: tuple[Array, Array] | None = None,
) -> State:
    """Go through the range `keys`. Every query sees those in `common`, which is all of them by default."""
    (start, end), dtype = keys, scoring.page_dtype

    def fold(is_shared: bool, turn: Array, state: State) -> State:
        offset = start + turn * _KEYS
        # Past the end, the last key is read again: unused memory may hold NaN.
        places = jnp.minimum(offset + _column(_KEYS), end - 1)
        page = jnp.clip(table[sequence, _div(places, pages.size)], 0, pages.total - 1)
        k, v = pages.read(cache, head, page, lax.rem(places, np.int32(pages.size)))
        k, v = (
            (x if dtype == "float32" else x.astype(dtype) for x in (k, v))
            if is_shared
            else scoring.sound(k, v)
        )
        return scoring.folded(state, q, k, v, at, offset + lax.broadcasted_iota(np.int32, (1, _KEYS), 1), end)

    zero, turns = np.int32(0), _div(jnp.maximum(end - start, 0) + _KEYS - 1, _KEYS)
    if common is None:
        return lax.fori_loop(zero, turns, functools.partial(fold, True), State.empty(*q.shape))
    low = jnp.minimum(_div(jnp.maximum(common[0] - start, 0) + _KEYS - 1, _KEYS), turns)
    high = jnp.clip(_div(jnp.maximum(common[1] - start, 0), _KEYS), low, turns)
    state = lax.fori_loop(low, high, functools.partial(fold, True), State.empty(*q.shape))
    edge = lambda turn, state: fold(False, jnp.where(turn < low, turn, turn + high - low), state)
    return lax.fori_loop(zero, turns - (high - low), edge, state)


def decode(scoring: Scoring, q: Array, pages: Pages, table: Array, lengths: Array) -> Array:
    """`q` is [batch, heads, head_dim]. Programs share out each sequence's keys, and a second kernel joins them."""
    (batch, heads, head_dim), most = q.shape, table.shape[1] * pages.size
    group = heads // pages.kv_heads
    rows = max(pl.next_power_of_2(group), _LEAST_ROWS)
    splits = pl.next_power_of_2(max(min(_PROGRAMS // (batch * pages.kv_heads), most // (2 * _KEYS)), 1))

    def part(q: Ref, cache: Any, table: Ref, lengths: Ref, *outs: Ref) -> None:
        sequence, head, split = map(pl.program_id, range(3))
        length = jnp.clip(lengths[sequence], 0, most)
        span = _div(length + splits * _KEYS - 1, splits * _KEYS) * _KEYS
        queries = q[sequence, head * group + jnp.minimum(_column(rows), group - 1), _lanes(q)]
        keys = split * span, jnp.minimum(split * span + span, length)
        for out, value in zip(
            outs, _folded(scoring, pages, cache, table, sequence, head, queries, length, keys)
        ):
            out[...] = value

    def join(peak: Ref, mass: Ref, sums: Ref, out: Ref) -> None:
        fade = jnp.exp(peak[...] - peak[...].max(0, keepdims=True))
        total = lambda ref: (fade * ref[...]).sum(0, keepdims=True)
        out[...] = normalized(total(sums), total(mass)).astype(out.dtype)

    widths = 1, 1, head_dim
    parts = pl.pallas_call(
        part,
        [jax.ShapeDtypeStruct((batch, pages.kv_heads, splits, rows, width), np.float32) for width in widths],
        grid=(batch, pages.kv_heads, splits),
        out_specs=[
            pl.BlockSpec((None, None, None, rows, width), lambda *ids: (*ids, 0, 0)) for width in widths
        ],
        name="paged_parts",
    )(q, pages.arrays, table, lengths)
    return pl.pallas_call(
        join,
        jax.ShapeDtypeStruct((batch, pages.kv_heads, group, head_dim), q.dtype),
        grid=(batch, pages.kv_heads, group),
        in_specs=[
            pl.BlockSpec((None, None, splits, None, width), lambda b, h, r: (b, h, 0, r, 0))
            for width in widths
        ],
        out_specs=pl.BlockSpec((None, None, 1, head_dim), lambda *ids: (*ids, 0)),
        name="paged_join",
    )(*parts).reshape(q.shape)


def batched(scoring: Scoring, q: Array, pages: Pages, table: Array, lengths: Array, q_lens: Array) -> Array:
    """`q` is [batch, q_len, heads, head_dim], of which `q_lens` are each sequence's last tokens."""
    (batch, q_len, heads, _), queries = q.shape, _queries(q.shape[1], q.shape[2] // pages.kv_heads)
    each = pl.cdiv(q_len, queries)

    def locate(tile: Array, length_of: Callable[[Array], Array], q_lens: Ref) -> Run:
        sequence, within = _div(tile, each), lax.rem(tile, np.int32(each)) * queries
        position = length_of(sequence) - q_lens[sequence] + within
        return Run(sequence, sequence * q_len + within, (sequence + 1) * q_len, position)

    flat = q.reshape(batch * q_len, heads, -1)
    return _in_runs(scoring, flat, pages, queries, batch * each, locate, table, lengths, q_lens).reshape(
        q.shape
    )


def ragged(
    scoring: Scoring, q: Array, pages: Pages, table: Array, lengths: Array, starts: Array, count: Array
) -> Array:
    """`q` is [tokens, heads, head_dim]. Sequence `s` has the tiles from `starts[s] // queries + s` on."""
    tokens, queries = len(q), _queries(len(q), q.shape[1] // pages.kv_heads)

    def locate(tile: Array, length_of: Callable[[Array], Array], starts: Ref, count: Ref) -> Run:
        start_of, real = (
            lambda sequence: jnp.clip(starts[sequence], 0, tokens),
            jnp.clip(count[0], 0, len(table)),
        )
        first_tile, sequence = lambda sequence: _div(start_of(sequence), queries) + sequence, jnp.int32(0)
        for bit in reversed(range((len(table) - 1).bit_length())):  # a binary search
            other = jnp.minimum(sequence + 2**bit, jnp.maximum(real - 1, 0))
            sequence = jnp.where(first_tile(other) <= tile, other, sequence)
        row = start_of(sequence) + jnp.maximum(tile - first_tile(sequence), 0) * queries
        end = jnp.where(real > 0, start_of(sequence + 1), 0)
        return Run(sequence, row, end, length_of(sequence) - end + row)

    return _in_runs(
        scoring, q, pages, queries, tokens // queries + len(table), locate, table, lengths, starts, count
    )


def _queries(length: int, group: int) -> int:
    return min(max(_ROWS // group, 1), length)


def _in_runs(
    scoring: Scoring,
    q: Array,
    pages: Pages,
    queries: int,
    tiles: int,
    locate: Callable[..., Run],
    *tables: Array,
) -> Array:
    group, most = q.shape[1] // pages.kv_heads, tables[0].shape[1] * pages.size
    rows = max(pl.next_power_of_2(queries * group), _LEAST_ROWS)

    def body(q: Ref, cache: Any, tables: tuple[Ref, ...], _: Ref, out: Ref) -> None:
        (table, lengths, *others), head = tables, pl.program_id(0)
        length_of = lambda sequence: jnp.clip(lengths[sequence], 0, most)
        run = locate(pl.program_id(1), length_of, *others)
        count, token = jnp.minimum(run.end - run.row, queries), _div(_column(rows), group)
        length, last = jnp.where(count > 0, length_of(run.sequence), 0), run.position + count - 1
        keys, common = (jnp.int32(0), length), None
        if scoring.mask_value == MASK_VALUE:  # under any other, hidden keys count too
            oldest = lambda at: (
                jnp.int32(0) if scoring.window is None else jnp.maximum(at - scoring.window + 1, 0)
            )
            keys, common = (
                (oldest(run.position), jnp.minimum(last + 1, length)),
                (oldest(last), run.position + 1),
            )
        place = (
            jnp.minimum(run.row + token, q.shape[0] - 1),
            head * group + lax.rem(_column(rows), np.int32(group)),
            _lanes(q),
        )
        state = _folded(
            scoring, pages, cache, table, run.sequence, head, q[place], run.position + token, keys, common
        )
        result = normalized(state.sums, state.mass).astype(out.dtype)
        refs.masked_store(out, place, result, jnp.broadcast_to(token < count, result.shape))

    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid=(pages.kv_heads, tiles),
        input_output_aliases={len(jax.tree.leaves((q, pages.arrays, tables))): 0},
        compiler_params=gpu.TritonParams(),
        name="paged_runs",
    )(q, pages.arrays, tables, jnp.zeros_like(q))
