"""Gathers from a value."""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.tpu.arithmetic.dots import FULL
from torch_pallas.rewrites.tpu.chip import LANES, SUBLANES, Chip, is_float, is_word
from torch_pallas.rewrites.tpu.choices import Way
from torch_pallas.rewrites.tpu.faster.rows import load_rows
from torch_pallas.rewrites.tpu.movement.dynamic_slices import window
from torch_pallas.rewrites.tpu.movement.gather_indices import (
    Indexing,
    Run,
    arrange,
    is_separable,
    read_indexing,
)
from torch_pallas.rewrites.tpu.moves import extend, gather_lanes, iota, narrow, part, widen
from torch_pallas.rewrites.values import Site

RULES = Table()
Labelled = tuple[Any, list[tuple[str, int]]]
_MOST_UNROLLED = 8
_MOST_LANE_GATHERS = 256


def _is_native(site: Site) -> bool:
    """Whether this is a `take_along_axis` within one vector register, with its indices in bounds."""
    x, indices = site.inputs
    numbers, params = site.params["dimension_numbers"], site.params
    if len(x.shape) != 2 or x.shape != site.out.shape or indices.shape != (*x.shape, 1):
        return False
    if params["mode"] != lax.GatherScatterMode.PROMISE_IN_BOUNDS or params["unique_indices"]:
        return False
    if params["indices_are_sorted"] or not is_word(x.dtype) or indices.dtype != jnp.int32:
        return False
    forms = [((), (axis,), (axis,), (1 - axis,), (1 - axis,)) for axis in (0, 1)]
    dimensions = tuple(map(tuple, numbers))
    if dimensions == forms[0]:
        return site.chip.gathers_sublanes and x.shape[0] == SUBLANES
    return dimensions == forms[1] and site.chip.generation >= 4 and x.shape[1] == LANES


def _take_run(x: Array, axis: int, run: Run) -> Any:
    first, last = int(run.indices[0]), int(run.indices[-1])
    if not run.step:
        return lax.concatenate([part(x, axis, i, i + 1) for i in run.indices.tolist()], axis)
    x = lax.slice_in_dim(x, min(first, last), max(first, last) + 1, abs(run.step), axis)
    return x if run.step > 0 else lax.rev(x, (axis,))


def _pick(x: Array, index: Array) -> Any:
    """Return `x[..., index]` for one index in each row, keeping the axis."""
    lowest = -jnp.inf if is_float(x.dtype) else jnp.iinfo(x.dtype).min
    return jnp.max(jnp.where(iota(x.shape, -1) == index, x, jnp.asarray(lowest, x.dtype)), -1, keepdims=True)


def _by_lane_gathers(x: Array, index: Array) -> Any:
    count, rows = index.shape[-1], math.prod(index.shape[:-1])
    sources, indices = (extend(a.reshape(rows, -1), 1, 0, -a.shape[-1] % LANES) for a in (x, index))
    wanted = (part(indices, 1, start, start + LANES) for start in range(0, count, LANES))
    results = [gather_lanes(sources, each, range(0, x.shape[-1], LANES)) for each in wanted]
    return part(jnp.concatenate(results, 1), 1, 0, count).reshape(index.shape)


def _along_lanes(x: Array, index: Array, chip: Chip) -> Any:
    """`take_along_axis` over the last axis."""
    count = index.shape[-1]
    gathers = math.ceil(count / LANES) * math.ceil(x.shape[-1] / LANES)
    if count == 1:
        return _pick(x, index)
    if chip.generation >= 4 and gathers <= _MOST_LANE_GATHERS:
        return _by_lane_gathers(x, index)
    positions, slot = index.astype(jnp.float32), iota(index.shape, -1)

    def step(i: Any, result: Array) -> Any:
        return jnp.where(slot == i, _pick(x, _pick(positions, i).astype(jnp.int32)), result)

    return lax.fori_loop(0, count, step, jnp.zeros(index.shape, x.dtype), unroll=count <= _MOST_UNROLLED)


def _positions(indexing: Indexing, axes: list[int]) -> tuple[list[Any], list[tuple[str, int]], list[int]]:
    """Return each element's index along each of `axes`, and the labels and sizes of those arrays' axes."""
    paired = [indexing.paired[axis] for axis in sorted(indexing.paired)]
    order = paired + [axis for axis in range(len(indexing.batch)) if axis not in paired]
    sizes = {("batch", axis): indexing.batch[axis] for axis in order if indexing.batch[axis] > 1}
    sizes |= {("window", axis): indexing.sizes[axis] for axis in axes if indexing.sizes[axis] > 1}
    labels, shape = list(sizes), list(sizes.values())
    batch, positions = [("batch", axis) for axis in range(len(indexing.batch))], []
    for axis in axes:
        start = arrange(indexing.clamped(axis), batch, labels, shape)
        is_window = ("window", axis) in labels
        positions.append(start + iota(shape, labels.index(("window", axis))) if is_window else start)
    return positions, labels, shape


def _elements(x: Array, labels: list[Any], indexing: Indexing, axes: list[int], chip: Chip) -> Labelled:
    """Gather where each index picks one element."""
    positions, out_labels, shape = _positions(indexing, axes)
    linear = positions[0]
    for position, axis in zip(positions[1:], axes[1:]):
        linear = linear * x.shape[axis] + position
    paired = [label for label in out_labels if label in labels and label[0] == "batch"]
    rows = len(paired) if paired else max(len(shape) - 1, 0)
    indexed = [labels[axis] for axis in axes]
    table = arrange(x, labels, paired + indexed, shape[: len(paired)] + [x.shape[axis] for axis in axes])
    table = table.reshape(*(shape[: len(paired)] or [1]), -1)
    leading = shape[:rows] or [1]
    table = jnp.broadcast_to(table, (*leading, table.shape[-1]))
    return _along_lanes(table, linear.reshape(*leading, -1), chip).reshape(shape), out_labels


def _slabs(x: Array, labels: list[Any], indexing: Indexing, axes: list[int], site: Site) -> Labelled:
    """Gather rows or columns by a one-hot matmul. It multiplies 16-bit halves of the bits, so NaN does not spread."""
    positions, hot_labels, shape = _positions(indexing, axes)
    hot_shape, rank = [*shape, *(x.shape[axis] for axis in axes)], len(shape)
    matches = [
        lax.broadcast_in_dim(position, hot_shape, range(rank)) == iota(hot_shape, rank + i)
        for i, position in enumerate(positions)
    ]
    hot = jnp.where(functools.reduce(operator.and_, matches), 1.0, 0.0)
    paired = [label for label in hot_labels if label in labels and label[0] == "batch"]
    sides = [
        (hot, list(range(rank, hot.ndim)), list(range(len(paired))), hot_labels[len(paired) :]),
        (
            None,
            axes,
            [labels.index(p) for p in paired],
            [n for a, n in enumerate(labels) if a not in axes and n not in paired],
        ),
    ][:: -1 if x.ndim - 1 in axes else 1]
    numbers = tuple(tuple(side[k] for side in sides) for k in (1, 2))

    def moved(half: Any, precision: Any = FULL) -> Any:
        operands = [half.astype(jnp.float32) if side[0] is None else hot for side in sides]
        return lax.dot_general(*operands, numbers, precision=precision).astype(jnp.int32)

    words = lax.bitcast_convert_type(x, jnp.int32)
    if site.chip.choices.take(Way.BYTE_PRODUCTS):
        # A byte is exact in bfloat16, so it takes one pass of the matrix unit where a half takes six.
        shifts = (24, 16) if site.out.dtype == jnp.bfloat16 else (24, 16, 8, 0)
        parts = (moved((words >> shift) & 0xFF, lax.Precision.DEFAULT) << shift for shift in shifts)
        words = functools.reduce(operator.or_, parts)
    else:
        words = (moved(words >> 16) << 16) | moved(words & 0xFFFF)
    return lax.bitcast_convert_type(words, x.dtype), paired + sides[0][3] + sides[1][3]


def _gather(x: Array, indexing: Indexing, runs: dict[int, Run], site: Site) -> Labelled:
    labels = [("batch", indexing.paired[a]) if a in indexing.paired else ("window", a) for a in range(x.ndim)]
    sizes = [x.shape[a] if a in indexing.paired else size for a, size in enumerate(indexing.sizes)]
    starts = [indexing.clamped(axis) for axis in range(x.ndim)]
    axes = [axis for axis, start in enumerate(starts) if not isinstance(start, int)]
    if indexing.count == 1:
        return window(x, [s.reshape(()) if a in axes else s for a, s in enumerate(starts)], sizes), labels
    x = window(
        x,
        [0 if a in axes else s for a, s in enumerate(starts)],
        [x.shape[a] if a in axes else n for a, n in enumerate(sizes)],
    )
    if not axes:
        return x, labels
    is_short = all(run.step or len(run.indices) <= 2 * _MOST_UNROLLED for run in runs.values())
    if is_separable(indexing, runs) and is_short:
        for axis, run in runs.items():
            x, labels[axis] = _take_run(x, axis, run), ("batch", run.axis)
        return x, labels
    if all(size == 1 or a in axes or a in indexing.paired for a, size in enumerate(x.shape)):
        return _elements(x, labels, indexing, axes, site.chip)
    takes_rows = x.shape == site.first.shape and indexing.sizes == (1, x.shape[-1]) and not indexing.paired
    if takes_rows and axes == [0] and site.chip.choices.take(Way.ROW_LOADS):
        rows = load_rows(site.first, starts[0].reshape(-1, 1)).reshape(*indexing.batch, -1)
        return rows, [*(("batch", axis) for axis in range(len(indexing.batch))), labels[1]]
    return _slabs(x, labels, indexing, axes, site)


@RULES.rule(
    "gather",
    "as slices, selects or a one-hot product",
    "Mosaic gathers only within one register, and ignores indices out of bounds",
    lambda site: not _is_native(site),
)
def _general_gather(site: Site, x: Array, indices: Array) -> Any:
    indexing, runs = read_indexing(site)
    shape = site.out.shape
    result = arrange(*_gather(widen(x), indexing, runs, site), indexing.labels, shape)
    inside = indexing.inside(runs)
    if site.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and inside is not None:
        batch = [("batch", axis) for axis in range(len(indexing.batch))]
        inside = arrange(
            jnp.broadcast_to(jnp.where(inside, 1, 0), indexing.batch), batch, indexing.labels, shape
        )
        result = jnp.where(inside != 0, result, widen(jnp.asarray(site.params["fill_value"], x.dtype)))
    return narrow(result, x.dtype)
