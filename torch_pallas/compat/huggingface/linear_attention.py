"""Give the gated delta rule of Qwen3-Next and its relatives our kernel.

transformers has no registry for it, so each of these models' modules is patched when it is imported. The patches act
only in a model whose `attn_implementation` is one of ours.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from torch_pallas._private.patches import once_imported
from torch_pallas.compat.delta_rule import chunk_gated_delta_rule
from torch_pallas.compat.huggingface.shards import Sharding, in_compute_dtype, shared_length

_MODELS = "qwen3_next qwen3_5 qwen3_5_moe qwen4 qwen4_moe qwen4_exp olmo_hybrid lara_mini"
_SHARDINGS: dict[str, Sharding] = {}  # by the name of the implementation


def register(name: str, sharding: Sharding) -> None:
    for model in () if _SHARDINGS else _MODELS.split():
        module = f"transformers.models.{model}.modeling_{model}"
        once_imported(module, functools.partial(_patch, module))
    _SHARDINGS[name] = sharding


def _patch(name: str) -> None:
    members = vars(sys.modules[name])
    for layer in [member for key, member in members.items() if key.endswith("GatedDeltaNet")]:
        layer.__init__, layer.forward = _keeping_config(layer.__init__), _naming_implementation(layer.forward)
    members["torch_chunk_gated_delta_rule"] = _rule(members["torch_chunk_gated_delta_rule"])
    if "create_recurrent_attention_mask" in members:
        members["create_recurrent_attention_mask"] = _unread(members["create_recurrent_attention_mask"])


def _keeping_config(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def init(self: torch.nn.Module, config: Any, *args: Any, **kwargs: Any) -> None:
        original(self, config, *args, **kwargs)
        self.config = config

    return init


def _naming_implementation(original: Callable[..., Any]) -> Callable[..., Any]:
    """The layer hands its keywords on to the rule."""

    @functools.wraps(original)
    def forward(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        name = getattr(getattr(self, "config", None), "_attn_implementation", None)
        return original(
            self, *args, **kwargs, **({"pallas_implementation": name} if name in _SHARDINGS else {})
        )

    return forward


def _unread(original: Callable[..., Any]) -> Callable[..., Any]:
    """transformers asks whether any token is padding, which would cut torch_xla's graph."""

    @functools.wraps(original)
    def create(
        config: Any, inputs_embeds: torch.Tensor, attention_mask: Any, *args: Any, **kwargs: Any
    ) -> Any:
        length, is_ours = inputs_embeds.shape[1], config._attn_implementation in _SHARDINGS
        if is_ours and attention_mask is not None and attention_mask.ndim == 2 and length > 1:
            return attention_mask[:, -length:]
        return original(config, inputs_embeds, attention_mask, *args, **kwargs)

    return create


def _rule(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def rule(*args: Any, pallas_implementation: str | None = None, **kwargs: Any) -> Any:
        if pallas_implementation is None:
            return original(*args, **kwargs)
        return _on_kernel(_SHARDINGS[pallas_implementation], *args, **kwargs)

    return rule


def _on_kernel(
    sharding: Sharding,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    **_: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    length = query.shape[1]
    extra = shared_length(length) - length
    q, k, v = (in_compute_dtype(x, value.dtype) for x in (query, key, value))
    # A token of zeros leaves the state as it is.
    grown = lambda x: F.pad(x, (*[0, 0] * (x.ndim - 2), 0, extra)) if extra else x
    arguments = {"q": grown(q), "k": grown(k), "v": grown(v), "g": grown(g), "beta": grown(beta)}
    layouts = "b.h. b.h. b.h. b.h b.h bh.. - -> b.h. " + ("bh.." if output_final_state else "-")
    out, state = sharding.call(
        chunk_gated_delta_rule,
        layouts if cu_seqlens is None else layouts.replace("b", "."),
        arguments | {"initial_state": initial_state, "cu_seqlens": cu_seqlens},
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
    )
    return out[:, :length].to(query.dtype), state
