"""Reductions and cumulative operations. Each moves data by selects, so a NaN reaches only its own results."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from torch_pallas._private.types import Array
from torch_pallas.ir.interpret import lifted
from torch_pallas.ir.traits import COMBINES, REDUCTIONS
from torch_pallas.rewrites.rules import NO_RULE, Table
from torch_pallas.rewrites.tpu.arithmetic.dtypes import SIGN
from torch_pallas.rewrites.tpu.chip import is_float, is_packed, is_unsigned, lacks_rule
from torch_pallas.rewrites.tpu.moves import iota, narrow, part, powers_below, rotate, settle, widen
from torch_pallas.rewrites.tpu.vector_layout import Form, layout, source
from torch_pallas.rewrites.values import Site

RULES = Table()

COMBINERS = {name.removeprefix("reduce_"): COMBINES[combine].join for name, combine in REDUCTIONS.items()}
COMBINERS["logsumexp"] = jnp.logaddexp


@RULES.rule("cumsum cumprod cummax cummin cumlogsumexp", "as log2(n) shifts", NO_RULE)
def _cumulative(site: Site, x: Array) -> Any:
    combine, axis = COMBINERS[site.name.removeprefix("cum")], site.params["axis"]
    x, size, index = widen(x), x.shape[axis], iota(x.shape, axis)
    for step in powers_below(size):
        inside, amount = (index < size - step, -step) if site.params["reverse"] else (index >= step, step)
        x = jnp.where(inside, combine(rotate(x, amount, axis), x), x)
    return narrow(x, site.out.dtype)


def _halve(arrays: Sequence[Any], axis: int, combine: Callable[..., Sequence[Any]]) -> Sequence[Any]:
    """Reduce `axis` to length 1 by combining halves. `combine` takes one half's arrays, then the other's."""
    spare: list[Sequence[Any]] = []
    while (size := arrays[0].shape[axis]) > 1:
        half = size // 2
        if size % 2:
            spare.append([part(x, axis, size - 1, size) for x in arrays])
        arrays = combine(*(part(x, axis, start, start + half) for start in (0, half) for x in arrays))
    for rest in spare:
        arrays = combine(*arrays, *rest)
    return arrays


def _matrix(x: Array, axes: Sequence[int]) -> tuple[Any, list[int]]:
    return (x, sorted(axes)) if x.ndim > 1 else (x[None], [axis + 1 for axis in axes])


@RULES.rule(REDUCTIONS, "left out", "it reduces no axis", lambda site: not site.params["axes"])
def _over_nothing(site: Site, x: Array) -> Any:
    return x


def _hides_a_reshape(site: Site) -> bool:
    shape = site.first.shape
    drops_ones = all(shape[axis] == 1 for axis in site.params["axes"])
    return drops_ones and source(site.first).shape[-1] != shape[-1] > 1


@RULES.rule(REDUCTIONS, "as a reshape", "libtpu would merge it with the reshape before it", _hides_a_reshape)
def _over_ones(site: Site, x: Array) -> Any:
    return x.reshape(site.out.shape)


def _mask_fails(site: Site) -> bool:
    return site.name in ("reduce_max", "reduce_min") or _layout_fails(site)


def _type_fails(site: Site) -> bool:
    dtype = site.first.dtype
    if dtype == jnp.bfloat16:
        is_plain = None not in layout(site.first).offsets and 1 not in site.first.shape[-2:]
        return not site.out.shape or not is_plain or lacks_rule(site) or _layout_fails(site)
    return is_packed(dtype) or is_unsigned(dtype) or (dtype == jnp.bool_ and _mask_fails(site))


@RULES.rule(REDUCTIONS, "in 32 bits", "Mosaic lacks it for this type", _type_fails)
def _wide_reduction(site: Site, x: Array) -> Any:
    axes = site.params["axes"]
    if x.dtype == jnp.bool_ and site.name != "reduce_xor":
        return (jnp.max if site.name in ("reduce_or", "reduce_max") else jnp.min)(
            jnp.where(x, 1.0, 0.0), axes
        ) > 0
    if x.dtype != jnp.uint32:
        return narrow(site.bind(widen(x)), x.dtype)
    flip = SIGN if site.name in ("reduce_max", "reduce_min") else 0
    return (site.bind(x.astype(jnp.int32) ^ flip) ^ flip).astype(jnp.uint32)


def _needs_halving(site: Site) -> bool:
    dtype = site.first.dtype
    if lacks_rule(site) or (site.name in ("reduce_and", "reduce_or") and dtype != jnp.bool_):
        return True
    return site.chip.early and dtype == jnp.int32 and len(site.first.shape) - 1 in site.params["axes"]


@RULES.rule(REDUCTIONS, "as log2(n) halvings", "Mosaic lacks this reduction", _needs_halving)
def _by_halving(site: Site, x: Array) -> Any:
    combine = COMBINERS[site.name.removeprefix("reduce_")]
    x, axes = _matrix(widen(x), site.params["axes"])
    for axis in axes:
        (x,) = _halve([x], axis, lambda a, b: [combine(a, b)])
    return narrow(settle(x).reshape(site.out.shape), site.out.dtype)


@RULES.rule("reduce", "as log2(n) halvings", NO_RULE)
def _general_reduction(site: Site, *args: Any) -> list[Any]:
    count = len(args) // 2
    arrays, (_, axes) = [_matrix(x, ())[0] for x in args[:count]], _matrix(args[0], site.params["dimensions"])
    combine = lifted(site.params["jaxpr"], arrays[0].ndim)
    for axis in axes:
        arrays = list(_halve(arrays, axis, combine))
    results = combine(*(jnp.full(arrays[0].shape, start) for start in args[count:]), *arrays)
    return [settle(x).reshape(site.out.shape) for x in results]


def _layout_fails(site: Site) -> bool:
    rank, axes, chip = len(site.first.shape), site.params["axes"], site.chip
    if rank < 2 or (chip.gathers_sublanes and not chip.early):
        return False
    is_row = layout(site.first).form is not Form.MATRIX
    return is_row or ({rank - 2, rank - 1} <= set(axes) and bool(site.out.shape))


@RULES.rule(REDUCTIONS, "an axis at a time", "libtpu cannot reduce these axes of this layout", _layout_fails)
def _by_axis(site: Site, x: Array) -> Any:
    for axis in sorted(site.params["axes"]):
        x = jnp.expand_dims(site.bind(settle(x), axes=(axis,)), axis)
    return settle(x).reshape(site.out.shape)


@RULES.rule("argmax argmin", "as two reductions", "Mosaic's own, where it has one, breaks ties differently")
def _arg_extreme(site: Site, x: Array) -> Any:
    x, (axis,) = _matrix(widen(x), site.params["axes"])
    size = x.shape[axis]
    extreme = (jnp.max if site.name == "argmax" else jnp.min)(x, axis, keepdims=True)
    index = iota(x.shape, axis).astype(jnp.float32 if size <= 2**24 else jnp.int32)
    rank = jnp.where(x == extreme, index, size)
    if is_float(x.dtype):
        rank = jnp.where(x == x, rank, index - size)  # The first NaN wins.
    first = jnp.min(rank, axis, keepdims=True).astype(jnp.int32)
    return jnp.where(first < 0, first + size, first).reshape(site.out.shape).astype(site.out.dtype)
