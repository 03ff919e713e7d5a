"""Keep every index inside its ref, as Pallas's interpreter does. Mosaic adds an index to an address as it is.

    x[lengths[0] - 1]      becomes      x[clip(where(i < 0, i + len(x), i), 0, len(x) - 1)]

An index that is proved to be in range is left alone.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs, windows
from torch_pallas._private.types import Atom, Equation, Jaxpr, Var
from torch_pallas.ir.analyses.places import End, Place, ends_of, places_in, places_of
from torch_pallas.ir.analyses.ranges import Range, Ranges
from torch_pallas.ir.analyses.scalars import tables_of
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import COPIES, written_by
from torch_pallas.ir.grid.per_step import TooManySteps, grid_indices
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.operands import Change, change_operands
from torch_pallas.ir.record import Call, is_tiled
from torch_pallas.ir.regions import Region
from torch_pallas.ir.walk import walk
from torch_pallas.layouts.tpu.accesses.alignment import Alignment, Alignments

_WHY = "Mosaic neither counts a negative index from the end nor checks its range"


class Guard(NamedTuple):
    """The checks that one index needs."""

    wraps: bool
    clamps: windows.Stray | None  # what a simulation makes of an index that is moved
    multiple: int = 1  # that the index is known to be


# Keyed by the equation's id, the end's role, the view and the dimension.
Guards = dict[tuple[int, str, int, int], Guard]


def guard_indices(call: Call, operands: Sequence[Range]) -> Call:
    """Wrap and clamp the indices that may be out of range. `operands` bounds the tables' and inputs' values."""
    if 0 in call.grid:
        return call
    ids, changes = grid_indices(call.grid), {}
    steps = [Range(0, (size or 2**31) - 1) for size in call.grid]
    for ref in (ref for ref in call.blocked if not analyse(call).placements[ref].known or call.prefetch):
        jaxpr = call.index_map_jaxpr(ref)
        ranges = Ranges(jaxpr, dict(zip(jaxprs.opened(jaxpr).invars, [*steps, *operands])), call.grid)
        lookups = _guards(jaxpr, places_in(jaxpr, ids, [*ids, *tables_of(call)]), ranges)[0]
        blocks = _block_guards(call, ref, ranges)
        if lookups or blocks:
            changes[ref] = _with_guarded_index_map(call, ref, _rules(lookups), blocks)
    body = call.jaxpr
    is_dynamic = any(_is_traced(start) for place in places_of(call) for *_, start, _ in _indices(place.end))
    ranges = Ranges(
        body if is_dynamic else jaxprs.part((), (), ()), dict(zip(body.invars, operands)), call.grid
    )
    guards, lines = _guards(body, places_of(call), ranges, call.is_derived)
    rules = _rules(guards)
    guarded = call.replaying(rules) if rules and not changes else change_operands(call, changes, rules)
    for ref in changes:
        guarded = guarded.guarding(
            "kept the block that a table chooses in range", _WHY, argument=call.operands[ref].name
        )
    for eqn in lines:
        guarded = guarded.guarding("kept an index in range", _WHY, jaxprs.location_of(eqn))
    return guarded


def _is_traced(index: object) -> bool:
    return hasattr(index, "aval") and not jaxprs.is_literal(index)


def _indices(end: End) -> Iterator[tuple[int, int, int, Any, int | None]]:
    """Yield the view, the dimension, its size, the start and its greatest value, of each scalar index.

    Where a mask or a size from data leaves elements out, a slice may lie anywhere, and an integer has no limit.
    """
    for view, indexer in enumerate(end.transforms):
        for dim, (index, size) in enumerate(
            zip(indexer.indices, indexer.shape) if isinstance(indexer, refs.Indexer) else ()
        ):
            is_loose = end.is_masked and view == len(end.transforms) - 1
            if not isinstance(size, int):
                continue
            if not isinstance(index, pl.Slice):
                if not getattr(getattr(index, "aval", index), "shape", ()):
                    yield view, dim, size, index, None if is_loose else size - 1
            elif not is_loose and isinstance(index.size, int) and 0 <= (index.size - 1) * index.stride < size:
                yield view, dim, size, index.start, size - (index.size - 1) * index.stride - 1


class _Multiples(Alignments):
    def __init__(self, jaxpr: Jaxpr) -> None:
        super().__init__(proves_sums=True)
        self.table: dict[Var, int] = {}
        self.entered(None, None, walk(jaxpr, self).known)

    def entered(self, visit: object, region: Region | None, facts: Mapping[Var, Alignment]) -> None:
        self.table |= {var: math.gcd(fact.multiple, self.table.get(var, 0)) for var, fact in facts.items()}


def _guards(
    jaxpr: Jaxpr, places: Sequence[Place], ranges: Ranges, is_derived: bool = False
) -> tuple[Guards, list[Equation]]:
    """A derived backward reads where its forward stored, so a simulation only warns there too."""
    guards, lines, written = Guards(), dict[int, Equation](), written_by(jaxpr.eqns)
    multiples = functools.cache(lambda: _Multiples(jaxpr).table)
    for place in places:
        is_constant = place.origin in jaxprs.parameters(jaxpr) and place.origin not in written
        for view, dim, size, start, limit in _indices(place.end):
            wraps, strays, is_exact = _needs(place, start, size, limit, ranges)
            if wraps or strays:
                is_read = is_constant and place.end.role == "ref" and not is_derived
                is_error = is_exact or place.end.role not in ("ref", "destination")
                kind: windows.Stray = "read" if is_read else "error" if is_error else "store"
                key = id(place.eqn), place.end.role, view, dim
                old = guards.get(key, Guard(False, None))
                multiple = multiples().get(start, 1) if _is_traced(start) else 1
                guards[key] = Guard(wraps or old.wraps, kind if strays else old.clamps, multiple)
                lines[id(place.eqn)] = place.eqn
    return guards, list(lines.values())


def _needs(
    place: Place, start: Atom | int, size: int, limit: int | None, ranges: Ranges
) -> tuple[bool, bool, bool]:
    """Return whether the index may be negative, whether it may be out of range, and whether that is exact."""
    if (known := place.facts[start]) is not None and _is_traced(start):
        try:
            is_negative = known < 0
            strays = (
                limit is not None
                and (
                    place.may_run
                    & ((known < -size) | (known > limit) | (is_negative & (known > limit - size)))
                ).any()
            )
            return (place.may_run & is_negative).any(), strays, True
        except TooManySteps:
            pass
    low, high, _ = ranges[start]
    strays = limit is not None and (low < -size or high > limit or (low < 0 and min(high, -1) > limit - size))
    return low < 0, strays, low == high


def _block_guards(call: Call, ref: int, ranges: Ranges) -> dict[int, Guard]:
    """Blocks that are known before the call have been checked. The chip checks those of a dynamic size."""
    operand, placement = call.operands[ref], analyse(call).placements[ref]
    if (
        not placement.data_dependent
        or 0 in operand.shape
        or any(isinstance(d, pl.BoundedSlice) for d in operand.block)
    ):
        return {}
    results = [ranges[atom] for atom in jaxprs.opened(call.index_map_jaxpr(ref)).outvars]
    return {
        dim: Guard(found.low < 0, "error")
        for dim, found in enumerate(results)
        if placement.indices[dim] is None and placement.follows[dim] is None and is_tiled(operand.block[dim])
        if not found.is_within(0, operand.index_limit(dim) - 1)
    }


def _with_guarded_index_map(call: Call, ref: int, rules: Rules, blocks: Mapping[int, Guard]) -> Change:
    operand, (jaxpr, structure) = call.operands[ref], call.traced_index_map(ref)

    def index_map(*step: Any) -> Any:
        indices = evaluate(jaxpr, step, rules)
        for dim, guard in blocks.items():
            count, what = operand.index_limit(dim), f"dimension {dim} of the block of `{operand.name}`"
            indices[dim] = _guarded(indices[dim], count, count - 1, guard, what)
        return structure(indices)

    return Change(operand.replace(index_map=index_map))


def _guarded(index: Any, size: int, limit: int | None, guard: Guard, what: str) -> Any:
    if not hasattr(index, "aval"):
        index = int(index) + size * (int(index) < 0)
        if guard.clamps is None:
            return index
    multiple = guard.multiple
    if guard.wraps:
        index, multiple = jnp.where(index < 0, index + size, index), math.gcd(multiple, size)
    if guard.clamps is not None and limit is not None:
        index = jnp.asarray(index)
        index = jnp.minimum(index, np.uint32(2**31 - 1)) if index.dtype == np.uint32 else index
        index = jnp.clip(windows.within(index.astype(np.int32), limit, guard.clamps, what), 0, limit)
        multiple = math.gcd(multiple, limit)
    return pl.multiple_of(index, multiple) if multiple > 1 else index


def _rules(guards: Guards) -> Rules:
    guarded = {key[0] for key in guards}

    def transforms(eqn: Equation, end: End, stated: End) -> tuple[Any, ...]:
        """Return the guarded transforms. `end` holds values, and may have views before the equation's own."""
        seen, first = list(end.transforms), len(end.transforms) - len(stated.transforms)
        verb = {"source": "a copy's read", "destination": "a copy's write", "ref": "a write"}.get(
            end.role, "a semaphore"
        )
        for view, dim, size, _, limit in _indices(stated):
            if guard := guards.get((id(eqn), end.role, view, dim)):
                old = seen[first + view]
                indices, what = list(old.indices), "a read" if eqn.primitive.name in refs.READS else verb
                if isinstance(index := indices[dim], pl.Slice):
                    indices[dim] = pl.Slice(
                        _guarded(index.start, size, limit, guard, what), index.size, index.stride
                    )
                else:
                    indices[dim] = _guarded(index, size, limit, guard, what)
                seen[first + view] = refs.Indexer(tuple(indices), old.shape, old.int_indexer_shape)
        return tuple(seen)

    def rule(eqn: Equation, *args: Any) -> Any:
        if id(eqn) not in guarded:
            return NotImplemented
        ends = [
            (end, transforms(eqn, end, stated))
            for end, stated in zip(ends_of(eqn, args), ends_of(eqn, eqn.invars))
        ]
        if eqn.primitive.name in COPIES:
            views = {end.role: refs.view(end.ref, seen) for end, seen in ends}
            return refs.bind_copy(eqn, dataclasses.replace(refs.decode_copy(eqn, args), **views))
        return refs.bind_access(
            eqn, dataclasses.replace(refs.decode_access(eqn, args), transforms=ends[0][1])
        )

    return dict.fromkeys((*refs.ACCESSES, *COPIES), rule) if guards else {}


def with_stray_loads(call: Call, spoiled: bool) -> Call:
    """Return the call in which, if `spoiled`, each out-of-range load gives a poison value.

    Either way the body has the same operations, so that its sums keep their order.
    """

    def load(eqn: Equation, *args: Any) -> Any:
        if not isinstance(eqn.outvars[0].aval.dtype, np.dtype):  # a random key
            return NotImplemented
        (end,), (value,), outside = ends_of(eqn, args), jaxprs.bind(eqn, *args), False
        for _, _, size, start, limit in _indices(end):
            start = jnp.where(start < 0, start + size, start)
            outside |= (start < 0) | (start > (size if limit is None else limit))
        poison = jnp.full_like(value, jnp.nan) if jnp.issubdtype(value.dtype, jnp.inexact) else ~value
        return value if outside is False else jnp.where(outside, poison if spoiled else value, value)

    rules = {"get": load}
    changes = {ref: _with_guarded_index_map(call, ref, rules, {}) for ref in call.blocked}
    return change_operands(call, changes, rules)
