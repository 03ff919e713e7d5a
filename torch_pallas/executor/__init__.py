"""A kernel's sequential meaning as plain JAX, in time linear in the data."""

from torch_pallas._private.kernels import COMPILER_OPTIONS
from torch_pallas.executor.checks import checked_operands, status_error
from torch_pallas.executor.run import execute, run_program

__all__ = ["COMPILER_OPTIONS", "checked_operands", "execute", "run_program", "status_error"]
