"""What `tp.sharded` computes. test_engines.py runs this file again under SPMD and on DTensors."""

import collections
import re

import jax
import jax.numpy as jnp
import pytest
import torch
from corpus.small import apply
from jax import lax
from torch.testing import assert_close
from workloads.kernels import append, rms_norm, rms_norm_in_jax, rms_norm_in_torch

import torch_pallas as tp

ROWS, COLUMNS, BOTH = ("data", None), (None, "data"), (("data", "model"), None)


@pytest.fixture(params=["eager", "compiled"])
def mode(request, engine):
    torch.compiler.reset()
    if request.param == "eager":
        return lambda function: function
    return lambda function: torch.compile(function, fullgraph=True, backend=engine.backend)


def check(engine, function, reference, *operands):
    """Compare the results and every gradient. Each operand is a shape and the spec that it starts with."""
    tensors = [torch.randn(shape, requires_grad=True) for shape, _ in operands]
    placed = [engine.put(tensor.detach(), spec, grad=True) for tensor, (_, spec) in zip(tensors, operands)]
    found, expected = jax.tree.leaves(function(*placed)), jax.tree.leaves(reference(*tensors))
    for results in (found, expected):
        torch.autograd.backward([result.sin().sum() for result in results])
    assert_close([engine.whole(result) for result in found], expected, atol=1e-4, rtol=1e-4)
    assert_close([engine.whole(x.grad) for x in placed], [x.grad for x in tensors], atol=1e-4, rtol=1e-4)
    return placed, found


@pytest.mark.parametrize("rows", [ROWS, BOTH], ids=["one axis", "two axes"])
def test_the_gradient_of_a_replicated_weight_is_summed(engine, mode, rows):
    norm = tp.sharded(rms_norm, engine.mesh, in_specs=(rows, (None,)), out_specs=rows)
    (x, weight), (y,) = check(engine, mode(norm), rms_norm_in_torch, ((64, 128), rows), ((128,), None))
    if engine.name == "gloo":
        assert (y.placements, x.grad.placements) == (x.placements, x.placements)
        assert weight.grad.placements == weight.placements


def test_the_function_sees_one_shard(engine):
    rows = tp.kernel(lambda x: apply(lambda v: jnp.full_like(v, len(v)), x))
    found = tp.sharded(rows, engine.mesh, in_specs=ROWS, out_specs=ROWS)(
        engine.put(torch.zeros(16, 128), ROWS)
    )
    assert_close(engine.whole(found), torch.full((16, 128), 8.0))


def test_a_tensor_that_is_split_otherwise_is_moved(engine):
    norm = tp.sharded(rms_norm, engine.mesh, in_specs=(ROWS, None), out_specs=ROWS)
    check(engine, norm, rms_norm_in_torch, ((64, 128), COLUMNS), ((128,), ("data",)))


def test_it_can_be_made_in_every_step(engine, mode):
    def step(x, weight):
        return tp.sharded(rms_norm, engine.mesh, in_specs=[ROWS, None], out_specs=ROWS)(x, weight, eps=0.5)

    check(engine, mode(step), lambda x, w: rms_norm_in_torch(x, w, 0.5), ((64, 128), ROWS), ((128,), None))
    first, second = (
        tp.sharded(rms_norm, engine.mesh, in_specs=[ROWS, None], out_specs=ROWS) for _ in range(2)
    )
    assert first is second


Pair = collections.namedtuple("Pair", ["scale", "shift"])


def affine(inputs, power, *, by):
    return {"y": inputs["x"] ** power * by.scale + by.shift, "scale": by.scale * by.scale}


def test_pytrees_keywords_statics_and_a_replicated_result(engine, mode):
    kernel = tp.kernel(lambda inputs, power, *, by: affine({"x": apply(jnp.tanh, inputs["x"])}, power, by=by))
    specs = {"in_specs": {"inputs": {"x": ROWS}, "by": None}, "out_specs": {"y": ROWS, "scale": (None,)}}
    sharded = tp.sharded(kernel, engine.mesh, **specs)
    check(
        engine,
        mode(lambda x, scale, shift: sharded({"x": x}, 2, by=Pair(scale, shift))),
        lambda x, scale, shift: affine({"x": x.tanh()}, 2, by=Pair(scale, shift)),
        *(((16, 128), ROWS), ((128,), None), ((128,), None)),
    )


def test_partial_products_are_summed_with_psum(engine, mode):
    matmul = tp.kernel(lambda x, w: lax.psum(apply(jnp.dot, x / 8, w), "data"))
    sharded = tp.sharded(matmul, engine.mesh, in_specs=(("model", "data"), ROWS), out_specs=("model", None))
    check(engine, mode(sharded), lambda x, w: x / 8 @ w, ((16, 64), ("model", "data")), ((64, 128), ROWS))


@pytest.mark.parametrize("inside", [False, True], ids=["around the kernel", "in the kernel"])
def test_a_shard_knows_its_position(engine, inside):
    def scaled(x, weight):
        if inside:
            return apply(lambda x, w: x * w * (1 + lax.axis_index("data")), x, weight)
        return apply(jnp.multiply, x * (1 + lax.axis_index("data")), weight)

    sharded = tp.sharded(tp.kernel(scaled), engine.mesh, in_specs=(ROWS, None), out_specs=ROWS)
    factors = torch.tensor([1.0, 2.0]).repeat_interleave(8)[:, None]
    check(engine, sharded, lambda x, w: x * w * factors, ((16, 128), ROWS), ((1, 128), None))


def test_the_users_backward_runs_on_each_shard(engine, mode):
    kernel = tp.kernel(rms_norm_in_jax)

    @kernel.backward
    def _(grad, out, x, weight):
        return jnp.full_like(x, 1 + lax.axis_index("data")), jnp.full_like(weight, len(x))

    x, weight = engine.put(torch.randn(16, 128), ROWS, grad=True), engine.put(torch.randn(128), grad=True)
    mode(tp.sharded(kernel, engine.mesh, in_specs=(ROWS, None), out_specs=ROWS))(x, weight).sum().backward()
    assert engine.whole(x.grad)[:, 0].tolist() == [1] * 8 + [2] * 8
    assert engine.whole(weight.grad).tolist() == [16] * 128


@pytest.mark.parametrize(
    "start", [(None, "data", None), (None, None, None)], ids=["in its place", "elsewhere"]
)
def test_a_sharded_cache_is_updated(engine, mode, start, request):
    if engine.name == "spmd" and request.node.callspec.params["mode"] == "compiled":
        pytest.skip("under SPMD, openxla fails on any graph that updates an input, with or without a kernel")
    sharded = tp.sharded(append, engine.mesh, in_specs=((None, "data", None), ROWS, None), out_specs=ROWS)
    expected, row = torch.randn(4, 16, 128), torch.randn(16, 128)
    cache, slot = engine.put(expected, start), engine.put(torch.tensor([2], dtype=torch.int32))
    version = cache._version
    doubled = mode(sharded)(cache, engine.put(row, ROWS), slot)
    expected[2] = row
    assert_close([engine.whole(cache), engine.whole(doubled)], [expected, 2 * row])
    assert cache._version > version


def test_other_collectives_run_or_are_refused(engine):
    def shifted(x):
        return lax.ppermute(apply(jnp.tanh, x), "data", [(0, 1), (1, 0)]) + lax.all_gather(x, "data").sum(0)

    sharded = tp.sharded(tp.kernel(shifted), engine.mesh, in_specs=ROWS, out_specs=ROWS)
    if engine.name == "gloo":
        with pytest.raises(tp.UnsupportedError, match="cannot hold this `ppermute`"):
            sharded(engine.put(torch.zeros(16, 128), ROWS))
    else:
        check(engine, sharded, lambda x: x.tanh().roll(8, 0) + x + x.roll(8, 0), ((16, 128), ROWS))


@pytest.mark.parametrize(
    ("rows", "in_specs", "out_specs", "message"),
    [
        (16, (("batch", None), None), ROWS, "'batch', which is not an axis of the mesh (data=2"),
        (16, (("data",), None), ROWS, "`x` has 2 dimensions, and its spec is ('data',)"),
        (16, (("data", "data"), None), ROWS, "uses a mesh axis twice"),
        (16, (ROWS,), ROWS, "there is none for `weight`"),
        (16, {"x": ROWS, "wieght": None}, ROWS, "there is none for `weight`"),
        (16, (ROWS, None), (ROWS, ROWS, ROWS), "out_specs of rms_norm_sharded do not fit"),
        (16, (ROWS, None), None, "`result` differs between the shards along data"),
    ],
)
def test_specs_that_do_not_fit_are_refused(engine, rows, in_specs, out_specs, message):
    sharded = tp.sharded(rms_norm, engine.mesh, in_specs=in_specs, out_specs=out_specs)
    with pytest.raises(tp.KernelError, match=re.escape(message)):
        sharded(engine.put(torch.zeros(rows, 128)), engine.put(torch.zeros(128)))


@pytest.mark.parametrize("rows", [15, 1])
def test_only_dtensors_may_have_uneven_shards(engine, mode, rows):
    """FSDP2 splits a parameter as `torch.chunk` does, so the last shard may be short or empty."""
    norm = tp.sharded(tp.kernel(rms_norm_in_jax), engine.mesh, in_specs=(ROWS, None), out_specs=ROWS)
    if engine.name != "gloo":
        with pytest.raises(tp.KernelError, match=f"cannot be split evenly: its dimension 0 has size {rows}"):
            norm(engine.put(torch.zeros(rows, 128)), engine.put(torch.zeros(128)))
        return
    check(engine, mode(norm), rms_norm_in_torch, ((rows, 128), ROWS), ((128,), None))

    def halved(x):
        return apply(lambda v: v / 2, x)

    x = engine.put(torch.ones(rows, 128), ROWS)
    mode(tp.sharded(tp.kernel(halved, mutates="x"), engine.mesh, in_specs=ROWS, out_specs=None))(x)
    assert_close(engine.whole(x), torch.full((rows, 128), 0.5))
    with pytest.raises(tp.KernelError, match="not how its spec splits"):
        tp.sharded(tp.kernel(lambda x: x.ravel()), engine.mesh, in_specs=ROWS, out_specs=("data",))(x)


def test_a_backward_of_the_users_cannot_follow_a_psum(engine):
    total = tp.kernel(lambda x: lax.psum(apply(jnp.tanh, x), "data"))
    total.backward(lambda grad, out, x: grad)
    x = engine.put(torch.ones(16, 128), ROWS, grad=True)
    y = tp.sharded(total, engine.mesh, in_specs=ROWS, out_specs=None)(x)
    assert_close(engine.whole(y), 2 * torch.ones(8, 128).tanh())
    with pytest.raises(tp.GradientError, match="jax.custom_vjp"):
        y.sum().backward()


def test_a_sharded_tensor_in_a_plain_kernel_is_gathered_or_refused(engine):
    kernel, operands = tp.kernel(rms_norm_in_jax), (((48, 128), COLUMNS), ((128,), None))
    if engine.name == "cpu":
        pytest.skip("CPU tensors are never sharded")
    expectation = pytest.raises(tp.KernelError, match="tp.sharded") if engine.name == "gloo" else None
    with expectation or pytest.warns(tp.KernelWarning, match="tp.sharded"):
        check(engine, kernel, rms_norm_in_torch, *operands)
