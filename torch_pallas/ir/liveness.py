"""Dead code analysis of a body. Rewrites leave unused equations behind, which every compiler drops."""

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Equation, Jaxpr
from torch_pallas.ir.effects import needed
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import CONTROL_FLOW, nested


def _acts(eqn: Equation) -> bool:
    name = eqn.primitive.name
    if name in CONTROL_FLOW:
        return any(map(_acts, nested(eqn)))
    takes_ref = any(refs.is_ref(atom.aval) for atom in eqn.invars)
    return name not in refs.READS and (takes_ref or bool(eqn.effects) or not eqn.outvars or "prng" in name)


def live_equations(jaxpr: Jaxpr) -> list[Equation]:
    return needed(jaxpr.eqns, jaxprs.opened(jaxpr).outvars, _acts)


def _live(jaxpr: Jaxpr) -> set[int]:
    eqns = live_equations(jaxpr)
    return {*map(id, eqns)}.union(*(_live(inner) for eqn in eqns for inner in jaxprs.subjaxprs(eqn)))


def dead_equations(body: Jaxpr) -> set[int]:
    """Return the ids of the dead equations. If one result of a branch or a loop is live, all count as live."""
    return {*map(id, jaxprs.equations(body))} - _live(body)


def without_dead_code(call: Call) -> Call:
    dead = dead_equations(call.jaxpr)
    dropping = lambda eqn, *_: [None] * len(eqn.outvars) if id(eqn) in dead else NotImplemented
    return call.replaying({"*": dropping}) if dead else call
