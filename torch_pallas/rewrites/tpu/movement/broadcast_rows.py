"""Rows that are sliced past their first 128 lanes and repeated down the sublanes, in either order.

A loaded row keeps 1,024 elements in one register, so a slice of it can start past lane 127. Early libtpu releases
cannot broadcast that, and they move a slice of a broadcast in front of it.

    broadcast_to(row, (8, 256))[:, 128:]      becomes      settle(broadcast_to(row, (8, 256)))[:, 128:]
"""

import itertools
from typing import NamedTuple

from torch_pallas._private.types import Array
from torch_pallas.ir.traits import ELEMENTWISE, RESHAPES
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.tpu.chip import LANES, SUBLANES, bits
from torch_pallas.rewrites.tpu.moves import next_power, settle
from torch_pallas.rewrites.tpu.vector_layout import UNKNOWN, Form, expanded_shape, layout, source
from torch_pallas.rewrites.values import Site, Tracked, fact

RULES = Table()
_WHY = "this libtpu cannot repeat a row that starts past the first 128 lanes of a register"


class _Row(NamedTuple):
    span: int = LANES  # how many elements of one row a register holds
    start: int = 0  # where the first of them lies
    repeated: bool = False  # by a broadcast, which Mosaic does after the slices that follow it
    # Whether it was loaded by itself. The slices of a row that is one of several stay where they are.
    alone: bool = True

    def moved(self, lanes: int) -> "_Row":
        return self._replace(start=(self.start + lanes) % self.span)


def _loaded(site: Site) -> _Row:
    ref, shape, packing = site.first.shape, site.out.shape, 32 // bits(site.out.dtype)
    is_one_row = packing == 1 and (1, *shape)[-2] == 1
    rows = 1 if is_one_row or len(ref) == 1 else max(next_power(ref[-2]), packing)
    return _Row(max(SUBLANES * packing // rows, 1) * LANES, alone=(1, *shape)[-2] == 1)


def _lane_starts(site: Site) -> list[int]:
    """Where each result of a slice or a split starts along the last axis."""
    if site.name == "slice":
        return [site.params["start_indices"][-1]]
    sizes = site.params["sizes"][:-1] if site.params["axis"] == site.out.ndim - 1 else ()
    return list(itertools.accumulate(map(int, sizes), initial=0))


def _grows_rows(old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    return len(new) > 1 and bool(old) and old[-1] == new[-1] > 1 and (1, *old)[-2] == 1 < new[-2]


def _reshaped(value: Tracked, shape: tuple[int, ...]) -> _Row:
    """Every operation but a slice and a broadcast first moves its operand to the first 128 lanes."""
    row = _row(source(value))
    return row if source(value).shape == shape else row._replace(start=row.start % LANES)


@fact
def _row(value: Tracked) -> _Row:
    site = value.maker
    if site is None or not value.shape or layout(value).form is Form.COLUMN:
        return _Row()
    if site.name == "get":
        return _loaded(site)
    if site.name in ("slice", "split"):
        starts = _lane_starts(site)
        return _row(site.first).moved(starts[value.position if len(starts) > 1 else 0])
    if site.name in RESHAPES and site.first.shape[-1:] == value.shape[-1:]:
        old = _reshaped(site.first, expanded_shape(site))
        return old._replace(repeated=old.repeated or _grows_rows(expanded_shape(site), value.shape))
    if site.name == "convert_element_type" and bits(value.dtype) < bits(site.first.dtype):
        return _Row(LANES * 32 // bits(value.dtype))  # a cast down keeps tiles of eight rows
    if site.name in ELEMENTWISE:
        operands = [v for v in site.inputs if v.shape and not layout(v).is_splat]
        if operands and all(v.shape == value.shape and not _row(v).repeated for v in operands):
            lanes = layout(value).offsets[1]
            narrowest = min(map(_row, operands), key=lambda row: row.span)
            return narrowest._replace(start=0 if lanes in (None, UNKNOWN) else lanes or 0)
    return _Row()


def _slices_repeated_row(site: Site) -> bool:
    if not site.chip.early or not site.first.shape:
        return False
    row = _row(site.first)
    return row.repeated and row.alone and any(row.moved(start).start >= LANES for start in _lane_starts(site))


@RULES.rule("slice split", "after its broadcast is done", _WHY, _slices_repeated_row)
def _slice_after_broadcast(site: Site, x: Array) -> Array:
    return site.bind(settle(x))


def _repeated_operands(site: Site) -> list[int]:
    if not site.chip.early:
        return []
    shapes = [expanded_shape(site)] if site.name in RESHAPES else [v.shape for v in site.inputs]
    pairs = enumerate(zip(site.inputs, shapes))
    return [n for n, (v, s) in pairs if _grows_rows(s, site.out.shape) and _reshaped(v, s).start >= LANES]


@RULES.rule(ELEMENTWISE | {"broadcast_in_dim"}, "of a realigned row", _WHY, _repeated_operands)
def _broadcast_after_slice(site: Site, *args: Array) -> Array:
    late = _repeated_operands(site)
    return site.bind(*(settle(x) if n in late else x for n, x in enumerate(args)))
