"""Every text model of transformers, at a tiny size."""

import contextlib
import copy
import dataclasses
import re

import torch

SIZES = {
    r"(encoder_|decoder_|src_|tgt_)?vocab_size(_per_layer_input)?": 128,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embedding_size|embed_dim|word_embed_proj_dim|true_hidden_size": 32,
    r"\w*intermediate_size\w*|\w*ffn_dim|d_ff|n_inner|d_inner|hidden_dim|\w*ffn_hidden_size|dff": 32,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers": 2,
    r"num_(encoder_|decoder_)?attention_heads|n_heads?|num_heads|(en|de)coder_attention_heads|num_key_value_heads": 4,
    r"(global_|v_|qk_rope_|qk_nope_)?head_dim|d_kv|d_head|kv_channels|hidden_size_per_layer_input": 8,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|bos_token_id|decoder_start_token_id": 1,
    r"(kv|q)_lora_rank": 16,
    r"rotary_dim": 4,
    r"sliding_window": 5,
    r"pad_token_id": 0,
    r"eos_token_id": 2,
    r"initializer_range|init_std": 0.2,
}
TASKS = {"CAUSAL_LM": "CausalLM", "MASKED_LM": "MaskedLM", "SEQ_TO_SEQ_CAUSAL_LM": "Seq2SeqLM"}
MOST_PARAMETERS = 2 * 10**7


def kinds():
    from transformers.models.auto import modeling_auto

    return [
        (kind, task)
        for key, task in TASKS.items()
        for kind in getattr(modeling_auto, f"MODEL_FOR_{key}_MAPPING_NAMES")
    ]


class NotTiny(Exception):
    """The model cannot be built, or run with eager attention, at these sizes."""


def _tiny(kind):
    from transformers import CONFIG_MAPPING

    config = CONFIG_MAPPING[kind]
    fields = {field.name: field.default for field in dataclasses.fields(config)}
    sizes = {name: size for name in fields for pattern, size in SIZES.items() if re.fullmatch(pattern, name)}
    return config(
        **{name: size for name, size in sizes.items() if fields[name] is not None or "head" in name}
    )


def logits(model, task):
    """Of the real tokens of a batch with no padding, and of one with some."""
    ids = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(0))
    padding = (torch.arange(12) < torch.tensor([[12], [9]])).long()
    more = {"decoder_input_ids": ids} if task == "Seq2SeqLM" else {}
    results = []
    for mask in ({}, {"attention_mask": padding}):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append(model(input_ids=ids, **mask, **more).logits[padding.bool()])
    return torch.cat(results)


@contextlib.contextmanager
def _building():
    try:
        yield
    except Exception as error:
        raise NotTiny(f"{type(error).__name__}: {error}"[:200]) from error


def eager_model(kind, task):
    """Return the model with eager attention, its logits, and what builds it with another implementation."""
    import transformers

    with _building():
        config, auto = _tiny(kind), getattr(transformers, f"AutoModelFor{task}")
        make = lambda way: (
            auto.from_config(copy.deepcopy(config), attn_implementation=way, experts_implementation=way)
            .float()
            .eval()
        )
        with torch.device("meta"):
            assert sum(parameter.numel() for parameter in make("eager").parameters()) < MOST_PARAMETERS, (
                "too large"
            )
        model = make("eager")
        return model, logits(model, task), make
