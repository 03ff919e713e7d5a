"""Carry out a plan: each axis is merged in the best way that its body allows, and a loop serves for the rest."""

import math
from collections.abc import Sequence

from jax.experimental import pallas as pl

from torch_pallas.costs import estimate_call
from torch_pallas.costs.chips import chip_of
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call
from torch_pallas.layouts.tpu.optimize.batching import batched
from torch_pallas.layouts.tpu.optimize.groups import Factors
from torch_pallas.layouts.tpu.optimize.looping import looped
from torch_pallas.layouts.tpu.optimize.widening import widening_of
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.targets import TpuTarget

_MOST_UNROLLED, _TURN_CYCLES = 8, 1000  # a turn of this length hides the delays of its units


def fusable_axes(call: Call) -> list[int]:
    return [
        axis
        for axis in sorted(analyse(call).moving_axes)
        if widening_of(call, axis) or batched(call, axis, call.grid[axis] or 1)
    ]


def merged(
    call: Call, factors: Factors, apart: bool, fusable: Sequence[int], target: TpuTarget, tiling: Tiling
) -> tuple[Call, str] | None:
    """Return the call with its steps merged, and what was done. None if the plan could change the result."""
    left, ways, old = dict(factors), {}, call.grid
    for axis in sorted(left.keys() & set(fusable), reverse=True):
        widening = widening_of(call, axis)
        if widening is not None and widening.allows(left[axis]):
            call = widening.merged(left.pop(axis))
            ways[axis] = "as one longer reduction" if widening.shared.has_totals else "as one larger block"
        elif (batch := batched(call, axis, left[axis])) is not None:
            call, ways[axis] = batch, "as one batch"
            del left[axis]
    if left:
        part = estimate_call(call, target)
        cycles = (
            max(part.busy.get(unit, 0) for unit in ("matrix", "vector")) * chip_of(target).hertz / part.steps
        )
        unroll = min(pl.next_power_of_2(math.ceil(_TURN_CYCLES / max(cycles, 1))), _MOST_UNROLLED)
        if (result := looped(call, left, tiling, unroll, apart)) is None:
            return None
        call = result
        ways.update(dict.fromkeys(left, "in a loop"))
    parts = ", ".join(f"{factors[axis]} along axis {axis} {way}" for axis, way in sorted(ways.items()))
    return call, f"merged steps of the grid {old} into {call.grid}: {parts}"
