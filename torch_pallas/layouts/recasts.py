"""Apply the bitcast of a ref to the loaded or stored value, since pointers on a CPU or a GPU have one dtype."""

import itertools
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pallas._private import jaxprs, kernels, refs
from torch_pallas._private.types import Equation
from torch_pallas.executor.memory import recast_accesses
from torch_pallas.ir.record import Call


def without_bitcast_refs(call: Call) -> Call:
    first = next(filter(_has_bitcast, jaxprs.equations(call.jaxpr)), None)
    if first is None:
        return call
    what, why = "made the bitcast of a ref one of its value", "a pointer has one type"
    return call.replacing(_has_bitcast, _on_value).noting(what, why, jaxprs.location_of(first))


def _is_bitcast(transform: Any) -> bool:
    return kernels.transform_kind(transform) == "bitcast"


def _has_bitcast(eqn: Equation) -> bool:
    return any(map(_is_bitcast, refs.transforms_of(eqn)))


def _on_value(eqn: Equation, *args: Any) -> Any:
    if eqn.primitive.name in refs.READS | refs.WRITES:
        return _made(refs.decode_access(eqn, args))
    if eqn.primitive.name == "dma_start":  # a copy on a GPU is done where it starts
        copy = refs.decode_copy(eqn, args)
        _made(refs.Access(copy.destination, (), _made(refs.Access(copy.source, ()))))
    return NotImplemented if eqn.primitive.name in refs.UPDATES else []


def _made(access: refs.Access) -> Any:
    ref, chain = refs.split_view(refs.view(access.ref, access.transforms))
    dtypes = [ref.dtype, *(transform.dtype for transform in filter(_is_bitcast, chain))]
    if len(set(map(kernels.bits_of, dtypes))) > 1 or access.mask is not None:
        old = recast_accesses.on_value(access)
        other = access.other if access.value is None else access.value
        return old if access.mask is None or other is None else jnp.where(access.mask, old, other)
    # Where no width changes, only the elements that are wanted need be moved.
    window = ref
    for transform in itertools.filterfalse(_is_bitcast, chain):
        is_reshape = kernels.transform_kind(transform) == "reshape"  # older JAX keeps a dtype in it
        window = window.reshape(transform.shape) if is_reshape else refs.view(window, [transform])
    old = lax.bitcast_convert_type(window[...], dtypes[-1])
    if access.value is not None:
        window[...] = lax.bitcast_convert_type(access.value, ref.dtype)
    return old
