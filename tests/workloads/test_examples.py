import re
from pathlib import Path

import pytest
from corpus.processes import run_python
from judges import HAS_LIBTPU, require_libtpu

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("device", ["cpu", pytest.param("xla", marks=pytest.mark.slow)])
def test_paged_decoding_matches_dense_attention_and_copies_no_cache(device):
    if device == "xla":
        pytest.importorskip("torch_xla")
    printed = run_python(EXAMPLES / "paged_decode.py", "--steps", 10, "--device", device)
    assert float(re.search(r"dense attention: (\S+)", printed)[1]) < 1e-4
    require_libtpu()
    size, reused, temporary = map(
        int, re.search(r"(\d+) cache bytes (\d+) .* (\d+) temp", printed, re.S).groups()
    )
    assert reused == size and temporary < size // 100


@pytest.mark.parametrize("layers", [1, pytest.param(6, marks=pytest.mark.slow)])
def test_fine_tuning_tracks_the_stock_model_and_compiles(xla, layers):
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"distilbert/distilgpt2 cannot be downloaded: {error}")
    printed = run_python(EXAMPLES / "finetune_gpt2.py", "--layers", layers, "--steps", 3, "--batch", 1)
    losses = [tuple(map(float, pair)) for pair in re.findall(r"stock loss (\S+), Pallas loss (\S+)", printed)]
    assert len(losses) == 3 and all(abs(stock - ours) < 1e-3 for stock, ours in losses)
    assert losses[-1][0] < losses[0][0] - 0.1
    kernels = re.search(r"lowered for v5e: kernels (.*)", printed)[1]
    assert all(
        name in kernels for name in ("attention_backward", "normalize_backward", "token_losses_backward")
    )
    assert ("compiled by libtpu" if HAS_LIBTPU else "layout passes") in printed


def test_a_helion_kernel_gets_a_derived_backward():
    pytest.importorskip("helion")
    printed = run_python(EXAMPLES / "helion_kernel.py")
    assert "gradients match" in printed and len(re.findall(r"backward for \w+ is \w+_backward", printed)) == 2
