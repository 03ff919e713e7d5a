"""Find each load, store and copy in a body, the window that it covers, and whether Mosaic takes it as it is."""

import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation, Jaxpr, Var
from torch_pallas.ir.record import Call, Operand
from torch_pallas.ir.usage import NESTING
from torch_pallas.layouts.ordering import COPIES
from torch_pallas.layouts.tpu import alignment
from torch_pallas.layouts.tpu.alignment import Alignment, Alignments
from torch_pallas.layouts.tpu.tiling import Tiling, is_plain, space_of
from torch_pallas.layouts.tpu.windows import Span, why_not_copied, why_refused

_Held = dict[Var, int | None]  # the number of each ref variable


@dataclass(frozen=True)
class Site:
    eqn: Equation
    ref: int | None  # None for a ref that the body allocates, reshapes or bitcasts
    aval: Any
    spans: tuple[Span, ...]
    masked: bool
    result_used: bool
    obstacle: str | None = None  # why Mosaic would refuse it

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(span.size for span in self.spans if not span.squeezed)

    @property
    def stores(self) -> bool:
        return self.eqn.primitive.name not in refs.READS

    def operand_in(self, call: Call) -> Operand | None:
        return call.operands[self.ref] if self.ref is not None and self.ref < len(call.operands) else None


@dataclass(frozen=True)
class Survey:
    sites: list[Site]
    pinned: set[int | None]  # refs that something other than a site uses: a copy, a bitcast, a reshape
    copies: dict[int, tuple[Site, ...]]  # the two ends of each copy of plain windows, by its equation's id

    def of(self, ref: int) -> list[Site]:
        return [site for site in self.sites if site.ref == ref]

    def troubled(self, ref: int) -> bool:
        return any(site.obstacle for site in self.of(ref))


_SURVEYS: weakref.WeakKeyDictionary[Call, tuple[Tiling, Survey]] = weakref.WeakKeyDictionary()


def survey(call: Call, tiling: Tiling) -> Survey:
    if call not in _SURVEYS or _SURVEYS[call][0] != tiling:
        found, body = Survey([], set(), {}), call.jaxpr
        for eqn, held, known, used in _walk(
            body, {var: ref for ref, var in enumerate(body.invars)}, {}, tiling
        ):
            site = (
                _access(call, eqn, held, known, used, tiling) if eqn.primitive.name in refs.ACCESSES else None
            )
            if site is not None:
                found.sites.append(site)
            if site is None or site.ref is None:
                touched = [held.get(atom) for atom in eqn.invars if refs.is_ref(atom.aval)]
                found.pinned.update(ref for ref in touched if site is None or ref is not None)
            if eqn.primitive.name in COPIES and (ends := _ends(call, eqn, held, known, tiling)):
                found.copies[id(eqn)] = ends
        _SURVEYS[call] = tiling, found
    return _SURVEYS[call][1]


def _walk(
    jaxpr: Jaxpr, held: _Held, known: Alignments, tiling: Tiling
) -> Iterator[tuple[Equation, _Held, Alignments, bool]]:
    """Yield each first-order equation on refs, with what is known there and whether its result is used."""
    needed = jaxprs.used_by(jaxpr.eqns, jaxpr.outvars)
    for eqn in jaxpr.eqns:
        alignment.follow(eqn, known, tiling.lenient)
        if eqn.primitive.name in NESTING:
            for inner, operands in jaxprs.bindings(eqn):
                passed = {var: held.get(a) for var, a in operands.items() if refs.is_ref(a.aval)}
                yield from _walk(inner, passed, alignment.inherited(eqn, operands, known), tiling)
        elif any(refs.is_ref(atom.aval) for atom in eqn.invars):
            yield eqn, held, known, not needed.isdisjoint(eqn.outvars)


def past_casts(access: refs.Access) -> refs.Access:
    """Return the access with its ref seen through everything up to its last reshape or bitcast."""
    casts = [n for n, transform in enumerate(access.transforms, 1) if not isinstance(transform, refs.Indexer)]
    if not casts:
        return access
    before, after = access.transforms[: casts[-1]], access.transforms[casts[-1] :]
    return dataclasses.replace(access, ref=refs.view(access.ref, before), transforms=after)


def _access(
    call: Call, eqn: Equation, held: _Held, known: Alignments, used: bool, tiling: Tiling
) -> Site | None:
    whole = refs.decode_access(eqn, eqn.invars)
    access, aval, ref = past_casts(whole), whole.ref.aval, held.get(whole.ref)
    if access is not whole:
        if not access.transforms or not eqn.outvars or space_of(aval) != "vmem":
            return None
        seen = jax.core.ShapedArray(access.transforms[0].shape, eqn.outvars[0].aval.dtype)
        aval, ref = aval.update(inner_aval=seen), None
    steps = _windows(aval, access.transforms, known)
    if steps is None:
        return None
    site = Site(eqn, ref, aval, steps[-1] if steps else _all_of(aval), access.mask is not None, used)
    windows = [_physical(spans, site.operand_in(call)) for spans in steps or [site.spans]]
    return dataclasses.replace(site, obstacle=why_refused(windows, aval, site.stores, site.masked, tiling))


def _ends(call: Call, eqn: Equation, held: _Held, known: Alignments, tiling: Tiling) -> tuple[Site, ...]:
    copy, ends = refs.decode_copy(eqn, eqn.invars), []
    for var, transforms in map(refs.split_view, (copy.source, copy.destination)):
        steps = None if var is None else _windows(var.aval, transforms, known)
        if steps is None:
            return ()
        site = Site(eqn, held.get(var), var.aval, steps[-1] if steps else _all_of(var.aval), False, False)
        operand = site.operand_in(call)
        obstacle = why_not_copied([_physical(spans, operand) for spans in steps], var.aval, tiling)
        if operand and operand.ref_shape != operand.block_shape and not steps and not tiling.lenient:
            obstacle = "this Mosaic keeps the squeezed dimensions of a block that is not indexed"
        ends.append(dataclasses.replace(site, obstacle=obstacle))
    return tuple(ends)


def _all_of(aval: Any) -> tuple[Span, ...]:
    return tuple(Span(size, size) for size in aval.shape)


def _windows(aval: Any, transforms: Sequence[Any], known: Alignments) -> list[tuple[Span, ...]] | None:
    """Return the window on the whole ref after each indexer, or None if it is not a plain window."""
    if not is_plain(aval.dtype):
        return None
    spans, steps = _all_of(aval), []
    for indexer in transforms:
        if not isinstance(indexer, refs.Indexer) or indexer.int_indexer_shape:
            return None
        if any(isinstance(index, pl.Slice) and not isinstance(index.size, int) for index in indexer.indices):
            return None
        indices = iter(indexer.indices)
        spans = tuple(span if span.squeezed else _narrowed(span, next(indices), known) for span in spans)
        steps.append(spans)
    return steps


def _narrowed(span: Span, index: Any, known: Alignments) -> Span:
    sliced = isinstance(index, pl.Slice)
    atom = index.start if sliced else index
    constant = isinstance(atom, int | np.integer)
    offset = Alignment.constant(atom) if constant else alignment.alignment_of(known, atom)
    wraps = not sliced and offset.value is not None and offset.value < 0
    offset = offset.plus(Alignment.constant(span.size), proves_sums=True) if wraps else offset
    return Span(
        span.extent,
        size=index.size if sliced else 1,
        stride=span.stride * index.stride if sliced and index.size > 1 else 1,
        squeezed=not sliced,
        start=span.start.plus(offset.times(Alignment.constant(span.stride)), proves_sums=True),
        wraps=span.wraps or wraps,
        terms=(*span.terms, (span.stride, atom if offset.value is None else offset.value)),
    )


def _physical(spans: Sequence[Span], operand: Operand | None) -> list[Span]:
    """Put back the dimensions that the block squeezes: Mosaic still sees them."""
    if operand is None:
        return list(spans)
    seen = iter(spans)
    return [
        Span(1, 1, squeezed=True) if isinstance(dim, pl.Squeezed) else next(seen) for dim in operand.block
    ]
