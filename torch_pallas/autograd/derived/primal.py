"""The user's kernel, read and analysed."""

import functools
from typing import Any

import numpy as np

from torch_pallas._private import jaxprs
from torch_pallas._private.kernels import is_semaphore
from torch_pallas._private.refs import allocated_by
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
from torch_pallas.autograd.derived.kernel import Kernel, Route
from torch_pallas.autograd.derived.tiling import Tiling, all_differ, nbytes
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call
from torch_pallas.ir.scalars import grid_indices
from torch_pallas.ir.usage import usage_of


def read_kernel(call: Call) -> Kernel:
    """Read a call that has been through `prepared`."""
    if call.dynamic_sizes:
        raise Underivable("the size of its grid is not static")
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
        # The outputs in which every write shows to the end, so that the backward only reads their cotangents.
        self.lasting = {ref for ref in kernel.outputs if self._is_written_once(ref) or self._is_a_sum(ref)}
        lasting = {n for n, ref in enumerate(ports) if ref in self.lasting}
        ordered = (analysis.carried_axes(n) for n in range(len(analysis.usages)) if n not in lasting)
        self.carried = tuple(sorted(frozenset().union(*ordered)))
        self.independent = tuple(axis for axis in range(len(self.grid)) if axis not in self.carried)
        self.is_random = any(op.kind == "effect" and op.outs for op in walk(kernel.ops))
        self.padded = padded or self._drops_garbage()

    def _drops_garbage(self) -> bool:
        """Whether the body may compute from padding or unwritten memory, or overwrite a result unread.

        A body that tests for NaN, as a guarded backward does, is taken to expect such values.
        """
        kernel = self.kernel
        read = refs_in(kernel.ops, "load", "add")
        return (
            any(op.mask or op.counts for op in walk(kernel.ops))
            or any(tiling.is_ragged for tiling in self.tilings.values())
            or any(op.primitive == "ne" and op.ins[0] is op.ins[1] for op in walk(kernel.ops))
            or _may_read_unwritten(kernel.call)
            or any(ref not in read and ref not in self.lasting for ref in kernel.outputs)
        )

    @functools.cached_property
    def limits(self) -> dict[Value, int]:
        """The most iterations that each loop makes, by its index, where that is known."""
        counts = {
            op.blocks[0].params[0]: self.steps[op.ins[0]] for op in walk(self.kernel.ops) if op.kind == "loop"
        }
        return {index: int(count.max(initial=0)) for index, count in counts.items() if count is not None}

    def _is_a_sum(self, ref: Ref) -> bool:
        """Whether the first visit to each block of an output may store to it, and all else only adds."""
        ops, tiling = [op for op in walk(self.kernel.ops) if op.ref is ref], self.tilings[ref]
        if (
            not ops
            or ref in self.kernel.aliases
            or not tiling.is_regular
            or any(op.kind != "add" for op in ops[1:])
        ):
            return False
        if (
            ops[0].kind != "store"
            or ops[0].gathers
            or all(op is not ops[0] for op in walk(self.kernel.ops, into_loops=False))
        ):
            return False
        ids = np.indices(self.grid, sparse=True)
        later = sum(index for axis, index in enumerate(ids) if axis not in tiling.axes) > 0
        return not (self.steps.may_run[ops[0]] & later).any()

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
        return all_differ(np.concatenate(corners))


def _may_read_unwritten(call: Call) -> bool:
    """Whether a read may see a part of an output, of scratch or of a scoped ref that nothing has written."""
    usages, ids = analyse(call).usages, grid_indices(call.grid)
    aliased = {call.first_output + result for _, result in call.aliases}
    for usage in (usages[n] for n in range(call.first_output, len(usages)) if n not in aliased):
        if usage.reads_old.flat[0] or usage.reads_old.any() and not usage.overwrites.flat[0]:
            return True
    for scope in (eqn for eqn in jaxprs.equations(call.jaxpr) if eqn.primitive.name == "run_scoped"):
        body = jaxprs.opened(scope.params["jaxpr"])
        found = dict(zip(body.invars, usage_of(body, ids)))
        if any(found[var].reads_old.any() for var in allocated_by(scope) if not is_semaphore(var.aval.dtype)):
            return True
    return False


def _extent(index: Span | Value) -> int | None:
    if isinstance(index, Span):
        return index.size if index.stride == 1 and not index.count else None
    return None if index.shape else 1
