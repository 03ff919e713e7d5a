import pytest
import torch
from compat.support import cases, check, check_compiled, ints
from judges import judged
from torch.testing import assert_close

import torch_pallas as tp
from torch_pallas.compat import GMM, gmm, gmm_backward, tgmm


def membership(sizes, rows, offset, count):
    """[count, rows]: whether each row belongs to each group."""
    ends, row = sizes.cumsum(0)[:, None], torch.arange(rows)
    return ((row < ends) & (row >= ends - sizes[:, None]))[int(offset or 0) :][:count].float()


def plain_gmm(lhs, rhs, group_sizes, tiling=None, group_offset=None, transpose_rhs=False):
    groups = membership(group_sizes, len(lhs), group_offset, len(rhs))
    return torch.einsum("gm,mk,gkn->mn", groups, lhs.float(), (rhs.mT if transpose_rhs else rhs).float()).to(
        lhs.dtype
    )


def plain_tgmm(lhs, rhs, group_sizes, tiling=None, group_offset=None, num_actual_groups=None):
    groups = membership(group_sizes, len(rhs), group_offset, num_actual_groups)
    return torch.einsum("gm,km,mn->gkn", groups, lhs.float(), rhs.float()).to(lhs.dtype)


def call(lhs, rhs, sizes, dtype=torch.float32, **options):
    kernel, plain = (gmm, plain_gmm) if len(rhs) == 3 else (tgmm, plain_tgmm)
    return (
        kernel,
        plain,
        (torch.randn(lhs, dtype=dtype), torch.randn(rhs, dtype=dtype), torch.as_tensor(sizes)),
        options,
    )


CASES = {
    "empty groups and spare rows": lambda: call((150, 40), (4, 40, 24), ints(0, 100, 0, 37)),
    "ragged tiles": lambda: call((300, 200), (3, 200, 130), [130, 1, 169], tiling=(128, 128, 128)),
    "odd tiles": lambda: call((50, 40), (2, 40, 24), [13, 37], tiling=[12, 16, 10]),
    "transposed": lambda: call((64, 40), (2, 24, 40), ints(60, 4), torch.bfloat16, transpose_rhs=True),
    "some of the groups": lambda: call(
        (64, 40), (2, 40, 24), ints(9, 20, 30, 5), group_offset=torch.tensor(1)
    ),
    "many groups": lambda: call((90, 16), (19, 16, 8), ints(*[0, 3, 9, 1] * 5), group_offset=1),
    "no rows in any group": lambda: call((16, 8), (2, 8, 8), ints(0, 0)),
    "float16": lambda: call((20, 16), (2, 16, 8), ints(3, 17), torch.float16),
    "tgmm": lambda: call((40, 150), (150, 24), ints(0, 100, 0, 37)),
    "tgmm of some groups": lambda: call(
        (40, 64), (64, 24), ints(9, 20, 30, 5), torch.bfloat16, group_offset=ints(2), num_actual_groups=2
    ),
}


@cases(CASES, quick=[("empty groups and spare rows", "cpu")])
def test_it_matches_torch(case, place):
    check(*case(), place)


def test_a_tpu_takes_the_int64_sizes_that_bincount_gives():
    sizes = torch.bincount(torch.tensor([0, 2, 2, 2]))
    judged(tp.lower(gmm, (torch.ones(4, 8), torch.ones(3, 8, 8), sizes), target="v5e"))


@pytest.mark.slow
def test_it_compiles(device):
    check_compiled(*CASES["transposed"](), device)


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_autograd_function_and_its_backward(device, is_compiled, compiled):
    lhs, rhs, sizes = call((20, 16), (3, 16, 8), ints(3, 0, 17))[2]
    grad, out = torch.randn(20, 8), plain_gmm(lhs.requires_grad_(), rhs.requires_grad_(), sizes)
    expected = torch.autograd.grad(out, (lhs, rhs), grad)
    lhs, rhs, sizes, grad = (x.to(device) for x in (lhs, rhs, sizes, grad))
    apply = compiled(lambda *args: GMM.apply(*args), device) if is_compiled else GMM.apply
    ours = apply(lhs, rhs, sizes)
    assert_close(ours, out, check_device=False)
    assert_close(torch.autograd.grad(ours, (lhs, rhs), grad), expected, check_device=False)
    assert_close(gmm_backward(grad, lhs, rhs, sizes), expected, check_device=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rhs": torch.ones(2, 5, 8)}, r"`rhs` must have shape \[matrices, k=4, n\], but has \[2, 5, 8\]"),
        ({"group_sizes": torch.ones(2)}, "`group_sizes` must be int32 or int64, but is torch.float32"),
        ({"group_sizes": ints(8)}, "`rhs` has 2 groups from group 0 on, but `group_sizes` has 1"),
        ({"group_offset": 1}, "from group 1 on"),
        ({"tiling": (8, 8)}, "three integers"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(tp.KernelError, match=message):
        gmm(**{"lhs": torch.ones(8, 4), "rhs": torch.ones(2, 4, 8), "group_sizes": ints(4, 4), **changes})
