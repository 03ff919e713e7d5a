"""Forward mode (JVP) for a program."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.autograd.common import (
    Arrays,
    Flags,
    differentiating,
    inlined,
    is_inexact,
    like,
    merge,
    pick,
    present,
    pruned,
    zeros,
)
from torch_pallas.autograd.custom import is_ours
from torch_pallas.autograd.derived import Underivable, with_tangents
from torch_pallas.autograd.reverse_mode import pullback
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.program import Program
from torch_pallas.ir.read import read
from torch_pallas.ir.record import Rewrite
from torch_pallas.layouts.meshes import on_grids_if_possible

# From the arguments and their tangents to the results and theirs.
Push = Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]


def pushforward(program: Program, moving: Flags) -> Program:
    """Return a program from (*inputs, *tangents of the moving inputs) to each floating output's tangent."""
    program = on_grids_if_possible(program)
    inputs, floating = program.in_avals, tuple(map(is_inexact, program.out_avals))
    notes: list[Rewrite] = []

    def by_transposing(eqn: Equation, args: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        """Get the JVP as the VJP of the VJP, which is linear in the cotangents."""
        alone = program.retrace(functools.partial(jaxprs.bind, eqn), [atom.aval for atom in eqn.invars])
        given, results = present(tangents), tuple(map(is_inexact, alone.out_avals))
        once = pullback(alone, given, results)
        twice = pullback(once, (False,) * len(args) + (True,) * sum(results), (True,) * sum(given))
        notes.extend([*once.rewrites, *twice.rewrites])
        changes = twice(*args, *map(zeros, pick(results, alone.out_avals)), *pick(given, tangents))
        return alone(*args), merge(results, changes)

    def kernel(eqn: Equation, args: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        try:
            return with_tangents(read(eqn), args, tangents)
        except Underivable:
            return by_transposing(eqn, args, tangents)

    rules = {
        "pallas_call": lambda eqn, *args: _with_push(eqn, functools.partial(kernel, eqn), args),
        "custom_vjp_call": lambda eqn, *args: _with_push(eqn, functools.partial(by_transposing, eqn), args),
        "custom_jvp_call": jaxprs.bind,
    }

    def tangents(*values: Any) -> Arrays:
        args, given = values[: len(inputs)], list(values[len(inputs) :])
        function = lambda *some: pick(floating, evaluate(program.jaxpr, merge(moving, some, args), rules))
        return jax.jvp(function, pick(moving, args), given)[1]

    with differentiating(program, "Give it a `jax.custom_jvp`."):
        traced = jaxprs.trace(tangents, [*inputs, *map(like, pick(moving, inputs))])
        made = pruned(program, inlined(traced, is_ours), traced.in_avals)
    return made.replace(name=f"{program.name}_tangent", rewrites=tuple(dict.fromkeys(notes)))


def _with_push(eqn: Equation, push: Push, args: Arrays) -> list[Any]:
    @jax.custom_jvp
    def torch_pallas_rule(*args: Any) -> list[Any]:
        return jaxprs.bind(eqn, *args)

    def rule(args: Arrays, tangents: Arrays) -> tuple[list[Any], list[Any]]:
        given = [None if isinstance(t, SymbolicZero) or t.dtype == jax.dtypes.float0 else t for t in tangents]
        results, changes = push(args, given) if any(present(given)) else (jaxprs.bind(eqn, *args), [])
        changes = changes or [None] * len(results)
        return list(results), [
            _no_change(r) if change is None else change for r, change in zip(results, changes)
        ]

    torch_pallas_rule.defjvp(rule, symbolic_zeros=True)
    return torch_pallas_rule(*args)


def _no_change(result: Any) -> Any:
    return zeros(result) if is_inexact(result) else np.zeros(result.shape, jax.dtypes.float0)
