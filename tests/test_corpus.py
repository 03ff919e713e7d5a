"""Every case, on every device: `pytest tests/test_corpus.py --device cuda` runs them on real hardware."""

import contextlib
import functools

import jax
import pytest
import torch
from corpus.kernels import CASES

import torch_pallas as tp
from torch_pallas.comparison import mismatch

FAMILIES = {"cuda": "gpu", "tpu": "tpu"}


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def results_and_gradients(function, case, device):
    inputs = [tensor.to(device) for tensor in case.inputs()]
    leaves = [tensor.requires_grad_() for tensor in inputs if case.grad and tensor.is_floating_point()]
    results = as_list(function(*inputs))
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(result.shape, generator=generator).to(device) for result in results if leaves]
    grads = torch.autograd.grad(results, leaves, weights) if leaves else []
    return [tensor.detach().cpu() for tensor in (*results, *grads, *inputs)]


@functools.lru_cache(maxsize=1)
def expected(case):
    return results_and_gradients(case.reference, case, "cpu")


@functools.cache
def kernel_of(case):
    return tp.kernel(case.fn)


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_results_gradients_and_untouched_inputs_match_the_reference(case, mode, device, compiled, request):
    if device in FAMILIES and FAMILIES[device] not in case.families:
        pytest.skip(f"{case.name} is not written for {device}")
    kernel = kernel_of(case)
    # A real chip's default matmul precision is below the cases' tolerances.
    on_hardware = request.config.getoption("--device") not in (None, "cpu")
    with jax.default_matmul_precision("highest") if on_hardware else contextlib.nullcontext():
        found = results_and_gradients(kernel if mode == "eager" else compiled(kernel, device), case, device)
    assert [tensor.dtype for tensor in found] == [tensor.dtype for tensor in expected(case)]
    assert [mismatch(*pair, case.tol) for pair in zip(found, expected(case))] == [None] * len(found)
