"""Scatters into a value: `x.at[i].set(v)`, `.add(v)` and the rest, and the backward of a gather."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.ir.interpret import lifted
from torch_pallas.rewrites.rules import NO_RULE, Table
from torch_pallas.rewrites.tpu.arithmetic.dots import FULL
from torch_pallas.rewrites.tpu.chip import is_float
from torch_pallas.rewrites.tpu.choices import Way
from torch_pallas.rewrites.tpu.faster.rows import update_rows
from torch_pallas.rewrites.tpu.movement.dynamic_slices import place
from torch_pallas.rewrites.tpu.movement.gather_indices import (
    Indexing,
    Run,
    arrange,
    is_separable,
    read_indexing,
)
from torch_pallas.rewrites.tpu.moves import iota, narrow, widen
from torch_pallas.rewrites.values import Site

RULES = Table()
Combine = Callable[[Any, Any], Any]
_MOST_UNROLLED = 4
_COMBINERS: dict[str, Combine] = {
    "scatter": lambda old, new: new,
    "scatter_add": lax.add,
    "scatter_sub": lax.sub,
    "scatter_mul": lax.mul,
    "scatter_min": lax.min,
    "scatter_max": lax.max,
}


def _combiner(site: Site) -> Combine:
    name, jaxpr, dtype = site.name.replace("-", "_"), site.params["update_jaxpr"], site.out.dtype
    if name != "scatter" or jaxpr is None:
        return _COMBINERS[name]
    return lambda old, new: widen(lifted(jaxpr, old.ndim)(narrow(old, dtype), narrow(new, dtype))[0])


def _axes_of(indexing: Indexing, walked: dict[int, int]) -> tuple[list[Any], list[int]]:
    """Label and size the operand's axes, where `walked` gives the batch axis that walks an axis."""
    axes = range(len(indexing.shape))
    labels = [("batch", walked[a]) if a in walked else ("window", a) for a in axes]
    return labels, [indexing.batch[walked[a]] if a in walked else indexing.sizes[a] for a in axes]


def _strided(x: Array, updates: Array, indexing: Indexing, runs: dict[int, Run], combine: Combine) -> Any:
    walked = indexing.paired | {axis: run.axis for axis, run in runs.items()}
    updates = arrange(updates, indexing.labels, *_axes_of(indexing, walked))
    config, inside = [], jnp.full(x.shape, True)
    for axis, size in enumerate(updates.shape):
        run = runs.get(axis)
        start, step = (int(run.indices.min()), abs(run.step)) if run else (indexing.clamped(axis), 1)
        if run and run.step < 0:
            updates = lax.rev(updates, (axis,))
        reach = (size - 1) * step + 1
        config.append((start, x.shape[axis] - start - reach, step - 1))
        offset = iota(x.shape, axis) - start
        inside &= (offset >= 0) & (offset < reach) & (lax.rem(offset, step) == 0)
    return jnp.where(inside, combine(x, lax.pad(updates, jnp.zeros((), x.dtype), config)), x)


def _one_by_one(x: Array, updates: Array, indexing: Indexing, inside: Any, combine: Combine) -> Any:
    """Apply the windows in order. Those of the paired axes go together."""
    batch = [("batch", axis) for axis in range(len(indexing.batch))]
    serial = [label for label in batch if label[1] not in indexing.paired.values()]
    counts = [indexing.batch[axis] for _, axis in serial]
    labels, sizes = _axes_of(indexing, indexing.paired)

    def by_step(array: Array, have: Any, want: list[Any], shape: list[int]) -> tuple[Any, list[Any]]:
        kept = [label for label, size in zip(want, shape) if size > 1]
        shape = [size for size in shape if size > 1]
        return arrange(array, have, serial + kept, counts + shape).reshape(-1, *shape), kept

    paired = [label for label in labels if label[0] == "batch"]
    pairs = [indexing.batch[axis] for _, axis in paired]
    starts = [indexing.clamped(axis) for axis in range(x.ndim)]
    traced = [axis for axis, start in enumerate(starts) if not isinstance(start, int)]
    indices = [starts[axis] for axis in traced] + ([] if inside is None else [jnp.where(inside, 1, 0)])
    stepped = [by_step(jnp.broadcast_to(index, indexing.batch), batch, paired, pairs) for index in indices]
    windows, window_labels = by_step(updates, indexing.labels, labels, sizes)

    def step(x: Array, inputs: Any) -> tuple[Any, None]:
        update, *here = inputs
        here = [arrange(i, stepped[0][1], labels, x.shape) if i.ndim else i for i in here]
        at = dict(enumerate(starts)) | dict(zip(traced, here))
        placed, mask = place(arrange(update, window_labels, labels, sizes), list(at.values()), x.shape)
        return jnp.where(mask if inside is None else mask & (here[-1] != 0), combine(x, placed), x), None

    inputs = [windows, *(index for index, _ in stepped)]
    if len(windows) > _MOST_UNROLLED:
        return lax.scan(step, x, inputs)[0]
    for i in range(len(windows)):
        x = step(x, [each[i] for each in inputs])[0]
    return x


def _as_rows(updates: Array, indexing: Indexing, inside: Any, nowhere: int) -> tuple[Any, Any]:
    """Return the index of each updated row, and the updates as a matrix. A dropped one has the index `nowhere`."""
    batch = [("batch", axis) for axis in range(len(indexing.batch))]
    rows = arrange(updates, indexing.labels, [*batch, ("window", 1)], [*indexing.batch, indexing.shape[1]])
    index = indexing.clamped(0) if inside is None else jnp.where(inside, indexing.clamped(0), nowhere)
    return index, rows.reshape(indexing.count, -1)


def _rows_by_product(x: Array, index: Array, rows: Array) -> Any:
    """Add whole rows to a matrix by a one-hot matmul. The updates must be finite."""
    hot = jnp.where(iota((len(x), len(rows)), 0) == index.reshape(1, -1), 1.0, 0.0)
    return x + lax.dot(hot, rows, precision=FULL)


def _updates_rows(indexing: Indexing) -> bool:
    is_matrix = len(indexing.shape) == 2 and indexing.sizes == (1, indexing.shape[1]) and not indexing.paired
    return is_matrix and indexing.count > _MOST_UNROLLED and not isinstance(indexing.clamped(0), int)


def _adds_rows(site: Site, indexing: Indexing) -> bool:
    return (
        site.name.replace("-", "_") == "scatter_add" and is_float(site.out.dtype) and _updates_rows(indexing)
    )


@RULES.rule([*_COMBINERS, *(name.replace("_", "-") for name in _COMBINERS)], "as selects", NO_RULE)
def _scatter(site: Site, x: Array, indices: Array, updates: Array) -> Any:
    indexing, runs = read_indexing(site)
    x, updates, combine = widen(x), widen(jnp.asarray(updates)), _combiner(site)
    inside = None if site.params["mode"] == lax.GatherScatterMode.CLIP else indexing.inside(runs)
    if inside is None and is_separable(indexing, runs) and all(run.step for run in runs.values()):
        result = _strided(x, updates, indexing, runs, combine)
    elif _updates_rows(indexing) and site.chip.choices.take(Way.ROW_LOADS):
        index, rows = _as_rows(updates, indexing, inside, len(x))
        result = update_rows(x, index.reshape(-1, 1), rows, combine)
    elif _adds_rows(site, indexing):
        # The product would spread a NaN, and it rounds the largest floats up to infinity.
        result = lax.cond(
            jnp.all(abs(updates) < 1e38),
            lambda: _rows_by_product(x, *_as_rows(updates, indexing, inside, -1)),
            lambda: _one_by_one(x, updates, indexing, inside, combine),
        )
    else:
        result = _one_by_one(x, updates, indexing, inside, combine)
    return narrow(result, site.out.dtype)
