"""Check every index that a simulated kernel computes, and keep it in range so that the run can finish."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import debugging, jaxprs, refs
from torch_pallas._private.types import Array, Equation
from torch_pallas.backends.tpu import dropped_reads
from torch_pallas.errors import Location
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import COPIES
from torch_pallas.ir.interpret import Rules
from torch_pallas.ir.record import Call, Operand
from torch_pallas.layouts.tpu.blocks.reshaping import reach_of
from torch_pallas.layouts.tpu.tiling import LANES, SUBLANES, packing

Report = Callable[[str, Location | None, str], None]  # what went wrong, where, and the remedy
OUT_OF_BOUNDS = "Keep the index within its ref."
UNSORTED = "Sort the table that the index map reads, or drop dimension_semantics to have this repaired."


def checked(index: Array, limit: Any, what: str, location: Location | None, report: Report) -> Any:
    """Return `index` clamped to run from 0 to `limit`, and report it if it did not."""
    if isinstance(index, int) and isinstance(limit, int) and 0 <= index <= limit:
        return index

    def tell(index: Array, limit: Any) -> None:
        worst = index.max() if index.max() > limit else index.min()
        report(
            f"{what} is out of bounds: it starts at {worst}, and only 0 to {limit} fit",
            location,
            OUT_OF_BOUNDS,
        )

    index, limit = jnp.asarray(index, jnp.int32), jnp.asarray(limit, jnp.int32)
    lax.cond(
        ((index < 0) | (index > limit)).any(), lambda: jax.debug.callback(tell, index, limit), lambda: None
    )
    return jnp.clip(index, 0, limit)


def rules(report: Report, strays: dropped_reads.Strays | None, location: Location | None = None) -> Rules:
    """With `strays`, an index that the kernel itself moves into range is noted there, and the run goes on."""

    def inside(transforms: Sequence[Any], what: str, eqn: Equation) -> tuple[Any, ...]:
        def place(index: Array, size: int) -> Any:
            if not isinstance(index, pl.Slice):
                return checked(index, size - 1, what, jaxprs.location_of(eqn), report)
            limit = size - (index.size - 1) * index.stride - 1
            start = checked(index.start, limit, what, jaxprs.location_of(eqn), report)
            return pl.Slice(start, index.size, index.stride)

        return tuple(
            refs.Indexer(tuple(map(place, t.indices, t.shape)), t.shape, ())
            if isinstance(t, refs.Indexer)
            else t
            for t in transforms
        )

    def access(eqn: Equation, *args: Any) -> Any:
        old = refs.decode_access(eqn, args)
        what = "a read" if eqn.primitive.name in refs.READS else "a write"
        new = dataclasses.replace(old, transforms=inside(old.transforms, what, eqn))
        return refs.bind_access(eqn, new)[0]

    def copy(eqn: Equation, *args: Any) -> Any:
        old, ends = _without_padding(refs.decode_copy(eqn, args)), {}
        if eqn.primitive.name == "dma_wait":
            return refs.bind_copy(eqn, old)
        for end, what in (("source", "a copy's read"), ("destination", "a copy's write")):
            ref, transforms = refs.split_view(getattr(old, end))
            ends[end] = refs.view(ref, inside(transforms, what, eqn))
        return refs.bind_copy(eqn, dataclasses.replace(old, **ends))

    def within(eqn: Equation, index: Array) -> Any:
        seen = {"read": strays.reads, "store": strays.stores}.get(eqn.params["kind"]) if strays else None
        tell: Report = report if seen is None else lambda what, line, _: seen.setdefault(line, what)  # type: ignore[assignment]
        return checked(
            index, eqn.params["limit"], eqn.params["what"], jaxprs.location_of(eqn) or location, tell
        )

    def check(eqn: Equation, *args: Any) -> list[Any]:
        if debugging.is_active_check(eqn):
            fails, message = debugging.decode_check(eqn, args)
            tell = lambda: report(f"a check failed: {message}", jaxprs.location_of(eqn), "")
            lax.cond(fails, lambda: jax.debug.callback(tell), lambda: None)
        return []

    return {
        "check": check,
        "debug_print": debugging.print_in_order,
        **dict.fromkeys(refs.READS | refs.WRITES, access),
        **dict.fromkeys(COPIES, copy),
        "within": within,
    }


def _without_padding(copy: refs.Copy) -> refs.Copy:
    """Trim a copy whose size `emit_pipeline` has rounded up to whole tiles. A chip pads arrays to those."""
    ends = {name: refs.split_view(getattr(copy, name)) for name in ("source", "destination")}
    last = [seen[-1] for _, seen in ends.values() if seen and isinstance(seen[-1], refs.Indexer)]
    sized = [[axis for axis, index in enumerate(t.indices) if _has_dynamic_size(index)] for t in last]
    if len(last) < 2 or len(sized[0]) != len(sized[1]) or not sized[0]:
        return copy
    indices = [list(indexer.indices) for indexer in last]
    for axes in zip(*sized):
        size = indices[0][axes[0]].size
        for indexer, axis, (ref, _) in zip(last, axes, ends.values()):
            room = indexer.shape[axis] - indexer.indices[axis].start
            tile = {1: LANES, 2: SUBLANES * packing(ref.dtype)}.get(len(indexer.shape) - axis, 1)
            size = jnp.where((size > room) & (size <= room + -indexer.shape[axis] % tile), room, size)
        for each, axis in zip(indices, axes):
            each[axis] = pl.ds(each[axis].start, size)
    trimmed = {
        name: refs.view(ref, [*seen[:-1], refs.Indexer(tuple(each), seen[-1].shape, ())])
        for (name, (ref, seen)), each in zip(ends.items(), indices)
    }
    return dataclasses.replace(copy, **trimmed)


def _has_dynamic_size(index: Array) -> bool:
    return isinstance(index, pl.Slice) and not isinstance(index.size, int)


def watching_revisits(name: str, location: Location | None, report: Report) -> Callable[..., None]:
    """Return a function to call at each step with the step and its block. The steps must run in order."""
    left: set[tuple[int, ...]] = set()
    current: list[tuple[int, ...]] = []

    def visit(step: Sequence[Any], indices: Sequence[Any]) -> None:
        block = tuple(map(int, indices))
        if not any(step):
            left.clear()
            current.clear()
        left.update(old for old in current if old != block)
        current[:] = [block]
        if block in left:
            report(f"it comes back to block {block} of `{name}` after leaving it", location, UNSORTED)

    return lambda step, indices: jax.debug.callback(visit, step, indices)


def limits(call: Call, ref: int) -> dict[int, int]:
    """For each index of the ref's block that data decides, the greatest that it may be."""
    operand, indices = call.operands[ref], analyse(call).placements[ref].indices
    return {
        axis: reach - size if isinstance(dim, pl.Element) else reach // size - 1
        for axis, (dim, size, reach) in enumerate(zip(operand.block, operand.block_shape, reach_of(operand)))
        if ref >= len(call.prefetch) and indices[axis] is None
    }


def clamped(operand: Operand, greatest: dict[int, int]) -> Operand:
    def index_map(*step: Any) -> tuple[Any, ...]:
        indices = enumerate(operand.index_map(*step))
        return tuple(jnp.clip(i, 0, greatest[axis]) if axis in greatest else i for axis, i in indices)

    return operand.replace(index_map=index_map) if greatest else operand
