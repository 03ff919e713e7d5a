"""Run a body for many steps at once, with one `vmap` for each merged grid axis."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas.executor.grid.blocks import Stop
from torch_pallas.executor.grid.schedule import Schedule
from torch_pallas.executor.grid.sums import total
from torch_pallas.executor.indices import Index, typed
from torch_pallas.executor.memory.storage import Cell, dense, in_form_of
from torch_pallas.ir.effects import written_refs
from torch_pallas.ir.record import Call

Stops = Mapping[int, Stop]
Resident = Mapping[int, Cell]
# For each dimension of a ref's merged block, the grid axis that it runs along, or None for the ref's own.
Lanes = list[int | None]


def lanes_of(call: Call, schedule: Schedule, ref: int) -> Lanes:
    """An operand's dimensions keep their order in its array, so that merging blocks moves nothing."""
    if ref < len(call.operands):
        lanes: Lanes = []
        for n, dim in enumerate(call.operands[ref].block):
            lanes += [axis for along, axis in schedule.tiles.get(ref, {}).items() if along == n]
            lanes += [] if isinstance(dim, pl.Squeezed) else [None]
        return lanes
    # Scratch is laid out like an output of its shape, which it probably ends up in.
    axes = [axis for axis in schedule.order if axis in schedule.pieces]
    if schedule.summed and (
        ref in schedule.summed or ref not in written_refs(call.jaxpr, schedule.phases.main)
    ):
        axes = axes[:-1]
    shape = call.jaxpr.invars[ref].aval.shape
    outputs = (n for n in range(call.first_output, len(call.operands)) if call.operands[n].ref_shape == shape)
    layouts = (lanes_of(call, schedule, n) for n in outputs)
    return next(
        (order for order in layouts if set(order) - {None} == set(axes)), [*axes, *[None] * len(shape)]
    )


def across(
    axes: Sequence[int],
    stops: Stops,
    resident: Resident,
    lanes: Mapping[int, Lanes],
    written: Collection[int],
    single: Callable[[Stops, Resident], None],
) -> None:
    """Run `single` for every step at `stops`. A written ref with no lanes on an axis gets the steps' sum."""
    if not axes:
        single(stops, resident)
        return
    axis, stop = axes[0], stops[axes[0]]
    places = {ref: order.index(axis) if axis in order else None for ref, order in lanes.items()}
    summed = [ref for ref in written if places[ref] is None]

    def lane(first: Index, values: Mapping[int, Any]) -> dict[int, Any]:
        cells = {ref: Cell(value) for ref, value in values.items()}
        inner = {ref: [a for a in order if a != axis] for ref, order in lanes.items()}
        here = Stop(first, 1, slice(stop.reach.start, stop.reach.stop))
        across(axes[1:], {**stops, axis: here}, cells, inner, written, single)
        return {ref: cells[ref].value for ref in written}

    ids = lax.iota(np.int32, stop.width) + typed(stop.first)
    values = {
        ref: jnp.zeros_like(dense(resident[ref].value)) if ref in summed else resident[ref].value
        for ref in lanes
    }
    all_lanes = jax.vmap(lane, (0, places), {ref: places[ref] or 0 for ref in written})
    for ref, value in all_lanes(ids, values).items():
        old = resident[ref].value
        resident[ref].value = (
            in_form_of(old, (dense(old) + total(value)).astype(old.dtype)) if ref in summed else value
        )
