"""Serve Hugging Face transformers' attention, experts and linear attention with our kernels."""

import functools
import importlib
from typing import Any

from torch_pallas.compat import meshes
from torch_pallas.compat.huggingface import attention, experts, linear_attention
from torch_pallas.compat.huggingface.shards import Sharding
from torch_pallas.errors import MissingPackageError


def register_with_transformers(
    name: str = "pallas", mesh: Any = None, partition_spec: meshes.Spec | None = None
) -> str:
    """Make `name` an `attn_implementation` and an `experts_implementation`, and return `name`.

        register_with_transformers()
        model = AutoModelForCausalLM.from_pretrained(
            path, attn_implementation="pallas", experts_implementation="pallas"
        )

    The first setting also gives layers of the gated delta rule our kernel, in models that are made after this call.

    Args:
        mesh: as for `tp.sharded`. Each device then computes its own shard.
        partition_spec: how [batch, heads, length, head_dim] is split, over `mesh` or else torch_xla's global mesh. By
            default the axes named "model", "tensor" or "tp" split the heads, and all others the batch.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

        moe = importlib.import_module("transformers.integrations.moe")
    except ImportError as error:
        raise MissingPackageError(
            f"register_with_transformers needs a recent transformers: {error}.",
            remedy="Run `pip install --upgrade transformers`.",
        ) from error
    sharding = Sharding.of(mesh, partition_spec)
    AttentionInterface.register(name, functools.partial(attention.attention, sharding))
    AttentionMaskInterface.register(
        name, functools.partial(attention.mask, masking_utils.eager_mask, masking_utils.causal_mask_function)
    )
    find = masking_utils.find_packed_sequence_indices
    if not isinstance(find, functools.partial):
        vars(masking_utils)[find.__name__] = functools.partial(attention.packed_sequences, find)
    moe.ExpertsInterface.register(name, functools.partial(experts.experts, sharding))
    linear_attention.register(name, sharding)
    return name
