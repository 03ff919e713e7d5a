"""What runs around compat's kernels, and what they copy."""

import pytest
import torch
from compat.test_dynamic_sizes import CALLS, half, whole
from torch.nn.attention.flex_attention import create_block_mask

import torch_pallas as tp
from torch_pallas import compat
from torch_pallas._private import jaxprs
from torch_pallas.backends.host.steps import Kind, steps_of
from torch_pallas.backends.host.torch_ops import may_be_view


def launches(kernel, args, backward=False):
    """The kinds of the steps of a call on a GPU, but for views."""
    body = jaxprs.opened(tp.lower(kernel, args, target="sm90", backward=backward).module.program.jaxpr)
    steps = steps_of(body, torch.device("cuda"))
    return [step.kind for step in steps if step.kind is not Kind.TORCH or not may_be_view(step.eqns[0])]


@pytest.mark.parametrize(
    "name", ["gmm", "paged_attention", "multi_queries_paged_attention", "ragged_paged_attention"]
)
def test_a_gpu_does_the_index_work_inside_the_kernel(name):
    first = Kind.LAUNCH if name == "paged_attention" else Kind.TORCH  # the parts, or a fill with zeros
    assert launches(getattr(compat, name), CALLS[name](40)) == [first, Kind.LAUNCH]


def test_a_gpu_reads_a_block_mask_as_it_is():
    mask = create_block_mask(lambda b, h, q, kv: q >= kv, None, None, 256, 256, "cpu")
    assert launches(compat.flex_attention, (*[half(1, 2, 256, 64)] * 3, None, mask)) == [Kind.LAUNCH]


@pytest.mark.parametrize("heads", [(2, 64), pytest.param((3, 128), marks=pytest.mark.slow)])
def test_a_tpu_never_copies_the_cache(heads):
    (count, width), tables = heads, (whole(4), whole(4, 2))
    q, pages = half(4, 2 * count, width), 2**15
    calls = {
        compat.paged_attention: (q, *[half(count, pages, 16, width)] * 2, *tables, 2),
        compat.ragged_paged_attention: (q, half(pages, 16, 2 * count, width), *tables, whole(5), whole(1)),
    }
    for kernel, args in calls.items():
        assert tp.lower(kernel, args, target="v5e").estimate().temp_bytes < args[1].nbytes / 100
