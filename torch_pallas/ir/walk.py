"""Abstract interpretation of a jaxpr, in execution order. An analysis is a `Domain` of facts about values.

    class Parity(Domain[bool | None]):                     # is an integer odd?
        def unknown(self, var): return None
        def literal(self, atom): return bool(atom.val % 2)
        def transfer(self, visit): ...                     # the facts of the results, from `visit.args`

Calls are entered as if they were inlined. By default each branch and loop is entered once, with nothing known of
what it carries or gives. A domain that knows more overrides `branch` or `loop`.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Atom, Equation, Jaxpr, Literal, OpenJaxpr, Var
from torch_pallas.ir.regions import Kind, Loop, Region, kind_of, regions

T = TypeVar("T")


class Domain(Generic[T]):
    """An abstract domain. Each method that takes a `Visit` returns one fact for each result of the equation."""

    def unknown(self, var: Atom) -> T:
        """Return the fact that holds for any value of this type."""
        raise NotImplementedError

    def literal(self, atom: Literal) -> T:
        return self.unknown(atom)

    def transfer(self, visit: "Visit[T]") -> Sequence[T]:
        """The transfer function for an operation that has no nested jaxpr."""
        return self.unknowns(visit)

    def branch(self, visit: "Visit[T]", branches: Sequence[Region]) -> Sequence[T]:
        return self._once(visit)

    def loop(self, visit: "Visit[T]", loop: Loop) -> Sequence[T]:
        return self._once(visit)

    def scope(self, visit: "Visit[T]", body: Region) -> Sequence[T]:
        return self._once(visit)

    def other(self, visit: "Visit[T]") -> Sequence[T]:
        """The transfer function for other constructs, such as a kernel or a pipeline. By default it is `transfer`."""
        return self.transfer(visit)

    def entered(self, visit: "Visit[T]", region: Region, facts: Mapping[Var, T]) -> None:
        """Called with the facts of each region after it has been walked."""

    def unknowns(self, visit: "Visit[T]") -> list[T]:
        return [self.unknown(var) for var in visit.eqn.outvars]

    def _once(self, visit: "Visit[T]") -> list[T]:
        for region in regions(visit.eqn):
            visit.enter(region)
        return self.unknowns(visit)


@dataclass
class Facts(Generic[T]):
    """The facts of the variables of one jaxpr."""

    jaxpr: OpenJaxpr
    domain: Domain[T]
    known: dict[Var, T]
    origins: Mapping[Var, Var] = field(default_factory=dict)

    def __getitem__(self, atom: Atom | int) -> T:
        """Return the fact of a variable, a literal, or a plain integer from an indexer."""
        if isinstance(atom, int | np.integer | np.ndarray):
            return self.domain.literal(jaxprs.literal(atom))
        if jaxprs.is_literal(atom):
            return self.domain.literal(atom)
        return self.known[atom] if atom in self.known else self.domain.unknown(atom)

    def origin(self, ref: Var) -> Var:
        """The variable that first defines a ref: a parameter of the outermost jaxpr, or an allocation."""
        return self.origins.get(ref, ref)

    @property
    def results(self) -> list[T]:
        return [self[atom] for atom in self.jaxpr.outvars]

    @functools.cached_property
    def used(self) -> set[Var]:
        return jaxprs.used_by(self.jaxpr.eqns, self.jaxpr.outvars)


@dataclass(frozen=True)
class Visit(Generic[T]):
    """An equation, with what is known where it runs."""

    eqn: Equation
    facts: Facts[T]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def args(self) -> list[T]:
        return [self.facts[atom] for atom in self.eqn.invars]

    @property
    def refs(self) -> list[Var]:
        """The origin of each ref among the operands."""
        return [self.facts.origin(atom) for atom in self.eqn.invars if refs.is_ref(atom.aval)]

    @property
    def is_result_used(self) -> bool:
        return not self.facts.used.isdisjoint(self.eqn.outvars)

    def enter(self, region: Region, carry: Sequence[T] = (), rows: Sequence[T] = ()) -> Facts[T]:
        """Walk a region of this equation. What `carry` and `rows` leave out is unknown."""
        outer = self.facts
        known = {var: outer[atom] for var, atom in region.fixed.items()}
        known.update([*zip((var for var, _ in region.carries), carry), *zip(region.rows, rows)])
        origins = {var: outer.origin(atom) for var, atom in region.operands.items() if refs.is_ref(atom.aval)}
        facts = _run(Facts(jaxprs.opened(region.jaxpr), outer.domain, known, origins))
        outer.domain.entered(self, region, facts.known)
        return facts


def walk(jaxpr: Jaxpr, domain: Domain[T], given: Mapping[Var, T] | None = None) -> Facts[T]:
    """Run `domain` over `jaxpr`. `given` holds what is known of its parameters."""
    return _run(Facts(jaxprs.opened(jaxpr), domain, dict(given or {})))


def _run(facts: Facts[T]) -> Facts[T]:
    for eqn in facts.jaxpr.eqns:
        facts.known.update(zip(eqn.outvars, _dispatch(Visit(eqn, facts), facts.domain), strict=True))
    return facts


def _dispatch(visit: Visit[T], domain: Domain[T]) -> Sequence[T]:
    match kind_of(visit.eqn):
        case None:
            return domain.transfer(visit)
        case Kind.CALL:
            return visit.enter(regions(visit.eqn)[0]).results
        case Kind.BRANCH:
            return domain.branch(visit, regions(visit.eqn))
        case Kind.LOOP:
            return domain.loop(visit, Loop(visit.eqn))
        case Kind.SCOPE:
            return domain.scope(visit, regions(visit.eqn)[0])
        case _:
            return domain.other(visit)
