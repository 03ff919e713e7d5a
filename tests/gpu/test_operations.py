"""Each operation, in a kernel, gives what JAX gives, and Triton compiles what was simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu.operations import FLOAT8, OPERATIONS, SPECIAL, f, i
from gpu.support import as_kernel, assert_close, compiled, repaired, simulated

from torch_pallas._private import jaxprs
from torch_pallas.targets import find_target

SLOW_TO_COMPILE = (
    "large control",
    "large reductions",
    "large running totals",
    "reductions",
    "random numbers",
)


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_simulated_payload_matches_jax(name):
    function, *args = OPERATIONS[name]
    assert_close(simulated(as_kernel(function), *args), jax.jit(function)(*args))


def check_compiles(name, target):
    pytest.importorskip("triton")
    (function, *args), target = OPERATIONS[name], find_target(target)
    (kernel,) = compiled(repaired(as_kernel(function), *args, target=target), target).kernels
    assert kernel.binary.startswith(b"\x7fELF")
    assert kernel.on_chip_bytes <= target.shared_bytes


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name not in SLOW_TO_COMPILE][::4])
def test_triton_compiles_the_payload(name):
    check_compiles(name, "sm90")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100", "gfx942"])
@pytest.mark.parametrize("name", OPERATIONS)
def test_triton_compiles_it_for_every_target(name, target):
    check_compiles(name, target)


def test_narrowing_to_8_bit_floats_rounds_to_nearest_and_does_not_saturate():
    near = [SPECIAL, f(400) * 2.0 ** i(-20, 18, 400), np.arange(400, 500), np.arange(-64, 64) / 2048]
    x = np.concatenate(near).astype(np.float32)
    for found, dtype in zip(simulated(as_kernel(lambda x: list(map(x.astype, FLOAT8))), x), FLOAT8):
        np.testing.assert_array_equal(found.astype(np.float32), x.astype(dtype).astype(np.float32))


def test_64_bit_programs_compute_in_64_bits():
    def function(x, n):
        best = jnp.argmax(x, axis=1)
        return jnp.exp(x) @ x.T, n * 2**33 // 7, x[best % 20, n % 24], jnp.cumsum(n), x.astype(np.int64), best

    x, n = f(20, 24, dtype=np.float64), i(-(2**29), 2**29, 20, dtype=np.int64)
    with jaxprs.x64(True):
        assert_close(simulated(as_kernel(function), x, n), jax.jit(function)(x, n), tolerance=1e-12)
        pytest.importorskip("triton")
        assert ".f64" in compiled(repaired(as_kernel(function), x, n)).text
