"""What made-up inputs must respect, and how closely results on them can agree."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import torch

from torch_pallas._private import jaxprs
from torch_pallas.autograd import is_inexact
from torch_pallas.comparison import TOLERANCES, has_fractions
from torch_pallas.ir.program import Program


def index_limit(tensors: Sequence[torch.Tensor], program: Program) -> int:
    """An integer may index any dimension, block or row of blocks, so it stays below the least of them."""
    indexed = [tensor for tensor in tensors if has_fractions(tensor)] or tensors
    sizes = [size for tensor in indexed for size in tensor.shape]
    for call in program.calls:
        for operand in (*call.inputs, *call.outputs):
            if call.prefetch:
                sizes += [
                    math.ceil(whole / size) for whole, size in zip(operand.shape, operand.block_shape) if size
                ]
            sizes += operand.ref_shape
    return min((size for size in sizes if size > 1), default=2)


def rounding_of(program: Program) -> float:
    """Two right results differ by the rounding of the narrowest float anywhere in the kernel."""
    results = [var.aval for eqn in jaxprs.equations(program.jaxpr) for var in eqn.outvars]
    dtypes = {aval.dtype for aval in (*program.in_avals, *results) if is_inexact(aval)}
    return max((TOLERANCES[max(jnp.finfo(dtype).bits // 8, 1)] for dtype in dtypes), default=0.0)
