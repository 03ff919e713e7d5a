"""What each step of the grid does to each of the body's refs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation, Jaxpr, Var
from torch_pallas.ir.boxes import Box, boxes_of, covered, swept_by
from torch_pallas.ir.interpret import CALLS
from torch_pallas.ir.scalars import Known, apply_known, lookup

_NEVER, _ALWAYS = np.asarray(False), np.asarray(True)
_MOST_TRIES = 4  # sets of steps for which to ask whether their stores cover a part
NESTING = CALLS | {"cond", "scan", "while", "run_scoped"}


@dataclass
class Usage:
    """Boolean arrays that broadcast to the grid. Where the truth depends on data, they err on the safe side."""

    reads: np.ndarray  # the step may read the ref
    reads_old: np.ndarray  # it may read what the ref held when the step began
    writes: np.ndarray  # it may write to the ref
    overwrites: np.ndarray  # it surely replaces all of the ref


def usage_of(body: Jaxpr, ids: Sequence[Known]) -> list[Usage]:
    """Return the usage of each of the body's refs, where `ids` is what `program_id` gives."""
    walk = _Walk([Usage(_NEVER, _NEVER, _NEVER, _NEVER) for _ in body.invars], ids)
    walk.run(body, {var: position for position, var in enumerate(body.invars)}, {}, _ALWAYS)
    return walk.usages


def uses_of(jaxpr: Jaxpr, var: Var) -> Iterator[Equation]:
    """Yield each equation that takes the ref `var`, looking through control flow and calls."""
    for eqn in jaxprs.opened(jaxpr).eqns:
        if not any(atom is var for atom in eqn.invars):
            continue
        if eqn.primitive.name not in NESTING:
            yield eqn
            continue
        for inner, operands in jaxprs.bindings(eqn):
            for inner_var in (inner_var for inner_var, atom in operands.items() if atom is var):
                yield from uses_of(inner, inner_var)


def covers(transforms: Sequence[Any]) -> bool:
    """Whether a ref seen through `transforms` is still all of that ref."""
    return all(
        isinstance(transform, refs.Indexer)
        and all(_covers_dimension(index, size) for index, size in zip(transform.indices, transform.shape))
        for transform in transforms
    )


def _covers_dimension(index: Any, size: int) -> bool:
    if isinstance(index, pl.Slice):
        return isinstance(index.size, int) and index.size == size
    return size == 1 and getattr(getattr(index, "aval", index), "shape", ()) == ()


@dataclass
class _Walk:
    """Follows a body in order. `reached` marks the steps that may get to the current equation."""

    usages: list[Usage]
    ids: Sequence[Known]
    # Stores to parts of refs so far: the ref, the part, and the steps that surely make the store.
    parts: list[tuple[int, Box, np.ndarray]] = field(default_factory=list)

    def run(self, jaxpr: Jaxpr, held: dict[Var, int], env: dict[Var, Known], reached: np.ndarray) -> None:
        needed = jaxprs.used_by(jaxpr.eqns, jaxpr.outvars)
        for eqn in jaxpr.eqns:
            args = [lookup(env, atom) for atom in eqn.invars]
            env.update(zip(eqn.outvars, apply_known(eqn, args, self.ids)))
            touched = [held[a] for a in eqn.invars if refs.is_ref(a.aval) and a in held]
            if not touched:
                continue
            name = eqn.primitive.name
            if name in refs.ACCESSES:
                self._access(eqn, touched[0], any(var in needed for var in eqn.outvars), reached)
            elif name == "dma_start":
                self._copy(eqn, held, reached)
            elif name in NESTING:
                self._nested(eqn, held, env, reached)
            elif name != "dma_wait":
                for ref in touched:
                    self._read(ref, reached)
                    self._write(ref, reached, whole=False)

    def _read(self, ref: int, reached: np.ndarray, part: Sequence[Box] = ()) -> None:
        usage = self.usages[ref]
        stored = self._stored(ref, part[0], reached) if len(part) == 1 else _NEVER
        usage.reads = usage.reads | reached
        usage.reads_old = usage.reads_old | (reached & ~usage.overwrites & ~stored)

    def _stored(self, ref: int, box: Box, reached: np.ndarray) -> np.ndarray:
        """Return steps in `reached` that have by now stored to all of `box`."""
        own = [(part, steps) for stored, part, steps in self.parts if stored == ref]
        groups = {id(steps): steps for _, steps in own}
        found = _NEVER
        for tried in (reached & steps for steps in [_ALWAYS, *groups.values()][:_MOST_TRIES]):
            sure = {key for key, steps in groups.items() if (steps | ~tried).all()}
            if covered(box, [part for part, steps in own if id(steps) in sure]):
                found = found | tried
        return found

    def _write_parts(self, ref: int, shape: Sequence[int], parts: Sequence[Box], reached: np.ndarray) -> None:
        self.parts.extend((ref, part, reached) for part in parts)
        self._write(ref, reached, whole=False)
        self.usages[ref].overwrites = self.usages[ref].overwrites | self._stored(
            ref, tuple((0, size) for size in shape), reached
        )

    def _write(self, ref: int, reached: np.ndarray, whole: bool) -> None:
        usage = self.usages[ref]
        usage.writes = usage.writes | reached
        if whole:
            usage.overwrites = usage.overwrites | reached

    def _access(self, eqn: Equation, ref: int, result_used: bool, reached: np.ndarray) -> None:
        name, access = eqn.primitive.name, refs.decode_access(eqn, eqn.invars)
        whole = covers(access.transforms)
        part = [] if whole else boxes_of(access.transforms, {})
        if name not in refs.WRITES or result_used:
            self._read(ref, reached, part)
        if name in refs.WRITES and access.mask is None and len(part) == 1:
            self._write_parts(ref, access.ref.aval.shape, part, reached)
        elif name not in refs.READS:
            self._write(ref, reached, whole=access.mask is None and whole)

    def _copy(self, eqn: Equation, held: dict[Var, int], reached: np.ndarray) -> None:
        copy = refs.decode_copy(eqn, eqn.invars)
        (source, _), (destination, window) = refs.split_view(copy.source), refs.split_view(copy.destination)
        if source in held:
            self._read(held[source], reached)
        if destination in held:
            adds = bool(eqn.params.get("add"))
            if adds:
                self._read(held[destination], reached)
            self._write(held[destination], reached, whole=copy.device is None and covers(window))

    def _nested(
        self, eqn: Equation, held: dict[Var, int], env: dict[Var, Known], reached: np.ndarray
    ) -> None:
        name = eqn.primitive.name
        index = lookup(env, eqn.invars[0]) if name == "cond" else None
        loops = name in ("scan", "while")
        # A store in a branch that may not run, or in a loop that may not start, overwrites nothing for sure.
        unsure = (name == "cond" and index is None) or name == "while" or eqn.params.get("length") == 0
        start, ends = [usage.overwrites for usage in self.usages], []
        known_parts = len(self.parts)
        for branch, (inner, operands) in enumerate(jaxprs.bindings(eqn)):
            self.run(
                inner,
                {var: held[a] for var, a in operands.items() if refs.is_ref(a.aval) and a in held},
                {} if loops else {var: lookup(env, atom) for var, atom in operands.items()},
                reached if index is None else reached & (index == branch),
            )
            if unsure:
                del self.parts[known_parts:]
                ends.append([usage.overwrites for usage in self.usages])
                for usage, overwrites in zip(self.usages, start):
                    usage.overwrites = overwrites
        if loops:
            for atom, parts in swept_by(eqn, env):
                if parts and atom in held:
                    self._write_parts(held[atom], atom.aval.shape, parts, reached)
        if unsure and name == "cond":
            for usage, branches in zip(self.usages, zip(*ends)):
                usage.overwrites = np.logical_and.reduce(np.broadcast_arrays(*branches))
