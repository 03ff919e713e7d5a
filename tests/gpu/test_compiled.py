"""What Triton makes of a payload, run as PTX, still gives the right result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus.random_kernels import random_kernel
from gpu import ptx, test_guards
from gpu.operations import BF16, OPERATIONS, f
from gpu.support import as_kernel, assert_close, interpreted, repaired
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas.backends.gpu import compiler, simulate, simulation
from torch_pallas.backends.host.launches import kernels_in
from torch_pallas.targets import find_target

pytest.importorskip("triton")

GUARDS = test_guards.BOUNDS | test_guards.HOLES


@pytest.fixture
def executed(monkeypatch):
    def execute(function, *args, target="sm90"):
        chip = find_target(target)
        launch = lambda kernel, arrays, _: ptx.run(compiler.report_on(kernel, chip), kernel.programs, arrays)
        monkeypatch.setattr(simulation, "run_kernel", launch)
        return [np.asarray(y) for y in simulate(repaired(function, *args, target=chip), chip)(*args)]

    return execute


def sums_of_rows_in_a_loop(x):
    def body(x, *outs):
        def step(turn, state):
            sums = [x[:, pl.ds(turn * 384 + start, 128)].sum(1) for start in (0, 128, 256)]
            return (
                jnp.maximum(state[0], sums[0]),
                state[1] / 2 + sums[1],
                state[2] + sums[2],
                state[2] * state[2],
            )

        for out, value in zip(outs, lax.fori_loop(0, 2, step, (jnp.zeros(16),) * 4)):
            out[...] = value

    return pl.pallas_call(body, out_shape=[jax.ShapeDtypeStruct((16,), x.dtype)] * 4)(x)


def quotients_of_negative_positions(x):
    positions = jnp.arange(len(x)) - 512
    return x + positions // 8, x + lax.rem(positions, 16), x + lax.div(positions, -4)


def rows_that_are_not_aligned(x):
    def body(x, out):
        rows, columns = jnp.arange(16), jnp.arange(64)
        out[...] = x[(64 - rows)[:, None] + columns] + x[(rows * 64 + rows)[:, None] + columns]

    return pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct((16, 64), x.dtype))(x)


def product_whose_operand_is_also_summed(x):
    def body(x, product, sums):
        def step(turn, state):
            a, b = x[turn, 0], x[turn, 1]
            return state[0] + jnp.dot(a, b, preferred_element_type=np.float32), state[1] + b.sum(
                0, np.float32
            )

        product[...], sums[...] = lax.fori_loop(0, 4, step, (jnp.zeros((64, 64)), jnp.zeros(64)))

    return pl.pallas_call(body, out_shape=[jax.ShapeDtypeStruct(s, np.float32) for s in ((64, 64), (64,))])(x)


def loop_whose_error_only_its_condition_reads(x):
    step = lambda state: (abs(state[1]).max(), state[1] / 2 + x[::-1] / 99)
    return lax.while_loop(lambda state: state[0] > 0.5, step, (1.0, x))[1]


def whole_quotients(x):
    return jnp.floor(x * x / x), (x * 7 / x).astype(np.int32)


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (sums_of_rows_in_a_loop, f(16, 768)),
        (as_kernel(quotients_of_negative_positions), f(1024)),
        (rows_that_are_not_aligned, f(2048)),
        (as_kernel(loop_whose_error_only_its_condition_reads), f(8, 128)),
        (product_whose_operand_is_also_summed, f(4, 2, 64, 64, dtype=np.float16)),
    ],
)
def test_patterns_that_triton_gets_wrong_are_avoided(function, x, executed):
    assert_close(executed(function, x), interpreted(function, x))


def test_a_quotient_that_is_rounded_is_exact(executed):
    x = np.arange(1, 257, dtype=np.float32)
    assert_close(executed(as_kernel(whole_quotients), x), [x, np.full(256, 7, np.int32)])


@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_a_ragged_product_is_pipelined_on_tensor_cores(target, executed):
    def matmul(a, b):
        def body(a, b, out):
            step = lambda k, total: (
                total
                + jnp.dot(a[:, pl.ds(k * 32, 32)], b[pl.ds(k * 32, 32)], preferred_element_type=np.float32)
            )
            out[...] = lax.fori_loop(0, 5, step, jnp.zeros(out.shape))

        return pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct((50, 48), np.float32))(a, b)

    a, b = f(50, 160, dtype=BF16), f(160, 48, dtype=BF16)
    assert_close(executed(matmul, a, b, target=target), [np.float32(a) @ np.float32(b)])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm80", "sm90"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_every_operation(name, target, executed):
    function, *args = OPERATIONS[name]
    assert_close(executed(as_kernel(function), *args, target=target), jax.jit(function)(*args))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100))
def test_random_kernels(seed, executed):
    kernel = random_kernel(seed)
    assert_close(executed(kernel.fn, *kernel.args), interpreted(kernel.fn, *kernel.args), tolerance=1e-4)


@pytest.mark.parametrize("other_use", ["a sum", "another product"])
def test_a_loop_whose_product_shares_a_load_is_pipelined(other_use, executed):
    """The machine refuses a copy into shared memory that an unfinished product reads."""

    def function(a, b):
        def body(a, b, out, other):
            def step(k, totals):
                left, right = a[:, pl.ds(k * 64, 64)], b[pl.ds(k * 64, 64)]
                more = right.astype(np.float32) if other_use == "a sum" else product(left, right.T)
                return totals[0] + product(left, right), totals[1] + more

            out[...], other[...] = lax.fori_loop(0, 4, step, (jnp.zeros((64, 64)),) * 2)

        return pl.pallas_call(body, out_shape=[jax.ShapeDtypeStruct((64, 64), np.float32)] * 2)(a, b)

    product = lambda a, b: jnp.dot(a, b, preferred_element_type=np.float32)
    a, b = f(64, 256, dtype=BF16), f(256, 64, dtype=BF16)
    blocks = np.float32(b).reshape(4, 64, 64)
    other = (
        blocks.sum(0) if other_use == "a sum" else np.float32(a) @ blocks.transpose(0, 2, 1).reshape(256, 64)
    )
    assert_close(executed(function, a, b), [np.float32(a) @ np.float32(b), other])
    chip = find_target("sm90")
    (kernel,) = kernels_in(repaired(function, a, b, target=chip))
    assert "cp.async" in compiler.report_on(kernel, chip).assembly


@pytest.mark.parametrize(
    ("guards", "mask"),
    [
        (["a length"], "a window"),
        (["a table", "one turn"], None),
        *(pytest.param([name], "causal", marks=pytest.mark.slow) for name in GUARDS),
    ],
)
def test_loops_with_their_branches_taken_out(guards, mask, executed):
    guards, mask, args = (
        [GUARDS[name] for name in guards],
        test_guards.MASKS.get(mask),
        test_guards.arguments(3),
    )
    found = executed(test_guards.function(guards, mask), *args)
    assert_close(found, test_guards.expected(guards, mask, *args), tolerance=1e-2)  # the products are in TF32


def test_a_recurrence_loads_ahead(executed):
    def recurrence(a, x):
        def body(a, x, out):
            def turn(t, h):
                out[t] = h = a[t] * h + x[t]
                return h

            lax.fori_loop(0, len(x), turn, jnp.zeros(128))

        return pl.pallas_call(body, x)(a, x)

    args = f(40, 128) / 4, f(40, 128)
    assert_close(executed(recurrence, *args), interpreted(recurrence, *args))
    (kernel,) = kernels_in(repaired(recurrence, *args))
    assert "gpu.barrier" not in kernel.text
    assert "cp.async" in compiler.report_on(kernel, find_target("sm90")).assembly


def test_a_long_unrolled_body_has_each_access_in_a_loop_that_triton_removes(executed):
    def unrolled(x):
        def body(x, out):
            for row in range(16):
                out[row] = x[row] + x[15 - row] * row + (out[row - 1] if row else 0)

        return pl.pallas_call(body, x)(x)

    x = f(16, 128)
    assert_close(executed(unrolled, x), interpreted(unrolled, x))
    (kernel,) = kernels_in(repaired(unrolled, x))
    assert kernel.text.count("scf.for") == kernel.text.count("tt.load") + kernel.text.count("tt.store")
    assert "bra" not in compiler.report_on(kernel, find_target("sm90")).assembly.split()
