"""Estimate a program's time and memory on a chip, from its traced form alone. docs/estimates.md gives the model."""

from torch_pallas.costs.estimate import Estimate, Part
from torch_pallas.costs.program import Argument, estimate_program, matrix_flops
from torch_pallas.costs.step import estimate_step
from torch_pallas.costs.tpu import estimate_call

__all__ = [
    "Argument",
    "Estimate",
    "Part",
    "estimate_call",
    "estimate_program",
    "estimate_step",
    "matrix_flops",
]
