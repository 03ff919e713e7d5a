"""Each of JAX's operations on 64-bit integers that may not fit in 32 bits, in terms of `words`."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Array, Equation
from torch_pallas.ir.analyses.ranges import INT32, Range, data_operands
from torch_pallas.ir.traits import MOVES
from torch_pallas.layouts.wide import words
from torch_pallas.layouts.wide.words import MAX, MIN, Words, extended, joined

_MOST_TERMS = 2**23  # whose bytes an int32 can add up


@dataclass(frozen=True)
class Operation:
    """An equation, and the ranges of its operands."""

    eqn: Equation
    ranges: Sequence[Range]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def is_signed(self) -> bool:
        return all(atom.aval.dtype != np.uint64 for atom in self.eqn.invars[:1])

    def bind(self, *args: Any, **changed: Any) -> Any:
        results = jaxprs.bind(self.eqn, *args, **changed)
        return results if self.eqn.primitive.multiple_results else results[0]


def _compared(op: Operation, a: Words, b: Words) -> Array:
    name = op.name.removesuffix("_to")
    if any(each.is_within(INT32.low + 1, INT32.high - 1) for each in op.ranges):
        return getattr(lax, name)(*map(jnp.asarray, (a.near, b.near)))
    if name in ("eq", "ne"):
        return words.is_equal(a, b) ^ (name == "ne")
    a, b = (a, b) if name in ("lt", "ge") else (b, a)
    return jnp.logical_xor(words.is_less(a, b, op.is_signed), name in ("ge", "le"))


def _pick(signed: bool, is_max: bool, a: Words, b: Words) -> Words:
    chosen = words.where(words.is_less(a, b, signed) ^ is_max, a, b)
    return chosen._replace(near=(jnp.maximum if is_max else jnp.minimum)(a.near, b.near))


def _power(x: Words, exponent: int) -> Words:
    if exponent < 2:
        return x if exponent else extended(jnp.ones_like(x.low))
    half = _power(words.multiply(x, x), exponent // 2)
    return words.multiply(half, x) if exponent % 2 else half


def _sum(op: Operation, x: Words) -> Words:
    """Sum each limb separately."""
    axes = op.eqn.params["axes"] if op.name == "reduce_sum" else [op.eqn.params["axis"]]
    count = math.prod(x.low.shape[axis] for axis in axes)
    bits = 16 if count <= 2**15 else 8 if count <= _MOST_TERMS else 1
    return words.from_limbs([op.bind(limb) for limb in words.limbs(x, bits)], bits)


def _extreme(op: Operation, x: Words) -> Words:
    axes, is_max = op.eqn.params["axes"], op.name.endswith("max")
    fold = functools.partial(jnp.max if is_max else jnp.min, axis=axes)
    return words.extreme(x, op.is_signed, fold, lambda y: jnp.expand_dims(y, axes), MIN if is_max else MAX)


def _position(op: Operation, x: Words) -> Array:
    (axis,) = op.eqn.params["axes"]
    is_best = words.is_equal(x, Words(*(jnp.expand_dims(part, axis) for part in _extreme(op, x))))
    return jnp.where(is_best, lax.broadcasted_iota(np.int32, is_best.shape, axis), MAX).min(axis)


def _sort(op: Operation, *arrays: Any) -> list[Any]:
    flips = [np.int32(0) if atom.aval.dtype != np.uint64 else MIN for atom in op.eqn.invars]
    parts = [[x.high ^ flip, x.low ^ MIN] if isinstance(x, Words) else [x] for x, flip in zip(arrays, flips)]
    keys = sum(map(len, parts[: op.eqn.params["num_keys"]]))
    ordered = iter(op.bind(*(word for part in parts for word in part), num_keys=keys))
    pairs = [[next(ordered) for _ in part] for part in parts]
    return [joined(x[1] ^ MIN, x[0] ^ flip) if len(x) == 2 else x[0] for x, flip in zip(pairs, flips)]


def _moved(op: Operation, *args: Any) -> Any:
    data, fill = data_operands(op.eqn), op.eqn.params.get("fill_value")
    if op.name == "gather":
        info = np.iinfo(np.int64 if op.is_signed else np.uint64)
        fill = words.constant(np.asarray((info.min or info.max) if fill is None else fill, info.dtype))

    def plane(part: int) -> Any:
        operands = [
            (x[part] if n in data else x.near) if isinstance(x, Words) else x for n, x in enumerate(args)
        ]
        return op.bind(*operands, **({} if fill is None else {"fill_value": int(fill[part])}))

    planes = [plane(part) for part in range(3)]
    return list(map(Words, *planes)) if op.eqn.primitive.multiple_results else Words(*planes)


def _converted(op: Operation, x: Any) -> Any:
    old, new = op.eqn.invars[0].aval.dtype, op.eqn.outvars[0].aval.dtype
    if not isinstance(x, Words):
        if jnp.issubdtype(old, jnp.inexact):
            return words.from_float(jnp.real(x), new != np.uint64)
        low = jnp.asarray(x).astype(np.int32)
        return joined(low, jnp.zeros_like(low)) if old == np.uint32 else extended(low)
    if jnp.issubdtype(new, jnp.inexact):
        return words.to_float(x, op.is_signed).astype(new)
    if new == np.bool_:
        return jnp.not_equal(x.near, 0)
    return x if new.itemsize == 8 or new == old else jnp.asarray(x.low).astype(new)


def _bitcast(op: Operation, x: Any) -> Any:
    old, out = op.eqn.invars[0].aval.dtype, op.eqn.outvars[0].aval
    if not isinstance(x, Words):
        pieces = jnp.reshape(x, (*out.shape, 2, *[4 // old.itemsize] * (old.itemsize < 4)))
        pair = lax.bitcast_convert_type(pieces, np.int32)
        return joined(pair[..., 0], pair[..., 1])
    if old.itemsize < 8:
        return op.bind(x.low)
    if out.dtype.itemsize == 8:
        return x
    return lax.bitcast_convert_type(jnp.stack(x[:2], -1), out.dtype).reshape(out.shape)


def _divided(op: Operation, a: Words, b: Words) -> Words:
    return words.divide(a, b, op.is_signed, op.ranges[1][:2])[op.name == "rem"]


def _by_word(op: Operation, *args: Words) -> Words:
    return joined(*(op.bind(*map(jnp.asarray, parts)) for parts in list(zip(*args))[:2]))


def _sign(op: Operation, x: Words) -> Words:
    return extended(jnp.sign(x.near))


# A rule takes the operation and its operands, of which the 64-bit ones are `Words`.
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(
        (*MOVES, "scatter", "all_gather", "ppermute", "all_to_all", "optimization_barrier"), _moved
    ),
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to"), _compared),
    **dict.fromkeys(("and", "or", "xor", "not", "reduce_and", "reduce_or", "reduce_xor"), _by_word),
    **dict.fromkeys(("add", "add_any"), lambda op, a, b: words.add(a, b)),
    **dict.fromkeys(("div", "rem"), _divided),
    **dict.fromkeys(("reduce_sum", "cumsum"), _sum),
    **dict.fromkeys(("reduce_max", "reduce_min"), _extreme),
    **dict.fromkeys(("argmax", "argmin"), _position),
    "sub": lambda op, a, b: words.subtract(a, b),
    "mul": lambda op, a, b: words.multiply(a, b),
    "neg": lambda op, x: words.negated(x),
    "abs": lambda op, x: words.negated(x, jnp.less(x.high, 0)),
    "sign": _sign,
    "square": lambda op, x: _power(x, 2),
    "integer_pow": lambda op, x: _power(x, op.eqn.params["y"]),
    "max": lambda op, a, b: _pick(op.is_signed, True, a, b),
    "min": lambda op, a, b: _pick(op.is_signed, False, a, b),
    "clamp": lambda op, low, x, high: _pick(op.is_signed, False, _pick(op.is_signed, True, low, x), high),
    "shift_left": lambda op, x, by: words.shift_left(x, by.near),
    "shift_right_logical": lambda op, x, by: words.shift_right(x, by.near, arithmetic=False),
    "shift_right_arithmetic": lambda op, x, by: words.shift_right(x, by.near, arithmetic=True),
    "clz": lambda op, x: words.leading_zeros(x),
    "population_count": lambda op, x: op.bind(x.low) + op.bind(x.high),
    "multiple_of": lambda op, x: x._replace(low=op.bind(x.low), near=op.bind(x.near)),
    "sort": _sort,
    "convert_element_type": _converted,
    "bitcast_convert_type": _bitcast,
}
# These give another result on an int32 of the same value.
TIED_TO_THE_WIDTH = frozenset({"clz", "population_count", "bitcast_convert_type"})
