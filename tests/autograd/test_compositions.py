"""Derived gradients under torch's own transforms."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from corpus.case import like
from corpus.kernels import pinned, rows
from corpus.training import clear_at_first
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torch_pallas as tp
from torch_pallas.autograd import batched
from torch_pallas.ir.program import Program

pytestmark = pytest.mark.filterwarnings("error::torch_pallas.KernelWarning")


@tp.kernel
def norm(x, weight):
    """Its last block is ragged."""

    def body(x, weight, out):
        out[...] = x[...] * lax.rsqrt((x[...] ** 2).mean(1, keepdims=True)) * weight[...]

    specs = {"in_specs": [rows(2, 4), pinned(1, 4)], "out_specs": rows(2, 4)}
    return pl.pallas_call(body, like(x), grid=(3,), **specs)(x, weight)


def torch_norm(x, weight):
    return x * x.square().mean(1, keepdim=True).rsqrt() * weight


@tp.kernel
def product(a, b):
    """It saves its accumulator for the backward, which is three kernels."""

    def body(a, b, out, total):
        clear_at_first(2, total)
        total[...] += a[...] @ b[...]

        @pl.when(pl.program_id(2) == 1)
        def _():
            out[...] = jnp.tanh(total[...])

    maps = (lambda i, j, k: (i, k)), (lambda i, j, k: (k, j)), (lambda i, j, k: (i, j))
    left, right, made = (pl.BlockSpec((2, 2), index_map) for index_map in maps)
    scratch = [pltpu.VMEM((2, 2), a.dtype)]
    return pl.pallas_call(
        body, like(a), grid=(2, 2, 2), in_specs=[left, right], out_specs=made, scratch_shapes=scratch
    )(a, b)


@tp.kernel
def recurrence(x, gate):
    def body(x, gate, out, state):
        clear_at_first(0, state)

        @pl.loop(0, 2)
        def _(t):
            state[...] = jnp.tanh(state[...] * gate[...] + x[pl.ds(t, 1), :])
            out[pl.ds(t, 1), :] = state[...]

    specs = {"in_specs": [rows(2, 4), pinned(1, 4)], "out_specs": rows(2, 4)}
    return pl.pallas_call(body, like(x), grid=(2,), scratch_shapes=[pltpu.VMEM((1, 4), x.dtype)], **specs)(
        x, gate
    )


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.randn(shape, generator=generator, dtype=dtype).requires_grad_() for shape in shapes)


def loss_of(function):
    return lambda x, weight: function(x, weight).sin().sum()


@pytest.mark.parametrize(
    "kernel, shapes",
    [(norm, [(5, 4), (1, 4)]), (product, [(4, 4), (4, 4)]), (recurrence, [(4, 4), (1, 4)])],
    ids=["norm", "product", "recurrence"],
)
def test_gradcheck_and_gradgradcheck(kernel, shapes):
    assert torch.autograd.gradcheck(kernel, leaves(*shapes), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(kernel, leaves(*shapes))


def test_a_third_derivative():
    def third(function):
        x, weight = leaves((5, 4), (1, 4))
        value = loss_of(function)(x, weight)
        for _ in range(3):
            value = torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
        return value

    assert_close(third(norm), third(torch_norm))


def test_the_double_backward_at_a_zero_cotangent():
    """`torch.autograd.functional.jvp` works there, so the guard against padding must not be flat at zero."""
    inputs = leaves((5, 4), (1, 4))
    found, expected = (torch.autograd.functional.jvp(f, inputs, inputs) for f in (norm, torch_norm))
    assert_close(found, expected)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x, w: torch.func.grad(loss_of(f), (0, 1))(x, w),
        lambda f, x, w: torch.func.vjp(f, x, w)[1](x),
        lambda f, x, w: torch.func.jvp(lambda w: f(x, w), (w,), (w.cos(),)),
        lambda f, x, w: torch.func.vmap(f, (2, None))(torch.stack([x, x.cos()], 2), w),
        lambda f, x, w: torch.func.vmap(torch.func.grad(loss_of(f), 1), (0, None))(
            torch.stack([x, x.cos()]), w
        ),
        lambda f, x, w: torch.func.grad(lambda w: torch.func.vmap(f, (None, 0))(x, w).sin().sum())(w[None]),
        lambda f, x, w: torch.func.hessian(loss_of(f), 1)(x, w),
        lambda f, x, w: torch.autograd.grad(checkpoint(loss_of(f), x, w, use_reentrant=False), (x, w)),
    ],
    ids=["grad", "vjp", "jvp", "vmap", "vmap of grad", "grad of vmap", "hessian", "checkpoint"],
)
def test_transforms(transform):
    inputs = leaves((5, 4), (1, 4))
    assert_close(transform(norm, *inputs), transform(torch_norm, *inputs))


def test_residuals_pass_through_a_compiled_graph(device, compiled):
    inputs = leaves((4, 4), (4, 4), dtype=torch.float32)
    expected = torch.autograd.grad(loss_of(lambda a, b: (a @ b).tanh())(*inputs), inputs)
    moved = [tensor.detach().to(device).requires_grad_() for tensor in inputs]
    found = torch.autograd.grad(compiled(loss_of(product), device)(*moved), moved)
    assert_close([grad.cpu() for grad in found], list(expected))


def test_autocast_gives_gradients_in_the_dtypes_of_the_leaves():
    def gradients(function):
        x, matrix, weight = inputs = leaves((5, 4), (4, 4), (1, 4), dtype=torch.float32)
        with torch.autocast("cpu", torch.bfloat16):
            return torch.autograd.grad(loss_of(function)(F.linear(x, matrix), weight.bfloat16()), inputs)

    assert_close(gradients(norm), gradients(torch_norm), atol=0.1, rtol=0.05)


def test_inference_mode_records_nothing():
    inputs = leaves((5, 4), (1, 4))
    with torch.inference_mode():
        found = norm(*inputs)
    assert not found.requires_grad
    assert_close(found, torch_norm(*inputs))


def test_changing_a_saved_tensor_is_caught():
    x, weight = leaves((5, 4), (1, 4))
    doubled = x * 2
    result = norm(doubled, weight)
    doubled.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def first_rows(count, ids, x):
    """Double `count` rows of `x`, named by `ids`, in place."""

    def body(ids, x, out):
        out[...] = x[...] * 2 + pl.num_programs(0)

    row = pl.BlockSpec((1, 4), lambda i, ids: (ids[i], 0))
    spec = pltpu.PrefetchScalarGridSpec(1, (count,), [row], row)
    return [pl.pallas_call(body, like(x), grid_spec=spec, input_output_aliases={1: 0})(ids, x)]


def test_a_batch_is_one_more_grid_axis_even_with_scalar_prefetch_and_a_dynamic_grid():
    shapes = [((), jnp.int32), ((3,), jnp.int32), ((5, 4), jnp.float32)]
    program = batched(Program.trace(first_rows, [jax.ShapeDtypeStruct(*s) for s in shapes]), (0, 0, None), 2)
    assert [call.grid for call in program.calls] == [(2, None)]
    assert not {"while", "scan"} & {eqn.primitive.name for eqn in program.jaxpr.eqns}
    counts, ids, x = torch.tensor([1, 3]).int(), torch.tensor([[4, 0, 1], [2, 0, 3]]).int(), torch.rand(5, 4)
    expected = x.repeat(2, 1, 1)
    expected[0, 4], expected[1, [2, 0, 3]] = x[4] * 2 + 1, x[[2, 0, 3]] * 2 + 3
    assert_close(torch.func.vmap(tp.kernel(first_rows), (0, 0, None))(counts, ids, x)[0], expected)
