"""The indices of a gather or scatter, sorted by what they do to each axis of the operand."""

import functools
import math
import operator
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.rewrites.constants import constant
from torch_pallas.rewrites.tpu.movement.dynamic_slices import clamp
from torch_pallas.rewrites.tpu.moves import part
from torch_pallas.rewrites.values import Site, Tracked


@dataclass(frozen=True)
class Indexing:
    """A gather's result, or a scatter's updates, holds a window of the operand for each position in `batch`."""

    shape: tuple[int, ...]  # of the operand
    sizes: tuple[int, ...]  # of the window
    batch: tuple[int, ...]
    paired: dict[int, int]  # operand axis to the batch axis whose position indexes it
    starts: dict[int, Any]  # operand axis to an array of shape `batch`, or an int that holds for all of it
    labels: tuple[tuple[str, int], ...]  # for each axis of the result: ("batch", axis) or ("window", axis)

    @property
    def count(self) -> int:
        return math.prod(self.batch)

    def clamped(self, axis: int) -> Any:
        start, last = self.starts.get(axis, 0), self.shape[axis] - self.sizes[axis]
        return clamp(start, last)

    def inside(self, known: Container[int] = ()) -> Any:
        """Return the mask of the windows that lie inside the operand, or None if all are known to."""
        masks = [
            (start >= 0) & (start <= self.shape[axis] - self.sizes[axis])
            for axis, start in self.starts.items()
            if axis not in known and (not isinstance(start, int) or start != self.clamped(axis))
        ]
        return None if not masks else functools.reduce(operator.and_, masks)


@dataclass(frozen=True)
class Run:
    """Indices that are known while tracing and vary along one batch axis."""

    axis: int
    indices: np.ndarray

    @property
    def step(self) -> int:
        """The constant difference between neighbours, or 0."""
        steps = set(np.diff(self.indices).tolist())
        return steps.pop() if len(steps) == 1 else 0


def _components(value: Tracked) -> list[tuple[Any, Any]]:
    """Return each component of the index vectors, and its NumPy value or None."""
    site, batch = value.meaning, value.shape[:-1]
    joined = site is not None and site.name == "concatenate" and site.params["dimension"] == len(batch)
    components = []
    for piece in site.inputs if site and joined else [value]:
        known = constant(piece)
        for i in range(piece.shape[-1]):
            components.append(
                (part(piece.array, -1, i, i + 1).reshape(batch), None if known is None else known[..., i])
            )
    return components


def _run(known: Any) -> Run | None:
    varying = [axis for axis in range(known.ndim) if np.diff(known, axis=axis).any()]
    return (
        Run(varying[0], np.moveaxis(known, varying[0], 0).reshape(known.shape[varying[0]], -1)[:, 0])
        if len(varying) == 1
        else None
    )


def read_indexing(site: Site) -> tuple[Indexing, dict[int, Run]]:
    """Also return the starts that are runs inside the operand, by operand axis."""
    shape, batch = site.first.shape, site.inputs[1].shape[:-1]
    in_window, dropped, indexed, paired_axes, batch_axes = map(tuple, site.params["dimension_numbers"])
    kept = [axis for axis in range(len(shape)) if axis not in dropped + paired_axes]
    result = site.out.shape if site.name == "gather" else site.inputs[2].shape
    lengths = dict(zip(kept, (result[axis] for axis in in_window)))
    sizes = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
    windows, batches = iter(kept), iter(range(len(batch)))
    labels = [
        ("window", next(windows)) if a in in_window else ("batch", next(batches)) for a in range(len(result))
    ]
    paired, starts, runs = dict(zip(paired_axes, batch_axes)), {}, {}
    for axis, (array, known) in zip(indexed, _components(site.inputs[1])):
        run = None if known is None or sizes[axis] > 1 else _run(known)
        if known is not None and known.min() == known.max():
            starts[axis] = int(known.min())
        elif run and run.axis not in paired.values() and np.array_equal(run.indices, np.arange(shape[axis])):
            paired[axis] = run.axis
        else:
            starts[axis] = array if array.dtype == jnp.uint32 else array.astype(jnp.int32)
            if run and run.indices.min() >= 0 and run.indices.max() < shape[axis]:
                runs[axis] = run
    return Indexing(shape, sizes, batch, paired, starts, tuple(labels)), runs


def is_separable(indexing: Indexing, runs: dict[int, Run]) -> bool:
    """Whether every start is static, and each batch axis indexes one axis of the operand."""
    walked = [*indexing.paired.values(), *(run.axis for run in runs.values())]
    is_static = all(axis in runs or isinstance(start, int) for axis, start in indexing.starts.items())
    return is_static and sorted(a for a in walked if indexing.batch[a] > 1) == [
        a for a, n in enumerate(indexing.batch) if n > 1
    ]


def arrange(x: Array, have: Any, want: Any, shape: Any) -> Any:
    """Transpose, reshape and broadcast `x`, whose axes are labelled `have`, to the axes labelled `want`."""
    have, want = list(have), list(want)
    labels = [label for label, size in zip(have, x.shape) if size > 1]
    if [label for label in want if label in labels] != labels:
        x = x.reshape([size for size in x.shape if size > 1])
        x = x.transpose([labels.index(label) for label in want if label in labels])
    x = x.reshape([size if label in labels else 1 for label, size in zip(want, shape)])
    return lax.broadcast_in_dim(x, tuple(shape), range(len(shape)))
