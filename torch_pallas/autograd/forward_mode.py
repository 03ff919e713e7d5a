"""The tangents of a program's outputs."""

from typing import Any

from torch_pallas.autograd.common import Flags, is_inexact, like, pick, pruned, zeros
from torch_pallas.autograd.reverse_mode import pullback
from torch_pallas.ir.program import Program


def pushforward(program: Program, moving: Flags) -> Program:
    """Return a program from (*inputs, *tangents of the moving inputs) to each floating output's tangent."""
    inputs, floating = program.in_avals, tuple(map(is_inexact, program.out_avals))
    outputs = pick(floating, program.out_avals)
    linear = (False,) * len(inputs) + (True,) * len(outputs)
    twice = pullback(pullback(program, moving, floating), linear, (True,) * sum(moving))

    def tangents(*values: Any) -> list[Any]:
        return twice(*values[: len(inputs)], *map(zeros, outputs), *values[len(inputs) :])

    return pruned(program, tangents, [*inputs, *map(like, pick(moving, inputs))])
