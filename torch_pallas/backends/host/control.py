"""Loops and branches around launches, which the host runs."""

from collections.abc import Callable

import torch

from torch_pallas._private.types import Equation, Jaxpr
from torch_pallas.backends.host.torch_ops import Function
from torch_pallas.backends.place import Runner
from torch_pallas.ir.regions import Loop

Load = Callable[[Jaxpr], Runner]
Read = Callable[[torch.Tensor], int]


def _scan(eqn: Equation, load: Load, read: Read) -> Function:
    loop = Loop(eqn)
    turn, carried, order = load(loop.body.jaxpr), loop.carried, -1 if loop.reverse else 1

    def run(*args: torch.Tensor) -> list[torch.Tensor]:
        (_, fixed, state, stacked), rows = loop.split(args), []
        for row in range(eqn.params["length"])[::order]:
            results = turn([*fixed, *state, *(xs[row] for xs in stacked)])
            state = results[:carried]
            rows.append(results[carried:])
        return [*state, *(torch.stack(ys) for ys in zip(*rows[::order]))]

    return run


def _cond(eqn: Equation, load: Load, read: Read) -> Function:
    branches = [load(branch) for branch in eqn.params["branches"]]
    return lambda index, *args: branches[read(index)](args)


def _while(eqn: Equation, load: Load, read: Read) -> Function:
    loop = Loop(eqn)
    test, turn = load(loop.test.jaxpr), load(loop.body.jaxpr)

    def run(*args: torch.Tensor) -> list[torch.Tensor]:
        tested, fixed, start, _ = loop.split(args)
        state = [tensor.clone() for tensor in start]
        while read(*test([*tested, *state])):
            state = turn([*fixed, *state])
        return state

    return run


FUNCTIONS: dict[str, Callable[[Equation, Load, Read], Function]] = {
    "scan": _scan,
    "cond": _cond,
    "while": _while,
}


def runs_on_host(eqn: Equation) -> bool:
    if eqn.primitive.name == "while":
        return not Loop(eqn).test.jaxpr.out_avals[0].shape
    return eqn.primitive.name in FUNCTIONS and eqn.params.get("length") != 0
