"""Operations on each element alone."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from torch_pallas._private.types import Equation
from torch_pallas.backends.gpu.codegen import arrays
from torch_pallas.backends.gpu.codegen.arrays import Array
from torch_pallas.backends.gpu.codegen.unit import Emitter, unit
from torch_pallas.backends.gpu.ttir import arith, casts, tensors
from torch_pallas.backends.gpu.ttir.ops import BOOL, F32, Value, emit

Function = Callable[..., Value]

# Primitives that are a function of the same name in libdevice and ocml.
_LIBRARY = (
    *("sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "cbrt", "floor", "ceil", "erf", "erfc", "lgamma"),
)


def _library(function: str, *operands: Value) -> Value:
    args, bits = tensors.aligned(*operands), 8 * operands[0].dtype.itemsize
    cuda = unit().target.platform == "cuda"
    symbol = f"__nv_{function}{'f' * (bits == 32)}" if cuda else f"__ocml_{function}_f{bits}"
    return emit("tt.extern_elementwise", args, args[0].like(), symbol=symbol, function=function)


def _exponential(name: str, x: Value) -> Value:
    """`exp2` is one instruction, and gives 0 for a subnormal result, as the CPU and a TPU do. `exp` is five."""
    if x.dtype != F32:
        return _library(name, x)
    return emit("math.exp2", [x if name == "exp2" else arith.mul(x, np.log2(np.e))], x.like())


def widened(value: Value, least: int = 4) -> Value:
    """Floats of fewer than `least` bytes as float32."""
    narrow = tensors.is_float(value.dtype) and value.dtype.itemsize < least
    return casts.convert(value, F32) if narrow else value


def _negated(x: Value) -> Value:
    return arith.mul(x, -1.0) if tensors.is_float(x.dtype) else arith.sub(0, x)


def _absolute(x: Value) -> Value:
    return emit("math.absf", [x], x.like()) if tensors.is_float(x.dtype) else arith.maximum(x, _negated(x))


def _sign(x: Value) -> Value:
    return arith.select(arith.compare("gt", x, 0), 1, arith.select(arith.compare("lt", x, 0), -1, x))


def _divided(kind: str, a: Value, b: Value) -> Value:
    if tensors.is_float(a.dtype):
        return arith.div(a, b) if kind == "div" else _library("fmod", a, b)
    # Dividing an integer by 0 is undefined in LLVM, and padding often holds 0. These are XLA's answers.
    by_zero = arith.compare("eq", b, 0)
    result = arith.binary(kind, a, arith.select(by_zero, 1, b))
    return arith.select(by_zero, -1 if kind == "div" else a, result)


def _shifted(kind: str, x: Value, amount: Value) -> Value:
    bits = 8 * x.dtype.itemsize
    in_range = arith.within(amount, bits)
    result = arith.binary(kind, x, arith.select(in_range, amount, bits - 1))
    return result if kind == "shift_right_arithmetic" else arith.select(in_range, result, 0)


def _integer_power(x: Value, exponent: int) -> Value:
    if exponent < 0:
        return _divided("div", tensors.constant(1, x.dtype), _integer_power(x, -exponent))
    if exponent < 2:
        return x if exponent else tensors.constant(1, x.dtype)
    half = _integer_power(arith.mul(x, x), exponent // 2)
    return arith.mul(half, x) if exponent % 2 else half


def _chosen(which: Value, *cases: Value) -> Value:
    if which.dtype == BOOL:
        return arith.select(which, cases[-1], cases[0])
    pick = lambda chosen, case: arith.select(arith.compare("ge", which, case[0]), case[1], chosen)
    return functools.reduce(pick, enumerate(cases[1:], 1), cases[0])


def _next_after(x: Value, towards: Value) -> Value:
    bits, (a, b) = casts.bitcast(x, tensors.bits_of(x.dtype)), (widened(x), widened(towards))
    outwards = arith.compare("eq", arith.compare("lt", a, b), arith.compare("gt", a, 0))
    moved = arith.add(bits, arith.select(outwards, tensors.constant(1, bits.dtype), -1))
    least = arith.select(
        arith.compare("gt", b, 0), tensors.constant(1, bits.dtype), arith.limits(bits.dtype)[0] + 1
    )
    result = casts.bitcast(arith.select(arith.compare("eq", a, 0), least, moved), x.dtype)
    result = arith.select(arith.compare("eq", a, b), towards, result)
    return arith.select(arith.both(arith.compare("eq", a, a), arith.compare("eq", b, b)), result, np.nan)


def _rounded(eqn: Equation, x: Value) -> Value:
    return _library(
        "rint" if eqn.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN else "round", x
    )


def _assembly(eqn: Equation, *args: Value) -> Value:
    options = {key: eqn.params[key] for key in ("asm", "constraints", "pack")}
    operands = tensors.aligned(*args)
    result = Value(operands[0].shape, eqn.outvars[0].aval.dtype)
    return emit("tt.elementwise_inline_asm", operands, result, **options)


def _rule(function: Function, least: int = 4, *, takes_equation: bool = False) -> Emitter:
    """Floats of fewer than `least` bytes are computed in float32."""

    def rule(eqn: Equation, *operands: Array) -> Any:
        aval = eqn.outvars[0].aval
        apply = functools.partial(function, eqn) if takes_equation else function
        if len(eqn.outvars) > 1:
            raise unit().refusal(f"its `{eqn.primitive.name}` has several results")

        def formula(window: Any) -> Value:
            return casts.convert(apply(*(widened(a.at(window), least) for a in operands)), aval.dtype)

        zero_padded = eqn.primitive.name == "convert_element_type" and operands[0].zero_padded
        result = arrays.computed(aval, formula, operands, zero_padded=zero_padded)
        return [result] if eqn.primitive.multiple_results else result

    return rule


def _library_rule(function: Function) -> Emitter:
    def rule(eqn: Equation, *operands: Array) -> Any:
        if operands[0].dtype.itemsize < 4:
            unit().note(f"computed {operands[0].dtype} functions in float32", "Triton has them only there")
        return _rule(function)(eqn, *operands)

    return rule


def _product(eqn: Equation, a: Value, b: Value) -> Value:
    dtype = eqn.outvars[0].aval.dtype
    return arith.mul(*(widened(casts.convert(value, dtype), 2) for value in (a, b)))


def _converted(eqn: Equation, x: Array) -> Array:
    """A product of widened operands is exact in their own type, at twice the speed."""
    result, source = _rule(lambda x: x, 0)(eqn, x), x.exact_in or x.dtype
    is_widened = result.dtype == F32 and source.itemsize == 2 and tensors.is_float(source)
    return dataclasses.replace(result, exact_in=source) if is_widened else result


def _bitcast(eqn: Equation, x: Array) -> Any:
    aval = eqn.outvars[0].aval
    if aval.dtype.itemsize != x.dtype.itemsize:
        return NotImplemented
    return arrays.computed(aval, lambda window: casts.bitcast(x.at(window), aval.dtype), [x])


_each = functools.partial
RULES: dict[str, Emitter] = {
    **{name: _library_rule(_each(_library, name)) for name in _LIBRARY},
    **{name: _library_rule(_each(_exponential, name)) for name in ("exp", "exp2")},
    **{name: _rule(_each(arith.binary, name)) for name in ("max", "min", "and", "or", "xor")},
    **{name: _rule(_each(arith.compare, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: _rule(_each(_divided, name)) for name in ("div", "rem")},
    **{n: _rule(_each(_shifted, n)) for n in ("shift_left", "shift_right_logical", "shift_right_arithmetic")},
    **dict.fromkeys(("add", "add_any"), _rule(arith.add, 2)),
    "sub": _rule(arith.sub, 2),
    "mul": _rule(_product, 0, takes_equation=True),
    "neg": _rule(_negated, 2),
    "abs": _rule(_absolute),
    "sign": _rule(lambda x: arith.minimum(x, 1) if x.dtype.kind == "u" else _sign(x)),
    "not": _rule(lambda x: arith.binary("xor", x, -1)),
    "square": _rule(lambda x: arith.mul(x, x), 2),
    "one_minus_square": _rule(lambda x: arith.mul(arith.add(1, x), arith.sub(1, x))),
    "fmuladd": _rule(lambda a, b, c: arith.add(arith.mul(a, b), c)),
    "reciprocal": _rule(lambda x: arith.div(1, x)),
    "integer_pow": _rule(lambda eqn, x: _integer_power(x, eqn.params["y"]), takes_equation=True),
    "pow": _library_rule(lambda x, y: _library("pow", x, casts.convert(y, x.dtype))),
    "erf_inv": _library_rule(_each(_library, "erfinv")),
    "logistic": _library_rule(lambda x: arith.div(1, arith.add(1, _exponential("exp", _negated(x))))),
    "round": _rule(_rounded, takes_equation=True),
    "is_finite": _rule(lambda x: arith.compare("lt", _absolute(x), np.inf)),
    "clamp": _rule(lambda low, x, high: arith.minimum(arith.maximum(x, low), high)),
    "select_n": _rule(_chosen, 2),
    "nextafter": _rule(_next_after, 0),
    "convert_element_type": _converted,
    "bitcast_convert_type": _bitcast,
    **{f"elementwise_inline_asm{end}": _rule(_assembly, 0, takes_equation=True) for end in ("", "_p")},
}
