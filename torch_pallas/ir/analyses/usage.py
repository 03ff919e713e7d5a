"""What each step of the grid does to each of the body's refs."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from torch_pallas._private import refs
from torch_pallas._private.types import OpenJaxpr, Var
from torch_pallas.ir.analyses.boxes import Box, boxes_of, covered, swept_by
from torch_pallas.ir.analyses.scalars import Scalars
from torch_pallas.ir.grid.per_step import ALWAYS, NEVER, Known, PerStep, TooManySteps
from torch_pallas.ir.regions import Loop, Region, regions
from torch_pallas.ir.walk import Facts, Visit, walk
from torch_pallas.ir.window import covers

_MOST_TRIES = 4  # sets of steps for which to ask whether their stores cover a part


@dataclass
class Usage:
    """The steps that read and write one ref. Where data decides, each answer is conservative."""

    reads: PerStep = NEVER  # the step may read the ref
    reads_old: PerStep = NEVER  # it may read what the ref held when the step began
    writes: PerStep = NEVER  # it may write to the ref
    overwrites: PerStep = NEVER  # it surely replaces all of the ref

    @property
    def conditions(self) -> tuple[PerStep, ...]:
        return self.reads, self.reads_old, self.writes, self.overwrites


def usage_of(body: OpenJaxpr, ids: Sequence[Known], tables: Sequence[Known] = ()) -> list[Usage]:
    """Return the usage of each of the body's refs, where `ids` is what `program_id` gives."""
    domain = _Usages(body, ids)
    try:
        walk(body, domain, dict(zip(body.invars, tables)))
    except TooManySteps:  # conditions that are each within the limit, but not together
        return usage_of(body, [None] * len(ids))
    return list(domain.usages.values())


class _Usages(Scalars):
    def __init__(self, body: OpenJaxpr, ids: Sequence[Known]) -> None:
        super().__init__(ids)
        self.usages = {var: Usage() for var in body.invars}
        self._reached = ALWAYS  # the steps that may get to the current equation
        self._literals = Facts(body, Scalars(), {})
        # Stores to parts of refs so far: the ref, the part, and the steps that surely make the store.
        self._parts: list[tuple[Var, Box, PerStep]] = []

    def transfer(self, visit: Visit[Known]) -> Sequence[Known]:
        touched = [ref for ref in visit.refs if ref in self.usages]
        if touched and visit.name in refs.ACCESSES:
            self._access(visit)
        elif touched and visit.name == "dma_start":
            self._copy(visit)
        elif visit.name != "dma_wait":
            for ref in touched:
                self._read(ref)
                self._write(ref, whole=False)
        return super().transfer(visit)

    def branch(self, visit: Visit[Known], branches: Sequence[Region]) -> Sequence[Known]:
        if visit.args[0] is not None:
            return super().branch(visit, branches)
        ends = [self._perhaps(visit, branch) for branch in branches]
        for usage, *overwrites in zip(self.usages.values(), *ends):
            usage.overwrites = functools.reduce(operator.and_, overwrites)
        return self.unknowns(visit)

    def enter_branch(self, visit: Visit[Known], number: int, branch: Region) -> Sequence[Known]:
        outer, index = self._reached, visit.args[0]
        self._reached = outer if index is None or not visit.refs else outer & index.equals(number)
        results = visit.enter(branch).results
        self._reached = outer
        return results

    def loop(self, visit: Visit[Known], loop: Loop) -> Sequence[Known]:
        if not self.usages.keys().isdisjoint(visit.refs):
            for region in regions(visit.eqn):
                (visit.enter if loop.length else functools.partial(self._perhaps, visit))(region)
            for atom, parts in swept_by(visit, loop):
                if parts and (ref := visit.facts.origin(atom)) in self.usages:
                    self._write_parts(ref, parts)
        return self.unknowns(visit)

    def _perhaps(self, visit: Visit[Known], region: Region) -> list[PerStep]:
        """Walk a region that may not run, so that its stores prove no overwrite. Return what they would prove."""
        before, parts = [usage.overwrites for usage in self.usages.values()], len(self._parts)
        visit.enter(region)
        after = [usage.overwrites for usage in self.usages.values()]
        del self._parts[parts:]
        for usage, overwrites in zip(self.usages.values(), before):
            usage.overwrites = overwrites
        return after

    def _access(self, visit: Visit[Known]) -> None:
        access = refs.decode_access(visit.eqn, visit.eqn.invars)
        ref = visit.facts.origin(access.ref)
        whole = covers(access.transforms)
        stores = visit.name in refs.WRITES
        for table in visit.refs[1:]:  # a SparseCore indexes one ref by another
            self._read(table)
        part = [] if whole else boxes_of(access.transforms, self._literals.__getitem__)
        if not stores or visit.is_result_used:
            self._read(ref, part)
        if stores and access.mask is None and len(part) == 1:
            self._write_parts(ref, part)
        elif visit.name not in refs.READS:
            self._write(ref, whole=access.mask is None and whole)

    def _copy(self, visit: Visit[Known]) -> None:
        copy = refs.decode_copy(visit.eqn, visit.eqn.invars)
        (source, _), (destination, seen) = refs.split_view(copy.source), refs.split_view(copy.destination)
        self._read(visit.facts.origin(source))
        if visit.eqn.params.get("add"):
            self._read(visit.facts.origin(destination))
        self._write(visit.facts.origin(destination), whole=copy.device is None and covers(seen))

    def _read(self, ref: Var, part: Sequence[Box] = ()) -> None:
        if usage := self.usages.get(ref):
            stored = self._stored(ref, part[0]) if len(part) == 1 else NEVER
            usage.reads |= self._reached
            usage.reads_old |= self._reached & ~usage.overwrites & ~stored

    def _write(self, ref: Var, whole: bool) -> None:
        if usage := self.usages.get(ref):
            usage.writes |= self._reached
            if whole:
                usage.overwrites |= self._reached

    def _write_parts(self, ref: Var, parts: Sequence[Box]) -> None:
        self._parts.extend((ref, part, self._reached) for part in parts)
        self._write(ref, whole=False)
        if usage := self.usages.get(ref):
            usage.overwrites |= self._stored(ref, tuple((0, size) for size in ref.aval.shape))

    def _stored(self, ref: Var, box: Box) -> PerStep:
        """Return the steps that reach this point and have already stored to all of `box`."""
        own = [(part, steps) for stored, part, steps in self._parts if stored is ref]
        groups, stored = list(dict.fromkeys(steps for _, steps in own)), NEVER
        for tried in (self._reached & steps for steps in [ALWAYS, *groups][:_MOST_TRIES] if own):
            sure = {steps for steps in groups if (steps | ~tried).all()}
            if covered(box, [part for part, steps in own if steps in sure]):
                stored |= tried
        return stored
