"""Find each load, store and copy in a body, the window that it covers, and whether Mosaic takes it as it is."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl

from torch_pallas._private import refs
from torch_pallas._private.types import Atom, Aval, Equation
from torch_pallas.ir import window
from torch_pallas.ir.effects import COPIES
from torch_pallas.ir.record import Call, Operand, once_per_call, space_of
from torch_pallas.ir.walk import Facts, Visit, walk
from torch_pallas.layouts.tpu.accesses.alignment import Alignment, Alignments
from torch_pallas.layouts.tpu.accesses.legal_windows import Span, why_not_copied, why_refused
from torch_pallas.layouts.tpu.tiling import Tiling, is_plain


@dataclass(frozen=True)
class AccessSite:
    eqn: Equation
    ref: int | None  # None for a ref that the body allocates, reshapes or bitcasts
    aval: Aval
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

    @property
    def is_masked_swap(self) -> bool:
        return self.masked and self.stores and self.result_used

    def operand_in(self, call: Call) -> Operand | None:
        return call.operands[self.ref] if self.ref is not None and self.ref < len(call.operands) else None


@dataclass(frozen=True)
class Survey:
    sites: list[AccessSite]
    pinned: set[int | None]  # refs that something other than a site uses: a copy, a bitcast, a reshape
    # The two ends of each DMA between plain windows, by the id of its equation.
    copies: dict[int, tuple[AccessSite, ...]]

    def of(self, ref: int) -> list[AccessSite]:
        return [site for site in self.sites if site.ref == ref]

    def troubled(self, ref: int) -> bool:
        return any(site.obstacle for site in self.of(ref))


@once_per_call
def survey(call: Call, tiling: Tiling) -> Survey:
    walk(call.jaxpr, finder := _Finder(call, tiling))
    return finder.survey


def past_casts(access: refs.Access) -> refs.Access:
    """Return the access with its ref seen through everything up to its last reshape or bitcast."""
    casts = [n for n, transform in enumerate(access.transforms, 1) if not isinstance(transform, refs.Indexer)]
    if not casts:
        return access
    before, after = access.transforms[: casts[-1]], access.transforms[casts[-1] :]
    return dataclasses.replace(access, ref=refs.view(access.ref, before), transforms=after)


class _Finder(Alignments):
    def __init__(self, call: Call, tiling: Tiling) -> None:
        super().__init__(tiling.lenient)
        self.survey, self._call, self._tiling = Survey([], set(), {}), call, tiling
        self._numbers = {var: ref for ref, var in enumerate(call.jaxpr.invars)}

    def transfer(self, visit: Visit[Alignment]) -> Sequence[Alignment]:
        site = self._access(visit) if visit.name in refs.ACCESSES else None
        if site is not None:
            self.survey.sites.append(site)
        if site is None or site.ref is None:
            touched = map(self._numbers.get, visit.refs)
            self.survey.pinned.update(ref for ref in touched if site is None or ref is not None)
        if visit.name in COPIES and (ends := self._ends(visit)):
            self.survey.copies[id(visit.eqn)] = ends
        return super().transfer(visit)

    def _access(self, visit: Visit[Alignment]) -> AccessSite | None:
        eqn, whole = visit.eqn, refs.decode_access(visit.eqn, visit.eqn.invars)
        access = past_casts(whole)
        aval = whole.ref.aval
        ref = self._numbers.get(visit.facts.origin(whole.ref))
        if access is not whole:
            if not access.transforms or not eqn.outvars or space_of(aval) != "vmem":
                return None
            seen = jax.core.ShapedArray(access.transforms[0].shape, eqn.outvars[0].aval.dtype)
            aval, ref = aval.update(inner_aval=seen), None
        steps = _windows(aval, access.transforms, visit.facts, access.mask is not None)
        if steps is None:
            return None
        site = AccessSite(eqn, ref, aval, steps[-1], access.mask is not None, visit.is_result_used)
        windows = [_physical(spans, site.operand_in(self._call)) for spans in steps[1:] or steps]
        obstacle = why_refused(windows, aval, site.stores, site.masked, self._tiling)
        if site.is_masked_swap:
            obstacle = obstacle or "Mosaic's swap gives the old values even where its mask is false"
        return dataclasses.replace(site, obstacle=obstacle)

    def _ends(self, visit: Visit[Alignment]) -> tuple[AccessSite, ...]:
        copy, ends = refs.decode_copy(visit.eqn, visit.eqn.invars), []
        for var, transforms in map(refs.split_view, (copy.source, copy.destination)):
            steps = None if var is None else _windows(var.aval, transforms, visit.facts, False)
            if steps is None:
                return ()
            site = AccessSite(
                visit.eqn, self._numbers.get(visit.facts.origin(var)), var.aval, steps[-1], False, False
            )
            operand = site.operand_in(self._call)
            obstacle = why_not_copied(
                [_physical(spans, operand) for spans in steps[1:]], var.aval, self._tiling
            )
            if (
                operand
                and operand.ref_shape != operand.block_shape
                and not transforms
                and not self._tiling.lenient
            ):
                obstacle = "this Mosaic keeps the squeezed dimensions of a block that is not indexed"
            ends.append(dataclasses.replace(site, obstacle=obstacle))
        return tuple(ends)


class _Start(NamedTuple):
    alignment: Alignment
    terms: tuple[tuple[int, Atom | int], ...]  # it is the sum of these products
    wraps: bool = False


@dataclass(frozen=True)
class _Starts:
    """The arithmetic of windows as Mosaic sees them: it counts no index from the end, and clamps none."""

    facts: Facts[Alignment]

    def index(self, operand: Atom | int) -> _Start:
        known = self.facts[operand]
        return _Start(known, ((1, operand if known.value is None else known.value),))

    def constant(self, index: _Start) -> int | None:
        return index.alignment.value

    def affine(self, start: _Start, stride: int, index: _Start) -> _Start:
        moved = start.alignment.plus(index.alignment.times(Alignment.constant(stride)), proves_sums=True)
        return _Start(
            moved, (*start.terms, *((stride * n, x) for n, x in index.terms)), start.wraps or index.wraps
        )

    def from_end(self, index: _Start, outer: window.Span[_Start]) -> _Start:
        value = index.alignment.value
        return index if value is None or value >= 0 else self.index(value + outer.size)._replace(wraps=True)

    def clamped(self, index: _Start, last: int) -> _Start:
        return index


def _windows(
    aval: Aval, transforms: Sequence[Any], facts: Facts[Alignment], masked: bool
) -> list[tuple[Span, ...]] | None:
    """Return all of the ref and then the window after each indexer, or None if they are not plain windows."""
    if not is_plain(aval.dtype) or not all(map(window.is_plain, transforms)):
        return None
    if any(isinstance(i, pl.Slice) and not isinstance(i.size, int) for t in transforms for i in t.indices):
        return None
    whole = window.Window.whole(aval.shape, _Starts(facts))
    return [
        tuple(map(_stated, aval.shape, seen.spans))
        for seen in (whole, *whole.through(transforms, _Starts(facts), masked))
    ]


def _stated(extent: int, span: window.Span[_Start]) -> Span:
    stride, start = span.stride if span.size > 1 else 1, span.start
    return Span(extent, span.size, stride, span.squeezed, start.alignment, start.wraps, start.terms)


def _physical(spans: Sequence[Span], operand: Operand | None) -> list[Span]:
    """Put back the dimensions that the block squeezes: Mosaic still sees them."""
    if operand is None:
        return list(spans)
    seen = iter(spans)
    return [
        Span(1, 1, squeezed=True) if isinstance(dim, pl.Squeezed) else next(seen) for dim in operand.block
    ]
