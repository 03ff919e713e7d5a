"""Read the equations that access refs."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import kernels, refs
from torch_pallas._private.jaxprs import Equation
from torch_pallas.autograd.body.builder import Builder
from torch_pallas.autograd.body.nodes import (
    Ref,
    Span,
    Underivable,
    Value,
    Window,
    constant,
    whole,
    window_shape,
)
from torch_pallas.executor.accesses import COMBINERS
from torch_pallas.executor.views import recasts


def _window(b: Builder, ref: Ref, transforms: Any) -> Window:
    """Compose the indexers of a view into one."""
    window = list(whole(ref.shape))
    for transform in transforms:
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
            window[dim] = _narrowed(b, outer, index)
    return tuple(window)


def _narrowed(b: Builder, outer: Span, index: Any) -> Span | Value:
    first = index.start if isinstance(index, pl.Slice) else index
    if isinstance(first, Ref | refs.View):
        raise Underivable("it indexes one ref with another")
    if outer.count:
        raise Underivable("it indexes a slice of dynamic size")
    start = b.affine(outer.start, outer.stride, first if isinstance(first, Value) else constant(first))
    if not isinstance(index, pl.Slice):
        return start
    size, count = (outer.size, index.size) if isinstance(index.size, Value) else (int(index.size), None)
    return Span(start, size, outer.stride * index.stride, count)


def _limited(window: Window, other: Window) -> Window:
    """Cut the bounds of sizes that data decides down to those of the other side of a copy."""
    spans = (index for index in other if isinstance(index, Span))
    pairs = [(index, next(spans) if isinstance(index, Span) else None) for index in window]
    return tuple(
        replace(own, size=min(own.size, its.size), count=own.count or its.count)
        if isinstance(own, Span) and its
        else own
        for own, its in pairs
    )


def _spread(b: Builder, value: Value, shape: tuple[int, ...]) -> Value:
    return value if value.shape == shape else b.value(lambda x: jnp.broadcast_to(x, shape), value)


@contextlib.contextmanager
def _reached(
    b: Builder, ref: Ref, transforms: Sequence[Any], *, writing: bool
) -> Iterator[tuple[Ref, Window]]:
    """Give the ref and the window that a view stands for. One in another shape or type is a temporary."""
    transforms = [transform for transform in transforms if kernels.transform_kind(transform) != "hint"]
    cut = next((n for n, found in enumerate(transforms) if not isinstance(found, refs.Indexer)), None)
    window = _window(b, ref, transforms[:cut])
    if cut is None:
        yield ref, window
        return
    if ref.staged:
        raise Underivable("it reshapes or bitcasts a ref in HBM")
    there, back = recasts(transforms[cut], window_shape(window), ref.dtype, pltpu.bitcast)
    value = b.value(there, b.load(ref, window))
    temporary = b.alloc(value.shape, value.dtype, ref.space)
    b.store(temporary, value)
    with _reached(b, temporary, transforms[cut + 1 :], writing=writing) as found:
        yield found
    if writing:
        b.store(ref, b.value(back, b.load(temporary)), window)


def access(b: Builder, eqn: Equation, *args: Any) -> list[Value]:
    name, found = eqn.primitive.name, refs.decode_access(eqn, args)
    shape = tuple(eqn.outvars[0].aval.shape if eqn.outvars else found.value.shape)
    mask = None if found.mask is None else _spread(b, found.mask, shape)
    with _reached(b, found.ref, found.transforms, writing=name not in refs.READS) as (ref, window):
        old = b.load(ref, window, mask, shape)
        if name in refs.READS:
            if mask is None or found.other is None:
                return [old]
            return [b.value(jnp.where, mask, old, b.cast(found.other, old.dtype))]
        value = _spread(b, found.value, shape)
        if name in refs.WRITES:
            b.store(ref, value, window, mask)
            return [old if mask is None else b.value(lax.select, mask, old, value)]
        kind = "add" if name == "addupdate" else eqn.params["atomic_type"].value
        if kind == "add":
            b.store(ref, value, window, mask, "add")
        elif any(isinstance(index, Value) and index.shape for index in window):
            raise Underivable("it applies an atomic operation other than a sum at arrays of indices")
        else:
            b.store(ref, b.value(COMBINERS[kind], old, b.cast(value, old.dtype)), window, mask)
        return [old] if eqn.outvars else []


def copy(b: Builder, eqn: Equation, *args: Any) -> list[Value]:
    """A local DMA means a load and a store, done when it starts."""
    found = refs.decode_copy(eqn, args)
    if found.device is not None:
        raise Underivable("it copies to another device")
    source, destination = map(refs.split_view, (found.source, found.destination))
    for ref, _ in (source, destination):
        ref.staged = refs.in_main_memory(ref.space)
    with (
        _reached(b, *source, writing=False) as (origin, seen),
        _reached(b, *destination, writing=True) as (ref, written),
    ):
        value = b.load(origin, _limited(seen, written))
        b.store(ref, value, _limited(written, seen), kind="add" if eqn.params.get("add") else "store")
    return []


def signal(b: Builder, eqn: Equation, *args: Any) -> list[Value]:
    """A core's signal to itself only orders what is read as if it were done at once."""
    if any(whom is not None for whom in kernels.semaphore_arguments(eqn, args)[3:]):
        raise Underivable("it signals another core or device")
    return []


def ref_of(aval: Any) -> Ref:
    space = getattr(aval, "memory_space", None)
    return Ref(tuple(aval.shape), aval.dtype, space=None if str(space) == "default" else space)


def is_data(ref: Ref) -> bool:
    """Whether `ref` holds numbers, and is not a semaphore."""
    return isinstance(ref.dtype, np.dtype)


def touches_refs(eqn: Equation) -> bool:
    return any(refs.is_ref(atom.aval) for atom in eqn.invars)
