"""The window of a ref that a chain of `.at[...]` views selects, generic in the type of its indices.

    x.at[2:6][-1, pl.ds(i, 4)]  on f32[8, 16]     Window(Span(start=5, size=1, squeezed), Span(start=i, size=4))

The executor composes traced integers, the derived backward its own values, and the analyses bounds or alignments.
Each supplies an `Arithmetic`; what an index means is decided here, once.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import refs
from torch_pallas._private.types import Array

I = TypeVar("I")  # noqa: E741


class Arithmetic(Protocol[I]):
    def index(self, operand: Any) -> I:
        """Take a Python integer, or an operand of the access."""

    def constant(self, index: I) -> int | None:
        """Return the index if it is known while tracing."""

    def affine(self, start: I, stride: int, index: I) -> I:
        """Return `start + stride * index`."""

    def from_end(self, index: I, outer: "Span[I]") -> I:
        """Add the size of `outer` to the index, where that is negative."""

    def clamped(self, index: I, last: int) -> I:
        """Move the index into 0 to `last`, as Pallas's interpreter does. Only a wrong kernel needs it."""


@dataclass(frozen=True)
class Span(Generic[I]):
    """One dimension of a window."""

    start: I
    size: int
    stride: int = 1
    squeezed: bool = False
    loose: bool = False  # it may reach outside the ref, where a mask or a count leaves elements out
    count: I | None = None  # how many of the `size` elements count, where data decides
    is_whole: bool = False  # it is known to be all of its dimension

    @property
    def reach(self) -> int:
        """The number of elements from the first to the last, including those that a stride skips."""
        return max((self.size - 1) * self.stride + 1, 0)

    def narrow(self, part: Any, math: Arithmetic[I], masked: bool = False) -> "Span[I]":
        """Apply a slice or an integer index."""
        sliced = isinstance(part, pl.Slice)
        first, size, stride = (part.start, part.size, part.stride) if sliced else (part, 1, 1)
        inner = Span(math.index(first), size, stride, not sliced, masked or self.count is not None)
        if not isinstance(size, int | np.integer):
            length = math.index(size)
            if (known := math.constant(length)) is not None:
                inner = replace(inner, size=known)
            else:
                room = self.size - (math.constant(inner.start) or 0)
                inner = replace(inner, size=-(-room // stride), loose=True, count=length)
        # A masked slice may start before the ref, as a stencil's does. One integer always counts from the end.
        start, fits = inner.start, not inner.loose and inner.reach <= self.size
        start = math.from_end(start, self) if fits or not sliced else start
        start = math.clamped(start, self.size - inner.reach) if fits else start
        return replace(
            inner,
            start=math.affine(self.start, self.stride, start),
            size=int(inner.size),
            stride=self.stride * stride,
            loose=self.loose or inner.loose or inner.reach > self.size,
            is_whole=self.is_whole and fits and sliced and inner.size == self.size and stride == 1,
        )


@dataclass(frozen=True)
class Window(Generic[I]):
    spans: tuple[Span[I], ...]  # one for each dimension of the ref

    @classmethod
    def whole(cls, shape: Sequence[int], math: Arithmetic[I]) -> Self:
        return cls(tuple(Span(math.index(0), size, is_whole=True) for size in shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.size for span in self.spans if not span.squeezed)

    def narrow(self, parts: Sequence[Any], math: Arithmetic[I], masked: bool = False) -> Self:
        """Apply a slice or an index to each dimension that is left."""
        given = iter(parts)
        return type(self)(tuple(s if s.squeezed else s.narrow(next(given), math, masked) for s in self.spans))

    def through(self, indexers: Sequence[Any], math: Arithmetic[I], masked: bool = False) -> Iterator[Self]:
        """Yield the window after each of the indexers. A mask concerns only the last."""
        window = self
        for position, indexer in enumerate(indexers, 1):
            window = window.narrow(indexer.indices, math, masked and position == len(indexers))
            yield window

    def limited(self, shape: Sequence[int]) -> Self:
        """Cut the window down to `shape`, which bounds a size that data decides."""
        sizes = iter(shape)
        return type(self)(tuple(s if s.squeezed else replace(s, size=next(sizes)) for s in self.spans))


def is_plain(transform: Any) -> bool:
    """Whether a transform of a ref is made of slices and integers: no arrays of indices, reshape or bitcast."""
    return isinstance(transform, refs.Indexer) and not transform.int_indexer_shape


def has_no_stride(index: object) -> bool:
    """Whether it is a slice that repeats one element."""
    return isinstance(index, pl.Slice) and index.stride == 0


def covers(transforms: Sequence[Any]) -> bool:
    """Whether a ref seen through `transforms` is still all of that ref."""
    return all(
        isinstance(transform, refs.Indexer)
        and all(map(_covers_dimension, transform.indices, transform.shape))
        for transform in transforms
    )


def _covers_dimension(index: Array, size: int) -> bool:
    if isinstance(index, pl.Slice):
        return isinstance(index.size, int) and index.size == size and (index.stride > 0 or size <= 1)
    return size == 1 and getattr(getattr(index, "aval", index), "shape", ()) == ()


def nearest(index: Any, size: int) -> Any:
    """Count a negative index from the end, and then move it into range, as Pallas's interpreter does."""
    return jnp.clip(jnp.where(index < 0, index + size, index), 0, size - 1)
