"""Choose the values of a jaxpr to store. Any other is computed again in each loop that needs it.

e = exp(x - m); out = e / sum(e)        two loops need `e`, and it costs more than a load, so it is stored
"""

import collections
from collections.abc import Sequence

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Atom, Equation, Var
from torch_pallas.backends.cpu.codegen import elementwise
from torch_pallas.backends.cpu.codegen.arrays import CHEAP

_MOST_LOOPS = 3  # that may each repeat a cheap operation
_VIEWS = frozenset({"reshape", "squeeze", "transpose", "rev", "slice", "dynamic_slice"})


def uses_in(eqns: Sequence[Equation], results: Sequence[Atom]) -> collections.Counter[Var]:
    return collections.Counter(jaxprs.variables([*(atom for eqn in eqns for atom in eqn.invars), *results]))


def worth_storing(eqns: Sequence[Equation], results: Sequence[Atom]) -> set[Var]:
    users = collections.Counter(var for eqn in eqns for var in set(jaxprs.variables(eqn.invars)))
    costs: dict[Var, int] = {}  # of a value and of all that only it needs
    for eqn in eqns:
        name = eqn.primitive.name
        if name in elementwise.NAMES or name in _VIEWS:
            own = sum(costs.get(var, 0) for var in set(jaxprs.variables(eqn.invars)) if users[var] == 1)
            costs[eqn.outvars[0]] = own + (0 if name in _VIEWS else elementwise.cost_of(name))
        elif name in ("gather", "masked_load"):
            costs[eqn.outvars[0]] = CHEAP + 1

    # For each value, the equations whose loops read its elements.
    loops: dict[Var, set[int]] = collections.defaultdict(set)
    for n, atom in enumerate(results, len(eqns)):
        for var in jaxprs.variables([atom]):
            loops[var].add(n)
    stored = set()
    for n, eqn in reversed(list(enumerate(eqns))):
        asking = {n}
        for var in (var for var in eqn.outvars if costs.get(var)):
            if len(loops[var]) > (1 if costs[var] > CHEAP else _MOST_LOOPS):
                stored.add(var)
            elif eqn.primitive.name in elementwise.NAMES:
                asking = loops[var]
        for var in jaxprs.variables(eqn.invars):
            loops[var] |= asking
    return stored
