"""Find each load and store in a body, the window that it covers, and whether Mosaic takes it as it is."""

import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation, Jaxpr, Var
from torch_pallas.ir.interpret import CALLS
from torch_pallas.ir.record import Call, Operand
from torch_pallas.layouts.tpu import alignment
from torch_pallas.layouts.tpu.alignment import Alignment, Alignments
from torch_pallas.layouts.tpu.tiling import Tiling, is_plain
from torch_pallas.layouts.tpu.windows import Span, why_refused

_TRANSPARENT = CALLS | {"cond", "scan", "while", "run_scoped"}


@dataclass(frozen=True)
class Site:
    eqn: Equation
    ref: int | None  # None for a ref that the body allocates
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

    def of(self, ref: int) -> list[Site]:
        return [site for site in self.sites if site.ref == ref]

    def troubled(self, ref: int) -> bool:
        return any(site.obstacle for site in self.of(ref))


_SURVEYS: weakref.WeakKeyDictionary[Call, tuple[Tiling, Survey]] = weakref.WeakKeyDictionary()


def survey(call: Call, tiling: Tiling) -> Survey:
    if call not in _SURVEYS or _SURVEYS[call][0] != tiling:
        found, body = Survey([], set()), call.jaxpr
        for site, steps in _walk(body, {var: ref for ref, var in enumerate(body.invars)}, {}, tiling, found):
            operand = site.operand_in(call)
            block = operand.block if operand else ()
            windows = [_physical(spans, block) for spans in steps]
            obstacle = why_refused(windows, site.aval, site.stores, site.masked, tiling)
            found.sites.append(dataclasses.replace(site, obstacle=obstacle))
        _SURVEYS[call] = tiling, found
    return _SURVEYS[call][1]


def _walk(
    jaxpr: Jaxpr, held: dict[Var, int | None], known: Alignments, tiling: Tiling, found: Survey
) -> Iterator[tuple[Site, list[tuple[Span, ...]]]]:
    needed = {id(atom) for eqn in jaxpr.eqns for atom in eqn.invars} | set(map(id, jaxpr.outvars))
    for eqn in jaxpr.eqns:
        alignment.follow(eqn, known, tiling.lenient)
        touched = [atom for atom in eqn.invars if refs.is_ref(atom.aval)]
        steps = None
        if eqn.primitive.name in refs.ACCESSES:
            access = refs.decode_access(eqn, eqn.invars)
            steps = _windows(access, known)
        if steps is not None:
            used, masked = any(id(var) in needed for var in eqn.outvars), access.mask is not None
            yield Site(eqn, held.get(access.ref), access.ref.aval, steps[-1], masked, used), steps
        elif eqn.primitive.name in _TRANSPARENT:
            for inner, operands in jaxprs.bindings(eqn):
                passed = {var: held.get(a) for var, a in operands.items() if refs.is_ref(a.aval)}
                yield from _walk(inner, passed, alignment.inherited(eqn, operands, known), tiling, found)
        else:
            found.pinned.update(held.get(atom) for atom in touched)


def _windows(access: refs.Access, known: Alignments) -> list[tuple[Span, ...]] | None:
    """Return the window on the whole ref after each indexer, or None if it is not a plain window."""
    if not is_plain(access.ref.aval.dtype):
        return None
    spans, steps = [Span(size, size) for size in access.ref.aval.shape], []
    for indexer in access.transforms:
        if not isinstance(indexer, refs.Indexer) or indexer.int_indexer_shape:
            return None
        if any(isinstance(index, pl.Slice) and not isinstance(index.size, int) for index in indexer.indices):
            return None
        indices = iter(indexer.indices)
        spans = [span if span.squeezed else _narrowed(span, next(indices), known) for span in spans]
        steps.append(tuple(spans))
    return steps or [tuple(spans)]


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


def _physical(spans: Sequence[Span], block: Sequence[Any]) -> list[Span]:
    """Put back the dimensions that the block squeezes: Mosaic still sees them."""
    seen = iter(spans)
    return [Span(1, 1, squeezed=True) if isinstance(d, pl.Squeezed) else next(seen) for d in block] or [
        *spans
    ]
