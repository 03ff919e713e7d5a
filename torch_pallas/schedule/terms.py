"""How a value of a body depends on the totals that earlier steps left, one operation at a time.

    old = out[...]              Running(out)
    old - x.sum(0)              Running(out, "add"): what `out` held, joined with terms that do not depend on it
    old * x + 1                 Mixed: no reduction gives this

In an online softmax a sum is kept relative to a running maximum, of which each `max` makes a new version:

    new = maximum(peak, s.max(1))       Running(peak, "max"), a new version
    s - new                             Shifted by -1 times that version
    exp(s - new).sum(1)                 Scaled by the exponential of that
    mass * exp(peak - new)              Running(mass), now relative to the new version

So `mass * exp(peak)` is a plain sum. Rates are exact fractions, so that nothing cancels by being small.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from torch_pallas._private.types import Equation, Var
from torch_pallas.ir.grid.per_step import Known
from torch_pallas.ir.traits import EMPTY_IF, IDENTITIES, JOINS, RESHAPES


@dataclass(frozen=True)
class Free:
    """A value that does not depend on any total."""

    key: Hashable = field(default_factory=object)  # two values with one key are equal
    steps: Known = None  # the integer that fills it at each step
    number: float | None = None  # the number that fills it


class Scale(NamedTuple):
    """A sum is stored times `exp(-rate * peak)`."""

    peak: Var
    rate: Fraction


@dataclass(frozen=True)
class Running:
    """What a window of a total held when the step began, joined with terms."""

    total: Var
    window: Hashable  # None for all of it
    version: object  # of a maximum: this one's own. Of a scaled sum: the one that it is relative to
    dtype: np.dtype  # the narrowest that it has been rounded to
    combine: str | None = None  # None until it has a term
    scale: Scale | None = None


Rates: TypeAlias = Mapping[tuple[Var, object], Fraction]  # for each version of a maximum


@dataclass(frozen=True)
class Shifted:
    """A free value plus a multiple of each version."""

    rates: Rates
    is_bare: bool  # the free value is 0


@dataclass(frozen=True)
class Scaled:
    """A free value times the exponential of a multiple of each version."""

    rates: Rates
    is_bare: bool  # the free value is 1


@dataclass(frozen=True)
class Emptiness:
    """Whether a version of a maximum is still `-inf`, or with `is_negated` whether it is not."""

    total: Var
    version: object
    is_negated: bool


@dataclass(frozen=True)
class Mixed:
    """A value that depends on a total in any other way, since `eqn`."""

    total: Var
    eqn: Equation


Fact: TypeAlias = Free | Running | Shifted | Scaled | Emptiness | Mixed
_LOG_2 = Fraction(math.log(2))


def mixed(eqn: Equation, facts: Sequence[Fact]) -> Mixed:
    bound = [fact for fact in facts if not isinstance(fact, Free)]
    if earlier := next((fact for fact in bound if isinstance(fact, Mixed)), None):
        return earlier
    totals = (
        fact.total if isinstance(fact, Running | Emptiness | Mixed) else next(iter(fact.rates))[0]
        for fact in bound
    )
    return Mixed(next(totals), eqn)


def term_of(eqn: Equation, facts: Sequence[Fact]) -> int | None:
    """Which operand is joined to the other, if the operation adds a term to a total."""
    combine = JOINS.get(eqn.primitive.name)
    for position in (1, 0)[: 1 if eqn.primitive.name == "sub" else 2] if combine else ():
        old, term = facts[1 - position], facts[position]
        is_term = isinstance(term, Free) or (isinstance(term, Scaled) and combine == "add")
        keeps_size = not eqn.outvars or eqn.invars[1 - position].aval.size == eqn.outvars[0].aval.size
        if isinstance(old, Running) and old.combine in (None, combine) and is_term and keeps_size:
            return position
    return None


def joined_with(old: Running, combine: str, term: Fact) -> Running | None:
    scale = None
    if isinstance(term, Scaled):
        ((peak, version), rate), *others = term.rates.items()
        if others or rate > 0 or version is not old.version:
            return None
        scale = Scale(peak, -rate)
    if (old.combine or old.scale) and scale != old.scale:
        return None
    return replace(old, combine=combine, scale=scale, version=object() if combine == "max" else old.version)


def either(eqn: Equation, facts: Sequence[Fact]) -> Fact:
    """What holds of a value that may be any of these."""
    if all(isinstance(fact, Free) for fact in facts):
        return Free()
    if all(isinstance(fact, Running) for fact in facts):
        running = [fact for fact in facts if isinstance(fact, Running)]
        kinds = {(fact.combine, fact.scale) for fact in running if fact.combine}
        places, versions = {(fact.total, fact.window) for fact in running}, {fact.version for fact in running}
        combine, scale = next(iter(kinds), (None, None))
        if len(kinds) <= 1 and len(places) == 1 and (len(versions) == 1 or scale is None):
            version = running[0].version if len(versions) == 1 else object()
            dtype = min((fact.dtype for fact in running), key=precision_of)
            return replace(running[0], combine=combine, scale=scale, version=version, dtype=dtype)
    scaled = [fact for fact in facts if not (isinstance(fact, Free) and fact.number == 0)]
    if isinstance(scaled[0], Scaled) and all(_has_rates_of(scaled[0], fact) for fact in scaled):
        return Scaled(scaled[0].rates, False)
    return mixed(eqn, facts)


def precision_of(dtype: np.dtype) -> tuple[int, bool]:
    return dtype.itemsize, dtype == jnp.bfloat16


def result_of(eqn: Equation, facts: Sequence[Fact]) -> Fact:
    """The fact of the one result of an operation, of whose operands some are not free."""
    name, first = eqn.primitive.name, facts[0]
    if (position := term_of(eqn, facts)) is not None and isinstance(old := facts[1 - position], Running):
        found: Fact | None = joined_with(old, JOINS[name], facts[position])
    elif name == "select_n":
        found = either(eqn, facts[1:]) if isinstance(first, Free) else _guarded(facts)
    elif name in EMPTY_IF and (version := _alone(first)) and version.rate > 0:
        is_test = name == "is_finite" or (isinstance(facts[1], Free) and facts[1].number == -math.inf)
        found = Emptiness(version.total, version.version, not EMPTY_IF[name]) if is_test else None
    elif name == "convert_element_type":
        found = _converted(first, eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype)
    elif name in IDENTITIES or (name in RESHAPES and _keeps_elements(eqn)):
        found = first
    else:
        found = _faded(eqn, facts) or _with_rates(name, [_as_shifted(fact) for fact in facts])
    return found or mixed(eqn, facts)


def _guarded(facts: Sequence[Fact]) -> Fact | None:
    """`where(peak == -inf, 0, peak)` shifts as the maximum does: while that is `-inf`, each exponential is 0 anyway."""
    test, *cases = facts
    if not isinstance(test, Emptiness):
        return None
    peak, filler = cases[::-1] if test.is_negated else cases
    is_own = (found := _alone(peak)) and found.rate > 0 and found[:2] == (test.total, test.version)
    return _as_shifted(peak) if is_own and isinstance(filler, Free) and filler.number == 0 else None


class _Multiple(NamedTuple):
    total: Var
    version: object
    rate: Fraction


def _alone(fact: Fact) -> _Multiple | None:
    """The multiple of one version of a maximum that a value is, if it is nothing else."""
    shifted = _as_shifted(fact)
    if not isinstance(shifted, Shifted) or not shifted.is_bare or len(shifted.rates) != 1:
        return None
    (((total, version), rate),) = shifted.rates.items()
    return _Multiple(total, version, rate)


def takes_away_a_maximum(eqn: Equation, facts: Sequence[Fact]) -> bool:
    """Whether the operation would give NaN where the maximum, and so its other operand, is `-inf`."""
    signs = {"add": (1, 1), "sub": (1, -1), "exp": (1,), "exp2": (1,)}.get(eqn.primitive.name, ())
    return any((found := _alone(fact)) and found.rate * sign < 0 for fact, sign in zip(facts, signs))


def is_plain_shift(eqn: Equation, facts: Sequence[Fact]) -> bool:
    """Whether it is `x - c * peak`, with a positive `c`."""
    first, second = (_alone(fact) for fact in facts) if eqn.primitive.name == "sub" else (None, None)
    return bool(second and second.rate > 0 and not (first and first.rate < 0))


def _keeps_elements(eqn: Equation) -> bool:
    is_transposed = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    return eqn.invars[0].aval.size == eqn.outvars[0].aval.size and not is_transposed


def _converted(fact: Fact, old: np.dtype, new: np.dtype) -> Fact | None:
    if old == new:
        return fact
    if not (jnp.issubdtype(old, jnp.floating) and jnp.issubdtype(new, jnp.floating)):
        return None
    is_exact = new.itemsize > old.itemsize
    if isinstance(fact, Running) and not is_exact:
        version = object() if fact.combine == "max" else fact.version
        return replace(fact, dtype=min(fact.dtype, new, key=precision_of), version=version)
    return fact if is_exact or isinstance(fact, Scaled) else None


def _faded(eqn: Equation, facts: Sequence[Fact]) -> Running | None:
    """`mass * exp(rate * (old - new))` makes a sum relative to the new version."""
    for position in range(2) if eqn.primitive.name == "mul" else ():
        old, fade = facts[position], facts[1 - position]
        if not (
            isinstance(old, Running) and isinstance(fade, Scaled) and fade.is_bare and len(fade.rates) == 2
        ):
            continue
        ((peak, new), down), ((other, basis), rate) = sorted(fade.rates.items(), key=lambda item: item[1])
        scale, keeps_size = Scale(peak, rate), eqn.invars[position].aval.size == eqn.outvars[0].aval.size
        is_next = peak is other and rate == -down and basis is old.version and keeps_size
        if is_next and (old.combine is None or (old.combine, old.scale) == ("add", scale)):
            return replace(old, combine="add", scale=scale, version=new)
    return None


def _as_shifted(fact: Fact) -> Fact:
    is_peak = isinstance(fact, Running) and fact.combine == "max" and fact.window is None
    return (
        Shifted({(fact.total, fact.version): Fraction(1)}, True)
        if isinstance(fact, Running) and is_peak
        else fact
    )


def _has_rates_of(model: Scaled, fact: Fact) -> bool:
    return isinstance(fact, Scaled) and fact.rates == model.rates


def _times(rates: Rates, factor: Fraction | int) -> Rates:
    return {version: rate * factor for version, rate in rates.items()}


def _summed(parts: Sequence[Rates]) -> Rates:
    totals = {
        version: sum((part.get(version, Fraction()) for part in parts), Fraction())
        for p in parts
        for version in p
    }
    return {version: rate for version, rate in totals.items() if rate}


def _with_rates(name: str, facts: Sequence[Fact]) -> Fact | None:
    """The rules of shifted and scaled values. That rows meet their own maximum is checked for the body as a whole."""
    bound = [fact for fact in facts if isinstance(fact, Shifted | Scaled)]
    if len({type(fact) for fact in bound}) != 1 or any(
        isinstance(fact, Running | Emptiness | Mixed) for fact in facts
    ):
        return None
    first, is_bare = bound[0], len(bound) == len(facts) and all(fact.is_bare for fact in bound)
    signs = [1, -1 if name in ("sub", "div") else 1]
    rates = _summed(
        [_times(f.rates, sign) for f, sign in zip(facts, signs) if isinstance(f, Shifted | Scaled)]
    )
    if name in RESHAPES or name == "transpose":
        return first
    if isinstance(first, Scaled):
        if name in ("mul", "div", "dot_general"):
            return Scaled(rates, is_bare and name != "dot_general") if rates else None
        is_linear = name in ("add", "add_any", "sub", "neg", "reduce_sum")
        return (
            Scaled(first.rates, False) if is_linear and all(_has_rates_of(first, f) for f in facts) else None
        )
    if name in ("exp", "exp2"):
        return Scaled(_times(first.rates, _LOG_2 if name == "exp2" else 1), first.is_bare)
    if name in ("add", "sub"):
        return Shifted(rates, is_bare) if rates else None
    factor = next((fact.number for fact in facts if isinstance(fact, Free)), -1 if name == "neg" else None)
    if name not in ("mul", "neg") or not factor or not math.isfinite(factor):
        return None
    # A part of the sum starts from the least finite number, and no multiple of that alone may overflow.
    may_overflow = first.is_bare and abs(factor * float(sum(first.rates.values()))) > 1
    return None if may_overflow else Shifted(_times(first.rates, Fraction(factor)), first.is_bare)
