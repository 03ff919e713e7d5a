"""Remove memory space constraints. They are hints to XLA on a TPU, which autodiff, the interpreter and GPUs reject."""

from torch_pallas._private import jaxprs
from torch_pallas.ir.interpret import INLINE, Rules
from torch_pallas.ir.program import Program

RULES: Rules = {"with_memory_space_constraint": lambda *parts: parts[-1]}


def without_memory_constraints(program: Program) -> Program:
    """Remove the constraints. This inlines every call and so loses custom VJPs: differentiate first."""
    if jaxprs.primitives_in(program.jaxpr).isdisjoint(RULES):
        return program
    return program.replaying({**INLINE, **RULES})
