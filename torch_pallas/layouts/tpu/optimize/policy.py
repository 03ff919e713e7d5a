"""How a TPU merges grid steps: `Merge` where the body allows it, else `Batch`, and `LoopOver` for the other axes."""

import math
from collections.abc import Sequence

from jax.experimental import pallas as pl

from torch_pallas.costs import estimate_call
from torch_pallas.costs.chips import chip_of
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call
from torch_pallas.layouts.tpu.optimize.batching import Batch
from torch_pallas.layouts.tpu.optimize.looping import LoopOver
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.schedule import Merge, Op, apply, is_legal
from torch_pallas.schedule.groups import Factors
from torch_pallas.targets import TpuTarget

_MOST_UNROLLED, _TURN_CYCLES = 8, 1000  # an iteration this long hides the pipeline latency


def fusable_axes(call: Call) -> list[int]:
    """The axes along which steps can be merged without a loop."""
    ways = lambda axis: (Merge(axis, 1), Batch(axis, call.grid[axis] or 1))
    return [
        axis for axis in sorted(analyse(call).moving_axes) if any(is_legal(call, op) for op in ways(axis))
    ]


def merged(
    call: Call, factors: Factors, apart: bool, fusable: Sequence[int], target: TpuTarget, tiling: Tiling
) -> tuple[Call, str] | None:
    """Return the call with its steps merged, and a description. None if that could change the result."""
    left, said, old = dict(factors), {}, call.grid
    for axis in sorted(left.keys() & set(fusable), reverse=True):
        ways: list[Op] = [Merge(axis, left[axis]), Batch(axis, left[axis])]
        if op := next((op for op in ways if is_legal(call, op)), None):
            said[axis], call = op.describe(call), apply(call, op)
            del left[axis]
    if left:
        if not is_legal(call, op := LoopOver(left, tiling, _unroll(call, target), apart)):
            return None
        said[min(left)], call = op.describe(call), apply(call, op)
    return (
        call,
        f"merged steps of the grid {old} into {call.grid}: {', '.join(said[a] for a in sorted(said))}",
    )


def _unroll(call: Call, target: TpuTarget) -> int:
    part = estimate_call(call, target)
    cycles = max(part.busy.get(unit, 0) for unit in ("matrix", "vector")) * chip_of(target).hertz / part.steps
    return min(pl.next_power_of_2(math.ceil(_TURN_CYCLES / max(cycles, 1))), _MOST_UNROLLED)
