"""An operation of a schedule: plain data, with a check of legality and one implementation."""

from typing import Any

from torch_pallas.ir.analyses import aliases
from torch_pallas.ir.effects import has_ordered_effects
from torch_pallas.ir.record import Call


class Illegal(Exception):
    """The operation could change the call's results. The message says which check it fails."""


def require(holds: object, what: str) -> None:
    if not holds:
        raise Illegal(what)


class Op:
    def check(self, call: Call) -> None:
        """Raise `Illegal` unless the operation is sure to keep the call's results."""
        raise NotImplementedError

    def rewrite(self, call: Call) -> Call:
        raise NotImplementedError

    def describe(self, call: Call) -> str:
        """Say what the operation does to `call`, in the past tense."""
        raise NotImplementedError


def is_legal(call: Call, op: Op) -> bool:
    try:
        op.check(call)
    except Illegal:
        return False
    return True


def apply(call: Call, op: Op, why: str | None = None, **more: Any) -> Call:
    """Return the rescheduled call. With a reason it is listed for the user, and `more` is as in `Call.noting`."""
    op.check(call)
    done = op.rewrite(call)
    return done if why is None else done.noting(op.describe(call), why, schedules=True, **more)


def check_refs_tell_all(call: Call) -> None:
    """Steps may change places only where the analysis of each ref sees all that ties them together."""
    require(not has_ordered_effects(call), "the body copies, signals, prints or draws random bits")
    require(
        all(aliases.keeps_pace(call, *pair) for pair in aliases.shared_pairs(call).items()),
        "an aliased input may show what other steps wrote to its output",
    )
