"""Each of transformers' text models gives what it gives with eager attention, or is refused by name."""

import pytest
import torch
from compat.text_models import NotTiny, eager_model, kinds, logits

import torch_pallas as tp
from torch_pallas.compat import register_with_transformers

transformers = pytest.importorskip("transformers")
# These compute their own attention, leave causality to the mask, or slice it.
QUICK = {("bloom", "CausalLM"), ("mpnet", "MaskedLM"), ("nllb-moe", "Seq2SeqLM"), ("gemma4_text", "CausalLM")}


@pytest.mark.parametrize(
    ("kind", "task"),
    [pytest.param(*pair, marks=() if pair in QUICK else pytest.mark.slow) for pair in kinds()],
)
def test_matches_eager_or_is_refused(kind, task):
    try:
        stock, expected, make = eager_model(kind, task)
    except NotTiny as error:
        assert (kind, task) not in QUICK
        pytest.skip(f"no tiny {kind} runs with eager attention: {error}")
    try:
        ours = make(register_with_transformers())
    except (KeyError, ValueError) as error:  # transformers' own refusal
        assert "pallas" in str(error) and (kind, task) not in QUICK
        return
    ours.load_state_dict(stock.state_dict())
    try:
        found = logits(ours, task)
    except tp.UnsupportedError as error:
        assert "which our attention does not have" in str(error) and (kind, task) not in QUICK
        return
    torch.testing.assert_close(
        found, expected, rtol=0, atol=1e-3 * expected.nan_to_num(0, 0, 0).abs().max(), equal_nan=True
    )


@pytest.mark.parametrize("name", ["sinks", "block_indices", "something_new"])
def test_a_keyword_that_we_do_not_know_is_refused(name):
    attend = transformers.AttentionInterface()[register_with_transformers()]
    with pytest.raises(tp.UnsupportedError, match=f"Module .*`{name}`"):
        attend(torch.nn.Module(), *torch.ones(3, 1, 2, 8, 16), None, **{name: torch.ones(1)})
