"""A SparseCore's operations on one vector, and its indexed loads and stores, in terms of ordinary ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private import jaxprs, sparsecore, windows
from torch_pallas._private.types import Array, Equation, Ref
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.interpret import Override, Rules


def _own(rule: Override) -> Override:
    return lambda eqn, *args: rule(eqn, *args) if sparsecore.is_own(eqn) else NotImplemented


def _ranks(mask: Array) -> Array:
    """For each true lane, how many come before it."""
    return jnp.cumsum(mask, dtype=np.int32) - 1


def _load_expanded(eqn: Equation, ref: Ref, *args: Any) -> Array:
    window, mask = sparsecore.decode_packed(eqn, ref, args)
    if mask is None:
        return window[...]
    return windows.load(window, jnp.arange(mask.size) < mask.sum(), None)[jnp.maximum(_ranks(mask), 0)]


def _store_compressed(eqn: Equation, ref: Ref, value: Array, *args: Any) -> Array:
    window, mask = sparsecore.decode_packed(eqn, ref, args)
    if mask is not None and eqn.params["compress"]:
        value, mask = value[jnp.argsort(~mask, stable=True)], jnp.arange(mask.size) < mask.sum()
    old = windows.load(window, mask, None)
    windows.store(window, old + value if eqn.params["add"] else value, mask)
    return old


def _places(window: Ref, indices: Sequence[Array], mask: Array | None) -> tuple[Array, ...]:
    """Send the lanes that are masked out past the end. A simulation checks the others."""
    wanted = True if mask is None else mask
    for index, size in zip(indices, window.shape):
        for extreme in (jnp.min, jnp.max):
            windows.within(extreme(jnp.where(wanted, index, 0)), size - 1)
    return tuple(jnp.where(wanted, index, size) for index, size in zip(indices, window.shape))


def _gather(eqn: Equation, *args: Any) -> Array:
    window, indices, mask = sparsecore.decode_indexed(eqn, args)
    return window[...].at[_places(window, indices, mask)].get(mode="fill", fill_value=0)


def _scatter(eqn: Equation, *args: Any) -> list[Array]:
    window, indices, value, mask = sparsecore.decode_indexed(eqn, args)
    places = window[...].at[_places(window, indices, mask)]
    window[...] = (places.add if eqn.params["add"] else places.set)(value, mode="drop")
    return []


def _running(
    scan: Callable[[Array], Array], farthest: Callable[[Array], Array], eqn: Equation, x: Array, mask: Array
) -> Array:
    """The lanes before the first valid one keep their own values."""
    return jnp.where(
        _ranks(mask) < 0, x, scan(jnp.where(mask, x, farthest(jnp.where(mask, x, x[mask.argmax()]))))
    )


def _scan_count(eqn: Equation, x: Array, mask: Array) -> list[Array]:
    same = (x[:, None] == x[None]) & mask[None]
    counts = jnp.tril(same).sum(1, dtype=eqn.outvars[0].aval.dtype)
    return [counts, mask & ~jnp.triu(same, 1).any(1)]


def _sort(eqn: Equation, keys: Array, values: Array, *masks: Array) -> list[Array]:
    order = jnp.argsort(keys, stable=True, descending=eqn.params["descending"])
    for mask in masks:
        order = order[jnp.argsort(~mask[order], stable=True)]
    return [each[order] for each in (keys, values, *masks)]


def _require_interleaved(eqn: Equation) -> None:
    if eqn.params["format"].value != "interleaved":
        raise UnsupportedError(
            "The order of the lanes in PackFormat.COMPRESSED is the chip's own, so only a chip can run it.",
            location=jaxprs.location_of(eqn),
            remedy="Use PackFormat.INTERLEAVED, or astype.",
        )


def _pack(eqn: Equation, a: Array, b: Array) -> Array:
    _require_interleaved(eqn)
    return jnp.stack([a, b], -1).reshape(eqn.outvars[0].aval.shape).astype(eqn.outvars[0].aval.dtype)


def _unpack(eqn: Equation, pairs: Array) -> list[Array]:
    _require_interleaved(eqn)
    return [pairs[first::2].astype(var.aval.dtype) for first, var in enumerate(eqn.outvars)]


def _in_every_lane(count: Callable[[Array], Array], eqn: Equation, mask: Array) -> Array:
    return jnp.full(eqn.outvars[0].aval.shape, count(mask), eqn.outvars[0].aval.dtype)


RULES: Rules = {
    "load": _own(_load_expanded),
    "swap": _own(_store_compressed),
    "gather": _own(_gather),
    "scatter": _own(_scatter),
    "masked_cumsum": lambda eqn, x, mask: jnp.cumsum(jnp.where(mask, x, 0), dtype=x.dtype),
    "masked_cummax": functools.partial(_running, lax.cummax, jnp.min),
    "masked_cummin": functools.partial(_running, lax.cummin, jnp.max),
    "scan_count": _scan_count,
    "masked_sort": _sort,
    "pack": _pack,
    "unpack": _unpack,
    "all_reduce_population_count": functools.partial(_in_every_lane, jnp.sum),
    "all_reduce_ffs": functools.partial(_in_every_lane, lambda mask: (_ranks(mask) < 0).sum()),
}
