import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax

from torch_pallas.rewrites import special
from torch_pallas.rewrites.tpu.arithmetic import float16

SIZES = np.concatenate(
    [np.geomspace(1e-30, 1e30, 600), np.linspace(0, 12, 1201), [88.9, 89.4, np.inf, np.nan]]
)
POINTS = np.concatenate([SIZES, -SIZES]).astype(np.float32)
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)
REFERENCES = {"cbrt": lambda x: torch.from_numpy(np.cbrt(x.numpy()))}


def same_bits(found, expected):
    is_nan = np.isnan(expected)
    assert (np.isnan(found) == is_nan).all()
    assert found[~is_nan].tobytes() == expected[~is_nan].tobytes()


@pytest.mark.parametrize("name", [name for name in special.FUNCTIONS if name != "atan2"])
def test_special_function_against_float64(name):
    # Left of zero the gamma functions have a pole at each integer, where libraries differ.
    points = POINTS[(POINTS > 0) | (POINTS % 1 != 0)] if "gamma" in name else POINTS
    points = points[points != -np.inf] if name == "digamma" else points
    reference = REFERENCES.get(name) or getattr(torch, name)
    expected = reference(torch.from_numpy(points).double()).float().numpy()
    # They also cross zero where their terms cancel.
    floor = 4e-6 if "gamma" in name else 2e-38
    np.testing.assert_allclose(jax.jit(special.FUNCTIONS[name])(points), expected, rtol=2e-6, atol=floor)


def test_the_gamma_functions_at_their_poles():
    poles = np.float32([0, -0.0, -1, -2, -100])
    assert np.isposinf(special.lgamma(poles)).all()
    np.testing.assert_array_equal(special.digamma(poles), jax.lax.digamma(poles))


def test_atan2_in_every_quadrant():
    edges = np.float32([0, -0.0, 1, -1, 0.3, -7, 1e-20, 1e20, np.inf, -np.inf, np.nan])
    y, x = np.meshgrid(edges, edges)
    found, expected = np.asarray(jax.jit(special.atan2)(y, x)), np.arctan2(y, x)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=2e-38)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def test_every_float16_survives_a_load_and_a_store():
    decoded = jax.jit(float16.decode)(EVERY_HALF.view(np.uint16))
    same_bits(np.asarray(decoded), EVERY_HALF.astype(np.float32))
    same_bits(np.asarray(jax.jit(float16.encode)(decoded)).view(np.float16), EVERY_HALF)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rounding_to_float16_at_every_tie():
    grid = np.sort(EVERY_HALF[np.isfinite(EVERY_HALF)].astype(np.float32))
    ties = np.concatenate([(grid[1:] + grid[:-1]) / 2, np.float32([65520, -65520, 1e30, np.inf, np.nan])])
    points = np.concatenate(
        [ties, np.nextafter(ties, np.float32(np.inf)), np.nextafter(ties, np.float32(-np.inf))]
    )
    found = jax.jit(lambda x: special.round_to(x, 5, 10, subnormals=True))(points)
    same_bits(np.asarray(found), points.astype(np.float16).astype(np.float32))


@pytest.mark.parametrize("sizes", [(5, 10), (8, 7), (4, 3), (8, 23)])
def test_reduce_precision(sizes):
    found = jax.jit(lambda x: special.round_to(x, *sizes, subnormals=False))(POINTS)
    same_bits(np.asarray(found), np.asarray(lax.reduce_precision(jnp.asarray(POINTS), *sizes)))
