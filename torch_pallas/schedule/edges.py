"""The prologue and the epilogue of an axis: branches that only its first or its last step takes.

@pl.when(k == 0): total[...] = 0        can run before the loop over k
total[...] += a[...] @ b[...]
@pl.when(k == last): out[...] = ...     can run after it
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Atom, Equation, OpenJaxpr, Var
from torch_pallas.ir import effects
from torch_pallas.ir.analyses.scalars import scalars_in
from torch_pallas.ir.grid.per_step import NEVER, Known, PerStep, grid_indices
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.regions import nested, regions
from torch_pallas.ir.traits import is_ordered


@dataclass(frozen=True)
class Edges:
    """Equations of `body`, in its order. The values that an edge takes can be computed again anywhere in it."""

    body: OpenJaxpr
    first: Sequence[Equation] = ()
    last: Sequence[Equation] = ()
    fixed: frozenset[Var] = frozenset()  # the variables that have the same value wherever they are computed

    def __contains__(self, eqn: Equation) -> bool:
        return eqn in (*self.first, *self.last)

    @property
    def middle(self) -> list[Equation]:
        """The rest of the body, but for the values that only edges take."""
        acts = lambda eqn: not eqn.outvars or effects.writes(eqn) or _has_order(eqn)
        return effects.needed([eqn for eqn in self.body.eqns if eqn not in self], (), acts)

    def with_sources(self, eqns: Sequence[Equation]) -> list[Equation]:
        return effects.needed(self.body.eqns, (), eqns.__contains__)

    def replay(self, eqns: Sequence[Equation], given: Sequence[Any], rules: Rules | None = None) -> None:
        """Run some edges on `given`, which are the refs of the body."""
        evaluate(jaxprs.part(self.body.invars, self.with_sources(eqns), ()), given, rules)


def _steps_of_branches(body: OpenJaxpr, grid: Sequence[int | None]) -> dict[int, PerStep]:
    """For each `cond` with no result that the grid decides, by its position: the steps in which it does anything."""
    known, found = scalars_in(body, grid_indices(grid)), {}
    for position, eqn in enumerate(body.eqns):
        if eqn.primitive.name == "cond" and not eqn.outvars and (which := known[eqn.invars[0]]) is not None:
            busy = [which.equals(n) for n, branch in enumerate(regions(eqn)) if branch.jaxpr.eqns]
            found[position] = functools.reduce(operator.or_, busy, NEVER)
    return found


def edges_of(body: OpenJaxpr, grid: Sequence[int | None], axis: int) -> Edges:
    index: Known = grid_indices(grid)[axis]
    if index is None or 0 in grid:
        return Edges(body)
    runs = _steps_of_branches(body, grid)

    def only_at(step: int) -> Callable[[int], bool]:
        return lambda position: position in runs and not (runs[position] & index.differs(step)).any()

    return edges_where(body, only_at(0), only_at((grid[axis] or 0) - 1))


def edges_where(body: OpenJaxpr, is_first: Callable[[int], bool], is_last: Callable[[int], bool]) -> Edges:
    """The equations at the chosen positions that can move to the start or to the end of the body."""
    fixed = fixed_in(body)

    def leading(positions: Iterable[int], is_chosen: Callable[[int], bool]) -> list[int]:
        """Those that share nothing with the equations before them."""
        found, touched = [], set[object]()
        for position in positions:
            eqn = body.eqns[position]
            own: set[object] = {*(jaxprs.used_by([eqn]) - fixed), *["effects"] * _has_order(eqn)}
            is_movable = (own - {"effects"}).issubset(body.invars) and own.isdisjoint(touched)
            if is_movable and is_chosen(position):
                found.append(position)
            else:
                touched |= own
        return sorted(found)

    first = leading(range(len(body.eqns)), is_first)
    last = leading((n for n in reversed(range(len(body.eqns))) if n not in first), is_last)
    return Edges(body, [body.eqns[n] for n in first], [body.eqns[n] for n in last], fixed)


def fixed_in(body: OpenJaxpr, given: Iterable[Var] | None = None) -> frozenset[Var]:
    """The variables that have the same value wherever in a step they are computed, if those `given` have."""
    fixed = set(body.invars if given is None else given) - effects.written_by(body.eqns)
    for eqn in body.eqns:
        if fixed.issuperset(jaxprs.variables(eqn.invars)) and not _has_order(eqn):
            fixed.update(var for var in eqn.outvars if not refs.is_ref(var.aval))
    return frozenset(fixed)


def recomputed(body: OpenJaxpr, atoms: Sequence[Atom], given: Sequence[Any]) -> list[Any]:
    """Compute some fixed values again from `given`, which are the refs of the body."""
    return evaluate(jaxprs.part(body.invars, effects.needed(body.eqns, atoms), atoms), given)


def _has_order(eqn: Equation) -> bool:
    return any(is_ordered(inner.primitive.name) for inner in (eqn, *nested(eqn)))
