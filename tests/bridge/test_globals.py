"""A value that a kernel's function reads from outside its arguments has one effect, for every shape."""

import importlib
import sys
import types

import jax
import numpy as np
import pytest
import torch
from corpus.small import apply
from jax.experimental import pallas as pl

import torch_pallas as tp

FACTOR, SETTINGS, TABLE = 2.0, types.SimpleNamespace(factor=2.0), {"factor": [2.0]}
MODULE = sys.modules[__name__]


class Settings:
    factor = 2.0


def body(x, out):
    out[...] = x[...] * FACTOR


@jax.jit
def helper(x):
    return x * FACTOR


def scaled(x):
    return x * FACTOR


INSTANCE, INNER = Settings(), tp.kernel(scaled)
set_global = lambda patch: patch.setattr(MODULE, "FACTOR", 3.0)
READERS = {
    "a global": (lambda x: apply(lambda x: x * FACTOR, x), set_global),
    "a body's global": (lambda x: pl.pallas_call(body, x)(x), set_global),
    "a jitted helper's": (lambda x: helper(x), set_global),
    "another kernel's": (lambda x: INNER(x), set_global),
    "a helper": (lambda x: scaled(x), lambda patch: patch.setattr(MODULE, "scaled", lambda x: 3 * x)),
    "an attribute": (lambda x: x * SETTINGS.factor, lambda patch: patch.setattr(SETTINGS, "factor", 3.0)),
    "a class's": (lambda x: x * INSTANCE.factor, lambda patch: patch.setattr(Settings, "factor", 3.0)),
    "an instance's": (
        lambda x: x * INSTANCE.factor,
        lambda patch: patch.setitem(vars(INSTANCE), "factor", 3.0),
    ),
    "an item": (lambda x: x * TABLE["factor"][0], lambda patch: patch.setitem(TABLE, "factor", [3.0])),
}


def factors(kernel, *args):
    return [kernel(torch.ones(rows, 128), *args)[0, 0].item() for rows in (8, 8, 16)]


@pytest.mark.parametrize("name", READERS)
def test_a_change_reaches_old_and_new_shapes(name, monkeypatch):
    function, change = READERS[name]
    kernel = tp.kernel(function)
    assert kernel(torch.ones(8, 128))[0, 0] == 2
    change(monkeypatch)
    assert factors(kernel) == [3] * 3


def test_so_does_a_change_of_a_closure_or_of_an_array():
    factor, array = 2.0, np.ones(1, np.float32)
    kernel = tp.kernel(lambda x: x * factor * array)
    assert factors(kernel) == [2] * 3
    factor = 3.0
    assert factors(kernel) == [3] * 3
    array[0] = 2
    assert factors(kernel) == [6] * 3


def test_so_does_a_global_of_a_function_that_is_passed(monkeypatch):
    kernel = tp.kernel(lambda x, function: function(x))
    assert factors(kernel, scaled) == [2] * 3
    set_global(monkeypatch)
    assert factors(kernel, scaled) == [3] * 3


def test_what_the_function_itself_changes_is_not_traced_again():
    traces = []
    kernel = tp.kernel(lambda x: (traces.append(x.shape), 2 * x)[1])
    assert factors(kernel) + factors(kernel) == [2] * 6
    assert traces == [(8, 128), (16, 128)]


def test_a_compiled_graph_follows_a_change(monkeypatch, compiled):
    kernel, x = tp.kernel(scaled), torch.ones(8, 128)
    graph = compiled(lambda x: kernel(x))
    assert graph(x)[0, 0] == 2
    set_global(monkeypatch)
    assert graph(x)[0, 0] == 3


def test_a_backward_is_that_of_its_forward_or_is_refused(monkeypatch):
    derived, own, x = tp.kernel(scaled), tp.kernel(scaled), torch.ones(8, 128, requires_grad=True)
    own.backward(lambda grad, out, x: grad * FACTOR)
    first, second = derived(x).sum(), own(x).sum()
    set_global(monkeypatch)
    assert torch.autograd.grad(first, x)[0].eq(2).all()
    with pytest.raises(tp.KernelError, match="`FACTOR`, which has changed since its forward"):
        second.backward()
    assert torch.autograd.grad(own(x).sum(), x)[0].eq(3).all()


def test_an_installed_package_is_followed_to_its_settings_and_no_further(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "scaling.py").write_text(
        "import pytest\nFACTOR = 2.0\ndef _factor(): return FACTOR or pytest.main\ndef scale(x): return x * _factor()\n"
    )
    monkeypatch.syspath_prepend(folder)
    scaling = importlib.import_module("scaling")
    kernel = tp.kernel(lambda x: apply(scaling.scale, x))
    assert kernel(torch.ones(1)) == 2
    scaling.FACTOR = 3.0
    assert kernel(torch.ones(1)) == 3 and len(kernel.definition.watch.places) < 20


def test_a_proxy_that_refuses_every_attribute_is_not_asked_for_one():
    class Unbuilt:
        __slots__ = ()

        def __getattr__(self, name):
            raise RuntimeError(f"asked for {name}")

    settings = types.SimpleNamespace(factor=2.0, schema=Unbuilt())
    kernel = tp.kernel(lambda x: apply(lambda v: v * settings.factor if settings.schema else v, x))
    assert kernel(torch.ones(1)) == 2
