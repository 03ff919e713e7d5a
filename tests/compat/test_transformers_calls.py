"""The attention and the mask that transformers gets from us, called as its layers call them."""

import pytest
import torch
from torch.testing import assert_close

import torch_pallas as tp
from torch_pallas.compat import register_with_transformers

transformers = pytest.importorskip("transformers")
Q, K, V = torch.randn(2, 2, 5, 8), *torch.randn(2, 2, 2, 9, 8)
SEEN = (torch.rand(2, 1, 5, 9) < 0.6) | torch.eye(5, 9, dtype=torch.bool)
CAUSAL = torch.ones(5, 9, dtype=torch.bool).tril()


@pytest.fixture(autouse=True)
def registered():
    register_with_transformers()


def attend(mask, q=Q, is_causal_layer=True, **options):
    layer = torch.nn.Module()
    layer.is_causal = is_causal_layer
    return transformers.AttentionInterface()["pallas"](layer, q, K, V, mask, **options)[0].transpose(1, 2)


def plain(seen, q=Q, bias=0):
    return (q @ K.mT * 8**-0.5 + bias).masked_fill(~seen, -torch.inf).softmax(-1) @ V


def mask(**request):
    request = {"batch_size": 2, "q_length": 5, "kv_length": 9, "dtype": torch.float32} | request
    return transformers.AttentionMaskInterface()["pallas"](**request)


def test_with_no_mask_the_layer_says_whether_it_is_causal():
    everything = torch.ones(1, 9, dtype=torch.bool)
    assert_close(attend(None), plain(CAUSAL))
    assert_close(attend(None, is_causal=False, use_cache=True, unknown=None, off=False), plain(everything))
    assert_close(attend(None, is_causal_layer=False), plain(everything))
    assert_close(attend(None, Q[:, :, :1]), plain(everything, Q[:, :, :1]))
    with pytest.raises(tp.UnsupportedError, match="`unknown`"):
        attend(None, unknown=1)


def test_a_mask_of_the_callers_own_and_a_bias():
    bias, least = torch.randn(2, 5, 9), torch.finfo(torch.float32).min
    assert_close(attend(SEEN), plain(SEEN))
    assert_close(attend(SEEN, position_bias=bias), plain(SEEN, bias=bias))
    longer = torch.cat([torch.where(SEEN, 0, least), torch.zeros(2, 1, 5, 2)], -1)
    assert_close(attend(longer), plain(SEEN))


@pytest.mark.parametrize("q_offset, kv_offset", [(4, 0), (torch.tensor(5), 2)])
def test_offsets_and_padding(q_offset, kv_offset):
    padding = torch.arange(10) != torch.tensor([[3], [4]])
    made = mask(q_offset=q_offset, kv_offset=kv_offset, attention_mask=padding)
    found = attend(made)
    assert made.dense is None
    assert_close(found, plain(made == 0))


def test_padding_that_is_shorter_than_a_cache_hides_the_rest():
    made = mask(q_offset=6, kv_offset=2, attention_mask=torch.ones(2, 8, dtype=torch.bool))
    assert_close(attend(made), plain(made == 0))


def test_a_mask_that_was_changed_is_read_as_an_array():
    made = mask()
    made[..., 1] = -torch.inf
    assert_close(attend(made), plain(CAUSAL & (torch.arange(9) != 1)))


def test_a_mask_function_that_cannot_be_traced_is_built():
    with pytest.warns(tp.KernelWarning, match="built as an array"):
        made = mask(mask_function=lambda b, h, q, kv: (kv <= q).flip(0))
    assert not hasattr(made, "pallas_mod")
