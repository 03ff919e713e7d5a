"""Derived kernels against the reference gradient, on seeded random bodies, grids and index maps."""

import pytest
import torch
from corpus.random_kernels import random_kernel

import torch_pallas as tp
from torch_pallas.autograd.derived import derivation, replay

pytestmark = pytest.mark.filterwarnings("error::torch_pallas.KernelWarning")


def seeds(quick, slow):
    return pytest.mark.parametrize("seed", [*quick, *(pytest.param(s, marks=pytest.mark.slow) for s in slow)])


def kernel_and_inputs(seed):
    made = random_kernel(seed)
    return tp.kernel(made.fn), [torch.from_numpy(array) for array in made.args]


@seeds(range(8), range(8, 40))
def test_the_derived_backward_agrees_with_the_reference_gradient(seed, monkeypatch):
    if seed % 2:
        # With next to no room, loops are run again in stretches and grids are cut into stripes.
        monkeypatch.setattr(replay, "STACK_BYTES", 9000)
        monkeypatch.setattr(derivation, "_SMALL", 1)
    tp.check_backward(*kernel_and_inputs(seed), tolerance=1e-9)


@seeds(range(100, 102), range(102, 110))
def test_the_tangent_kernel_is_the_transpose_of_the_backward(seed):
    kernel, (table, *inputs) = kernel_and_inputs(seed)
    torch.manual_seed(seed)
    function, tangents = lambda *inputs: kernel(table, *inputs), tuple(map(torch.randn_like, inputs))
    results, changes = torch.func.jvp(function, tuple(inputs), tangents)
    weights = type(results)(map(torch.randn_like, results))
    grads = torch.func.vjp(function, *inputs)[1](weights)
    inner = lambda left, right: sum((a * b).sum() for a, b in zip(left, right, strict=True))
    torch.testing.assert_close(inner(changes, weights), inner(tangents, grads))


@seeds(range(201, 203), range(203, 212))
def test_a_batch_gives_what_its_members_give(seed):
    kernel, inputs = kernel_and_inputs(seed)
    axes = [0 if (seed >> n) % 2 or n == 1 else None for n in range(len(inputs))]
    second = [x if axis is None else x.flip(-1) for x, axis in zip(inputs, axes)]
    stacked = [a if axis is None else torch.stack([a, b]) for a, b, axis in zip(inputs, second, axes)]
    expected = [torch.stack(pair) for pair in zip(kernel(*inputs), kernel(*second))]
    torch.testing.assert_close(list(torch.func.vmap(kernel, tuple(axes))(*stacked)), expected)
