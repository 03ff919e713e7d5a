"""Slices, padding, concatenation, reversal and rotation with static bounds."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.types import Array, Aval
from torch_pallas.rewrites.constants import constant
from torch_pallas.rewrites.engine import refuse
from torch_pallas.rewrites.portable import shapes
from torch_pallas.rewrites.rules import NO_RULE, Table
from torch_pallas.rewrites.tpu.chip import LANES, SUBLANES, is_word
from torch_pallas.rewrites.tpu.moves import (
    extend,
    iota,
    narrow,
    next_power,
    part,
    partner,
    powers_below,
    resized,
    rotate,
    settle,
    tile_size,
    widen,
)
from torch_pallas.rewrites.tpu.vector_layout import UNKNOWN, layout
from torch_pallas.rewrites.values import Site

RULES = Table()
EMPTY = Table()


def _is_empty(aval: Aval) -> bool:
    return 0 in getattr(aval, "shape", ()) and not hasattr(aval, "inner_aval")


@EMPTY.rule(
    None,
    "without its empty arrays",
    "Mosaic has no empty arrays",
    lambda site: (
        site.name not in ("jit", "pjit") and any(_is_empty(v.aval) for v in (*site.inputs, *site.eqn.outvars))
    ),
)
def _without_empty(site: Site, *args: Any) -> Any:
    if all(_is_empty(var.aval) for var in site.eqn.outvars):
        results = [np.zeros(var.aval.shape, var.aval.dtype) for var in site.eqn.outvars]
        return results if site.eqn.primitive.multiple_results else results[0]
    if site.name == "concatenate":
        return jnp.concatenate([x for x in args if x.size], site.params["dimension"])
    if site.name in ("pad", "reduce_sum"):
        return jnp.full(site.out.shape, args[1] if site.name == "pad" else 0, site.out.dtype)
    if site.name == "split":
        return split_as_slices(site, *args)
    raise refuse(site, "it has an array with no elements")


def split_as_slices(site: Site, x: Array) -> list[Any]:
    ends = itertools.accumulate(map(int, site.params["sizes"]), initial=0)
    return [part(x, site.params["axis"], start, stop) for start, stop in itertools.pairwise(ends)]


def _route(x: Array, axis: int, count: int, stride: int, *, spread: bool) -> Any:
    """Move `count` elements between the start of an axis and every `stride`th place, a bit at a time."""
    index = iota([size if dim == axis else 1 for dim, size in enumerate(x.shape)], axis)
    if spread:
        distance = jnp.where(index < count, index * (stride - 1), 0)
    else:
        distance = jnp.where(lax.rem(index, stride) == 0, index - lax.div(index, stride), 0)
    steps = powers_below((count - 1) * (stride - 1) + 1)
    for step in reversed(steps) if spread else steps:
        amount = step if spread else -step
        incoming = rotate(distance, amount, axis)
        arrives = (incoming & step) != 0
        x = jnp.where(arrives, rotate(x, amount, axis), x)
        distance = jnp.where(arrives, incoming, jnp.where((distance & step) != 0, 0, distance))
    return x


@RULES.rule(
    "slice",
    "as rotations and selects",
    "Mosaic slices with a stride of 1 only",
    lambda site: any(stride != 1 for stride in site.params["strides"] or ()),
)
def _strided_slice(site: Site, x: Array) -> Any:
    x = widen(x)
    for axis, (start, stride) in enumerate(zip(site.params["start_indices"], site.params["strides"])):
        count, stride = site.out.shape[axis], int(stride)
        x = part(x, axis, start, start + (count - 1) * stride + 1)
        if stride == 1 or count == 1:
            continue
        if tile_size(x.ndim, axis) == 1:
            x = lax.concatenate([part(x, axis, i * stride, i * stride + 1) for i in range(count)], axis)
        else:
            x = part(_route(x, axis, count, stride, spread=False), axis, 0, count)
    # Rotations of a ragged axis leave an offset, which `layout` would lose at the end of a branch.
    return narrow(settle(x) if site.chip.early else x, site.out.dtype)


def _pad_fails(site: Site) -> bool:
    config = site.params["padding_config"]
    if not config or any(interior for _, _, interior in config):
        return True
    if not site.chip.early:
        return False
    is_plain = len(config) > 1 and not any(layout(site.first).offsets)
    return not is_plain or any(low < 0 or high < 0 for low, high, _ in config)


@RULES.rule("pad", "as concatenations", "Mosaic lacks this kind of padding", _pad_fails)
def _pad(site: Site, x: Array, fill: Any) -> Any:
    x, fill = widen(x), widen(fill)
    for axis, config in enumerate(site.params["padding_config"]):
        low, high, interior = map(int, config)
        count = x.shape[axis]
        if interior and count > 1:
            x = _route(extend(x, axis, 0, (count - 1) * interior), axis, count, interior + 1, spread=True)
            x = jnp.where(lax.rem(iota(x.shape, axis), interior + 1) == 0, x, fill)
        x = extend(x, axis, max(low, 0), max(high, 0), fill)
        x = part(x, axis, max(-low, 0), x.shape[axis] - max(-high, 0))
    return narrow(x, site.out.dtype)


def _concatenate_fails(site: Site) -> bool:
    if not site.chip.early:
        return False
    from_end = site.out.ndim - site.params["dimension"]
    if site.out.ndim == 1:
        starts = itertools.accumulate(value.shape[0] for value in site.inputs[:-1])
        if site.rewriting or any(layout(value).offsets[0] for value in site.inputs):
            return True
        return not is_word(site.out.dtype) or any(start % (SUBLANES * LANES) >= LANES for start in starts)
    if from_end > 2:
        return False
    offsets = {layout(value).offsets[from_end - 1] or 0 for value in site.inputs}
    return len(offsets) > 1 or UNKNOWN in offsets


@RULES.rule(
    "concatenate", "of realigned parts", "this libtpu needs the parts aligned alike", _concatenate_fails
)
def _concatenate(site: Site, *parts: Any) -> Any:
    if site.out.ndim == 1:
        joined = lax.concatenate([settle(widen(x)[None]) for x in parts], 1)[0]
        return narrow(joined, site.out.dtype)
    return site.bind(*(settle(x) if any(layout(v).offsets) else x for x, v in zip(parts, site.inputs)))


@RULES.rule("rev", "as rotations and selects", NO_RULE)
def _reverse(site: Site, x: Array) -> Any:
    x = widen(x)
    for axis in site.params["dimensions"]:
        size = x.shape[axis]
        if tile_size(x.ndim, axis) == 1:
            x = lax.concatenate([part(x, axis, i, i + 1) for i in reversed(range(size))], axis)
            continue
        x = extend(x, axis, next_power(size) - size, 0)
        for distance in powers_below(size):
            x = partner(x, distance, axis)
        x = part(x, axis, 0, size)
    return narrow(x, site.out.dtype)


def _roll_fails(site: Site) -> bool:
    x, amount = site.inputs
    if site.params["stride"] is not None:
        return not is_word(x.dtype) and site.chip.early
    is_ragged = x.shape[site.params["axis"]] % tile_size(len(x.shape), site.params["axis"])
    is_traced = constant(amount) is None
    is_narrow = not is_word(x.dtype) and (site.chip.early or not site.chip.masks(x.dtype) or x.dtype == bool)
    return len(x.shape) == 1 or is_narrow or bool(is_traced and is_ragged)


@RULES.rule("roll", "on a 32-bit matrix", "Mosaic cannot rotate this shape or type", _roll_fails)
def _roll(site: Site, x: Array, amount: Any) -> Any:
    axis = site.params["axis"]
    if not is_word(x.dtype):
        return narrow(site.bind(widen(x), amount), x.dtype)
    if x.ndim == 1:
        return site.bind(x[None], amount, axis=1)[0]
    size = x.shape[axis]
    doubled = extend(lax.concatenate([x, x], axis), axis, 0, -2 * size % tile_size(x.ndim, axis))
    return part(rotate(doubled, lax.rem(amount, size), axis), axis, size, 2 * size)


def _stack_fails(site: Site) -> bool:
    is_fragile = site.chip.early or not site.chip.gathers_sublanes
    return is_fragile or not is_word(site.out.dtype)


@RULES.rule("stack", "as a concatenation", "its reshapes may need rewriting", _stack_fails)
def _stack(site: Site, *parts: Any) -> Any:
    axis = site.params["axis"]
    return lax.concatenate([jnp.reshape(x, resized(site.out.shape, axis, 1)) for x in parts], axis)


RULES.rule("unstack", "as slices", "its reshapes may need rewriting", _stack_fails)(shapes.unstack)


@RULES.rule(
    "tile",
    "as concatenations",
    "its parts may need rewriting",
    lambda s: s.chip.early or not is_word(s.out.dtype),
)
def _tile(site: Site, x: Array) -> Any:
    for axis, count in enumerate(site.params["reps"]):
        x = lax.concatenate([x] * count, axis)
    return x
