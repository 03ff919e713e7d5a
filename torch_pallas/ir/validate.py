"""Check index maps for out-of-range blocks, which Pallas clamps on a CPU and which corrupt memory on a chip."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas.errors import KernelError, KernelWarning, UnsupportedError
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import PerStep
from torch_pallas.ir.operands import Change, change_operands
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call, Operand, describe
from torch_pallas.ir.window import covers


def check_index_maps(program: Program) -> None:
    """Raise if a step uses a block that is known, before the kernel runs, to lie wholly outside its array."""
    for call in program.calls:
        for ref, dim, index, outside in strays(call):
            usage = analyse(call).usages[ref]
            if (used := outside & (usage.reads | usage.writes)).any():
                raise _out_of_range(program, call, call.operands[ref], dim, index, used)


def strays(call: Call) -> Iterator[tuple[int, int, PerStep, PerStep]]:
    """Yield the ref, the dimension, the index and the steps, for each known block index that is out of range."""
    for ref in call.blocked if 0 not in call.grid else ():
        operand = call.operands[ref]
        for dim, index in enumerate(
            analyse(call).placements[ref].indices if math.prod(operand.shape) else ()
        ):
            if index is not None and (index.min() < 0 or index.max() >= operand.index_limit(dim)):
                yield ref, dim, index, (index < 0) | (index > operand.index_limit(dim) - 1)


def with_idle_blocks_in_range(call: Call) -> Call:
    """Clamp the block index at steps that do not use the block, since a chip copies it all the same."""

    def clamped(operand: Operand, dim: int) -> Operand:
        def index_map(*step: Any) -> tuple[Any, ...]:
            indices = list(operand.index_map(*step))
            indices[dim] = jnp.clip(indices[dim], 0, operand.index_limit(dim) - 1)
            return tuple(indices)

        return operand.replace(index_map=index_map)

    for ref, dim, *_ in list(strays(call)):
        call = change_operands(call, {ref: Change(clamped(call.operands[ref], dim))}).guarding(
            "kept a block in range",
            "the steps that name one outside do not use it",
            argument=call.operands[ref].name,
        )
    return call


def _out_of_range(
    program: Program, call: Call, operand: Operand, dim: int, index: PerStep, steps: PerStep
) -> KernelError:
    step, limit = steps.first(len(call.grid)), operand.index_limit(dim)
    wrong = index.at({axis: np.array([at]) for axis, at in enumerate(step, -len(step))}).item()
    return KernelError(
        f"In {program.name}, the index map of `{operand.name}` goes out of range: at grid step {step} it gives "
        f"{wrong} for dimension {dim}, where only 0 to {limit - 1} exist.",
        location=call.location,
        details=[f"{operand.name}  {describe(operand)}  block {operand.block_shape}  grid {call.grid}"],
        remedy="An index map returns block numbers, not element offsets. Check it and the size of the grid.",
    )


def check_addressable(call: Call, doing: str) -> None:
    """Raise if an offset within some dimension might not fit in the 32 bits that we compute them in."""
    long = lambda shape: max(shape, default=0) >= 2**31
    faults = [
        f"{operand.name}  {describe(operand)}  block {operand.block_shape}"
        for operand in call.operands
        if long(
            [
                pl.cdiv(size, side) * side
                for size, side in zip(operand.shape, operand.block_shape)
                if 0 < side != size
            ]
        )
    ]
    if any(var.aval.size >= 2**31 for var in call.jaxpr.invars):
        for eqn in jaxprs.equations(call.jaxpr):
            views = [t for t in refs.transforms_of(eqn) if isinstance(t, refs.Indexer) and not covers([t])]
            faults += [f"a part of a ref of shape {view.shape}" for view in views if long(view.shape)]
    if faults:
        raise UnsupportedError(
            f"{call.name} cannot {doing}: it indexes a dimension of 2**31 elements or more, and offsets have 32 bits.",
            location=call.location,
            details=faults,
            remedy="Reshape the array into rows, so that each dimension is below 2**31.",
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
    if (met := analysis.visits(ref)) is None or not operand.is_tiled:
        return None
    return (
        (met.count(analysis.usages[ref].writes), operand.block_count) if math.prod(operand.shape) else (0, 0)
    )
