"""Kernels that run as they were written get no repair, and those that look like them and do not are still right."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from corpus.case import like
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from judges import judged

import torch_pallas as tp

ROWS, COLUMNS = (index.astype(np.int32) for index in np.tril_indices(4))


def triangle_sums(x, order):
    """The schedule of a causal attention: constant tables, and a grid whose size is read from a constant."""
    rows, columns = ROWS[list(order)], COLUMNS[list(order)]

    def body(row, column, x, out):
        pl.when(column[pl.program_id(1)] == 0)(lambda: out.set(jnp.zeros_like(out)))
        out[...] += x[...]

    block = lambda table: pl.BlockSpec((None, 8, 128), lambda h, i, *tables: (h, tables[table][i], 0))
    steps = jnp.asarray(np.array([len(rows)], np.int32))[0]
    return pl.pallas_call(
        body,
        like(x),
        grid_spec=pltpu.PrefetchScalarGridSpec(2, (x.shape[0], steps), [block(1)], block(0)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
    )(rows, columns, x)


@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_constant_table_is_read(is_sorted):
    order = tuple(range(10) if is_sorted else np.argsort(COLUMNS, kind="stable").tolist())
    kernel, x = tp.kernel(triangle_sums), torch.randn(2, 32, 128)
    lowered = tp.lower(kernel, (x, order), target="v5p")
    judged(lowered)
    assert (lowered.rewrites == []) == is_sorted
    with tp.simulate("v5p"):
        torch.testing.assert_close(kernel(x, order), x.view(2, 4, 8, 128).cumsum(1).view(x.shape))


@pytest.mark.parametrize(("when", "is_copied"), [(lambda i, j: j == 1, False), (lambda i, j: i == 0, True)])
def test_an_input_that_each_visit_writes_anew_is_not_copied(when, is_copied):
    def cleared(x):
        def body(x, out):
            @pl.when(when(pl.program_id(0), pl.program_id(1)))
            def _():
                x[:, 128:] = jnp.zeros((8, 128))

            out[...] = x[...]

        specs = [pl.BlockSpec((8, 256), index) for index in (lambda i, j: (0, j), lambda i, j: (i, j))]
        return pl.pallas_call(body, like(x, 16, 512), grid=(2, 2), in_specs=specs[:1], out_specs=specs[1])(x)

    kernel, x = tp.kernel(cleared, optimize=False), torch.randn(8, 512)
    assert bool(tp.lower(kernel, (x,), target="v5e").rewrites) == is_copied
    with tp.simulate("v5e"):
        found = kernel(x)
    assert torch.equal(found, kernel(x))


@pytest.mark.parametrize("target", ["cpu", "v5e", "sm90"])
def test_steps_that_do_not_use_a_block_may_name_one_past_the_end(target):
    @tp.kernel
    def two_lengths(x):
        def body(x, fine, coarse):
            i = pl.program_id(0)
            fine[...] = x[pl.ds(32 * i, 32), :]
            pl.when(i < 2)(lambda: coarse.set(2 * x[pl.ds(64 * i, 64), :]))

        rows = lambda n: pl.BlockSpec((n, 128), lambda i: (i, 0))
        return pl.pallas_call(body, (like(x), like(x)), grid=(4,), out_specs=(rows(32), rows(64)))(x)

    x = torch.randn(128, 128, requires_grad=True)
    with tp.simulate(target):
        fine, coarse = two_lengths(x)
        (fine + coarse).sum().backward()
    assert torch.equal(fine, x) and torch.equal(coarse, 2 * x) and x.grad.eq(3).all()


def with_sinks(q, k, sinks, in_loop):
    def update(q, k, peak, mass, sums):
        scores = q @ k.T
        top = jnp.maximum(peak, scores.max(1, keepdims=True))
        weights, fade = jnp.exp(scores - top), jnp.exp(peak - top)
        return top, fade * mass + weights.sum(1, keepdims=True), fade * sums + weights @ k

    start = lambda sinks: (sinks[...], jnp.ones((16, 1)), jnp.zeros((16, 8)))

    def looped(q, k, sinks, out):
        step = lambda j, state: update(q[...], k[pl.ds(16 * j, 16)], *state)
        _, mass, sums = lax.fori_loop(0, k.shape[0] // 16, step, start(sinks))
        out[...] = sums / mass

    def stepped(q, k, sinks, out, *state):
        pl.when(pl.program_id(1) == 0)(lambda: [ref.set(x) for ref, x in zip(state, start(sinks))] and None)
        for ref, x in zip(state, update(q[...], k[...], *(ref[...] for ref in state))):
            ref[...] = x
        pl.when(pl.program_id(1) == pl.num_programs(1) - 1)(lambda: out.set(state[2][...] / state[1][...]))

    rows = lambda width: pl.BlockSpec((16, width), lambda i, j: (i, 0))
    keys = pl.BlockSpec(k.shape if in_loop else (16, 8), lambda i, j: (j, 0))
    return pl.pallas_call(
        looped if in_loop else stepped,
        like(q),
        grid=(len(q) // 16, 1 if in_loop else len(k) // 16),
        in_specs=[rows(8), keys, rows(1)],
        out_specs=rows(8),
        scratch_shapes=[] if in_loop else [pltpu.VMEM((16, n), jnp.float32) for n in (1, 1, 8)],
    )(q, k, sinks)


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_maximum_that_starts_at_a_sink_gets_the_lean_backward(in_loop):
    kernel, tensors = tp.kernel(with_sinks), [torch.randn(shape) for shape in ((32, 8), (64, 8), (32, 1))]
    tensors[2][:2, 0] = torch.tensor([-torch.inf, 30])
    q, k, sinks = (tensor.requires_grad_() for tensor in tensors)
    expected, weights = torch.cat([q @ k.T, sinks], 1).softmax(1)[:, :-1] @ k, torch.randn(32, 8)
    found = kernel(q, k, sinks, in_loop)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, tensors, weights) for y in (found, expected)), rtol=1e-4, atol=1e-4
    )
    saved = lambda length: sum(
        np.prod(aval.shape)
        for aval in tp.lower(
            kernel,
            (q, torch.empty(length, 8, requires_grad=True), sinks, in_loop),
            target="sm90",
            backward=True,
        ).program.in_avals
    )
    assert saved(128) - saved(64) == 64 * 8  # the keys themselves
