"""The addresses of each access and DMA in a body, at every grid step and every iteration of the loops around it."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, kernels, refs
from torch_pallas._private.types import Equation, Jaxpr, Var
from torch_pallas.ir import window
from torch_pallas.ir.analyses.boxes import KnownStarts, covered
from torch_pallas.ir.analyses.edge_masks import spans_up_to_the_edge
from torch_pallas.ir.analyses.scalars import Scalars, tables_of
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import (
    ALWAYS,
    NEVER,
    Axis,
    Known,
    PerStep,
    TooManySteps,
    compute,
    grid_indices,
    merged_axes,
)
from torch_pallas.ir.grid.visits import are_apart, visits
from torch_pallas.ir.record import Call, once_per_call
from torch_pallas.ir.regions import Loop, Region, regions
from torch_pallas.ir.walk import Facts, Visit, walk
from torch_pallas.ir.window import Span, Window

_MOST_BOXES, _MOST_CELLS = 2**15, 2**22


@dataclass(frozen=True)
class End:
    """A ref that an equation takes, and the views that it is seen through."""

    role: str  # "ref" for an access, or the name of a field of `refs.Copy`
    ref: Any
    transforms: tuple[Any, ...]
    is_masked: bool = False


@dataclass(frozen=True)
class Place:
    eqn: Equation
    end: End
    origin: Var
    facts: Facts[Known]
    may_run: PerStep
    surely_runs: PerStep

    @property
    def is_store(self) -> bool:
        is_copied_to = (
            self.end.role == "destination" and refs.decode_copy(self.eqn, self.eqn.invars).device is None
        )
        return is_copied_to or self.eqn.primitive.name in refs.WRITES


def ends_of(eqn: Equation, args: Sequence[Any]) -> Iterator[End]:
    """`args` are the equation's operands, or values for them. A wait takes only the size of its two ends."""
    name = eqn.primitive.name
    if name in refs.ACCESSES:
        access = refs.decode_access(eqn, args)
        yield End("ref", access.ref, access.transforms, name.startswith("masked") or access.mask is not None)
    elif name in ("dma_start", "dma_wait"):
        copy = refs.decode_copy(eqn, args)
        for role in ("source", "destination", "semaphore", "source_semaphore")[2 * (name == "dma_wait") :]:
            if getattr(copy, role) is not None:
                yield End(role, *refs.split_view(getattr(copy, role)))


@once_per_call
def places_of(call: Call) -> list[Place]:
    return places_in(call.jaxpr, grid_indices(call.grid), tables_of(call))


def places_in(jaxpr: Jaxpr, ids: Sequence[Known], arguments: Sequence[Known] = ()) -> list[Place]:
    finder = _Finder(ids)
    walk(jaxpr, finder, dict(zip(jaxprs.opened(jaxpr).invars, arguments)))
    return finder.places


class _Finder(Scalars):
    """Treats the iterations of a counted loop as one more grid axis, placed first."""

    def __init__(self, ids: Sequence[Known]) -> None:
        super().__init__(ids)
        self.places: list[Place] = []
        self._may, self._sure, self._rank = ALWAYS, ALWAYS, len(ids)

    def transfer(self, visit: Visit[Known]) -> Sequence[Known]:
        for end in ends_of(visit.eqn, visit.eqn.invars) if visit.refs else ():
            origin = visit.facts.origin(end.ref)
            self.places.append(Place(visit.eqn, end, origin, visit.facts, self._may, self._sure))
        return super().transfer(visit)

    def enter_branch(self, visit: Visit[Known], number: int, branch: Region) -> Sequence[Known]:
        index = visit.args[0]
        return self._enter(visit, branch, None if index is None else index.equals(number))

    def loop(self, visit: Visit[Known], loop: Loop) -> Sequence[Known]:
        if visit.refs:
            try:
                carry, runs = self._turns(visit, loop)
            except TooManySteps:
                carry, runs = [], None
            self._rank += 1
            for region in regions(visit.eqn):
                self._enter(visit, region, runs, carry if region.jaxpr is loop.body.jaxpr else [])
            self._rank -= 1
        return self.unknowns(visit)

    def _turns(self, visit: Visit[Known], loop: Loop) -> tuple[list[Known], Known]:
        """Return the induction variables at each iteration, and whether that iteration runs."""
        starts, count, stop = loop.split(visit.args).carry, loop.length, None
        if (
            loop.bound is not None
            and (first := starts[loop.bound[0]])
            and (stop := visit.facts[loop.bound[1]])
        ):
            count = compute("sub", stop, first, limit=self.limit).max()
        if count is None or count <= 0:
            return [], None if count is None else NEVER
        turn = PerStep.index(count, self._rank, enumerated=count <= 4096)
        carry: list[Known] = [
            compute("add", start, turn, dtype=start.values.dtype, limit=self.limit)
            if start and n in loop.counters
            else None
            for n, start in enumerate(starts)
        ]
        counter = None if loop.bound is None else carry[loop.bound[0]]
        return carry, ALWAYS if counter is None or stop is None else compute(
            "lt", counter, stop, limit=self.limit
        )

    def _enter(
        self, visit: Visit[Known], region: Region, runs: Known, carry: Sequence[Known] = ()
    ) -> list[Known]:
        outer = self._may, self._sure
        try:
            both = lambda steps: compute("and", steps, runs or ALWAYS, limit=self.limit)
            self._may, self._sure = (self._may, NEVER) if runs is None else map(both, outer)
        except TooManySteps:
            self._sure = NEVER
        results = visit.enter(region, carry).results
        self._may, self._sure = outer
        return results


class _Starts(KnownStarts):
    """Also wraps and clamps each start, as Pallas's interpreter does."""

    def from_end(self, index: Known, outer: Span[Known]) -> Known:
        return index and compute("select_n", index < 0, index, index + outer.size)

    def clamped(self, index: Known, last: int) -> Known:
        return index and compute("clamp", PerStep.of(0), index, PerStep.of(last))


def is_surely_filled(call: Call, ref: int) -> bool:
    """Whether the kernel stores to every element of an output, whatever its inputs hold."""
    operand, analysis = call.operands[ref], analyse(call)
    indices = analysis.placements[ref].indices
    if 0 in operand.shape:
        return True
    if call.static_grid is None or 0 in call.grid or None in indices:
        return False
    stores = [place for place in places_of(call) if place.origin is call.jaxpr.invars[ref] and place.is_store]
    try:
        windows = [(spans, place.surely_runs) for place in stores if (spans := _spans(place)) is not None]
        if operand.is_tiled and (met := analysis.visits(ref)) is not None:
            strays = analysis.leaves_array(ref)
            if not strays and met.count(analysis.usages[ref].overwrites) == operand.block_count:
                return True
            alike = [(spans, runs) for spans, runs in windows if _is_the_same_at_each_step(call, spans, runs)]
            if not strays and met.count(ALWAYS) == operand.block_count and _covers(operand.ref_shape, alike):
                return True
        return _covers(operand.shape, [(_in_array(call, ref, spans), runs) for spans, runs in windows])
    except TooManySteps:
        return False


def are_apart_at_each_turn(loop: Loop, ref: Var) -> bool:
    """Whether no two iterations of a counted loop access the same element of `ref`, a parameter of its body."""
    turns, body = loop.length or 2, jaxprs.opened(loop.body.jaxpr)  # two stand for a number that data decides
    counters = {loop.body.carries[n].var: loop.body.carries[n].start for n in loop.counters}
    first = lambda start: int(start.val) if jaxprs.is_literal(start) else 0
    index = PerStep.index(turns, enumerated=turns <= 4096)
    given = [index + first(counters[var]) if var in counters else None for var in body.invars]
    windows = [_spans(place) for place in places_in(body, (), given) if place.origin is ref]
    for spans in zip(*windows) if None not in windows else ():  # type: ignore[type-var]
        low = functools.reduce(functools.partial(compute, "min"), (span.start for span in spans))
        high = functools.reduce(functools.partial(compute, "max"), (s.start + (s.reach - 1) for s in spans))
        met = visits([turns], [low]) if len(low.axes) == len(high.axes) == 1 else None
        if met is not None and not met.repeats and are_apart([turns], low, high):
            return True
    return False


def is_data(var: Var) -> bool:
    return not kernels.is_semaphore(var.aval.dtype)


def _spans(place: Place) -> tuple[Span[Known], ...] | None:
    if place.end.is_masked:
        return spans_up_to_the_edge(place.eqn, place.facts)
    if not all(map(window.is_plain, place.end.transforms)):
        return None
    starts = _Starts(place.facts.__getitem__)
    whole = Window.whole(place.origin.aval.shape, starts)
    spans = [whole, *whole.through(place.end.transforms, starts)][-1].spans
    return spans if all(span.start is not None and span.count is None for span in spans) else None


def _is_the_same_at_each_step(call: Call, spans: Sequence[Span[Known]], runs: PerStep) -> bool:
    values = [runs, *(span.start for span in spans if span.start)]
    return not any(value.moves_along(axis) for value in values for axis in range(-len(call.grid), 0))


def _in_array(call: Call, ref: int, spans: Sequence[Span[Known]]) -> list[Span[Known]]:
    inner, placed = iter(spans), []
    for dim, index in zip(call.operands[ref].block, analyse(call).placements[ref].known_indices):
        span = Span(PerStep.of(0), 1) if isinstance(dim, pl.Squeezed) else next(inner)
        first = (
            index * dim.block_size if isinstance(dim, pl.Blocked) else index - getattr(dim, "padding", [0])[0]
        )
        placed.append(Span[Known](first + (span.start or 0), span.size, span.stride))
    return placed


def _covers(shape: Sequence[int], windows: Sequence[tuple[Sequence[Span[Known]], PerStep]]) -> bool:
    boxes = [(corner, spans) for spans, runs in windows for corner in _corners(spans, runs)]
    inside = lambda at, reach, stride: (max(at, at % stride), at + reach, stride)  # it may start in padding
    parts = ([inside(at, s.reach, s.stride or 1) for at, s in zip(corner, spans)] for corner, spans in boxes)
    return len(boxes) <= _MOST_BOXES and covered(tuple((0, n) for n in shape), list(parts), _MOST_CELLS)


def _corners(spans: Sequence[Span[Known]], runs: PerStep) -> np.ndarray:
    values = [runs, *(span.start for span in spans if span.start)]
    axes = tuple(axis and Axis.enumerated(axis.size) for axis in merged_axes(values))
    if (count := math.prod(axis.size for axis in axes if axis)) > 32 * _MOST_BOXES:
        raise TooManySteps(count, 32 * _MOST_BOXES)
    taken, *starts = np.broadcast_arrays(*(value.on(axes) for value in values))
    corners = np.stack([np.zeros_like(taken, int), *starts], -1)[taken.astype(bool)]
    return np.unique(corners.reshape(-1, len(values)), axis=0)[:, 1:]
