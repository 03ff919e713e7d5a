"""A rough count of what a call computes, by which a policy tells a large call from a small one."""

import math

from torch_pallas._private import refs
from torch_pallas._private.types import Equation, Jaxpr
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import Kind, Loop, kind_of, regions

UNKNOWN_COUNT = 64  # stands for a number of steps or turns that data decides


def work_of(call: Call) -> int:
    """Return the number of scalar operations. A multiply-add in a matmul counts as half of one."""
    return math.prod(size or UNKNOWN_COUNT for size in call.grid) * _of_jaxpr(call.jaxpr)


def _of_jaxpr(jaxpr: Jaxpr) -> int:
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(eqn: Equation) -> int:
    if kind_of(eqn) is not None:
        turns = Loop(eqn).length or UNKNOWN_COUNT if kind_of(eqn) is Kind.LOOP else 1
        return turns * sum(_of_jaxpr(region.jaxpr) for region in regions(eqn))
    if eqn.primitive.name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        return int(eqn.outvars[0].aval.size * math.prod(eqn.invars[0].aval.shape[dim] for dim in summed) // 2)
    values = (atom.aval for atom in (*eqn.invars, *eqn.outvars) if not refs.is_ref(atom.aval))
    return max((getattr(aval, "size", 1) for aval in values), default=1)
