"""Faster scans and sorts. Along the lanes, each round rotates every vector register.

Along the rows, most rounds only combine whole registers, which saves more than two transposes cost.
"""

import jax.numpy as jnp
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.ir.traits import ALONG, SCANS
from torch_pallas.rewrites.rules import NO_RULE, Table
from torch_pallas.rewrites.tpu.arithmetic.sorting import LARGEST, from_key, key_of
from torch_pallas.rewrites.tpu.chip import is_float
from torch_pallas.rewrites.tpu.choices import Way
from torch_pallas.rewrites.tpu.moves import (
    extend,
    iota,
    narrow,
    next_power,
    part,
    partner,
    powers_below,
    tile_size,
    widen,
)
from torch_pallas.rewrites.values import Site

RULES = Table()


def _runs_along_lanes(site: Site) -> bool:
    # XLA's CPU back end takes minutes over a transposed network that moves positions, so it could not be simulated.
    if site.name == "sort" and not _has_one_operand(site):
        return False
    is_wide_matrix = site.out.ndim == 2 and site.out.shape[0] > 1 and site.params[ALONG[site.name]] == 1
    return is_wide_matrix and site.chip.choices.take(Way.DOWN_ROWS)


@RULES.rule([*SCANS, "sort"], "on its transpose", NO_RULE, _runs_along_lanes)
def _down_rows(site: Site, *arrays: Array) -> Array | list[Array]:
    turned = site.bind(*(widen(x).T for x in arrays), **{ALONG[site.name]: 0})
    if site.name == "sort":
        return [narrow(result.T, x.dtype) for result, x in zip(turned, arrays)]
    return narrow(turned.T, site.out.dtype)


def _has_one_operand(site: Site) -> bool:
    has_room = site.out.shape[site.params["dimension"]] < 2**21  # for the keys of its zeros
    return len(site.inputs) == 1 and has_room and site.chip.choices.take(Way.KEYS_ALONE)


@RULES.rule("sort", "as a bitonic network of minima and maxima", NO_RULE, _has_one_operand)
def _sort_keys(site: Site, x: Array) -> list[Array]:
    """Sort a single operand without its positions. Equal keys are identical, so stability does not matter."""
    axis, size, wide = site.params["dimension"], x.shape[site.params["dimension"]], widen(x)
    keys = _with_zeros_in_order(wide, axis) if is_float(x.dtype) else key_of(wide)
    keys = extend(keys, axis, 0, next_power(size) - size, LARGEST)
    index = iota([n if dim == axis else 1 for dim, n in enumerate(keys.shape)], axis)
    flipped: Array | int = 0
    for half in powers_below(size):
        # A run that must descend is complemented, so that every exchange puts the smaller key first.
        descends = -((index >> half.bit_length()) & 1)
        keys, flipped = keys ^ (descends ^ flipped), descends
        for distance in reversed(powers_below(2 * half)):
            keys = _exchanged(keys, distance, axis)
    keys = part(keys, axis, 0, size)
    if is_float(x.dtype):
        keys = jnp.where(keys < 0, keys, jnp.where(keys < 2 * size, -(keys & 1), keys - 2 * size))
    return [from_key(keys, x.dtype)]


def _with_zeros_in_order(x: Array, axis: int) -> Array:
    """A stable sort leaves 0 and -0 in their order. So each zero's key is its position and its sign.

    The positive keys move up to make room, into the codes that only NaNs have. NaNs come last.
    """
    keys, room = key_of(x), 2 * x.shape[axis]
    placed = jnp.where(keys > 0, keys + room, 2 * iota(x.shape, axis) - keys)
    return jnp.where(x == x, jnp.where(keys < -1, keys, placed), LARGEST)


def _exchanged(keys: Array, distance: int, axis: int) -> Array:
    """Order each pair of keys whose places differ in the bit `distance`."""
    if distance < tile_size(keys.ndim, axis):
        other = partner(keys, distance, axis)
        return jnp.where((keys < other) ^ ((iota(keys.shape, axis) & distance) != 0), keys, other)
    if axis < keys.ndim - 1:
        pairs = keys.reshape(*keys.shape[:axis], -1, 2 * distance, *keys.shape[axis + 1 :])
        low, high = (part(pairs, axis + 1, start, start + distance) for start in (0, distance))
        return lax.concatenate([jnp.minimum(low, high), jnp.maximum(low, high)], axis + 1).reshape(keys.shape)
    runs = [part(keys, axis, start, start + distance) for start in range(0, keys.shape[axis], distance)]
    ordered = [
        pick(low, high) for low, high in zip(runs[::2], runs[1::2]) for pick in (jnp.minimum, jnp.maximum)
    ]
    return lax.concatenate(ordered, axis)
