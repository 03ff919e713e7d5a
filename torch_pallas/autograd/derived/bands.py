"""Keep on the chip all the blocks of a gradient that an outer axis comes back to.

With the grid (head, query, key), the gradient of one head's keys stays in VMEM and is written out during the last
query block. One kernel then makes every gradient, and computes the scores once.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import jax.numpy as jnp
import numpy as np

from torch_pallas.autograd.body.from_jaxpr import builder
from torch_pallas.autograd.body.nodes import Ref, replaced, walk, whole
from torch_pallas.autograd.derived.block_places import tiled_bytes
from torch_pallas.autograd.derived.cotangent_refs import CotangentRef
from torch_pallas.autograd.derived.kernel import Kernel


@dataclass(frozen=True)
class Band:
    cot_ref: CotangentRef
    returning: Sequence[int]  # the axes that come back to the blocks
    inner: Sequence[int]  # those within them that move the block

    @staticmethod
    def of(kernel: Kernel, cot_ref: CotangentRef) -> "Band | None":
        route, axes, ref = kernel.route, cot_ref.axes, cot_ref.ref
        is_plain = all(not op.gathers and op.mask is None for op in walk(kernel.ops) if op.ref is ref)
        if (
            axes is None
            or cot_ref.fold
            or not cot_ref.covers
            or len(ref.shape) < 2
            or ref.space
            or not is_plain
        ):
            return None
        runs = [
            list(run) for _, run in groupby((a for a in route.axes if route.grid[a] > 1), axes.__contains__)
        ]
        runs = runs[runs[0][0] in axes :]
        return Band(cot_ref, runs[0], runs[1]) if len(runs) in (2, 3) else None

    def bytes(self, kernel: Kernel) -> int:
        return math.prod(kernel.route.grid[axis] for axis in self.inner) * tiled_bytes(self.cot_ref.ref)

    def attach(self, kernel: Kernel) -> Kernel:
        cot_ref, route, before, after = self.cot_ref, kernel.route, builder(), builder()
        ref, axes = cot_ref.ref, cot_ref.moved_by
        band = Ref((math.prod(route.grid[axis] for axis in self.inner), *ref.shape), ref.dtype)
        slot = kernel.ids[self.inner[0]]
        for axis in self.inner[1:]:
            slot = before.affine(kernel.ids[axis], route.grid[axis], slot)
        block = (slot, *whole(ref.shape))
        first, last = (route.at_end(b, kernel.ids, axes, b is after) for b in (before, after))
        before.when(first, lambda: before.store(band, before.zeros(ref.shape, ref.dtype), block))
        after.when(last, lambda: after.store(cot_ref.result, after.load(band, block)))

        def index_map(*args: Any) -> tuple[Any, ...]:
            """Until the last pass it waits at the block that is written first, so nothing is written back."""
            ids, ready = list(args), True
            for axis in self.returning:
                ready &= args[axis] == route.last(axis)
            for axis in self.inner:
                ids[axis] = jnp.where(ready, args[axis], np.int32(route.first(axis)))
            return cot_ref.operand.index_map(*ids)

        in_band = lambda op: op.replace(ref=band, window=(slot, *op.window)) if op.ref is ref else op
        return kernel.replace(
            ops=[*before.ops, *replaced(kernel.ops, in_band), *after.ops],
            outputs={**kernel.outputs, cot_ref.result: cot_ref.operand.replace(index_map=index_map)},
            scratch=[*kernel.scratch, band],
            parallel=[axis for axis in kernel.parallel if axis in axes and axis not in self.inner],
        )
