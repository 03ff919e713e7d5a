"""Special functions in float32, from arithmetic, `exp`, `log`, `log1p`, `sqrt` and `sin`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.types import Array

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_SIGN = np.int32(-(2**31))


@functools.cache
def fitted_coefficients(
    function: Callable[[float], float], low: float, high: float, degree: int, centred: bool = False
) -> list[float]:
    """Interpolate `function` at the Chebyshev points of an interval, and return the coefficients, highest first.

    With `centred`, the polynomial's variable runs from -1 to 1 over the interval.
    """
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    plain = (
        np.polynomial.chebyshev.cheb2poly(fit.coef)
        if centred
        else fit.convert(kind=np.polynomial.Polynomial).coef
    )
    return plain[::-1].tolist()


def _polynomial(function: Callable[[float], float], low: float, high: float, degree: int) -> Any:
    def evaluate(x: Any) -> Any:
        centred = (x - (high + low) / 2) * (2 / (high - low))
        terms = fitted_coefficients(function, low, high, degree, centred=True)
        return functools.reduce(lambda total, c: total * centred + c, terms)

    return evaluate


def _scaled_erfc(t: float) -> float:
    x = 2 / t - 2
    return math.erfc(x) * math.exp(x * x) / t


_EXPM1 = _polynomial(lambda x: math.expm1(x) / x, -0.7, 0.7, 7)
_ERF = _polynomial(lambda s: math.erf(s**0.5) / s**0.5, 0, 1, 6)
_ERFC = _polynomial(_scaled_erfc, 1 / 6.5, 1, 10)
_ATAN = _polynomial(lambda s: math.atan(s**0.5) / s**0.5, 0, 1, 9)
_LGAMMA = _polynomial(lambda r: math.lgamma(1 + r) / (r * (r - 1)), 0, 1, 9)


def _bits(x: Any) -> Any:
    return lax.bitcast_convert_type(x, jnp.int32)


def with_sign(magnitude: Any, source: Any) -> Any:
    """`copysign` for a float32 that is not negative. `source` may be a signed zero."""
    return lax.bitcast_convert_type(_bits(magnitude) | (_bits(source) & _SIGN), jnp.float32)


def expm1(x: Array) -> Any:
    return jnp.where(abs(x) < 0.7, x * _EXPM1(x), jnp.exp(x) - 1)


def _erfc_of_size(size: Any) -> Any:
    size = jnp.minimum(size, 11.0)
    t = 2 / (2 + size)
    # The square of a multiple of 1/16 is exact, so the exponent loses no digits.
    coarse = jnp.floor(size * 16) / 16
    return t * _ERFC(t) * jnp.exp(-coarse * coarse) * jnp.exp((coarse - size) * (coarse + size))


def erf_near_zero(x: Array) -> Any:
    return x * _ERF(x * x)


def erf(x: Array) -> Any:
    return jnp.where(abs(x) < 1, erf_near_zero(x), with_sign(1 - _erfc_of_size(abs(x)), x))


def erfc(x: Array) -> Any:
    tail = _erfc_of_size(abs(x))
    return jnp.where(x < 0, 2 - tail, tail)


def atan2(y: Any, x: Any) -> Any:
    y, x = jnp.broadcast_arrays(y, x)
    small, large = jnp.minimum(abs(x), abs(y)), jnp.maximum(abs(x), abs(y))
    ratio = jnp.where(large == 0, 0.0, jnp.where(small == large, 1.0, small / large))
    angle = ratio * _ATAN(ratio * ratio)
    angle = jnp.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return with_sign(jnp.where(_bits(x) < 0, math.pi - angle, angle), y)


def _cosine_of_asin(x: Array) -> Any:
    return jnp.sqrt((1 - x) * (1 + x))


def _half_exp(size: Any) -> Any:
    """exp(size) / 2, where exp(size) itself would overflow."""
    root = jnp.exp(size / 2)
    return (root / 2) * root


def sinh(x: Any) -> Any:
    grown = expm1(abs(x))
    return with_sign(jnp.where(abs(x) < 20, (grown + grown / (grown + 1)) / 2, _half_exp(abs(x))), x)


def asinh(x: Any) -> Any:
    size = abs(x)
    near = jnp.log1p(size + size * size / (1 + jnp.sqrt(1 + size * size)))
    return with_sign(jnp.where(size < 1e9, near, jnp.log(size) + math.log(2)), x)


def acosh(x: Array) -> Any:
    near = jnp.log1p((x - 1) + jnp.sqrt((x - 1) * (x + 1)))
    return jnp.where(x < 1, jnp.nan, jnp.where(x < 1e9, near, jnp.log(x) + math.log(2)))


def cbrt(x: Any) -> Any:
    size = abs(x)
    root = jnp.exp(jnp.log(size) / 3)
    refined = root + (size / (root * root) - root) / 3
    return with_sign(jnp.where((size == 0) | (size == jnp.inf), size, refined), x)


def lgamma(x: Array) -> Any:
    z = jnp.where(x < 0, 1 - x, x)
    whole = jnp.floor(z)
    r = z - whole
    product = jnp.ones_like(z)
    for k in range(1, 7):
        product = jnp.where(whole > k, product * (r + k), product)
    small = r * (r - 1) * _LGAMMA(r) + jnp.where(z < 1, -jnp.log(z), jnp.log(product))
    series = (1 / 12 - (1 / 360 - 1 / 1260 / (z * z)) / (z * z)) / z
    large = (z - 0.5) * (jnp.log(z) - 1) + (_HALF_LOG_2PI - 0.5) + series
    positive = jnp.where(z < 8, small, large)
    reflected = math.log(math.pi) - jnp.log(abs(jnp.sin(math.pi * (x - jnp.round(x))))) - positive
    return jnp.where(abs(x) == jnp.inf, jnp.inf, jnp.where(x < 0, reflected, positive))


def _shifted(x: Array, term: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Reflect `x` into the positive numbers and add 6. Also return the sum of `term` over the six steps."""
    z = jnp.where(x < 0, 1 - x, x)
    return z + 6, sum((term(z + k) for k in range(1, 6)), term(z))


def digamma(x: Array) -> Any:
    z, steps = _shifted(x, lambda z: 1 / z)
    s = 1 / (z * z)
    positive = jnp.log(z) - 0.5 / z - s * (1 / 12 - s * (1 / 120 - s / 252)) - steps
    angle = math.pi * (x - jnp.round(x))
    reflected = positive - math.pi * jnp.cos(angle) / jnp.sin(angle)
    is_pole = (x < 0 if _has_signed_pole() else x <= 0) & (x == jnp.floor(x))
    return jnp.where(is_pole, jnp.nan, jnp.where(x < 0, reflected, positive))


@functools.cache
def _has_signed_pole() -> bool:
    """Newer JAX gives an infinity at each zero, and older JAX gives NaN."""
    with jax.ensure_compile_time_eval():
        return bool(np.isinf(lax.digamma(np.float32(0))))


def round_to(x: Any, exponent_bits: int, mantissa_bits: int, *, subnormals: bool) -> Any:
    """Round a float32 to the nearest number of a narrower IEEE format, with ties to even."""
    size = _bits(abs(x))
    if (dropped := 23 - mantissa_bits) > 0:
        size = (size + ((1 << (dropped - 1)) - 1) + ((size >> dropped) & 1)) & -(1 << dropped)
    rounded = lax.bitcast_convert_type(size, jnp.float32)
    if exponent_bits < 8:
        bias = 2 ** (exponent_bits - 1) - 1
        smallest, step = 2.0 ** (1 - bias), 2.0 ** (1 - bias - mantissa_bits)
        if subnormals:
            rounded = jnp.where(abs(x) < smallest, jnp.round(abs(x) * (1 / step)) * step, rounded)
        else:
            rounded = jnp.where(rounded < smallest, 0.0, rounded)
        rounded = jnp.where(rounded >= 2.0 ** (bias + 1), jnp.inf, rounded)
    return jnp.where(x == x, with_sign(rounded, x), x)


# By the primitive's name. Each takes and returns float32 arrays.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "expm1": expm1,
    "erf": erf,
    "erfc": erfc,
    "atan2": atan2,
    "atan": lambda x: atan2(x, jnp.ones_like(x)),
    "asin": lambda x: atan2(x, _cosine_of_asin(x)),
    "acos": lambda x: atan2(_cosine_of_asin(x), x),
    "sinh": sinh,
    "cosh": lambda x: _half_exp(abs(x)) + jnp.exp(-abs(x)) / 2,
    "asinh": asinh,
    "acosh": acosh,
    "atanh": lambda x: (jnp.log1p(x) - jnp.log1p(-x)) / 2,
    "cbrt": cbrt,
    "lgamma": lgamma,
    "digamma": digamma,
}
