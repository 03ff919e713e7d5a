"""The elementary functions of float32, over their whole range, beside float64."""

import numpy as np
import pytest
import scipy.special
from cpu.support import natively
from jax import lax

MOST_ULPS = 4
TINY = np.finfo(np.float32).tiny
NAMES = "exp exp2 expm1 log log1p tanh sinh cosh sin cos tan sqrt cbrt".split()  # noqa: SIM905
REFERENCES = {name: getattr(np, name) for name in NAMES}
REFERENCES |= {
    name: getattr(np, f"arc{name[1:]}") for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")
}
REFERENCES |= {"erf": scipy.special.erf, "erfc": scipy.special.erfc, "logistic": scipy.special.expit}
REFERENCES["rsqrt"] = lambda x: 1 / np.sqrt(x)
SPECIAL = np.float32(
    [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, np.inf, -np.inf, np.nan, 88.72283, 88.72284, 128, 3e38]
)


def arguments(seed=0):
    rng = np.random.default_rng(seed)
    anywhere = rng.integers(0, 2**32, 2**17, dtype=np.uint32).view(np.float32)
    spread = [rng.uniform(-size, size, 2**16) for size in (1, 4, 11, 130)]
    x = np.concatenate([SPECIAL, anywhere, *spread, np.arange(1, 999) * np.pi / 2], dtype=np.float32)
    return np.where(np.isnan(x), np.nan, np.where(abs(x) < TINY, x * 0, x)).astype(np.float32)


def assert_near(found, exact, *arguments):
    rounded = exact.astype(np.float32)
    is_plain = np.isfinite(rounded) & (abs(rounded) >= 2 * TINY)
    ulps = np.where(is_plain, abs(found - exact) / np.spacing(abs(rounded)), 0)
    assert ulps.max() <= MOST_ULPS, (ulps.max(), [x[ulps.argmax()] for x in arguments])
    is_small = abs(rounded) < 2 * TINY
    assert (abs(found[is_small]) <= 2 * TINY).all()
    np.testing.assert_array_equal(np.signbit(found[exact == 0]), np.signbit(exact[exact == 0]))
    np.testing.assert_array_equal(found[~np.isfinite(rounded)], rounded[~np.isfinite(rounded)])


@np.errstate(all="ignore")
@pytest.mark.parametrize("name", REFERENCES)
def test_one_argument(name):
    x = arguments()
    assert_near(*natively(getattr(lax, name), x), REFERENCES[name](x.astype(np.float64)), x)


@np.errstate(all="ignore")
@pytest.mark.parametrize(("function", "reference"), [(lax.pow, np.power), (lax.atan2, np.arctan2)])
def test_two_arguments(function, reference):
    x, y = arguments(), np.random.default_rng(0).permutation(arguments(1))
    corners = [grid.ravel() for grid in np.meshgrid(SPECIAL, SPECIAL)]
    x, y = np.concatenate([corners[0], x, abs(x), x]), np.concatenate([corners[1], y, y, y.round()])
    assert_near(*natively(function, x, y), reference(x.astype(np.float64), y.astype(np.float64)), x, y)


@np.errstate(all="ignore")
def test_float64_has_its_own_precision():
    x = np.linspace(-3, 3, 37)
    found = natively(lambda x: [getattr(lax, name)(x) for name in REFERENCES], x)
    for ours, reference in zip(found, REFERENCES.values(), strict=True):
        np.testing.assert_allclose(ours, reference(x), rtol=1e-14)
