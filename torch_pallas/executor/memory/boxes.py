"""A strided box of an array, which represents both a slice of a ref and a block of an operand."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.errors import UnsupportedError
from torch_pallas.executor.indices import Index, clamp, is_static, plus, times, typed
from torch_pallas.executor.memory.storage import Mode, dense, in_form_of, reshaped
from torch_pallas.ir.window import Span, Window


class Box(Window[Index]):
    """A window of traced integers. Where a span is loose, reads outside give blanks and writes are dropped."""

    def get(self, array: Array, mode: Mode) -> Any:
        starts, shifts = self._inside(array.shape)
        box = mode.take(array, starts, [min(span.reach, size) for span, size in zip(self.spans, array.shape)])
        box = self._grown(box, mode)
        for axis, shift in shifts.items():
            box = _shifted(box, axis, shift, mode.blank((), box.dtype))
        if any(span.stride > 1 for span in self.spans):
            strides = [max(span.stride, 1) for span in self.spans]
            box = lax.slice(dense(box), [0] * len(box.shape), box.shape, strides)
        if any(span.stride == 0 for span in self.spans):
            box = jnp.broadcast_to(dense(box), [span.size for span in self.spans])
        return reshaped(box, self.shape)

    def put(self, array: Any, value: Any, mask: Any, mode: Mode) -> Any:
        if 0 in array.shape or 0 in self.shape:
            return array
        if any(span.stride == 0 and span.size > 1 for span in self.spans):
            raise UnsupportedError(
                "A store with a stride of 0 writes several values to one place, in no defined order.",
                remedy="Store the one row that should stay.",
            )
        if mask is None and self.shape == array.shape and all(_is_plain(span) for span in self.spans):
            return in_form_of(array, value)
        sizes = [span.size for span in self.spans]
        box = reshaped(dense(value), sizes)
        mask = None if mask is None else lax.reshape(jnp.broadcast_to(mask, self.shape), sizes)
        for axis, span in enumerate(self.spans):
            if span.count is not None:
                mask = _both(mask, lax.broadcasted_iota(np.int32, sizes, axis) < span.count)
        if any(span.stride > 1 for span in self.spans):
            gaps = [(0, 0, span.stride - 1) for span in self.spans]
            mask = lax.pad(jnp.ones(sizes, bool) if mask is None else mask, False, gaps)
            box = lax.pad(box, jnp.zeros((), box.dtype), gaps)
        window, box, mask = self._trimmed(array.shape, box, mask)
        grown, (starts, shifts) = window._grown(array, mode), window._inside(array.shape)
        for axis, shift in shifts.items():
            source = lax.broadcasted_iota(np.int32, box.shape, axis) - typed(shift)
            box = _shifted(box, axis, -shift, jnp.zeros((), box.dtype))
            mask = None if mask is None else _shifted(mask, axis, -shift, np.False_)
            mask = _both(mask, (source >= 0) & (source < box.shape[axis]))
        if mask is not None:
            box = lax.select(mask, box, dense(mode.take(grown, starts, box.shape)))
        return in_form_of(
            array, mode.take(mode.place(grown, box, starts), [0] * len(array.shape), array.shape)
        )

    def _trimmed(self, shape: Sequence[int], box: Array, mask: Array) -> tuple["Box", Any, Any]:
        """Drop the part of a dense box that is known to lie outside the array."""
        spans = []
        for axis, (span, size) in enumerate(zip(self.spans, shape)):
            if not is_static(span.start):
                spans.append(Span(span.start, span.reach, loose=span.loose))
                continue
            low = min(max(-span.start, 0), span.reach)
            high = max(min(size - span.start, span.reach), low)
            spans.append(Span(clamp(span.start, size), high - low))
            if high - low < span.reach:
                box, mask = (
                    x if x is None else lax.slice_in_dim(x, low, high, axis=axis) for x in (box, mask)
                )
        return Box(tuple(spans)), box, mask

    def _grown(self, array: Array, mode: Mode) -> Any:
        """Pad `array` until the window fits in it."""
        growth = [(0, max(span.reach - size, 0), 0) for span, size in zip(self.spans, array.shape)]
        return lax.pad(dense(array), mode.blank((), array.dtype), growth) if any(map(any, growth)) else array

    def _inside(self, shape: Sequence[int]) -> tuple[list[Index], dict[int, Index]]:
        """Return the nearest starts in an array of this shape, and how far off those are."""
        starts, shifts = [], {}
        for axis, (span, size) in enumerate(zip(self.spans, shape)):
            starts.append(clamp(span.start, size - span.reach) if span.loose else span.start)
            if span.loose:
                shifts[axis] = plus(span.start, times(starts[-1], -1))
        return starts, {axis: by for axis, by in shifts.items() if not is_static(by) or by}


def _is_plain(span: Span[Index]) -> bool:
    at_origin = is_static(span.start) and span.start == 0
    return span.count is None and (not span.loose or at_origin) and span.stride == 1


def _shifted(box: Array, axis: int, shift: Index, fill: Any) -> Any:
    """Return `box[shift:]` along an axis, with `fill` where that leaves the box on either side."""
    size = box.shape[axis]
    low, high = (-shift, shift) if is_static(shift) and abs(shift) <= size else (size, size)
    padded = lax.pad(
        dense(box), fill, [(low, high, 0) if a == axis else (0, 0, 0) for a in range(len(box.shape))]
    )
    if low == -high:
        return padded
    return lax.dynamic_slice_in_dim(
        padded, typed(plus(shift, size)), size, axis, allow_negative_indices=False
    )


def _both(mask: Array, other: Array) -> Any:
    return other if mask is None else mask & other
