"""Sorting networks give what XLA gives, bit for bit, and a solve by products is as accurate as one by rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gpu.support import as_kernel, assert_close, kernel_of, simulated
from jax import lax

from torch_pallas.rewrites.portable import sorting

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1.0, -1.0, 3e38, -3e38]


def values(shape, dtype):
    draw = np.random.default_rng(0)
    if np.dtype(dtype).kind in "iu":
        return draw.choice(np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 7], dtype), shape)
    return np.where(draw.random(shape) < 0.5, draw.choice(SPECIAL, shape), draw.normal(size=shape)).astype(
        dtype
    )


FUNCTIONS = {
    "sort": lambda x: jnp.sort(x, 1),
    "along columns": lambda x: jnp.sort(x, 0),
    "argsort": lambda x: jnp.argsort(x, 1),
    "two keys": lambda x: lax.sort((x > 0, x[::-1], x), num_keys=2),
    "top 3": lambda x: lax.top_k(x, 3),
    "top all": lambda x: lax.top_k(x, x.shape[1]),
}


def assert_as_xla(function, x):
    found, expected = simulated(as_kernel(function), x), jax.tree.leaves(jax.jit(function)(x))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(np.float64(ours), np.float64(theirs))
        np.testing.assert_array_equal(np.signbit(np.float64(ours)), np.signbit(np.float64(theirs)))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    "dtype",
    [
        np.float32,
        np.int32,
        *(pytest.param(t, marks=pytest.mark.slow) for t in (jnp.bfloat16, np.uint8, np.int8)),
    ],
)
def test_ties_zeros_and_the_ends_of_a_type(name, dtype):
    assert_as_xla(FUNCTIONS[name], values((3, 13), dtype))


@pytest.mark.parametrize("name", ["sort", "argsort"])
def test_a_network_that_is_too_large_to_write_out_is_a_loop(name, monkeypatch):
    monkeypatch.setattr(sorting, "_MOST_UNROLLED", 8)
    assert_as_xla(FUNCTIONS[name], x := values((2, 21), np.float32))
    assert "scf.for" in kernel_of(as_kernel(FUNCTIONS[name]), x).text


@pytest.mark.parametrize(
    "options",
    [{"left_side": True, "lower": True}, {"left_side": False, "unit_diagonal": True, "transpose_a": True}],
)
def test_a_triangular_solve_is_made_of_products(options):
    draw = np.random.default_rng(0)
    a, b = draw.normal(size=(2, 2, 24, 24)).astype(np.float32)
    is_used = np.tri(24, dtype=bool) if options.get("lower") else np.tri(24, dtype=bool).T
    a, solve = (
        np.where(is_used, a / 4 + np.eye(24), np.nan),
        lambda a, b: lax.linalg.triangular_solve(a, b, **options),
    )
    assert_close(simulated(as_kernel(solve), np.float32(a), b), solve(np.float32(a), b))
    assert "tf32x3" in kernel_of(as_kernel(solve), np.float32(a), b).text
