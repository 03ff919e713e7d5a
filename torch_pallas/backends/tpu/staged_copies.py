"""The copies that JAX's TPU interpreter cannot make: empty ones, and those through a reshape or a bitcast.

The window under such a view is fetched into a buffer, and viewed as a value. A copy of the same size still signals the
user's semaphore, so that a missing or a mismatched wait shows as it would on a chip.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Equation, Ref
from torch_pallas.backends.tpu.recast_windows import rows_reached
from torch_pallas.errors import UnsupportedError
from torch_pallas.executor.memory.boxes import Box
from torch_pallas.executor.memory.recast_accesses import MODE, split
from torch_pallas.executor.memory.storage import Cell
from torch_pallas.executor.memory.views import View
from torch_pallas.ir.record import Call


def is_needed(eqn: Equation) -> bool:
    copy = refs.decode_copy(eqn, eqn.invars)
    return bool(_dynamic_sizes(copy)) or _is_recast(copy)


def writes_views(call: Call) -> bool:
    starts = (eqn for eqn in jaxprs.equations(call.jaxpr) if eqn.primitive.name == "dma_start")
    return any(split(refs.decode_copy(eqn, eqn.invars).destination)[1] for eqn in starts)


def copy(eqn: Equation, *args: Any) -> list[Any]:
    made = refs.decode_copy(eqn, args)
    is_filled = functools.reduce(jnp.logical_and, [size > 0 for size in _dynamic_sizes(made)], True)

    @pl.when(is_filled)
    def _() -> None:
        (_staged if _is_recast(made) else refs.bind_copy)(eqn, made)

    return []


def _is_recast(made: refs.Copy) -> bool:
    return any(split(end)[1] for end in (made.source, made.destination))


def _dynamic_sizes(made: refs.Copy) -> list[Any]:
    indexers = [t for end in (made.source, made.destination) for t in refs.split_view(end)[1]]
    slices = [
        i for t in indexers if isinstance(t, refs.Indexer) for i in t.indices if isinstance(i, pl.Slice)
    ]
    return [part.size for part in slices if not isinstance(part.size, int)]


def _staged(eqn: Equation, made: refs.Copy) -> None:
    starts, into_view = eqn.primitive.name == "dma_start", bool(split(made.destination)[1])
    if starts and into_view and made.device is not None:
        raise UnsupportedError(
            "A copy into a reshaped or bitcast ref of another device cannot be simulated.",
            remedy="Reshape or bitcast the source instead.",
        )

    def with_ends(source: View, destination: View) -> None:
        shape = [min(sizes) for sizes in zip(source.shape, destination.shape)]

        def with_buffers(sent: Ref, received: Ref) -> None:
            if starts:
                sent[...] = source.limited(shape).get()
            last = destination.stages[-1]
            counts = [span.count for span in last.spans if not span.squeezed] if isinstance(last, Box) else []
            filled = tuple(slice(None) if count is None else pl.ds(0, count) for count in counts) or ...
            target = received.at[filled] if into_view else made.destination
            refs.bind_copy(eqn, dataclasses.replace(made, source=sent.at[filled], destination=target))

        pl.run_scoped(with_buffers, *[pltpu.VMEM(tuple(shape), source.dtype)] * 2)
        if starts and into_view:
            destination.limited(shape).put(source.limited(shape).get())

    def with_source(source: View) -> None:
        moves = starts and into_view
        _viewing(made.destination, lambda destination: with_ends(source, destination), moves, moves)

    _viewing(made.source, with_source, starts, False)


def _viewing(end: Ref, use: Callable[[View], None], reads: bool, writes: bool) -> None:
    """Call `use` on one end of a DMA, as a value. Without `reads`, only that value's shape is meaningful."""
    base, chain = refs.split_view(end)
    window, rest = split(end)
    if not all(isinstance(size, int) for size in window.shape):  # a buffer has a static shape
        window, rest = base, chain
    if not reads:
        use(View.of(Cell(jnp.zeros(window.shape, window.dtype)), rest, MODE))
        return

    def staged(buffer: Ref) -> None:
        rows = rows_reached(window, rest)
        part = ... if rows is None else pl.ds(rows.first, rows.count)
        pltpu.sync_copy(window.at[part], buffer.at[part])
        cell = Cell(buffer[...])
        use(View.of(cell, rest, MODE))
        if writes:
            buffer[...] = cell.value
            pltpu.sync_copy(buffer.at[part], window.at[part])

    pl.run_scoped(staged, pltpu.VMEM(window.shape, window.dtype))
