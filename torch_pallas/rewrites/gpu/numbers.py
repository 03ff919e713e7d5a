"""Arithmetic on the bits of numbers."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.jaxprs import Equation
from torch_pallas.executor.views import bitcast


def _unsigned(dtype: Any) -> np.dtype:
    return np.dtype(f"u{np.dtype(dtype).itemsize}")


def _bitcast_to_other_width(eqn: Equation, x: Any) -> Any:
    aval = eqn.outvars[0].aval
    bits, word = lax.bitcast_convert_type(x, _unsigned(x.dtype)), _unsigned(aval.dtype)
    if word.itemsize < x.dtype.itemsize:
        shifts = lax.iota(bits.dtype, aval.shape[-1]) * (8 * word.itemsize)
        return lax.bitcast_convert_type((bits[..., None] >> shifts).astype(word), aval.dtype)
    shifts = lax.iota(word, x.shape[-1]) * (8 * x.dtype.itemsize)
    return lax.bitcast_convert_type((bits.astype(word) << shifts).sum(-1, dtype=word), aval.dtype)


def _reduce_precision(eqn: Equation, x: Any) -> Any:
    info, word = jnp.finfo(x.dtype), _unsigned(x.dtype).type
    bits, dropped = lax.bitcast_convert_type(x, word), info.nmant - eqn.params["mantissa_bits"]
    if dropped > 0:
        bits = (bits + word((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)) >> dropped << dropped
    rounded = lax.bitcast_convert_type(bits, x.dtype)
    if eqn.params["exponent_bits"] < info.nexp:
        bias = 2 ** (eqn.params["exponent_bits"] - 1) - 1
        rounded = jnp.where(abs(rounded) >= 2.0 ** (bias + 1), rounded * np.inf, rounded)
        rounded = jnp.where(abs(rounded) < 2.0 ** (1 - bias), rounded * 0, rounded)
    return jnp.where(x != x, x, rounded)


EXPANSIONS: dict[str, Callable[..., Any]] = {
    "bitcast_convert_type": _bitcast_to_other_width,
    "bitcast": lambda eqn, x: bitcast(x, eqn.params["ty"], eqn.params.get("dim", -2)),
    "reduce_precision": _reduce_precision,
}
