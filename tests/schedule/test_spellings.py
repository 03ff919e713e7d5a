"""One total over the grid, spelled several ways. Each target sees the same reduction in all of them."""

import jax.numpy as jnp
import pytest
import torch
from corpus.case import like
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp


def over_rows(body, rows=8, height=1, **options):
    def totals(x):
        block, whole = (
            pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0)),
            pl.BlockSpec((height, x.shape[1]), lambda i: (0, 0)),
        )
        return pl.pallas_call(
            body,
            like(x, height, x.shape[1]),
            grid=(len(x) // rows,),
            in_specs=[block],
            out_specs=whole,
            **options,
        )(x)

    return totals


def clear(out):
    out[...] = jnp.zeros_like(out)


def clear_first(out):
    pl.when(pl.program_id(0) == 0)(lambda: clear(out))


def term(x):
    return x[...].sum(0, keepdims=True)


def added(x, out):
    clear_first(out)
    out[...] += term(x)


def subtracted(x, out):
    clear_first(out)
    out[...] -= term(x)


def added_twice(x, out):
    added(x, out)
    out[...] += (x[...] ** 2).sum(0, keepdims=True)


def added_by_halves(x, out):
    clear_first(out)
    out[:, :128] += term(x)[:, :128]
    out[:, 128:] += term(x)[:, 128:]


def cleared_by_cond(x, out):
    lax.cond(pl.program_id(0) > 0, lambda: None, lambda: clear(out))
    out[...] += term(x)


def selected(x, out):
    out[...] = jnp.where(pl.program_id(0) == 0, term(x), out[...] + term(x))


def greatest(x, out):
    pl.when(pl.program_id(0) == 0)(lambda: out.set(jnp.full_like(out, -jnp.inf)))
    out[...] = jnp.maximum(out[...], x[...].max(0, keepdims=True))


def averaged(x, out):
    added(x, out)
    pl.when(pl.program_id(0) == pl.num_programs(0) - 1)(lambda: out.set(out[...] / (8 * pl.num_programs(0))))


def log_of_sums(x, out, peak, mass):
    @pl.when(pl.program_id(0) == 0)
    def _():
        peak[...], mass[...] = jnp.full_like(peak, -jnp.inf), jnp.zeros_like(mass)

    top = jnp.maximum(peak[...], x[...].max(0, keepdims=True))
    mass[...] = mass[...] * jnp.exp(peak[...] - top) + jnp.exp(x[...] - top).sum(0, keepdims=True)
    peak[...] = top
    pl.when(pl.program_id(0) == pl.num_programs(0) - 1)(lambda: out.set(peak[...] + jnp.log(mass[...])))


SPELLINGS = {
    added: lambda x: x.sum(0),
    subtracted: lambda x: -x.sum(0),
    added_twice: lambda x: (x + x**2).sum(0),
    added_by_halves: lambda x: x.sum(0),
    cleared_by_cond: lambda x: x.sum(0),
    selected: lambda x: x.sum(0),
    greatest: lambda x: x.amax(0),
    averaged: lambda x: x.mean(0),
    log_of_sums: lambda x: x.logsumexp(0),
}


@pytest.mark.parametrize("body", SPELLINGS, ids=lambda body: body.__name__)
def test_it_is_a_reduction_everywhere(body):
    scratch = [pltpu.VMEM((1, 256), jnp.float32)] * 2 * (body is log_of_sums)
    params = pltpu.CompilerParams(dimension_semantics=("arbitrary",))
    kernel = tp.kernel(over_rows(body, scratch_shapes=scratch, compiler_params=params), optimize=True)
    x, large = torch.randn(2048, 256), torch.empty(65536, 256, device="meta")
    for target in "cpu", "sm90", "v5e":
        with tp.simulate(target):
            torch.testing.assert_close(kernel(x)[0], SPELLINGS[body](x), rtol=1e-4, atol=1e-3)
    on_gpu = tp.lower(kernel, (large,), target="sm90")
    assert on_gpu.payloads[0].options["grid"][0] >= 64
    assert "axis 0 (8192 steps) is a reduction" in str(on_gpu) and ". added up" in str(on_gpu)
    assert tp.lower(kernel, (large,), target="v5e").estimate().seconds < 2 * large.nbytes / 820e9


@pytest.mark.parametrize("filler", [-torch.inf, -1e30, 0.0])
def test_runs_of_an_online_softmax_may_be_masked_in_full(filler):
    kernel = tp.kernel(over_rows(log_of_sums, scratch_shapes=[pltpu.VMEM((1, 256), jnp.float32)] * 2))
    x = torch.randn(2048, 256)
    x[8:], x[:, 0] = filler, -1e30
    with tp.simulate("sm90"):
        torch.testing.assert_close(kernel(x)[0], x.logsumexp(0))


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-2)


def test_strided_view_of_a_strided_view():
    def body(x, out):
        out[...] = x.at[pl.ds(0, 8, 2)][pl.ds(0, 4, 2), :]

    x = torch.randn(16, 128)
    close(tp.kernel(lambda x: pl.pallas_call(body, like(x, 4, 128))(x))(x), x[::4])


def test_merged_sum_over_a_prime_number_of_steps():
    x = torch.randn(8 * 509, 512)
    with tp.simulate("v5e"):
        close(tp.kernel(over_rows(added), optimize=True)(x), x.sum(0, keepdim=True))


def test_first_step_branch_after_the_update():
    def body(x, out):
        out[...] = jnp.where(pl.program_id(0) == 0, x[...], out[...] + x[...])

        @pl.when(pl.program_id(0) == 0)
        def _():
            out[...] *= 3

    x = torch.randn(32, 128)
    close(tp.kernel(over_rows(body, height=8))(x), x.view(4, 8, 128).sum(0) + 2 * x[:8])


def test_gradient_of_a_row_made_from_the_row_before():
    def body(x, out):
        out[0, :] = x[0, :]

        @pl.loop(1, 4)
        def _(i):
            out[i, :] = out[i - 1, :] + x[i, :]

    x = torch.randn(4, 128, requires_grad=True)
    y = tp.kernel(lambda x: pl.pallas_call(body, like(x))(x))(x)
    close(*(torch.autograd.grad(value.sum(), x)[0] for value in (y, x.cumsum(0))))


def test_runs_of_an_online_softmax_are_joined_at_its_own_rate():
    def body(x, out, peak, mass):
        pl.when(pl.program_id(0) == 0)(lambda: (peak.set(jnp.full_like(peak, -1e9)), clear(mass))[1])
        top = jnp.maximum(peak[...], x[...].max(0, keepdims=True))
        terms = jnp.exp(3 * (x[...] - top)).sum(0, keepdims=True)
        mass[...], peak[...] = mass[...] * jnp.exp(3 * (peak[...] - top)) + terms, top
        pl.when(pl.program_id(0) == pl.num_programs(0) - 1)(
            lambda: out.set(3 * peak[...] + jnp.log(mass[...]))
        )

    kernel, x = (
        tp.kernel(over_rows(body, scratch_shapes=[pltpu.VMEM((1, 256), jnp.float32)] * 2)),
        torch.randn(2048, 256),
    )
    assert "1. added up" in str(tp.lower(kernel, (x,), target="sm90"))
    with tp.simulate("sm90"):
        close(kernel(x)[0], (3 * x).logsumexp(0))
