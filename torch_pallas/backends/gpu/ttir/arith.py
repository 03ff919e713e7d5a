"""Elementwise arithmetic. Integers carry bounds, so that masks and branches that cannot matter fold away."""

import functools
import itertools
import operator
from collections.abc import Callable

import numpy as np

from torch_pallas.backends.gpu.ttir.ops import BOOL, Span, Value, emit, is_nested
from torch_pallas.backends.gpu.ttir.tensors import aligned, constant, is_float, number_of

Term = Value | int | float

# The operation for floats, for signed integers and for unsigned ones.
_NAMES = {
    "add": ("addf", "addi", "addi"),
    "sub": ("subf", "subi", "subi"),
    "mul": ("mulf", "muli", "muli"),
    "div": ("divf", "divsi", "divui"),
    "rem": ("remf", "remsi", "remui"),
    "max": ("maximumf", "maxsi", "maxui"),
    "min": ("minimumf", "minsi", "minui"),
    "and": ("", "andi", "andi"),
    "or": ("", "ori", "ori"),
    "xor": ("", "xori", "xori"),
    "shift_left": ("", "shli", "shli"),
    "shift_right_logical": ("", "shrui", "shrui"),
    "shift_right_arithmetic": ("", "shrsi", "shrsi"),
}
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_MONOTONE: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "max": max,
    "min": min,
}


def operation_name(kind: str, dtype: np.dtype) -> str:
    kind = _ON_BOOLS.get(kind, kind) if dtype == BOOL else kind
    return "arith." + _NAMES[kind][0 if is_float(dtype) else 1 if dtype.kind == "i" else 2]


def limits(dtype: np.dtype) -> Span:
    return (0, 1) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def span_of(value: Value) -> Span:
    return value.span or limits(value.dtype)


def _values(a: Term, b: Term) -> list[Value]:
    dtype = next(term.dtype for term in (a, b) if isinstance(term, Value))
    return [term if isinstance(term, Value) else constant(term, dtype) for term in (a, b)]


def bounded(name: str, operands: list[Value], dtype: np.dtype, span: Span | None, **attrs: str) -> Value:
    """Emit an elementwise operation whose results lie in `span`, unless that is beyond the dtype."""
    if span is not None and not limits(dtype)[0] <= span[0] <= span[1] <= limits(dtype)[1]:
        span = None
    if span is not None and span[0] == span[1]:
        return constant(span[0], dtype)
    operands = aligned(*operands)
    return emit(name, operands, Value(operands[0].shape, dtype, span), **attrs)


def _span(kind: str, a: Span, b: Span) -> Span | None:
    if kind in _MONOTONE:
        corners = [_MONOTONE[kind](*pair) for pair in itertools.product(a, b)]
        return min(corners), max(corners)
    if kind == "div" and a[0] >= 0 and b[0] > 0:
        return a[0] // b[1], a[1] // b[0]
    if kind == "rem" and a[0] >= 0 and b[0] > 0:
        return (a[0] % b[0],) * 2 if a[0] == a[1] and b[0] == b[1] else (0, min(a[1], b[1] - 1))
    if kind == "xor" and {*a, *b} <= {0, 1}:
        return 0, 1
    if kind == "and" and b[0] >= 0:
        return 0, b[1]
    return None


def _kept(kind: str, a: Value, b: Value) -> Value | None:
    """The operand that an integer operation gives back unchanged, if there is one."""
    (a_low, a_high), (b_low, b_high) = span_of(a), span_of(b)
    if kind == "rem" and 0 <= a_low <= a_high < b_low:
        return a
    if kind in ("max", "min") and (a_low >= b_high or b_low >= a_high or a is b):
        return a if (a_low >= b_high) == (kind == "max") else b
    neutral = {"add": 0, "sub": 0, "xor": 0, "mul": 1, "div": 1}.get(kind)
    if b_low == b_high == neutral:
        return a
    return b if a_low == a_high == neutral and kind not in ("sub", "div") else None


def binary(kind: str, first: Term, second: Term) -> Value:
    a, b = _values(first, second)
    name = operation_name(kind, a.dtype)
    if is_float(a.dtype):
        return bounded(name, [a, b], a.dtype, None)
    if a.dtype == BOOL:
        kind = {"arith.andi": "min", "arith.ori": "max"}.get(name, kind)
    if (kept := _kept(kind, a, b)) is not None:
        return kept
    if kind in ("div", "rem") and a.shape and span_of(a)[0] < 0:
        return _by_magnitudes(kind, a, b)
    return bounded(name, [a, b], a.dtype, _span(kind, span_of(a), span_of(b)))


def _by_magnitudes(kind: str, a: Value, b: Value) -> Value:
    """Triton takes the dividends of a tensor to be positive, and gives neighbours one quotient on that ground."""
    a_negative, b_negative = compare("lt", a, 0), compare("lt", b, 0)
    magnitudes = [select(a_negative, sub(0, a), a), select(b_negative, sub(0, b), b)]
    result = bounded(f"arith.{kind}ui", magnitudes, a.dtype, None)
    negative = binary("xor", a_negative, b_negative) if kind == "div" else a_negative
    return select(negative, sub(0, result), result)


add, sub, mul, div, rem, maximum, minimum, both = (
    functools.partial(binary, kind) for kind in ("add", "sub", "mul", "div", "rem", "max", "min", "and")
)


def negated(condition: Value) -> Value:
    known = number_of(condition)
    return binary("xor", condition, True) if known is None else constant(not known, BOOL)


def all_of(*conditions: Value) -> Value:
    return functools.reduce(both, conditions, constant(True, BOOL))


def compare(relation: str, first: Term, second: Term) -> Value:
    """`relation` is one of eq, ne, lt, le, gt and ge."""
    a, b = _values(first, second)
    if is_float(a.dtype):
        return bounded("arith.cmpf", [a, b], BOOL, None, test=("u" if relation == "ne" else "o") + relation)
    if a.op and a.op.name == "arith.extui" and a.op.operands[0].dtype == BOOL and number_of(b) is not None:
        if_false, if_true = (getattr(operator, relation)(bit, number_of(b)) for bit in (0, 1))
        if if_false != if_true:  # as for the index of a `cond`
            return a.op.operands[0] if if_true else negated(a.op.operands[0])
    low, high = span_of(a)[0] - span_of(b)[1], span_of(a)[1] - span_of(b)[0]
    outcomes = [getattr(operator, relation)(gap, 0) for gap in (low, high, min(max(0, low), high))]
    sign = "" if relation in ("eq", "ne") else "s" if a.dtype.kind == "i" else "u"
    return bounded("arith.cmpi", [a, b], BOOL, (min(outcomes), max(outcomes)), test=sign + relation)


def within(index: Value, size: int) -> Value:
    return both(compare("ge", index, 0), compare("lt", index, size))


def clamp(value: Value, low: Term, high: Term) -> Value:
    return maximum(minimum(value, high), low)


def select(condition: Value, if_true: Term, if_false: Term) -> Value:
    a, b = _values(if_true, if_false)
    if (known := number_of(condition)) is not None or a is b:
        return a if known else b
    span = None if is_float(a.dtype) else (min(*span_of(a), *span_of(b)), max(*span_of(a), *span_of(b)))
    return bounded("arith.select", [condition, a, b], a.dtype, span)


def fold(kind: str, value: Value, axis: int) -> Value:
    """Reduce one axis with the binary operation `kind`."""
    result = Value((*value.shape[:axis], *value.shape[axis + 1 :]), value.dtype)
    result = emit("tt.reduce", [value], result, axis=axis, combine=operation_name(kind, value.dtype))
    if is_float(value.dtype) and is_nested() and 0 < axis == len(result.shape):
        # Triton moves such a reduction past the end of its loop, even where that changes the result.
        # Two negations hide it from that pass, and LLVM removes them.
        return mul(mul(result, -1.0), -1.0)
    return result


def running(kind: str, value: Value, axis: int) -> Value:
    return emit("tt.scan", [value], value.like(), axis=axis, combine=operation_name(kind, value.dtype))
