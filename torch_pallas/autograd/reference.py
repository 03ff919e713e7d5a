"""The reference gradient: JAX's own autodiff of the executor's plain JAX version of a kernel."""

from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.tree_util import Partial

from torch_pallas.autograd.common import (
    Arrays,
    Flags,
    differentiating,
    holds,
    is_inexact,
    like,
    merge,
    pick,
    present,
    vjp,
)
from torch_pallas.autograd.custom import VjpRule
from torch_pallas.autograd.padding_guard import guarded
from torch_pallas.autograd.whiles import reversible_while
from torch_pallas.errors import KernelError
from torch_pallas.executor import run_program
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.interpret import KEEP_CUSTOM, Rules, evaluate
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call, Rewrite

REFERENCE_GRADIENT = "used the reference gradient"


def reference_rule(program: Program, moving: Flags) -> VjpRule:
    """Return a rule that runs the program's own kernels forward, and plain JAX backward."""
    rules: Rules = {"while": lambda eqn, *args: reversible_while(eqn, args, rules), **KEEP_CUSTOM}

    def pullback(args: Arrays, cotangents: Arrays) -> list[Any]:
        used = present(cotangents)
        linear = vjp(lambda *values: evaluate(meaning.jaxpr, values, rules), args, moving, used)
        given, guard = pick(used, cotangents), any(map(_may_discard_undefined, program.calls))
        return merge(moving, guarded(linear, given) if guard else linear(*given))

    with differentiating(program):
        meaning = run_program(program, for_cpu=False, differentiable=True)
        jax.eval_shape(
            pullback, program.in_avals, [like(a) if is_inexact(a) else None for a in program.out_avals]
        )
    return lambda args: (program(*args), Partial(pullback, args))


def fallback_note(program: Program, why: str) -> Rewrite:
    """Return the note that says why the reference gradient is used. Raise if it would be wrong."""
    with differentiating(program):
        if holds(program.jaxpr, "prng_random_bits"):
            raise KernelError(f"{why}, and plain XLA would not draw the random numbers that the chip drew")
    what = f"{REFERENCE_GRADIENT} for {program.name}, as plain XLA"
    return Rewrite.at(program.location, what, f"no kernel can be derived: {why}")


def _may_discard_undefined(call: Call) -> bool:
    """Whether values with no cotangent may be NaN: padding, or a result that a later step overwrites."""
    revisited = any(map(analyse(call).revisited, range(call.first_output, len(call.operands))))
    return (
        revisited
        or holds(call.jaxpr, "masked_load")
        or any(
            isinstance(block, pl.Element | pl.BoundedSlice) or size % max(extent, 1)
            for operand in call.operands
            for block, size, extent in zip(operand.block, operand.shape, operand.block_shape)
        )
    )
