"""Load or store any window of a VMEM ref, through the whole tiles around it.

A load rotates those tiles until the window comes first. A store rotates the value into place and selects
between it and what the tiles held. Both work on 32-bit values, which every TPU can rotate.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private.types import Array, Ref
from torch_pallas.ir.operands import round_up
from torch_pallas.layouts.tpu.accesses.legal_windows import Span
from torch_pallas.layouts.tpu.tiling import Tiling, packing
from torch_pallas.rewrites.tpu.moves import extend, tile_size, widen


@dataclass(frozen=True)
class Frame:
    """The whole tiles that are loaded along one dimension, and the window's offset within them."""

    span: Span
    base: Any
    length: int
    shift: Any = 0

    @property
    def is_exact(self) -> bool:
        return isinstance(self.shift, int) and self.shift == 0 and self.length == self.span.reach


def frame_length(reach: int, multiple: int, tile: int) -> int:
    """The least length in whole tiles that holds a window wherever it starts."""
    return round_up(reach + tile - math.gcd(multiple, tile), tile)


def frame_base(start: Array, length: int, extent: int, tile: int) -> Any:
    base = lax.clamp(np.int32(0), start, np.int32(extent - length))
    return base if tile == 1 else pl.multiple_of(base & np.int32(-tile), tile)


def load(ref: Ref, spans: Sequence[Span], starts: Sequence[Any], masked: bool, tiling: Tiling) -> Any:
    """Return the window as 32-bit values. Where it overruns the ref, they are arbitrary."""

    def read(frames: Sequence[Frame]) -> Any:
        index, frames = _plan(frames)
        tiles = _as_matrix(widen(ref[index]))
        for axis, frame in enumerate(frames):
            if not isinstance(frame.shift, int) or frame.shift or frame.span.reach > frame.length:
                tiles = _rotated(tiles, axis, -frame.shift, frame)
            if tiles.shape[axis] != frame.span.size:
                tiles = lax.slice_in_dim(tiles, 0, frame.span.reach, frame.span.stride, axis)
        return tiles.reshape([span.size for span in spans if not span.squeezed])

    return _framed(read, ref, spans, starts, masked, tiling)


def store(
    ref: Ref, spans: Sequence[Span], starts: Sequence[Any], value: Array, mask: Array, tiling: Tiling
) -> None:
    def write(frames: Sequence[Frame]) -> None:
        index, frames = _plan(frames)
        placed, conditions = _placed(widen(value), frames), []
        if mask is not None:
            conditions.append(_placed(mask.astype(jnp.int32), frames) != 0)
        for axis, frame in enumerate(frames):
            position = lax.broadcasted_iota(jnp.int32, placed.shape, axis) - frame.shift
            if not frame.is_exact:
                conditions += [position >= 0, position < frame.span.reach]
            if frame.span.stride > 1:
                conditions.append(_remainder(position, frame.span.stride) == 0)
        if conditions:
            chosen = conditions[0]
            for condition in conditions[1:]:
                chosen &= condition
            placed = lax.select(chosen, placed, _as_matrix(widen(ref[index])))
        ref[index] = (placed[0] if len(spans) == 1 else placed).astype(ref.dtype)

    _framed(write, ref, spans, starts, mask is not None, tiling)


def _framed(
    use: Callable[[Sequence[Frame]], Any],
    ref: Ref,
    spans: Sequence[Span],
    starts: Sequence[Any],
    masked: bool,
    tiling: Tiling,
) -> Any:
    """Choose a frame in each dimension and pass them to `use`."""
    tiles = tiling.tiles(len(spans), ref.dtype)
    if packing(ref.dtype) == 1 and not any(span.moves for span in spans[-2:]):
        tiles = (1,) * len(spans)

    def choose(*frames: Frame) -> Any:
        if len(frames) == len(spans):
            return use(frames)
        span, start, tile = spans[len(frames)], starts[len(frames)], tiles[len(frames)]
        if not span.moves:
            base = min(max(start, 0), span.extent - 1) // tile * tile
            end = min(max(round_up(start + span.reach, tile), base + 1), span.extent)
            return choose(*frames, Frame(span, base, end - base, start - base))
        if span.start.multiple % tile == 0 and span.reach % tile == 0 and not masked:
            return choose(
                *frames, Frame(span, pl.multiple_of(start, tile) if tile > 1 else start, span.reach)
            )
        length, even = frame_length(span.reach, span.start.multiple, tile), span.extent // tile * tile
        if length >= even:
            return choose(*frames, Frame(span, 0, span.extent, start))

        def within() -> Any:
            base = frame_base(start, length, even, tile)
            aligned = span.start.multiple % tile == 0 and not masked
            return choose(*frames, Frame(span, base, length, 0 if aligned else start - base))

        def at_ragged_end() -> Any:
            return choose(
                *frames, Frame(span, even - length, span.extent - even + length, start - even + length)
            )

        return (
            within() if even == span.extent else lax.cond(start + span.reach <= even, within, at_ragged_end)
        )

    return choose()


def _plan(frames: Sequence[Frame]) -> tuple[tuple[Any, ...], list[Frame]]:
    """Return the index of the tiles, and one frame for each axis of the matrix that they make."""
    dropped = [
        frame.length == frame.span.size == 1 and axis < len(frames) - 2 for axis, frame in enumerate(frames)
    ]
    index = tuple(f.base if drop else pl.ds(f.base, f.length) for f, drop in zip(frames, dropped))
    kept = [frame for frame, drop in zip(frames, dropped) if not drop]
    return index, [Frame(Span(1, 1), 0, 1), *kept] if len(kept) == 1 else kept


def _as_matrix(tiles: Any) -> Any:
    return tiles.reshape(1, -1) if tiles.ndim == 1 else tiles


def _placed(value: Array, frames: Sequence[Frame]) -> Any:
    """Shift `value` to its window's offset in the frames. The elements around it are undefined."""
    if value.ndim:
        value = value.reshape([frame.span.size for frame in frames])
    for axis, frame in enumerate(frames):
        if frame.span.size > 1 and frame.span.stride > 1:
            value = _spread(value, axis, frame)
        if frame.span.size > 1 and (not frame.is_exact or frame.span.stride > 1):
            value = lax.slice_in_dim(_rotated(value, axis, frame.shift, frame), 0, frame.length, axis=axis)
    return jnp.broadcast_to(value, [frame.length for frame in frames])


def _spread(value: Any, axis: int, frame: Frame) -> Any:
    """Move element n to n times the stride, by one rotation for each bit of n."""
    stride, value = frame.span.stride, _rotated(value, axis, 0, frame)
    position = lax.broadcasted_iota(jnp.int32, value.shape, axis)
    for bit in reversed(range((frame.span.size - 1).bit_length())):
        moves = _remainder(position, 2 * stride << bit) >= stride << bit
        value = lax.select(moves, _rotated(value, axis, (stride - 1) << bit, frame), value)
    return value


def _remainder(position: Any, divisor: int) -> Any:
    return position & divisor - 1 if divisor.bit_count() == 1 else lax.rem(position, np.int32(divisor))


def _rotated(value: Any, axis: int, shift: Any, frame: Frame) -> Any:
    """Lengthen an axis to whole tiles that hold both the frame and the window, and rotate it."""
    tile = tile_size(value.ndim, axis)
    length = round_up(max(frame.length, frame.span.reach), tile)
    value = extend(value, axis, 0, max(length - value.shape[axis], 0))
    if isinstance(shift, int):
        return _rotated_by(value, axis, shift % length, tile)
    shift = lax.rem(lax.rem(shift, np.int32(length)) + length, np.int32(length))
    if tile > 1:
        return pltpu.roll(value, shift, axis)
    for bit in range((length - 1).bit_length()):
        value = jnp.where(shift & (1 << bit) != 0, _rotated_by(value, axis, 1 << bit, tile), value)
    return value


def _rotated_by(value: Array, axis: int, shift: int, tile: int) -> Any:
    if shift == 0:
        return value
    if tile > 1:
        return pltpu.roll(value, shift, axis)
    cut = value.shape[axis] - shift
    halves = lax.slice_in_dim(value, cut, None, axis=axis), lax.slice_in_dim(value, 0, cut, axis=axis)
    return lax.concatenate(halves, axis)
