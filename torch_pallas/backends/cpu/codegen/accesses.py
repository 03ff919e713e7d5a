"""Loads, stores and updates of refs. No index, however wrong, reaches outside the ref."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental import pallas as pl

from torch_pallas._private import kernels, refs
from torch_pallas._private.types import Equation
from torch_pallas.backends.cpu.codegen import arrays, elementwise, gathers, moves
from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.arrays import Array, Located, Picked, Stored
from torch_pallas.backends.cpu.codegen.indices import ARITHMETIC, Index, Point
from torch_pallas.backends.cpu.codegen.instructions import NotNative, Reg
from torch_pallas.ir.window import Window


def boxed(ref: Stored, box: Window[Index], *, writes: bool = False) -> Located:
    """Where a span is loose, reads outside the ref give blanks and writes are dropped."""
    kept = [dim for dim, span in enumerate(box.spans) if not span.squeezed]
    if not any(span.loose for span in box.spans):
        axes = [(dim, box.spans[dim].stride) for dim in kept]
        return arrays.viewed(ref, box.shape, axes, [span.start for span in box.spans])

    def locate(point: Point) -> tuple[Point, Reg | None]:
        own, there, conditions = dict(zip(kept, point)), [], []
        for dim, span in enumerate(box.spans):
            there.append(span.start + own.get(dim, Index()) * span.stride)
            conditions += [there[-1].is_below(ref.shape[dim])] if span.loose else []
            conditions += [own[dim].reg < span.count.reg] if writes and span.count is not None else []
        return tuple(there), arrays.both(*conditions)

    return Picked(ref, box.shape, locate)


class _Indexed(Picked):
    """What arrays of indices pick. A read out of range takes the nearest element, and a write is dropped."""

    def __init__(self, ref: Stored, box: Window[Index], indexer: Any, masked: bool, writes: bool) -> None:
        parts, count = list(indexer.indices), len(indexer.int_indexer_shape)
        places = [n for n, part in enumerate(parts) if not isinstance(part, pl.Slice)]
        # As in NumPy, the index arrays' dimensions stay in place if the arrays are neighbours, and else go first.
        first = places[0] if places[-1] - places[0] < len(places) else 0
        shape = [part.size for part in parts if isinstance(part, pl.Slice)]
        shape[first:first] = indexer.int_indexer_shape
        self.picked = range(first, first + count)
        dims = (dim for dim, span in enumerate(box.spans) if not span.squeezed)
        spans, indices = list(box.spans), {}
        for dim, part in zip(dims, parts):
            if isinstance(part, pl.Slice) or not getattr(part, "shape", ()):
                spans[dim] = spans[dim].narrow(part, ARITHMETIC, masked or not isinstance(part, pl.Slice))
            else:
                part = arrays.copied(part) if writes and part.is_in([ref.buffer]) else part
                indices[dim] = arrays.broadcast(part, shape, self.picked[count - len(part.shape) :])

        def locate(point: Point) -> tuple[Point, Reg | None]:
            sliced, there, conditions = iter([*point[:first], *point[first + count :]]), [], []
            for dim, (span, size) in enumerate(zip(spans, ref.shape)):
                own = (
                    Index()
                    if span.squeezed
                    else indices[dim].index_at(point).wrapped(span.size)
                    if dim in indices
                    else next(sliced)
                )
                position, may_stray = span.start + own * span.stride, span.loose or dim in indices
                there.append(position.clamped(size - 1) if may_stray and not writes else position)
                conditions += [position.is_below(size)] if may_stray and writes else []
            return tuple(there), arrays.both(*conditions)

        super().__init__(ref, shape, locate, list(indices.values()))


def _located(ref: Stored, transforms: Sequence[Any], masked: bool, writes: bool) -> Located:
    box = Window.whole(ref.shape, ARITHMETIC)
    transforms = [transform for transform in transforms if kernels.transform_kind(transform) != "hint"]
    for position, transform in enumerate(transforms, 1):
        is_last, kind = position == len(transforms), kernels.transform_kind(transform)
        if isinstance(transform, refs.Indexer) and not transform.int_indexer_shape:
            box = box.narrow(transform.indices, ARITHMETIC, masked and is_last)
        elif isinstance(transform, refs.Indexer) and is_last:
            return _Indexed(ref, box, transform, masked, writes)
        else:
            seen = boxed(ref, box)
            if kind not in ("reshape", "transpose") or not isinstance(seen, Stored):
                raise NotNative(f"it sees a ref through a {kind} that cannot be addressed in place")
            ref = (
                moves.regrouped(seen, transform.shape)
                if kind == "reshape"
                else arrays.transposed(seen, transform.permutation)
            )
            if ref is None:
                raise NotNative("it merges dimensions of a ref that are not neighbours in memory")
            box = Window.whole(ref.shape, ARITHMETIC)
    if writes and any(span.stride == 0 and span.size > 1 for span in box.spans):
        raise NotNative("it stores with a stride of 0")
    return boxed(ref, box, writes=writes)


def _fitted(x: Any, like: Array) -> Any:
    if x is None or x.shape == like.shape:
        return x
    return arrays.broadcast(
        arrays.readable(x), like.shape, range(len(like.shape) - len(x.shape), len(like.shape))
    )


def _decoded(eqn: Equation, args: Sequence[Any], writes: bool) -> tuple[Located, refs.Access]:
    access = refs.decode_access(eqn, args)
    masked = access.mask is not None or eqn.primitive.name.startswith("masked")
    place = _located(access.ref, access.transforms, masked, writes)
    value, other = (
        x and _fitted(elementwise.as_type(x, place.dtype), place) for x in (access.value, access.other)
    )
    return place, dataclasses.replace(access, value=value, other=other, mask=_fitted(access.mask, place))


def _where(mask: Array | None, x: Array, other: Array | None) -> Array:
    return x if mask is None or other is None else arrays.mapped(ir.select, x.dtype, [mask, x, other], 1)


def _load(eqn: Equation, *args: Any) -> Array:
    place, access = _decoded(eqn, args, writes=False)
    return _where(access.mask, place, access.other)


def swap(eqn: Equation, args: Sequence[Any], is_used: bool) -> Array | None:
    place, access = _decoded(eqn, args, writes=True)
    old = (
        arrays.copied(_where(access.mask, _decoded(eqn, args, writes=False)[0], access.value))
        if is_used
        else None
    )
    arrays.store(place, access.value, access.mask)
    return old


def update(eqn: Equation, args: Sequence[Any], is_used: bool) -> Array | None:
    """Repeated indices all count, in order."""
    place, access = _decoded(eqn, args, writes=True)
    kind = eqn.params["atomic_type"].value if eqn.primitive.name == "atomic_rmw" else "add"
    value, mask = (x and arrays.apart_from(place, arrays.readable(x)) for x in (access.value, access.mask))
    old = arrays.temporary(place.shape, place.dtype) if is_used else None
    dim = None if isinstance(place, _Indexed) and place.inner in place.picked else place.inner
    gathers.update(place, None if kind == "xchg" else kind, value, mask, dim, old)
    return old


def _copy(eqn: Equation, *args: Any) -> list[Array]:
    """Only a copy whose size data decides gets here. The others have become loads and stores."""
    copy = refs.decode_copy(eqn, args)
    source, destination = (
        _located(*refs.split_view(ref), masked=False, writes=ref is copy.destination)
        for ref in (copy.source, copy.destination)
    )
    shape = [min(sizes) for sizes in zip(source.shape, destination.shape)]
    if isinstance(destination, Picked):
        destination = Picked(destination.base, shape, destination.locate)
    else:
        destination = arrays.window(destination, (), shape)
    value = arrays.window(source, (), shape)
    arrays.store(
        destination,
        elementwise.apply("add", value.dtype, destination, value) if eqn.params.get("add") else value,
    )
    return []


RULES: dict[str, Callable[..., Any]] = {**dict.fromkeys(refs.READS, _load), "dma_start": _copy}
# These are told whether their result is used.
WRITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(refs.WRITES, swap),
    **dict.fromkeys(refs.UPDATES, update),
}
