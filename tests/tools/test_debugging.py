import contextlib

import jax
import jax.numpy as jnp
import pytest
import torch
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from judges import judged

import torch_pallas as tp

PLACES = ["cpu", "v5e", "sm90"]


def on(place):
    return contextlib.nullcontext() if place == "cpu" else tp.simulate(place)


def by_rows(body, **options):
    def rows(x, *more):
        block = pl.BlockSpec((8, 128), lambda i: (i, 0))
        specs = {"in_specs": [block] * (1 + len(more)), "out_specs": block}
        return pl.pallas_call(
            body, jax.ShapeDtypeStruct(x.shape, x.dtype), grid=(pl.cdiv(len(x), 8),), **specs, **options
        )(x, *more)

    return rows


def failure(kernel, *args):
    with tp.debug(), pytest.raises(tp.KernelError) as caught:
        kernel(*args)
    return caught.value


def checked_root(x, out):
    pl.debug_check(x[...].min() >= 0, "negative under the root")
    out[...] = jnp.sqrt(abs(x[...]))


@pytest.mark.parametrize("switch", [tp.debug, lambda: pl.enable_debug_checks(True)], ids=["ours", "pallas's"])
@pytest.mark.parametrize("place", PLACES)
def test_a_check_fires_only_while_it_is_turned_on(place, switch):
    kernel, good, bad = tp.kernel(by_rows(checked_root)), torch.ones(24, 128), torch.ones(24, 128)
    bad[20, 3] = -1
    with on(place):
        assert kernel(bad).eq(1).all()
        with switch():
            assert kernel(good).eq(1).all()
            with pytest.raises(tp.KernelError, match="negative under the root") as caught:
                kernel(bad)
        assert kernel(bad).eq(1).all()
    assert "pl.debug_check" in caught.value.location.source
    assert place != "cpu" or "at grid step (2,)" in str(caught.value)


@pytest.mark.parametrize(("target", "word"), [("v5e", "cf.assert"), ("sm90", "tt.assert")])
def test_a_check_that_is_turned_on_reaches_the_chip(target, word):
    kernel, x = tp.kernel(by_rows(checked_root)), torch.ones(8, 128)
    assert word not in tp.lower(kernel, (x,), target=target).payloads[0].text
    with tp.debug():
        lowered = tp.lower(kernel, (x,), target=target)
    assert word in lowered.payloads[0].text
    judged(lowered)


@pytest.mark.slow
def test_a_kernel_with_a_check_has_a_gradient_and_compiles(compiled):
    kernel, x = tp.kernel(by_rows(checked_root)), torch.full((8, 128), 4.0, requires_grad=True)
    function = compiled(kernel)
    function(-x)
    with tp.debug():
        function(x).sum().backward()
        with pytest.raises(tp.KernelError, match="negative under the root"):
            function(-x)
    assert x.grad.eq(0.25).all()


def printing(x, out):
    step = pl.program_id(0)
    pl.debug_print("mean {} of block {} done", x[...].mean(), step)
    pl.debug_print(
        "odd {} corner {} and {}", step % 2 == 1, x[:1, :3].astype(jnp.bfloat16), x[0, 0].astype(jnp.int32)
    )
    pl.debug_print("row", x[0, :2])
    out[...] = x[...]


@pytest.mark.parametrize("place", PLACES)
def test_a_print_shows_each_value_in_its_place(place, capsys):
    kernel, x = tp.kernel(by_rows(printing)), torch.full((8, 128), 2.5)
    with on(place):
        kernel(x)
    text = " ".join(capsys.readouterr().out.replace("pid (0, 0, 0)", "").replace("False", "0").split())
    assert text == "mean 2.5 of block 0 done odd 0 corner [[2.5 2.5 2.5]] and 2 row [2.5 2.5]"
    if place != "cpu":
        judged(tp.lower(kernel, (x,), target=place))


def two_logs(x, scale, out):
    safe = jnp.where(x[...] > 0, jnp.log(x[...]), 0)
    out[...] = safe * jnp.log(scale[...])


@pytest.mark.parametrize("place", ["cpu", *(pytest.param(p, marks=pytest.mark.slow) for p in PLACES[1:])])
def test_the_first_nan_that_reaches_a_result_is_traced(place):
    kernel, x, scale = tp.kernel(by_rows(two_logs)), -torch.ones(32, 128), torch.ones(32, 128)
    with on(place):
        with tp.debug():
            assert not kernel(x, scale).any()  # the NaNs of the first logarithm are dropped
        scale[19, 5], scale[30, 0] = -2, -3
        assert kernel(x, scale).isnan().sum() == 2
        error = failure(kernel, x, scale)
    assert error.summary == "rows makes a NaN at grid step (2,)."
    assert error.location.source == "out[...] = safe * jnp.log(scale[...])"
    assert error.details == (
        "log(-2) gives NaN at [3, 5] of f32[8, 128]",
        "its operands come from `scale`",
        "2 of the 4096 elements of `result` are NaN, the first at [19, 5]",
    )


@pytest.mark.slow
def test_a_nan_on_a_device_is_traced_on_the_cpu(device):
    x = torch.ones(8, 128, dtype=torch.bfloat16)
    assert "log(-1)" in str(failure(tp.kernel(by_rows(two_logs)), x.to(device), -x.to(device)))


@pytest.mark.slow
def test_a_nan_in_a_function_of_jax_in_a_loop_points_at_its_call():
    def body(x, out):
        def step(i, total):
            return total + jax.nn.softmax(jnp.where(i < 2, x[...], -jnp.inf))

        out[...] = lax.fori_loop(0, 4, step, jnp.zeros(out.shape))

    error = failure(tp.kernel(by_rows(body)), torch.ones(8, 128))
    assert "jax.nn.softmax" in error.location.source and "sub(-inf, -inf)" in error.details[0]


def test_the_first_of_the_nans_in_a_sum_is_the_one_named():
    def total(x):
        def body(x, out):
            out[...] = jnp.where(pl.program_id(1) == 0, 0, out[...]) + jnp.sqrt(x[...])

        block = pl.BlockSpec((8, 128), lambda i, j: (j, 0))
        return pl.pallas_call(body, jax.ShapeDtypeStruct((8, 128), x.dtype), grid=(1, 5), in_specs=[block])(x)

    x = torch.ones(5, 8, 128)
    x[[1, 3]] = -1
    assert "at grid step (0, 1)" in failure(tp.kernel(total), x.view(40, 128)).summary


def test_a_nan_that_was_passed_in_is_named_unless_it_is_dropped():
    x, scale = torch.ones(24, 128), torch.ones(24, 128)
    x[0, 0] = scale[9, 1] = torch.nan
    error = failure(tp.kernel(by_rows(two_logs)), x, scale)
    assert error.summary == "rows is given a NaN in `more[0]`, at [9, 1]; it is read at grid step (1,)."
    assert "it loads NaN from `scale`" in error.details[0]


def test_padding_and_unwritten_memory_are_told_from_arithmetic():
    def centred(x, out):
        out[...] = x[...] - x[...].mean()

    def unset(x, out, total):
        total[...] += x[...]
        out[...] = total[...]

    def partial(x, out):
        out[:4] = x[:4]

    error = failure(tp.kernel(by_rows(centred)), torch.ones(20, 128))
    assert "uses padding" in error.summary and "(2,)" in error.summary and "`x`" in error.details[0]
    error = failure(
        tp.kernel(by_rows(unset, scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)])), torch.ones(16, 128)
    )
    assert "(0,)" in error.summary and "`total`" in error.details[0] and "+=" in error.location.source
    assert "writes nothing" in failure(tp.kernel(by_rows(partial)), torch.ones(8, 128)).summary


@pytest.mark.slow
def test_a_nan_outside_the_kernel_and_one_in_an_updated_tensor_are_traced():
    def double(x, out):
        out[...] = 2 * x[...]

    error = failure(
        tp.kernel(lambda state: jnp.sqrt(by_rows(double)(state)), mutates="state"), -torch.ones(8, 128)
    )
    assert (
        "outside its kernels" in error.summary
        and "sqrt(-2)" in error.details[0]
        and "`state`" in error.details[-1]
    )


def test_a_nan_in_the_backward_is_traced_after_the_block_has_ended():
    def body(x, out):
        root = jnp.sqrt(x[...])
        out[...] = jnp.where(x[...] > 0, root, 0)

    x = torch.ones(16, 128)
    x[9, 0] = 0
    with tp.debug():
        y = tp.kernel(by_rows(body))(x.requires_grad_())
    with pytest.raises(tp.KernelError, match="The backward of rows makes a NaN") as caught:
        y.sum().backward()
    assert "jnp.sqrt" in caught.value.location.source and "the gradient of `x`" in caught.value.details[-1]


def test_nans_can_be_let_through():
    with tp.debug(nans=False):
        assert tp.kernel(by_rows(two_logs))(torch.ones(8, 128), -torch.ones(8, 128)).isnan().all()


@tp.kernel
def past_the_end(weights, x, kept):
    def body(weights, x, out):
        add = lambda i, total: total + lax.select(i < kept, weights[i], 0)
        out[...] = x[...] * lax.fori_loop(0, 4, add, 0).astype(x.dtype)

    return pl.pallas_call(body, x, in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), pl.BlockSpec()])(
        weights, x
    )


def test_a_read_out_of_bounds_can_be_a_warning_if_its_value_is_dropped():
    weights, x = torch.tensor([1, 2, 3], dtype=torch.int32), torch.randn(16, 128)
    with tp.simulate("v5e", out_of_bounds="raise"), pytest.raises(tp.KernelError, match="out of bounds"):
        past_the_end(weights, x, 3)
    with tp.simulate("v5e", out_of_bounds="warn"):
        with pytest.warns(tp.KernelWarning, match="Its value is dropped") as caught:
            y = past_the_end(weights, x, 3)
        with pytest.raises(tp.KernelError, match="the results depend on such a read"):
            past_the_end(weights, x, 4)
    assert len(caught) == 1
    torch.testing.assert_close(y, 6 * x)
    with pytest.raises(tp.KernelError, match="'ignore' is not"), tp.simulate("v5e", out_of_bounds="ignore"):
        pass
