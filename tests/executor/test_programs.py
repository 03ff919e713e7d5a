"""What the executor's programs are made of: their memory, their loops and their derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from corpus.case import like
from jax.experimental import pallas as pl

import torch_pallas as tp
from torch_pallas import executor
from torch_pallas._private.refs import masked_load, masked_store
from torch_pallas.ir.program import Program


def by_rows(body, x, height=8, out=None):
    rows = pl.BlockSpec((height, x.shape[1]), lambda i: (i, 0))
    shape, spec = (like(x), rows) if out is None else (like(x, *out), pl.BlockSpec(out, lambda i: (0, 0)))
    return pl.pallas_call(body, shape, grid=(pl.cdiv(len(x), height),), in_specs=[rows], out_specs=spec)(x)


def affine(x):
    return by_rows(lambda x, out: out.set(x[...] * 2 + 1), x)


def softmax(x):
    return by_rows(lambda x, out: out.set(jax.nn.softmax(x[...].astype(jnp.float32)).astype(x.dtype)), x)


def column_sums(x):
    def body(x, out):
        pl.when(pl.program_id(0) == 0)(lambda: out.set(jnp.zeros(out.shape, out.dtype)))
        out[...] += x[...].sum(0, keepdims=True)

    return by_rows(body, x, out=(1, x.shape[1]))


def temporary_bytes(function, x):
    """Of the executor's program, and of the native kernel."""
    plain = executor.run_program(Program.trace(lambda x: jax.tree.leaves(function(x)), [x]))
    native = tp.lower(tp.kernel(function), (torch.empty(x.shape, device="meta"),), target="cpu").compile()
    return jax.jit(plain).lower(x).compile().memory_analysis().temp_size_in_bytes, native.temp_bytes


@pytest.mark.parametrize("function", [affine, softmax, column_sums])
@pytest.mark.parametrize("rows", [2**16, 2**16 - 3])
def test_no_array_is_copied(function, rows):
    x = jax.ShapeDtypeStruct((rows, 1024), np.float32)
    assert max(temporary_bytes(function, x)) < 4 * x.size / 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_large_narrow_floats_in_a_loop(dtype, device):
    x = torch.randint(-3, 3, (301, 128), generator=torch.Generator().manual_seed(0)).float()
    kernel = tp.kernel(
        lambda x: by_rows(lambda x, out: out.set(jnp.flip(x[...], 1) - x[...].max(1)[:, None]), x)
    )
    assert torch.equal(kernel(x.to(dtype).to(device)).cpu().float(), x.flip(1) - x.amax(1, keepdim=True))


@pytest.mark.parametrize("for_cpu", [False, True])
def test_a_differentiable_program_keeps_custom_rules_and_ignores_padding(for_cpu):
    halved = jax.custom_vjp(lambda x: pl.reciprocal(x))
    halved.defvjp(lambda x: (pl.reciprocal(x), None), lambda _, g: (g / 2,))

    def function(x):
        return [by_rows(lambda x, out: out.set(halved(x[...] + 1) + x[...] ** 2), x)]

    x = np.arange(40, dtype=np.float32).reshape(10, 4)
    plain = executor.run_program(Program.trace(function, [x]), for_cpu=for_cpu, differentiable=True)
    np.testing.assert_array_equal(jax.grad(lambda x: plain(x)[0].sum())(x), 0.5 + 2 * x)


def test_a_kernel_inside_shard_map():
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:1])
    x = np.arange(128, dtype=np.float32).reshape(32, 4)
    sharded = jax.shard_map(
        column_sums, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"), check_vma=False
    )
    plain = executor.run_program(Program.trace(lambda x: [sharded(x)], [x]))
    assert not plain.calls
    np.testing.assert_array_equal(jax.jit(plain)(x)[0], x.sum(0, keepdims=True))


def test_a_print_that_cannot_reach_the_host_is_reported():
    def body(x, out):
        pl.debug_print("step {}", pl.program_id(0))
        out[...] = x[...]

    x = np.ones((16, 4), np.float32)
    with pytest.warns(tp.KernelWarning, match="test_programs.py.*left out"):
        plain = executor.run_program(Program.trace(lambda x: [by_rows(body, x)], [x]))
    assert "custom_call" not in jax.jit(plain).lower(x).as_text()


def test_a_part_that_is_read_and_then_overwritten_copies_no_array():
    def taken(x):
        def body(x, out, emptied):
            window = pl.ds(pl.program_id(0) * 8, 8)
            rows = emptied[window]
            emptied[window] = jnp.zeros_like(rows)
            out[window] = jnp.tanh(rows)

        return pl.pallas_call(body, [like(x)] * 2, grid=(len(x) // 8,), input_output_aliases={0: 1})(x)

    x = jax.ShapeDtypeStruct((4096, 128), np.float32)
    assert max(temporary_bytes(taken, x)) < 4 * x.size / 8


def test_masked_ramps_are_slices_forward_and_backward():
    @tp.kernel
    def row_sines(x):
        def body(x, out):
            row, columns = pl.program_id(0), jnp.arange(128)
            values = masked_load(x, (row, columns), columns < x.shape[1], 0.0)
            masked_store(out, (row, columns), jnp.sin(values), columns < x.shape[1])

        return pl.pallas_call(body, like(x), grid=(len(x),))(x)

    x = torch.randn(5, 100, requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(row_sines(x).sum(), x)[0], x.cos())
    for backward in (False, True):
        text = tp.lower(row_sines, (x,), target="cpu", backward=backward).stablehlo
        assert "stablehlo.gather" not in text and "stablehlo.scatter" not in text


def test_products_of_bfloat16_into_float32(device):
    @tp.kernel
    def scores(q, k):
        body = lambda q, k, out: out.set(jnp.dot(q[...], k[...].T, preferred_element_type=jnp.float32))
        tile = pl.BlockSpec((None, 16, 32), lambda head, i: (head, i, 0))
        specs = {
            "in_specs": [tile, pl.BlockSpec((None, 32, 32), lambda head, i: (head, 0, 0))],
            "out_specs": tile,
        }
        return pl.pallas_call(body, like(q, dtype=jnp.float32), grid=(2, 2), **specs)(q, k)

    q, k = torch.randn(2, 2, 32, 32).bfloat16()
    torch.testing.assert_close(scores(q.to(device), k.to(device)).cpu(), q.float() @ k.float().mT)
