"""The elementary functions on vectors of float32, within a few units in the last place.

Each reduces its argument to a short interval, and evaluates a polynomial that is fitted there on first use.
Float64, and the functions that are missing here, go to the C library one lane at a time.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.instructions import Reg, fma, select
from torch_pallas.backends.cpu.codegen.numbers import is_nan
from torch_pallas.rewrites.special import fitted_coefficients

_LN2 = math.log(2)


def _fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> Callable[[Reg], Reg]:
    def evaluate(x: Reg) -> Reg:
        first, *others = fitted_coefficients(function, low, high, degree)
        return functools.reduce(lambda total, term: fma(total, x, term), others, ir.constant(first, x.scalar))

    return evaluate


def _odd(function: Callable[[float], float], high: float, degree: int) -> Callable[[Reg], Reg]:
    """For a function that starts as `x + c * x**3`."""
    rest = _fitted(lambda square: (function(square**0.5) / square**0.5 - 1) / square, 0, high**2, degree)
    return lambda x: fma(rest(x * x) * (x * x), x, x)


def _series(first: int, term: Callable[[int], float]) -> Callable[[float], float]:
    return lambda x: sum(term(n) * x ** (n - first) for n in range(first, first + 40))


def _scaled_erfc(x: float) -> float:
    return math.erfc(x) * math.exp(x * x)


_EXP_REST = _series(2, lambda n: 1 / math.factorial(n))  # (exp(x) - 1 - x) / x**2
_EXP, _EXPM1 = _fitted(_EXP_REST, -_LN2 / 2, _LN2 / 2, 4), _fitted(_EXP_REST, -0.7, 0.7, 6)
_LOG = _fitted(_series(2, lambda n: (-1) ** (n + 1) / n), 0.5**0.5 - 1, 2**0.5 - 1, 8)
_LOG_OF_RATIO = _fitted(_series(0, lambda n: 2 / (2 * n + 1)), 0, 0.0295, 5)
_TANH, _SIN, _ATAN = _odd(math.tanh, 0.6, 4), _odd(math.sin, math.pi / 4, 3), _odd(math.atan, 1, 8)
_COS = _fitted(lambda square: (math.cos(square**0.5) - 1) / square, 0, (math.pi / 4) ** 2, 3)
_ERF = _fitted(lambda square: math.erf(square**0.5) / square**0.5 - 1, 0, 1, 6)
_LOG_ERFC = _fitted(lambda x: math.log(math.erfc(x + 1)), 0, 3, 8)
_ERFCX = _fitted(lambda u: _scaled_erfc((2 + 2 * u) / (1 - u)) * ((2 + 2 * u) / (1 - u) + 1), -1, 0.65, 9)


def _with_sign(size: Reg, source: Reg) -> Reg:
    return ir.intrinsic("copysign", size, source)


def sqrt(x: Reg) -> Reg:
    return ir.intrinsic("sqrt", x)


def _minus_multiple(x: Reg, n: Reg, unit: float) -> Reg:
    """Return `x - n * unit`, with `unit` in more bits than a float32 has."""
    high = float(np.float32(unit))
    return fma(n, high - unit, fma(n, -high, x))


_ROUNDER = 1.5 * 2**23  # adding it leaves an integer in the low bits


def _scaled_exp(rest: Reg, shifted: Reg) -> Reg:
    """Return `exp(rest) * 2**n`, where `shifted` is `n + _ROUNDER`."""
    near = fma(fma(_EXP(rest), rest, 1), rest, 1)
    return ir.cast("bitcast", ir.bits_of(near) + (ir.bits_of(shifted) << 23), "float")


def _limited(y: Reg, x: Reg, low: float, high: float) -> Reg:
    return select(x < low, 0, select(x <= high, y, x + math.inf))


def exp(x: Reg) -> Reg:
    shifted = fma(x, 1 / _LN2, _ROUNDER)
    return _limited(
        _scaled_exp(_minus_multiple(x, shifted - _ROUNDER, _LN2), shifted), x, -87.33654, 88.72283
    )


def exp2(x: Reg) -> Reg:
    shifted = x + _ROUNDER
    return _limited(_scaled_exp((x - (shifted - _ROUNDER)) * _LN2, shifted), x, -126, 127.99999)


def expm1(x: Reg) -> Reg:
    return select(abs(x) < 0.7, _with_sign(fma(_EXPM1(x) * x, x, x), x), exp(x) - 1)


def _exponent_and_rest(x: Reg) -> tuple[Reg, Reg]:
    """Return `e` and `f`, between -0.3 and 0.42, for which `x` is `2**e * (1 + f)`."""
    bits = ir.bits_of(x)
    exponent = ir.binary("ashr", bits - ir.bits_of(ir.constant(0.5**0.5, "float")), 23)
    return ir.cast("sitofp", exponent, "float"), ir.cast("bitcast", bits - (exponent << 23), "float") - 1


def _log_at_ends(y: Reg, x: Reg) -> Reg:
    return select(x > 0, select(x < math.inf, y, x), select(ir.compare("oeq", x, 0), -math.inf, x * math.nan))


def log(x: Reg) -> Reg:
    exponent, f = _exponent_and_rest(x)
    return _log_at_ends(fma(exponent, _LN2, fma(_LOG(f) * f, f, f)), x)


def log2(x: Reg) -> Reg:
    exponent, f = _exponent_and_rest(x)
    return _log_at_ends(fma(fma(_LOG(f) * f, f, f), 1 / _LN2, exponent), x)


def log1p(x: Reg) -> Reg:
    whole = x + 1
    lost = select((whole > 0) & (whole < 2**24), (x - (whole - 1)) / whole, 0)
    return select(ir.compare("oeq", x, 0), x, log(whole) + lost)


def power(x: Reg, y: Reg) -> Reg:
    """The exponent of the result is worked out in float64, since its error is multiplied by up to 128."""
    if y == ir.constant(0.5, "float"):
        return select(x <= -math.inf, math.inf, sqrt(x) + 0)
    if y == ir.constant(2, "float"):
        return x * x
    size, wide = abs(x), lambda value: ir.cast("fpext", value, "double")
    exponent, f = map(wide, _exponent_and_rest(size))
    ratio = f / (f + 2)
    scaled = fma(_LOG_OF_RATIO(ratio * ratio) * ratio, 1 / _LN2, exponent) * wide(y)
    rough = ir.cast("fptrunc", scaled, "float")
    shifted = rough + _ROUNDER
    result = _scaled_exp(ir.cast("fptrunc", (scaled - wide(shifted - _ROUNDER)) * _LN2, "float"), shifted)
    result = select(rough < -126, 0, select(scaled < 128 - 2**-24, result, math.inf))
    is_plain, is_whole = (size > 0) & (size < math.inf), ir.compare("oeq", ir.intrinsic("floor", y), y)
    result = select(is_plain, result, select((size > 1) ^ (y < 0), math.inf, ir.constant(0, "float")))
    is_odd = is_whole & ir.compare("one", ir.intrinsic("floor", y * 0.5), y * 0.5)
    result = select(is_odd, _with_sign(result, x), result)
    result = select(is_nan(x) | is_nan(y) | ((x < 0) & is_plain & ~is_whole), math.nan, result)
    is_one = ir.compare("oeq", y, 0) | ir.compare(
        "oeq", select(ir.compare("oeq", abs(y), math.inf), size, x), 1
    )
    return select(is_one, 1, result)


def logistic(x: Reg) -> Reg:
    return 1 / (1 + (exp(-x) if x.scalar == "float" else in_library("exp", -x)))


def tanh(x: Reg) -> Reg:
    size = abs(x)
    return _with_sign(select(size < 0.6, _TANH(size), 1 - 2 / (exp(size + size) + 1)), x)


def _half_exp(size: Reg) -> Reg:
    root = exp(size * 0.5)
    return select(size < 88, exp(size) * 0.5, root * 0.5 * root)


def sinh(x: Reg) -> Reg:
    less_one = expm1(abs(x))
    return _with_sign(select(abs(x) < 9, (less_one + less_one / (less_one + 1)) * 0.5, _half_exp(abs(x))), x)


def cosh(x: Reg) -> Reg:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def asinh(x: Reg) -> Reg:
    size = abs(x)
    near = size + size * size / (1 + sqrt(fma(size, size, 1)))
    return _with_sign(
        log1p(select(size < 2**24, near, size)) + select(size < 2**24, 0, ir.constant(_LN2, "float")), x
    )


def acosh(x: Reg) -> Reg:
    over = x - 1
    near = over + sqrt(over * (x + 1))
    result = log1p(select(x < 2**24, near, x)) + select(x < 2**24, 0, ir.constant(_LN2, "float"))
    return select(x < 1, math.nan, result)


def atanh(x: Reg) -> Reg:
    return _with_sign(log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x)


def erf(x: Reg) -> Reg:
    size = abs(x)
    far = 1 - exp(_LOG_ERFC(select(size > 4, 4, size) - 1))
    return select(size < 1, fma(_ERF(x * x), x, x), _with_sign(far, x))


def erfc(x: Reg) -> Reg:
    """It is `exp(-x**2)` times a smooth factor. The square is never rounded, since `exp` would magnify that."""
    size = select(abs(x) > 9.3, 9.3, abs(x))
    shifted = fma(size * size, -1 / _LN2, _ROUNDER)
    n, coarse = shifted - _ROUNDER, round(_LN2 * 2**12) / 2**12  # so that `n * coarse` is exact
    decay = _scaled_exp(fma(n, coarse - _LN2, fma(-size, size, n * -coarse)), shifted)
    result = _ERFCX((size - 2) / (size + 2)) / (size + 1) * decay
    return select(x < 0, 2 - result, result)


def _circular(name: str, x: Reg) -> Reg:
    """The argument is reduced in float64, which is exact enough up to 2**28. Past that the C library takes over."""
    wide, rounder = ir.cast("fpext", x, "double"), 1.5 * 2**52
    shifted = fma(wide, 2 / math.pi, rounder)
    turns = shifted - rounder
    # The second term is what math.pi / 2 lacks of the true number.
    rest = ir.cast("fptrunc", fma(turns, -math.cos(math.pi / 2), fma(turns, -math.pi / 2, wide)), "float")
    quarter = ir.with_bits(ir.bits_of(shifted), 32) + int(name == "cos")
    sine, cosine, is_odd = _SIN(rest), fma(_COS(rest * rest), rest * rest, 1), ir.with_bits(quarter, 1)
    if name == "tan":
        near = select(is_odd, -cosine, sine) / select(is_odd, sine, cosine)
    else:
        near = ir.cast("bitcast", ir.bits_of(select(is_odd, cosine, sine)) ^ ((quarter & 2) << 30), "float")
    result = ir.Variable(near if name == "cos" else select(ir.compare("oeq", x, 0), x, near))
    is_far = abs(x) > 2**28
    with ir.when(ir.any_lane(is_far)):
        result.set(select(is_far, in_library(name, x), result.get()))
    return result.get()


def atan2(y: Reg, x: Reg) -> Reg:
    is_steep = abs(y) > abs(x)
    low, high = select(is_steep, abs(x), abs(y)), select(is_steep, abs(y), abs(x))
    ratio = select(ir.compare("oeq", low, high), select(high > 0, 1, high), low / high)
    angle = select(is_steep, math.pi / 2 - _ATAN(ratio), _ATAN(ratio))
    return _with_sign(select(ir.bits_of(x) < 0, math.pi - angle, angle), y)


def _other_side(x: Reg) -> Reg:
    return sqrt((1 - x) * (1 + x))


def in_library(name: str, *numbers: Reg) -> Reg:
    args = ir.alike(*numbers)
    name, scalar, lanes = name + "f" * (args[0].scalar == "float"), args[0].scalar, args[0].lanes
    if lanes == 1:
        return ir.call(name, args, scalar)
    result = ir.Variable(args[0])
    with ir.counting(lanes, stores=False) as lane:
        one = ir.call(name, [ir.emit(f"extractelement {x}, {lane}", scalar) for x in args], scalar)
        result.set(ir.emit(f"insertelement {result.get()}, {one}, {lane}", scalar, lanes))
    return result.get()


# By the name that both JAX and C give each. None where the C library has the only version.
OF_FLOAT32: dict[str, Callable[..., Reg] | None] = {
    **{
        f.__name__: f
        for f in (exp, exp2, expm1, log, log2, log1p, tanh, sinh, cosh, asinh, acosh, atanh, erf, erfc)
    },
    **{name: functools.partial(_circular, name) for name in ("sin", "cos", "tan")},
    "pow": power,
    "atan2": atan2,
    "atan": lambda x: atan2(x, ir.constant(1, "float")),
    "asin": lambda x: atan2(x, _other_side(x)),
    "acos": lambda x: atan2(_other_side(x), x),
    **dict.fromkeys(("cbrt", "lgamma")),
}


def elementary(name: str, *args: Reg) -> Reg:
    own = OF_FLOAT32[name]
    return own(*args) if own and args[0].scalar == "float" else in_library(name, *args)
