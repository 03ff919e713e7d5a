"""Which values of a jaxpr are computed from which others."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Atom, Equation, Jaxpr, Literal, Var
from torch_pallas.ir.regions import PIPELINES, Loop, Region, regions
from torch_pallas.ir.walk import Domain, Facts, Visit, walk

Labels = frozenset[Hashable]
Transfer = Callable[[Equation, Labels], Labels]
NONE: Labels = frozenset()


class Dependence(Domain[Labels]):
    """Labels pass from operands to results, into and out of every region, and around loops until they settle."""

    def unknown(self, var: Atom) -> Labels:
        return NONE

    def literal(self, atom: Literal) -> Labels:
        return NONE

    def read(self, facts: Facts[Labels], atom: Atom) -> Labels:
        return facts[atom]

    def decides(self, visit: Visit[Labels], condition: Labels) -> Labels:
        """Called with the labels of a `cond`'s or `while`'s predicate. Returns the labels to add to each result."""
        return condition

    def transfer(self, visit: Visit[Labels]) -> Sequence[Labels]:
        return [NONE.union(*visit.args)] * len(visit.eqn.outvars)

    def branch(self, visit: Visit[Labels], branches: Sequence[Region]) -> Sequence[Labels]:
        control = self.decides(visit, visit.args[0])
        return [control | labels for labels in self.other(visit)]

    def scope(self, visit: Visit[Labels], body: Region) -> Sequence[Labels]:
        return self.other(visit)

    def other(self, visit: Visit[Labels]) -> Sequence[Labels]:
        results = [self._results(visit.enter(region), region) for region in regions(visit.eqn)]
        if not results or visit.name in PIPELINES:
            return self.transfer(visit)
        return [NONE.union(*each) for each in zip(*results)]

    def loop(self, visit: Visit[Labels], loop: Loop) -> Sequence[Labels]:
        _, _, carry, rows = loop.split(visit.args)
        while True:
            results = self._results(visit.enter(loop.body, carry, rows), loop.body)
            if all(new <= old for old, new in zip(carry, results)):
                break
            carry = [old | new for old, new in zip(carry, results)]
        control = (
            NONE if loop.length is not None else self.decides(visit, *visit.enter(loop.test, carry).results)
        )
        return [control | labels for labels in (*carry, *results[len(carry) :])]

    def _results(self, facts: Facts[Labels], region: Region) -> list[Labels]:
        return [self.read(facts, atom) for atom in region.results]


class _Flow(Dependence):
    """A ref's labels are the union of those of every value that is stored to it."""

    def __init__(self, transfer: Transfer) -> None:
        self._transfer = transfer
        self.stored: dict[Var, Labels] = defaultdict(frozenset)

    def read(self, facts: Facts[Labels], atom: Atom) -> Labels:
        return facts[atom] | self.stored[facts.origin(atom)] if refs.is_ref(atom.aval) else facts[atom]

    def decides(self, visit: Visit[Labels], condition: Labels) -> Labels:
        self._store(visit.refs, condition)
        return condition

    def transfer(self, visit: Visit[Labels]) -> Sequence[Labels]:
        labels = self._transfer(visit.eqn, NONE.union(*(self.read(visit.facts, a) for a in visit.eqn.invars)))
        self._store([] if visit.name in refs.READS else visit.refs, labels)
        return [labels] * len(visit.eqn.outvars)

    def other(self, visit: Visit[Labels]) -> Sequence[Labels]:
        aliases = dict(visit.eqn.params.get("input_output_aliases", ()))
        for region in regions(visit.eqn) if aliases else ():
            given = list(region.fixed.values())
            for source, result in aliases.items():
                self._store([region.results[result]], self.read(visit.facts, given[source]))
        return super().other(visit)

    def _store(self, written: Sequence[Var], labels: Labels) -> None:
        for ref in written:
            self.stored[ref] |= labels


def propagate(jaxpr: Jaxpr, inputs: Sequence[Labels], transfer: Transfer | None = None) -> list[Labels]:
    """Return the labels that reach each output, given those on each input.

    Labels pass through refs, control flow and `pallas_call`s, regardless of the order of operations.
    `transfer(eqn, labels of its operands)` gives the labels of a first-order equation's results.
    """
    jaxpr = jaxprs.opened(jaxpr)
    flow = _Flow(transfer or (lambda eqn, labels: labels))
    total = lambda: sum(map(len, flow.stored.values()))
    while True:  # a later store reaches an earlier load on the next step
        before, facts = total(), walk(jaxpr, flow, dict(zip(jaxpr.invars, inputs, strict=True)))
        if total() == before:
            return [flow.read(facts, atom) for atom in jaxpr.outvars]
