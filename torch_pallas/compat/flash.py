"""`flash_attention`: torch_xla's signature, for any lengths and heads."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from torch_pallas.bridge.kernel import Kernel
from torch_pallas.compat import meshes
from torch_pallas.compat.attention.faults import attend_safely
from torch_pallas.compat.attention.kernel import TileRules
from torch_pallas.compat.attention.rules import capped_and_biased, same_segment
from torch_pallas.compat.attention.tiles import Tiles
from torch_pallas.compat.checks import FLOATS, Check
from torch_pallas.compat.defining import like_attention, own_kernel

_NAME = "flash_attention"


@own_kernel(like_attention, name="flash_attention_shard")
def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    causal: bool,
    q_segment_ids: jax.Array | None,
    kv_segment_ids: jax.Array | None,
    sm_scale: float,
    ab: jax.Array | None,
) -> jax.Array:
    check = Check(_NAME)
    batches = max(getattr(q, "ndim", 4) - 3, 0)
    batch = "batch" if batches == 1 else " ".join(f"batch{axis}" for axis in range(batches))
    check.tensor("q", q, f"{batch} heads q_len head_dim", FLOATS)
    check.tensor("k", k, f"{batch} kv_heads kv_len head_dim", (q.dtype.name,))
    check.tensor("v", v, f"{batch} kv_heads kv_len value_dim", (q.dtype.name,))
    check.grouped_heads()
    check.not_empty("kv_len", "head_dim")
    causal, sm_scale = check.flag("causal", causal), check.number("sm_scale", sm_scale)
    if (q_segment_ids is None) != (kv_segment_ids is None):
        check.fail("`q_segment_ids` and `kv_segment_ids` must be given together")

    def flat(x: jax.Array) -> jax.Array:
        return x.reshape(math.prod(q.shape[:batches]), *x.shape[batches:])

    segments, shape = None, (*q.shape[:-1], v.shape[-1])
    if q_segment_ids is not None:
        segments = same_segment(
            flat(check.tensor("q_segment_ids", q_segment_ids, f"{batch} q_len")),
            flat(check.tensor("kv_segment_ids", kv_segment_ids, f"{batch} kv_len")),
        )
    if ab is not None:
        check.tensor("ab", ab, f"{batch} heads q_len kv_len", FLOATS, spread=True)
        is_shared = math.prod(ab.shape[:batches]) == 1
        spread = ab if is_shared else jnp.broadcast_to(ab, (*q.shape[:batches], *ab.shape[batches:]))
        ab = spread.reshape(math.prod(spread.shape[:batches]), *ab.shape[batches:])
    if not math.prod(shape):
        return jnp.zeros(shape, q.dtype)
    q, k, v = flat(q), flat(k), flat(v)
    tiles = replace(Tiles.of(q, v, is_heavy=ab is not None), ahead=0 if causal else None)
    rules = TileRules(capped_and_biased(None, ab, sm_scale), segments)
    return attend_safely(q, k, v, tiles, sm_scale if ab is None else 1, rules).reshape(shape)


def _flash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    causal: bool = False,
    q_segment_ids: jax.Array | None = None,
    kv_segment_ids: jax.Array | None = None,
    sm_scale: float = 1.0,
    *,
    ab: jax.Array | None = None,
    partition_spec: meshes.Spec | None = None,
    mesh: object = None,
) -> jax.Array:
    """Return `softmax((q @ k.mT + ab) * sm_scale) @ v`, without storing the scores.

        out = flash_attention(q, k, v, causal=True, sm_scale=q.shape[-1] ** -0.5)

    Args:
        q: [batch, heads, q_len, head_dim]. There may be several batch dimensions.
        k, v: [batch, kv_heads, kv_len, head_dim], where `kv_heads` divides `heads`.
        causal: query i sees keys 0 to i.
        q_segment_ids, kv_segment_ids: [batch, length]. A query sees only the keys of its own segment.
        ab: a bias, [batch, heads, q_len, kv_len], in which any dimension may be 1.
        partition_spec: how batch and heads are split over `mesh`, or else over torch_xla's global mesh.
    """
    kernel = (
        _attend if partition_spec is None else meshes.sharded_attention(_attend, q, ab, partition_spec, mesh)
    )
    return kernel(q, k, v, causal, q_segment_ids, kv_segment_ids, sm_scale, ab)


class _FlashAttention(Kernel[Any]):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Shards are taken from the tensors themselves, since DTensors cannot enter a plain kernel.
        if kwargs.get("partition_spec") is not None:
            return _flash_attention(*args, **kwargs)
        return super().__call__(*args, **kwargs)


_flash_attention.__name__ = _flash_attention.__qualname__ = _NAME
flash_attention = own_kernel(like_attention, kind=_FlashAttention)(_flash_attention)
