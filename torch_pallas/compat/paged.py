"""`paged_attention` and `multi_queries_paged_attention`, over separate pages of keys and values."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from torch_pallas.compat import blocks, page_kernel_gpu, values
from torch_pallas.compat.blocks import padded
from torch_pallas.compat.checks import FLOATS, PAGES, Check
from torch_pallas.compat.defining import like_q, own_kernel
from torch_pallas.compat.derivatives import differentiated_as
from torch_pallas.compat.page_kernel import Scoring, attend_plainly, attend_tiles, usable_tables
from torch_pallas.compat.page_kernel_gpu import Pages
from torch_pallas.ir.operands import round_up


@own_kernel(like_q, values.of_paged)
def paged_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    lengths: jax.Array,
    page_indices: jax.Array,
    pages_per_compute_block: int,
    megacore_mode: str | None = None,
    attn_logits_soft_cap: float | None = None,
) -> jax.Array:
    """Attend from one new query of each sequence to its pages. Scale `q` yourself.

    As in torch_xla, keys and values are rounded to bfloat16 as they are read.

    Args:
        q: [batch, heads, head_dim].
        k_pages, v_pages: [kv_heads, pages, page_size, head_dim], where `kv_heads` divides `heads`.
        lengths: how many keys each sequence has. One with none gives zeros.
        page_indices: [batch, pages_per_sequence].
        megacore_mode: has no effect. A chip with two cores always shares out the sequences and heads.
    """
    check = Check("paged_attention")
    check.tensor("q", q, "batch heads head_dim", FLOATS)
    table, lengths = _tables(check, k_pages, v_pages, lengths, page_indices)
    pages = min(check.count("pages_per_compute_block", pages_per_compute_block), table.shape[1])
    if megacore_mode not in ("kv_head", "batch", None):
        check.fail(f'`megacore_mode` must be "kv_head", "batch" or None, but is {megacore_mode!r}')
    scoring = Scoring(
        soft_cap=check.factor("attn_logits_soft_cap", attn_logits_soft_cap), page_dtype="bfloat16"
    )
    if not q.size:
        return q
    plain, fast = functools.partial(_plainly, scoring), functools.partial(_in_tiles, scoring, pages, 1)
    return differentiated_as(plain, fast, q[:, None], k_pages, v_pages, table, lengths, None)[:, 0]


@own_kernel(like_q, values.of_multi_queries)
def multi_queries_paged_attention(
    q: jax.Array,
    k_pages: jax.Array,
    v_pages: jax.Array,
    lengths: jax.Array,
    page_indices: jax.Array,
    effective_q_lens: jax.Array,
    num_kv_pages_per_compute_block: int,
    num_queries_per_compute_block: int,
    use_kernel: bool = True,
    attn_logits_soft_cap: float | None = None,
) -> jax.Array:
    """Attend causally from the last few tokens of each sequence to its pages. Scale `q` yourself.

    Args:
        q: [batch, q_len, heads, head_dim].
        k_pages, v_pages, lengths, page_indices: as for `paged_attention`.
        effective_q_lens: how many queries of each sequence are real. The rest see all of its keys.
        use_kernel: if False, compute the same with no kernel.
    """
    check = Check("multi_queries_paged_attention")
    check.tensor("q", q, "batch q_len heads head_dim", FLOATS)
    table, lengths = _tables(check, k_pages, v_pages, lengths, page_indices)
    q_lens = check.indices("effective_q_lens", effective_q_lens, "batch")
    pages = check.count("num_kv_pages_per_compute_block", num_kv_pages_per_compute_block)
    queries = check.count("num_queries_per_compute_block", num_queries_per_compute_block)
    scoring = Scoring(soft_cap=check.factor("attn_logits_soft_cap", attn_logits_soft_cap))
    if not q.size:
        return q
    plain, arrays = functools.partial(_plainly, scoring), (q, k_pages, v_pages, table, lengths, q_lens)
    if not check.flag("use_kernel", use_kernel):
        return plain(*arrays)
    return differentiated_as(plain, functools.partial(_in_tiles, scoring, pages, queries), *arrays)


def _tables(
    check: Check, k_pages: jax.Array, v_pages: jax.Array, lengths: jax.Array, page_indices: jax.Array
) -> tuple[jax.Array, jax.Array]:
    check.tensor("k_pages", k_pages, "kv_heads pages page_size head_dim", PAGES)
    check.tensor("v_pages", v_pages, "kv_heads pages page_size head_dim", PAGES)
    lengths = check.indices("lengths", lengths, "batch")
    table = check.indices("page_indices", page_indices, "batch pages_per_sequence")
    check.grouped_heads()
    check.not_empty("pages", "page_size", "pages_per_sequence")
    return table, lengths


def _usable(
    pages: jax.Array, table: jax.Array, lengths: jax.Array, q_lens: jax.Array | None
) -> tuple[jax.Array, ...]:
    """Return the table, each sequence's first position, and its length. With no `q_lens` each has one query."""
    table, lengths = usable_tables(table, lengths, *pages.shape[1:3])
    return table, lengths - (1 if q_lens is None else q_lens), lengths


def _in_tiles(scoring: Scoring, pages: int, queries: int, *arrays: Any) -> jax.Array:
    q, k_pages, v_pages, *tables = arrays
    if blocks.is_gpu() and tables[2] is None:
        return page_kernel_gpu.decode(scoring, q.squeeze(1), Pages.apart(k_pages, v_pages), *tables[:2])[
            :, None
        ]
    if blocks.is_gpu():
        return page_kernel_gpu.batched(scoring, q, Pages.apart(k_pages, v_pages), *tables)
    (batch, q_len, heads, head_dim), (table, first, lengths) = q.shape, _usable(k_pages, *tables)
    queries = min(queries, q_len)
    each = pl.cdiv(q_len, queries)
    sequence, tile = jnp.divmod(jnp.arange(batch * each, dtype=jnp.int32), each)
    q = padded(q, {1: round_up(q_len, queries)}).reshape(batch * each, queries, heads, head_dim)
    tiles = sequence, first[sequence] + tile * queries, lengths[sequence]
    out = attend_tiles(scoring, q, (k_pages, v_pages), table, tiles, pages)
    return out.reshape(batch, -1, heads, head_dim)[:, :q_len]


def _plainly(scoring: Scoring, *arrays: Any) -> jax.Array:
    q, k_pages, v_pages, *tables = arrays
    table, first, lengths = _usable(k_pages, *tables)
    k, v = (x[:, table].reshape(len(x), len(q), -1, q.shape[-1]) for x in (k_pages, v_pages))
    return jax.vmap(functools.partial(attend_plainly, scoring), (0, 1, 1, 0, 0))(q, k, v, first, lengths)
