"""Bring kernels that compute the same thing, in different spellings, into the form that the other operations serve.

In that form a loop that could be shared out is an axis of the grid, a step's window is its block, and a total starts
and finishes in branches.
"""

from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.record import Call
from torch_pallas.schedule.axes import Kind, axes_of
from torch_pallas.schedule.columns import AsColumns
from torch_pallas.schedule.first_terms import StartFromNothing
from torch_pallas.schedule.gathers import GatherFromRefs
from torch_pallas.schedule.loops import GuardInside, LiftLoop, StoreRows
from torch_pallas.schedule.ops import Op, apply, is_legal
from torch_pallas.schedule.starts import FinishInBranch, StartInBranches
from torch_pallas.schedule.windows import Narrow

_WHY = "so that its steps can be shared out and cut into tiles"


def in_plain_form(call: Call, *, lifts: bool) -> Call:
    """Without `lifts`, loops and blocks stay as they are."""
    if _has_order(call):
        call = _if_legal(_if_legal(call, StartInBranches()), StartFromNothing())
    if lifts and call.scratch:
        call = _if_legal(call, AsColumns())
    for axis, order in enumerate(axes_of(call)):
        call = _if_legal(call, FinishInBranch(axis)) if order.dead else call
    if not lifts:
        return call
    return _with_loops_lifted(_narrowed(_if_legal(_if_legal(call, StoreRows()), GatherFromRefs())))


def _has_order(call: Call) -> bool:
    return any(order.kind is not Kind.PARALLEL for order in axes_of(call))


def _if_legal(call: Call, op: Op) -> Call:
    return apply(call, op, _WHY) if is_legal(call, op) else call


def _narrowed(call: Call) -> Call:
    for ref in call.blocked:
        for dim, size in enumerate(call.operands[ref].ref_shape):
            call = _if_legal(call, Narrow(ref, dim)) if size > 1 else call
    return call


def _with_loops_lifted(call: Call) -> Call:
    """Lift the body's one loop, and then the one inside that, unless its turns depend on each other."""
    conds = (n for n, eqn in enumerate(inlined_body(call).eqns) if eqn.primitive.name == "cond")
    guards = [op for op in map(GuardInside, conds) if is_legal(call, op)]
    bare = apply(call, guards[0]) if len(guards) == 1 else call
    loops = [n for n, eqn in enumerate(inlined_body(bare).eqns) if eqn.primitive.name in ("scan", "while")]
    if len(loops) != 1 or not is_legal(bare, LiftLoop(loops[0])):
        return call
    lifted = _narrowed(apply(bare, LiftLoop(loops[0]), _WHY))
    *outer, new = (order.kind for order in axes_of(lifted))
    is_kept = all(
        kind is Kind.PARALLEL for kind, old in zip(outer, axes_of(call)) if old.kind is Kind.PARALLEL
    )
    return _with_loops_lifted(lifted) if is_kept and new is not Kind.SERIAL else call
