"""Boxes: rectangular parts of a ref with static bounds. Tests whether several of them cover another."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torch_pallas._private import refs
from torch_pallas._private.types import Atom, Var
from torch_pallas.ir import window
from torch_pallas.ir.analyses.scalars import Scalars
from torch_pallas.ir.grid.per_step import Known, PerStep
from torch_pallas.ir.regions import Loop, Region
from torch_pallas.ir.walk import Visit, walk
from torch_pallas.ir.window import Span, Window

Box = tuple[tuple[int, int], ...]  # a start and a stop for each dimension

_MOST_CELLS = 2**16


class KnownStarts:
    """The arithmetic of windows whose starts are known at each step. A negative start counts as unknown."""

    def __init__(self, known: Callable[[Atom | int], Known]) -> None:
        self._known = known

    def index(self, operand: Atom | int) -> Known:
        return self._known(operand)

    def constant(self, index: Known) -> int | None:
        return None if index is None else index.constant

    def affine(self, start: Known, stride: int, index: Known) -> Known:
        return None if start is None or index is None else start + index * stride

    def from_end(self, index: Known, outer: Span[Known]) -> Known:
        return None if index is None or (index < 0).any() else index

    def clamped(self, index: Known, last: int) -> Known:
        return index


def boxes_of(transforms: Sequence[Any], known: Callable[[Atom | int], Known]) -> list[Box]:
    """The boxes that an access takes for each value of its starts. Empty where they are not known."""
    if len(transforms) != 1 or not window.is_plain(transforms[0]) or not transforms[0].indices:
        return []
    starts, shape = KnownStarts(known), transforms[0].shape
    spans = Window.whole(shape, starts).narrow(transforms[0].indices, starts).spans
    firsts = [span.start.values for span in spans if span.start and span.stride == 1 and span.count is None]
    if len(firsts) < len(spans):
        return []
    lengths = [span.size for span in spans]
    corners = np.stack(np.broadcast_arrays(*firsts), axis=-1).reshape(-1, len(firsts))
    if len(corners) > _MOST_CELLS or (corners < 0).any() or (corners + lengths > shape).any():
        return []
    return [tuple((int(at), int(at) + n) for at, n in zip(corner, lengths)) for corner in corners]


class _Sweep(Scalars):
    """Collects the stores that every iteration of a loop makes, treating the iterations as a grid."""

    def __init__(self) -> None:
        super().__init__()
        self.stores: list[tuple[Var, list[Box]]] = []

    def transfer(self, visit: Visit[Known]) -> Sequence[Known]:
        if visit.name == "swap":
            access = refs.decode_access(visit.eqn, visit.eqn.invars)
            self.stores.append((visit.refs[0], boxes_of(access.transforms, visit.facts.__getitem__)))
        return super().transfer(visit)

    def branch(self, visit: Visit[Known], branches: Sequence[Region]) -> Sequence[Known]:
        return self.unknowns(visit)

    def scope(self, visit: Visit[Known], body: Region) -> Sequence[Known]:
        return self.unknowns(visit)


def swept_by(visit: Visit[Known], loop: Loop) -> list[tuple[Atom, list[Box]]]:
    """For a loop with a static trip count, return each ref operand with the boxes that the loop always stores to."""

    def number(atom: Atom) -> PerStep | None:
        known = visit.facts[atom]
        return None if known is None or known.axes else known

    body, turns, counters = loop.body, loop.length or 0, loop.counters
    if loop.bound is not None:
        counters = [loop.bound[0]]
        start, stop = number(body.carries[counters[0]].start), number(loop.bound[1])
        turns = 0 if start is None or stop is None else stop.max() - start.max()
    if not 0 < turns <= _MOST_CELLS:
        return []
    given, sweep = {var: number(atom) for var, atom in body.fixed.items()}, _Sweep()
    for var, first in (body.carries[position] for position in counters):
        given[var] = None if (start := number(first)) is None else start + PerStep.index(turns)
    walk(body.jaxpr, sweep, given)
    return [(body.fixed[var], boxes) for var, boxes in sweep.stores if var in body.fixed]


def covered(box: Box, parts: Sequence[Sequence[Sequence[int]]], most: int = _MOST_CELLS) -> bool:
    """Cut `box` at every part's edges, and mark the cells of each. A part's side may have a stride too."""
    volume = lambda sides: math.prod(side[1] - side[0] for side in sides)
    if not parts or sum(map(volume, parts)) < volume(box):
        return False
    cuts = [
        np.arange(low, high + 1)
        if any(slice(*side).step not in (None, 1) for side in sides)
        else np.unique(np.clip([low, high, *(end for side in sides for end in side[:2])], low, high))
        for (low, high), *sides in zip(box, *parts)
    ]
    if math.prod(len(cut) - 1 for cut in cuts) > most:
        return False
    cells = np.zeros([len(cut) - 1 for cut in cuts], bool)
    for part in parts:
        cells[tuple(slice(*np.searchsorted(cut, side[:2]), *side[2:]) for cut, side in zip(cuts, part))] = (
            True
        )
    return bool(cells.all())
