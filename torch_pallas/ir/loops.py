"""Recognise the counters of loops, which `fori_loop` leaves as ordinary carried values."""

from typing import Any

from torch_pallas._private import jaxprs
from torch_pallas._private.jaxprs import Equation, Jaxpr, Var


def _counts(body: Jaxpr, var: Var, result: Any) -> bool:
    """Whether `result` is the signed scalar `var` plus 1."""
    made = next((eqn for eqn in body.eqns if any(out is result for out in eqn.outvars)), None)
    if (
        made is None
        or made.primitive.name != "add"
        or var.aval.shape
        or var.aval.dtype.name not in ("int32", "int64")
    ):
        return False
    return made.invars[0] is var and jaxprs.is_literal(made.invars[1]) and bool(made.invars[1].val == 1)


def scan_counters(eqn: Equation) -> list[int]:
    """The positions, among a scan's carried values, of those that go up by 1 each turn."""
    body, (fixed, carried) = jaxprs.opened(eqn.params["jaxpr"]), jaxprs.scan_counts(eqn)
    return [i for i in range(carried) if _counts(body, body.invars[fixed + i], body.outvars[i])]


def while_counter(eqn: Equation) -> tuple[int, Any] | None:
    """For `while i < n: i += 1`, the position of `i` among the carried values, and `n`.

    `n` is a literal or an operand of `eqn`.
    """
    (test, test_operands), (body, _) = jaxprs.bindings(eqn)
    if (
        len(test.eqns) != 1
        or test.eqns[0].primitive.name != "lt"
        or test.outvars[0] is not test.eqns[0].outvars[0]
    ):
        return None
    counter, bound = test.eqns[0].invars
    tested, stepped = test.invars[eqn.params["cond_nconsts"] :], body.invars[eqn.params["body_nconsts"] :]
    if any(var is bound and before is not after for var, before, after in zip(tested, stepped, body.outvars)):
        return None
    for position, var in enumerate(tested):
        if var is counter and _counts(body, stepped[position], body.outvars[position]):
            return position, bound if jaxprs.is_literal(bound) else test_operands[bound]
    return None
