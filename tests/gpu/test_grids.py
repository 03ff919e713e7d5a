"""Which axes run in parallel, and that the result is still that of the steps in order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus.random_kernels import random_kernel
from gpu.operations import f, i
from gpu.support import assert_close, compiled, interpreted, kernel_of, repaired, simulated
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas import targets
from torch_pallas.backends.gpu import building, policy
from torch_pallas.errors import KernelError

ROWS = pl.BlockSpec((8, 20), lambda step, *_: (step, 0))


def like(x, *shape):
    return jax.ShapeDtypeStruct(shape or x.shape, x.dtype)


def disjoint_windows(x):
    def body(x, out):
        rows = pl.ds(pl.program_id(0) * 8, 8)
        out[rows, :] = x[rows, :] * 2

    return pl.pallas_call(body, grid=(4,), out_shape=like(x))(x)


def overlapping_windows(x):
    def body(x, out):
        out[pl.ds(pl.program_id(0) * 6, 8), :] = x[...]

    return pl.pallas_call(body, grid=(4,), in_specs=[ROWS], out_shape=like(x, 26, 20))(x)


def last_write_wins(x):
    def body(x, out):
        out[...] = x[...]

    half = pl.BlockSpec((8, 20), lambda step: (step // 2, 0))
    return pl.pallas_call(body, grid=(4,), in_specs=[ROWS], out_specs=half, out_shape=like(x, 16, 20))(x)


def with_scratch(body, x):
    scratch = [pltpu.VMEM((8, 20), x.dtype)]
    return pl.pallas_call(
        body, grid=(4,), in_specs=[ROWS], out_specs=ROWS, out_shape=like(x), scratch_shapes=scratch
    )(x)


def scratch_filled_in_halves(x):
    def body(x, out, scratch):
        scratch[:, :12], scratch[:, 12:] = x[:, 8:], x[:, :8]
        out[...] = scratch[...]

    return with_scratch(body, x)


def scratch_filled_by_rows(x):
    def body(x, out, scratch):
        @pl.loop(0, 8)
        def _(row):
            scratch[row] = x[7 - row]

        out[...] = scratch[...]

    return with_scratch(body, x)


def scratch_carried_in_part(x):
    def body(x, out, scratch):
        @pl.when(pl.program_id(0) == 0)
        def _():
            scratch[...] = jnp.ones((8, 20))

        scratch[:7] = x[:7]
        out[...] = scratch[...]
        scratch[7] = x[0]

    return with_scratch(body, x)


def state_in_the_padding(x):
    """The block is wider than its array, and each step reads what the last one left past the end."""

    def body(x, out):
        first = pl.program_id(0) == 0
        out[...] = jnp.where(first, 0, out[...][:, ::-1]) + x[...]

    wide = pl.BlockSpec((8, 20), lambda step, again: (again, 0))
    return pl.pallas_call(body, grid=(4, 2), in_specs=[ROWS], out_specs=wide, out_shape=like(x, 16, 3))(x)


def dynamic_grid(x):
    def body(x, _, out):
        out[...] = x[...] + pl.num_programs(0)

    steps = jnp.argmax(x[0]) % 2 + 2
    options = {"in_specs": [ROWS, ROWS], "out_specs": ROWS, "input_output_aliases": {1: 0}}
    return pl.pallas_call(body, grid=(steps,), out_shape=like(x), **options)(x, -x)


def aliased(in_spec, body):
    return lambda x: pl.pallas_call(
        body, grid=(4,), in_specs=[in_spec], out_specs=ROWS, out_shape=like(x), input_output_aliases={0: 0}
    )(x)


def _reads_after_writing(x, out):
    out[:4] = x[4:]
    out[4:7] = x[:3]


def _doubles_a_row(x, out):
    out[3] = x[2] * 2


def padded_elements(x):
    def body(x, out):
        rows = lax.broadcasted_iota(np.int32, (10, 20), 0) + pl.program_id(0) * 8 - 1
        halo = jnp.where((rows >= 0) & (rows < 32), x[...], 0)
        out[...] = halo[2:] - halo[:-2]

    halo = pl.BlockSpec((pl.Element(10, (1, 1)), pl.Element(20)), lambda step: (step * 8, 0))
    return pl.pallas_call(body, grid=(4,), in_specs=[halo], out_specs=ROWS, out_shape=like(x))(x)


def views_of_refs(x):
    def body(x, out):
        inner = x.at[2:6].at[:, ::2]
        out[...] = jnp.zeros((8, 20)) + inner[3, 1]
        out.at[:, 10:][::2] = inner[...]
        out[jnp.arange(3) * 2 + 1, 4] = x[0, :3]

    return pl.pallas_call(body, grid=(4,), in_specs=[ROWS], out_specs=ROWS, out_shape=like(x))(x)


@pytest.mark.parametrize(
    ("function", "programs"),
    [
        (disjoint_windows, 4),
        (overlapping_windows, 1),
        (last_write_wins, 1),
        (scratch_filled_in_halves, 4),
        (scratch_filled_by_rows, 4),
        (scratch_carried_in_part, 1),
        (state_in_the_padding, 2),
        (dynamic_grid, 1024),
        (padded_elements, 4),
        (views_of_refs, 4),
        (aliased(ROWS, _reads_after_writing), 4),
        (aliased(ROWS, _doubles_a_row), 4),
        (aliased(pl.BlockSpec((8, 20), lambda step: (3 - step, 0)), _doubles_a_row), None),
        (lambda x: jax.vmap(jax.vmap(disjoint_windows))(jnp.stack([jnp.stack([x, -x, x * x])] * 2)), 24),
    ],
)
def test_steps_run_at_once_only_where_that_changes_nothing(function, programs):
    x = f(32, 20)
    assert_close(simulated(function, x), interpreted(function, x))
    assert programs in (None, kernel_of(function, x).programs)


def check_random_kernel(seed):
    kernel = random_kernel(seed)
    assert_close(simulated(kernel.fn, *kernel.args), interpreted(kernel.fn, *kernel.args), tolerance=1e-4)


@pytest.mark.parametrize("seed", range(10))
def test_a_random_kernel_matches_the_interpreter(seed):
    check_random_kernel(seed)


CANCELS = pytest.mark.xfail(
    reason="one result, 2e-7, follows a sum that cancels, where the last bit of NumPy's tanh and XLA's differ",
    raises=AssertionError,
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[CANCELS] * (n == 139)) for n in range(10, 300)])
def test_many_more_random_kernels(seed):
    check_random_kernel(seed)


def test_programs_that_fill_the_card_take_turns_when_scratch_would_take_too_much_memory(monkeypatch):
    x = f(32, 20)
    monkeypatch.setattr(building, "_WORKSPACE_BYTES", 8 * 20 * 4)
    monkeypatch.setitem(targets._MULTIPROCESSORS, "sm90", 3)
    assert kernel_of(scratch_filled_in_halves, x).programs == 3
    assert_close(simulated(scratch_filled_in_halves, x), interpreted(scratch_filled_in_halves, x))


def test_an_accumulator_is_set_up_and_finished_outside_its_loop():
    def matmul(a, b):
        def body(a, b, out):
            @pl.when(pl.program_id(0) == 0)
            def _():
                out[...] = jnp.zeros(out.shape)

            out[...] += a[...] @ b[...]

            @pl.when(pl.program_id(0) == 3)
            def _():
                out[...] = jnp.tanh(out[...] / 8)

        specs = [pl.BlockSpec((32, 16), lambda k: (0, k)), pl.BlockSpec((16, 32), lambda k: (k, 0))]
        return pl.pallas_call(body, grid=(4,), in_specs=specs, out_shape=like(a, 32, 32))(a, b)

    a, b = f(32, 64), f(64, 32)
    assert_close(simulated(matmul, a, b), [np.tanh(a @ b / 8)])
    text = kernel_of(matmul, a, b).text
    assert [text.count(name) for name in ("scf.if", "arith.addf", "tt.load", "tt.store")] == [0, 0, 2, 1]


@pytest.mark.parametrize(
    ("runs", "branches"),
    [(lambda i, j: (j < i) & (j > i - 3), 0), (lambda i, j: i > 1, 0), (lambda i, j: (i + j) % 2 == 0, 1)],
)
def test_a_guard_that_one_run_of_turns_passes_becomes_the_bounds_of_the_loop(runs, branches):
    def banded(x):
        def body(x, out):
            row, column = pl.program_id(0), pl.program_id(1)

            @pl.when(column == 0)
            def _():
                out[...] = jnp.ones(out.shape)

            @pl.when(runs(row, column))
            def _():
                out[...] = out[...] / 2 + x[...] * column

        columns = pl.BlockSpec((8, 20), lambda row, column: (column, 0))
        return pl.pallas_call(body, grid=(4, 4), in_specs=[columns], out_specs=ROWS, out_shape=like(x))(x)

    x = f(32, 20)
    assert_close(simulated(banded, x), interpreted(banded, x))
    assert kernel_of(banded, x).text.count("scf.if") == branches


@pytest.mark.parametrize(("restart", "decay", "programs"), [(0, 1, 4), (5, 1, 1), (0, 0.5, 1)])
def test_a_long_sum_over_the_grid_is_shared_among_programs(restart, decay, programs, monkeypatch):
    def total(x):
        def body(x, out, copy):
            @pl.when(pl.program_id(0) == restart)
            def _():
                out[...] = jnp.ones(out.shape)

            old = out[...] if decay == 1 else out[...] * decay
            out[...], copy[...] = old + x[...].sum(0) * pl.program_id(0) / pl.num_programs(0), x[...]

        specs = {"in_specs": [ROWS], "out_specs": [pl.BlockSpec(), ROWS]}
        return pl.pallas_call(body, grid=(8,), out_shape=[like(x, 20), like(x)], **specs)(x)

    x = f(64, 20)
    monkeypatch.setattr(policy, "_LEAST_WORK", 2 * 8 * 20)
    assert_close(simulated(total, x), interpreted(total, x))
    assert kernel_of(total, x).programs == programs


@pytest.mark.parametrize(("rows", "block"), [(1000, 512), (700, 300), (130, 1024)])
def test_a_large_ragged_block_is_shared_among_programs_with_no_copy(rows, block):
    def softmax(x):
        def body(x, out):
            out[...] = jax.nn.softmax(x[...])

        spec = pl.BlockSpec((block, 100), lambda step: (step, 0))
        return pl.pallas_call(
            body, grid=(pl.cdiv(rows, block),), in_specs=[spec], out_specs=spec, out_shape=like(x)
        )(x)

    x = f(rows, 100)
    assert_close(simulated(softmax, x), [jax.nn.softmax(x)])
    (launch,) = repaired(softmax, x).jaxpr.eqns
    assert launch.params["kernel"].programs >= rows // 32


def test_blocks_that_data_places_are_updated_in_order():
    def scatter(ids, x):
        def body(ids, x, _, out):
            out[...] = out[...] * 2 + x[...]

        placed = pl.BlockSpec((8, 20), lambda step, ids: (ids[step], 0))
        layout = pltpu.PrefetchScalarGridSpec(1, grid=(4,), in_specs=[ROWS, placed], out_specs=placed)
        return pl.pallas_call(body, grid_spec=layout, out_shape=like(x), input_output_aliases={2: 0})(
            ids, x, x
        )

    ids, x = i(0, 2, 4), f(32, 20)
    assert_close(simulated(scatter, ids, x), interpreted(scatter, ids, x))
    with pytest.raises(KernelError, match="the blocks of .* is out of bounds: it reaches index 4"):
        simulated(scatter, np.int32([0, 4, 1, 2]), x)


def test_a_loop_that_reads_back_its_stores_is_not_pipelined():
    def recurrence(x):
        def body(x, out):
            out[0] = x[...]

            @pl.loop(0, 3)
            def _(turn):
                out[turn + 1] = out[turn] @ x[...] / 8

        return pl.pallas_call(body, out_shape=like(x, 4, 64, 64))(x)

    x = f(64, 64)
    assert_close(simulated(recurrence, x), interpreted(recurrence, x))
    pytest.importorskip("triton")
    assert "cp.async" not in compiled(repaired(recurrence, x)).text
