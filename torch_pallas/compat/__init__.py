"""Kernels with the signatures of torch_xla's, torch's and flash-linear-attention's, so that one import changes."""

from torch_pallas.compat.delta_rule import chunk_gated_delta_rule
from torch_pallas.compat.flash import flash_attention
from torch_pallas.compat.flex import flex_attention
from torch_pallas.compat.grouped import GMM, gmm, gmm_backward, tgmm
from torch_pallas.compat.huggingface import register_with_transformers
from torch_pallas.compat.paged import multi_queries_paged_attention, paged_attention
from torch_pallas.compat.quantized import quantized_matmul_int8
from torch_pallas.compat.ragged import ragged_paged_attention
from torch_pallas.compat.splash import SplashAttentionConfig, splash_attention

# Kernels that were stored with cloudpickle look for `_as_declared` and `_call` here.
from torch_pallas.compat.wrapping import (  # noqa: F401
    _as_declared,
    _call,
    jax_import_guard,
    make_kernel_from_pallas,
)

__all__ = [
    "GMM",
    "SplashAttentionConfig",
    "chunk_gated_delta_rule",
    "flash_attention",
    "flex_attention",
    "gmm",
    "gmm_backward",
    "jax_import_guard",
    "make_kernel_from_pallas",
    "multi_queries_paged_attention",
    "paged_attention",
    "quantized_matmul_int8",
    "ragged_paged_attention",
    "register_with_transformers",
    "splash_attention",
    "tgmm",
]
