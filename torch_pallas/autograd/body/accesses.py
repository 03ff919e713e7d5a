"""Read the equations that access refs."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import refs
from torch_pallas._private.jaxprs import Equation
from torch_pallas.autograd.body.builder import Builder
from torch_pallas.autograd.body.nodes import Ref, Span, Underivable, Value, Window, constant, whole


def _window(b: Builder, ref: Ref, transforms: Any) -> Window:
    """Compose the indexers of a view into one."""
    window = list(whole(ref.shape))
    for transform in transforms:
        if not isinstance(transform, refs.Indexer):
            raise Underivable("it reshapes, transposes or bitcasts a ref")
        if any(isinstance(index, Value) and index.shape for index in window):
            if all(
                isinstance(i, pl.Slice) and i.size == n for i, n in zip(transform.indices, transform.shape)
            ):
                continue
            raise Underivable("it indexes a view that arrays of indices made")
        open_dims = [(dim, index) for dim, index in enumerate(window) if isinstance(index, Span)]
        if len(open_dims) < len(window) and transform.int_indexer_shape:
            raise Underivable("it indexes a view with arrays of indices")
        for (dim, outer), index in zip(open_dims, transform.indices, strict=True):
            inner = index.start if isinstance(index, pl.Slice) else index
            if isinstance(inner, Ref | refs.View) or isinstance(getattr(index, "size", 0), Value):
                raise Underivable("it takes a slice of dynamic size, or indexes one ref with another")
            start = b.affine(
                outer.start, outer.stride, inner if isinstance(inner, Value) else constant(inner)
            )
            sliced = isinstance(index, pl.Slice)
            window[dim] = Span(start, int(index.size), outer.stride * index.stride) if sliced else start
    return tuple(window)


def _spread(b: Builder, value: Value, shape: tuple[int, ...]) -> Value:
    return value if value.shape == shape else b.value(lambda x: jnp.broadcast_to(x, shape), value)


def access(b: Builder, eqn: Equation, *args: Any) -> list[Value]:
    name, found = eqn.primitive.name, refs.decode_access(eqn, args)
    ref, window = found.ref, _window(b, found.ref, found.transforms)
    shape = tuple(eqn.outvars[0].aval.shape if eqn.outvars else found.value.shape)
    mask = None if found.mask is None else _spread(b, found.mask, shape)
    old = b.load(ref, window, mask, shape)
    if name in refs.READS:
        if mask is None or found.other is None:
            return [old]
        return [b.value(jnp.where, mask, old, b.cast(found.other, old.dtype))]
    value = _spread(b, found.value, shape)
    if name in refs.WRITES:
        b.store(ref, value, window, mask)
    elif name == "addupdate" or eqn.params["atomic_type"].name == "ADD":
        b.store(ref, value, window, mask, "add")
    else:
        raise Underivable("it holds an atomic operation other than a sum")
    if mask is not None and name in refs.WRITES:
        old = b.value(lax.select, mask, old, value)
    return [old] if eqn.outvars else []


def copy(b: Builder, eqn: Equation, *args: Any) -> list[Value]:
    """A local DMA means a load and a store, done when it starts."""
    found = refs.decode_copy(eqn, args)
    if found.device is not None:
        raise Underivable("it copies to another device")
    (source, seen), (destination, written) = map(refs.split_view, (found.source, found.destination))
    for ref in (source, destination):
        ref.staged = refs.in_main_memory(ref.space)
    value = b.load(source, _window(b, source, seen))
    kind: Any = "add" if eqn.params.get("add") else "store"
    b.store(destination, value, _window(b, destination, written), kind=kind)
    return []


def ref_of(aval: Any) -> Ref:
    space = getattr(aval, "memory_space", None)
    return Ref(tuple(aval.shape), aval.dtype, space=None if str(space) == "default" else space)


def is_data(ref: Ref) -> bool:
    """Whether `ref` holds numbers, and is not a semaphore."""
    return isinstance(ref.dtype, np.dtype)


def touches_refs(eqn: Equation) -> bool:
    return any(refs.is_ref(atom.aval) for atom in eqn.invars)
