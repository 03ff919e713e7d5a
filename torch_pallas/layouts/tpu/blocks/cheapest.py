"""Give each operand a block that the chip accepts, by the cheapest way that applies."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.operands import Change, change_operands
from torch_pallas.ir.record import Call, Operand, describe, space_of
from torch_pallas.layouts.tpu.accesses.sites import survey
from torch_pallas.layouts.tpu.blocks import reshaping
from torch_pallas.layouts.tpu.pipeline.write_back import stays_in_sequence
from torch_pallas.layouts.tpu.tiling import LANES, REGISTER, Tiling, is_plain, packing
from torch_pallas.rewrites.tpu.choices import Choices, Way
from torch_pallas.schedule.remap import Remap
from torch_pallas.targets import KIB, MIB

_SMEM_ELEMENTS = 256  # a v3 has 16 KiB of SMEM in all
_WIDE_BYTES = 256 * KIB  # beyond this, rotating a block's window costs more than one copy of the array
_WIDE_ROW_BYTES = 2 * MIB  # single 32-bit rows need no rotation
_WIDEST_BYTES = 4 * MIB  # up to this, `optimize=True` lets the estimate decide


@dataclass(frozen=True)
class _Need:
    call: Call
    ref: int
    tiling: Tiling
    legal: bool  # whether the block is, so that only the body's loads and stores need help
    choices: Choices

    @property
    def operand(self) -> Operand:
        return self.call.operands[self.ref]

    @property
    def movable(self) -> bool:
        """Whether the body only loads and stores plain windows, which can be moved anywhere."""
        return self.ref not in survey(self.call, self.tiling).pinned


_Found = tuple[Change, str, str | None] | None  # with what was done and what it costs


def repair_blocks(call: Call, tiling: Tiling, choices: Choices) -> Call:
    changes, noted = {}, call
    for ref in call.blocked:
        operand, space = call.operands[ref], space_of(call.operands[ref])
        if not operand.is_tiled or not is_plain(operand.dtype) or space not in ("vmem", "smem", "hbm"):
            continue
        whole = operand.block_shape == operand.shape
        need = _Need(call, ref, tiling, whole if space == "hbm" else tiling.allows(operand), choices)
        if need.legal and (space != "vmem" or not survey(call, tiling).troubled(ref)):
            continue
        repaired = next(filter(None, (way(need) for way in _WAYS)), None)
        if repaired is not None:
            changes[ref] = repaired[0]
            noted = noted.noting(repaired[1], _why(need), argument=operand.name, cost=repaired[2])
    return change_operands(noted, changes)


def repair_missing_grid(call: Call) -> Call:
    if call.grid or all(operand.block_shape == operand.shape for operand in call.operands):
        return call

    params = call.compiler_params and call.compiler_params.replace(dimension_semantics=None)
    stepped = Remap.with_first_axis(call, 1).apply(compiler_params=params)
    return stepped.noting(
        "gave the call a grid of one step", "Mosaic takes blocks only where there is a grid"
    )


def _why(need: _Need) -> str:
    operand = need.operand
    if need.legal:
        return next(site.obstacle for site in survey(need.call, need.tiling).of(need.ref) if site.obstacle)
    if space_of(operand) == "hbm":
        return "an operand in HBM has no blocks"
    if not operand.shape:
        return "a TPU has no blocks of rank 0"
    start = f"blocks of {operand.block_shape} do not fit {describe(operand)}"
    if len(operand.shape) == 1:
        return f"{start}, which XLA tiles as T({need.tiling.vector_tile(operand.shape[0], operand.dtype)})"
    return f"{start}, which is tiled as ({need.tiling.block_rows(operand.dtype)}, {LANES})"


def _left_in_hbm(need: _Need) -> _Found:
    operand = need.operand
    if space_of(operand) == "hbm":
        return reshaping.widened(operand, operand.shape), "passed the whole array", None
    if need.ref < need.call.first_output and operand.shape and analyse(need.call).is_unused(need.ref):
        return Change(operand.in_hbm()), "left an unread input in HBM", None
    return None


def _as_scalars(need: _Need) -> _Found:
    operand, call = need.operand, need.call
    small = len(operand.shape) < 2 and math.prod(reshaping.reach_of(operand)) <= _SMEM_ELEMENTS
    scalar = all(site.shape == () for site in survey(call, need.tiling).of(need.ref))
    if not (small and scalar and need.movable and operand.dtype.itemsize == 4) or call.is_aliased(need.ref):
        return None
    if operand.shape != reshaping.reach_of(operand):
        return None
    change = (
        reshaping.widened(operand, operand.shape)
        if operand.shape
        else reshaping.with_unit_dimensions(operand, 1)
    )
    moved = dataclasses.replace(change, operand=change.operand.replace(memory_space=pltpu.SMEM))
    return moved, "kept an array of scalars in SMEM", None


def _from_rank_zero(need: _Need) -> _Found:
    if need.operand.shape:
        return None
    return reshaping.with_unit_dimensions(need.operand, 2), "viewed a scalar as (1, 1)", None


def _as_row(need: _Need, free_only: bool = True) -> _Found:
    operand = need.operand
    if len(operand.shape) != 1 or space_of(operand) != "vmem" or (need.legal and not need.movable):
        return None
    if free_only and not need.legal and operand.shape[0] <= REGISTER:
        return None  # one tile holds it all, and on a v5p XLA would stage the bitcast through VMEM
    change = reshaping.with_unit_dimensions(operand, 2)
    free = need.tiling.row_is_free(operand.shape[0], operand.dtype)
    if not need.tiling.allows(change.operand) or (free_only and not free):
        return None
    return change, f"viewed the vector as {change.operand.shape}", None if free else "one copy of the array"


def _wider_blocks(need: _Need) -> Iterator[tuple[int, ...]]:
    """Yield the least legal block that is made of whole old ones, then ones that span more of the array."""
    operand, tiling = need.operand, need.tiling
    tiles = tiling.tiles(len(operand.shape), operand.dtype)
    spanning = reshaping.spanning_block(operand, tiling)
    sizes = [
        size if size == extent and len(tiles) > 1 else min(math.lcm(size, tile), whole)
        for size, extent, tile, whole in zip(operand.block_shape, operand.shape, tiles, spanning)
    ]
    for axis in range(len(sizes), -1, -1):
        yield (*sizes[:axis], *spanning[axis:])


def _widened(need: _Need) -> _Found:
    operand, tiling = need.operand, need.tiling
    if not need.movable or need.legal:
        return None
    one_row = packing(operand.dtype) == 1 and operand.block_shape[-2:] == (1, operand.shape[-1])
    most = 4 * REGISTER if space_of(operand) == "smem" else _WIDE_ROW_BYTES if one_row else _WIDE_BYTES
    if not one_row and math.prod(operand.block_shape[:-2]) > 1:
        most //= 4  # each matrix of the stack is rotated on its own
    for sizes in _wider_blocks(need):
        change = reshaping.widened(operand, sizes)
        size = tiling.bytes(sizes, operand.dtype)
        is_tried = space_of(operand) == "vmem" and most < size <= _WIDEST_BYTES
        if sizes == operand.block_shape or (
            size > most and not (is_tried and need.choices.take(Way.WIDE_BLOCKS))
        ):
            return None
        if tiling.allows(change.operand) and stays_in_sequence(need.call, need.ref, sizes):
            return change, f"fetched blocks of {sizes} and gave the body its part of each", None
    return None


def _unsqueezed(need: _Need) -> _Found:
    operand = need.operand
    if not need.legal or not any(isinstance(dim, pl.Squeezed) for dim in operand.block[-2:]):
        return None
    return reshaping.widened(operand, operand.block_shape), "kept a squeezed minor dimension", None


def _retiled(need: _Need) -> _Found:
    if need.legal:
        return None
    change = reshaping.retiled(need.operand, need.tiling)
    old, new = (need.tiling.bytes(o.shape, o.dtype) for o in (need.operand, change.operand))
    cost = "one copy of the array" + (
        f", padded to {new / old:.1f} times its size" if new > 1.05 * old else ""
    )
    return change, f"laid the array out as {change.operand.shape}", cost


def _as_copied_row(need: _Need) -> _Found:
    return None if need.legal else _as_row(need, free_only=False)


_WAYS: tuple[Callable[[_Need], _Found], ...] = (
    _left_in_hbm,
    _as_scalars,
    _from_rank_zero,
    _as_row,
    _widened,
    _as_copied_row,
    _unsqueezed,
    _retiled,
)
