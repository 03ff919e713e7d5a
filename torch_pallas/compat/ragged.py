"""`ragged_paged_attention`: prefill and decode of many sequences in one call."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention as shipped
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.kernel import get_min_heads_per_blk
from jax.experimental.pallas.ops.tpu.ragged_paged_attention.tuned_block_sizes import get_tuned_block_sizes

from torch_pallas.bridge.kernel import Kernel
from torch_pallas.compat import blocks, page_kernel_gpu, values
from torch_pallas.compat.checks import FLOATS, PAGES, Check
from torch_pallas.compat.defining import like_q, own_kernel
from torch_pallas.compat.derivatives import differentiated_as
from torch_pallas.compat.page_kernel import MASK_VALUE, Scoring, attend_plainly, attend_tiles, usable_tables
from torch_pallas.compat.page_kernel_gpu import Pages
from torch_pallas.compat.rows import run_of
from torch_pallas.ir.operands import round_up
from torch_pallas.targets import TpuTarget

_NAME = "ragged_paged_attention"


def _ragged_paged_attention(
    q: jax.Array,
    kv_pages: jax.Array,
    kv_lens: jax.Array,
    page_indices: jax.Array,
    cu_q_lens: jax.Array,
    num_seqs: jax.Array,
    *,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    use_kernel: bool = True,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
) -> jax.Array:
    """Attend causally from the last tokens of each sequence to its pages. Rows of no sequence give zeros.

    Args:
        q: [tokens, heads, head_dim], one sequence's queries after another's.
        kv_pages: [pages, page_size, 2 * kv_heads, head_dim], with each head's keys before its values.
        kv_lens: [max_seqs], how many keys each sequence has.
        page_indices: [max_seqs, pages_per_seq].
        cu_q_lens: [max_seqs + 1], the row of `q` at which each sequence starts.
        num_seqs: [1], how many of the sequences are real.
        sliding_window: a query sees this many keys, its own included.
        k_scale, v_scale: what quantized pages are multiplied by.
        use_kernel: if False, compute the same with no kernel, and return only the rows of real sequences.
    """
    check = Check(_NAME)
    check.tensor("q", q, "tokens heads head_dim", FLOATS)
    _, page_size, combined, _ = check.tensor(
        "kv_pages", kv_pages, "pages page_size 2*kv_heads head_dim", PAGES
    ).shape
    if combined % 2:
        check.fail(
            f"`kv_pages` must hold keys and values for each head, but its third dimension is {combined}"
        )
    lengths = check.indices("kv_lens", kv_lens, "max_seqs")
    table = check.indices("page_indices", page_indices, "max_seqs pages_per_seq")
    check.sizes |= {"kv_heads": combined // 2, "max_seqs+1": len(table) + 1, "count": 1}
    starts = check.indices("cu_q_lens", cu_q_lens, "max_seqs+1")
    count = check.indices("num_seqs", num_seqs, "count")
    check.grouped_heads()
    check.not_empty("pages", "page_size", "max_seqs", "pages_per_seq")
    scoring = Scoring(
        check.number("sm_scale", sm_scale),
        check.factor("soft_cap", soft_cap),
        None if sliding_window is None else check.count("sliding_window", sliding_window),
        MASK_VALUE if mask_value is None else max(check.number("mask_value", mask_value), MASK_VALUE),
        check.factor("k_scale", k_scale),
        check.factor("v_scale", v_scale),
    )
    tuning = {
        name: check.count(name, value)
        for name, value in (
            ("num_kv_pages_per_block", num_kv_pages_per_block),
            ("num_queries_per_block", num_queries_per_block),
            ("vmem_limit_bytes", vmem_limit_bytes),
        )
        if value is not None
    }
    if not q.size:
        return q
    arrays, chip = (q, kv_pages, table, lengths, starts, count), blocks.tpu()
    plain = lambda *arrays: _plainly(scoring, *_usable(*arrays))
    if not check.flag("use_kernel", use_kernel):
        return plain(*arrays)

    def fast(q: jax.Array, kv_pages: jax.Array, *tables: jax.Array) -> jax.Array:
        if blocks.is_gpu():
            return page_kernel_gpu.ragged(scoring, q, Pages.interleaved(kv_pages), *tables)
        if chip and _suits_shipped(chip, scoring, q, kv_pages):
            return _with_shipped(scoring, chip, tuning, *_usable(q, kv_pages, *tables))
        # A step holds all the heads of its pages, in float32 and padded to whole tiles.
        page_bytes = 4 * page_size * round_up(combined, 8) * round_up(q.shape[2], blocks.LANES)
        step = max(min(pl.cdiv(512, page_size), 8, blocks.vmem_limit() // 8 // page_bytes), 1)
        sizes = tuning.get("num_kv_pages_per_block", step), tuning.get("num_queries_per_block", 32)
        return _in_tiles(scoring, *sizes, *_usable(q, kv_pages, *tables))

    return differentiated_as(plain, fast, *arrays)


def _usable(q: jax.Array, kv_pages: jax.Array, *tables: jax.Array) -> tuple[jax.Array, ...]:
    """Return the arrays with tables that are in range, in which a sequence that is not real has no queries."""
    table, lengths, starts, count = tables
    starts = jnp.clip(starts, 0, len(q))
    q_lens = jnp.where(jnp.arange(len(table), dtype=jnp.int32) < count, jnp.maximum(jnp.diff(starts), 0), 0)
    ends = jnp.minimum(jnp.cumsum(q_lens, dtype=jnp.int32), len(q))
    return q, kv_pages, *usable_tables(table, lengths, *kv_pages.shape[:2]), jnp.pad(ends, (1, 0))


def _suits_shipped(chip: TpuTarget, scoring: Scoring, q: jax.Array, kv_pages: jax.Array) -> bool:
    """JAX's kernel reads whole 32-bit tiles of heads, and converts pages only where it scales them."""
    words, rest = divmod(kv_pages.shape[2] * kv_pages.dtype.itemsize, 4)
    is_tiled = not rest and (words in (1, 2, 4) or words % 8 == 0) and q.shape[2] % blocks.LANES == 0
    converts = kv_pages.dtype == q.dtype or None not in (scoring.k_scale, scoring.v_scale)
    return chip.generation >= 4 and is_tiled and converts and jnp.float16 not in (q.dtype, kv_pages.dtype)


def _with_shipped(scoring: Scoring, chip: TpuTarget, tuning: dict[str, int], *arrays: jax.Array) -> jax.Array:
    q, kv_pages, table, lengths, starts = arrays
    pages, queries = _shipped_blocks(chip, q, kv_pages, table.shape[1])
    q_lens, page_size = jnp.diff(starts), kv_pages.shape[1]
    if scoring.window is not None and scoring.mask_value == MASK_VALUE:
        # The kernel multiplies hidden values by zero, and pages behind the window may have been freed.
        first = jnp.clip((lengths - q_lens - scoring.window + 1) // page_size, 0, table.shape[1] - 1)[:, None]
        table = jnp.take_along_axis(table, jnp.maximum(jnp.arange(table.shape[1], dtype=jnp.int32), first), 1)
    # The kernel prefetches for the next sequence, and loses its place at one that is empty. Those go last.
    is_empty = q_lens == 0
    order = jnp.argsort(is_empty, stable=True)
    out = shipped(
        q,
        kv_pages,
        jnp.maximum(lengths[order], 1),
        table[order],
        jnp.pad(starts[1:][order], (1, 0)).at[1].max(1),
        jnp.maximum(jnp.sum(~is_empty, dtype=jnp.int32), 1)[None],
        sm_scale=scoring.sm_scale,
        sliding_window=scoring.window,
        soft_cap=scoring.soft_cap,
        mask_value=scoring.mask_value,
        k_scale=scoring.k_scale,
        v_scale=scoring.v_scale,
        num_kv_pages_per_block=min(tuning.get("num_kv_pages_per_block", pages), table.shape[1]),
        num_queries_per_block=tuning.get("num_queries_per_block", queries),
        vmem_limit_bytes=tuning.get("vmem_limit_bytes", chip.vmem_bytes * 15 // 16),
    )
    token = jnp.arange(len(q), dtype=jnp.int32)
    has_keys = token + (lengths - starts[1:])[run_of(token, starts)] >= 0
    return _real_rows(jnp.where(has_keys[:, None, None], out, 0), starts)


def _shipped_blocks(chip: TpuTarget, q: jax.Array, kv_pages: jax.Array, width: int) -> tuple[int, int]:
    """Return the pages and queries of a block: JAX's tuned ones, with the pages in under half of VMEM."""
    (tokens, heads, head_dim), (_, page_size, combined, _) = q.shape, kv_pages.shape
    heads, combined = get_min_heads_per_blk(heads, combined, q.dtype, kv_pages.dtype)
    key = q.dtype, kv_pages.dtype, heads, combined // 2, head_dim, page_size, tokens, width
    # JAX's table does not know later chips, and for sizes that it lacks gives 128 pages, however large.
    pages, queries = get_tuned_block_sizes(*key) if chip.generation <= 6 else (min(32, width), 32)
    while (
        pages > 1 and 2 * pages * page_size * combined * head_dim * kv_pages.itemsize >= chip.vmem_bytes // 2
    ):
        pages //= 2
    return pages, queries


def _in_tiles(scoring: Scoring, pages: int, queries: int, *arrays: jax.Array) -> jax.Array:
    q, kv_pages, table, lengths, starts = arrays
    tokens = len(q)
    queries, q_lens = min(queries, tokens), jnp.diff(starts)
    # Each sequence starts a new tile, so there are at most this many.
    tile = jnp.arange(min(tokens, (tokens + len(table) * (queries - 1)) // queries), dtype=jnp.int32)
    first_tiles = jnp.pad(jnp.cumsum(-(-q_lens // queries), dtype=jnp.int32), (1, 0))
    sequence = run_of(tile, first_tiles)
    within = (tile - first_tiles[sequence]) * queries
    rows = (starts[sequence] + within)[:, None] + jnp.arange(queries, dtype=jnp.int32)
    tiles = sequence, (lengths - q_lens)[sequence] + within, (tile < first_tiles[-1]) * lengths[sequence]

    tiled = q[jnp.minimum(rows, tokens - 1)]
    out = attend_tiles(scoring, tiled, (kv_pages,), table, tiles, pages)

    token = jnp.arange(tokens, dtype=jnp.int32)
    places = token + (first_tiles * queries - starts)[run_of(token, starts)]
    return _real_rows(out.reshape(-1, *q.shape[1:])[jnp.minimum(places, rows.size - 1)], starts)


def _real_rows(out: jax.Array, starts: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(len(out), dtype=jnp.int32)[:, None, None] < starts[-1], out, 0)


def _plainly(scoring: Scoring, *arrays: jax.Array) -> jax.Array:
    q, kv_pages, table, lengths, starts = arrays
    token = jnp.arange(len(q), dtype=jnp.int32)[:, None, None]

    @jax.checkpoint  # so that only one sequence's scores exist at a time
    def attend(sequence: jax.Array) -> jax.Array:
        start, end, length = starts[sequence], starts[sequence + 1], lengths[sequence]
        kv = kv_pages[table[sequence]].reshape(-1, kv_pages.shape[2] // 2, 2, q.shape[2])
        k, v = kv.transpose(2, 1, 0, 3)
        is_own = (token >= start) & (token < end)
        return jnp.where(
            is_own, attend_plainly(scoring, jnp.where(is_own, q, 0), k, v, length - end, length), 0
        )

    def add(out: jax.Array, sequence: jax.Array) -> tuple[jax.Array, None]:
        is_real = starts[sequence] < starts[sequence + 1]
        return jax.lax.cond(is_real, lambda: out + attend(sequence), lambda: out), None

    return jax.lax.scan(add, jnp.zeros_like(q), jnp.arange(len(table), dtype=jnp.int32))[0]


class _RaggedPagedAttention(Kernel[Any]):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        out = super().__call__(*args, **kwargs)
        if kwargs.get("use_kernel", True):
            return out
        # Data decides this shape, so it cannot be part of the op.
        given = dict(zip(self.definition.signature.parameters, args), **kwargs)
        return out[: int(given["cu_q_lens"][int(given["num_seqs"])])]


_ragged_paged_attention.__name__ = _ragged_paged_attention.__qualname__ = _NAME
ragged_paged_attention = own_kernel(like_q, values.of_ragged, kind=_RaggedPagedAttention)(
    _ragged_paged_attention
)
