"""Choose the order of the grid's loops, and how many neighbouring steps run at once as one larger step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs
from torch_pallas.executor import aliases, blocks
from torch_pallas.executor.machine import primitives_in, written_refs
from torch_pallas.executor.operations import PRINTS
from torch_pallas.executor.survey import Survey
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call

# The largest value of a merged step: enough for XLA to share among cores, and still within the cache.
CHUNK_ELEMENTS = 2**19

# The analysis of refs does not see the order that these need.
_ORDERED = ("prng_", "semaphore_", "dma_", "atomic_", "emit_pipeline", "get_global", "run_state", *PRINTS)
# XLA stores what these take or give. Without them, a body becomes one pass over memory.
_STORED = (
    "dot_general",
    "conv_",
    "reduce",
    "arg",
    "cum",
    "sort",
    "top_k",
    "scatter",
    "scan",
    "while",
    "cond",
)


@dataclass(frozen=True)
class Piece:
    """A stretch of a grid axis that one loop covers."""

    first: int
    count: int  # of iterations
    width: int  # of each, in steps


@dataclass(frozen=True)
class Schedule:
    order: tuple[int, ...]  # of the grid axes, outermost first
    pieces: Mapping[int, tuple[Piece, ...]] = field(default_factory=dict)  # of each axis whose steps merge
    # For each ref whose merged blocks form one box, the merged axis that each dimension runs along.
    tiles: Mapping[int, Mapping[int, int]] = field(default_factory=dict)
    gathered: frozenset[int] = frozenset()  # the inputs whose merged blocks do not
    reorderable: bool = False  # whether only the body's use of refs decides what must come before what


def plain(call: Call) -> Schedule:
    return Schedule(tuple(range(len(call.grid))))


def tuned(call: Call) -> Schedule:
    names = primitives_in(call.jaxpr)
    racing = (not aliases.keeps_pace(call, *pair) for pair in aliases.shared_pairs(call).items())
    if any(name.startswith(_ORDERED) for name in names) or any(racing):
        return plain(call)
    if all(size == 1 for size in call.grid):
        return plain(call)
    analysis, axes = analyse(call), range(len(call.grid))
    order = sorted(axes, key=lambda axis: (call.grid[axis] != 1, axis not in analysis.independent_axes))
    survey = _survey(call)
    free = [a for a in analysis.independent_axes if (call.grid[a] or 0) > 1 and a not in survey.steering]
    merged = _tileable(call, free)
    tiles = {ref: _tile(call, ref, merged) for ref in range(len(call.prefetch), len(call.operands))}
    streams = len(merged) == sum(size != 1 for size in call.grid) and None not in tiles.values()
    if streams and not any(name.startswith(_STORED) for name in names):
        widths = {axis: call.grid[axis] or 1 for axis in merged}
    else:
        widths = _widths(call, merged, survey)
    tiles = {ref: _tile(call, ref, list(widths)) for ref in tiles}
    return Schedule(
        tuple(order),
        {axis: _pieces(call, axis, width, tiles) for axis, width in widths.items()},
        {ref: tile for ref, tile in tiles.items() if tile is not None},
        frozenset(ref for ref, tile in tiles.items() if tile is None),
        reorderable=True,
    )


def _survey(call: Call) -> Survey:
    analysis, survey = analyse(call), Survey(frozenset(range(len(call.grid))))
    env, written = {}, written_refs(call.jaxpr)
    for ref, var in enumerate(call.jaxpr.invars):
        own = ref in written or ref >= len(call.operands)
        env[var] = survey.everything if own else analysis.placements[ref].all_axes
        survey.note(env[var], var.aval.shape)
    survey.walk(jaxprs.opened(call.jaxpr), env)
    return survey


def _tileable(call: Call, axes: list[int]) -> list[int]:
    """Keep those of `axes` along which every operand that is written moves block by block."""
    written = [ref for ref in written_refs(call.jaxpr) if ref < len(call.operands)]
    kept: list[int] = []
    for axis in reversed(axes):
        if all(len(_tile(call, ref, [axis, *kept]) or ()) > len(kept) for ref in written):
            kept.insert(0, axis)
    return kept


def _tile(call: Call, ref: int, axes: list[int]) -> dict[int, int] | None:
    """Return the dimension that each of `axes` moves along, or None if the blocks do not form a box."""
    placement, tile = analyse(call).placements[ref], {}
    for axis in axes:
        dims = [n for n, used in enumerate(placement.axes) if axis in used]
        if len(dims) > 1 or any(n in tile or not _is_consecutive(call, ref, n, axis) for n in dims):
            return None
        tile.update(dict.fromkeys(dims, axis))
    return tile


def _is_consecutive(call: Call, ref: int, n: int, axis: int) -> bool:
    operand, known = call.operands[ref], analyse(call).placements[ref].indices[n]
    dim, place = operand.block[n], axis - len(call.grid)
    if known is None or isinstance(dim, pl.BoundedSlice) or known.ndim < -place or known.shape[place] == 1:
        return False
    starts = known.astype(np.int64) * blocks.pitch(dim)
    in_range = starts.min() >= 0 and starts.max() <= blocks.last_start(dim, operand.shape[n])
    return bool(in_range and (np.diff(starts, axis=place) == operand.block_shape[n]).all())


def _widths(call: Call, axes: list[int], survey: Survey) -> dict[int, int]:
    """Widen one axis after another, each time the one that reads the least for the work that it adds."""
    sizes, placements = {axis: call.grid[axis] or 1 for axis in axes}, analyse(call).placements
    widths = dict.fromkeys(axes, 1)

    def grown(elements: int, labels: frozenset[int], widths: dict[int, int]) -> int:
        return elements * math.prod(width for axis, width in widths.items() if axis in labels)

    def traffic(widths: dict[int, int]) -> float:
        moved = (grown(math.prod(o.ref_shape), p.all_axes, widths) for o, p in zip(call.operands, placements))
        return sum(moved) / math.prod(widths.values())

    while True:
        options = []
        for axis in (axis for axis in axes if widths[axis] < sizes[axis]):
            wider = widths | {axis: _wider(widths[axis], sizes[axis])}
            if all(grown(n, on, wider) <= CHUNK_ELEMENTS for on, n in survey.elements.items() if axis in on):
                options.append((round(traffic(wider)), -_contiguity(call, axis), -axis, wider))
        if not options:
            return {axis: width for axis, width in widths.items() if width > 1}
        widths = min(options, key=lambda option: option[:3])[3]


def _wider(width: int, size: int) -> int:
    """Prefer a width that divides the axis, since a remainder needs its own copy of the body."""
    divisors = (wider for wider in range(min(2 * width, size), width, -1) if size % wider == 0)
    return next(divisors, min(2 * width, size))


def _contiguity(call: Call, axis: int) -> int:
    """How late a dimension of the outputs the axis moves along."""
    placements = analyse(call).placements[call.first_output : len(call.operands)]
    return max((n - len(p.axes) for p in placements for n, on in enumerate(p.axes) if axis in on), default=0)


def _pieces(
    call: Call, axis: int, width: int, tiles: Mapping[int, Mapping[int, int] | None]
) -> tuple[Piece, ...]:
    """Leave a ragged edge to a piece of its own, so that the loop before it needs no masks."""
    size = call.grid[axis] or 1
    count = size // width
    edges = (
        (call.operands[ref], n) for ref, tile in tiles.items() for n, a in (tile or {}).items() if a == axis
    )
    if count > 1 and size % width == 0 and any(o.shape[n] < size * o.block_shape[n] for o, n in edges):
        count -= 1
    rest = size - count * width
    return (Piece(0, count, width), *([Piece(count * width, 1, rest)] if rest else []))
