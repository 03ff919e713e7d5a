"""Keep one branch of each `lax.platform_dependent`. The others may hold kernels that the target cannot run."""

from typing import Any

from torch_pallas._private import gpu, jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.program import Program


def for_platform(program: Program, platform: str) -> Program:
    def choose(eqn: Equation, index: Any, *args: Any) -> Any:
        branch = gpu.platform_branch(eqn, platform)
        return NotImplemented if branch is None else evaluate(branch, args, {"cond": choose})

    return (
        program.replaying({"cond": choose})
        if "platform_index" in jaxprs.primitives_in(program.jaxpr)
        else program
    )
