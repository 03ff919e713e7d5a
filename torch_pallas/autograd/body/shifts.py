"""How each value changes if a running maximum is shifted by an arbitrary amount `c` in each row.

An online softmax gives the same result for any shift, and `derived/maxima.py` proves that with these rules. Each
update makes a new version of the maximum, with a shift of its own:

    new = max(old, x.max(1))        old + c0 and new + c1
    fade = exp(old - new)           times exp(c0 - c1)
    mass * fade                     times exp(-c1), if `mass` was times exp(-c0)

Rates are exact fractions, so no term cancels by rounding. A value behind `stop_gradient` changes with the maximum
while its derivative does not, so it cancels only against other detached values.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np

from torch_pallas.autograd.body.nodes import Op
from torch_pallas.ir.traits import EMPTY_IF
from torch_pallas.schedule.dimensions import kept_by


class NoLaw(Exception):
    """A value depends on the maximum in a way that no `Law` describes."""


@dataclass(frozen=True)
class Law:
    """How a value follows the shifts: it gains `sum(rate * c)`, or if it `scales`, is multiplied by `exp` of that."""

    scales: bool
    rates: Mapping[Hashable, Fraction]  # for each version of the maximum
    dims: tuple[int, ...]  # of the value, along which the maximum's rows lie
    bare: bool = False  # it depends on those versions and on nothing else
    # Whether no gradient flows from it to the maximum. None for the constant that the maximum starts at.
    detached: bool | None = False

    @property
    def version(self) -> Hashable | None:
        """The version of the maximum that this value is, if it is one."""
        is_one = self.bare and not self.scales and list(self.rates.values()) == [1]
        return next(iter(self.rates)) if is_one else None

    @property
    def is_one_once_settled(self) -> bool:
        """Whether the value is 1 when all versions are equal, as the rescaling factor `exp(old - new)` is."""
        return self.bare and self.scales and not sum(self.rates.values())

    def times(self, factor: Fraction | int) -> "Law":
        return replace(self, rates={version: rate * factor for version, rate in self.rates.items()})


# A number stands for an array that is filled with it, and None for any other value that does not change.
Fact: TypeAlias = Law | float | None


ONE, _LOG_2 = Fraction(1), Fraction(math.log(2))


def _detached(laws: Sequence[Law]) -> bool | None:
    kinds = {law.detached for law in laws} - {None}
    if len(kinds) > 1:
        raise NoLaw
    return next(iter(kinds), None)


def joined(a: Fact, b: Fact) -> Fact:
    """Return the fact for a value that may be `a` or `b`, as after a select or a branch."""
    if isinstance(b, Law):
        a, b = b, a
    if not isinstance(a, Law):
        return a if a == b else None
    if isinstance(b, Law) and (a.scales, a.dims, a.rates) == (b.scales, b.dims, b.rates):
        return replace(a, bare=a.bare and b.bare, detached=_detached([a, b]))
    if isinstance(b, float) and (b == 0 if a.scales else math.isinf(b)):
        return replace(a, bare=False)
    raise NoLaw


def _combined(scales: bool, a: Fact, b: Fact, sign: int) -> Fact:
    """Add the rates of two operands: for a sum of shifted values, or for a product of scaled ones."""
    laws = [fact.times(n) for fact, n in ((a, 1), (b, sign)) if isinstance(fact, Law)]
    if any((law.scales, law.dims) != (scales, laws[0].dims) for law in laws):
        raise NoLaw
    totals = {v: Fraction(sum(law.rates.get(v, 0) for law in laws)) for law in laws for v in law.rates}
    rates, detached = {version: rate for version, rate in totals.items() if rate}, _detached(laws)
    return Law(scales, rates, laws[0].dims, sum(law.bare for law in laws) == 2, detached) if rates else None


def _sum(op: Op, a: Fact, b: Fact) -> Fact:
    if any(isinstance(fact, Law) and fact.scales for fact in (a, b)):
        total = joined(a, b)
        return replace(total, bare=False) if isinstance(total, Law) else total
    return _combined(False, a, b, -1 if op.primitive == "sub" else 1)


def _product(op: Op, a: Fact, b: Fact) -> Fact:
    power = -1 if op.primitive == "div" else 1
    if power == 1 and not isinstance(b, float) and isinstance(a, float):
        a, b = b, a
    if (b if power == 1 else a) == 0:
        return 0.0
    if isinstance(a, Law) and not a.scales and isinstance(b, float) and b and math.isfinite(b):
        return a.times(Fraction(b) ** power)
    return _combined(True, a, b, power)


def _exponential(op: Op, x: Law) -> Fact:
    if x.scales != (op.primitive == "log"):
        raise NoLaw
    return replace(x.times(_LOG_2 if op.primitive == "exp2" else 1), scales=not x.scales)


def _negative(op: Op, x: Law) -> Fact:
    return replace(x, bare=False) if x.scales else x.times(-1)


def _power(op: Op, x: Law) -> Fact:
    if not x.scales:
        raise NoLaw
    return x.times(op.eqn.params.get("y", -1))


def _converted(op: Op, x: Law) -> Fact:
    old, new = op.ins[0].dtype, op.outs[0].dtype
    if not jnp.issubdtype(new, jnp.floating):
        raise NoLaw
    return replace(x, bare=x.bare and (x.scales or jnp.promote_types(old, new) == new))


def _emptiness(peak: Law, is_empty: bool) -> Law:
    """A test of whether a version is `-inf` counts as a shift of its own, which nothing cancels."""
    return Law(False, {(peak.version or object(), is_empty): ONE}, peak.dims)


def _tested(op: Op, peak: Fact, bound: Fact = -math.inf) -> Fact:
    if not isinstance(peak, Law) or not peak.version or bound != -math.inf:
        raise NoLaw
    return _emptiness(peak, EMPTY_IF[op.eqn.primitive.name])


def _selected(op: Op, which: Fact, first: Fact, *others: Fact) -> Fact:
    if isinstance(which, Law):
        # `where(peak == -inf, 0, peak)` is the maximum itself, in each row that has any term.
        for is_empty, peak, filler in ((True, first, others[0]), (False, others[0], first)):
            if isinstance(peak, Law) and which == _emptiness(peak, is_empty) and filler == 0:
                return peak
        raise NoLaw
    for other in others:
        first = joined(first, other)
    return first


def moved(law: Law, old: Sequence[int], new: Sequence[int], places: Mapping[int, int]) -> Law:
    """Return the law after a change of shape from `old` to `new`. `places` maps old dimensions to new ones."""
    if any(dim not in places or new[places[dim]] != old[dim] for dim in law.dims):
        raise NoLaw
    return replace(law, dims=tuple(places[dim] for dim in law.dims))


def _laid_out(op: Op, x: Law) -> Law:
    old, new = op.ins[0].shape, op.outs[0].shape
    repeats = op.primitive in ("concatenate", "repeat", "tile")
    return moved(x, old, new, {dim: dim for dim in range(len(old))} if repeats else kept_by(op.eqn))


def _concatenated(op: Op, *parts: Fact) -> Fact:
    law = _selected(op, None, *parts)
    return _laid_out(op, law) if isinstance(law, Law) else law


def _reduced(op: Op, x: Law) -> Fact:
    is_sum = op.primitive == "reduce_sum"
    if is_sum and not x.scales:
        raise NoLaw
    law = _laid_out(op, x)
    return replace(law, bare=law.bare and not is_sum)


def _dot(op: Op, *sides: Fact) -> Fact:
    contracted, batch = op.eqn.params["dimension_numbers"]
    facts, first = list[Fact](), len(batch[0])
    for side, (fact, value) in enumerate(zip(sides, op.ins)):
        free = [dim for dim in range(len(value.shape)) if dim not in (*contracted[side], *batch[side])]
        places = {dim: place for place, dim in (*enumerate(batch[side]), *enumerate(free, first))}
        is_law = isinstance(fact, Law)
        facts.append(moved(fact, value.shape, op.outs[0].shape, places) if is_law else None)  # type: ignore[arg-type]
        first += len(free)
    law = _combined(True, facts[0], facts[1], 1)
    return replace(law, bare=False) if isinstance(law, Law) else law


_LAYOUTS = ("broadcast_in_dim", "transpose", "reshape", "squeeze", "slice", "repeat", "tile", "copy")
_RULES: dict[str | None, Callable[..., Fact]] = {
    **dict.fromkeys(("add", "add_any", "sub"), _sum),
    **dict.fromkeys(("mul", "div"), _product),
    **dict.fromkeys(("exp", "exp2", "log"), _exponential),
    **dict.fromkeys(("integer_pow", "reciprocal"), _power),
    **dict.fromkeys(("reduce_sum", "reduce_max", "reduce_min"), _reduced),
    **dict.fromkeys(_LAYOUTS, _laid_out),
    **dict.fromkeys(EMPTY_IF, _tested),
    "stop_gradient": lambda op, x: replace(x, detached=True),
    "neg": _negative,
    "convert_element_type": _converted,
    "select_n": _selected,
    "concatenate": _concatenated,
    "dot_general": _dot,
}
_ON_NUMBERS: dict[str | None, Callable[..., float | None]] = {
    **dict.fromkeys((*_LAYOUTS, "convert_element_type"), lambda x: x),
    "neg": lambda x: -x,
    "log": lambda x: math.log(x) if x > 0 else None,
    "mul": lambda x, y: x * y,
}


def fact_of(op: Op, operands: Sequence[Fact]) -> Fact:
    """Return the fact for the results of a primitive operation, or raise `NoLaw`."""
    if any(isinstance(fact, Law) for fact in operands):
        if op.primitive not in _RULES:
            raise NoLaw
        return _RULES[op.primitive](op, *operands)
    if (
        op.primitive in _ON_NUMBERS
        and None not in operands
        and jnp.issubdtype(op.outs[0].dtype, jnp.floating)
    ):
        number = _ON_NUMBERS[op.primitive](*operands)
        with np.errstate(over="ignore"):  # as the kernel rounds it
            return None if number is None else float(np.asarray(number).astype(op.outs[0].dtype))
    return None
