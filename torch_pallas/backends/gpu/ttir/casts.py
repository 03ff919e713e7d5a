"""Conversions with the results that XLA gives.

Floats of 8 bits are bytes in the IR. Triton's own conversions saturate, and exist only on some chips.
"""

import jax.numpy as jnp
import numpy as np

from torch_pallas.backends.gpu.ttir.arith import (
    add,
    binary,
    both,
    bounded,
    compare,
    limits,
    maximum,
    mul,
    select,
    span_of,
)
from torch_pallas.backends.gpu.ttir.ops import BOOL, F32, I8, I32, Value, emit
from torch_pallas.backends.gpu.ttir.tensors import constant, is_float, number_of

_POWERS = "float8_e8m0fnu"  # only an exponent, for the scales of block formats
FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", _POWERS)


def bitcast(value: Value, dtype: np.dtype) -> Value:
    return value if value.dtype == dtype else emit("tt.bitcast", [value], Value(value.shape, dtype))


def convert(value: Value, dtype: np.dtype) -> Value:
    source, number = value.dtype, number_of(value)
    if source == dtype:
        return value
    if any(
        is_float(one) and one.itemsize < 4 and other != F32
        for one, other in ((source, dtype), (dtype, source))
    ):
        return convert(convert(value, F32), dtype)
    if dtype == BOOL:
        return compare("ne", value, 0)
    if is_float(source) and not is_float(dtype):
        return _saturated(value, dtype)
    if number is not None:
        return constant(number, dtype)
    if _POWERS in (source.name, dtype.name):
        return _from_power(value) if dtype == F32 else _to_power(value, dtype)
    if source.name in FLOAT8 or dtype.name in FLOAT8:
        return _from_float8(value) if dtype == F32 else _to_float8(value, dtype)
    wider, sign = source == BOOL or dtype.itemsize > source.itemsize, "s" if source.kind == "i" else "u"
    if is_float(source):
        name = "arith.extf" if wider else "arith.truncf"
    elif is_float(dtype):
        name = f"arith.{sign}itofp"
    elif wider:
        name = f"arith.ext{sign}i"
    else:
        name = "tt.bitcast" if dtype.itemsize == source.itemsize else "arith.trunci"
    return bounded(name, [value], dtype, None if is_float(dtype) else span_of(value))


def _saturated(value: Value, dtype: np.dtype) -> Value:
    """Floats beyond the range of an integer type go to its ends, and NaN to 0."""
    low, high = limits(dtype)
    too_big = compare("ge", value, float(high + 1))
    safe = select(compare("eq", value, value), maximum(select(too_big, 0.0, value), float(low)), 0.0)
    return select(
        too_big, high, bounded("arith.fptosi" if dtype.kind == "i" else "arith.fptoui", [safe], dtype, None)
    )


def _from_power(value: Value) -> Value:
    byte = convert(bitcast(value, np.dtype(np.uint8)), I32)
    power = bitcast(maximum(binary("shift_left", byte, 23), 1 << 22), F32)
    return select(compare("eq", byte, 0xFF), np.nan, power)


def _to_power(value: Value, dtype: np.dtype) -> Value:
    bits = bitcast(value, I32)
    nearest = binary("shift_right_logical", add(bits, 1 << 22), 23)
    in_range = both(compare("gt", bits, 0), compare("lt", nearest, 0xFF))
    return bitcast(convert(select(in_range, nearest, 0xFF), I8), dtype)


def _byte(number: float, dtype: np.dtype) -> int:
    return int(np.asarray(number, np.float32).astype(dtype).view(np.uint8))


def _from_float8(value: Value) -> Value:
    dtype, info = value.dtype, jnp.finfo(value.dtype)
    byte = convert(bitcast(value, np.dtype(np.uint8)), I32)
    size = both(byte, 0x7F)
    normal = bitcast(add(binary("shift_left", size, 23 - info.nmant), (126 + info.minexp) << 23), F32)
    tiny = mul(convert(size, F32), 2.0 ** (info.minexp - info.nmant))
    result = select(compare("lt", size, 1 << info.nmant), tiny, normal)
    if dtype.name.endswith("fnuz"):
        result = select(compare("eq", byte, 0x80), np.nan, result)
    else:
        result = select(compare("gt", size, _byte(info.max, dtype)), np.nan, result)
    if dtype.name == "float8_e5m2":
        result = select(compare("eq", size, _byte(np.inf, dtype)), np.inf, result)
    return select(compare("ge", byte, 0x80), mul(result, -1.0), result)


def _to_float8(value: Value, dtype: np.dtype) -> Value:
    info, bits = jnp.finfo(dtype), bitcast(value, I32)
    size, dropped = both(bits, 0x7FFFFFFF), 23 - info.nmant
    odd = both(binary("shift_right_logical", size, dropped), 1)
    rounded = binary("shift_right_logical", add(add(size, (1 << dropped - 1) - 1), odd), dropped)
    # Adding a float whose last place is the least subnormal rounds to a whole number of those.
    tiny = both(bitcast(add(bitcast(size, F32), 2.0 ** (info.minexp + dropped)), I32), 0xFF)
    code = select(
        compare("lt", size, (127 + info.minexp) << 23), tiny, add(rounded, -(126 + info.minexp << info.nmant))
    )
    negative = compare("lt", bits, 0)
    if dtype.name.endswith("fnuz"):
        negative = both(negative, compare("ne", code, 0))
    code = select(compare("gt", code, _byte(info.max, dtype)), _byte(np.inf, dtype), code)
    code = select(compare("ne", value, value), _byte(np.nan, dtype), code)
    return bitcast(convert(select(negative, binary("or", code, 0x80), code), I8), dtype)
