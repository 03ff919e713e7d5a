"""Prove that some steps only join terms to the refs that they hand on, however the body spells that.

    out[...] -= t                                   a sum
    out[:, :128] += a; out[:, 128:] += b            a sum
    out[...] = where(k == 0, t, maximum(out[...], t))     a maximum, in the steps with k > 0

Each store to such a ref must be of what the same window held, joined with terms that depend on no total.
`terms.py` has the rules of each operation, and this file follows loads, stores, branches and loops.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Atom, Equation, Literal, OpenJaxpr, Var
from torch_pallas.ir.analyses.scalars import Scalars
from torch_pallas.ir.effects import written_by
from torch_pallas.ir.grid.per_step import ALWAYS, Known, PerStep, TooManySteps
from torch_pallas.ir.regions import Loop, Region
from torch_pallas.ir.traits import IDENTITIES, RESHAPES, for_sums
from torch_pallas.ir.walk import Domain, Visit, walk
from torch_pallas.ir.window import covers
from torch_pallas.schedule import terms
from torch_pallas.schedule.dimensions import pointwise_dimensions
from torch_pallas.schedule.ops import require
from torch_pallas.schedule.terms import Fact, Free, Running, Scale


@dataclass(frozen=True)
class Total:
    combine: str  # a key of `COMBINES`
    dtype: np.dtype  # the narrowest that it is rounded to
    scale: Scale | None = None
    rows: tuple[tuple[int, int], ...] = ()  # with a scale: each dimension of the peak, and the same one here

    def check_may_regroup(self) -> None:
        is_exact = self.combine not in ("add", "mul") or for_sums(self.dtype) == self.dtype
        require(is_exact, "a total is rounded to a narrow float at each step")


@dataclass(frozen=True)
class Totals:
    of: Mapping[Var, Total]
    # For each equation that joins a term to a total, by its id: which operand that is.
    terms: Mapping[int, int]
    # For each equation that takes a running maximum away, by its id: whether it is a plain subtraction.
    shifts: Mapping[int, bool]


class NoTotal(Exception):
    """`var` is handed on, and `eqn` does something to it that `what` says."""

    def __init__(self, var: Var, what: str, eqn: Equation | None = None) -> None:
        super().__init__(what)
        self.var, self.what, self.eqn = var, what, eqn


@dataclass(frozen=True)
class Question:
    body: OpenJaxpr
    carried: Collection[Var]  # refs, and parameters that a result replaces
    ids: Sequence[Known] = ()
    steps: PerStep = ALWAYS  # that are asked about
    dead: Collection[Var] = ()  # refs that a later step overwrites unread, and that may be given anything
    results: Sequence[tuple[Var, Atom]] = ()  # for a loop: each parameter that it carries, and its next value


def totals_of(question: Question) -> Totals:
    """Raise `NoTotal` unless each of the carried variables is a total."""
    proof = _Proof(question, ())
    if proof.faults and (peaks := [var for var, total in proof.totals.items() if total.combine == "max"]):
        proof = _Proof(question, peaks)
    if proof.faults:
        raise proof.faults[0]
    for var in (var for var in question.carried if var not in proof.totals):
        raise NoTotal(var, "is written by one step and read by a later one")
    return Totals(
        {var: proof.aligned(var, total) for var, total in proof.totals.items()}, proof.terms, proof.shifts
    )


class _Proof(Domain[Fact]):
    def __init__(self, question: Question, peaks: Collection[Var]) -> None:
        self.question, self.peaks = question, peaks
        self.totals: dict[Var, Total] = {}
        self.terms: dict[int, int] = {}
        self.shifts: dict[int, bool] = {}
        self.faults: list[NoTotal] = []
        self._scalars, self._steps = Scalars(question.ids), question.steps
        self._constant, self._keys = (
            set(question.body.invars) - written_by(question.body.eqns),
            dict[Hashable, int](),
        )
        # The version that each total holds. Where paths meet they all get a new one, which is under `None`.
        self._held: dict[Var | None, object] = {None: object()}
        self._meetings: list[Mapping[Var | None, object]] = []
        self._in_parts: set[Var] = set()
        given: dict[Var, Fact] = {var: Free(var) for var in question.body.invars}
        given |= {var: self._loaded(var, None) for var, _ in question.results}
        facts = walk(question.body, self, given)
        for var, result in question.results:
            self._store(var, None, facts[result], None)
        self._meetings.append(self._held)

    def aligned(self, var: Var, total: Total) -> Total:
        """Check that a scaled sum follows its maximum on every path, and row by row."""
        if total.scale is None:
            return total
        peak, dimensions = total.scale.peak, pointwise_dimensions(self.question.body)
        is_in_step = all(held.get(var, held[None]) is held.get(peak, held[None]) for held in self._meetings)
        rows = {own[peak]: own[var] for own in dimensions if peak in own and var in own}
        is_by_rows = all(size == 1 or dim in rows for dim, size in enumerate(peak.aval.shape))
        if not is_in_step or not is_by_rows or not self._in_parts.isdisjoint((var, peak)):
            raise NoTotal(var, "is rescaled, but not each time or in each row that its maximum rises")
        return replace(total, rows=tuple(sorted(rows.items())))

    def unknown(self, var: Atom) -> Fact:
        return Free()

    def literal(self, atom: Literal) -> Fact:
        is_number = not atom.aval.shape and jnp.issubdtype(atom.aval.dtype, jnp.floating)
        return Free(repr(atom.val), self._scalars.literal(atom), float(atom.val) if is_number else None)

    def transfer(self, visit: Visit[Fact]) -> Sequence[Fact]:
        eqn, args = visit.eqn, visit.args
        if visit.name in refs.ACCESSES:
            return self._access(visit)
        carried = [self._loaded(ref, None) for ref in visit.refs if ref in self.question.carried]
        if visit.name == "select_n" and isinstance(args[0], Free) and len(taken := self._taken(visit)) == 1:
            return [args[1 + taken[0]]]
        if not carried and all(isinstance(arg, Free) for arg in args):
            return self._free(visit) if len(eqn.outvars) == 1 and not visit.refs else self.unknowns(visit)
        if visit.refs or eqn.effects or len(eqn.outvars) != 1:
            found = terms.mixed(eqn, [*carried, *args])
            self._require_free([found] if visit.refs or eqn.effects else [], eqn)
            return [found] * len(eqn.outvars)
        if (position := terms.term_of(eqn, args)) is not None:
            self.terms[id(eqn)] = position
        elif terms.takes_away_a_maximum(eqn, args):
            self.shifts[id(eqn)] = terms.is_plain_shift(eqn, args)
        return [terms.result_of(eqn, args)]

    def _free(self, visit: Visit[Fact]) -> list[Fact]:
        args, aval = [arg for arg in visit.args if isinstance(arg, Free)], visit.eqn.outvars[0].aval
        (steps,), number = self._scalars.apply(visit.eqn, [arg.steps for arg in args]), None
        if visit.name in RESHAPES or visit.name in IDENTITIES:
            steps, number = args[0].steps, args[0].number
        elif visit.name == "convert_element_type" and jnp.issubdtype(aval.dtype, jnp.floating):
            number = 0.0 if args[0].steps and args[0].steps.constant == 0 else args[0].number
            number = number and float(np.asarray(number).astype(aval.dtype))
        if not jnp.issubdtype(aval.dtype, jnp.integer) and aval.dtype != np.bool_:
            return [Free(number=number)]
        return [Free(self._key(visit.name, repr(visit.eqn.params), *(arg.key for arg in args)), steps)]

    def _key(self, *parts: Hashable) -> int:
        return self._keys.setdefault(parts, len(self._keys))

    def _taken(self, visit: Visit[Fact]) -> list[int]:
        """The cases of a select or a branch that some of the steps may choose."""
        which, count = visit.args[0], len(visit.eqn.params.get("branches") or visit.args[1:])
        return [number for number in range(count) if self._where(which, number).any()]

    def _where(self, which: Fact, number: int) -> PerStep:
        try:
            is_known = isinstance(which, Free) and which.steps is not None
            return self._steps & which.steps.equals(number) if is_known else self._steps  # type: ignore[union-attr]
        except TooManySteps:
            return self._steps

    def _access(self, visit: Visit[Fact]) -> Sequence[Fact]:
        eqn, ref, question = visit.eqn, visit.refs[0], self.question
        access = refs.decode_access(eqn, eqn.invars)
        leaves, tree = jax.tree.flatten((access.transforms, access.mask))
        where, value = [visit.facts[leaf] for leaf in leaves], visit.facts[access.value or access.other or 0]
        self._require_free(where, eqn)
        key = self._key(tree, *(fact.key if isinstance(fact, Free) else object() for fact in where))
        if ref not in question.carried:
            self._require_free([] if ref in question.dead else [value], eqn)
            return [
                Free(object() if ref not in self._constant or access.other else self._key(ref, key))
            ] * len(eqn.outvars)
        window = None if access.mask is None and covers(access.transforms) else key
        old = self._loaded(ref, window)
        if visit.name == "addupdate":
            self.terms[id(eqn)] = 1
            is_term = isinstance(value, Free | terms.Scaled) and old.combine is None
            value = (is_term and terms.joined_with(old, "add", value)) or terms.mixed(eqn, [value, old])
        if visit.name not in refs.READS:
            self._store(ref, window, value, eqn)
        return [old] * len(eqn.outvars)

    def _loaded(self, var: Var, window: Hashable) -> Running:
        version = self._held.get(var, self._held[None])
        return Running(var, window, version, var.aval.dtype, "max" if var in self.peaks else None)

    def _store(self, var: Var, window: Hashable, value: Fact, eqn: Equation | None) -> None:
        if not isinstance(value, Running) or (value.total, value.window) != (var, window):
            if isinstance(value, terms.Mixed):
                return self._require_free([value], value.eqn)
            what = (
                "is overwritten"
                if isinstance(value, Free)
                else "is given another part or another ref's value"
            )
            return self.faults.append(NoTotal(var, what, eqn))
        self._held = {**self._held, var: value.version}
        self._in_parts.update([] if window is None else [var])
        if value.combine is not None:
            old = self.totals.get(var, Total(value.combine, value.dtype, value.scale))
            if (old.combine, old.scale) != (value.combine, value.scale):
                self.faults.append(NoTotal(var, "is updated in two different ways", eqn))
            self.totals[var] = replace(old, dtype=min(old.dtype, value.dtype, key=terms.precision_of))
        return None

    def _require_free(self, facts: Sequence[Fact], eqn: Equation) -> None:
        if not all(isinstance(fact, Free) for fact in facts):
            found = terms.mixed(eqn, facts)
            self.faults.append(NoTotal(found.total, "is used for more than adding to it", found.eqn))

    def _meet(self, visit: Visit[Fact], ends: Sequence[Mapping[Var | None, object]]) -> None:
        if not written_by([visit.eqn]).isdisjoint(
            atom
            for atom in jaxprs.variables(visit.eqn.invars)
            if visit.facts.origin(atom) in self.question.carried
        ):
            self._meetings += ends
            self._held = {None: object()}

    def branch(self, visit: Visit[Fact], branches: Sequence[Region]) -> Sequence[Fact]:
        self._require_free(visit.args[:1], visit.eqn)
        steps, held, taken, results, ends = self._steps, self._held, self._taken(visit), [], []
        for number in taken:
            self._held, self._steps = held, self._where(visit.args[0], number)
            results.append(visit.enter(branches[number]).results)
            ends.append(self._held)
            self._steps = steps
        if len(taken) <= 1:
            return results[0] if taken else self.unknowns(visit)
        if any(end is not held for end in ends):
            self._meet(visit, ends)
        return [terms.either(visit.eqn, cases) for cases in zip(*results)]

    def loop(self, visit: Visit[Fact], loop: Loop) -> Sequence[Fact]:
        _, _, start, rows = loop.split(visit.args)
        self._require_free(rows, visit.eqn)
        carry, kind = list(start), lambda fact: (type(fact), getattr(fact, "combine", None))
        while True:
            self._meet(visit, [self._held])
            carry = [Free() if isinstance(fact, Free) else fact for fact in carry]
            if loop.length is None:
                self._require_free(visit.enter(loop.test, carry).results, visit.eqn)
            results = visit.enter(loop.body, carry).results
            before, carry = carry, [terms.either(visit.eqn, pair) for pair in zip(carry, results)]
            if list(map(kind, before)) == list(map(kind, carry)):
                break
        self._meet(visit, [self._held])
        self._require_free(results[len(carry) :], visit.eqn)
        return [*carry, *(Free() for _ in results[len(carry) :])]

    def scope(self, visit: Visit[Fact], body: Region) -> Sequence[Fact]:
        return visit.enter(body).results
