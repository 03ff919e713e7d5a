"""`jax.vmap` gives a `while_loop` an array for its condition. Each member of the batch stops by itself."""

import jax
import pytest
import torch
from corpus.case import like
from jax import lax
from jax.experimental import pallas as pl

import torch_pallas as tp


@jax.vmap
def doubled(row, count):
    return lax.while_loop(lambda c: c[1] < count, lambda c: (c[0] * 2, c[1] + 1), (row, 0))[0]


def inside(x, counts):
    return pl.pallas_call(lambda x, counts, out: out.set(doubled(x[...], counts[...])), like(x))(x, counts)


def outside(x, counts):
    return doubled(pl.pallas_call(lambda x, out: out.set(x[...]), like(x))(x), counts)


@pytest.mark.filterwarnings("error::torch_pallas.KernelWarning")
@pytest.mark.parametrize(("function", "target"), [(inside, "cpu"), (inside, "sm90"), (outside, "cpu")])
def test_a_batched_while_and_its_gradient(function, target):
    x, counts = torch.randn(4, 16, requires_grad=True), torch.tensor([2, 0, 3, 1], dtype=torch.int32)
    with tp.simulate(target):
        result = tp.kernel(function)(x, counts)
    factors = 2.0 ** counts[:, None].expand(4, 16)
    assert torch.equal(result, x * factors)
    assert torch.equal(torch.autograd.grad(result.sum(), x)[0], factors)
