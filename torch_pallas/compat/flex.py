"""`flex_attention`: the signature and meaning of `torch.nn.attention.flex_attention.flex_attention`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from torch_pallas.bridge.kernel import Kernel
from torch_pallas.compat.attention import block_masks, bounds
from torch_pallas.compat.attention.kernel import Attended, TileRules, attend
from torch_pallas.compat.attention.mods import Bound
from torch_pallas.compat.attention.tiles import Lists, Tiles
from torch_pallas.compat.attention.tracing import Mod, trace
from torch_pallas.compat.checks import FLOATS, Check
from torch_pallas.compat.defining import own_kernel

_NAME = "flex_attention"
_ENDLESS = 2**30  # the size of the one block of the mask that torch makes where there is none


class Blocks(NamedTuple):
    """What the kernel needs of a `BlockMask`."""

    lists: Lists
    size: tuple[int, int]
    mask_mod: Mod


def _flex_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Return attention with changed or hidden scores, as torch's `flex_attention` does, on any device.

        def alibi(score, batch, head, q_idx, kv_idx):
            return score + slopes[head] * (kv_idx - q_idx)

        out = flex_attention(query, key, value, alibi, create_block_mask(causal, None, None, length, length))

    It needs no `torch.compile`. The functions may index tensors that they capture, and those get gradients.

    Args:
        query: [batch, heads, q_len, head_dim].
        key, value: [batch, kv_heads, kv_len, head_dim]. Values may have another head_dim, and the batch may be 1.
        score_mod: gives a new score, from the scaled score and its batch index, head, query and key.
        block_mask: a `BlockMask` of torch's. Empty blocks are skipped, and its `mask_mod` applies in the partial ones.
        scale: by default `head_dim ** -0.5`.
        enable_gqa: allow `kv_heads` to be a divisor of `heads`.
        return_lse: also return each query's log-sum-exp, [batch, heads, q_len].
        kernel_options: has no effect. Its settings are those of torch's own Triton kernel.
        return_aux: an `AuxRequest`, for which an `AuxOutput` is returned too.
    """
    check = Check(_NAME)
    check.tensor("query", query, "batch heads q_len head_dim", (*FLOATS, "float64"))
    check.tensor("key", key, "kv_batch kv_heads kv_len head_dim", (query.dtype.name,))
    check.tensor("value", value, "kv_batch kv_heads kv_len value_dim", (query.dtype.name,))
    if check.grouped_heads() > 1 and not check.flag("enable_gqa", enable_gqa):
        check.fail(
            f"there are {query.shape[1]} query heads and {key.shape[1]} key heads", "Pass enable_gqa=True."
        )
    if len(key) not in (1, len(query)):
        check.fail(f"the batch of `key` must be 1 or that of `query`, {len(query)}, but is {len(key)}")
    check.not_empty("head_dim")
    if return_lse and return_aux is not None:
        check.fail(
            "`return_lse` and `return_aux` cannot both be given", "Pass return_aux=AuxRequest(lse=True)."
        )
    if not isinstance(score_mod, Mod | None) or not isinstance(block_mask, Blocks | None):
        check.fail(
            "`score_mod` must be a function and `block_mask` a BlockMask, given in a call on torch tensors"
        )
    scale = query.shape[3] ** -0.5 if scale is None else check.number("scale", scale)

    shape = *query.shape[:3], key.shape[2]
    if not math.prod(shape) * value.shape[3]:
        return _blank(query, key, value, return_lse=return_lse, return_aux=return_aux)
    mods = score_mod, None if block_mask is None else block_mask.mask_mod
    score, mask = (None if mod is None else Bound(mod, shape) for mod in mods)
    tiles = Tiles.of(query, value, any(mod is not None and mod.is_heavy for mod in (score, mask)))
    limits, rest = (tiles, []) if mask is None else bounds.limited(tiles, mask.steps)
    tiles = tiles.for_long_rows() if limits.behind is None and not rest and score is None else tiles
    sparse = block_mask if block_mask is not None and min(block_mask.size) < _ENDLESS else None
    tiles = tiles if sparse is None else block_masks.tiles_for(tiles, sparse.size)
    rules, lists = TileRules(score.rule(tiles) if score else None, mask.rule(tiles) if mask else None), None
    if sparse is not None:
        rules, lists = block_masks.fitted(tiles, _lists(check, sparse), sparse.size, rules)
    statistics = bool(return_lse or (return_aux is not None and any(return_aux)))
    found = attend(query, key, value, tiles, scale, rules, lists=lists, statistics=statistics)
    return _as_asked(found, return_lse, return_aux)


def _lists(check: Check, mask: Blocks) -> Lists:
    rows, found = -(-check.sizes["q_len"] // mask.size[0]), []
    for name, table in zip(
        ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"), mask.lists
    ):
        if table is not None:
            rank = 4 if name.endswith("indices") else 3
            table = table.reshape(*[1] * (rank - table.ndim), *table.shape)
            fits = all(
                size == 1 or size >= check.sizes[dim] for dim, size in zip(("batch", "heads"), table.shape)
            )
            if table.ndim != rank or not fits or table.shape[2] < rows:
                wanted = f"batch={check.sizes['batch']} or 1, heads={check.sizes['heads']} or 1, {rows}"
                check.fail(
                    f"`block_mask.{name}` must start with [{wanted}], but has shape {list(table.shape)}"
                )
            table = table[: check.sizes["batch"], : check.sizes["heads"]].astype(np.int32)
        found.append(table)
    shared = np.broadcast_shapes(*(table.shape[:2] for table in found if table is not None))
    return Lists(*(None if x is None else jnp.broadcast_to(x, (*shared, *x.shape[2:])) for x in found))


def _as_asked(found: Attended, return_lse: bool, return_aux: Any) -> Any:
    if return_aux is None:
        return (found.out, found.lse) if return_lse else found.out
    from torch.nn.attention.flex_attention import AuxOutput

    return found.out, AuxOutput(
        found.lse if return_aux.lse else None, found.peak if return_aux.max_scores else None
    )


def _blank(query: jax.Array, key: jax.Array, value: jax.Array, *rest: Any, **options: Any) -> Any:
    """The results where no query sees a key."""
    row = jnp.full(query.shape[:3], -np.inf, jnp.promote_types(query.dtype, np.float32))
    found = Attended(jnp.zeros((*query.shape[:3], value.shape[3]), query.dtype), row, row)
    return _as_asked(found, options.get("return_lse", False), options.get("return_aux"))


class _FlexAttention(Kernel[Any]):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self.prepared(args, kwargs)
        found, query = super().__call__(*args, **kwargs), args[0]
        if not isinstance(query, torch.Tensor) or query.is_contiguous() or query.stride(1) >= query.stride(2):
            return found
        # As in torch, queries that lie as [batch, length, heads, head_dim] give a result that lies so too.
        out = (found[0] if isinstance(found, tuple) else found).transpose(1, 2).contiguous().transpose(1, 2)
        return (out, found[1]) if isinstance(found, tuple) else out

    def prepared(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        return _traced(*args, **kwargs)


def _traced(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: object = None,
) -> tuple[Any, Any]:
    """Return the same call, with the functions traced and the tensors that they capture in plain view."""
    traced: Any = score_mod
    if all(
        isinstance(x, torch.Tensor) and x.ndim == 4 for x in (query, key)
    ):  # or else the kernel will say so
        if callable(score_mod):
            traced = trace(score_mod, query.device, torch.promote_types(query.dtype, torch.float32))
        if hasattr(block_mask, "kv_indices"):
            block_mask = _blocks(block_mask, query, key)
    options = {"scale": scale, "enable_gqa": enable_gqa, "return_lse": return_lse, "return_aux": return_aux}
    return (query, key, value, traced, block_mask), options


def _blocks(mask: Any, query: torch.Tensor, key: torch.Tensor) -> Blocks:
    lengths, size = (query.shape[2], key.shape[2]), (mask.BLOCK_SIZE[0], mask.BLOCK_SIZE[1])
    if min(size) < _ENDLESS and (mask.seq_lengths[0] != lengths[0] or mask.seq_lengths[1] != lengths[1]):
        Check(_NAME).fail(
            f"block_mask was created for {mask.seq_lengths[0]} queries and {mask.seq_lengths[1]} keys, "
            f"but there are {lengths[0]} and {lengths[1]}",
            "Create a mask for these lengths.",
        )
    lists = Lists(mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices)
    return Blocks(lists, size, trace(mask.mask_mod, query.device))


_flex_attention.__name__ = _flex_attention.__qualname__ = _NAME
flex_attention = own_kernel(blank=_blank, kind=_FlexAttention)(_flex_attention)
