"""Models with soft caps, sinks, windows, experts and linear attention, against the same weights run eagerly."""

import copy

import pytest
import torch
from corpus.processes import run_python
from torch.testing import assert_close

from torch_pallas.compat import register_with_transformers

slow = pytest.mark.slow
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
SIZES |= {"tie_word_embeddings": False}  # moving a model to xla unties them
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "gemma2": WINDOWS | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gemma3_text": WINDOWS,
    "gpt_oss": WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": EXPERTS,
    "qwen3_next": EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 16}
    | {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
}


def pair(kind, name=None):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind])
    stock, ours = (
        transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation=way, experts_implementation=way
        )
        for way in ("eager", name or register_with_transformers())
    )
    for parameter in stock.parameters():  # biases start as zeros
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def padded_batch(device="cpu"):
    tokens = torch.randint(3, 64, (2, 20), generator=torch.Generator().manual_seed(0))
    real = torch.arange(20) >= torch.tensor([[7], [0]])
    return {"input_ids": (tokens * real).to(device), "attention_mask": real.long().to(device)}


def loss_and_gradients(model, device="cpu"):
    inputs = padded_batch(device)
    logits = model(**inputs, use_cache=False).logits
    loss = (logits.log_softmax(-1)[..., 5] * inputs["attention_mask"]).mean()
    return torch.cat(
        [x.flatten() for x in (loss, *torch.autograd.grad(loss, list(model.parameters())))]
    ).cpu()


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in ("gpt_oss", "qwen3_next") else slow) for kind in MODELS]
)
def test_the_loss_and_gradients_on_the_cpu(kind):
    stock, ours = pair(kind)
    assert_close(loss_and_gradients(ours), loss_and_gradients(stock), atol=2e-5, rtol=1e-3)


@slow
@pytest.mark.parametrize("kind", MODELS)
def test_the_loss_and_gradients_in_one_xla_graph(kind, xla):
    from torch_xla.debug import metrics

    stock, ours = pair(kind)
    ours.to("xla")
    xla.sync()
    metrics.clear_all()
    assert_close(loss_and_gradients(ours, "xla"), loss_and_gradients(stock), atol=2e-5, rtol=1e-3)
    assert metrics.metric_data("ExecuteTime")[0] == 1


@slow
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_next"])
def test_the_loss_and_gradients_compiled(kind, compiled):
    stock, ours = pair(kind)
    assert_close(loss_and_gradients(compiled(ours)), loss_and_gradients(stock), atol=2e-5, rtol=1e-3)


@slow
@pytest.mark.parametrize("kind", MODELS)
def test_generation(kind, device):
    stock, ours = pair(kind)
    options = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    expected = stock.eval().generate(**padded_batch(), **options)
    found = ours.eval().to(device).generate(**padded_batch(device), **options)
    assert torch.equal(found.sequences.cpu(), expected.sequences)
    assert_close([x.cpu() for x in found.logits], list(expected.logits), atol=1e-4, rtol=1e-4)


def test_only_our_setting_gives_linear_attention_the_kernel():
    for model, is_ours in zip(pair("qwen3_next"), (False, True)):
        with torch.profiler.profile() as profile, torch.no_grad():
            model(**padded_batch())
        assert any("chunk_gated_delta_rule" in event.name for event in profile.events()) == is_ours


@slow
@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_next"])
def test_each_device_of_a_mesh_computes_its_own_shard(kind, xla):
    code = """
        import os, sys, warnings
        os.environ["CPU_NUM_DEVICES"] = "4"
        import numpy, torch, torch_xla, torch_xla.distributed.spmd as xs
        import torch_pallas as tp
        from compat.test_stock_models import loss_and_gradients, pair
        warnings.simplefilter("error", tp.KernelWarning)
        torch_xla.runtime.use_spmd()
        mesh = xs.Mesh(numpy.arange(4), (2, 2), ("data", "model"))
        stock, ours = pair(sys.argv[1], tp.compat.register_with_transformers(mesh=mesh))
        found = loss_and_gradients(ours.to("xla"), "xla")
        torch.testing.assert_close(found, loss_and_gradients(stock), atol=2e-5, rtol=1e-3)
        inputs = torch.ones(2, 256, dtype=torch.long, device="xla")
        step = tp.lower_step(lambda x: ours(x, attention_mask=x > 0).logits, inputs, target="v5e:2x2")
        print(*(payload.text for payload in step.payloads))
    """
    kernels = run_python(code, kind)
    assert "iteration_bounds = array<i64: 1, 2, 1, 1>" in kernels  # one of the batch, and two of four heads
