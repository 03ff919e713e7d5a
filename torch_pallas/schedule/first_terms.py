"""Start a total from nothing, where one branch stores the first term and another joins the later ones.

pl.when(k == 0): total[...] = a @ b             pl.when(k == 0): total[...] = 0
pl.when(k > 0): total[...] += a @ b             total[...] += a @ b
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Atom, Equation, Ref, Var
from torch_pallas.ir import effects
from torch_pallas.ir.analyses.scalars import scalars_in
from torch_pallas.ir.grid.per_step import grid_indices
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import Region, regions
from torch_pallas.schedule.edges import recomputed
from torch_pallas.schedule.ops import Op, check_refs_tell_all, require
from torch_pallas.schedule.starts import is_whole, neutral_for

_MOST_SPELLED = 16  # equations in a branch that are compared


class _Arm(NamedTuple):
    """A branch that does nothing but store to all of one ref."""

    eqn: Equation
    number: int
    ref: Var
    term: Any  # says what it stores or joins, the same for branches that spell it alike
    join: Equation | None


def _spelled(atom: Atom, branch: Region) -> Any:
    """How a branch computes a value from the variables outside it."""
    if jaxprs.is_literal(atom):
        return repr(atom.val), str(atom.aval)
    for eqn in branch.jaxpr.eqns:
        if atom in eqn.outvars:
            operands = (_spelled(operand, branch) for operand in eqn.invars)
            return eqn.primitive.name, repr(eqn.params), eqn.outvars.index(atom), *operands
    return id(branch.fixed[atom])


def _arm(eqn: Equation, number: int) -> _Arm | None:
    branch = regions(eqn)[number]
    *others, store = branch.jaxpr.eqns
    if not is_whole(store, "swap") or effects.written_by(others) or len(others) > _MOST_SPELLED:
        return None
    (ref, value), makers = store.invars[:2], jaxprs.makers(others)
    loads = jaxprs.users(others, ref)
    (outer,) = jaxprs.variables([branch.fixed[ref]])
    if not loads:
        return _Arm(eqn, number, outer, _spelled(value, branch), None)
    join = None if jaxprs.is_literal(value) else makers.get(value)
    if (
        join is None
        or len(loads) > 1
        or not is_whole(loads[0], "get")
        or neutral_for(join, ref.aval.dtype) is None
    ):
        return None
    old = loads[0].outvars[0]
    terms = [atom for atom in join.invars if atom is not old]
    return _Arm(eqn, number, outer, _spelled(terms[0], branch), join) if len(terms) == 1 else None


def _pairs(call: Call) -> Iterator[tuple[_Arm, _Arm]]:
    """A branch that starts a total, and one that takes all the other steps and joins the same term."""
    body = inlined_body(call)
    known = scalars_in(body, grid_indices(call.grid))
    acting = [eqn for eqn in body.eqns if eqn.effects]
    for neighbours in (*([eqn] for eqn in acting), *itertools.pairwise(acting)):
        if any(
            eqn.primitive.name != "cond" or eqn.outvars or known[eqn.invars[0]] is None for eqn in neighbours
        ):
            continue
        arms = [
            _arm(eqn, n) for eqn in neighbours for n, branch in enumerate(regions(eqn)) if branch.jaxpr.eqns
        ]
        if len(arms) != 2 or not (arms[0] and arms[1]):
            continue
        first, later = sorted((arms[0], arms[1]), key=lambda arm: arm.join is not None)
        steps = [known[arm.eqn.invars[0]].equals(arm.number) for arm in (first, later)]  # type: ignore[union-attr]
        is_alike = (first.ref, first.term) == (later.ref, later.term) and not first.join and later.join
        if is_alike and steps[0].differs(steps[1]).all():
            yield first, later


@dataclass(frozen=True)
class StartFromNothing(Op):
    def check(self, call: Call) -> None:
        check_refs_tell_all(call)
        require(any(_pairs(call)), "no two branches store and join the same term")

    def rewrite(self, call: Call) -> Call:
        body, (first, later) = inlined_body(call), next(_pairs(call))
        assert later.join is not None
        neutral = neutral_for(later.join, first.ref.aval.dtype)

        def new_body(*given: Ref) -> None:
            def cond(eqn: Equation, index: Any, *args: Any) -> Any:
                if eqn is not later.eqn:
                    return [] if eqn is first.eqn else NotImplemented
                total = given[body.invars.index(first.ref)]
                is_first = recomputed(body, [first.eqn.invars[0]], given)[0] == first.number

                @pl.when(is_first)
                def _() -> None:
                    total[...] = jnp.full(total.shape, neutral)

                return evaluate(regions(eqn)[later.number].jaxpr, args)

            evaluate(body, given, {"cond": cond})

        return call.replace(body=new_body)

    def describe(self, call: Call) -> str:
        return "started a total from nothing, in place of a branch for its first term"
