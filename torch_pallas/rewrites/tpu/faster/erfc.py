"""`erf` and `erfc` in two thirds of the operations. As in XLA's own, the rounding of `x * x` reaches the result."""

import functools
import math

import jax.numpy as jnp

from torch_pallas._private.types import Array
from torch_pallas.rewrites import special
from torch_pallas.rewrites.rules import NO_RULE, Table
from torch_pallas.rewrites.tpu.chip import lacks_rule
from torch_pallas.rewrites.tpu.choices import Way
from torch_pallas.rewrites.values import Site

RULES = Table()
_POLE, _LARGEST, _DEGREE = 2.5, 10.0, 8  # erfc(10) is below every float32


def _scaled(t: float) -> float:
    """erfc(x) exp(x²) / t, which is close to a polynomial in t = 1 / (x + pole)."""
    return math.erfc(1 / t - _POLE) * math.exp((1 / t - _POLE) ** 2) / t


def _tail(x: Array) -> Array:
    t = 1 / (abs(x) + _POLE)
    first, *rest = special.fitted_coefficients(_scaled, 1 / (_LARGEST + _POLE), 1 / _POLE, _DEGREE)
    return functools.reduce(lambda total, c: (total + c) * t, rest, first * t) * jnp.exp(-x * x)


def _applies(site: Site) -> bool:
    return site.out.dtype == jnp.float32 and lacks_rule(site) and site.chip.choices.take(Way.SHORT_ERFC)


@RULES.rule("erf erfc", "from one exponential", NO_RULE, _applies)
def _error_function(site: Site, x: Array) -> Array:
    tail = _tail(jnp.asarray(x))
    if site.name == "erfc":
        return jnp.where(x < 0, 2 - tail, tail)
    return jnp.where(abs(x) < 1, special.erf_near_zero(x), special.with_sign(1 - tail, x))
