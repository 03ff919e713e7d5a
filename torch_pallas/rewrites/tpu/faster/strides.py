"""Strided slices, spaced padding and reversal in one move for each register, in place of log2(n) rotations.

x[:, 1::2]      a gather within each register, of the lanes 1, 3, 5, ...
x[1::2]         a store to scratch memory, and a load with a stride
"""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import refs
from torch_pallas._private.types import Array, Ref
from torch_pallas.ir import window
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.tpu.chip import LANES, SUBLANES
from torch_pallas.rewrites.tpu.choices import Way
from torch_pallas.rewrites.tpu.moves import extend, gather_lanes, iota, narrow, part, widen
from torch_pallas.rewrites.values import Site

RULES = Table()
_WHY = "Mosaic has no strides or reversal for values"


def _take_lanes(x: Array, count: int, source: Callable[[Array], Array]) -> Array:
    """Return `x[..., source(arange(count))]`. Where a source lies outside `x`, the result is arbitrary."""
    matrix, tiles = extend(x.reshape(-1, x.shape[-1]), 1, 0, -x.shape[-1] % LANES), []
    for start in range(0, count, LANES):
        known = np.clip(source(np.arange(start, min(start + LANES, count))), 0, x.shape[-1] - 1)  # type: ignore[arg-type]
        wanted = source(iota((1, LANES), 1) + start)
        tiles.append(gather_lanes(matrix, wanted, (np.unique(known // LANES) * LANES).tolist()))
    return part(jnp.concatenate(tiles, 1), 1, 0, count).reshape(*x.shape[:-1], count)


def _quotient(index: Array, divisor: int) -> Array:
    """Only the quotients of indices that are not negative matter."""
    if divisor.bit_count() == 1:
        return index >> divisor.bit_length() - 1
    return index // divisor if isinstance(index, np.ndarray) else lax.div(index, np.int32(divisor))


def _on_stride(shape: tuple[int, ...], axis: int, start: int, count: int, stride: int) -> Array:
    """The mask of `count` places that lie `stride` apart."""
    offset = iota([size if dim == axis % len(shape) else 1 for dim, size in enumerate(shape)], axis) - start
    place = jnp.clip(_quotient(offset, stride), 0, count - 1)
    return jnp.broadcast_to(offset - place * stride, shape) == 0


def _gathers_lanes(site: Site) -> bool:
    return site.chip.generation >= 4 and site.chip.choices.take(Way.LANE_GATHERS)


def _strides(site: Site) -> list[int]:
    strides = site.params["strides"] or [1] * site.out.ndim
    return [1, 1, *(int(stride) if size > 1 else 1 for stride, size in zip(strides, site.out.shape))]


def _slice_but(site: Site, x: Array, axis: int) -> Array:
    """Apply the slice along every other axis."""
    bounds = [list(site.params[key]) for key in ("start_indices", "limit_indices", "strides")]
    for values, whole in zip(bounds, (0, x.shape[axis], 1)):
        values[axis] = whole
    return x if bounds == [[0] * x.ndim, list(x.shape), [1] * x.ndim] else lax.slice(x, *bounds)


@RULES.rule(
    "slice", "as gathers of lanes", _WHY, lambda site: _strides(site)[-1] > 1 and _gathers_lanes(site)
)
def _slice_lanes(site: Site, x: Array) -> Array:
    start, stride = int(site.params["start_indices"][-1]), _strides(site)[-1]
    taken = _take_lanes(
        widen(_slice_but(site, x, -1)), site.out.shape[-1], lambda lane: start + lane * stride
    )
    return narrow(taken, x.dtype)


def _spacing(site: Site, axis: int) -> tuple[int, int]:
    """The first place and the stride of the elements that a `pad` spreads along an axis."""
    if len(site.first.shape) < -axis or site.first.shape[axis] < 2:
        return 0, 1
    low, _, interior = map(int, site.params["padding_config"][axis])
    return low, interior + 1


def _pad_but(site: Site, x: Array, fill: Array, axis: int) -> Array:
    config = list(site.params["padding_config"])
    config[axis] = (0, 0, 0)
    return lax.pad(x, fill, config) if np.any(config) else x


@RULES.rule(
    "pad", "as gathers of lanes", _WHY, lambda site: _spacing(site, -1)[1] > 1 and _gathers_lanes(site)
)
def _pad_lanes(site: Site, x: Array, fill: Array) -> Array:
    (start, stride), count = _spacing(site, -1), x.shape[-1]
    x = widen(_pad_but(site, x, fill, -1))
    spread = _take_lanes(x, site.out.shape[-1], lambda lane: _quotient(lane - start, stride))
    return narrow(
        jnp.where(_on_stride(spread.shape, -1, start, count, stride), spread, widen(fill)), site.out.dtype
    )


def _reverses_lanes(site: Site) -> bool:
    return site.out.ndim - 1 in site.params["dimensions"] and site.out.shape[-1] > 2 and _gathers_lanes(site)


@RULES.rule("rev", "as gathers of lanes", _WHY, _reverses_lanes)
def _reverse_lanes(site: Site, x: Array) -> Array:
    others, last = [axis for axis in site.params["dimensions"] if axis != x.ndim - 1], x.shape[-1] - 1
    turned = _take_lanes(widen(lax.rev(x, others) if others else x), last + 1, lambda lane: last - lane)
    return narrow(turned, x.dtype)


def _by_columns(x: Array, height: int, move: Callable[[Ref, Array], Array]) -> Array:
    """Pass each 128 columns of a matrix through scratch memory, since only rows of that length take a stride."""
    padded = extend(x, 1, 0, -x.shape[1] % LANES)

    def through(*scratch: Ref) -> Array:
        columns = [move(ref, part(padded, 1, n * LANES, (n + 1) * LANES)) for n, ref in enumerate(scratch)]
        return jnp.concatenate(columns, 1)

    buffer = pltpu.VMEM((math.ceil(height / SUBLANES) * SUBLANES, LANES), x.dtype)
    return part(pl.run_scoped(through, *[buffer] * (padded.shape[1] // LANES)), 1, 0, x.shape[1])


def _strides_rows(site: Site) -> bool:
    return site.out.ndim == 2 and site.chip.choices.take(Way.STRIDED_ROWS)


@RULES.rule("slice", "as strided loads", _WHY, lambda site: _strides(site)[-2] > 1 and _strides_rows(site))
def _slice_rows(site: Site, x: Array) -> Array:
    def move(ref: Ref, columns: Array) -> Array:
        ref[: len(x)] = columns
        return ref[pl.ds(int(site.params["start_indices"][0]), site.out.shape[0], _strides(site)[-2]), :]

    return narrow(_by_columns(widen(_slice_but(site, x, 0)), len(x), move), x.dtype)


def _spaces_rows(site: Site) -> bool:
    return _spacing(site, -2)[1] > 1 and min(site.params["padding_config"][-2]) >= 0 and _strides_rows(site)


@RULES.rule("pad", "as strided stores", _WHY, _spaces_rows)
def _pad_rows(site: Site, x: Array, fill: Array) -> Array:
    (start, stride), height = _spacing(site, -2), site.out.shape[0]

    def move(ref: Ref, columns: Array) -> Array:
        ref[...] = jnp.full(ref.shape, widen(fill))
        ref[pl.ds(start, len(x), stride), :] = columns
        return ref[:height]

    return narrow(_by_columns(widen(_pad_but(site, x, fill, 0)), height, move), x.dtype)


def _spaces_lanes(site: Site) -> bool:
    transforms = refs.transforms_of(site.eqn)
    if not transforms or not window.is_plain(transforms[-1]) or not transforms[-1].indices:
        return False
    lanes = transforms[-1].indices[-1]
    is_fixed = isinstance(lanes, pl.Slice) and isinstance(lanes.start, int) and isinstance(lanes.size, int)
    return is_fixed and lanes.stride > 1 and lanes.size > 1 and lanes.start >= 0 and _gathers_lanes(site)


@RULES.rule("get swap", "of whole rows", "Mosaic has no strides along lanes", _spaces_lanes)
def _access_lanes(site: Site, *args: Array) -> Array:
    access = refs.decode_access(site.eqn, args)
    *views, last = access.transforms
    lanes, width = last.indices[-1], last.shape[-1]
    whole = dataclasses.replace(last, indices=(*last.indices[:-1], pl.Slice(0, width)))
    rows = refs.view(access.ref, (*views, whole))
    old = rows[...]
    if access.value is not None:
        spread = _take_lanes(
            widen(access.value), width, lambda lane: _quotient(lane - lanes.start, lanes.stride)
        )
        chosen = _on_stride(old.shape, -1, lanes.start, lanes.size, lanes.stride)
        rows[...] = narrow(jnp.where(chosen, spread, widen(old)), old.dtype)
    return lax.slice_in_dim(
        old, lanes.start, lanes.start + (lanes.size - 1) * lanes.stride + 1, lanes.stride, -1
    )
