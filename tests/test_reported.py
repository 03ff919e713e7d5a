"""Each reported kernel is accepted by its target's best judge, and gives torch's values and gradients."""

import contextlib

import jax
import pytest
import torch
from corpus.reported import REPORTED
from judges import judged

import torch_pallas as tp
from torch_pallas.comparison import mismatch

TARGETS = {"tpu": "v5e", "gpu": "sm90"}
PAIRS = [(case, target) for case in REPORTED for target in ("cpu", *map(TARGETS.get, case.families))]


def results_and_gradients(function, case):
    inputs = [x.requires_grad_(case.grad and x.is_floating_point()) for x in case.inputs()]
    result, leaves = function(*inputs), [x for x in inputs if x.requires_grad]
    weights = torch.linspace(-1, 2, result.numel()).view(result.shape)
    return [result.detach(), *(torch.autograd.grad(result, leaves, weights) if leaves else ())]


@pytest.mark.filterwarnings("ignore:(?s).*moved into range")
@pytest.mark.parametrize(("case", "target"), PAIRS, ids=lambda part: getattr(part, "name", part))
def test_matches_torch(case, target):
    if "empty_ref" in case.name and not hasattr(jax, "empty_ref"):
        pytest.skip("this JAX has no empty_ref")
    kernel = tp.kernel(case.fn)
    if target != "cpu":
        judged(tp.lower(kernel, case.inputs(), target=target))
    with contextlib.nullcontext() if target == "cpu" else tp.simulate(target):
        found = results_and_gradients(kernel, case)
    for ours, theirs in zip(found, results_and_gradients(case.reference, case), strict=True):
        assert mismatch(ours, theirs, case.tol) is None
