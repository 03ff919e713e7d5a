"""Which result `mutates=` stores in the caller's tensor."""

import pickle

import jax.numpy as jnp
import pytest
import torch
from corpus.case import like
from jax.experimental import pallas as pl

import torch_pallas as tp


def filled(*values):
    return [torch.full((8, 128), float(value)) for value in values]


def corners(*tensors):
    return [tensor[0, 0].item() for tensor in tensors]


def step(q, k, v, aliases):
    def body(q, k, v, *outs):
        for out, value in zip(outs, (7 * q[...], k[...] + 1, v[...] + 1)):
            out[...] = value

    return pl.pallas_call(body, (like(q),) * 3, input_output_aliases=dict(aliases))(q, k, v)


@pytest.mark.parametrize("mutates", [("k", "v"), ("v", "k"), {"k": 1, "v": None}])
def test_an_alias_wins_over_position(mutates):
    q, k, v = filled(1, 0, 1)
    out = tp.kernel(step, mutates=mutates)(q, k, v, ((1, 1), (2, 2)))
    assert corners(out, k, v) == [7, 1, 2]


def cell(x, state):
    return jnp.tanh(0.5 * state + x), 0.5 * state + x


def token_shift(x, state):
    return x - state, x + 0


def crossed(k, v):
    return v + 1, k + 1


@pytest.mark.parametrize(
    ("function", "names"), [(cell, ("state",)), (token_shift, ("state",)), (crossed, ("k", "v"))]
)
def test_two_results_that_could_be_the_new_value_are_refused(function, names):
    tensors = filled(3, 2)
    with pytest.raises(tp.KernelError, match=r"(?s)could be `result\[0\]` or `result\[1\]`.*mutates=\{"):
        tp.kernel(function, mutates=names)(*tensors)
    assert corners(*tensors) == [3, 2]


@pytest.mark.parametrize(
    ("function", "key"),
    [(token_shift, 1), (token_shift, -1), (lambda x, state: dict(zip("ab", token_shift(x, state))), "b")],
)
def test_the_user_may_say_which(function, key):
    x, state = filled(3, 2)
    out = tp.kernel(function, mutates={"state": key})(x, state)
    assert corners(out["a"] if key == "b" else out, state) == [1, 3]


def test_the_choice_is_pickled():
    x, state = filled(3, 2)
    out = pickle.loads(pickle.dumps(tp.kernel(token_shift, mutates={"state": 1})))(x, state)
    assert corners(out, state) == [1, 3]


def test_a_pytree_is_found_by_its_structure():
    state, (x,) = dict(zip("mv", filled(1, 2))), filled(10)
    out = tp.kernel(lambda state, x: (x * state["m"], {k: state[k] + x for k in state}), mutates="state")(
        state, x
    )
    assert corners(out, *state.values()) == [10, 11, 12]


@pytest.mark.parametrize(
    ("mutates", "message"),
    [
        ({"k": 0}, "an alias says that `result.1.`"),
        ({"k": 3}, "no such result"),
        ({"k": 1.0}, "not the index or the key"),
    ],
)
def test_a_wrong_choice_is_refused(mutates, message):
    with pytest.raises(tp.KernelError, match=message):
        tp.kernel(step, mutates=mutates)(*filled(1, 0, 1), ((1, 1),))
