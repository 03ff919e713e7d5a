"""Bound the part of each ref that each step touches, by interval arithmetic on the body's indices."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import refs
from torch_pallas._private.types import Array, Atom, Literal, OpenJaxpr, Var
from torch_pallas.ir.analyses.scalars import Scalars
from torch_pallas.ir.effects import COPIES
from torch_pallas.ir.grid.per_step import Known, PerStep, TooManySteps, compute
from torch_pallas.ir.regions import Loop
from torch_pallas.ir.walk import Domain, Facts, Visit, walk
from torch_pallas.ir.window import covers

Ends = tuple[PerStep, PerStep]


@dataclass(frozen=True)
class Range:
    """The lower and upper bound of an integer array's elements, at each step."""

    ends: Ends | None  # the least and the greatest; None where data decides
    axes: frozenset[int] = frozenset()  # the grid axes that it is computed from

    @staticmethod
    def exactly(value: Known, axes: frozenset[int] = frozenset()) -> "Range":
        return Range(None if value is None else (value, value), axes)

    @staticmethod
    def below(size: int) -> "Range":
        return Range((PerStep.of(0), PerStep.of(size - 1)))

    @property
    def exact(self) -> Known:
        return self.ends[0] if self.ends is not None and self.ends[0] is self.ends[1] else None

    def leaves(self, low: int, high: int) -> bool:
        return self.ends is not None and ((self.ends[0] < low).any() or (self.ends[1] > high).any())


def footprints_of(body: OpenJaxpr, ids: Sequence[Known]) -> list[list[Range] | None]:
    """For each ref, the indices that its accesses may use in each dimension. None if it has no access."""
    domain = _Ranges(ids)
    walk(body, domain)
    return [domain.touched.get(var) for var in body.invars]


def _covering(*operands: Ends) -> Ends:
    lows, highs = zip(*operands)
    least, greatest = (functools.partial(compute, name) for name in ("min", "max"))
    return functools.reduce(least, lows), functools.reduce(greatest, highs)


def _corners(name: str) -> Callable[..., Ends]:
    """The interval rule for an operation that is monotone in each operand."""
    return lambda *operands: _covering(
        *((x := compute(name, *corner), x) for corner in itertools.product(*operands))
    )


def _selected(which: Ends, *cases: Ends) -> Ends:
    low, high = _covering(*cases)
    for number, case in enumerate(cases):
        sure = which[0].equals(number) & which[1].equals(number)
        low, high = compute("select_n", sure, low, case[0]), compute("select_n", sure, high, case[1])
    return low, high


_KEEPING = ("broadcast_in_dim", "broadcast_to", "reshape", "squeeze", "multiple_of", "max_contiguous")
_RULES: dict[str, Callable[..., Ends]] = {
    **{name: _corners(name) for name in ("add", "sub", "mul", "min", "max", "lt")},
    **dict.fromkeys((*_KEEPING, "convert_element_type"), lambda ends: ends),
    "select_n": _selected,
}


def _combined(rule: Callable[..., Ends] | None, operands: Sequence[Range]) -> Range:
    axes = frozenset[int]().union(*(operand.axes for operand in operands))
    if rule is None or any(operand.ends is None for operand in operands):
        return Range(None, axes)
    try:
        return Range(rule(*(operand.ends for operand in operands)), axes)
    except TooManySteps:
        return Range(None, axes)


class _Ranges(Domain[Range]):
    def __init__(self, ids: Sequence[Known]) -> None:
        self._scalars = Scalars(ids)
        self.touched: dict[Var, list[Range]] = {}

    def unknown(self, var: Atom) -> Range:
        return Range(None)

    def unknowns(self, visit: Visit[Range]) -> list[Range]:
        return [_combined(None, visit.args)] * len(visit.eqn.outvars)

    def literal(self, atom: Literal) -> Range:
        return Range.exactly(self._scalars.literal(atom))

    def transfer(self, visit: Visit[Range]) -> Sequence[Range]:
        eqn, args = visit.eqn, visit.args
        for atom in (atom for atom in eqn.invars if refs.is_ref(atom.aval)):
            ref, ranges = visit.facts.origin(atom), _indices(visit, atom)
            self.touched[ref] = [
                _combined(_covering, pair) for pair in zip(self.touched.get(ref, ranges), ranges)
            ]
        dtype = getattr(eqn.outvars[0].aval, "dtype", None) if len(eqn.outvars) == 1 else None
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biu":
            return self.unknowns(visit)
        (exact,), (unknown,) = self._scalars.apply(eqn, [arg.exact for arg in args]), self.unknowns(visit)
        if visit.name == "program_id":
            return [Range.exactly(exact, frozenset({eqn.params["axis"]}))]
        if visit.name == "iota":
            result = Range.below(eqn.params["shape"][eqn.params["dimension"]])
        else:
            result = (
                _combined(_RULES.get(visit.name), args)
                if exact is None
                else Range.exactly(exact, unknown.axes)
            )
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**62))
        return [unknown if result.leaves(low, high) else result]

    def loop(self, visit: Visit[Range], loop: Loop) -> Sequence[Range]:
        """Loop carries are unbounded, except for induction variables."""
        _, _, start, rows = loop.split(visit.args)
        unknown = _combined(None, visit.args)
        carry = [unknown] * len(start)
        if loop.length is None:
            visit.enter(loop.test, carry)
            stops = {} if loop.bound is None else {loop.bound[0]: visit.facts[loop.bound[1]]}
        else:
            stops = {n: _combined(_RULES["add"], [start[n], visit.facts[loop.length]]) for n in loop.counters}
        between = lambda first, stop: (first[0], compute("max", first[0], stop[1] - 1))
        for position, stop in stops.items():
            carry[position] = _combined(between, [start[position], stop])
        visit.enter(loop.body, carry, [unknown] * len(rows))
        return self.unknowns(visit)


def _indices(visit: Visit[Range], ref: Var) -> list[Range]:
    """Return the bounds of an access's first view, which also bound any view of that view."""
    eqn, views, masked = visit.eqn, [], False
    if visit.name in refs.ACCESSES:
        access = refs.decode_access(eqn, eqn.invars)
        views, masked = [access.transforms] if access.ref is ref else [], "args_tree" in eqn.params
    elif visit.name in COPIES:
        copy = refs.decode_copy(eqn, eqn.invars)
        views = [seen for base, seen in map(refs.split_view, (copy.source, copy.destination)) if base is ref]
    if len(views) != 1 or covers(views[0]) or not isinstance(views[0][0], refs.Indexer):
        return [Range.below(size) for size in ref.aval.shape]
    ranges = zip((_reached(index, visit.facts) for index in views[0][0].indices), ref.aval.shape)
    # An index that strays is masked or an error in a masked access, but is wrapped or clamped in a plain one.
    return [replace(r, ends=None) if not masked and r.leaves(0, size - 1) else r for r, size in ranges]


def _reached(index: Array, facts: Facts[Range]) -> Range:
    if not isinstance(index, pl.Slice):
        return facts[index]
    last = lambda start, size: (start[0], start[1] + (size[1] - 1) * index.stride)
    return _combined(last, [facts[index.start], facts[index.size]])
