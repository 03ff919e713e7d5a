"""How each dtype lies in memory and in a register, and conversions between them.

A float of under 32 bits is a float32 in a register, which is rounded after each operation.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.instructions import Reg, select

BFLOAT16, FLOAT16, FLOAT32, INT32 = map(np.dtype, (jnp.bfloat16, np.float16, np.float32, np.int32))
_E4M3, _E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
_FLOATS = {
    **dict.fromkeys((_E4M3, _E5M2, BFLOAT16, FLOAT16, FLOAT32), "float"),
    np.dtype(np.float64): "double",
}


def has_type(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype in _FLOATS or dtype.kind in "biu")


def is_float(dtype: np.dtype) -> bool:
    return dtype in _FLOATS


def in_register(dtype: np.dtype) -> str:
    return _FLOATS.get(dtype) or ("i1" if dtype == np.bool_ else in_memory(dtype))


def in_memory(dtype: np.dtype) -> str:
    return _FLOATS[dtype] if is_float(dtype) and dtype.itemsize >= 4 else f"i{8 * dtype.itemsize}"


def literal(value: Any, dtype: np.dtype) -> Reg:
    return ir.constant(np.asarray(value).astype(dtype)[()], in_register(dtype))


def blank(dtype: np.dtype) -> Reg:
    """What memory holds that nothing has written, as in Pallas's interpreter."""
    return literal(math.nan if is_float(dtype) else np.iinfo(dtype).min if dtype.kind == "i" else 0, dtype)


def decoded(x: Reg, dtype: np.dtype) -> Reg:
    """Turn what was loaded into its value."""
    if dtype == np.bool_:
        return ir.compare("ne", x, 0)
    if dtype == BFLOAT16:
        return ir.cast("bitcast", ir.with_bits(x, 32) << 16, "float")
    if dtype == FLOAT16:
        return ir.cast("fpext", ir.cast("bitcast", x, "half"), "float")
    if dtype == _E5M2:
        return decoded(ir.with_bits(x, 16) << 8, FLOAT16)
    if dtype == _E4M3:  # with a zero before its exponent, it is a float16 that is 256 times too small
        half = (ir.with_bits(x, 16, signed=True) << 7) & 0xBFFF
        return select(ir.compare("eq", x & 0x7F, 0x7F), math.nan, decoded(half, FLOAT16) * 256)
    return x


def encoded(x: Reg, dtype: np.dtype) -> Reg:
    """Turn a value, which `dtype` can hold, into what is stored."""
    if dtype == np.bool_:
        return ir.with_bits(x, 8)
    if dtype == BFLOAT16:
        return ir.with_bits(ir.bits_of(x) >> 16, 16)
    if dtype == FLOAT16:
        return ir.cast("bitcast", ir.cast("fptrunc", x, "half"), "i16")
    if dtype == _E5M2:
        return ir.with_bits(encoded(x, FLOAT16) >> 8, 8)
    if dtype == _E4M3:
        half = encoded(x * 2**-8, FLOAT16)
        return select(is_nan(x), 0x7F, ir.with_bits(((half >> 7) & 0x7F) | ((half >> 8) & 0x80), 8))
    return x


def is_nan(x: Reg) -> Reg:
    return ir.compare("uno", x, x)


def rounded(x: Reg, dtype: np.dtype) -> Reg:
    """Round to the nearest number of `dtype`, and to the even one of two."""
    if dtype == BFLOAT16:
        return _as_bfloat16(x)
    if dtype == FLOAT16:
        return decoded(encoded(x, dtype), dtype)
    if dtype not in (_E4M3, _E5M2):
        return x
    # Adding a power of two pushes the unwanted bits out of the number.
    info, size = jnp.finfo(dtype), abs(x)
    least, most = (ir.bits_of(ir.constant(limit, "float")) for limit in (info.tiny, info.max))
    power = ir.intrinsic("umin", ir.intrinsic("umax", ir.bits_of(size), least), most) & 0x7F800000
    big = ir.cast("bitcast", power, "float") * 2.0 ** (23 - info.nmant)
    size = (size + big) - big
    size = select(size > float(info.max), math.inf if dtype == _E5M2 else math.nan, size)
    return ir.intrinsic("copysign", size, x)


def _as_bfloat16(x: Reg) -> Reg:
    if x.lanes % 16 == 0 and ir.function().processor.has("avx512bf16"):
        name, sixteens = "llvm.x86.avx512bf16.cvtneps2bf16.512", range(0, x.lanes, 16)
        halves = [
            ir.cast("bitcast", ir.call(name, [ir.part(x, n, 16)], "bfloat", 16), "i16") for n in sixteens
        ]
        return decoded(functools.reduce(ir.joined, halves), BFLOAT16)
    bits = ir.bits_of(x)
    nearest = select(is_nan(x), bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
    return ir.cast("bitcast", nearest & 0xFFFF0000, "float")


def converted(x: Reg, source: np.dtype, target: np.dtype) -> Reg:
    scalar = in_register(target)
    if source == target:
        return x
    if target == np.bool_:
        return ir.compare("une" if x.is_float else "ne", x, 0)
    if not is_float(target):
        return (
            _saturated(x, target)
            if x.is_float
            else ir.with_bits(x, int(scalar[1:]), signed=source.kind == "i")
        )
    if x.is_float:
        return rounded(ir.cast("fpext" if scalar == "double" else "fptrunc", x, scalar), target)
    y = ir.cast("sitofp" if source.kind == "i" else "uitofp", x, scalar)
    return y if source.itemsize < target.itemsize else rounded(y, target)


def _saturated(x: Reg, target: np.dtype) -> Reg:
    """Truncate as XLA does: NaN gives 0, and what is out of range the nearest end."""
    info, bits = np.iinfo(target), 8 * target.itemsize
    y = ir.cast("fptoui" if info.min == 0 and bits >= 32 else "fptosi", x, f"i{max(bits, 32)}")
    y = select(x >= float(info.max + 1), info.max, select(x <= float(info.min), info.min, y))
    return ir.with_bits(select(is_nan(x), 0, y), bits)
