"""Write the start and the finish of a total as the branches that the other operations look for.

    total[...] = where(k == 0, 0, total[...]) + t           pl.when(k == 0): total[...] = 0
    out[...] = total[...]                                   total[...] += t
                                                            pl.when(k == last): out[...] = total[...]
As it was written, each step reads what the one before it left, so the whole grid would run in order.
"""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Atom, Equation, OpenJaxpr, Ref, Var
from torch_pallas.ir import effects
from torch_pallas.ir.analyses.scalars import Scalars, scalars_in
from torch_pallas.ir.grid.per_step import Known, grid_indices
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.record import Call, once_per_call
from torch_pallas.ir.regions import regions
from torch_pallas.ir.traits import COMBINES, identity_of
from torch_pallas.ir.walk import Facts, walk
from torch_pallas.ir.window import covers
from torch_pallas.schedule.axes import axes_of
from torch_pallas.schedule.edges import fixed_in, recomputed
from torch_pallas.schedule.ops import Op, check_refs_tell_all, require


def is_whole(eqn: Equation, name: str) -> bool:
    """Whether it is a plain load or store of all of a ref, in the ref's own shape."""
    if eqn.primitive.name != name or not covers(refs.transforms_of(eqn)):
        return False
    return eqn.outvars[0].aval.shape == eqn.invars[0].aval.shape


def neutral_for(join: Equation, dtype: np.dtype) -> np.ndarray | None:
    """What a total holds so that `join` gives its term to the bit, or None if it is no associative operation."""
    if (name := join.primitive.name) not in COMBINES:
        return None
    is_float_sum = name == "add" and jnp.issubdtype(dtype, jnp.floating)
    return np.asarray(-0.0, dtype) if is_float_sum else identity_of(name, dtype)


class _Start(NamedTuple):
    ref: Var
    select: Equation
    test: Atom  # a scalar
    kept: int  # the case of the select that depends on the load
    value: Any  # that the ref starts from: a number, or an atom that can be computed again
    is_exact: bool  # whether the kept case then equals the other
    cond: Equation | None = None  # whose second branch all this lies in


@once_per_call
def _starts(call: Call) -> list[_Start]:
    """Those of the body, and those of a `pl.when` that is the first to use the ref, and that each start takes."""
    body, ids = inlined_body(call), grid_indices(call.grid)
    known, fixed, written = scalars_in(body, ids), fixed_in(body), body.invars[call.first_output :]
    starts = list(_starts_in(body, written, known, fixed))
    for position, eqn in enumerate(body.eqns):
        if eqn.primitive.name != "cond" or len(regions(eqn)) != 2 or (index := known[eqn.invars[0]]) is None:
            continue
        branch, used = regions(eqn)[1], jaxprs.used_by(body.eqns[:position])
        inner, outer = jaxprs.opened(branch.jaxpr), branch.fixed
        facts = walk(inner, Scalars(ids), {var: known[atom] for var, atom in outer.items()})
        own = [var for var, atom in outer.items() if jaxprs.is_among(atom, set(written) - used)]
        steady = fixed_in(inner, {v for v, atom in outer.items() if jaxprs.is_literal(atom) or atom in fixed})
        for start in _starts_in(inner, own, facts, steady):
            if not (facts[start.test].differs(start.kept) & index.differs(1)).any():  # type: ignore[union-attr]
                starts.append(start._replace(ref=outer[start.ref], cond=eqn))
    return starts


def _starts_in(
    body: OpenJaxpr, candidates: Sequence[Var], known: Facts[Known], fixed: Collection[Var]
) -> Iterator[_Start]:
    makers, users = jaxprs.makers(body.eqns), functools.partial(jaxprs.users, body.eqns)
    for ref in (ref for ref in candidates if len(users(ref)) > 1):
        load, store, *_ = users(ref)
        if not (is_whole(load, "get") and is_whole(store, "swap")) or users(store.outvars[0]):
            continue
        chain = [load]
        while (
            len(chain[-1].outvars) == len(found := users(chain[-1].outvars[0])) == 1 and not found[0].effects
        ):
            chain += found
            if found[0].primitive.name == "select_n":
                break
        select = chain[-1]
        if select.primitive.name != "select_n" or len(select.invars) != 3:
            continue
        test, *cases = select.invars
        while jaxprs.is_among(test, makers) and makers[test].primitive.name == "broadcast_in_dim":
            test = makers[test].invars[0]
        is_returned = not jaxprs.used_by((), body.outvars).isdisjoint(
            eqn.outvars[0] for eqn in (store, *chain[:-1])
        )
        if known[test] is None or is_returned or sum(case is chain[-2].outvars[0] for case in cases) != 1:
            continue
        kept = int(cases[1] is chain[-2].outvars[0])
        other, neutral = cases[1 - kept], neutral_for(chain[1], ref.aval.dtype)
        if len(chain) == 2 and (jaxprs.is_literal(other) or other in fixed):
            yield _Start(ref, select, test, kept, other, True)
        elif len(chain) == 3 and neutral is not None and other in chain[1].invars:
            yield _Start(ref, select, test, kept, neutral, True)
        else:
            yield _Start(ref, select, test, kept, np.zeros((), ref.aval.dtype), False)


@dataclass(frozen=True)
class StartInBranches(Op):
    """Where a `where` on the grid's indices drops what a ref held, a branch overwrites the ref first."""

    def check(self, call: Call) -> None:
        check_refs_tell_all(call)
        require(_starts(call), "no `where` starts a total")

    def rewrite(self, call: Call) -> Call:
        body, starts = inlined_body(call), _starts(call)
        exact = {id(start.select): start.kept for start in starts if start.is_exact}

        def restart(start: _Start, given: tuple[Ref, ...]) -> None:
            def again(atom: Atom) -> Any:
                if start.cond is None:
                    return recomputed(body, [atom], given)[0]
                branch = regions(start.cond)[1]
                eqns = effects.needed(branch.jaxpr.eqns, [atom])
                taken = [var for var in branch.fixed if var in jaxprs.used_by(eqns, [atom])]
                operands = recomputed(body, [branch.fixed[var] for var in taken], given)
                return evaluate(jaxprs.part(taken, eqns, [atom]), operands)[0]

            @pl.when(jnp.int32(again(start.test)) != start.kept)
            def _() -> None:
                ref = given[body.invars.index(start.ref)]
                filler = start.value if isinstance(start.value, np.ndarray) else again(start.value)
                ref[...] = jnp.broadcast_to(jnp.asarray(filler, ref.dtype), ref.shape)

        def new_body(*given: Ref) -> None:
            for start in starts:
                restart(start, given)
            choose = lambda eqn, which, *cases: cases[exact[id(eqn)]] if id(eqn) in exact else NotImplemented
            evaluate(body, given, {"select_n": choose})

        return call.replace(body=new_body)

    def describe(self, call: Call) -> str:
        return "started a total in a branch, in place of a `where`"


@dataclass(frozen=True)
class FinishInBranch(Op):
    """Only the last step of `axis` stores to the outputs that each step overwrites and none reads."""

    axis: int

    def _stores(self, call: Call) -> list[Equation]:
        body = inlined_body(call)
        dead = [
            new for old, new in zip(call.jaxpr.invars, body.invars) if old in axes_of(call)[self.axis].dead
        ]
        uses = [eqn for eqn in body.eqns if not jaxprs.used_by([eqn]).isdisjoint(dead)]
        return uses if all(eqn.primitive.name == "swap" for eqn in uses) else []

    def check(self, call: Call) -> None:
        require(self._stores(call), "every store to an output shows")

    def rewrite(self, call: Call) -> Call:
        body, stores = inlined_body(call), self._stores(call)
        early = [eqn for eqn in body.eqns if eqn not in stores]
        held, changed = _held_at_the_end(early), effects.written_by(early)
        may_wait = lambda eqn: (
            held.keys().isdisjoint(eqn.outvars) and changed.isdisjoint(jaxprs.used_by([eqn]))
        )
        late = effects.needed(list(filter(may_wait, body.eqns)), (), stores.__contains__)
        made = {var for eqn in late for var in eqn.outvars}
        taken = [
            v for eqn in body.eqns for v in eqn.outvars if v in jaxprs.used_by(late) - made and v not in held
        ]

        def new_body(*given: Ref) -> None:
            values = evaluate(jaxprs.part(body.invars, early, taken), given)

            @pl.when(pl.program_id(self.axis) == (call.grid[self.axis] or 0) - 1)
            def _() -> None:
                again = {
                    var: given[body.invars.index(ref)][...]
                    for var, ref in held.items()
                    if var in jaxprs.used_by(late)
                }
                evaluate(
                    jaxprs.part([*body.invars, *taken, *again], late, ()), [*given, *values, *again.values()]
                )

        return call.replace(body=new_body)

    def describe(self, call: Call) -> str:
        return f"stored the outputs only in the last step of grid axis {self.axis}"


def _held_at_the_end(eqns: Sequence[Equation]) -> dict[Var, Var]:
    """The values that some ref holds when a step ends, each with that ref."""
    held: dict[Var, Var] = {}
    for eqn in eqns:
        changed = effects.written_by([eqn])
        held = {var: ref for var, ref in held.items() if ref not in changed}
        if is_whole(eqn, "get") or (is_whole(eqn, "swap") and not jaxprs.is_literal(eqn.invars[1])):
            held.setdefault(eqn.invars[1] if changed else eqn.outvars[0], eqn.invars[0])
    return held
