"""The names are torch_xla's, and need neither it nor transformers."""

import dataclasses
import inspect
import pickle

import pytest
from torch.nn.attention.flex_attention import flex_attention

from torch_pallas import compat

OTHERS = {"register_with_transformers", "flex_attention", "chunk_gated_delta_rule"}


def parameters(function):
    function = getattr(function, "forward", function)
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", sorted({*compat.__all__} - OTHERS))
def test_parameters_and_defaults_are_torch_xlas(xla, name):
    from torch_xla.experimental import custom_kernel, splash_attention

    theirs = getattr(splash_attention if "splash" in name.lower() else custom_kernel, name)
    assert parameters(getattr(compat, name)) == parameters(theirs)


def test_flex_attention_has_torchs_parameters():
    assert parameters(compat.flex_attention) == parameters(flex_attention)


def test_torch_xlas_splash_config_is_read(xla):
    from torch_xla.experimental.splash_attention import SplashAttentionConfig

    theirs = SplashAttentionConfig(sa_block_q=256, qkv_partition_spec=(("data", "fsdp"), "model", None, None))
    assert dataclasses.asdict(compat.SplashAttentionConfig.from_json(theirs.to_json())) == vars(theirs)


@pytest.mark.parametrize("name", compat.__all__)
def test_each_name_pickles_as_itself(name):
    assert pickle.loads(pickle.dumps(getattr(compat, name))) is getattr(compat, name)
