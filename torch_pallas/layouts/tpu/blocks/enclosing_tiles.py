"""The whole tiles around a block that may start anywhere: what a TPU can copy to or from HBM."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import windows
from torch_pallas._private.types import Ref
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.operands import Change, Relayout, change_operands, padding, round_up
from torch_pallas.ir.record import Call, Operand, space_of
from torch_pallas.ir.walk import walk
from torch_pallas.layouts.tpu.accesses.alignment import Alignment, Alignments
from torch_pallas.layouts.tpu.accesses.whole_tiles import frame_base, frame_length
from torch_pallas.layouts.tpu.blocks import reshaping
from torch_pallas.layouts.tpu.pipeline.write_back import keeps_writes
from torch_pallas.layouts.tpu.tiling import Tiling

PADDING_COST = "one copy of the array, to pad it"


@dataclass(frozen=True)
class EnclosingTiles:
    operand: Operand
    tiles: tuple[int, ...]
    multiples: tuple[int, ...]  # of the block's first element
    reach: tuple[int, ...]  # the extent that blocks lie within

    @property
    def padded(self) -> tuple[int, ...]:
        return tuple(map(round_up, self.reach, self.tiles))

    @property
    def shape(self) -> tuple[int, ...]:
        lengths = map(frame_length, self.operand.block_shape, self.multiples, self.tiles)
        return tuple(map(min, lengths, self.padded))

    @property
    def relayout(self) -> Relayout | None:
        low = [getattr(dim, "padding", (0, 0))[0] for dim in self.operand.block]
        return padding(self.operand.shape, self.padded, low)

    def bases(self, step: Sequence[Any]) -> list[Any]:
        parts = zip(reshaping.starts_of(self.operand, step), self.shape, self.padded, self.tiles)
        return [0 if size == extent else frame_base(s, size, extent, tile) for s, size, extent, tile in parts]

    def view(self, ref: Ref, *step: Any) -> Any:
        """View the step's block in a ref that holds its enclosing tiles."""
        offsets = []
        for axis, (start, base) in enumerate(zip(reshaping.starts_of(self.operand, step), self.bases(step))):
            size = self.operand.block_shape[axis]
            multiple = int(np.gcd(self.multiples[axis], self.tiles[axis]))
            start = windows.within(start, self.reach[axis] - size)
            offsets.append(0 if multiple == self.tiles[axis] else pl.multiple_of(start - base, multiple))
        return reshaping.window(ref, self.operand, offsets)


def _alignments(call: Call, ref: int, tiling: Tiling) -> list[Alignment]:
    return walk(call.index_map_jaxpr(ref), Alignments(tiling.lenient)).results


def enclosing_tiles_of(call: Call, ref: int, tiling: Tiling) -> EnclosingTiles:
    operand, indices = call.operands[ref], analyse(call).placements[ref].indices
    multiples, reach = [], []
    for dim, size, extent, start, index in zip(
        operand.block, operand.block_shape, operand.shape, _alignments(call, ref, tiling), indices
    ):
        multiples.append(start.multiple * (size if isinstance(dim, pl.Blocked) else 1))
        extent += sum(getattr(dim, "padding", ()))
        if isinstance(dim, pl.Element) and index is not None:
            reach.append(max(extent, index.max() + size))
        else:
            reach.append(round_up(extent, size))
    return EnclosingTiles(operand, tiling.copy_tiles(reach, operand.dtype), tuple(multiples), tuple(reach))


def has_illegal_elements(call: Call, ref: int, tiling: Tiling) -> bool:
    """Whether the ref's block is indexed by element in a way that Mosaic refuses."""
    operand = call.operands[ref]
    if not reshaping.has_elements(operand) or space_of(operand) != "vmem":
        return False
    tiles, indices = tiling.tiles(len(operand.shape), operand.dtype), analyse(call).placements[ref].indices
    return (
        not tiling.allows(operand)
        or any(isinstance(dim, pl.Blocked) or any(getattr(dim, "padding", ())) for dim in operand.block)
        or any(start.proven % tile for start, tile in zip(_alignments(call, ref, tiling), tiles))
        or any(
            i is not None and i.max() + n > end
            for i, n, end in zip(indices, operand.block_shape, operand.shape)
        )
    )


def repair_element_inputs(call: Call, tiling: Tiling) -> Call:
    changes, noted = {}, call
    for ref in range(len(call.prefetch), call.first_output):
        if has_illegal_elements(call, ref, tiling) and not keeps_writes(call, ref):
            enclosing = enclosing_tiles_of(call, ref, tiling)
            changes[ref] = _fetching(enclosing)
            noted = noted.noting(
                f"fetched the tiles around each block, {enclosing.shape}, and gave the body its part",
                "a block indexed by element must be made of whole tiles, with no padding",
                argument=enclosing.operand.name,
                cost=None if enclosing.relayout is None else PADDING_COST,
            )
    return change_operands(noted, changes)


def _fetching(enclosing: EnclosingTiles) -> Change:
    block = tuple(pl.Element(size) for size in enclosing.shape)
    operand = enclosing.operand.replace(
        shape=enclosing.padded, block=block, index_map=lambda *step: tuple(enclosing.bases(step))
    )
    return Change(operand, enclosing.view, enclosing.relayout)
