"""Older XLA's CPU runtime refuses most products of bfloat16 into float32. Widening their operands is exact."""

from typing import Any

import jax.numpy as jnp

from torch_pallas._private import jaxprs, kernels
from torch_pallas._private.types import Equation
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.program import Program


def with_supported_dots(program: Program) -> Program:
    if kernels.HAS_MIXED_DOTS or not any(map(_is_mixed, jaxprs.equations(program.jaxpr))):
        return program
    return program.retrace(lambda *args: evaluate(program.jaxpr, args, {"dot_general": _widened}))


def _is_mixed(eqn: Equation) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    return eqn.outvars[0].aval.dtype == jnp.float32 and any(
        atom.aval.dtype == jnp.bfloat16 for atom in eqn.invars
    )


def _widened(eqn: Equation, *operands: Any) -> Any:
    if not _is_mixed(eqn):
        return NotImplemented
    return jaxprs.bind(eqn, *(jnp.asarray(operand, jnp.float32) for operand in operands))[0]
