"""Check every index that a simulated kernel computes, and keep it in range so that the run can finish."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation
from torch_pallas.errors import Location
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.interpret import Rules
from torch_pallas.ir.record import Call, Operand
from torch_pallas.layouts.tpu.reshaping import reach_of

Report = Callable[[str, Location | None, str], None]  # what went wrong, where, and the remedy
OUT_OF_BOUNDS = "A TPU neither clamps nor wraps an index. Keep it within its ref."
UNSORTED = "Sort the table that the index map reads, or drop dimension_semantics to have this repaired."


def checked(index: Any, limit: Any, what: str, location: Location | None, report: Report) -> Any:
    """Return `index` clamped to run from 0 to `limit`, and report it if it did not."""
    if isinstance(index, int) and isinstance(limit, int) and 0 <= index <= limit:
        return index

    def tell(index: Any, limit: Any) -> None:
        report(
            f"{what} is out of bounds: it starts at {index}, and only 0 to {limit} fit",
            location,
            OUT_OF_BOUNDS,
        )

    index, limit = jnp.asarray(index, jnp.int32), jnp.asarray(limit, jnp.int32)
    lax.cond((index < 0) | (index > limit), lambda: jax.debug.callback(tell, index, limit), lambda: None)
    return jnp.clip(index, 0, limit)


def rules(report: Report) -> Rules:
    def inside(transforms: Sequence[Any], what: str, eqn: Equation) -> tuple[Any, ...]:
        def place(index: Any, size: int) -> Any:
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
        old, ends = refs.decode_copy(eqn, args), {}
        for end, what in (("source", "a copy's read"), ("destination", "a copy's write")):
            ref, transforms = refs.split_view(getattr(old, end))
            ends[end] = refs.view(ref, inside(transforms, what, eqn))
        return refs.bind_copy(eqn, dataclasses.replace(old, **ends))

    def within(eqn: Equation, index: Any) -> Any:
        return checked(index, eqn.params["limit"], "a read or write", jaxprs.location_of(eqn), report)

    return {**dict.fromkeys(refs.READS | refs.WRITES, access), "dma_start": copy, "within": within}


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
