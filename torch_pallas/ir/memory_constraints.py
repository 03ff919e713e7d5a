"""An array's memory space is a hint to XLA on a TPU. JAX's derivatives, its interpreter and a GPU take none."""

from torch_pallas._private import jaxprs
from torch_pallas.ir.interpret import INLINE, Rules
from torch_pallas.ir.program import Program

RULES: Rules = {"with_memory_space_constraint": lambda *parts: parts[-1]}


def without_memory_constraints(program: Program) -> Program:
    """This inlines every call, so differentiate first."""
    if jaxprs.primitives_in(program.jaxpr).isdisjoint(RULES):
        return program
    return program.replaying({**INLINE, **RULES})
