"""A kernel's sequential meaning as plain JAX, in time linear in the data."""

from torch_pallas.executor.run import execute, run_program

__all__ = ["execute", "run_program"]
