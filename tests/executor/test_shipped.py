"""The kernels that ship with JAX run unmodified, forward and with their own backward."""

import pytest
import torch
from corpus.shipped import SHIPPED

import torch_pallas as tp
from torch_pallas.comparison import mismatch

# These take a path through the executor that another case takes too.
VARIANTS = ("flash_attention_bf16", "flash_attention_with", "splash_attention_local", "triton_rms_norm")


def marked(case):
    return pytest.param(case, id=case.name, marks=[pytest.mark.slow] * case.name.startswith(VARIANTS))


@pytest.mark.parametrize("case", [marked(case) for case in SHIPPED])
def test_values_and_gradients(case):
    tensors = [tensor.requires_grad_(case.grad and tensor.is_floating_point()) for tensor in case.inputs()]
    found, expected = tp.kernel(case.fn)(*tensors), case.reference(*tensors)
    assert mismatch(found, expected, case.tol) is None
    if case.grad:
        wanted, cotangent = [t for t in tensors if t.requires_grad], expected.detach().cos()
        for pair in zip(*(torch.autograd.grad(result, wanted, cotangent) for result in (found, expected))):
            assert mismatch(*pair, case.tol) is None


def test_paged_attention_runs_inside_torch_xla(xla):
    case = next(case for case in SHIPPED if case.name == "paged_attention")
    found = tp.kernel(case.fn)(*(tensor.to("xla") for tensor in case.inputs()))
    assert mismatch(found, case.reference(*case.inputs()), case.tol) is None
