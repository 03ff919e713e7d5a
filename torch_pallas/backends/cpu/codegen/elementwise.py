"""Element-wise operations, with XLA's results for division by zero, long shifts, NaN and overflow."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_pallas._private.types import Equation
from torch_pallas.backends.cpu.codegen import arrays, functions, numbers
from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.arrays import Array
from torch_pallas.backends.cpu.codegen.instructions import Reg, select
from torch_pallas.ir.traits import COMPARISONS


@dataclass(frozen=True)
class Operation:
    name: str
    given: np.dtype  # of its last operand
    made: np.dtype
    params: Mapping[str, Any]

    @property
    def sign(self) -> str:
        """How LLVM's names for operations on these integers start."""
        return "s" if self.given.kind == "i" else "u"


def _compare(op: Operation, a: Reg, b: Reg) -> Reg:
    if a.is_float:
        return ir.compare("une" if op.name == "ne" else f"o{op.name}", a, b)
    return ir.compare(op.name if op.name in ("eq", "ne") else op.sign + op.name, a, b)


def extreme(name: str, dtype: np.dtype, a: Reg, b: Reg) -> Reg:
    """`max` or `min`. Either of two zeros may come out, since telling them apart doubles the cost on x86."""
    if not a.is_float:
        return ir.intrinsic(("s" if dtype.kind == "i" else "u") + name, a, b)
    a, b = ir.alike(a, b)
    return ir.call(f"llvm.{name}imum.{ir.suffix(a)}", [a, b], a.scalar, a.lanes, flags="nsz")


def _extreme(op: Operation, a: Reg, b: Reg) -> Reg:
    return ir.intrinsic(f"{op.name}imum", a, b) if a.is_float else extreme(op.name, op.given, a, b)


def _divide(op: Operation, a: Reg, b: Reg) -> Reg:
    if a.is_float:
        return a / b if op.name == "div" else functions.in_library("fmod", a, b)
    is_zero = traps = ir.compare("eq", b, 0)
    if op.sign == "s":
        traps |= ir.compare("eq", b, -1) & ir.compare("eq", a, np.iinfo(op.given).min)
    return select(
        is_zero, -1 if op.name == "div" else a, ir.binary(op.sign + op.name, a, select(traps, 1, b))
    )


def _shift(op: Operation, x: Reg, by: Reg) -> Reg:
    if op.name == "shift_right_arithmetic":
        return ir.binary("ashr", x, ir.intrinsic("umin", by, x.bits - 1))
    return select(ir.compare("ult", by, x.bits), x << by if op.name == "shift_left" else x >> by, 0)


def _select(op: Operation, which: Reg, *cases: Reg) -> Reg:
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = select(which if which.scalar == "i1" else which >= number, case, result)
    return result


def _integer_power(op: Operation, x: Reg) -> Reg:
    result, left = None, abs(op.params["y"])
    while left:
        result = result if not left & 1 else x if result is None else result * x
        x, left = x * x, left >> 1
    result = numbers.literal(1, op.given) if result is None else result
    return 1 / result if op.params["y"] < 0 else result


def _sign(op: Operation, x: Reg) -> Reg:
    if x.is_float:
        return ir.intrinsic("copysign", select(abs(x) > 0, 1, x * 0), x)
    return ir.intrinsic("umin", x, 1) if op.sign == "u" else select(x < 0, -1, ir.intrinsic("smin", x, 1))


def _bitcast(op: Operation, x: Reg) -> Reg:
    return numbers.decoded(
        ir.cast("bitcast", numbers.encoded(x, op.given), numbers.in_memory(op.made)), op.made
    )


def _next_after(op: Operation, x: Reg, y: Reg) -> Reg:
    here, there = (ir.bits_of(numbers.encoded(value, op.given)) for value in (x, y))
    sign = 1 << (here.bits - 1)
    is_zero = ir.compare("eq", here & (sign - 1), 0)
    shrinks = ((here ^ there) < 0) | ((here & (sign - 1)) > (there & (sign - 1)))
    bits = select(is_zero, (there & sign) | 1, select(shrinks, here - 1, here + 1))
    is_there = ir.compare("eq", here, there) | (is_zero & ir.compare("eq", there & (sign - 1), 0))
    result = numbers.decoded(
        ir.cast("bitcast", select(is_there, there, bits), numbers.in_memory(op.given)), op.given
    )
    return select(numbers.is_nan(x) | numbers.is_nan(y), math.nan, result)


def _plain(function: Callable[..., Reg]) -> Callable[..., Reg]:
    return lambda op, *args: function(*args)


def _on_booleans(logical: Callable[..., Reg], function: Callable[..., Reg]) -> Callable[..., Reg]:
    return lambda op, *args: (logical if op.given == np.bool_ else function)(*args)


# Their results need no rounding to a narrow float.
_EXACT: dict[str, Callable[..., Reg]] = {
    **dict.fromkeys(COMPARISONS, _compare),
    **dict.fromkeys(("max", "min"), _extreme),
    **dict.fromkeys(("shift_left", "shift_right_logical", "shift_right_arithmetic"), _shift),
    **{name: lambda op, x: ir.intrinsic(op.name, x) for name in ("floor", "ceil")},
    "and": _plain(operator.and_),
    "or": _plain(operator.or_),
    "xor": _plain(operator.xor),
    "not": _plain(operator.invert),
    "neg": _plain(operator.neg),
    "abs": lambda op, x: x if op.given.kind in "ub" else abs(x),
    "sign": _sign,
    "clamp": lambda op, low, x, high: extreme("min", op.given, extreme("max", op.given, x, low), high),
    "select_n": _select,
    "round": lambda op, x: ir.intrinsic("roundeven" if op.params["rounding_method"] else "round", x),
    "is_finite": lambda op, x: abs(x) < math.inf,
    "population_count": lambda op, x: ir.intrinsic("ctpop", x),
    "clz": lambda op, x: ir.call(f"llvm.ctlz.{ir.suffix(x)}", [x, ir.constant(0, "i1")], x.scalar, x.lanes),
    "convert_element_type": lambda op, x: numbers.converted(x, op.given, op.made),
    "bitcast_convert_type": _bitcast,
    "nextafter": _next_after,
}
_ROUNDED: dict[str, Callable[..., Reg]] = {
    **dict.fromkeys(functions.OF_FLOAT32, lambda op, *args: functions.elementary(op.name, *args)),
    **dict.fromkeys(("add", "add_any"), _on_booleans(operator.or_, operator.add)),
    "div": _divide,
    "rem": _divide,
    "sub": _plain(operator.sub),
    "mul": _on_booleans(operator.and_, operator.mul),
    "square": lambda op, x: x * x,
    "one_minus_square": lambda op, x: (1 + x) * (1 - x),
    "integer_pow": _integer_power,
    "sqrt": _plain(functions.sqrt),
    "rsqrt": lambda op, x: 1 / functions.sqrt(x),
    "logistic": _plain(functions.logistic),
}
NAMES = frozenset({*_EXACT, *_ROUNDED})
_COSTS = {**dict.fromkeys((*functions.OF_FLOAT32, "logistic", "rem"), 20), "div": 5, "sqrt": 8, "rsqrt": 12}


def cost_of(name: str) -> int:
    """Roughly, in instructions."""
    return _COSTS.get(name, 1)


def apply(name: str, dtype: Any, *operands: Array, params: Mapping[str, Any] | None = None) -> Array:
    op = Operation(name, operands[-1].dtype, np.dtype(dtype), params or {})
    if name in _EXACT:
        return arrays.mapped(functools.partial(_EXACT[name], op), op.made, operands, 1)
    compute = lambda *args: numbers.rounded(_ROUNDED[name](op, *args), op.made)
    return arrays.mapped(compute, op.made, operands, cost_of(name))


def as_type(x: Array, dtype: Any) -> Array:
    return x if x.dtype == dtype else apply("convert_element_type", dtype, x)


def _rule(eqn: Equation, *operands: Array) -> Array:
    name, dtype = eqn.primitive.name, eqn.outvars[0].aval.dtype
    if (
        name in _ROUNDED
    ):  # an exponent may be an integer, and a product may have a wider type than its factors
        operands = tuple(as_type(x, dtype) for x in operands)
    return apply(name, dtype, *operands, params=eqn.params)


RULES = dict.fromkeys(NAMES, _rule)
