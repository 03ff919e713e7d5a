"""Apply the repairs that a TPU needs, in order."""

from torch_pallas.ir.program import Program
from torch_pallas.targets import TpuTarget


def repair(program: Program, target: TpuTarget, *, fallback: bool = False) -> Program:
    return program.repair_calls(lambda call: call)
