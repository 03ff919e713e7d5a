"""The analysis of the forward kernel that the backward is built from."""

import functools
import itertools

import numpy as np

from torch_pallas.autograd.body.nodes import (
    WRITES,
    Ref,
    Span,
    SsaValue,
    Underivable,
    refs_in,
    walk,
)
from torch_pallas.autograd.body.steps import Steps
from torch_pallas.autograd.derived.block_places import Tiling, all_differ, nbytes
from torch_pallas.autograd.derived.kernel import Kernel
from torch_pallas.autograd.derived.undefined_values import discards_undefined
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import static_indices
from torch_pallas.ir.grid.visits import visits


class Primal:
    def __init__(self, kernel: Kernel, *, padded: bool = False) -> None:
        """`padded` says that the arrays themselves end in padding, as the slices of `stripes.py` may."""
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
        # The outputs in which no write is overwritten. The backward reads their cotangents and never clears them.
        self.lasting = {ref for ref in kernel.outputs if self._is_written_once(ref) or self._is_a_sum(ref)}
        lasting = {n for n, ref in enumerate(ports) if ref in self.lasting}
        ordered = (analysis.carried_axes(n) for n in range(len(analysis.usages)) if n not in lasting)
        self.carried = tuple(sorted(frozenset().union(*ordered)))
        self.independent = tuple(axis for axis in range(len(self.grid)) if axis not in self.carried)
        self.is_random = any(op.kind == "effect" and op.outs for op in walk(kernel.ops))
        self.padded = padded or discards_undefined(kernel, self.tilings.values(), self.lasting)

    def gradient_tiling(self, ref: Ref) -> Tiling:
        tiling, kernel = self.tilings[ref], self.kernel
        is_only_read = ref in kernel.inputs and ref not in (*self.written, *kernel.aliases.values())
        if not is_only_read or tiling.is_regular:
            return tiling
        return tiling.where_used(analyse(kernel.call).usages[list(self.tilings).index(ref)].reads)

    @functools.cached_property
    def limits(self) -> dict[SsaValue, int]:
        """The greatest trip count of each loop, by its index variable, where that is known."""
        counts = {
            op.blocks[0].params[0]: self.steps[op.ins[0]] for op in walk(self.kernel.ops) if op.kind == "loop"
        }
        return {
            index: int(count.values.max(initial=0)) for index, count in counts.items() if count is not None
        }

    def _is_a_sum(self, ref: Ref) -> bool:
        """Whether an output is an accumulator: one store on the first visit to each block, and then only additions."""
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
        later = (index > 0 for axis, index in enumerate(static_indices(self.grid)) if axis not in tiling.axes)
        return not any((self.steps.may_run[ops[0]] & steps).any() for steps in later)

    def _is_written_once(self, ref: Ref) -> bool:
        """Whether nothing reads an output, and no element of it is written twice."""
        ops, tiling = [op for op in walk(self.kernel.ops) if op.ref is ref], self.tilings[ref]
        if ref in self.kernel.aliases or any(op.kind != "store" or op in self.steps.repeated for op in ops):
            return False
        sizes = {tuple(_extent(index) for index in op.window) for op in ops}
        if not tiling.is_regular or len(sizes) != 1 or None in (size := sizes.pop()):
            return False
        starts = [[start for index in op.indices if (start := self.steps[index]) is not None] for op in ops]
        if any(len(known) < len(size) for known in starts):
            return False
        blocks, runs = tiling.placement.known_indices, [self.steps.may_run[op] for op in ops]
        labels = [*blocks, *itertools.chain(*starts)]
        # Two stores that both move along a long axis might meet at steps that are far apart.
        exact = len(ops) > 1 and any(start.drifts for start in labels[len(blocks) :])
        if (met := visits(self.grid, labels, runs, exact=exact)) is None:
            return False
        corners = []
        for known, reached in zip(starts, runs):
            steps = np.broadcast_to(True, met.shape)
            _, chosen, *columns = np.broadcast_arrays(steps, *map(met.sparse, (reached, *blocks, *known)))
            corners.append(np.stack([chosen[chosen], *(column[chosen] for column in columns)], -1))
            inside = corners[-1][:, 1 + len(blocks) :]
            if (inside % size).any() or (inside < 0).any() or (inside + size > ref.shape).any():
                return False
        return all_differ(np.concatenate(corners))


def _extent(index: Span | SsaValue) -> int | None:
    if isinstance(index, Span):
        return index.size if index.stride == 1 and not index.count else None
    return None if index.shape else 1
