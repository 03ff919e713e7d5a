"""The reference executor: runs a kernel's steps in order, as plain JAX, in time linear in the data."""

from torch_pallas.executor.checks import has_status, status_error
from torch_pallas.executor.run import execute, run_program
from torch_pallas.executor.xla.flags import compiler_options

__all__ = ["compiler_options", "execute", "has_status", "run_program", "status_error"]
