"""Sorting and searching."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private.types import Array, Equation
from torch_pallas.rewrites.rules import Decompositions
from torch_pallas.rewrites.values import Site

RULES = Decompositions()
_MOST_UNROLLED = 2**14  # elements. More do not fit in registers, and their network is a loop
_SPARE_CODES = 2**23  # of a float32, past infinity


@RULES.of("argmax argmin", "as two reductions")
def _arg_best(site: Site, x: Array) -> Any:
    (axis,), best = site.params["axes"], jnp.max if site.name == "argmax" else jnp.min
    wins = (x == best(x, axis=axis, keepdims=True)) | (x != x)
    positions = lax.broadcasted_iota(np.int32, x.shape, axis)
    return jnp.where(wins, positions, np.int32(x.shape[axis])).min(axis).astype(site.params["index_dtype"])


def ordinal(x: Array, *, canonical: bool) -> Any:
    """Integers in the order of the floats. With `canonical`, the zeros are equal and every NaN is last."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(np.int32) if x.dtype == bool else x
    x = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    x = jnp.where(x != x, np.nan, jnp.where(x == 0, 0, x)).astype(x.dtype) if canonical else x
    bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def precedes(keys: Sequence[Array], others: Sequence[Array]) -> Array:
    """Compare as a dictionary does: the first keys that differ decide."""
    is_less = keys[-1] < others[-1]
    for own, other in zip(keys[-2::-1], others[-2::-1]):
        is_less = (own < other) | ((own == other) & is_less)
    return is_less


def _exchanged(keys: list[Any], others: list[Any], takes_larger: Any) -> list[Any]:
    """Keep the smaller or the larger of each pair. Of several keys, the last tells any two elements apart."""
    if len(keys) == 1:
        return [jnp.where(takes_larger, jnp.maximum(keys[0], others[0]), jnp.minimum(keys[0], others[0]))]
    is_less = precedes(keys, others)
    return [jnp.where(is_less == takes_larger, other, own) for own, other in zip(keys, others)]


def _sorted(keys: list[Any]) -> list[Any]:
    """Sort integers along the last axis, by a bitonic network."""
    *batch, size = keys[0].shape
    bits, widths = (size - 1).bit_length(), [(0, 0, 0)] * len(batch)
    keys = [
        lax.pad(x, np.asarray(np.iinfo(x.dtype).max, x.dtype), [*widths, (0, 2**bits - size, 0)])
        for x in keys
    ]
    rounds = [(run, gap) for run in range(1, bits + 1) for gap in reversed(range(run))]
    if math.prod(map(pl.next_power_of_2, keys[0].shape)) <= _MOST_UNROLLED:
        # With an axis for each bit of a position, an element's partner is its neighbour along one axis.
        keys = [x.reshape(*batch, *[2] * bits) for x in keys]
        axis_of = lambda bit: len(batch) + bits - 1 - bit
        is_set = lambda bit: bit < bits and lax.broadcasted_iota(np.int32, keys[0].shape, axis_of(bit)) == 1
        for run, gap in rounds:
            others = [x ^ jnp.expand_dims(lax.reduce_xor(x, (axis_of(gap),)), axis_of(gap)) for x in keys]
            keys = _exchanged(keys, others, is_set(run) ^ is_set(gap))
        return [x.reshape(*batch, 2**bits)[..., :size] for x in keys]
    places = lax.broadcasted_iota(np.int32, keys[0].shape, len(batch))

    def merge(run: Any, keys: list[Any]) -> list[Any]:
        def exchange(turn: Any, keys: list[Any]) -> list[Any]:
            gap = run - 1 - turn
            others = [jnp.take_along_axis(x, places ^ (1 << gap), -1, mode="clip") for x in keys]
            return _exchanged(keys, others, ((places >> run) ^ (places >> gap)) & 1 == 1)

        return lax.fori_loop(np.int32(0), run, exchange, keys)

    return [x[..., :size] for x in lax.fori_loop(np.int32(1), np.int32(bits + 1), merge, keys)]


def _sources(keys: list[Any]) -> Any:
    """Where each element comes from, once the last axis is sorted. Equal keys keep their order."""
    keys = [x.astype(np.int32) if x.dtype.itemsize < 4 else x for x in keys]
    return _sorted([*keys, lax.broadcasted_iota(np.int32, keys[0].shape, keys[0].ndim - 1)])[-1]


def _from_ordinal(keys: Any, dtype: np.dtype) -> Any:
    bits = jnp.where(keys < 0, keys ^ np.iinfo(keys.dtype).max, keys)
    return lax.bitcast_convert_type(bits, np.dtype(f"f{keys.dtype.itemsize}")).astype(dtype)


def _sorted_floats(x: Array) -> Any:
    """The two zeros are equal and keep their order. Their positions go into the codes that NaN leaves unused."""
    keys, room = ordinal(x, canonical=True), 2 * x.shape[-1]
    last = ordinal(jnp.full((), np.inf, x.dtype), canonical=False) + 1
    zeros = 2 * lax.broadcasted_iota(keys.dtype, x.shape, x.ndim - 1) + jnp.signbit(x)
    (keys,) = _sorted(
        [jnp.where(keys == 0, zeros, jnp.where(keys > 0, jnp.minimum(keys, last) + room, keys))]
    )
    keys = jnp.where(keys >= room, keys - room, jnp.where(keys < 0, keys, -(keys & 1)))
    return _from_ordinal(
        jnp.where(keys == last, ordinal(jnp.full((), np.nan, x.dtype), canonical=False), keys), x.dtype
    )


@RULES.of("sort", "by a bitonic network")
def _sort(site: Site, *operands: Array) -> list[Any]:
    axis = site.params["dimension"]
    x, others = jnp.moveaxis(operands[0], axis, -1), operands[1:]
    if x.shape[-1] < 2:
        return list(operands)
    if not others and jnp.issubdtype(x.dtype, jnp.floating) and x.shape[-1] <= _SPARE_CODES // 4:
        return [jnp.moveaxis(_sorted_floats(x), -1, axis)]
    if not others and x.dtype.kind in "iu":
        return [jnp.moveaxis(_sorted([x])[0], -1, axis)]
    return sort_by(_sources, site.eqn, *operands)


def sort_by(order: Callable[[list[Any]], Array], eqn: Equation, *operands: Array) -> list[Any]:
    """`order` says where each element comes from, once the last axis of some integer keys is sorted."""
    axis = eqn.params["dimension"]
    moved = [jnp.moveaxis(x, axis, -1) for x in operands]
    sources = order([ordinal(x, canonical=True) for x in moved[: eqn.params["num_keys"]]])
    return [jnp.moveaxis(jnp.take_along_axis(x, sources, -1, mode="clip"), -1, axis) for x in moved]


def top_k(x: Array, k: int, axis: int) -> list[Any]:
    """Take the best one at a time."""
    x = jnp.moveaxis(x, axis, -1)
    keys, positions = ordinal(x, canonical=False), lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1)
    lowest, is_float = np.iinfo(keys.dtype).min, jnp.issubdtype(x.dtype, jnp.floating)
    slots = lax.broadcasted_iota(np.int32, (*x.shape[:-1], k), x.ndim - 1)

    def take_best(turn: Any, state: tuple[Any, ...]) -> tuple[Any, ...]:
        left, selected, *free = state
        best = left.max(-1, keepdims=True)
        wins = (left == best) & free[0] if free else left == best
        source = jnp.where(wins, positions, np.int32(x.shape[-1])).min(-1, keepdims=True)
        left, free = jnp.where(positions == source, lowest, left), [f & (positions != source) for f in free]
        return left, jnp.where(slots == turn, source, selected), *free

    # The lowest key marks what is taken. Among floats it is a NaN, which can share its neighbour's.
    start = (jnp.maximum(keys, lowest + 1), slots) if is_float else (keys, slots, jnp.ones(x.shape, bool))
    return _taken(x, lax.fori_loop(0, k, take_best, start)[1], axis)


def _taken(x: Array, sources: Array, axis: int) -> list[Any]:
    return [jnp.moveaxis(y, -1, axis) for y in (jnp.take_along_axis(x, sources, -1, mode="clip"), sources)]


@RULES.of("top_k", "one at a time, or by a bitonic network")
def _top_k(site: Site, x: Array) -> list[Any]:
    passes = (x.shape[site.params.get("axis", -1)] - 1).bit_length() ** 2 // 2  # of the network
    return top_k_by(_sources, max(passes, 1), site.eqn, x)


def top_k_by(order: Callable[[list[Any]], Array], few: int, eqn: Equation, x: Array) -> list[Any]:
    """Up to `few` are taken one at a time, and more from a sort."""
    k, axis = eqn.params["k"], eqn.params.get("axis", -1)
    if k <= few:
        return top_k(x, k, axis)
    x = jnp.moveaxis(x, axis, -1)
    return _taken(x, order([~ordinal(x, canonical=False)])[..., :k], axis)


@RULES.of("approx_top_k", "exactly")
def _approximate_top_k(site: Site, x: Array) -> Any:
    """Exact, as on the CPU."""
    axis, sign = site.params["reduction_dimension"], 1 if site.params["is_max_k"] else -1
    values, sources = top_k(sign * x, site.out.shape[axis], axis)
    return [sign * values, sources]


@RULES.of("cumlogsumexp", "as a masked sum")
def _cumlogsumexp(site: Site, x: Array) -> Any:
    moved = jnp.moveaxis(x, site.params["axis"], -1)
    positions = jnp.arange(moved.shape[-1], dtype=np.int32)
    seen = (jnp.greater_equal if site.params["reverse"] else jnp.less_equal)(positions[:, None], positions)
    totals = jax.nn.logsumexp(jnp.where(seen, moved[..., :, None], -np.inf), axis=-2)
    return jnp.moveaxis(totals, -1, site.params["axis"])


@RULES.of("lt_to le_to", "on integer keys")
def _total_order(site: Site, a: Array, b: Array) -> Any:
    a, b = ordinal(a, canonical=False), ordinal(b, canonical=False)
    return a < b if site.name == "lt_to" else a <= b
