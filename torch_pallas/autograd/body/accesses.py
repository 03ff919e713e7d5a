"""Translate loads, stores, atomics and DMAs on refs into the SSA form."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import kernels, refs
from torch_pallas._private.types import Equation
from torch_pallas.autograd.body.builder import Builder
from torch_pallas.autograd.body.nodes import (
    Ref,
    Span,
    SsaValue,
    Underivable,
    Window,
    constant,
    window_shape,
)
from torch_pallas.executor.accesses import COMBINERS
from torch_pallas.executor.memory.views import recasts
from torch_pallas.ir import window


@dataclass(frozen=True)
class _Values:
    """Index arithmetic for `ir.window`, on SSA values."""

    b: Builder

    def index(self, operand: Any) -> SsaValue:
        if isinstance(operand, Ref | refs.View):
            raise Underivable("it indexes one ref with another")
        return operand if isinstance(operand, SsaValue) else constant(operand)

    def constant(self, index: SsaValue) -> int | None:
        return None if index.literal is None else int(index.literal)

    def affine(self, start: SsaValue, stride: int, index: SsaValue) -> SsaValue:
        return self.b.affine(start, stride, index)

    def from_end(self, index: SsaValue, outer: Span[SsaValue]) -> SsaValue:
        """Wrap a negative index. On a whole dimension it stays negative, since the emitted access wraps it."""
        if outer.count:
            raise Underivable("it indexes a slice of dynamic size")
        if outer.is_whole:
            return index
        if index.literal is not None:
            return constant(index.literal + outer.size * (index.literal < 0), index.dtype)
        return self.b.value(lambda i: lax.select(i < 0, i + outer.size, i), self.b.cast(index, np.int32))

    def clamped(self, index: SsaValue, last: int) -> SsaValue:
        return index


def _window(b: Builder, ref: Ref, indexers: Sequence[Any], masked: bool) -> Window:
    """Compose the indexers of a view into one."""
    while (
        indexers[1:]
        and window.covers(indexers[-1:])
        and indexers[-1].shape == indexers[-1].get_indexer_shape()
    ):
        indexers = indexers[:-1]
    if any(indexer.int_indexer_shape for indexer in indexers[:-1]):
        raise Underivable("it indexes a view that arrays of indices made")
    views = [whole := window.Window.whole(ref.shape, _Values(b))]
    views += whole.through(indexers, _Values(b), masked)
    if indexers and indexers[-1].int_indexer_shape and any(span.squeezed for span in views[-2].spans):
        raise Underivable("it indexes a view with arrays of indices")
    return tuple(
        s.start if s.squeezed else Span(s.start, s.size, s.stride, count=s.count) for s in views[-1].spans
    )


def _limited(part: Window, other: Window) -> Window:
    """Limit each dynamic slice size of `part` to the size of the other end of the DMA."""
    spans = (index for index in other if isinstance(index, Span))
    pairs = [(index, next(spans) if isinstance(index, Span) else None) for index in part]
    return tuple(
        replace(own, size=min(own.size, its.size), count=own.count or its.count)
        if isinstance(own, Span) and its
        else own
        for own, its in pairs
    )


def _spread(b: Builder, value: SsaValue, shape: tuple[int, ...]) -> SsaValue:
    return value if value.shape == shape else b.value(lambda x: jnp.broadcast_to(x, shape), value)


@contextlib.contextmanager
def _reached(
    b: Builder, ref: Ref, transforms: Sequence[Any], *, writing: bool, masked: bool = False
) -> Iterator[tuple[Ref, Window]]:
    """Yield the ref and the window that a view stands for. A reshaped or bitcast view is copied to a temporary."""
    transforms = [transform for transform in transforms if kernels.transform_kind(transform) != "hint"]
    cut = next((n for n, step in enumerate(transforms) if not isinstance(step, refs.Indexer)), None)
    part = _window(b, ref, transforms[:cut], masked and cut is None)
    if cut is None:
        yield ref, part
        return
    if ref.staged:
        raise Underivable("it reshapes or bitcasts a ref in HBM")
    there, back = recasts(transforms[cut], window_shape(part), ref.dtype, pltpu.bitcast)
    value = b.value(there, b.load(ref, part))
    temporary = b.alloc(value.shape, value.dtype, ref.space)
    b.store(temporary, value)
    with _reached(b, temporary, transforms[cut + 1 :], writing=writing, masked=masked) as step:
        yield step
    if writing:
        b.store(ref, b.value(back, b.load(temporary)), part)


def access(b: Builder, eqn: Equation, *args: Any) -> list[SsaValue]:
    name, decoded = eqn.primitive.name, refs.decode_access(eqn, args)
    shape = tuple(eqn.outvars[0].aval.shape if eqn.outvars else decoded.value.shape)
    mask = None if decoded.mask is None else _spread(b, decoded.mask, shape)
    writing, masked = name not in refs.READS, mask is not None
    with _reached(b, decoded.ref, decoded.transforms, writing=writing, masked=masked) as (ref, part):
        old = b.load(ref, part, mask, shape)
        if name in refs.READS:
            if mask is None or decoded.other is None:
                return [old]
            return [b.value(jnp.where, mask, old, b.cast(decoded.other, old.dtype))]
        value = _spread(b, decoded.value, shape)
        if name in refs.WRITES:
            b.store(ref, value, part, mask)
            return [old if mask is None else b.value(lax.select, mask, old, value)]
        kind = "add" if name == "addupdate" else eqn.params["atomic_type"].value
        if kind == "add":
            b.store(ref, value, part, mask, "add")
        elif any(isinstance(index, SsaValue) and index.shape for index in part):
            raise Underivable("it applies an atomic operation other than a sum at arrays of indices")
        else:
            b.store(ref, b.value(COMBINERS[kind], old, b.cast(value, old.dtype)), part, mask)
        return [old] if eqn.outvars else []


def copy(b: Builder, eqn: Equation, *args: Any) -> list[SsaValue]:
    """Translate a local DMA into a load and a store, which complete at the `dma_start`."""
    decoded = refs.decode_copy(eqn, args)
    if decoded.device is not None:
        raise Underivable("it copies to another device")
    source, destination = map(refs.split_view, (decoded.source, decoded.destination))
    for ref, _ in (source, destination):
        ref.staged = refs.in_main_memory(ref.space)
    with (
        _reached(b, *source, writing=False) as (origin, seen),
        _reached(b, *destination, writing=True) as (ref, written),
    ):
        value = b.load(origin, _limited(seen, written))
        b.store(ref, value, _limited(written, seen), kind="add" if eqn.params.get("add") else "store")
    return []


def signal(b: Builder, eqn: Equation, *args: Any) -> list[SsaValue]:
    """Drop a core's signal to itself. It only orders DMAs, and those are translated as synchronous."""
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
