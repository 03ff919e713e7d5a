"""Kernels whose refs share memory or change shape, and whose grids are dynamic, pipelined or meshes."""

import jax.numpy as jnp
import pytest
import torch
from corpus.case import like
from corpus.features import ANY, ATOMICS, cores
from corpus.kernels import pinned, rows
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from torch.testing import assert_close

import torch_pallas as tp
from torch_pallas._private.refs import masked_load

# The reference gradient warns, so every gradient here comes from a derived kernel.
pytestmark = pytest.mark.filterwarnings("error::torch_pallas.KernelWarning")
SLOTS = torch.tensor([3, 1, 3, 0, 1, 3], dtype=torch.int32)


def assert_same_gradients(function, reference, *args):
    def results(function):
        leaves = [arg.clone().requires_grad_(arg.is_floating_point()) for arg in args]
        out = function(*leaves)
        weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        return out, torch.autograd.grad(out, [leaf for leaf in leaves if leaf.requires_grad], weights)

    assert_close(results(tp.kernel(function)), results(reference), rtol=1e-4, atol=1e-4)


def by_slots(body, spec, slots, x, state, scratch=()):
    row = pl.BlockSpec((None, 8, 128), lambda i, slots: (i, 0, 0))
    layout = pltpu.PrefetchScalarGridSpec(1, (len(slots),), [row, spec], spec, scratch)
    return pl.pallas_call(body, like(state), grid_spec=layout, input_output_aliases={2: 0})(slots, x, state)


def updated_by_blocks(*args):
    def body(slots, x, state, out):
        out[...] = jnp.tanh(state[...]) * x[...]

    return by_slots(body, pl.BlockSpec((None, 8, 128), lambda i, slots: (slots[i], 0, 0)), *args)


def updated_through_the_input(*args):
    def body(slots, x, state, out, buffer):
        slot = slots[pl.program_id(0)]
        pltpu.sync_copy(out.at[slot], buffer)
        buffer[...] = jnp.tanh(buffer[...]) * x[...]
        pltpu.sync_copy(buffer, state.at[slot])

    return by_slots(body, ANY, *args, [pltpu.VMEM((8, 128), jnp.float32)])


@pytest.mark.parametrize("function", [updated_by_blocks, updated_through_the_input])
def test_a_gradient_follows_what_passes_between_an_aliased_pair(function):
    def reference(slots, x, state):
        state = list(state)
        for slot, row in zip(slots, x):
            state[slot] = state[slot].tanh() * row
        return torch.stack(state)

    x, state = torch.randn(6, 8, 128), torch.randn(4, 8, 128)
    assert_same_gradients(function, reference, SLOTS, x, state)
    found, expected = (
        torch.func.jvp(lambda x, f=f: f(SLOTS, x, state), (x,), (x,))
        for f in (tp.kernel(function), reference)
    )
    assert_close(found, expected)


def test_an_aliased_output_that_is_only_read():
    def squares(x):
        body = lambda _, same, out: out.set(same[...] ** 2)
        return pl.pallas_call(body, [like(x)] * 2, input_output_aliases={0: 0})(x)[1]

    assert_same_gradients(squares, torch.square, torch.randn(8, 128))


def test_of_the_rows_stored_at_one_index_only_the_last_gets_a_gradient():
    def scattered(slots, x):
        def body(slots, x, out):
            out[...] = jnp.zeros(out.shape)
            out[slots[...], :] = x[...]

        return pl.pallas_call(body, like(x, 4, 128))(slots, x)

    reference = lambda slots, x: torch.stack([x[3], x[4], x[0] * 0, x[5]])
    assert_same_gradients(scattered, reference, SLOTS, torch.randn(6, 128))


def test_reshaped_refs():
    def odd_rows(x):
        def body(x, out):
            out.reshape(2, 4, 128)[...] = jnp.sin(x.reshape(2, 8, 128)[:, 1::2, :])

        return pl.pallas_call(
            body, like(x, 16, 128), grid=(2,), in_specs=[rows(16, 128)], out_specs=rows(8, 128)
        )(x)

    assert_same_gradients(odd_rows, lambda x: x[1::2].sin(), torch.randn(32, 128))


def test_an_atomic_maximum():
    def column_maxima(x):
        def body(x, _, out):
            ATOMICS.atomic_max(out, (slice(None),), x[...].max(0))

        specs = {"in_specs": [rows(8, 16), pinned(16)], "out_specs": pinned(16)}
        return pl.pallas_call(body, like(x, 16), grid=(4,), input_output_aliases={1: 0}, **specs)(
            x, jnp.full(16, -jnp.inf)
        )

    assert_same_gradients(column_maxima, lambda x: x.amax(0), torch.randn(32, 16))


def test_a_loop_whose_test_reads_what_it_writes():
    def until_small(x):
        def body(x, out):
            out[...] = x[...]
            halve = lambda _: out.set(jnp.sin(out[...]) / 2)
            lax.while_loop(lambda _: jnp.abs(out[...]).max() > 0.1, halve, None)

        return pl.pallas_call(body, like(x))(x)

    reference = lambda x: reference(x.sin() / 2) if x.abs().max() > 0.1 else x
    assert_same_gradients(until_small, reference, torch.randn(8, 128))


def test_a_solve_keeps_padding_out_of_a_shared_gradient():
    def solved(x, weight):
        def body(x, weight, out):
            out[...] = lax.linalg.triangular_solve(
                x[...] * weight[...], x[...], left_side=True, lower=True, unit_diagonal=True
            )

        block = pl.BlockSpec((2, 4, 4), lambda i: (i, 0, 0))
        return pl.pallas_call(body, like(x), grid=(2,), in_specs=[block, pinned(4, 4)], out_specs=block)(
            x, weight
        )

    reference = lambda x, w: torch.linalg.solve_triangular((x * w).tril(-1) + torch.eye(4), x, upper=False)
    assert_same_gradients(solved, reference, torch.randn(3, 4, 4), torch.randn(4, 4))


@pytest.mark.parametrize("scoped", [False, True])
def test_the_part_of_a_buffer_that_is_never_filled_reaches_no_gradient(scoped):
    def scores(q, k):
        def finish(q, out, buffer):
            out[...] = (q[...] @ buffer[...].T)[:, : out.shape[1]]

        def body(q, k, out, buffer):
            buffer[pl.ds(pl.program_id(0) * 8, 8)] = k[...]
            pl.when(pl.program_id(0) == pl.num_programs(0) - 1)(lambda: finish(q, out, buffer))

        steps, buffer = len(k) // 8, pltpu.VMEM((32, 128), k.dtype)
        kernel = (lambda *refs: pl.run_scoped(lambda own: body(*refs, own), buffer)) if scoped else body
        specs = {"in_specs": [pinned(8, 128), rows(8, 128)], "scratch_shapes": [] if scoped else [buffer]}
        return pl.pallas_call(kernel, like(q, 8, len(k)), grid=(steps,), **specs)(q, k)

    assert_same_gradients(
        scores, lambda q, k: q @ k.T, torch.randn(8, 128), torch.randn(8 if scoped else 16, 128)
    )


def test_a_masked_gather_counts_negative_indices_from_the_end():
    def picked(slots, x):
        def body(slots, x, out):
            out[...] = masked_load(x, (slots[...],), slots[...] != 0, 0.0)

        return pl.pallas_call(body, like(x, len(slots)))(slots, x)

    assert_same_gradients(picked, lambda slots, x: x[slots] * (slots != 0), -SLOTS, torch.randn(4))


def test_a_dynamic_grid_that_an_operand_bounds():
    def log_of_sum(steps, x):
        def body(x, out, total):
            pl.when(pl.program_id(0) == 0)(lambda: total.set(jnp.zeros(total.shape)))
            total[...] += jnp.exp(x[...])
            pl.when(pl.program_id(0) == pl.num_programs(0) - 1)(lambda: out.set(jnp.log(total[...])))

        specs = {"in_specs": [rows(8, 128)], "out_specs": pinned(8, 128)}
        scratch = [pltpu.VMEM((8, 128), x.dtype)]
        return pl.pallas_call(body, like(x, 8, 128), grid=(steps,), scratch_shapes=scratch, **specs)(x)

    reference = lambda steps, x: x.view(5, 8, 128)[:steps].logsumexp(0)
    assert_same_gradients(log_of_sum, reference, torch.tensor(3, dtype=torch.int32), torch.randn(40, 128))


def test_a_dynamic_grid_that_a_table_bounds():
    def chosen_sines(steps, table, x):
        block = pl.BlockSpec((None, 8, 128), lambda i, table: (table[i], 0, 0))
        layout = pltpu.PrefetchScalarGridSpec(1, (steps,), [block, ANY], block)
        body = lambda table, x, _, out: out.set(jnp.sin(x[...]))
        return pl.pallas_call(body, like(x), grid_spec=layout, input_output_aliases={2: 0})(table, x, x * 2)

    reference = lambda steps, table, x: torch.stack([x[0].sin(), x[1] * 2, x[2].sin()])
    steps, table = torch.tensor(2, dtype=torch.int32), torch.tensor([2, 0, 99], dtype=torch.int32)
    assert_same_gradients(chosen_sines, reference, steps, table, torch.randn(3, 8, 128))


def test_a_ragged_pipeline_keeps_padding_out_of_a_shared_gradient():
    def scaled(x, weight):
        def body(x, weight, out):
            step = lambda x, out: out.set(x[...] * weight[...])
            pltpu.emit_pipeline(step, grid=(3,), in_specs=[rows(8, 128)], out_specs=rows(8, 128))(x, out)

        return pl.pallas_call(body, like(x), in_specs=[ANY, pinned(1, 128)], out_specs=ANY)(x, weight)

    assert_same_gradients(scaled, torch.mul, torch.randn(20, 128), torch.randn(1, 128))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(pl, "core_map"), reason="needs pl.core_map")
def test_a_mesh_of_cores_in_every_mode():
    def sines(x):
        def with_refs(refs):
            @pl.core_map(cores(2))
            def _():
                def scoped(buffer):
                    own = pl.ds(lax.axis_index("core") * 8, 8)
                    pltpu.sync_copy(refs[0].at[own], buffer)
                    buffer[...] = jnp.sin(buffer[...])
                    pltpu.sync_copy(buffer, refs[1].at[own])

                pl.run_scoped(scoped, pltpu.VMEM((8, 128), jnp.float32))

        return pl.run_state(with_refs)((x, jnp.zeros_like(x)))[1]

    x, kernel = torch.randn(16, 128), tp.kernel(sines)
    assert_same_gradients(sines, torch.sin, x)
    assert_close(torch.func.jvp(kernel, (x,), (x,))[1], x.cos() * x)
    assert_close(torch.func.vmap(kernel)(torch.stack([x, -x])), torch.stack([x, -x]).sin())
