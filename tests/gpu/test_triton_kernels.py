"""Kernels written for Triton, and the faults that the simulator must show in them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from corpus.features import ATOMICS, TRITON, masked_load, masked_store
from gpu.operations import f, i
from gpu.support import assert_close, compiled, kernel_of, repaired, simulated
from jax.experimental import pallas as pl

import torch_pallas as tp
from torch_pallas.backends.gpu.simulation import run_kernel
from torch_pallas.backends.gpu.ttir.ops import Block


def triton_call(body, out_shape, grid, **options):
    params = TRITON.CompilerParams(num_warps=2, num_stages=2)
    return pl.pallas_call(body, out_shape=out_shape, grid=grid, compiler_params=params, **options)


def masked_add(x, y):
    def body(x, y, out):
        offsets = pl.program_id(0) * 128 + jnp.arange(128)
        real = offsets < x.shape[0]
        total = masked_load(x.at[offsets], mask=real, other=1.0) + masked_load(y.at[offsets], mask=real)
        masked_store(out.at[offsets], total, mask=real)

    return triton_call(body, x, (pl.cdiv(len(x), 128),))(x, y)


def test_a_masked_kernel_needs_no_repair_and_keeps_its_options():
    x, y = f(1000), f(1000)
    assert_close(simulated(masked_add, x, y), [x + y])
    kernel = kernel_of(masked_add, x, y)
    assert (kernel.programs, kernel.num_warps, kernel.num_stages, kernel.starts) == (8, 2, 2, (None,))
    assert repaired(masked_add, x, y).rewrites == ()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, dtype) for name in ("add", "max", "min") for dtype in (np.float32, np.int32, np.uint32)),
        *((name, np.int32) for name in ("or", "xor")),
    ],
)
def test_atomics_run_in_parallel_on_an_output_that_starts_as_zeros(name, dtype):
    def histogram(bins, x):
        def body(bins, x, out):
            getattr(ATOMICS, f"atomic_{name}")(out, (bins[...],), x[...], mask=bins[...] != 3)

        block = pl.BlockSpec((32,), lambda step: (step,))
        return triton_call(body, jax.ShapeDtypeStruct((10,), dtype), (4,), in_specs=[block, block])(bins, x)

    bins, x, expected = i(0, 9, 128), i(-50, 50, 128).astype(dtype), np.zeros(10, dtype)
    ufunc = getattr(np, {"add": "add", "max": "maximum", "min": "minimum"}.get(name, f"bitwise_{name}"))
    ufunc.at(expected, bins[bins != 3], x[bins != 3])
    assert_close(simulated(histogram, bins, x), [expected])
    program = repaired(histogram, bins, x)
    assert (kernel_of(histogram, bins, x).programs, program.rewrites) == (4, ())
    pytest.importorskip("triton")
    assert any(instruction in compiled(program).text for instruction in ("atom.global", "red.global"))


def test_a_lock_guards_a_shared_total():
    def total(x):
        def body(x, lock, out):
            jax.lax.while_loop(lambda held: held != 0, lambda _: ATOMICS.atomic_cas(lock, 0, 1), 1)
            out[...] += x[...]
            TRITON.debug_barrier()
            ATOMICS.atomic_xchg(lock, (), 0)

        shapes = [jax.ShapeDtypeStruct((), np.int32), jax.ShapeDtypeStruct((16,), x.dtype)]
        return triton_call(body, shapes, (4,), in_specs=[pl.BlockSpec((None, 16), lambda step: (step, 0))])(x)

    x = f(4, 16)
    assert_close(simulated(total, x), [np.int32(0), x.sum(0)])
    pytest.importorskip("triton")
    assert "cas" in compiled(repaired(total, x)).text


def test_hints_prints_and_assembly_reach_the_compiler(capsys):
    def kernel(starts, x):
        def body(starts, x, out):
            out[...] = TRITON.approx_tanh(x[pl.ds(pl.multiple_of(starts[0], 16), 16)])
            pl.debug_print("start", starts[0])

        return triton_call(body, jax.ShapeDtypeStruct((16,), x.dtype), ())(starts, x)

    starts, x = np.int32([32]), f(64)
    assert_close(simulated(kernel, starts, x), [np.tanh(x[32:48])])
    assert "start 32" in capsys.readouterr().out
    assert "tt.divisibility = dense<[16]>" in kernel_of(kernel, starts, x).text
    pytest.importorskip("triton")
    assembly = compiled(repaired(kernel, starts, x)).text
    assert "tanh.approx.f32" in assembly and "vprintf" in assembly


def scatter_rows(ids, x):
    def body(ids, x, out):
        out[ids[pl.program_id(0)]] = x[pl.program_id(0)]

    return triton_call(body, x, (len(ids),))(ids, x)


def test_programs_that_collide_are_reported_with_the_line():
    x = f(4, 16)
    assert_close(simulated(scatter_rows, np.int32([3, 2, 1, 0]), x), [x[::-1]])
    with pytest.raises(
        tp.KernelError, match=r"One program writes an element of out that another writes"
    ) as caught:
        simulated(scatter_rows, np.int32([3, 1, 1, 0]), x)
    assert caught.value.location.source.startswith("out[ids[")


def test_an_unmasked_store_out_of_bounds_is_reported_with_the_line():
    x = f(4, 16)
    with pytest.warns(tp.KernelWarning, match=r"(?s)it reaches index 7 of dimension 0.*out\[ids\["):
        assert_close(simulated(scatter_rows, np.int32([2, 7, 1, 0]), x), [x[[3, 2, 0, 1]]])


@pytest.mark.parametrize(
    ("limit", "shift", "is_cleared"), [(1000, 0, False), (999, 0, True), (1000, 1, True)]
)
def test_an_output_is_cleared_unless_its_mask_hides_only_the_edge(limit, shift, is_cleared):
    def copy(x):
        def body(x, out):
            rows, columns = pl.program_id(0) * 128 + jnp.arange(128), jnp.arange(8)
            real = (rows[:, None] + shift < limit) & (columns[None, :] < 5)
            at = rows[:, None], columns[None, :]
            masked_store(out.at[at], masked_load(x.at[at], mask=real), mask=real)

        return triton_call(body, x, (8,))(x)

    assert (kernel_of(copy, f(1000, 5)).starts != (None,)) == is_cleared


def test_programs_run_in_a_shuffled_order_that_repeats():
    def tickets(x):
        def body(x, counter, out):
            out[pl.program_id(0)] = ATOMICS.atomic_add(counter, (), 1)

        return triton_call(body, [jax.ShapeDtypeStruct((), x.dtype), x], (len(x),))(x)[1]

    first, second = (simulated(tickets, i(0, 1, 16))[0].tolist() for _ in range(2))
    assert first == second != sorted(first) == list(range(16))


def test_reading_back_a_store_gets_a_barrier_and_the_simulator_misses_it():
    def reverse(x):
        def body(x, out):
            out[:32] = x[:32]
            out[32:] = out[:32][::-1]

        return triton_call(body, x, ())(x)

    x, out = f(64), np.empty(64, np.float32)
    kernel = kernel_of(reverse, x)
    run_kernel(kernel, [x, out])
    np.testing.assert_array_equal(out, np.concatenate([x[:32], x[31::-1]]))
    unordered = Block(kernel.body.args, [op for op in kernel.body.ops if op.name != "gpu.barrier"])
    with pytest.raises(tp.KernelError, match="no barrier"):
        run_kernel(dataclasses.replace(kernel, body=unordered), [x, out])
    pytest.importorskip("triton")
    assert "bar.sync" in compiled(repaired(reverse, x)).text
