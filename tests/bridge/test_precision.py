import jax
import jax.numpy as jnp
import pytest
import torch
from corpus.small import apply
from jax.experimental import pallas as pl
from judges import judged

import torch_pallas as tp

increment = tp.kernel(lambda x: apply(lambda v: v + 1, x))


@tp.kernel
def only_in_32_bits(ids):
    def body(ids, out):
        out[...] = jnp.ones(ids.shape) * (ids[...] > 2)

    return pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct(ids.shape, jnp.float32))(ids)


@pytest.mark.parametrize(
    "x", [torch.tensor([2**40, -(2**62)]), torch.tensor([1e-12, 2.0**40], dtype=torch.float64)]
)
def test_64_bits_are_kept(device, x):
    assert torch.equal(increment(x.to(device)).cpu(), x + 1)
    assert not jax.config.jax_enable_x64


def test_a_64_bit_dtype_that_the_function_names_is_honoured():
    kernel = tp.kernel(lambda x: apply(lambda v: v.astype(jnp.int64) << 40, x))
    for target in ("cpu", "v5e"):
        with tp.simulate(target):
            assert kernel(torch.tensor([3], dtype=torch.int32)).tolist() == [3 << 40]


@pytest.mark.parametrize("target", ["cpu", "v5e"])
def test_an_out_shape_may_be_int64(target):
    def body(x, out):
        out[...] = jnp.argmax(x[...], axis=1, keepdims=True).astype(out.dtype)

    kernel = tp.kernel(lambda x: pl.pallas_call(body, jax.ShapeDtypeStruct((8, 1), jnp.int64))(x))
    x = torch.randn(8, 128)
    with tp.simulate(target):
        torch.testing.assert_close(kernel(x), x.argmax(1, keepdim=True))


def test_int64_operands_do_not_widen_float_results():
    y = tp.kernel(lambda ids: apply(lambda v: v / 2, ids))(torch.tensor([2**40]))
    assert y.dtype == torch.float32 and y.item() == 2**39


def test_a_kernel_that_traces_only_in_32_bits_takes_any_int64(device):
    ids = torch.tensor([0, 2, 3, 2**32, -(2**32) + 5], device=device)
    assert only_in_32_bits(ids).tolist() == [0, 0, 1, 1, 0]


def test_int64_does_not_wrap_at_32_bits_on_a_tpu():
    x = torch.arange(1024).view(8, 128) + 2**31 - 500
    judged(tp.lower(increment, (x,), target="v5e"))
    with tp.simulate("v5e"):
        torch.testing.assert_close(increment(x), x + 1, rtol=0, atol=0)
        assert torch.equal(tp.kernel(lambda x: apply(lambda v: v * v, x))(x), x * x)


def test_float64_is_refused_on_a_tpu():
    with pytest.raises(tp.KernelError, match="`x` is float64"):
        tp.lower(increment, (torch.ones(8, 128, dtype=torch.float64),), target="v5e")
    summed = tp.kernel(lambda x: apply(lambda v: v.astype(jnp.float64).sum(0).astype(v.dtype), x))
    with pytest.raises(tp.KernelError, match="float64"):
        tp.lower(summed, (torch.ones(8, 128),), target="v5e")
