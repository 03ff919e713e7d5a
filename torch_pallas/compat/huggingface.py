"""Serve the attention of Hugging Face transformers' models with `flash_attention`.

A model gets the very masks that it would get for `"eager"`, so one that slices them or computes its own attention
gives the same results. Only our attention sees through a plain mask, and so never builds its queries by keys.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch
import torch.nn.functional as F

from torch_pallas.compat.blocks import LANES
from torch_pallas.compat.flash import flash_attention
from torch_pallas.errors import MissingPackageError, UnsupportedError

_FEATURES = {
    "softcap": "a soft cap",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "head_mask": "a head mask",
}
# Models pass these to every implementation, and the eager one ignores them or finds them in the mask.
_IGNORED = frozenset(
    """cache_position cu_seq_lens_k cu_seq_lens_q deterministic labels logits_to_keep max_length_k max_length_q
    num_items_in_batch output_hidden_states output_router_logits past_key_values position_embeddings position_ids
    return_dict seq_idx shift_labels sliding_window token_type_ids use_cache""".split()  # noqa: SIM905
)


def register_with_transformers(name: str = "pallas") -> str:
    """Make `attn_implementation=name` run `flash_attention`, and return `name`.

    register_with_transformers()
    model = AutoModelForCausalLM.from_pretrained(path, attn_implementation="pallas")
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
    except ImportError as error:
        raise MissingPackageError(
            f"register_with_transformers needs a recent transformers: {error}.",
            remedy="Run `pip install --upgrade transformers`.",
        ) from error
    AttentionInterface.register(name, _attention)
    plain = masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function
    AttentionMaskInterface.register(name, functools.partial(_mask, masking_utils.eager_mask, *plain))
    return name


class _LazyMask(torch.Tensor):
    """An additive mask, [batch, 1, queries, keys], that is built when anything but its shape or type is asked for."""

    build: Callable[[], torch.Tensor]
    dense: torch.Tensor | None = None
    _FACTS = frozenset(
        {"shape", "ndim", "dtype", "device", "dim", "size", "requires_grad", "is_meta", "layout"}
    )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (
            getattr(function.__self__, "__name__", "")
            if function.__name__ == "__get__"
            else function.__name__
        )
        if name in cls._FACTS:
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = jax.tree.map(lambda x: x._built() if isinstance(x, cls) else x, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _built(self) -> torch.Tensor:
        self.dense = self.build() if self.dense is None else self.dense
        return self.dense


def _mask(eager: Callable[..., Any], causal: object, full: object, **request: Any) -> torch.Tensor:
    """A plain mask also carries `pallas_pattern`: whether it is causal, and which keys are real, or None for all."""
    build = functools.partial(eager, **request | {"allow_is_bidirectional_skip": False})
    function, padding = request.get("mask_function", causal), request.get("attention_mask")
    shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
    offsets = [request.get(name, 0) for name in ("q_offset", "kv_offset")]
    is_plain = function is full or (function is causal and shape[2] == shape[3])
    is_plain = is_plain and all(isinstance(offset, int) and offset == 0 for offset in offsets)
    if not is_plain or not (padding is None or (padding.ndim == 2 and padding.shape[1] == shape[3])):
        return build()
    if torch.compiler.is_compiling():
        mask = build()  # the compiler drops it if nothing else uses it
    else:
        blank = torch.empty((), dtype=request.get("dtype"), device=request.get("device"))
        mask = blank.expand(shape).as_subclass(_LazyMask)
        mask.build = build
    mask.pallas_pattern = function is causal, padding
    return mask


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    **options: object,
) -> tuple[torch.Tensor, None]:
    _refuse_what_would_differ(module, dropout, options)
    (batch, _, q_len, head_dim), kv_len, mask = query.shape, key.shape[2], attention_mask
    scale = head_dim**-0.5 if scaling is None else scaling
    # Rotary embeddings leave queries and keys in float32 under autocast.
    device = query.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    query, key, value = (
        x.to(torch.get_autocast_dtype(device) if is_cast else value.dtype) for x in (query, key, value)
    )
    causal, real, bias = False, None, position_bias
    is_untouched = (
        mask is not None and hasattr(mask, "pallas_pattern") and getattr(mask, "dense", None) is None
    )
    if mask is None:
        causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal) and q_len > 1
    elif is_untouched and mask.shape[2:] == (q_len, kv_len):
        causal, real = mask.pallas_pattern
    else:
        mask = mask[..., :kv_len].reshape(*[1] * (4 - mask.ndim), *mask.shape[:-1], -1)
        if mask.dtype == torch.bool:
            mask = torch.where(mask, query.new_zeros(()), -torch.inf)
        # transformers hides a key with the least finite number.
        mask = mask.masked_fill(mask <= torch.finfo(mask.dtype).min, -torch.inf)
        bias = mask if bias is None else bias + mask
    # A cache grows by one key at a time. In whole blocks, 128 of its lengths share one program.
    extra = -kv_len % LANES if q_len < kv_len else 0
    if extra:
        real = F.pad(
            key.new_ones(batch, kv_len, dtype=torch.bool) if real is None else real.bool(), (0, extra)
        )
        key, value = (F.pad(x, (0, 0, 0, extra)) for x in (key, value))
        bias = None if bias is None else F.pad(bias.expand(*bias.shape[:-1], kv_len), (0, extra))
    ids = (
        (None, None)
        if real is None
        else (real.new_ones(batch, q_len, dtype=torch.bool), real.bool().expand(batch, -1))
    )
    # The kernel scales the bias with the scores, and transformers does not.
    ab = bias if bias is None or scale == 1 else bias.float() / scale
    return flash_attention(query, key, value, causal, *ids, scale, ab=ab).transpose(1, 2).contiguous(), None


def _refuse_what_would_differ(module: torch.nn.Module, dropout: float, options: dict[str, object]) -> None:
    if dropout:
        raise UnsupportedError(
            f"{type(module).__name__} asks for attention dropout of {dropout}, which flash_attention does not have.",
            remedy="Set the config's attention dropout to 0, or call model.eval().",
        )
    for name, value in options.items():
        if name not in _IGNORED and value is not None and value is not False:
            what = f"asks for {_FEATURES[name]} (`{name}`)" if name in _FEATURES else f"passes `{name}`"
            raise UnsupportedError(
                f"{type(module).__name__} {what}, which flash_attention does not have.",
                remedy='Use attn_implementation="eager" for this model.',
            )
