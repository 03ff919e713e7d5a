"""Save in arrays what each grid step of the forward loads from its carried refs, for the backward to read back."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from torch_pallas.autograd.body.from_jaxpr import builder
from torch_pallas.autograd.body.nodes import WRITES, Block, Op, Ref, SsaValue, Underivable, refs_in, walk
from torch_pallas.autograd.body.normalize import narrowest
from torch_pallas.autograd.body.steps import Steps
from torch_pallas.autograd.derived.kernel import Kernel
from torch_pallas.autograd.derived.tape import Record, SavePoint, Tape, slot_for
from torch_pallas.ir.grid.visits import visits
from torch_pallas.ir.record import Operand


@dataclass(frozen=True)
class Checkpoint:
    """The array for one save point, with a block for each index along `axes`. Other axes do not change the value."""

    ref: Ref
    axes: tuple[int, ...]
    operand: Operand


def checkpoints(
    kernel: Kernel, sites: Iterable[SavePoint], carried: Collection[int]
) -> dict[SavePoint, Checkpoint]:
    """Give each save point the smallest array that holds all its values. Only `carried` axes can be left out."""
    route, grid = kernel.route, kernel.route.grid
    steps = Steps.of(kernel.ops, kernel.ids, grid)
    frame = {op: n for n, op in enumerate(walk(kernel.ops, into_loops=False))}
    met = visits(grid, (), [steps.may_run[op] for op in frame])
    if met is None:
        raise Underivable(
            "its conditions are not affine in the grid's indices, and it has too many steps to list"
        )
    in_order = lambda values: route.in_order(np.broadcast_to(values, met.shape))
    indices = [in_order(index) for index in np.indices(met.shape, sparse=True)]
    runs_of, total = lambda op: in_order(met.sparse(steps.may_run[op])), math.prod(met.shape)

    names = {ref: f"saved_{name}" for ref, name in kernel.names.items()}

    def versions(site: SavePoint) -> np.ndarray:
        """Number the steps so that two share a number only if the save point has the same value in both."""
        ref, op = site.ref or site.op.ref, site.op
        if ref not in kernel.scratch or any(value.literal is None for value in op.operands if not site.ref):
            return np.arange(total)
        writes = [o for o in frame if o.kind != "cond" and ref in refs_in([o], *WRITES)]
        count = lambda ops: sum((runs_of(o).astype(int) for o in ops), np.zeros(1, int))
        later = [o for o in writes if frame[o] >= frame[op]]
        return np.cumsum(np.broadcast_to(count(writes), total)) - count(later)

    def checkpoint(site: SavePoint) -> Checkpoint:
        runs = runs_of(site.op)
        version, axes = versions(site)[runs], [axis for axis, size in enumerate(grid) if size > 1]
        for axis in (axis for axis in reversed(route.axes) if axis in carried and axis in axes):
            fewer = [other for other in axes if other != axis]
            slots = np.stack([np.zeros_like(version), *(indices[other][runs] for other in fewer)], -1)
            if len(np.unique(slots, axis=0)) == len(np.unique(np.column_stack([slots, version]), axis=0)):
                axes = fewer
        is_value = not site.ref and site.op.kind == "load"
        kept = SsaValue(site.value.shape, narrowest(kernel.ops, site.value)) if is_value else site.value
        ref = slot_for(kept, as_row=bool(kernel.form.tpu))
        name = names.get(site.ref or site.op.ref, "checkpoint")
        return Checkpoint(ref, tuple(axes), Operand.per_step(name, ref, grid, axes))

    return {site: checkpoint(site) for site in sites}


def tape_of(kept: Mapping[SavePoint, Checkpoint]) -> Tape:
    return Tape({site: checkpoint.ref for site, checkpoint in kept.items()})


def ports_of(kept: Mapping[SavePoint, Checkpoint]) -> dict[Ref, Operand]:
    return {checkpoint.ref: checkpoint.operand for checkpoint in kept.values()}


def recording(kernel: Kernel, kept: Mapping[SavePoint, Checkpoint]) -> Kernel:
    """Return `kernel` with one more output for each checkpoint."""
    b, ops = builder(), list[Op](kernel.ops)
    Record(b, {}, set(refs_in(ops, *WRITES)), effects=True, tape=tape_of(kept)).run(Block((), ops))
    return kernel.replace(ops=b.ops, outputs={**kernel.outputs, **ports_of(kept)})
