"""The windows of a ref that Mosaic can load, store and copy. Measured against libtpu."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_pallas.ir.record import space_of
from torch_pallas.layouts.tpu.accesses.alignment import Alignment
from torch_pallas.layouts.tpu.tiling import LANES, REGISTER, SUBLANES, Tiling, packing

_NEGATIVE = "Mosaic does not count a negative index from the end"
_VIEWS = "a view of a ref must be made of whole tiles"


@dataclass(frozen=True)
class Span:
    """The part of one dimension of a ref that an access covers."""

    extent: int  # of the dimension
    size: int
    stride: int = 1
    squeezed: bool = False
    start: Alignment = Alignment.constant(0)
    wraps: bool = False  # whether it was indexed from the end
    terms: tuple[tuple[int, Any], ...] = ()  # the start is the sum of these products

    @property
    def moves(self) -> bool:
        return self.start.value is None

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.stride + 1

    @property
    def is_whole(self) -> bool:
        return self.start.value == 0 and self.size == self.extent and self.stride == 1

    @property
    def overruns(self) -> bool:
        return self.start.value is not None and not 0 <= self.start.value <= self.extent - self.reach


def as_stated(spans: Sequence[Span]) -> list[Span]:
    """Return the window as Mosaic would see it with one merged indexer and `pl.multiple_of` on its start."""
    return [replace(s, wraps=False, start=replace(s.start, proven=s.start.multiple)) for s in spans]


def why_refused(
    windows: Sequence[Sequence[Span]], ref: Any, stores: bool, masked: bool, tiling: Tiling
) -> str | None:
    """Return why Mosaic would refuse an access, given the window after each of its indexers."""
    *views, spans = windows
    scalar, space, packed = all(span.squeezed for span in spans), space_of(ref), packing(ref.dtype) > 1
    if any(span.wraps for span in spans):
        return _NEGATIVE
    if space == "smem" and (masked or not scalar):
        return "SMEM is read and written one scalar at a time"
    if space == "smem":
        return _VIEWS if views else None
    if space == "hbm":
        return "HBM is reached only by copies"
    if space != "vmem" or any(span.size == 0 for span in spans):
        return None
    if scalar and (stores or packed or not spans):
        return "VMEM stores no scalars" if stores else "VMEM gives only 32-bit scalars"
    strided = any(span.stride != 1 for span in spans)
    if masked and (not stores or packed or strided or any(s.overruns or s.moves for s in spans)):
        return "Mosaic masks only stores of 32-bit values to a fixed window"
    if strided and (packed or len(spans) < 2 or spans[-1].extent != LANES or not spans[-1].is_whole):
        return "Mosaic takes strides only over 32-bit rows of 128"
    tiles = tiling.tiles(len(spans), ref.dtype)
    least = tiling.least_rows(ref.dtype)
    if not all(_is_viewable(span, tile, least) for view in views for span, tile in zip(view, tiles)):
        return _VIEWS
    return (_vector if len(spans) == 1 else _matrix)(spans, ref.dtype, tiling)


def why_not_copied(windows: Sequence[Sequence[Span]], ref: Any, tiling: Tiling) -> str | None:
    """Return why Mosaic would refuse one end of a copy, given the window after each of its indexers."""
    for spans in windows:
        if any(span.wraps for span in spans):
            return _NEGATIVE
        if any(span.stride != 1 for span in spans):
            return "a copy takes no strides"
        if (
            space_of(ref) == "hbm"
            and tiling.is_too_narrow(ref.shape, ref.dtype)
            and any(s.moves for s in spans)
        ):
            return "this chip cannot move a window over rows of 128 words or fewer"
        if spans and space_of(ref) in ("hbm", "vmem") and not _is_copyable(spans, ref.dtype, tiling):
            return "a copy must be made of whole tiles"
    return None


def _is_copyable(spans: Sequence[Span], dtype: Any, tiling: Tiling) -> bool:
    def fits(span: Span, tile: int) -> bool:
        to_the_end = tiling.lenient and span.start.value == span.extent - span.size
        return span.start.proven % tile == 0 and (span.size % tile == 0 or to_the_end)

    *outer, lanes = spans
    if not outer:
        return fits(lanes, tiling.vector_tile(1 if tiling.lenient else lanes.extent, dtype))
    rows, least = outer[-1], tiling.least_rows(dtype)
    if not fits(lanes, LANES):
        return False
    if lanes.extent <= LANES and tiling.generation >= 4 and (tiling.lenient or least == 1):
        return fits(rows, least)
    if not tiling.lenient:
        tile = tiling.short_rows(rows.extent, dtype)
        return fits(rows, tile) and (rows.extent <= tile or rows.start.proven % tiling.block_rows(dtype) == 0)
    in_one_tile = rows.size <= math.gcd(rows.start.proven, SUBLANES)
    is_fixed = not rows.moves and rows.start.proven % (SUBLANES // 2) == 0
    return fits(rows, least) and (is_fixed or in_one_tile or fits(rows, SUBLANES))


def _is_viewable(span: Span, tile: int, least_rows: int) -> bool:
    aligned = span.start.proven % tile == 0 and span.size % tile == 0
    one_short_tile = span.is_whole and tile < LANES and span.size in (1, 2, 4) and span.size >= least_rows
    return span.stride == 1 and (aligned or one_short_tile)


def _unproven(tile: int) -> str:
    return f"Mosaic cannot prove that the window starts at a multiple of {tile}"


def _vector(spans: Sequence[Span], dtype: Any, tiling: Tiling) -> str | None:
    [span], word = spans, LANES * packing(dtype)
    tile = tiling.vector_tile(1 if tiling.lenient else REGISTER, dtype)
    if span.moves and span.start.proven % tile:
        return _unproven(tile)
    whole_words = span.start.proven % word == 0 and span.size % word == 0
    unpacks = tiling.repacks or (whole_words and packing(dtype) == 2 and tiling.generation >= 5)
    if packing(dtype) > 1 and not unpacks:
        return f"Mosaic cannot unpack this vector of {dtype}"
    return None


def _matrix(spans: Sequence[Span], dtype: Any, tiling: Tiling) -> str | None:
    *_, rows, lanes = spans
    tile, packed = tiling.rows(dtype), packing(dtype) > 1
    if lanes.moves and lanes.start.proven % LANES:
        return _unproven(LANES)
    any_row = not packed and lanes.is_whole and (rows.size == 1 or lanes.extent == LANES)
    if rows.moves and rows.start.proven % tile and not any_row:
        return _unproven(tile)
    if not packed or tiling.repacks:
        return None
    if lanes.squeezed or (rows.squeezed and (tiling.generation < 5 or packing(dtype) > 2 or rows.extent < 8)):
        return f"rows of {dtype} are packed together"
    step = 2 if tiling.generation == 4 and packing(dtype) == 2 and not rows.moves else tile
    whole_words = rows.is_whole or (rows.start.proven % step == 0 and rows.size % packing(dtype) == 0)
    if tiling.generation < 5 and not (whole_words and lanes.start.proven % LANES == 0):
        return f"rows of {dtype} are packed together"
    return None
