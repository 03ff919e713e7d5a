"""Transposes and broadcasts that early libtpu releases lack."""

from typing import Any

import jax.numpy as jnp

from torch_pallas._private.types import Array
from torch_pallas.ir.traits import ELEMENTWISE
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.tpu.chip import SUBLANES
from torch_pallas.rewrites.tpu.moves import extend, narrow, part, settle, swap_minor, widen
from torch_pallas.rewrites.tpu.vector_layout import Form, Shape, expanded_shape, layout, reshaped
from torch_pallas.rewrites.values import Site, Tracked

RULES = Table()


def _spreads_both_ways(value: Tracked, before: Shape, after: Shape) -> bool:
    if len(after) < 2 or not value.shape or before[-2:] != (1, 1) or 1 in after[-2:]:
        return False
    return None not in reshaped(value, before).offsets


def _spread(x: Array, shape: Shape) -> Any:
    row = jnp.broadcast_to(settle(widen(x)), (*x.shape[:-1], shape[-1]))
    return narrow(jnp.broadcast_to(settle(row), shape), x.dtype)


def _needs_two_steps(site: Site) -> bool:
    if not site.chip.early:
        return False
    if site.name == "broadcast_in_dim":
        return _spreads_both_ways(site.first, expanded_shape(site), site.out.shape)
    return any(_spreads_both_ways(value, value.shape, site.out.shape) for value in site.inputs)


@RULES.rule(
    ELEMENTWISE | {"broadcast_in_dim"},
    "with a broadcast in two steps",
    "this libtpu cannot broadcast over sublanes and lanes at once",
    _needs_two_steps,
)
def _two_step_broadcast(site: Site, *args: Any) -> Any:
    shape = site.out.shape
    if site.name == "broadcast_in_dim":
        return _spread(args[0].reshape(expanded_shape(site)), shape)
    return site.bind(*(_spread(x, shape) if x.shape[-2:] == (1, 1) else x for x in args))


@RULES.rule(
    "transpose",
    "of a realigned value",
    "this libtpu transposes only matrices",
    lambda site: site.chip.early and site.out.ndim > 1 and layout(site.first).form is not Form.MATRIX,
)
def _realigned_transpose(site: Site, x: Array) -> Any:
    return site.bind(settle(x))


def _transpose_fails(site: Site) -> bool:
    order, shape = tuple(site.params["permutation"]), site.first.shape
    rank = len(shape)
    if not site.chip.early or rank < 3 or set(order[-2:]) == {rank - 2, rank - 1}:
        return False
    return order != (1, 0, 2) or bool(shape[0] % SUBLANES or shape[1] % SUBLANES)


def _swap_major(x: Array) -> Any:
    """Swap the second and third axes from the end."""
    *outer, first, second, lanes = x.shape
    if 1 in (first, second):
        return settle(x.reshape(*outer, second, first, lanes))
    x = extend(extend(settle(x), -3, 0, -first % SUBLANES), -2, 0, -second % SUBLANES)
    swapped = x.reshape(-1, *x.shape[-2:]).transpose(1, 0, 2)
    swapped = jnp.moveaxis(swapped.reshape(-1, *x.shape[:-2], lanes), 0, -3)
    return part(part(swapped, -3, 0, second), -2, 0, first)


@RULES.rule(
    "transpose", "as swaps of neighbouring axes", "this libtpu lacks the permutation", _transpose_fails
)
def _transpose(site: Site, x: Array) -> Any:
    wanted, now = list(site.params["permutation"]), list(range(x.ndim))

    def to_sublanes(x: Array, axis: int) -> Any:
        if now[-2] == axis:
            return x
        x = jnp.moveaxis(x, now.index(axis), -3)
        now.remove(axis)
        now.insert(-1, axis)
        return _swap_major(x)

    x = widen(x)
    if now[-1] != wanted[-1]:
        x = swap_minor(to_sublanes(x, wanted[-1]))
        now[-2:] = now[-1], now[-2]
    x = to_sublanes(x, wanted[-2])
    return narrow(x.transpose([now.index(axis) for axis in wanted]), site.out.dtype)
