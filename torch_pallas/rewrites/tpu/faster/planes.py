"""Keep an array with a short last axis as one plane for each index of that axis, since it would waste the lanes.

    pairs = x.reshape(rows, 64, 2)                          its planes are x[:, 0::2] and x[:, 1::2]
    (pairs[..., ::-1] * c[..., None]).reshape(rows, 128)    interleave(x[:, 1::2] * c, x[:, 0::2] * c)

The rules apply where that axis ends, and look back through the operations that had it. Those are then dead code.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.ir.traits import ELEMENTWISE
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.tpu.arithmetic.reductions import COMBINERS
from torch_pallas.rewrites.tpu.choices import Way
from torch_pallas.rewrites.tpu.movement.interleaving import MOST_PLANES, interleave, origin
from torch_pallas.rewrites.tpu.movement.slices import split_as_slices
from torch_pallas.rewrites.tpu.moves import narrow, widen
from torch_pallas.rewrites.values import Site, Tracked

RULES = Table()
Plane = Callable[[], Array]  # computes one, from the arrays that the rewritten body already has
_WHY = "a short last axis wastes the lanes"
_DEEPEST = 10


def _plane(value: Tracked, index: int, depth: int = _DEEPEST) -> Plane | None:
    """Return a function that computes `value[..., index]` without building the short last axis, or None."""
    if not value.shape:
        return lambda: value.typed_array
    (*outer, count), source = value.shape, origin(value)
    last = source.shape[-1] if source.shape else 1
    if outer and outer[-1] > 1 and last == outer[-1] * count:
        return lambda: lax.slice_in_dim(source.array, index, None, count, -1).reshape(outer)
    # A result of `split` does not record its position, so look at the slice that replaced it.
    site = value.maker if value.meaning and value.meaning.name == "split" else value.meaning
    return _through(site, index, depth - 1) if site is not None and depth else None


def _through(site: Site, index: int, depth: int) -> Plane | None:
    if len(site.eqn.outvars) != 1:
        return None
    name, params, outer = site.name, site.params, site.out.shape[:-1]
    if name in ELEMENTWISE and all(len(value.shape) in (0, site.out.ndim) for value in site.inputs):
        operands = [_plane(value, index * (value.shape[-1:] != (1,)), depth) for value in site.inputs]
        found = [operand for operand in operands if operand]
        return (lambda: site.bind(*(operand() for operand in found))) if found == operands else None
    if name == "broadcast_in_dim":
        axes = tuple(params["broadcast_dimensions"])
        if len(outer) not in axes:
            return lambda: lax.broadcast_in_dim(site.first.typed_array, outer, axes)
        inner = _plane(site.first, index * (site.first.shape[-1] > 1), depth)
        return inner and (lambda: lax.broadcast_in_dim(inner(), outer, axes[:-1]))
    if name == "stack" and params["axis"] == len(outer):
        return lambda: site.inputs[index].array
    if name == "concatenate" and params["dimension"] == len(outer):
        pieces = [(value, own) for value in site.inputs for own in range(value.shape[-1])]
        return _plane(*pieces[index], depth)
    if name not in ("slice", "rev", "pad") or site.first.shape[:-1] != outer:
        return None
    if name == "slice":
        return _plane(site.first, params["start_indices"][-1] + index * (params["strides"] or [1])[-1], depth)
    if name == "rev":
        is_last = tuple(params["dimensions"]) == (len(outer),)
        return _plane(site.first, site.out.shape[-1] - 1 - index, depth) if is_last else None
    *others, (low, _, interior) = params["padding_config"]
    if interior or np.any(others):
        return None
    if 0 <= index - low < site.first.shape[-1]:
        return _plane(site.first, index - low, depth)
    return lambda: jnp.full(outer, site.inputs[1].typed_array, site.out.dtype)


def _planes(site: Site) -> list[Plane]:
    """Return every plane of the first operand, or an empty list if some plane cannot be computed directly."""
    shape = site.first.shape
    if len(shape) < 2 or not 1 <= shape[-1] <= MOST_PLANES or shape[-2] <= MOST_PLANES:
        return []
    planes = [plane for index in range(shape[-1]) if (plane := _plane(site.first, index))]
    return planes if len(planes) == shape[-1] else []


def _is_taken(site: Site) -> bool:
    return bool(_planes(site)) and site.chip.choices.take(Way.LANE_GATHERS)


def _merges(site: Site) -> bool:
    old, new = site.first.shape, site.out.shape
    if (
        len(old) < 2
        or new[-1:] != (old[-2] * old[-1],)
        or (site.name == "reshape" and site.params["dimensions"])
    ):
        return False
    # Mosaic merges reshapes that only add and drop the axis.
    return origin(site.first).shape[-1:] != new[-1:] and _is_taken(site)


@RULES.rule("reshape squeeze", "from its planes", _WHY, _merges)
def _merge(site: Site, x: Array) -> Array:
    planes = [plane() for plane in _planes(site)]
    merged = (
        planes[0] if len(planes) == 1 else narrow(interleave([widen(plane) for plane in planes]), x.dtype)
    )
    return merged.reshape(site.out.shape)


def _pools(site: Site) -> bool:
    is_last = tuple(site.params["axes"]) == (len(site.first.shape) - 1,)
    return is_last and site.first.dtype != jnp.bool_ and _is_taken(site)


@RULES.rule("reduce_sum reduce_max reduce_min", "of its planes", _WHY, _pools)
def _pool(site: Site, x: Array) -> Array:
    combine = COMBINERS[site.name.removeprefix("reduce_")]
    return narrow(functools.reduce(combine, (widen(plane()) for plane in _planes(site))), site.out.dtype)


def _cuts(site: Site) -> bool:
    return site.params["axis"] == len(site.first.shape) - 1 and _is_taken(site)


@RULES.rule("split unstack", "as slices", _WHY, _cuts)
def _cut(site: Site, x: Array) -> list[Array]:
    if site.name == "unstack":
        return [plane() for plane in _planes(site)]
    return split_as_slices(site, x)
