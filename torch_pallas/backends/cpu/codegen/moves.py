"""Operations that rearrange elements. Most only change how a point is looked up."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torch_pallas._private.types import Equation
from torch_pallas.backends.cpu.codegen import arrays, numbers
from torch_pallas.backends.cpu.codegen.arrays import Array, Computed, Deferred, Emit, Stored, Streamed
from torch_pallas.backends.cpu.codegen.indices import Index, points, with_index
from torch_pallas.backends.cpu.codegen.instructions import function


def _groups(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """Pair the shortest runs of dimensions that hold the same elements. Those of size 1 are in none."""
    ends = [
        {math.prod(shape[: dim + 1]): dim for dim in range(len(shape)) if shape[dim] > 1}
        for shape in (old, new)
    ]
    common = [1, *sorted(ends[0].keys() & ends[1].keys())]
    between = lambda side, low, high: [dim for end, dim in side.items() if low < end <= high]
    return [(between(ends[0], *pair), between(ends[1], *pair)) for pair in itertools.pairwise(common)]


def regrouped(x: Array, shape: Sequence[int]) -> Any:
    """Return `x` in another shape with no copy, or None if that would merge dimensions that are not neighbours."""
    axes: list[tuple[int, int] | None] = [None] * len(shape)
    for old, new in _groups(x.shape, shape):
        for outer, inner in itertools.pairwise(old):
            if not isinstance(x, Stored) or x.strides[outer] != x.strides[inner] * x.shape[inner]:
                return None
        for dim in new:
            axes[dim] = old[-1], math.prod(shape[dim + 1 : new[-1] + 1])
    return arrays.viewed(x, shape, axes)


def reshaped(x: Array, shape: Sequence[int]) -> Array:
    if x.shape == tuple(shape):
        return x
    groups = _groups(x.shape, shape)
    if not isinstance(x, Streamed) or any(len(old) + len(new) > 2 for old, new in groups):
        x = arrays.readable(x)
        return regrouped(x, shape) or regrouped(arrays.copied(x), shape)
    sources, source = {new[0]: old[0] for old, new in groups}, x
    moved = lambda point: tuple(
        point[sources[dim]] if dim in sources else Index() for dim in range(len(shape))
    )
    stream = lambda emit: source.stream(lambda point, value: emit(moved(point), value))
    return Streamed(shape, x.dtype, stream, arrays.reads_of(x), x.cost)


def flipped(x: Any, dims: Sequence[int]) -> Any:
    axes = [(dim, -1 if dim in dims else 1) for dim in range(len(x.shape))]
    return arrays.viewed(x, x.shape, axes, [(size - 1) * (dim in dims) for dim, size in enumerate(x.shape)])


def row_of(x: Any, *numbers: Index) -> Any:
    """Index the first dimensions."""
    rest = range(len(numbers), len(x.shape))
    return arrays.viewed(x, x.shape[len(numbers) :], [(dim, 1) for dim in rest], [*numbers, *[0] * len(rest)])


def _iota(eqn: Equation) -> Array:
    aval, dim = eqn.outvars[0].aval, eqn.params["dimension"]
    element = lambda point: numbers.converted(point[dim].in_bits(32), numbers.INT32, aval.dtype)
    return Computed(aval.shape, aval.dtype, element)


def _slice(eqn: Equation, x: Array) -> Array:
    strides = eqn.params["strides"] or [1] * len(x.shape)
    return arrays.viewed(
        x, eqn.outvars[0].aval.shape, list(enumerate(map(int, strides))), eqn.params["start_indices"]
    )


def _inside(x: Array, starts: Sequence[Array], shape: Sequence[int]) -> list[Index]:
    return [start.index_at(()).clamped(whole - size) for start, whole, size in zip(starts, x.shape, shape)]


def _dynamic_slice(eqn: Equation, x: Array, *starts: Array) -> Array:
    shape = eqn.params["slice_sizes"]
    return arrays.window(x, _inside(x, starts, shape), shape)


def updated(x: Array, update: Callable[[Stored], None]) -> Array:
    """Where the result replaces `x` itself, as in a loop, only the update is written. It must read no ref."""

    def write(destination: Stored) -> None:
        arrays.store(destination, x)
        update(destination)

    return Deferred(x, write, x.reads)


def _dynamic_update_slice(eqn: Equation, x: Array, update: Array, *starts: Array) -> Array:
    corner, kept = _inside(x, starts, update.shape), arrays.copied(update)
    return updated(x, lambda destination: arrays.store(arrays.window(destination, corner, kept.shape), kept))


def _concatenate(eqn: Equation, *parts: Array) -> Array:
    aval, dim = eqn.outvars[0].aval, eqn.params["dimension"]
    parts = tuple(arrays.copied(x) if x.grain != x.inner else x for x in parts)

    def stream(emit: Emit) -> None:
        for x, first in zip(parts, itertools.accumulate([0, *(x.shape[dim] for x in parts)])):
            for point in points(x.shape, x.inner, function().processor.width):
                emit(with_index(point, dim, point[dim] + first), x.at(point))

    # Each part gets a copy of whatever joins the loops.
    return Streamed(aval.shape, aval.dtype, stream, arrays.reads_of(*parts), len(parts))


def _pad(eqn: Equation, x: Array, filler: Array) -> Array:
    aval, config = eqn.outvars[0].aval, [tuple(map(int, widths)) for widths in eqn.params["padding_config"]]
    # Negative padding cuts off elements of `x`.
    firsts = [max(-(low // (gap + 1)), 0) for low, _, gap in config]
    ends = [size - max(-(high // (gap + 1)), 0) for size, (_, high, gap) in zip(x.shape, config)]
    kept = [end - first for first, end in zip(firsts, ends)]
    starts = [low + first * (gap + 1) for first, (low, _, gap) in zip(firsts, config)]

    def write(destination: Stored) -> None:
        arrays.store(destination, arrays.broadcast(filler, aval.shape, ()))
        if min(kept, default=1) > 0:
            axes = [(dim, gap + 1) for dim, (_, _, gap) in enumerate(config)]
            arrays.store(arrays.viewed(destination, kept, axes, starts), arrays.window(x, firsts, kept))

    return Deferred(aval, write, arrays.reads_of(x))


def _split(eqn: Equation, x: Array) -> list[Array]:
    firsts, origin = np.cumsum([0, *eqn.params["sizes"]]), (Index(),) * len(x.shape)
    corners = (with_index(origin, eqn.params["axis"], Index(int(first))) for first in firsts)
    return [arrays.window(x, corner, var.aval.shape) for corner, var in zip(corners, eqn.outvars)]


def _reshape(eqn: Equation, x: Array) -> Array:
    order = eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None
    return reshaped(x if order is None else arrays.transposed(x, order), eqn.outvars[0].aval.shape)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    "broadcast_in_dim": lambda eqn, x: arrays.broadcast(
        x, eqn.params["shape"], eqn.params["broadcast_dimensions"]
    ),
    "transpose": lambda eqn, x: arrays.transposed(x, eqn.params["permutation"]),
    "rev": lambda eqn, x: flipped(x, eqn.params["dimensions"]),
    "iota": _iota,
    "slice": _slice,
    "split": _split,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "concatenate": _concatenate,
    "pad": _pad,
}
