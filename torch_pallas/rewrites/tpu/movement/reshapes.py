"""Reshapes that move elements between sublanes and lanes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.ir.traits import RESHAPES
from torch_pallas.rewrites.portable.shapes import permuted_reshape
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.tpu.chip import LANES, SUBLANES, Chip
from torch_pallas.rewrites.tpu.movement import interleaving
from torch_pallas.rewrites.tpu.moves import (
    lay_flat,
    narrow,
    next_power,
    part,
    settle,
    swap_minor,
    widen,
)
from torch_pallas.rewrites.tpu.vector_layout import (
    Form,
    Shape,
    expanded_shape,
    forms,
    layout,
    only_reshapes,
    source,
)
from torch_pallas.rewrites.values import Site, Tracked

RULES = Table()
_MOST_PIECES = 16


def is_free_reshape(value: Tracked, shape: Shape) -> bool:
    """Whether the reshape leaves every element where it is in its register."""
    value = source(value)
    return layout(value).form.sides(value.shape) in [form.sides(shape) for form in forms(shape)]


def _moves_across_lanes(old: Shape, new: Shape, chip: Chip) -> bool:
    """Whether Mosaic can give a matrix another number of lanes."""
    before, after = old[-1], new[-1]
    if after == 1 and new[-2:-1] == (before,):
        return True
    if before % LANES == 0 and after % LANES == 0:
        if len(old) > 1 and len(new) > 1:
            return True
        width = min(before, after)
        if chip.early:
            return width == LANES and math.prod(old) % (SUBLANES * LANES) == 0
        return width == next_power(width)
    if chip.early:
        return False
    splits = len(new) > 2 and new[-2] * after == before
    merges = len(old) > 2 and old[-2] * before == after
    is_small = max(before, after) <= LANES and max(before, after) % min(before, after) == 0
    return is_small or merges or (splits and chip.gathers_sublanes)


def reshape_fails(value: Tracked, shape: Shape, chip: Chip) -> bool:
    value = source(value)
    if not value.shape or not shape or is_free_reshape(value, shape):
        return False
    old = layout(value)
    rows, lanes = old.form.sides(value.shape)
    kept = [form.sides(shape)[0] for form in forms(shape) if form.sides(shape)[1] == lanes]
    if kept:
        is_aligned = rows % SUBLANES == 0 and kept[0] % SUBLANES == 0
        return chip.early and not is_aligned and old.offsets[1] is None and not old.is_splat
    if old.form is Form.COLUMN and (chip.early or not chip.gathers_sublanes):
        return True
    if chip.early and old.form is Form.ROW and len(value.shape) > 1 and shape[-1] != 1:
        return True
    return not _moves_across_lanes(value.shape, shape, chip)


def _split_lanes(x: Array, count: int) -> Any:
    """[rows, count * width] to [rows, count, width]."""
    rows, width = x.shape[0], x.shape[1] // count
    if count == 1 or width == 1:
        return x.reshape(rows, count, width)
    if count <= _MOST_PIECES or width >= LANES // 4:
        pieces = [settle(part(x, 1, i * width, (i + 1) * width)) for i in range(count)]
        if rows == 1:
            return lax.concatenate(pieces, 0).reshape(1, count, width)
        return lax.concatenate([piece[None] for piece in pieces], 0).transpose(1, 0, 2)
    if width <= interleaving.MOST_PLANES:
        planes = [lax.slice_in_dim(x, i, None, width, 1)[None] for i in range(width)]
        return swap_minor(lax.concatenate(planes, 0).transpose(1, 0, 2))
    return swap_minor(swap_minor(x).reshape(count, width, rows)).transpose(1, 0, 2)


def _merge_lanes(x: Array) -> Any:
    """[rows, count, width] to [rows, count * width]."""
    rows, count, width = x.shape
    if count == 1 or width == 1:
        return (x if count == 1 else swap_minor(x)).reshape(rows, count * width)
    if count <= _MOST_PIECES or width >= LANES // 4:
        if rows == 1:
            return lax.concatenate([settle(part(x[0], 0, i, i + 1)) for i in range(count)], 1)
        slabs = x.transpose(1, 0, 2)
        return lax.concatenate([slabs[i] for i in range(count)], 1)
    if width <= interleaving.MOST_PLANES:
        planes = swap_minor(x).transpose(1, 0, 2)
        return interleaving.interleave([planes[i] for i in range(width)])
    return swap_minor(swap_minor(x.transpose(1, 0, 2)).reshape(count * width, rows))


def _change_lanes(x: Array, shape: Shape, chip: Chip, step: Callable[[Any], Any]) -> Any:
    is_native = x.shape[-1] == shape[-1] or _moves_across_lanes(x.shape, shape, chip)
    return settle(x.reshape(shape) if is_native else step(x))


def _reshape(value: Tracked, shape: Shape, chip: Chip) -> Any:
    x, is_column = widen(value.array), layout(value).form is Form.COLUMN
    if is_column:
        x = x.reshape(*x.shape, 1) if 1 in (shape[-1], x.shape[-1]) else lay_flat(x)
    x = settle(x if x.ndim > 1 else x[None])
    before, after = x.shape[-1], shape[-1]
    width = math.gcd(before, after)
    if before != after and width % LANES == 0:
        x = settle(x.reshape(-1, after))
    elif before != after:
        split = functools.partial(_split_lanes, count=before // width)
        x = _change_lanes(
            settle(x.reshape(-1, before)), (x.size // before, before // width, width), chip, split
        )
        x = _change_lanes(
            settle(x.reshape(-1, after // width, width)), (x.size // after, after), chip, _merge_lanes
        )
    return narrow(x.reshape(shape), value.dtype)


RULES.rule("reshape", "as a transpose and a reshape", "Mosaic lacks it", lambda s: s.params["dimensions"])(
    permuted_reshape
)


@RULES.rule("reshape", "left out", "Mosaic lacks it", lambda s: not s.first.shape and not s.out.shape)
def _scalar_reshape(site: Site, x: Array) -> Any:
    return x


def _follows_rewrite(site: Site) -> bool:
    written = site.first.meaning
    reshapes = expanded_shape(site) not in ((), site.first.shape)
    return reshapes and written is not site.first.maker and only_reshapes(written)


@RULES.rule(RESHAPES, "from its source", "two reshapes in a row need one rewrite or none", _follows_rewrite)
def _second_reshape(site: Site, x: Array) -> Any:
    assert site.first.meaning is not None
    return jnp.broadcast_to(site.first.meaning.first.array.reshape(expanded_shape(site)), site.out.shape)


@RULES.rule(
    RESHAPES,
    "as slices and transposes",
    "Mosaic cannot move elements between sublanes and lanes that way",
    lambda site: reshape_fails(site.first, expanded_shape(site), site.chip),
)
def _general_reshape(site: Site, x: Array) -> Any:
    return jnp.broadcast_to(_reshape(source(site.first), expanded_shape(site), site.chip), site.out.shape)
