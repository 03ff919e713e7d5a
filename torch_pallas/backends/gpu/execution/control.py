"""Loops and branches around launches, which the host runs."""

from collections.abc import Callable

import torch

from torch_pallas._private import jaxprs
from torch_pallas._private.jaxprs import Equation, Jaxpr
from torch_pallas.backends.gpu.execution.torch_ops import Function
from torch_pallas.backends.place import Runner

Load = Callable[[Jaxpr], Runner]
Read = Callable[[torch.Tensor], int]


def _scan(eqn: Equation, load: Load, read: Read) -> Function:
    fixed, carried = jaxprs.scan_counts(eqn)
    turn = load(eqn.params["jaxpr"])
    order = -1 if eqn.params["reverse"] else 1

    def run(*args: torch.Tensor) -> list[torch.Tensor]:
        state, rows = list(args[fixed : fixed + carried]), []
        for row in range(eqn.params["length"])[::order]:
            results = turn([*args[:fixed], *state, *(xs[row] for xs in args[fixed + carried :])])
            state = results[:carried]
            rows.append(results[carried:])
        return [*state, *(torch.stack(ys) for ys in zip(*rows[::order]))]

    return run


def _cond(eqn: Equation, load: Load, read: Read) -> Function:
    branches = [load(branch) for branch in eqn.params["branches"]]
    return lambda index, *args: branches[read(index)](args)


def _while(eqn: Equation, load: Load, read: Read) -> Function:
    tests, steps = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    test, turn = load(eqn.params["cond_jaxpr"]), load(eqn.params["body_jaxpr"])

    def run(*args: torch.Tensor) -> list[torch.Tensor]:
        state = [tensor.clone() for tensor in args[tests + steps :]]
        while read(*test([*args[:tests], *state])):
            state = turn([*args[tests : tests + steps], *state])
        return state

    return run


FUNCTIONS: dict[str, Callable[[Equation, Load, Read], Function]] = {
    "scan": _scan,
    "cond": _cond,
    "while": _while,
}


def runs_on_host(eqn: Equation) -> bool:
    if eqn.primitive.name == "while":
        return not jaxprs.opened(eqn.params["cond_jaxpr"]).outvars[0].aval.shape
    return eqn.primitive.name in FUNCTIONS and eqn.params.get("length") != 0
