"""Replace each load and store that Mosaic would refuse with ones that it accepts."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs, windows
from torch_pallas._private.types import Equation, Ref
from torch_pallas.ir.interpret import INLINE
from torch_pallas.ir.record import Call, space_of
from torch_pallas.layouts.tpu.accesses import smem, whole_tiles
from torch_pallas.layouts.tpu.accesses.legal_windows import as_stated, why_refused
from torch_pallas.layouts.tpu.accesses.sites import AccessSite, past_casts, survey
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.rewrites.tpu.moves import widen

_WAYS = {"vmem": (whole_tiles, "through the tiles around it"), "smem": (smem, "one scalar at a time")}


def repair_accesses(call: Call, tiling: Tiling) -> Call:
    def wanted(site: AccessSite) -> bool:
        return site.obstacle is not None and space_of(site.aval) in _WAYS and bool(site.spans)

    def replace(site: AccessSite, access: refs.Access, starts: Sequence[Any]) -> Any:
        return (_direct if _only_unproven(site, tiling) else _indirect)(site, access, starts, tiling)

    repaired, sites = replace_sites(call, tiling, wanted, replace)
    moved = {rewrite.argument for rewrite in call.rewrites} - {None}
    for site in sites:
        name = getattr(site.operand_in(call), "name", None)
        direct = _only_unproven(site, tiling)
        # A plain index into a block that another repair changed is part of that repair.
        if not direct or name not in moved:
            verb = "stored" if site.stores else "loaded"
            window = f"a window {site.shape}" if site.shape else "a scalar"
            how = "by one plain index" if direct else _WAYS[space_of(site.aval)][1]
            repaired = repaired.noting(
                f"{verb} {window} {how}", site.obstacle or "", jaxprs.location_of(site.eqn), argument=name
            )
    return repaired


def replace_sites(
    call: Call,
    tiling: Tiling,
    wanted: Callable[[AccessSite], bool],
    replace: Callable[[AccessSite, refs.Access, Sequence[Any]], Any],
) -> tuple[Call, list[AccessSite]]:
    """Put `replace(site, access, starts)` in place of each wanted site, and return those sites too."""
    if not any(map(wanted, survey(call, tiling).sites)):
        return call, []
    call = call.replaying(INLINE)  # so that each equation is at one place only
    sites = {id(site.eqn): site for site in survey(call, tiling).sites if wanted(site)}

    def rule(eqn: Equation, *args: Any) -> Any:
        site, values = sites[id(eqn)], dict(zip(map(id, eqn.invars), args))
        result = replace(site, past_casts(refs.decode_access(eqn, args)), starts_of(site, values))
        return [result] * len(eqn.outvars)

    return call.replacing(lambda eqn: id(eqn) in sites, rule), list(sites.values())


def starts_of(site: AccessSite, values: dict[int, Any]) -> list[Any]:
    """Compute where the window starts, from the values of its equation's operands, by their ids."""
    starts = []
    for span in site.spans:
        start = span.start.value
        if start is None:
            moving = [
                (step, values[id(a)].astype(jnp.int32)) for step, a in span.terms if not isinstance(a, int)
            ]
            first, *rest = (value if step == 1 else value * step for step, value in moving)
            fixed = sum(step * a for step, a in span.terms if isinstance(a, int))
            start = sum(rest, first + fixed if fixed else first)
            start = start if site.masked else windows.within(start, span.extent - span.reach)
        starts.append(start)
    return starts


def _only_unproven(site: AccessSite, tiling: Tiling) -> bool:
    """Whether Mosaic accepts the window once its indexers are merged and its start has `pl.multiple_of`."""
    why = why_refused([as_stated(site.spans)], site.aval, site.stores, site.masked, tiling)
    return why is None and not site.is_masked_swap


def indexer_of(site: AccessSite, ref: Ref, starts: Sequence[Any]) -> Any:
    indices = []
    for span, start in zip(site.spans, starts):
        if not isinstance(start, int) and span.start.multiple > 1:
            start = pl.multiple_of(start, span.start.multiple)
        indices.append(start if span.squeezed else pl.Slice(start, span.size, span.stride))
    return refs.Indexer(tuple(indices), tuple(ref.shape), ())


def rebind(site: AccessSite, access: refs.Access, ref: Ref, starts: Sequence[Any]) -> Any:
    """Make the same access at `starts` of `ref`."""
    moved = dataclasses.replace(access, ref=ref, transforms=(indexer_of(site, ref, starts),))
    results = refs.bind_access(site.eqn, moved)
    return results[0] if results else None


def _direct(site: AccessSite, access: refs.Access, starts: Sequence[Any], tiling: Tiling) -> Any:
    return rebind(site, access, access.ref, starts)


def _indirect(site: AccessSite, access: refs.Access, starts: Sequence[Any], tiling: Tiling) -> Any:
    way, ref = _WAYS[space_of(site.aval)][0], access.ref
    old: Any = None
    mask = None if access.mask is None else jnp.broadcast_to(access.mask, site.shape)
    adds = site.eqn.primitive.name == "addupdate"
    if site.result_used or adds:
        old = way.load(ref, site.spans, starts, site.masked, tiling)
    if site.stores:
        value = widen(jnp.asarray(access.value, ref.dtype))
        way.store(ref, site.spans, starts, old + value if adds else value, mask, tiling)
    if not site.result_used:
        return None
    # Where its mask is false, a swap gives back the value that it was to store.
    other = access.value if site.stores else access.other
    if mask is not None and other is not None:
        old = jnp.where(mask, old, widen(jnp.asarray(other).astype(ref.dtype)))
    return old.astype(ref.dtype)
