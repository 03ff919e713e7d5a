"""`splash_attention`: causal, full or sliding-window attention, configured as in torch_xla."""

import dataclasses
import json
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from torch_pallas.bridge.keys.definition import define
from torch_pallas.compat import blocks, meshes
from torch_pallas.compat.attention.faults import attend_safely
from torch_pallas.compat.attention.kernel import TileRules
from torch_pallas.compat.attention.rules import capped_and_biased, same_segment
from torch_pallas.compat.attention.tiles import Tiles
from torch_pallas.compat.blocks import LANES
from torch_pallas.compat.checks import FLOATS, Check
from torch_pallas.compat.defining import like_attention, own_kernel
from torch_pallas.ir.operands import round_up
from torch_pallas.sharding.mapped import mapped_function
from torch_pallas.sharding.specs import Specs

_NAME = "splash_attention"
_LAYOUTS = "HEAD_DIM_MINOR", "SEQ_MINOR"


@dataclass(frozen=True)
class SplashAttentionConfig:
    """The largest blocks on a TPU, the mesh, and the sliding window. The fields and JSON are torch_xla's."""

    sa_block_q: int = 2048
    sa_block_kv: int = 2048
    sa_block_kv_compute: int = 2048
    sa_block_q_dkv: int = 2048
    sa_block_kv_dkv: int = 2048
    sa_block_kv_dkv_compute: int = 2048
    sa_block_q_dq: int = 2048
    sa_block_kv_dq: int = 2048
    sa_use_fused_bwd_kernel: bool = True
    sa_q_layout: str = "HEAD_DIM_MINOR"
    sa_k_layout: str = "HEAD_DIM_MINOR"
    sa_v_layout: str = "HEAD_DIM_MINOR"
    mesh: str | None = None
    qkv_partition_spec: meshes.Spec = (("data", "fsdp"), None, None, None)
    segment_ids_partition_spec: meshes.Spec = (("data", "fsdp"), None)
    attentiontype_local_sliding: bool = False
    slide_window_size: int | None = None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, data: str) -> "SplashAttentionConfig":
        try:
            return cls(**json.loads(data, object_hook=lambda fields: {k: _frozen(fields[k]) for k in fields}))
        except (ValueError, TypeError) as error:
            Check(_NAME).fail(
                f"`config` cannot be read: {error}", "Pass SplashAttentionConfig(...).to_json()."
            )


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@own_kernel(like_attention)
def splash_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    config: str | SplashAttentionConfig,
    decoder_segment_ids: jax.Array | None = None,
    causal: bool = True,
    attn_logits_soft_cap: float | None = None,
) -> jax.Array:
    """Return `softmax(q @ k.mT) @ v`, skipping the blocks that the mask hides. Scale `q` yourself.

        out = splash_attention(q * scale, k, v, SplashAttentionConfig().to_json())

    Args:
        q: [batch, heads, length, head_dim].
        k, v: [batch, kv_heads, length, head_dim], where `kv_heads` divides `heads`.
        decoder_segment_ids: [batch, length]. A query sees only the keys of its own segment.
    """
    check = Check(_NAME)
    options = config if isinstance(config, SplashAttentionConfig) else SplashAttentionConfig.from_json(config)
    check.tensor("q", q, "batch heads length head_dim", FLOATS)
    check.tensor("k", k, "batch kv_heads length head_dim", (q.dtype.name,))
    check.tensor("v", v, "batch kv_heads length value_dim", (q.dtype.name,))
    check.grouped_heads()
    # torch_xla takes a tensor with no dimensions for no segments.
    ids = None if getattr(decoder_segment_ids, "shape", None) == () else decoder_segment_ids
    if ids is not None:
        check.tensor("decoder_segment_ids", ids, "batch length")
    causal, cap = check.flag("causal", causal), check.factor("attn_logits_soft_cap", attn_logits_soft_cap)
    if not q.size:
        return jnp.zeros((*q.shape[:-1], v.shape[-1]), q.dtype)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array | None) -> jax.Array:
        return _attend(check, options, q, k, v, ids, causal, cap)

    axes = None if options.mesh is None else meshes.axes_from_text(check, options.mesh)
    if axes is None or len(axes.devices) == 1 or blocks.is_gpu():  # the mesh names XLA's devices
        return attend(q, k, v, ids)
    spec = meshes.attention_spec(check, "qkv_partition_spec", options.qkv_partition_spec, 4, axes)
    # Each shard needs the ids of its own rows of `q`, wherever `segment_ids_partition_spec` says they start.
    specs = Specs(axes, (spec, spec, spec, (spec[0], None)), spec)
    return mapped_function(define(attend, _NAME), specs)(q, k, v, ids)


def _attend(
    check: Check,
    config: SplashAttentionConfig,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    ids: jax.Array | None,
    causal: bool,
    soft_cap: float | None,
) -> jax.Array:
    for name, value in vars(config).items():
        if name.startswith("sa_block_"):
            check.count(name, value)
        elif name.endswith("_layout") and value not in _LAYOUTS:
            check.fail(f"`{name}` must be {' or '.join(_LAYOUTS)}, but is {value!r}")
    is_local = config.attentiontype_local_sliding
    window = check.count("slide_window_size", config.slide_window_size, least=0) if is_local else None
    most = round_up(config.sa_block_q, LANES), round_up(config.sa_block_kv, LANES)
    tiles = dataclasses.replace(Tiles.of(q, v, most=most), behind=window, ahead=0 if causal else window)
    rules = TileRules(capped_and_biased(soft_cap), None if ids is None else same_segment(ids, ids))
    return attend_safely(q, k, v, tiles, 1, rules)
