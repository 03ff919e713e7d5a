import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from corpus.kernels import CASES
from corpus.processes import run_python
from corpus.small import apply
from jax.experimental import pallas as pl
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import torch_pallas as tp


@dataclasses.dataclass(frozen=True)
class Config:
    scale: float
    shift: int = 0


def scaled(x, scale=2.0):
    return apply(lambda v: jnp.sin(v) * scale, x)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_the_op_passes_opcheck(requires_grad):
    x = torch.randn(8, 128, requires_grad=requires_grad)
    kernel = tp.kernel(name="tests::scaled")(scaled)
    graph = make_fx(lambda x: kernel(x, 3.0))(x.detach()).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.tests.scaled.default)
    assert set(torch.library.opcheck(node.target, ([x], node.args[1])).values()) == {"SUCCESS"}


def test_the_in_place_op_passes_opcheck(compiled):
    kernel = tp.kernel(lambda x, y: (x + y, y * 2), name="tests::added", mutates={"x": 0})
    graphs, x, y = [], torch.ones(4), torch.ones(4)
    compiled(kernel, backend=lambda graph, inputs: graphs.append(graph) or graph)(x, y)
    (node,) = graphs[0].graph.find_nodes(op="call_function", target=torch.ops.tests.added.in_place)
    report = torch.library.opcheck(node.target, ([x, torch.empty(4)], [y], node.args[2]))
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("dynamic", [None, True])
def test_first_call_and_further_shapes_forward_and_backward(device, dynamic, compiled):
    kernel = tp.kernel(scaled)
    function = compiled(lambda x, scale: kernel(x + 1, scale).sum(), device, dynamic=dynamic)
    for rows, scale in [(8, 2.0), (24, 2.0), (5, 0.5)]:
        x = torch.randn(rows, 128).to(device).requires_grad_()
        function(x, scale).backward()
        torch.testing.assert_close(x.grad.cpu(), scale * (x.detach().cpu() + 1).cos())


@pytest.fixture
def counted(compiled):
    """`counted(function)` gives the compiled function, with dynamic sizes, and the list of its graphs."""

    def compile_counting(function, dynamic=True):
        def backend(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        graphs = []
        return compiled(function, backend=backend, dynamic=dynamic), graphs

    return compile_counting


def test_one_graph_serves_many_sizes_forward_and_backward(counted):
    (case,) = (case for case in CASES if case.name == "rms_norm")
    norm, halves = (
        tp.kernel(case.fn),
        tp.kernel(lambda x: apply(lambda v: v[: v.shape[0] // 2], x.reshape(-1, 8))),
    )
    traced, graphs = counted(lambda x, w: (norm(x, w).square(), halves(x.detach()) + 1))
    for rows, width in [(10, 16), (70, 32), (6, 48)]:
        x, w = torch.randn(rows, width, requires_grad=True), torch.randn(width)
        y, half = traced(x, w)
        torch.testing.assert_close(half, x.detach().view(-1, 8)[: rows * width // 16] + 1)
        grads = [torch.autograd.grad(z.sum(), x) for z in (y, case.reference(x, w).square())]
        torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    assert len(graphs) == 1


def test_a_comparison_of_sizes_makes_one_graph_for_each_outcome(counted):
    def head(total, x):
        cost = pl.CostEstimate(flops=x.size, transcendentals=0, bytes_accessed=0)
        return total + 1, apply(jnp.sin, x[: min(x.shape[0], 6)], cost_estimate=cost)

    kernel, total = tp.kernel(head, mutates=("total",)), torch.zeros(1)
    traced, graphs = counted(lambda x: kernel(total, x) + 1)
    for size in (4, 9, 6, 7, 2, 30):
        x = torch.randn(size)
        torch.testing.assert_close(traced(x), x[:6].sin() + 1)
    assert len(graphs) == 2 and total == 6


def test_sizes_of_results_may_be_any_formula(counted):
    def shaped(x):
        rows, width = x.shape
        sizes = (rows * rows * width, 3 * rows - 2, rows % 3 + width // 2, jax.core.max_dim(rows - width, 1))
        return [jnp.full(size, x[0, 0]) for size in sizes]

    traced, graphs = counted(tp.kernel(shaped))
    for rows, width in [(10, 4), (14, 6), (17, 8)]:
        lengths = [len(result) for result in traced(torch.ones(rows, width))]
        assert lengths == [rows * rows * width, 3 * rows - 2, rows % 3 + width // 2, rows - width]
    assert len(graphs) == 1


def with_residual(x):
    return apply(jnp.exp, apply(jnp.sin, x))


@pytest.mark.parametrize("marked, expected", [(False, 3), (True, 1)])
def test_a_backward_with_residuals_never_runs_out_of_recompilations(counted, marked, expected):
    kernel = tp.kernel(with_residual)
    traced, graphs = counted(lambda x: kernel(x).sum(), dynamic=not marked or None)
    with torch._dynamo.config.patch(recompile_limit=4):
        for size in range(2, 7):
            x = torch.randn(size, requires_grad=True)
            if marked:
                torch._dynamo.mark_dynamic(x, 0)
            torch.testing.assert_close(torch.autograd.grad(traced(x), x)[0], x.sin().exp() * x.cos())
    assert len(graphs) == expected


def test_data_may_decide_a_size(compiled):
    kernel, x = tp.kernel(with_residual), torch.tensor([1.0, -1, 2], requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled(lambda x: kernel(x[x > 0]).sum())(x).backward()
    torch.testing.assert_close(x.grad, x.sin().exp() * x.cos() * (x > 0))


def test_a_size_that_the_function_must_know_is_specialised(compiled):
    traced = compiled(tp.kernel(lambda x: apply(jnp.exp, x[: min(len(x), 6)])), dynamic=True)
    assert [traced(torch.zeros(size)).sum().item() for size in (4, 9, 5)] == [4, 6, 5]


def test_inductor_takes_strided_operands_residuals_and_updates_in_place(compiled):
    @jax.custom_vjp
    def sine(x):
        return apply(jnp.sin, x)

    sine.defvjp(lambda x: (sine(x), jnp.cos(x).T), lambda slope, grad: (grad * slope.T,))
    kernel, count = tp.kernel(sine), tp.kernel(lambda n: (n + 1, n * 10), mutates={"n": 0})
    x, calls = torch.randn(16, 8, requires_grad=True), torch.ones(4)
    y, tens = compiled(lambda x, calls: (kernel(x.t() * 2) + 1, count(calls)), backend="inductor")(x, calls)
    y.sum().backward()
    torch.testing.assert_close(y, (2 * x.t()).sin() + 1)
    torch.testing.assert_close(x.grad, 2 * (2 * x).cos())
    assert (calls.tolist(), tens.tolist()) == ([2] * 4, [10] * 4)


def multiplier(factor):
    return lambda v: v * factor


@tp.kernel
def configured(x, config, activation=jnp.tanh, dtype=jnp.float32, shape=None):
    y = apply(lambda v: activation(v * config.scale + config.shift).astype(dtype), x)
    return y.reshape(shape or x.shape)


def test_statics_of_many_kinds_are_guarded(compiled):
    def function(x, config, activation, dtype):
        inner = configured(
            x, Config(2.0, shift=x.shape[0]), functools.partial(jnp.maximum, 0.0), shape=x.shape
        )
        return configured(configured(inner, config, lambda v: v + 1), config, activation, dtype=dtype)

    traced, x = compiled(function), torch.randn(4, 8)
    for statics in [
        (Config(0.5), jax.nn.relu, jnp.float32),
        (Config(0.25), jax.nn.relu, jnp.float32),
        (Config(0.25), jnp.sin, np.dtype("float16")),
        (Config(0.25), multiplier(2), jnp.bfloat16),
        (Config(0.25), multiplier(3), jnp.bfloat16),
    ]:
        torch.testing.assert_close(traced(x, *statics), function(x, *statics))


def test_a_numpy_scalar_is_a_static_too(compiled):
    kernel, x = tp.kernel(scaled), torch.randn(8)
    traced = compiled(lambda x, scale: kernel(x, scale))
    for scale in (1 / np.sqrt(4), 1 / np.sqrt(16)):
        torch.testing.assert_close(traced(x, scale), x.sin() * float(scale))


def test_many_kernels_of_one_name_each_compile_to_their_own_code(compiled):
    x = torch.ones(4)
    for factor in range(10):
        kernel = tp.kernel(functools.partial(apply, multiplier(factor)), name="tests::same")
        assert compiled(kernel, backend="eager")(x).tolist() == [factor] * 4


def test_a_backward_added_later_is_used_by_compiled_code(compiled):
    kernel = tp.kernel(scaled)
    traced, x = compiled(lambda x: kernel(x).sum()), torch.zeros(4, requires_grad=True)
    assert torch.autograd.grad(traced(x), x)[0].tolist() == [2] * 4
    kernel.backward(lambda grad, out, x: grad * 7)
    assert torch.autograd.grad(traced(x), x)[0].tolist() == [7] * 4


def test_compiled_code_follows_tp_simulate(compiled):
    kernel = tp.kernel(lambda x: apply(jnp.exp, x))
    traced, x = compiled(kernel), torch.zeros(8, 128, dtype=torch.float64)
    assert traced(x).sum() == 1024
    with tp.simulate("v5e"), pytest.raises(Exception, match="float64"):
        traced(x)


def test_an_error_under_torch_compile_is_still_a_kernel_error(compiled):
    with pytest.raises(tp.KernelError, match="different devices"):
        compiled(tp.kernel(jnp.add), fullgraph=False)(torch.ones(2), torch.ones(2, device="meta"))


class Plain:
    def __init__(self, scale):
        self.scale, self.shift = scale, 0


def test_a_static_that_dynamo_cannot_fix_breaks_the_graph_and_says_why(compiled):
    def function(x):
        return configured(x + 1, Plain(3.0), jnp.abs).sum()

    x = torch.ones(4, requires_grad=True)
    assert torch.autograd.grad(compiled(function, fullgraph=False)(x), x)[0].tolist() == [3] * 4
    torch.compiler.reset()
    with pytest.raises(
        Exception, match="A static argument of configured is .* made inside the compiled code"
    ):
        compiled(function)(x)


class Scaling(torch.nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.shift = scale, 0


@pytest.mark.parametrize("kind", [Plain, Scaling])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_changed_attribute_of_a_static_is_seen(compiled, kind, is_compiled):
    function, config, x = lambda x, config: configured(x, config, jnp.abs), kind(2.0), torch.ones(2)
    function = compiled(function) if is_compiled else function
    assert function(x, config).tolist() == [2, 2]
    config.scale = 3.0
    assert function(x, config).tolist() == [3, 3]


def test_fx_says_how_to_keep_a_kernel_whole():
    with pytest.raises(tp.KernelError, match=r'torch.fx.wrap\("configured"\)'):
        torch.fx.symbolic_trace(lambda x: configured(x, Config(2.0)))


def test_forward_mode_inside_torch_compile(compiled):
    def tangent(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(kernel(forward_ad.make_dual(x, 3 * x))).tangent

    kernel, x = tp.kernel(scaled), torch.randn(8)
    torch.testing.assert_close(compiled(tangent)(x), 6 * x * x.cos())


def test_a_symbolic_size_may_be_passed_as_a_static():
    traced = make_fx(
        lambda x: configured(x, Config(len(x), x.shape[0]), jnp.abs, shape=x.shape), tracing_mode="symbolic"
    )
    assert traced(torch.ones(3))(torch.ones(3)).tolist() == [6] * 3


def test_torch_func_inside_torch_compile(compiled):
    kernel, x = tp.kernel(scaled), torch.randn(3, 8)
    per_row = torch.func.vmap(torch.func.grad(lambda row: kernel(row).sum()))
    torch.testing.assert_close(compiled(per_row)(x), 2 * x.cos())


EDITED = """
import sys, torch, torch_pallas as tp
from corpus.small import apply

width, slope = map(int, sys.argv[1:])
kernel = tp.kernel(lambda x: apply(lambda v: v[:width], x), name="tests::edited")
kernel.backward(lambda grad, out, x: x * 0 + (out.sum() if slope > 1 else 1) * slope)
x = torch.ones(8, requires_grad=True)
y = torch.compile(lambda x: kernel(x), fullgraph=True)(x)
y.sum().backward()
print(len(y), x.grad[0].item())
"""


def test_an_edited_kernel_does_not_meet_a_graph_that_torch_cached_on_disk():
    assert [run_python(EDITED, *edit).split() for edit in [(4, 1), (4, 2)]] == [["4", "1.0"], ["4", "8.0"]]
