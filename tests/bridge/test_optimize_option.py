import operator
import pickle

import jax.numpy as jnp
import pytest
import torch

import torch_pallas as tp
from torch_pallas.bridge.graphs.handles import handle_of
from torch_pallas.bridge.offline.lowered import plan_on
from torch_pallas.targets import find_target


def plans(kernel):
    root, _ = plan_on(kernel, (torch.ones(8, 128),), None, find_target("v5e"), "a test")
    one = (True,)
    steps = [("forward", one), ("backward", one, one), ("pullback", one, one), ("pushforward", one)]
    return [root, *(root.derived(*step) for step in [*steps, ("batched", (0,), 2), ("in_place",)])]


def test_the_option_reaches_derived_programs_and_tells_their_keys_apart():
    for plain, optimized in zip(plans(tp.kernel(jnp.sin)), plans(tp.kernel(jnp.sin, optimize=True))):
        assert (plain.program.optimize, optimized.program.optimize) == (None, True)
        assert plain.cache_key() != optimized.cache_key()
        assert plain._identity() != optimized._identity()
        assert handle_of(plain) != handle_of(optimized)


def test_the_option_survives_pickling():
    assert pickle.loads(pickle.dumps(tp.kernel(operator.neg, optimize=True))).definition.optimize


def test_the_option_is_true_or_false():
    with pytest.raises(tp.KernelError, match="optimize='yes' is not True, False or None"):
        tp.kernel(jnp.sin, optimize="yes")
