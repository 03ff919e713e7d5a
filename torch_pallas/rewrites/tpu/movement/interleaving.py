"""Lanes that interleave, as in rotary embeddings and block scales, written without the short last axis.

An array whose last axis has length 2 fills a sixty-fourth of each vector register, so it is best not made.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.tpu.moves import iota, narrow, part, powers_below, rotate, widen
from torch_pallas.rewrites.tpu.vector_layout import only_reshapes
from torch_pallas.rewrites.values import Site, Tracked

RULES = Table()
MOST_PLANES = 4
_MOST_COLUMNS = 16
_ROWS_THAT_FILL_VMEM = 2**14


def _spaced(x: Array, first: int, stride: int) -> Any:
    config = [(0, 0, 0)] * (x.ndim - 1) + [(first, stride - 1 - first, stride - 1)]
    return lax.pad(x, jnp.zeros((), x.dtype), config)


def interleave(planes: Sequence[Any]) -> Any:
    """Like `jnp.stack(planes, -1)` with its last two axes merged."""
    result = _spaced(planes[0], 0, len(planes))
    turn = lax.rem(iota(result.shape, -1), len(planes))
    for i, plane in enumerate(planes[1:], 1):
        result = jnp.where(turn == i, _spaced(plane, i, len(planes)), result)
    return result


def _repeat(x: Any, count: int) -> Any:
    if x.shape[-1] <= _MOST_COLUMNS:
        columns = [part(x, -1, i, i + 1) for i in range(x.shape[-1])]
        return jnp.concatenate([jnp.broadcast_to(c, (*x.shape[:-1], count)) for c in columns], -1)
    x = _spaced(x, 0, count)
    turn = lax.rem(iota(x.shape, -1), count)
    for step in powers_below(count):
        x = jnp.where(turn >= step, rotate(x, step, -1), x)
    return x


def origin(value: Tracked) -> Tracked:
    """Return what `value` was written as a reshape of."""
    while value.meaning is not None and only_reshapes(value.meaning):
        value = value.meaning.first
    return value


def _merged(site: Site) -> Site | None:
    """Return the stack or broadcast along the last axis that this reshape merges with the axis before it."""
    if not site.first.shape or not site.out.shape:
        return None
    value = origin(site.first)
    made, outer, count = value.meaning, value.shape[:-1], value.shape[-1]
    if made is None or not outer or site.out.shape[-1] != outer[-1] * count or 1 in (count, outer[-1]):
        return None
    if made.name in ("stack", "concatenate"):
        is_last = made.params.get("dimension", made.params.get("axis")) == len(outer)
        return made if is_last and len(made.inputs) == count <= MOST_PLANES else None
    if made.name != "broadcast_in_dim" or made.first.shape not in (outer, (*outer, 1)):
        return None
    return (
        made if tuple(made.params["broadcast_dimensions"][: len(outer)]) == tuple(range(len(outer))) else None
    )


def _should_merge(site: Site) -> bool:
    made = _merged(site)
    return made is not None and (site.rewriting or math.prod(made.out.shape[:-1]) >= _ROWS_THAT_FILL_VMEM)


@RULES.rule("reshape", "as rotations and selects", "its operand would fill VMEM with padding", _should_merge)
def _merge(site: Site, x: Array) -> Any:
    made = _merged(site)
    assert made is not None
    *outer, count = made.out.shape
    planes = [widen(origin(plane).array).reshape(outer) for plane in made.inputs]
    merged = _repeat(planes[0], count) if made.name == "broadcast_in_dim" else interleave(planes)
    return narrow(merged.reshape(site.out.shape), x.dtype)


def _picks_a_plane(site: Site) -> bool:
    """Whether this drops the last axis of `x.reshape(..., n, k)[..., i:i + 1]`."""
    picking = site.first.meaning
    if picking is None or picking.name != "slice" or site.out.shape != site.first.shape[:-1]:
        return False
    split, before = picking.first, origin(picking.first).shape
    if not site.rewriting or split.shape[:-1] != site.out.shape or len(split.shape) < 2:
        return False
    return 1 not in split.shape[-2:] and before[-1] == split.shape[-2] * split.shape[-1]


@RULES.rule(
    "reshape squeeze", "as a strided slice", "the reshape before it is then not needed", _picks_a_plane
)
def _plane(site: Site, x: Array) -> Any:
    picking = site.first.meaning
    assert picking is not None
    whole, first = origin(picking.first).array, picking.params["start_indices"][-1]
    return lax.slice_in_dim(whole, first, None, picking.first.shape[-1], whole.ndim - 1).reshape(
        site.out.shape
    )
