"""64-bit integer arithmetic on pairs of 32-bit words, each held as an int32.

a + b      low = a.low + b.low;  high = a.high + b.high + (low is below a.low, unsigned)
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.types import Array

MIN, MAX = np.int32(-(2**31)), np.int32(2**31 - 1)


class Words(NamedTuple):
    low: Any
    high: Any
    # The nearest int32, which is all that an index or a comparison with a small number needs. It is worked out
    # before a value is broadcast or enters a kernel, and whichever of the three is not used is dropped.
    near: Any


def joined(low: Array, high: Array, signed: bool = True) -> Words:
    low, high = jnp.broadcast_arrays(low, high)
    fits = (high == low >> 31) if signed else (high == 0) & (low >= 0)
    return Words(low, high, jnp.where(fits, low, (high >> 31) ^ MAX if signed else MAX))


def extended(x: Array | np.int32) -> Words:
    return Words(x, jnp.asarray(x) >> 31, x)


def constant(value: np.ndarray) -> Words:
    near = np.clip(value, 0 if value.dtype == np.uint64 else MIN, MAX)
    return Words(*(np.asarray(x).astype(np.int32)[()] for x in (value, value >> value.dtype.type(32), near)))


def where(condition: Array | bool, a: Words, b: Words) -> Words:
    return Words(*(jnp.where(condition, x, y) for x, y in zip(a, b)))


def _down(x: Array, bits: Array | int) -> Array:
    return lax.shift_right_logical(*jnp.broadcast_arrays(x, jnp.int32(bits)))


def _is_below(a: Array, b: Array) -> Array:
    return (a ^ MIN) < (b ^ MIN)


def is_less(a: Words, b: Words, signed: bool) -> Array:
    return ((a.high < b.high) if signed else _is_below(a.high, b.high)) | (
        (a.high == b.high) & _is_below(a.low, b.low)
    )


def is_equal(a: Words, b: Words) -> Array:
    return (a.low == b.low) & (a.high == b.high)


def add(a: Words, b: Words) -> Words:
    low = jnp.add(a.low, b.low)
    return joined(low, a.high + (b.high + _is_below(low, a.low).astype(np.int32)))


def subtract(a: Words, b: Words) -> Words:
    return joined(
        jnp.subtract(a.low, b.low), jnp.subtract(a.high, b.high) - _is_below(a.low, b.low).astype(np.int32)
    )


def negated(a: Words, only: Array | bool = True) -> Words:
    return where(only, subtract(extended(np.int32(0)), a), a)


def multiply(a: Words, b: Words) -> Words:
    (a0, a1), (b0, b1) = ((jnp.bitwise_and(x.low, 0xFFFF), _down(x.low, 16)) for x in (a, b))
    first = a1 * b0 + _down(a0 * b0, 16)
    second = a0 * b1 + (first & 0xFFFF)
    carried = a1 * b1 + _down(first, 16) + _down(second, 16)
    return joined(
        jnp.multiply(a.low, b.low), carried + jnp.multiply(a.low, b.high) + jnp.multiply(a.high, b.low)
    )


def shift_left(a: Words, by: Any) -> Words:
    bits, is_far = by & 31, by >= 32
    low = jnp.left_shift(a.low, bits)
    high = jnp.left_shift(a.high, bits) | _down(_down(a.low, 1), 31 - bits)
    is_out = (by < 0) | (by > 63)
    return joined(jnp.where(is_far | is_out, 0, low), jnp.where(is_out, 0, jnp.where(is_far, low, high)))


def shift_right(a: Words, by: Any, arithmetic: bool) -> Words:
    bits, is_far, fill = by & 31, by >= 32, jnp.right_shift(a.high, 31) if arithmetic else np.int32(0)
    high = jnp.right_shift(a.high, bits) if arithmetic else _down(a.high, bits)
    low = _down(a.low, bits) | (jnp.left_shift(a.high, 1) << (31 - bits))
    is_out = (by < 0) | (by > 63)
    return joined(
        jnp.where(is_out, fill, jnp.where(is_far, high, low)), jnp.where(is_far | is_out, fill, high)
    )


def limbs(a: Words, bits: int) -> list[Array]:
    """Cut into unsigned pieces, lowest first."""
    return [_down(word, start) & (2**bits - 1) for word in a[:2] for start in range(0, 32, bits)]


def from_limbs(parts: list[Array], bits: int) -> Words:
    """Join limbs into two words. A limb may have overflowed its width, and its carry is propagated."""
    return functools.reduce(add, (shift_left(extended(x), np.int32(n * bits)) for n, x in enumerate(parts)))


def divide(a: Words, b: Words, signed: bool, divisors: tuple[int, int]) -> tuple[Words, Words]:
    """Return the quotient, rounded towards zero, and the remainder. `divisors` bounds `b`."""
    (least, most), is_negative = divisors, jnp.less(a.high, 0) & signed
    size, flips = negated(a, is_negative), is_negative
    if least == most > 0 and most.bit_count() == 1:
        bits = np.int32(most.bit_length() - 1)
        quotient = shift_right(size, bits, arithmetic=False)
        mask = constant(np.asarray(most - 1, np.uint64))
        rest = joined(size.low & mask.low, size.high & mask.high)
    elif least > 0 and most <= 2**23:
        quotient, rest = _short_division(size, b.low, 16 if most <= 2**15 else 8)
    else:
        flips = is_negative ^ (jnp.less(b.high, 0) & signed)
        flips &= ~is_equal(b, extended(np.int32(0)))  # XLA's quotient by zero has every bit set
        quotient, rest = _long_division(size, negated(b, jnp.less(b.high, 0) & signed))
    return negated(quotient, flips), negated(rest, is_negative)


def _short_division(a: Words, divisor: Array, bits: int) -> tuple[Words, Words]:
    rest: Any = 0
    digits = []
    for limb in reversed(limbs(a, bits)):
        rest = (rest << bits) | limb
        digits.append(lax.div(*jnp.broadcast_arrays(rest, divisor)))
        rest = rest - digits[-1] * divisor
    pack = lambda half: functools.reduce(lambda word, digit: (word << bits) | digit, half)
    return joined(pack(digits[len(digits) // 2 :]), pack(digits[: len(digits) // 2])), extended(rest)


def _long_division(a: Words, b: Words) -> tuple[Words, Words]:
    """Divide one bit in each iteration. The quotient's bits are shifted into the dividend from the right."""

    def turn(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        moved = [(word << 1) | _down(lower, 31) for lower, word in zip(state, state[1:])]
        rest = joined(moved[1], moved[2])
        goes = ~is_less(rest, b, signed=False) | (state[3] < 0)
        return (state[0] << 1) | goes.astype(np.int32), moved[0], *where(goes, subtract(rest, b), rest)[:2]

    low, high, _ = jnp.broadcast_arrays(a.low, a.high, b.low)
    state = lax.fori_loop(0, 64, turn, (low, high, jnp.zeros_like(low), jnp.zeros_like(low)))
    return joined(*state[:2]), joined(*state[2:])


def leading_zeros(a: Words) -> Array:
    return jnp.where(a.high == 0, 32 + lax.clz(jnp.asarray(a.low)), lax.clz(jnp.asarray(a.high)))


def to_float(a: Words, signed: bool) -> Array:
    """Convert with a single rounding. The bits that are shifted out are kept as a sticky bit."""
    is_negative = jnp.less(a.high, 0) & signed
    size = negated(a, is_negative)
    extra = jnp.maximum(33 - leading_zeros(size), 0)
    top = shift_right(size, extra, arithmetic=False)
    is_inexact = ~is_equal(shift_left(top, extra), size)
    scale = lax.bitcast_convert_type((extra + 127) << 23, np.float32)
    return (top.low | is_inexact.astype(np.int32)).astype(np.float32) * jnp.where(is_negative, -scale, scale)


def from_float(x: Array, signed: bool) -> Words:
    """Round towards zero and saturate. NaN becomes 0."""
    x = jnp.asarray(x, np.float32)
    bits = lax.bitcast_convert_type(x, np.int32)
    exponent, mantissa = ((bits >> 23) & 255) - 150, extended((bits & (2**23 - 1)) | 2**23)
    size = where(
        exponent >= 0, shift_left(mantissa, exponent), shift_right(mantissa, -exponent, arithmetic=False)
    )
    info = np.iinfo(np.int64 if signed else np.uint64)
    least, greatest = (constant(np.asarray(end, info.dtype)) for end in (info.min, info.max))
    value = where(x >= float(info.max), greatest, where(x <= float(info.min), least, negated(size, x < 0)))
    return where(x == x, value, extended(np.int32(0)))


def extreme(
    a: Words, signed: bool, fold: Callable[[Array], Array], spread: Callable[[Array], Array], filler: Any
) -> Words:
    """Reduce by maximum or minimum: first the high words, then the low words of the elements that tie."""
    flip = np.int32(0) if signed else MIN
    high = fold(a.high ^ flip) ^ flip
    return joined(fold(jnp.where(a.high == spread(high), a.low ^ MIN, filler)) ^ MIN, high)
