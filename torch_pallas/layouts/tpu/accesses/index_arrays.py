"""Turn the indexing that Mosaic lacks into plain windows: atomics and arrays of indices."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs, windows
from torch_pallas._private.types import Array, Equation, Ref
from torch_pallas.executor.accesses import COMBINERS
from torch_pallas.ir.analyses.ramps import Ramps
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call
from torch_pallas.layouts.tpu.accesses.smem import element_of, for_each


def _reason(eqn: Equation) -> tuple[str, str] | None:
    name = eqn.primitive.name
    if name in ("atomic_rmw", "atomic_cas"):
        return "made an atomic operation a load and a store", "a TPU has no atomics, and runs steps in order"
    if name in refs.ACCESSES and _last_has_arrays(refs.decode_access(eqn, eqn.invars)):
        return "replaced an array of indices with windows", "Mosaic indexes a ref only by scalars and slices"
    return None


def _last_has_arrays(access: refs.Access) -> bool:
    return bool(access.transforms and getattr(access.transforms[-1], "int_indexer_shape", ()))


def repair_indexing(call: Call) -> Call:
    jaxpr = call.jaxpr
    indexed = [(eqn, reason) for eqn in jaxprs.equations(jaxpr) if (reason := _reason(eqn))]
    if not indexed:
        return call

    def body(*body_refs: Ref) -> None:
        ramps = Ramps()

        def rule(eqn: Equation, *args: Any) -> Any:
            if _reason(eqn) is None:
                return ramps.follow(eqn, args)
            if eqn.primitive.name == "atomic_cas":
                return windows.compare_and_swap(*args)
            result = _access(eqn, refs.decode_access(eqn, args), ramps)
            return [result] * len(eqn.outvars)

        evaluate(jaxpr, body_refs, {"*": rule})

    call = call.replace(body=body)
    for eqn, reason in indexed:
        call = call.noting(*reason, jaxprs.location_of(eqn))
    return call


def _access(eqn: Equation, access: refs.Access, ramps: Ramps) -> Any:
    kind = eqn.params.get("atomic_type")
    update = COMBINERS[kind.value if kind else "add" if eqn.primitive.name == "addupdate" else "xchg"]
    if not _last_has_arrays(access):
        return _window(refs.view(access.ref, access.transforms), access, update)
    ref, indexer = refs.view(access.ref, access.transforms[:-1]), access.transforms[-1]
    if sliced := ramps.by_slices(access):
        return _window(refs.view(sliced.ref, sliced.transforms), sliced, update).reshape(
            indexer.get_indexer_shape()
        )
    return _gather(ref, indexer, access) if access.value is None else _scatter(ref, indexer, access, update)


def _window(window: Ref, access: refs.Access, update: Callable[[Any, Any], Any]) -> Any:
    old = windows.load(window, access.mask, access.other)
    if access.value is not None:
        windows.store(window, update(old, access.value), access.mask)
    return old


def _gather(ref: Ref, indexer: Any, access: refs.Access) -> Any:
    sliced = tuple(index if isinstance(index, pl.Slice) else slice(None) for index in indexer.indices)
    picked = tuple(slice(None) if isinstance(index, pl.Slice) else index for index in indexer.indices)
    gathered = ref[sliced].at[picked].get(mode="clip")
    return (
        gathered
        if access.mask is None or access.other is None
        else jnp.where(access.mask, gathered, access.other)
    )


def _scatter(ref: Any, indexer: Any, access: refs.Access, update: Callable[[Any, Any], Any]) -> Any:
    """Update one index at a time, so that those that repeat add up."""
    old, count, shape = _gather(ref, indexer, access), indexer.int_indexer_shape, indexer.get_indexer_shape()
    arrays = [axis for axis, index in enumerate(indexer.indices) if not isinstance(index, pl.Slice)]
    first = arrays[0] if (np.diff(arrays) == 1).all() else 0

    def part(array: Array, position: Sequence[Any]) -> Any:
        if array is None:
            return None
        starts = [*[0] * first, *position, *[0] * (len(shape) - first - len(count))]
        sizes = [*shape[:first], *[1] * len(count), *shape[first + len(count) :]]
        piece = lax.dynamic_slice(jnp.broadcast_to(array, shape), starts, sizes)
        return lax.squeeze(piece, range(first, first + len(count)))

    def step(_: Any, position: Sequence[Any], nothing: None) -> None:
        indices = tuple(
            index if isinstance(index, pl.Slice) else element_of(jnp.broadcast_to(index, count), position)
            for index in indexer.indices
        )
        one = refs.Access(ref, (), part(access.value, position), part(access.mask, position))
        _window(refs.view(ref, [refs.Indexer(indices, indexer.shape, ())]), one, update)

    for_each(count, step, None)
    return old
