"""Refuse tables, lengths and sizes that are out of range. Only CPU tensors are read: a device would have to wait.

Each function takes a kernel's own arguments, whose shapes have been checked.
"""

from typing import Any

import torch
from torch import Tensor

from torch_pallas.compat.checks import Check


def _within(
    check: Check, name: str, values: Tensor, low: int, high: int | Tensor, used: Tensor | bool = True
) -> None:
    outside = ((values < low) | (values > high)) & used
    if outside.any():
        at = tuple(outside.nonzero()[0].tolist())
        limit = torch.as_tensor(high).expand_as(values)[at]
        check.fail(f"`{name}{list(at) or ''}` is {values[at]}, and must be from {low} to {limit}")


def _pages(
    check: Check, name: str, lengths: Tensor, table: Tensor, pages: int, page_size: int, is_real: Any = True
) -> None:
    _within(check, name, lengths, 0, table.shape[1] * page_size, is_real)
    is_used = torch.arange(table.shape[1], device="cpu") * page_size < (lengths * is_real)[:, None]
    _within(check, "page_indices", table, 0, pages - 1, is_used)


def of_paged(
    q: Tensor, k_pages: Tensor, v_pages: Tensor, lengths: Tensor, page_indices: Tensor, *_: Any, **__: Any
) -> None:
    _pages(Check("paged_attention"), "lengths", lengths, page_indices, *k_pages.shape[1:3])


def of_multi_queries(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    lengths: Tensor,
    page_indices: Tensor,
    effective_q_lens: Tensor,
    *_: Any,
    **__: Any,
) -> None:
    check = Check("multi_queries_paged_attention")
    _pages(check, "lengths", lengths, page_indices, *k_pages.shape[1:3])
    _within(check, "effective_q_lens", effective_q_lens, 0, q.shape[1])


def of_ragged(
    q: Tensor,
    kv_pages: Tensor,
    kv_lens: Tensor,
    page_indices: Tensor,
    cu_q_lens: Tensor,
    num_seqs: Tensor,
    **_: Any,
) -> None:
    check = Check("ragged_paged_attention")
    _within(check, "num_seqs", num_seqs, 0, len(kv_lens))
    is_real = torch.arange(len(kv_lens), device="cpu") < num_seqs
    _pages(check, "kv_lens", kv_lens, page_indices, len(kv_pages), kv_pages.shape[1], is_real)
    starts = cu_q_lens[: int(num_seqs) + 1]
    _within(check, "cu_q_lens", starts, 0, len(q))
    if starts[0] != 0 or (starts.diff() < 0).any():
        check.fail(f"`cu_q_lens` must start at 0 and never fall, but is {starts.tolist()}")


def _groups(check: Check, sizes: Tensor, rows: int, offset: object, count: int) -> None:
    _within(check, "group_sizes", sizes, 0, rows)
    if sizes.sum() > rows:
        check.fail(f"`group_sizes` adds up to {sizes.sum()}, but there are only {rows} rows")
    if isinstance(offset, Tensor):
        _within(check, "group_offset", offset, 0, len(sizes) - count)


def of_gmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: object = None,
    group_offset: object = None,
    *_: Any,
    **__: Any,
) -> None:
    _groups(Check("gmm"), group_sizes, len(lhs), group_offset, len(rhs))


def of_tgmm(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor,
    tiling: object = None,
    group_offset: object = None,
    num_actual_groups: int | None = None,
) -> None:
    _groups(Check("tgmm"), group_sizes, len(rhs), group_offset, num_actual_groups or len(group_sizes))


def of_delta_rule(q: Tensor, *rest: Any, cu_seqlens: Tensor | None = None, **_: Any) -> None:
    starts, check = rest[11] if len(rest) > 11 else cu_seqlens, Check("chunk_gated_delta_rule")
    if starts is not None:
        _within(check, "cu_seqlens", starts, 0, q.shape[1])
        if (starts.diff() < 0).any():
            check.fail(f"`cu_seqlens` must never fall, but is {starts.tolist()}")
