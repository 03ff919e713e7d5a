"""An online softmax in pieces keeps its state and its gradients where rows, or pieces of them, are masked."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from fuzz.schedules import interpreted
from jax.experimental import pallas as pl

import torch_pallas as tp
from torch_pallas.ir.program import Program
from torch_pallas.schedule import PartialSums, TileReduction, apply, is_legal

SHIFTS = {
    "plain": lambda x, top: x - top,
    "equal": lambda x, top: x - jnp.where(top == -jnp.inf, 0, top),
    "finite": lambda x, top: x - jnp.where(jnp.isfinite(top), top, 0),
    "halved": lambda x, top: x * 0.5 - top * 0.5,
    "negated": lambda x, top: x + -top,
}


def statistics(x, shift):
    def body(x, peak, mass):
        @pl.when(pl.program_id(0) == 0)
        def _():
            peak[...], mass[...] = jnp.full(peak.shape, -jnp.inf), jnp.zeros(mass.shape)

        top = jnp.maximum(peak[...], x[...].max(1, keepdims=True))
        weights, fade = (jnp.exp(SHIFTS[shift](value[...], top)) for value in (x, peak))
        peak[...], mass[...] = top, mass[...] * fade + weights.sum(1, keepdims=True)

    column, block = jax.ShapeDtypeStruct((len(x), 1), x.dtype), pl.BlockSpec((len(x), 8), lambda k: (0, k))
    return pl.pallas_call(body, [column] * 2, grid=(x.shape[1] // 8,), in_specs=[block])(x)


def masked(has_empty_rows):
    x = np.random.default_rng(0).normal(size=(4, 32)).astype(np.float32)
    x[1, :5], x[2, : 20 * has_empty_rows], x[3, : 32 * has_empty_rows] = -np.inf, -np.inf, -np.inf
    return x


@pytest.mark.parametrize("shift", ["plain", "equal", "finite", "halved"])
@pytest.mark.parametrize("more", [(), (PartialSums(0, 4, 4),)], ids=["alone", "shared out"])
def test_pieces_leave_the_maximum_and_the_sum_as_they_were(shift, more):
    x = masked(shift in ("equal", "finite"))
    program = Program.trace(lambda x: statistics(x, shift), [x])
    (call,) = program.calls
    for op in (TileReduction(0, 1, 2), *more):
        call = apply(call, op)
    found, expected = interpreted(program.rescheduled(lambda _: call), [x]), interpreted(program, [x])
    assert not np.isnan(expected).any()
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_maximum_that_is_negated_and_added_is_not_cut():
    (call,) = Program.trace(lambda x: statistics(x, "negated"), [masked(False)]).calls
    assert not is_legal(call, TileReduction(0, 1, 2))


@pytest.mark.parametrize("shift", ["equal", "finite"])
def test_a_guarded_maximum_has_the_gradient_of_a_log_of_sums(shift):
    @tp.kernel
    def log_of_sums(x):
        peak, mass = statistics(x, shift)
        return peak[:3] + jnp.log(mass[:3])

    x = torch.tensor(masked(True), requires_grad=True)
    expected = torch.autograd.grad(x[:3].logsumexp(1).sum(), x)
    torch.testing.assert_close(torch.autograd.grad(log_of_sums(x).sum(), x), expected)
