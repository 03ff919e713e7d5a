"""The user's kernel, read and analysed."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas.autograd.body import accesses
from torch_pallas.autograd.body.nodes import (
    WRITES,
    Op,
    Ref,
    Span,
    Underivable,
    Value,
    constant,
    refs_in,
    walk,
)
from torch_pallas.autograd.body.normalize import sunk, with_direct_slices, with_sums
from torch_pallas.autograd.body.reading import builder
from torch_pallas.autograd.body.simplify import simplify
from torch_pallas.autograd.body.steps import Steps
from torch_pallas.autograd.common import holds
from torch_pallas.autograd.derived.kernel import Kernel, Route
from torch_pallas.ir.analysis import Placement, analyse
from torch_pallas.ir.record import Call, Operand


def read_kernel(call: Call) -> Kernel:
    if call.dynamic_sizes:
        raise Underivable("the size of its grid is not static")
    blocked = range(len(call.prefetch), len(call.operands))
    if any(holds(call.index_map_jaxpr(ref), "program_id", "num_programs") for ref in blocked):
        raise Underivable("an index map asks for `program_id`")
    if any(isinstance(dim, pl.BoundedSlice) for operand in call.operands for dim in operand.block):
        raise Underivable("a block has a dynamic size")
    grid = tuple(size or 0 for size in call.grid)
    refs = [accesses.ref_of(var.aval) for var in call.jaxpr.invars]
    ids, ports = [Value((), np.dtype(np.int32)) for _ in grid], list(zip(refs, call.operands))
    b, usages = builder(ids, [constant(size) for size in grid]), analyse(call).usages
    carried = {ref for ref, usage in zip(refs, usages) if usage.reads_old.any()}
    scratch = [ref for ref in refs[len(ports) :] if accesses.is_data(ref)]
    b.ops.extend(Op("alloc", ref=ref) for ref in scratch if ref not in carried)
    b.splice(call.jaxpr, refs)
    outputs = dict(ports[call.first_output :])
    ops = with_sums(simplify(b.ops, outputs, opaque=carried))
    ops = with_direct_slices(ops, set(refs).difference(refs_in(ops, *WRITES)))
    # An epilogue reads a carried ref again: handed the value, it would make every step recompute that.
    ops = sunk(simplify(ops, outputs, local=carried))
    return Kernel(
        call=call,
        name=call.name,
        route=Route(grid, tuple(range(len(grid)))),
        ids=ids,
        ops=ops,
        prefetch=dict(ports[: len(call.prefetch)]),
        inputs=dict(ports[len(call.prefetch) : call.first_output]),
        outputs=outputs,
        scratch=[ref for ref in scratch if ref in carried],
        aliases={refs[call.first_output + result]: refs[source] for source, result in call.aliases},
        parallel=range(len(grid)),
    )


def nbytes(operand: Operand) -> int:
    return math.prod(operand.shape) * operand.dtype.itemsize


@dataclass(frozen=True)
class Tiling:
    """How the grid cuts up one operand."""

    operand: Operand
    placement: Placement
    grid: tuple[int, ...]

    @functools.cached_property
    def axes(self) -> frozenset[int]:
        """The grid axes that move the block."""
        return frozenset(axis for axis in self.placement.all_axes if self.grid[axis] > 1)

    @functools.cached_property
    def starts(self) -> np.ndarray | None:
        """Where the block starts, for each index along `axes` and each dimension. None where data decides."""
        if not self.placement.known:
            return None
        shape = [size if axis in self.axes else 1 for axis, size in enumerate(self.grid)]
        starts = np.zeros((*shape, len(self.operand.shape)), np.int64)
        for dim, (index, block) in enumerate(zip(self.placement.indices, self.operand.block)):
            starts[..., dim] = start_of(block, index)
        return starts

    @functools.cached_property
    def is_ragged(self) -> bool:
        return bool(self.ragged_dims)

    @functools.cached_property
    def ragged_dims(self) -> list[int]:
        """The dimensions in which a block may reach beyond the array."""

        def ragged(dim: int, size: int, extent: int) -> bool:
            if self.starts is not None:
                return bool(self.starts[..., dim].min() < 0 or self.starts[..., dim].max() + extent > size)
            return isinstance(self.operand.block[dim], pl.Element) or size % extent != 0

        sizes = zip(self.operand.shape, self.operand.block_shape)
        return [dim for dim, (size, extent) in enumerate(sizes) if ragged(dim, size, extent)]

    @functools.cached_property
    def is_regular(self) -> bool:
        """Whether each index along `axes` has a block of its own, which lies in the array."""
        if self.starts is None or any(isinstance(dim, pl.Element) for dim in self.operand.block):
            return False
        flat = self.starts.reshape(self.blocks, -1)
        return bool(((flat >= 0) & (flat < self.operand.shape)).all()) and _all_differ(flat)

    @property
    def blocks(self) -> int:
        return math.prod(self.grid[axis] for axis in self.axes)

    @property
    def covers(self) -> bool:
        """Whether the blocks of a regular tiling leave nothing out."""
        return self.blocks == math.prod(map(pl.cdiv, self.operand.shape, self.operand.block_shape))


def start_of(block: Any, index: Any) -> Any:
    """Where a block starts in one dimension, given what the index map says."""
    if isinstance(block, pl.Element):
        return index - block.padding[0]
    return index * getattr(block, "block_size", 1)


def _all_differ(rows: np.ndarray) -> bool:
    return len(rows) < 2 or bool(rows.size) and len(np.unique(rows, axis=0)) == len(rows)


class Primal:
    """A kernel, with what its backward needs to know about it."""

    def __init__(self, kernel: Kernel, *, padded: bool = False) -> None:
        """`padded` says that the arrays themselves end in padding."""
        self.kernel, call = kernel, kernel.call
        self.grid, analysis = kernel.route.grid, analyse(call)
        if 0 in self.grid or any(0 in operand.shape for operand in call.operands):
            raise Underivable("it is empty")
        ports = {**kernel.prefetch, **kernel.inputs, **kernel.outputs}
        self.tilings = {
            ref: Tiling(operand, placement, self.grid)
            for (ref, operand), placement in zip(ports.items(), analysis.placements)
        }
        self.steps = Steps.of(kernel.ops, kernel.ids, self.grid)
        self.written = set(refs_in(kernel.ops, *WRITES))
        self.nbytes = sum(map(nbytes, ports.values()))
        self.written_once = {ref for ref in kernel.outputs if self._is_written_once(ref)}
        once = {n for n, ref in enumerate(ports) if ref in self.written_once}
        ordered = (analysis.carried_axes(n) for n in range(len(analysis.usages)) if n not in once)
        self.carried = tuple(sorted(frozenset().union(*ordered)))
        self.independent = tuple(axis for axis in range(len(self.grid)) if axis not in self.carried)
        self.is_random = any(op.kind == "effect" and op.outs for op in walk(kernel.ops))
        masked = any(op.mask is not None for op in walk(kernel.ops))
        self.padded = padded or masked or any(tiling.is_ragged for tiling in self.tilings.values())

    @functools.cached_property
    def limits(self) -> dict[Value, int]:
        """The most iterations that each loop makes, by its index, where that is known."""
        counts = {
            op.blocks[0].params[0]: self.steps[op.ins[0]] for op in walk(self.kernel.ops) if op.kind == "loop"
        }
        return {index: int(count.max(initial=0)) for index, count in counts.items() if count is not None}

    def _is_written_once(self, ref: Ref) -> bool:
        """Whether nothing reads an output, and no element of it is written twice."""
        ops, tiling = [op for op in walk(self.kernel.ops) if op.ref is ref], self.tilings[ref]
        if ref in self.kernel.aliases or any(op.kind != "store" or op in self.steps.repeated for op in ops):
            return False
        sizes = {tuple(_extent(index) for index in op.window) for op in ops}
        if not tiling.is_regular or len(sizes) != 1 or None in (size := sizes.pop()):
            return False
        corners = []
        for op in ops:
            starts: list[Any] = [self.steps[index] for index in op.indices]
            if any(start is None for start in starts):
                return False
            blocks = np.moveaxis(np.asarray(tiling.starts), -1, 0)
            runs, *columns = np.broadcast_arrays(
                self.steps.may_run[op], *np.indices(self.grid, sparse=True), *blocks, *starts
            )
            corners.append(
                np.stack([runs[runs], *(column[runs] for column in columns[len(self.grid) :])], -1)
            )
            inside = corners[-1][:, 1 + len(blocks) :]
            if (inside % size).any() or (inside < 0).any() or (inside + size > ref.shape).any():
                return False
        return _all_differ(np.concatenate(corners))


def _extent(index: Span | Value) -> int | None:
    if isinstance(index, Span):
        return index.size if index.stride == 1 else None
    return None if index.shape else 1
