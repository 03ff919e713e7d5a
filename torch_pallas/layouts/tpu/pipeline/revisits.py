"""Keep what a kernel writes to a block that it leaves and comes back to."""

from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.operands import Refs, change_operands, with_donor
from torch_pallas.ir.record import Call, space_of
from torch_pallas.layouts.tpu.accesses.sites import survey
from torch_pallas.layouts.tpu.blocks import reshaping
from torch_pallas.layouts.tpu.blocks.enclosing_tiles import PADDING_COST, has_illegal_elements
from torch_pallas.layouts.tpu.blocks.staging import stage
from torch_pallas.layouts.tpu.pipeline.write_back import keeps_writes, loses_writes, stays_in_sequence
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.schedule import Reorder, apply, is_legal
from torch_pallas.targets import KIB, MIB

_WHY = "a TPU keeps a block only while consecutive steps use it"
_RESIDENT_BYTES = {"vmem": MIB, "smem": 4 * KIB}


def _losing(call: Call) -> list[int]:
    return [ref for ref in call.blocked if loses_writes(call, ref)]


def repair_order(call: Call) -> Call:
    """Move outward the independent axes that choose the blocks, if that puts more of them in sequence."""
    losing = _losing(call)
    if not losing:
        return call
    analysis, rank = analyse(call), len(call.grid)
    written = [ref for ref in call.blocked if keeps_writes(call, ref)]
    outer = sorted(
        analysis.independent_axes,
        key=lambda axis: sum(axis not in analysis.placements[ref].all_axes for ref in written),
    )
    order = (*outer, *(axis for axis in range(rank) if axis not in outer))
    if order == tuple(range(rank)) or not is_legal(call, op := Reorder(order)):
        return call
    left = _losing(reordered := apply(call, op))
    if len(left) >= len(losing):
        return call
    name = call.operands[min(set(losing) - set(left))].name
    return reordered.noting(op.describe(call), _WHY, argument=name, schedules=True)


def repair_written_inputs(call: Call, tiling: Tiling) -> Call:
    """Make an output of each input whose writes a chip would lose, or would make to the caller's array."""
    for ref in range(len(call.prefetch), call.first_output):
        operand, aliased = call.operands[ref], [output for source, output in call.aliases if source == ref]
        if space_of(operand) == "hbm" and analyse(call).is_written(ref) and not aliased:
            why = "the kernel writes to it in HBM, and the caller's array must stay as it was"
        elif loses_writes(call, ref) or (keeps_writes(call, ref) and has_illegal_elements(call, ref, tiling)):
            why = f"the kernel writes to it, and {_WHY}"
        else:
            continue
        call = _as_output(with_donor(call, aliased[0]) if aliased else call, ref)
        call = call.noting(
            "worked on a copy of an input", why, argument=operand.name, cost="one copy of the array"
        )
    return call


def _as_output(call: Call, ref: int) -> Call:
    refs = Refs(call)
    refs.outputs["copy"], refs.donors["copy"], refs.moved[ref] = call.operands[ref], ref, "copy"
    return refs.apply()


def repair_revisits(call: Call, tiling: Tiling) -> Call:
    for output, operand in enumerate(call.outputs):
        ref = call.first_output + output
        misplaced = has_illegal_elements(call, ref, tiling)
        if not misplaced and not loses_writes(call, ref):
            continue
        sizes = _resident_block(call, ref, tiling)
        if sizes is not None:
            call = change_operands(call, {ref: reshaping.widened(operand, sizes)})
            call = call.noting(f"kept blocks of {sizes} on the chip", _WHY, argument=operand.name)
            continue
        call, enclosing = stage(call, output, tiling)
        cost = "these copies do not overlap the body, and the grid runs on one core"
        call = call.noting(
            f"copied blocks of {enclosing.shape} to and from HBM inside the kernel",
            "a block indexed by element must be made of whole tiles" if misplaced else _WHY,
            argument=operand.name,
            cost=cost if enclosing.relayout is None else f"{PADDING_COST}; {cost}",
        )
    return call


def _resident_block(call: Call, ref: int, tiling: Tiling) -> tuple[int, ...] | None:
    """Return the least block, spanning some dimensions of the array, that stays while it is in use."""
    operand = call.operands[ref]
    if reshaping.has_elements(operand) or ref in survey(call, tiling).pinned:
        return None
    spanning = reshaping.spanning_block(operand, tiling)
    # The dimensions that inner axes of the grid move along are the first to be spanned.
    axes, sizes = analyse(call).placements[ref].axes, list(operand.block_shape)
    for dim in sorted(range(len(sizes)), key=lambda dim: -max(axes[dim], default=-1)):
        sizes[dim] = spanning[dim]
        if tiling.bytes(sizes, operand.dtype) > _RESIDENT_BYTES[space_of(operand)]:
            return None
        if stays_in_sequence(call, ref, sizes):
            return tuple(sizes)
    return None
