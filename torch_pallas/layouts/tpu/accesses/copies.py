"""Repair a kernel's own DMAs where Mosaic would refuse their windows."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Equation
from torch_pallas.ir.effects import COPIES, talks_to_others
from torch_pallas.ir.interpret import INLINE
from torch_pallas.ir.record import Call, space_of
from torch_pallas.layouts.tpu.accesses.legal_windows import as_stated, why_not_copied
from torch_pallas.layouts.tpu.accesses.loads_and_stores import indexer_of, starts_of
from torch_pallas.layouts.tpu.accesses.sites import AccessSite, survey
from torch_pallas.layouts.tpu.blocks.staging import copy
from torch_pallas.layouts.tpu.tiling import Tiling

Ends = Sequence[AccessSite]  # a copy's source and destination


def repair_copies(call: Call, tiling: Tiling) -> Call:
    if not any(_obstacle(call, ends, tiling) for ends in survey(call, tiling).copies.values()):
        return call
    call = call.replaying(INLINE)  # so that each equation is at one place only
    copies = survey(call, tiling).copies
    refused = [(ends, why) for ends in copies.values() if (why := _obstacle(call, ends, tiling))]
    unaligned = [(ends, why) for ends, why in refused if not _only_unproven(call, ends, tiling)]
    if not unaligned:
        repaired = _replacing(call, lambda eqn, *args: _restated(copies.get(id(eqn)), eqn, args))
        what, cost = "gave a copy one plain index for each end", None
    elif _can_finish_at_once(call):
        repaired = _replacing(call, lambda eqn, *args: _at_once(call, copies.get(id(eqn)), eqn, args, tiling))
        what, cost = "made a copy a load and a store", "none of the kernel's copies overlaps its body"
    else:
        return call
    for (source, _), why in unaligned or refused:
        if source.eqn.primitive.name == "dma_start":
            repaired = repaired.noting(what, why, jaxprs.location_of(source.eqn), cost=cost)
    return repaired


def _replacing(call: Call, rule: Callable[..., Any]) -> Call:
    return call.replaying(dict.fromkeys(COPIES, rule))


def _obstacle(call: Call, ends: Ends, tiling: Tiling) -> str | None:
    return _obstacle_of_refs(call, ends, tiling) or next((end.obstacle for end in ends if end.obstacle), None)


def _obstacle_of_refs(call: Call, ends: Ends, tiling: Tiling) -> str | None:
    operands = filter(None, (end.operand_in(call) for end in ends))
    if any(space_of(operand) == "vmem" and not tiling.allows(operand) for operand in operands):
        return "one end of it is a block that the chip does not accept"
    if tiling.generation < 4 and all(space_of(end.aval) == "hbm" for end in ends):
        return "this chip does not copy from HBM to HBM"
    return "Mosaic does not copy masks" if ends[0].aval.dtype == bool else None


def _only_unproven(call: Call, ends: Ends, tiling: Tiling) -> bool:
    stated = (why_not_copied([as_stated(end.spans)], end.aval, tiling) for end in ends if end.obstacle)
    return not _obstacle_of_refs(call, ends, tiling) and not any(stated)


def _can_finish_at_once(call: Call) -> bool:
    """Whether the DMAs can be made synchronous, because only the kernel's own waits use their semaphores."""
    return not talks_to_others(call) and "semaphore_read" not in jaxprs.primitives_in(call.jaxpr)


def _restated(ends: Ends | None, eqn: Equation, args: Sequence[Any]) -> Any:
    if ends is None:
        return NotImplemented
    old, values, new = refs.decode_copy(eqn, args), dict(zip(map(id, eqn.invars), args)), {}
    for name, end in zip(("source", "destination"), ends):
        if end.obstacle:
            ref = refs.split_view(getattr(old, name))[0]
            new[name] = refs.view(ref, [indexer_of(end, ref, starts_of(end, values))])
    return refs.bind_copy(eqn, dataclasses.replace(old, **new))


def _at_once(call: Call, ends: Ends | None, eqn: Equation, args: Sequence[Any], tiling: Tiling) -> list[Any]:
    """Make a DMA synchronous. If it stayed in flight, a store to the enclosing tiles could overwrite its data."""
    if eqn.primitive.name == "dma_wait":
        return []
    made = refs.decode_copy(eqn, args)
    if ends is None or (not _obstacle(call, ends, tiling) and all(_is_unpadded(end, tiling) for end in ends)):
        pl.run_scoped(lambda done: copy(made.source, made.destination, done), pltpu.SemaphoreType.DMA(()))
    else:
        made.destination[...] = made.source[...]
    return []


def _is_unpadded(end: AccessSite, tiling: Tiling) -> bool:
    """Whether serving loads and stores from the array would leave its shape as it is."""
    tiles = tiling.copy_tiles(end.aval.shape, end.aval.dtype)
    return space_of(end.aval) != "hbm" or not any(size % tile for size, tile in zip(end.aval.shape, tiles))
