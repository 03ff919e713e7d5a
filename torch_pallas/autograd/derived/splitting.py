"""Split a backward kernel into one for each gradient, where no one order of the grid suits them all."""

from collections.abc import Mapping, Sequence

import numpy as np

from torch_pallas.autograd.body.fills import without_zero_fills
from torch_pallas.autograd.body.from_jaxpr import builder
from torch_pallas.autograd.body.nodes import WRITES, Block, Op, refs_in, walk
from torch_pallas.autograd.body.normalize import without_round_trips
from torch_pallas.autograd.body.steps import Steps
from torch_pallas.autograd.derived.bands import Band
from torch_pallas.autograd.derived.block_places import nbytes
from torch_pallas.autograd.derived.checkpoints import Checkpoint, checkpoints, ports_of, recording, tape_of
from torch_pallas.autograd.derived.cotangent_refs import CotangentRef, attach
from torch_pallas.autograd.derived.kernel import Kernel, Route
from torch_pallas.autograd.derived.primal import Primal
from torch_pallas.autograd.derived.tape import Restore, SavePoint, sites
from torch_pallas.ir.analysis import analyse

# Doing these again at every step costs less than a trip through memory.
_CHEAP = {
    *("convert_element_type", "broadcast_in_dim", "iota", "select_n", "reshape"),
    *("add", "sub", "mul", "neg", "max", "and", "eq", "ne", "lt", "le", "gt", "ge"),
}


def kernels_for(primal: Primal, kernel: Kernel, sums: Sequence[CotangentRef]) -> list[Kernel]:
    """Return the kernels that do what `kernel` does and add up the gradients `sums`."""
    form, apart = kernel.form, _split(primal, kernel, sums)
    if not apart:
        return [_with_sums(kernel, sums)]
    together = _in_bands(kernel, sums) if form.tpu else _with_sums(kernel, sums) if form.is_for_cpu else None
    if (
        together
        and _products([together]) < _products(apart)
        and kernel.declared_parallel <= {*together.parallel}
    ):
        return [together]
    return apart


def _products(kernels: Sequence[Kernel]) -> int:
    return sum(op.primitive == "dot_general" for kernel in kernels for op in walk(kernel.ops))


def _in_bands(kernel: Kernel, sums: Sequence[CotangentRef]) -> Kernel | None:
    """One kernel that keeps on the chip whatever it comes back to, if that takes a modest part of VMEM."""
    left = [s for s in sums if s.axes is None or not kernel.route.stays(s.axes)]
    bands = [band for cot_ref in left if (band := Band.of(kernel, cot_ref))]
    room = kernel.form.tpu.vmem_bytes // 4 if kernel.form.tpu else 0
    if len(bands) < len(left) or sum(band.bytes(kernel) for band in bands) > room:
        return None
    for band in bands:
        kernel = band.attach(kernel)
    return _with_sums(kernel, [cot_ref for cot_ref in sums if cot_ref not in left])


def _with_sums(kernel: Kernel, sums: Sequence[CotangentRef]) -> Kernel:
    for cot_ref in sums:
        kernel = attach(kernel, cot_ref, read_only=False)
    return kernel.replace(ops=without_zero_fills(kernel.ops)).simplified()


def _split(primal: Primal, kernel: Kernel, sums: Sequence[CotangentRef]) -> list[Kernel]:
    """Give each gradient a kernel whose route suits it, where no one route suits all.

    The steps must then run in any order, so a first kernel writes out the cotangents that they carry. That
    is cheap where these seldom change, as for an accumulator that is only added to. Otherwise return nothing.
    """
    # A table that chooses a gradient's blocks puts steps in order, and the other gradients need not wait for it.
    alone = [s for s in sums if s.axes is None and s.tiling.axes and len(sums) > 1]
    # A GPU runs in order each axis that any gradient of a kernel is summed along, and products are worth that cost.
    by_axes = kernel.form.is_for_gpu and _products([kernel]) > 0
    moving = lambda s: {axis for axis in s.moved_by if primal.grid[axis] > 1}
    suits = lambda s, route, first: route.stays(s.moved_by) and (not by_axes or moving(s) == moving(first))
    if kernel.outputs or not alone and all(s.axes is None or suits(s, kernel.route, sums[0]) for s in sums):
        return []
    gradients = {cot_ref.ref for cot_ref in sums}
    kernel = kernel.replace(outputs={s.ref: s.operand for s in sums}).simplified().replace(outputs={})
    kept = checkpoints(kernel, sites(kernel.ops, kernel.scratch), primal.carried)
    if sum(map(nbytes, ports_of(kept).values())) > 2 * primal.nbytes:
        return []
    b = builder()
    Restore(b, {}, set(gradients), False, tape_of(kept), kernel.scratch).run(Block((), list(kernel.ops)))
    free = kernel.replace(
        ops=without_round_trips(b.ops),
        inputs={**kernel.inputs, **ports_of(kept)},
        scratch=(),
        is_reordered=True,
    )
    kernels = [_first_kernel(primal, kernel, kept)] if kept else []
    if kept and _is_cheap_anywhere(primal, kernels[0], kernel.route):
        local = [Op("alloc", ref=ref) for ref in ports_of(kept)]
        free = free.replace(ops=[*local, *kernels.pop().ops, *free.ops], inputs=kernel.inputs)
    for cot_ref in alone:
        ranks = lambda axis, s=cot_ref: (axis not in s.tiling.separating, axis not in s.moved_by)
        order = sorted(range(len(primal.grid)), key=ranks)
        kernels.append(
            _with_sums(free.replace(route=Route(primal.grid, tuple(order)), parallel=order), [cot_ref])
        )
    waiting = sorted((s for s in sums if s not in alone), key=lambda s: -len(s.moved_by))
    while waiting:
        axes = [s.moved_by for s in waiting]
        order = sorted(range(len(primal.grid)), key=lambda axis: [axis not in some for some in axes])
        route = Route(primal.grid, tuple(order))
        group = [cot_ref for cot_ref in waiting if suits(cot_ref, route, waiting[0])]
        waiting = [cot_ref for cot_ref in waiting if cot_ref not in group]
        kernels.append(_with_sums(free.replace(route=route, parallel=order), group))
    return kernels


def _first_kernel(primal: Primal, kernel: Kernel, kept: Mapping[SavePoint, Checkpoint]) -> Kernel:
    """Return the kernel that writes `kept`. It skips the carried axes where their first step writes it all."""
    route, steps = kernel.route, Steps.of(kernel.ops, kernel.ids, primal.grid)
    first = {axis - len(primal.grid): np.array([route.first(axis)]) for axis in primal.carried}

    def done_at_once(op: Op, checkpoint: Checkpoint) -> bool:
        runs = steps.may_run[op].at(first).all()
        return bool(runs) and op not in steps.unsure and set(checkpoint.axes).isdisjoint(primal.carried)

    once = Route(route.grid, tuple(a for a in route.axes if a not in primal.carried), route.flipped)
    if all(done_at_once(site.op, checkpoint) for site, checkpoint in kept.items()):
        route = once
    elif all(_is_set_at_first(primal, kernel, steps, site) for site in kept):
        b = builder()
        for site in kept:
            tape_of(kept).write(b, site, b.load(site.op.ref, site.op.window))
        return kernel.replace(route=once, ops=[*kernel.ops, *b.ops], outputs=ports_of(kept)).simplified()
    return recording(kernel, kept).replace(route=route).simplified()


def _is_set_at_first(primal: Primal, kernel: Kernel, steps: Steps, site: SavePoint) -> bool:
    """Whether a load gives, at whichever steps it runs, what the first step of the carried axes leaves."""
    load, ops = site.op, list(walk(kernel.ops, into_loops=False))
    if load.kind != "load" or any(value.literal is None for value in load.operands):
        return False
    first, last = kernel.route.ends(primal.carried)
    allowed = lambda op: first if ops.index(op) < ops.index(load) else last & ~first
    writes = (op for op in ops if op.kind != "cond" and load.ref in refs_in([op], *WRITES))
    return not any((steps.may_run[op] & ~allowed(op)).any() for op in writes)


def _is_cheap_anywhere(primal: Primal, first: Kernel, route: Route) -> bool:
    """Whether any step of `route` can do the first kernel's work for itself, from the blocks that it has."""
    ops = list(walk(first.ops))
    if (
        first.scratch
        or first.route == route
        or any(op.blocks or op.primitive not in (None, *_CHEAP) for op in ops)
    ):
        return False
    record = first.replace(route=route).record
    moved = (axis for placement in analyse(record).placements for axis in placement.all_axes)
    return all(route.axes[axis] not in primal.carried or primal.grid[route.axes[axis]] == 1 for axis in moved)
