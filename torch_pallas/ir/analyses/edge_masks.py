"""Prove that the mask of a store hides only what lies outside the ref, as in most kernels written for Triton.

offsets = program_id(0) * 128 + arange(128)
store(out.at[offsets], value, mask=offsets < len(out))      fills 128 elements from its start, or up to the end
"""

from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Atom, Equation
from torch_pallas.ir.analyses.ramps import Ramp, ramp_of
from torch_pallas.ir.grid.per_step import Known, PerStep
from torch_pallas.ir.walk import Facts
from torch_pallas.ir.window import Span

_Clause = tuple[Ramp, int]  # the mask is true only where the ramp is below the number


def spans_up_to_the_edge(store: Equation, facts: Facts[Known]) -> tuple[Span[Known], ...] | None:
    """Return a box whose in-bounds part the masked store writes in full, or None if that is not proved."""
    access = refs.decode_access(store, store.invars)
    if len(access.transforms) != 1 or not isinstance(indexer := access.transforms[0], refs.Indexer):
        return None
    reader, shape = _Reader(facts), indexer.get_indexer_shape()
    slices = [isinstance(index, pl.Slice) for index in indexer.indices]
    if indexer.int_indexer_shape and any(slices):
        return None
    ramps = [
        reader.slice(index, sum(slices[:dim]), len(shape)) if slices[dim] else reader.ramp(index, len(shape))
        for dim, index in enumerate(indexer.indices)
    ]
    clauses = [] if access.mask is None else reader.clauses(access.mask)
    known = [ramp for ramp in ramps if ramp is not None]
    rising = [[axis for axis, step in enumerate(ramp.steps) if step and shape[axis] > 1] for ramp in known]
    axes = [axis for own in rising for axis in own]
    if clauses is None or len(known) < len(ramps) or len(set(axes)) < len(axes):
        return None
    if any(len(own) > 1 or (own and ramp.steps[own[0]] != 1) for ramp, own in zip(known, rising)):
        return None
    if any(PerStep.of(ramp.start).min() < 0 for ramp in known) or not all(
        any(bound >= size and _is_same(ramp, own, shape) for own, size in zip(known, indexer.shape))
        for ramp, bound in clauses
    ):
        return None
    return tuple(Span(PerStep.of(r.start), shape[own[0]] if own else 1) for r, own in zip(known, rising))


def _is_same(a: Ramp, b: Ramp, shape: tuple[int, ...]) -> bool:
    steps = lambda ramp: [step for step, size in zip(ramp.steps, shape) if size > 1]
    is_level = PerStep.of(a.start).equals(b.start).all()
    return len(a.steps) == len(b.steps) and steps(a) == steps(b) and is_level


class _Reader:
    def __init__(self, facts: Facts[Known]) -> None:
        self._facts, self._makers = facts, jaxprs.makers(facts.jaxpr.eqns)

    def slice(self, index: pl.Slice, axis: int, rank: int) -> Ramp | None:
        start, steps = self._facts[index.start], tuple(index.stride * (a == axis) for a in range(rank))
        return Ramp(start, steps) if start is not None and isinstance(index.size, int) else None

    def ramp(self, atom: Atom, rank: int) -> Ramp | None:
        if (known := self._facts[atom]) is not None:
            return Ramp(known if known.constant is None else known.constant, (0,) * rank)
        eqn = None if jaxprs.is_literal(atom) else self._makers.get(atom)
        if eqn is None or atom.aval.ndim != rank or atom.aval.dtype not in ("int32", "int64"):
            return None
        is_broadcast = eqn.primitive.name.startswith("broadcast")
        given = [self.ramp(own, own.aval.ndim if is_broadcast else rank) for own in eqn.invars]
        return None if None in given else ramp_of(eqn, [ramp for ramp in given if ramp])

    def clauses(self, mask: Atom) -> list[_Clause] | None:
        eqn = None if jaxprs.is_literal(mask) else self._makers.get(mask)
        if eqn is None:
            return None
        if eqn.primitive.name == "lt":
            ramp, bound = self.ramp(eqn.invars[0], mask.aval.ndim), self._facts[eqn.invars[1]]
            return None if ramp is None or bound is None else [(ramp, bound.min())]
        parts = [self.clauses(own) for own in eqn.invars]
        found = [clause for part in parts for clause in part or ()]
        if None in parts or not eqn.primitive.name.startswith(("and", "broadcast")):
            return None
        return found if eqn.primitive.name == "and" else [(ramp_of(eqn, [r]) or r, n) for r, n in found]
