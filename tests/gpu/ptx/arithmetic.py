"""Instructions that each thread runs on its own registers."""

import functools
import operator

import numpy as np
from gpu.ptx.threads import TYPES, is_float, types_of

_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ON_FLOATS = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "sin", "cos", "tanh")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **dict.fromkeys(("fma", "mad"), lambda a, b, c: a * b + c),
    "div": np.divide,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "max": np.fmax,
    "min": np.fmin,
    "copysign": lambda sign, x: np.copysign(x, sign),
}
_ON_INTEGERS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "neg", "abs", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "max": np.maximum,
    "min": np.minimum,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "popc": np.vectorize(lambda x: int(x).bit_count()),
    "clz": lambda x: np.array([8 * x.itemsize - int(n).bit_length() for n in x]),
}


def _rounded(exact, dtype, modifiers):
    if "sat" in modifiers:
        exact = np.clip(np.nan_to_num(exact), 0, 1)
    near = (exact if dtype.itemsize == 8 else exact.astype(np.float64)).astype(dtype)
    for mode, end in (("rz", 0), ("rm", -np.inf), ("rp", np.inf)):
        if mode in modifiers:
            beyond = abs(near) > abs(exact) if end == 0 else near > exact if end < 0 else near < exact
            return np.where(beyond, np.nextafter(near, dtype.type(end)), near)
    return near


def _compute(threads, instruction):
    (kind,), (_, *sources) = types_of(instruction), instruction.operands
    name, modifiers, values = instruction.name, instruction.modifiers, [threads.get(x, kind) for x in sources]
    dtype = values[0].dtype
    if not is_float(dtype):
        found = _ON_INTEGERS[name](*values)
        return np.maximum(found, 0) if "relu" in modifiers else found
    wide = [value.astype(np.longdouble if kind == "f64" else np.float64) for value in values]
    if name == "div" and ("full" in modifiers or "approx" in modifiers):
        name, wide[1] = "mul", (1 / wide[1]).astype(dtype)
    function = getattr(np, f"{name}imum") if "NaN" in modifiers else _ON_FLOATS[name]
    return _rounded(function(*wide), dtype, modifiers)


def _multiply(threads, instruction):
    (kind,), (_, a, b, *rest) = types_of(instruction), instruction.operands
    if is_float(TYPES[kind.removesuffix("x2")]):
        return _compute(threads, instruction)
    a, b, bits = threads.get(a, kind), threads.get(b, kind), int(kind[1:])
    if "wide" in instruction.modifiers:
        kind = f"{kind[0]}{2 * bits}"
    if "hi" in instruction.modifiers:
        product = (a.astype(object) * b.astype(object) >> bits).astype(a.dtype)
    else:
        product = a.astype(TYPES[kind]) * b
    total = product + threads.get(rest[0], kind) if rest else product
    if "cc" in instruction.modifiers:
        threads.carry = total < product
    return total + threads.carry if instruction.name == "madc" else total


def _shift(threads, instruction):
    x, amount = threads.get(instruction.operands[1], instruction.modifiers[-1]), instruction.operands[2]
    amount = np.minimum(threads.get(amount, "u32"), 64).astype(x.dtype)
    return x << amount if instruction.name == "shl" else x >> amount


def _words(threads, instruction):
    return [threads.get(x, "u32").astype(np.uint64) for x in instruction.operands[1:]]


def _funnel_shift(threads, instruction):
    low, high, amount = _words(threads, instruction)
    pair, amount = (
        high << 32 | low,
        amount & 31 if "wrap" in instruction.modifiers else np.minimum(amount, 32),
    )
    return pair << amount >> 32 if "l" in instruction.modifiers else pair >> amount


def _extract(threads, instruction):
    x = threads.get(instruction.operands[1], instruction.modifiers[-1])
    start, length = (threads.get(n, "u8").astype(x.dtype) for n in instruction.operands[2:])
    spare = 8 * x.itemsize - length
    return x >> start << spare >> spare


def _insert(threads, instruction):
    part, x, start, length = (threads.get(n, instruction.modifiers[-1]) for n in instruction.operands[1:])
    field = ((1 << length) - 1) << start
    return x & ~field | part << start & field


def _permute(threads, instruction):
    assert instruction.modifiers == ("b32",)
    low, high, choices = _words(threads, instruction)
    result = 0
    for position in range(4):
        choice = choices >> 4 * position
        byte = (high << 32 | low) >> 8 * (choice & 7) & 255
        result |= np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * position
    return result


def _dot_product(threads, instruction):
    (_, a, b, total), kinds = instruction.operands, types_of(instruction)
    a, b = (threads.get(x, "b32").view(TYPES[f"{k[0]}8"]).reshape(-1, 4) for x, k in zip((a, b), kinds))
    if instruction.name == "dp2a":
        a, b = a.view(TYPES[f"{kinds[0][0]}16"]), b[:, :2] if "lo" in instruction.modifiers else b[:, 2:]
    return (a.astype(np.int64) * b).sum(1) + threads.get(total, "s32")


def _converted(x, dtype, modifiers):
    if not is_float(x.dtype) and not is_float(dtype):
        ends = np.iinfo(dtype).min, np.iinfo(dtype).max
        return (np.clip(x.astype(object), *ends) if "sat" in modifiers else x).astype(dtype)
    exact = x.astype(np.float64) if is_float(x.dtype) else x.astype(np.longdouble)
    exact = next((_TO_WHOLE[mode](exact) for mode in modifiers if mode in _TO_WHOLE), exact)
    if is_float(dtype):
        return _rounded(exact, dtype, modifiers)
    ends = np.longdouble(np.iinfo(dtype).min), np.longdouble(np.iinfo(dtype).max)
    return np.clip(np.nan_to_num(exact.astype(np.longdouble)), *ends).astype(dtype)


def _convert(threads, instruction):
    kind, source = types_of(instruction)
    dtype, operands = TYPES[kind.removesuffix("x2")], instruction.operands[:0:-1]
    return np.stack([_converted(threads.get(x, source), dtype, instruction.modifiers) for x in operands], 1)


def _select(threads, instruction):
    (_, a, b, condition), kind = instruction.operands, instruction.modifiers[-1]
    return np.where(threads.get(condition, "pred"), threads.get(a, kind), threads.get(b, kind))


def _compare(threads, instruction):
    (results, a, b), (test, *_, kind) = instruction.operands, instruction.modifiers
    a, b = threads.get(a, kind), threads.get(b, kind)
    test = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(test, test)
    unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        found = unordered == (test == "nan")
    else:
        found = np.where(unordered, test.endswith("u"), getattr(operator, test[:2])(a, b))
    for result, values in zip(
        results.split("|"), found.reshape(-1, 2).T if "x2" in kind else (found, ~found)
    ):
        threads.put(result, values)


def _move(threads, instruction):
    (result, source), kind = instruction.operands, instruction.modifiers[-1]
    if isinstance(source, list):
        part = f"b{int(kind[1:]) // len(source)}"
        threads.put(result, np.stack([threads.get(x, part) for x in source], 1))
    elif isinstance(result, list):
        parts = threads.get(source, kind).view(TYPES[f"b{int(kind[1:]) // len(result)}"])
        for register, values in zip(result, parts.reshape(threads.count, -1).T):
            threads.put(register, values)
    else:
        threads.put(result, threads.get(source, kind))


def _assign(function, threads, instruction):
    values = function(threads, instruction)
    threads.put(instruction.operands[0], values.reshape(-1))


_FUNCTIONS = {
    **dict.fromkeys([*_ON_FLOATS, *_ON_INTEGERS], _compute),
    **dict.fromkeys(("mul", "mad", "madc"), _multiply),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("dp4a", "dp2a"), _dot_product),
    "shf": _funnel_shift,
    "bfe": _extract,
    "bfi": _insert,
    "prmt": _permute,
    "cvt": _convert,
    "selp": _select,
}
RULES = {
    **{name: functools.partial(_assign, function) for name, function in _FUNCTIONS.items()},
    **dict.fromkeys(("mov", "cvta"), _move),
    "setp": _compare,
}
