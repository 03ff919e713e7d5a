"""Emulate loads and stores on an array in HBM, by DMAs of the tiles around each window."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import refs
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.operands import Change, change_operands, padding, round_up, with_donor
from torch_pallas.ir.record import Call, Operand, space_of
from torch_pallas.layouts.tpu.accesses.alignment import Alignment
from torch_pallas.layouts.tpu.accesses.loads_and_stores import rebind, replace_sites
from torch_pallas.layouts.tpu.accesses.sites import AccessSite, survey
from torch_pallas.layouts.tpu.accesses.whole_tiles import frame_base, frame_length
from torch_pallas.layouts.tpu.blocks import reshaping
from torch_pallas.layouts.tpu.blocks.enclosing_tiles import PADDING_COST
from torch_pallas.layouts.tpu.blocks.staging import copy
from torch_pallas.layouts.tpu.pipeline.dimension_semantics import in_order
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.targets import MIB


def repair_direct_use(call: Call, tiling: Tiling) -> Call:
    """Bring into VMEM each small operand in HBM that the body only loads and stores."""
    sites, changes, noted = survey(call, tiling), {}, call
    for ref, operand in enumerate(call.operands):
        small = tiling.bytes(operand.shape, operand.dtype) <= MIB
        if space_of(operand) == "hbm" and sites.of(ref) and ref not in sites.pinned and small:
            changes[ref] = Change(operand.replace(memory_space=None))
            noted = noted.noting(
                "kept an operand in VMEM", "HBM is reached only by copies", argument=operand.name
            )
    return change_operands(noted, changes)


def windowed_refs(call: Call, tiling: Tiling) -> list[int]:
    """Return the refs of large whole arrays in VMEM of which each access covers only a small part."""
    sites, chosen = survey(call, tiling), []
    for ref in call.blocked:
        operand = call.operands[ref]
        size = tiling.bytes(operand.shape, operand.dtype)
        if space_of(operand) == "vmem" and operand.block_shape == operand.shape and size > MIB:
            largest = max(
                (tiling.bytes(_enclosing_shape(site, tiling), operand.dtype) for site in sites.of(ref)),
                default=0,
            )
            chosen += [ref] if 4 * largest <= size and ref not in sites.pinned else []
    return chosen


def _enclosing_shape(site: AccessSite, tiling: Tiling) -> tuple[int, ...]:
    tiles = tiling.copy_tiles(site.aval.shape, site.aval.dtype)
    return tuple(
        min(frame_length(span.reach, span.start.multiple, tile), round_up(span.extent, tile))
        for span, tile in zip(site.spans, tiles)
    )


def serve_from_hbm(call: Call, tiling: Tiling, moved: Sequence[int] = ()) -> Call:
    """Add DMAs around each access to an operand that is in HBM, or that `moved` puts there."""
    sites, outputs = survey(call, tiling), call.first_output
    served = [r for r, operand in enumerate(call.operands) if space_of(operand) == "hbm" and sites.of(r)]
    served += moved
    if not served:
        return call
    for source, output in call.aliases:
        if (source in served or outputs + output in served) and analyse(call).is_read(source):
            call = with_donor(call, output)
    served = [ref + (call.first_output - outputs) * (ref >= outputs) for ref in served]
    changes = {ref: _in_hbm(call.operands[ref], tiling) for ref in served}
    if any(analyse(call).is_written(ref) for ref in served):
        call = in_order(call, range(len(call.grid)))  # two cores could write back the same tile
    for ref, change in changes.items():
        cost = "the copies do not overlap the body"
        call = call.noting(
            "copied each window of an operand to or from HBM as the body uses it",
            "the whole array does not fit in VMEM" if moved else "HBM is reached only by copies",
            argument=call.operands[ref].name,
            cost=cost if change.relayout is None else f"{PADDING_COST}; {cost}",
        )
    return replace_sites(
        change_operands(call, changes),
        tiling,
        lambda site: space_of(site.aval) == "hbm" and site.ref is not None,
        lambda site, access, starts: _through_buffer(site, access, starts, tiling),
    )[0]


def _in_hbm(operand: Operand, tiling: Tiling) -> Change:
    padded = tuple(map(round_up, operand.shape, tiling.copy_tiles(operand.shape, operand.dtype)))
    plain = padded == operand.shape == operand.ref_shape
    return Change(
        operand.replace(shape=padded).in_hbm(),
        None if plain else lambda ref, *step: reshaping.window(ref, operand, [0] * len(padded)),
        padding(operand.shape, padded),
    )


def _through_buffer(site: AccessSite, access: refs.Access, starts: Sequence[Any], tiling: Tiling) -> Any:
    shape, tiles = _enclosing_shape(site, tiling), tiling.copy_tiles(site.aval.shape, site.aval.dtype)
    slices, offsets, spans = [], [], []
    for span, start, size, tile in zip(site.spans, starts, shape, tiles):
        if span.moves and size < span.extent:
            base = frame_base(start, size, span.extent, tile)
        else:
            base = 0 if span.moves else max(min(start, span.extent - size), 0) // tile * tile
        slices.append(pl.ds(base, size))
        offsets.append(
            0 if span.start.multiple % tile == 0 and size < span.extent and not site.masked else start - base
        )
        spans.append(dataclasses.replace(span, start=Alignment(math.gcd(span.start.multiple, tile))))
    window = access.ref.at[tuple(slices)]
    replaces = (
        site.stores and not site.result_used and not site.masked and site.eqn.primitive.name in refs.WRITES
    )

    def use(buffer: Any, semaphore: Any) -> Any:
        if not replaces or shape != tuple(span.size for span in spans):
            copy(window, buffer, semaphore)
        result = rebind(dataclasses.replace(site, spans=tuple(spans)), access, buffer, offsets)
        if site.stores:
            copy(buffer, window, semaphore)
        return result if site.result_used else None

    return pl.run_scoped(use, pltpu.VMEM(shape, site.aval.dtype), pltpu.SemaphoreType.DMA(()))
