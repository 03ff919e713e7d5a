import jax
import jax.numpy as jnp
import pytest
import torch
from gpu.test_running import StandIn
from jax.experimental import pallas as pl
from judges import judged
from rewrites.support import one_step

import torch_pallas as tp
from torch_pallas.backends.host.running import runner

TAKEN = ["WARP_SZ", "vprintf", "global_smem", "__nv_sinf", "3 ü.x"]


@pytest.mark.parametrize("name", ["_", *(pytest.param(name, marks=pytest.mark.slow) for name in TAKEN)])
def test_a_body_may_have_any_name(name):
    def body(x, out):
        pl.debug_print("start")
        out[...] = jnp.sin(x[...].sum(0, keepdims=True) + x[...])

    kernel = tp.kernel(lambda x: pl.pallas_call(body, x, name=name)(x))
    judged(tp.lower(kernel, (torch.ones(8, 128),), target="sm90"))


@pytest.mark.parametrize("size", [24, 160])
def test_a_short_vector_for_mosaic_gpu_goes_to_triton(size):
    plgpu = pytest.importorskip("jax.experimental.pallas.mosaic_gpu")

    def body(a, b, out):
        out[...] = a[...] - b[...]

    kernel = tp.kernel(lambda a, b: pl.pallas_call(body, a, compiler_params=plgpu.CompilerParams())(a, b))
    a, b = torch.randn(2, size)
    lowered = tp.lower(kernel, (a, b), target="sm90")
    assert lowered.payloads[0].kind == "triton" and "Mosaic GPU" in lowered.rewrites[0].what
    with tp.simulate("sm90"):
        assert torch.equal(kernel(a, b), a - b)


@pytest.mark.slow
def test_linear_algebra_and_groups_of_rows():
    def function(a, sizes):
        shifted = a + 8 * jnp.eye(8)
        grouped = jax.lax.ragged_dot(a, jnp.stack([a, -a]), sizes)
        return jnp.linalg.solve(shifted, a), jnp.linalg.det(shifted / 8), jnp.linalg.inv(shifted), grouped

    kernel, args = tp.kernel(one_step(function)), (torch.randn(8, 8), torch.tensor([3, 5], dtype=torch.int32))
    judged(tp.lower(kernel, args, target="sm90"))
    with tp.simulate("sm90"):
        found = kernel(*args)
    torch.testing.assert_close(found, kernel(*args), atol=1e-4, rtol=1e-4)


def test_torch_does_the_work_around_a_kernel_of_complex_or_4_bit_numbers():
    def function(data, z):
        weights = jax.lax.bitcast_convert_type(data, jnp.int4).reshape(z.shape)
        return one_step(lambda w, z: w.astype(jnp.float32) * z)(weights, z)

    data, z = torch.randint(256, (64, 64), dtype=torch.uint8), torch.randn(64, 128, dtype=torch.complex64)
    card, program = StandIn(), tp.lower(tp.kernel(function), (data, z), target="sm90").module.program
    torch.testing.assert_close(runner(program, card)([data, z]), tp.kernel(function)(data, z))
    assert not card.left_to_jax
