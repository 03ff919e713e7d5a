"""Mistakes in index maps that Pallas lets through: they are clamped on a CPU and corrupt memory on a chip."""

import math
import warnings

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas.errors import KernelError, KernelWarning
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call, Operand, describe


def check_index_maps(program: Program) -> None:
    """Raise if a block that is known before the kernel runs lies wholly outside its array."""
    for call in program.calls:
        if 0 in call.grid:
            continue
        for operand, placement in zip(call.operands, analyse(call).placements):
            for dim, index in enumerate(placement.indices if math.prod(operand.shape) else ()):
                limit = operand.index_limit(dim)
                if index is not None and (index.min() < 0 or index.max() >= limit):
                    raise _out_of_range(program, call, operand, dim, index, limit)


def _out_of_range(
    program: Program, call: Call, operand: Operand, dim: int, index: np.ndarray, limit: int
) -> KernelError:
    index = np.broadcast_to(index, [size or 1 for size in call.grid])
    step = tuple(int(i) for i in np.argwhere((index < 0) | (index >= limit))[0])
    return KernelError(
        f"In {program.name}, the index map of `{operand.name}` goes out of range: at grid step {step} it gives "
        f"{index[step]} for dimension {dim}, where only 0 to {limit - 1} exist.",
        location=call.location,
        details=[f"{operand.name}  {describe(operand)}  block {operand.block_shape}  grid {call.grid}"],
        remedy="An index map returns block numbers, not element offsets. Check it and the size of the grid.",
    )


def warn_of_unwritten_blocks(program: Program) -> None:
    for call in program.calls:
        if not call.jaxpr.eqns and not call.inputs:
            continue  # this is how Pallas allocates an array, in pl.empty
        aliased = {output for _, output in call.aliases}
        for position, operand in enumerate(call.outputs):
            counts = None if position in aliased else _blocks_written(call, call.first_output + position)
            if counts is not None and counts[0] < counts[1]:
                message = KernelError(
                    f"In {program.name}, {counts[1] - counts[0]} of the {counts[1]} blocks of the output "
                    f"`{operand.name}` are never written, so they hold unspecified values.",
                    location=call.location,
                    details=[
                        f"{operand.name}  {describe(operand)}  block {operand.block_shape}  grid {call.grid}"
                    ],
                    remedy="Make the grid cover the output (pl.cdiv rounds up), or alias an input to it.",
                )
                warnings.warn(str(message), KernelWarning, stacklevel=2)


def _blocks_written(call: Call, ref: int) -> tuple[int, int] | None:
    """Return how many of an output's blocks may be written and how many it has, if that is known."""
    analysis, operand = analyse(call), call.operands[ref]
    numbers = analysis.block_numbers(ref)
    if numbers is None or not all(isinstance(dim, pl.Blocked | pl.Squeezed) for dim in operand.block):
        return None
    if not math.prod(operand.shape):
        return 0, 0
    total = math.prod(operand.index_limit(dim) for dim in range(len(operand.shape)))
    return len(np.unique(numbers[analysis.per_step(analysis.usages[ref].writes)])), total
