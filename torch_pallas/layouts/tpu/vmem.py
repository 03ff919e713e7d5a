"""How much VMEM a call needs: exactly for its buffers, and at most for the values in its body."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Jaxpr
from torch_pallas.ir.record import Call, describe, space_of
from torch_pallas.layouts.tpu.pipeline.write_back import moving_axes
from torch_pallas.layouts.tpu.tiling import Tiling, is_plain
from torch_pallas.targets import KIB, MIB, TpuTarget

# The compiler computes these a register at a time, as their users need them.
_STREAMED = refs.ACCESSES | {"broadcast_in_dim", "iota", "squeeze"}


def size_text(size: int) -> str:
    return f"{size / MIB:.1f} MiB" if size >= MIB // 10 else f"{size / KIB:.1f} KiB"


def limit_of(call: Call, target: TpuTarget) -> int:
    asked = getattr(call.compiler_params, "vmem_limit_bytes", None)
    return min(asked or target.vmem_limit, target.vmem_bytes)


@dataclass(frozen=True)
class Buffer:
    ref: int | None
    name: str
    array: Any  # None for scratch
    shape: tuple[int, ...]
    dtype: np.dtype
    copies: int = 1

    def bytes(self, tiling: Tiling) -> int:
        return self.copies * tiling.bytes(self.shape, self.dtype)

    def moving(self) -> "Buffer":
        """Return the buffer as it is once the grid moves it: an operand's is doubled."""
        return replace(self, copies=1 + (self.array is not None))

    def resized(self, sizes: Mapping[int, int]) -> "Buffer":
        shape = tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape))
        return self if shape == self.shape else replace(self.moving(), shape=shape)


def buffers(call: Call) -> list[Buffer]:
    allocated = []
    for ref, operand in enumerate(call.operands):
        if space_of(operand) == "vmem" and is_plain(operand.dtype):
            moves = bool(moving_axes(call)) and operand.block_shape != operand.shape
            copies = getattr(operand.pipeline_mode, "buffer_count", 2) if moves else 1
            allocated.append(
                Buffer(ref, operand.name, operand.array, operand.block_shape, operand.dtype, copies)
            )
    temporaries: list[tuple[int | None, Any]] = list(enumerate(call.scratch, len(call.operands)))
    temporaries += [(None, aval) for aval in _scoped(call.jaxpr)]
    return allocated + [
        Buffer(ref, "scratch", None, tuple(scratch.shape), scratch.dtype)
        for ref, scratch in temporaries
        if space_of(scratch) == "vmem" and is_plain(scratch.dtype)
    ]


def _scoped(jaxpr: Jaxpr) -> list[Any]:
    """Return the largest set of refs that `run_scoped` holds at once."""
    choices: list[list[Any]] = [[]]
    for eqn in jaxprs.opened(jaxpr).eqns:
        own = [var.aval for var in refs.allocated_by(eqn)] if eqn.primitive.name == "run_scoped" else []
        choices += [own + _scoped(inner) for inner in jaxprs.subjaxprs(eqn)]
    return max(choices, key=lambda avals: sum(math.prod(aval.shape) for aval in avals))


def total(allocated: Sequence[Buffer], tiling: Tiling) -> int:
    return sum(buffer.bytes(tiling) for buffer in allocated)


def live_bytes(jaxpr: Jaxpr, tiling: Tiling) -> int:
    """The most that the body's computed values take at any one time, if the compiler keeps each whole."""
    inner = jaxprs.opened(jaxpr)
    last = {id(atom): position for position, eqn in enumerate(inner.eqns) for atom in eqn.invars}
    last.update((id(atom), len(inner.eqns)) for atom in inner.outvars)
    freed, live, peak = [0] * (len(inner.eqns) + 1), 0, 0
    for position, eqn in enumerate(inner.eqns):
        nested = max((live_bytes(body, tiling) for body in jaxprs.subjaxprs(eqn)), default=0)
        peak = max(peak, live + nested)
        for var in eqn.outvars if eqn.primitive.name not in _STREAMED else ():
            if getattr(var.aval, "shape", ()) and not refs.is_ref(var.aval):
                size = tiling.bytes(var.aval.shape, var.aval.dtype)
                live += size
                freed[last.get(id(var), position)] += size
        live -= freed[position]
        peak = max(peak, live)
    return peak


def needs(call: Call, tiling: Tiling) -> tuple[int, int]:
    """The least and the most that a call may need."""
    fixed = total(buffers(call), tiling)
    return fixed, fixed + live_bytes(call.jaxpr, tiling)


def table(allocated: Sequence[Buffer], tiling: Tiling) -> list[str]:
    rows = [
        (
            buffer.name,
            describe(buffer.array or buffer),
            f"block {buffer.shape}" if buffer.array else "",
            size_text(buffer.bytes(tiling)) + (" double-buffered" if buffer.copies == 2 else ""),
        )
        for buffer in allocated
    ]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def block_that_fits(allocated: Sequence[Buffer], tiling: Tiling, limit: int) -> Buffer | None:
    """Halve the largest block, and the others along axes of the same size, until all fit."""
    first = max(
        range(len(allocated)), key=lambda n: (allocated[n].array is not None, allocated[n].bytes(tiling))
    )
    while total(allocated, tiling) > limit:
        largest = max(allocated, key=lambda buffer: buffer.bytes(tiling))
        tiles = tiling.tiles(len(largest.shape), largest.dtype)
        size, tile = next(((n, t) for n, t in zip(largest.shape, tiles) if n >= 8 * t or n > t == 1), (0, 0))
        if not size:
            return None
        half = max(size // 2 // tile * tile, 1)
        allocated = [b.resized({b.shape.index(size): half}) if size in b.shape else b for b in allocated]
    return allocated[first]
