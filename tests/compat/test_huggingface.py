"""Stock models, with only `attn_implementation` changed, against the same weights with torch's attention."""

import copy
import re
from pathlib import Path

import pytest
import torch
from corpus.processes import run_python
from jax.experimental import pallas as pl
from judges import judged
from torch.testing import assert_close

import torch_pallas as tp
from torch_pallas.compat import register_with_transformers

slow = pytest.mark.slow
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture
def pair():
    """`pair(kind, ...)` is a small model with random weights, and its copy with the one setting changed."""
    transformers = pytest.importorskip("transformers")

    def make(kind="llama", task="ForCausalLM", **options):
        # Weights this large make attention matter to the result.
        options = {**SIZES, **HEADS, "initializer_range": 0.2, "pad_token_id": 0, **options}
        config = transformers.AutoConfig.for_model(kind, **options)
        stock, ours = (
            getattr(transformers, f"AutoModel{task}").from_config(
                copy.deepcopy(config), attn_implementation=name
            )
            for name in ("sdpa", register_with_transformers())
        )
        ours.load_state_dict(stock.state_dict())
        return stock.eval(), ours.eval()

    return make


def batch(padding=None, length=20):
    tokens, mask = torch.randint(3, 64, (2, length)), torch.ones(2, length, dtype=torch.long)
    if padding in ("left", "right"):
        mask[0, slice(7) if padding == "left" else slice(-7, None)] = 0
        return {"input_ids": tokens * mask, "attention_mask": mask}
    if padding == "packed":
        return {"input_ids": tokens, "position_ids": (torch.arange(length) % 12).expand(2, -1)}
    return {"input_ids": tokens}


def on(device, inputs):
    return {name: x.to(device) for name, x in inputs.items()}


def loss_and_gradients(model, inputs):
    loss = model(**inputs, labels=inputs["input_ids"], use_cache=False).loss
    return torch.cat([x.flatten() for x in (loss, *torch.autograd.grad(loss, list(model.parameters())))])


@pytest.mark.parametrize("padding", [None, "left", "right", "packed"])
def test_llama_has_the_stock_loss_and_gradients(pair, padding, device):
    (stock, ours), inputs = pair(), batch(padding)
    found = loss_and_gradients(ours.to(device), on(device, inputs)).cpu()
    assert_close(found, loss_and_gradients(stock, inputs), atol=1e-5, rtol=1e-4)


def test_hundreds_of_packed_sequences_do_not_see_each_other(pair, device):
    stock, ours = pair(num_hidden_layers=1)
    inputs = {"input_ids": torch.randint(3, 64, (1, 514)), "position_ids": torch.arange(514)[None] % 2}
    with torch.no_grad():
        found = ours.to(device)(**on(device, inputs), use_cache=False).logits.cpu()
        assert_close(found, stock(**inputs, use_cache=False).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "padding", "options"),
    [
        ("llama", "left", {}),
        ("llama", None, {}),
        ("llama", "left", {"cache_implementation": "static"}),
        ("llama", None, {"cache_implementation": "static"}),
        ("llama", "left", {"num_beams": 2}),
        ("llama", None, {"prefill_chunk_size": 8}),
        ("mistral", "left", {}),
        ("gpt2", "left", {}),
    ],
)
def test_generation_gives_the_stock_tokens_and_scores(pair, kind, padding, options):
    inputs = batch(padding)
    options |= {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    models = pair(kind, **({"sliding_window": 6} if kind == "mistral" else {}))
    expected, found = (model.generate(**inputs, **options) for model in models)
    assert torch.equal(found.sequences, expected.sequences)
    assert_close(found.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("padding", [None, "right"])
def test_an_encoder_sees_both_ways(pair, padding):
    inputs = batch(padding)
    expected, found = (model(**inputs).last_hidden_state for model in pair("bert", task=""))
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_an_additive_mask_of_the_callers(pair):
    inputs = batch() | {"attention_mask": torch.randn(2, 1, 20, 20)}
    expected, found = (model(**inputs).logits for model in pair())
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


@slow
@pytest.mark.parametrize("padding", [None, "left", "packed"])
def test_llama_compiles_as_one_graph(pair, padding, compiled):
    (stock, ours), inputs = pair(), batch(padding)
    assert_close(
        loss_and_gradients(compiled(ours), inputs), loss_and_gradients(stock, inputs), atol=1e-5, rtol=1e-4
    )


def test_autocast(pair):
    inputs, models = batch("left"), pair(initializer_range=0.05)
    with torch.autocast("cpu", torch.bfloat16):
        expected, found = (model(**inputs).logits for model in models)
    assert_close(found, expected, atol=2e-2, rtol=2e-2)


@slow
def test_llama_on_a_simulated_sm90(pair):
    (stock, ours), inputs = pair(), batch("left")
    with tp.simulate("sm90"):
        found = loss_and_gradients(ours, inputs)
    assert_close(found, loss_and_gradients(stock, inputs), atol=1e-5, rtol=1e-4)


@slow
def test_a_training_step_lowers_with_no_array_of_all_the_scores(xla, pair):
    model = pair()[1].to("xla")
    step = tp.lower_step(loss_and_gradients, model, on("xla", batch("left", length=1024)), target="v5e")
    assert {payload.name for payload in step.payloads} == {"attention", "attention_backward"}
    assert "1024x1024" not in step.stablehlo
    judged(step)


def test_the_example_trains_generates_lowers_and_compiles(xla):
    printed = run_python(Path(__file__).parents[2] / "examples" / "train_llama.py", "--steps", 3)
    losses = [tuple(map(float, pair)) for pair in re.findall(r"stock loss (\S+), Pallas loss (\S+)", printed)]
    assert len(losses) == 3 and all(abs(stock - ours) < 1e-4 for stock, ours in losses)
    assert losses[-1][0] < losses[0][0] - 0.1
    assert "the same tokens" in printed and "2 kernels for v5e" in printed and "compiled by Triton" in printed


def test_prompts_of_nearby_lengths_share_a_program(pair, monkeypatch):
    model, built = pair("mistral", sliding_window=6)[1], []
    original = pl.pallas_call
    monkeypatch.setattr(
        pl, "pallas_call", lambda *args, **kwargs: built.append(1) or original(*args, **kwargs)
    )
    counts = []
    for length in (20, 21, 77):
        model.generate(**batch("left", length), max_new_tokens=3, min_new_tokens=3)
        counts.append(len(built))
    assert counts[0] == counts[2]


@pytest.mark.parametrize("place", ["cpu", pytest.param("v5e", marks=slow), pytest.param("sm90", marks=slow)])
def test_dropout_drops_the_same_weights_in_the_backward(place):
    """With the identity for values, the result is the weights."""
    attend = pytest.importorskip("transformers").AttentionInterface()[register_with_transformers()]
    (q, k), v = torch.randn(2, 1, 2, 128, 128).requires_grad_(), torch.eye(128).expand(1, 2, -1, -1)
    with tp.simulate(place):
        found, other = (
            attend(torch.nn.Module(), q, k, v, None, dropout=0.25)[0].transpose(1, 2) for _ in "12"
        )
        grad = torch.autograd.grad(found.square().sum(), q)
    is_kept = found != 0
    expected = (q @ k.mT / 128**0.5).softmax(-1) * is_kept / 0.75
    assert_close((found, grad), (expected, torch.autograd.grad(expected.square().sum(), q)))
    # Independent between calls, heads, queries and keys.
    for twin in (other != 0, is_kept.flip(1), is_kept.roll(1, 2), is_kept.roll(1, 3)):
        assert abs((is_kept & twin).float().mean() - 0.75**2) < 0.015


@slow
@pytest.mark.parametrize("place", ["v5e", "sm90"])
def test_sinks_in_a_window(place):
    transformers, name = pytest.importorskip("transformers"), register_with_transformers()
    function = transformers.masking_utils.sliding_window_causal_mask_function(9)
    mask = transformers.AttentionMaskInterface()[name](
        batch_size=1, q_length=128, kv_length=128, mask_function=function
    )
    x, sinks, gap = torch.randn(1, 2, 128, 16), torch.randn(2), torch.arange(128)[:, None] - torch.arange(128)
    for is_trained in (False, True):
        scores = (x @ x.mT / 16).masked_fill((gap < 0) | (gap >= 9), -torch.inf)
        column = sinks.requires_grad_(is_trained)[None, :, None, None].expand(1, 2, 128, 1)
        expected = (torch.cat([scores, column], -1).softmax(-1)[..., :-1] @ x).transpose(1, 2)
        with tp.simulate(place):
            found, _ = transformers.AttentionInterface()[name](
                torch.nn.Module(), x, x, x, mask, scaling=1 / 16, s_aux=sinks
            )
        assert_close(found, expected)
    assert_close(
        *(torch.autograd.grad(out.square().sum(), sinks) for out in (found, expected)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("place", ["cpu", pytest.param("v5e", marks=slow)])
@pytest.mark.parametrize("padding", ["left", "packed"])
def test_long_inputs_skip_only_the_tiles_that_are_hidden(pair, padding, place):
    length = 600 if place == "cpu" else 2100
    models, inputs = (
        pair("mistral", sliding_window=200, num_hidden_layers=1, num_attention_heads=2),
        batch(padding, length),
    )
    if padding == "packed":
        inputs["position_ids"] = (torch.arange(length) % (length * 2 // 3)).expand(2, -1)
    with tp.simulate(place), torch.no_grad():
        expected, found = (model(**inputs, use_cache=False).logits[:, 7:] for model in models)
    assert_close(found, expected, atol=1e-4, rtol=1e-4)


@slow
def test_transformers_is_optional():
    code = """
        import sys
        sys.modules["transformers"] = sys.modules["torch_xla"] = None
        import torch_pallas as tp
        from torch_pallas.compat import *
        try:
            register_with_transformers()
        except tp.MissingPackageError as error:
            print(error)
    """
    assert "pip install --upgrade transformers" in run_python(code)
