"""Move `pl.when(first step)` before the innermost loop and `pl.when(last step)` after it.

The loop then holds no branch, and an output that only the last step writes is not carried through it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation
from torch_pallas.executor.machine import written_operands
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call
from torch_pallas.ir.scalars import apply_known, grid_indices, lookup


@dataclass(frozen=True)
class Phases:
    """Each is a list of the body's equations."""

    main: Sequence[Equation]
    before: Sequence[Equation] = ()
    after: Sequence[Equation] = ()


def split(call: Call, axis: int) -> Phases:
    body, size = jaxprs.opened(call.jaxpr), call.grid[axis]
    if size is None or size == 1:
        return Phases(body.eqns)
    ids, known, pure = grid_indices(call.grid), dict[Any, Any](), dict[Any, Equation]()
    for eqn in body.eqns:
        known.update(zip(eqn.outvars, apply_known(eqn, [lookup(known, atom) for atom in eqn.invars], ids)))
        if all(var in pure for var in jaxprs.variables(eqn.invars)) and not _refs(eqn):
            pure.update(dict.fromkeys(eqn.outvars, eqn))
    placements = analyse(call).placements
    still = {var for var, placement in zip(body.invars, placements) if axis not in placement.all_axes}

    def runs_only_at(step: int, eqn: Equation) -> bool:
        if eqn.primitive.name != "cond" or eqn.outvars or (which := lookup(known, eqn.invars[0])) is None:
            return False
        busy = [n for n, branch in enumerate(eqn.params["branches"]) if jaxprs.opened(branch).eqns]
        movable = all(var in pure or var in still for var in jaxprs.variables(eqn.invars))
        return movable and not (np.isin(which, busy) & (ids[axis] != step)).any()

    before, rest = _leading(body.eqns, lambda eqn: runs_only_at(0, eqn))
    after, rest = _leading(rest[::-1], lambda eqn: runs_only_at(size - 1, eqn))
    return Phases(rest[::-1], _with_sources(before, body.eqns, pure), _with_sources(after, body.eqns, pure))


def _refs(eqn: Equation) -> set[Any]:
    return {atom for atom in (*eqn.invars, *eqn.outvars) if refs.is_ref(atom.aval)}


def _leading(eqns: Sequence[Equation], wanted: Any) -> tuple[list[Equation], list[Equation]]:
    """Take out the wanted equations that can pass all those before them. Return those and the others."""
    taken, rest, touched, written = [], [], set[Any](), set[Any]()
    for eqn in eqns:
        if not written & _refs(eqn) and not touched & written_operands(eqn) and wanted(eqn):
            taken.append(eqn)
        else:
            rest.append(eqn)
            touched |= _refs(eqn)
            written |= written_operands(eqn)
    return taken, rest


def _with_sources(
    chosen: list[Equation], eqns: Sequence[Equation], pure: dict[Any, Equation]
) -> list[Equation]:
    needed = {id(eqn) for eqn in chosen}
    for eqn in reversed(eqns):
        if id(eqn) in needed:
            needed |= {id(pure[var]) for var in jaxprs.variables(eqn.invars) if var in pure}
    return [eqn for eqn in eqns if id(eqn) in needed]
