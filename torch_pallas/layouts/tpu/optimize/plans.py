"""Choose merge factors: for each VMEM budget, those that should move the fewest bytes in the fewest steps.

Tracing a candidate takes a tenth of a second, and a grid may have thousands. This rough model looks only at block
shapes, and picks the few candidates that are traced and estimated in full.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jax.experimental import pallas as pl

from torch_pallas.costs.chips import Chip
from torch_pallas.costs.registers import tiled_bytes
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call
from torch_pallas.layouts.tpu import vmem
from torch_pallas.layouts.tpu.optimize import growth, looping
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.schedule import groups

_MOST_AXES, _MOST_APART = 4, 16
_PASSES_OF_A_COPY = 3  # a block that is not whole tiles costs about as much as a copy of its array
_TURN_CYCLES = 100  # the pipeline latency that each iteration of a loop pays


@dataclass(frozen=True)
class Plan:
    factors: groups.Factors
    apart: bool  # as in `LoopOver`: inputs whose blocks are not adjacent get a DMA for each old step
    seconds: float
    vmem_bytes: int


def plans_of(
    call: Call, tiling: Tiling, chip: Chip, fusable: Sequence[int], budgets: Sequence[int]
) -> list[Plan]:
    """Return the best plan for each budget, once each. Steps along the axes in `fusable` need no loop."""
    sketch, plans = _Sketch(call, tiling, chip, fusable), []
    every = list(sketch.plans(max(budgets)))
    for budget in budgets:
        best = min(
            (plan for plan in every if plan.vmem_bytes <= budget), key=lambda p: p.seconds, default=None
        )
        if best is not None and best not in plans:
            plans.append(best)
    return plans


class _Sketch:
    def __init__(self, call: Call, tiling: Tiling, chip: Chip, fusable: Sequence[int]) -> None:
        self.call, self.tiling, self.chip, self.fusable = call, tiling, chip, fusable
        self.buffers = [buffer for buffer in vmem.buffers(call) if buffer.ref is not None]
        self.axes = [placement.all_axes for placement in analyse(call).placements]
        self._ratios = functools.cache(lambda ref, factors: growth.ratios(call, ref, dict(factors)))
        self._is_legal = functools.cache(self._allows)
        self._copies: dict[object, dict[int, list[int]] | None] = {}

    def plans(self, most: int) -> Iterator[Plan]:
        axes = sorted(analyse(self.call).moving_axes)[-_MOST_AXES:]
        for rungs in itertools.product(*([1, *growth.ladder(self.call, a, self.tiling)] for a in axes)):
            factors = {axis: rung for axis, rung in zip(axes, rungs) if rung > 1}
            if not factors or (copies := self._scratch_copies(factors)) is None:
                continue
            last = max(factors)
            may_part = last not in self.fusable and factors[last] <= _MOST_APART
            scattered = [
                ref for ref in self.call.blocked if may_part and looping.is_scattered(self.call, ref, factors)
            ]
            for apart in ([], scattered)[: 1 + bool(scattered)]:
                plan = self._plan(factors, copies, apart)
                if plan is not None and plan.vmem_bytes <= most:
                    yield plan

    def _scratch_copies(self, factors: groups.Factors) -> dict[int, list[int]] | None:
        key = tuple((axis, factor == self.call.grid[axis]) for axis, factor in factors.items())
        if key not in self._copies:
            self._copies[key] = groups.scratch_copies(self.call, factors)
        return self._copies[key]

    def _plan(
        self, factors: groups.Factors, copies: dict[int, list[int]], apart: Sequence[int]
    ) -> Plan | None:
        call, grid, held, moved = self.call, groups.merged_grid(self.call, factors), 0, 0
        for buffer in self.buffers:
            ref, shape, count = buffer.ref or 0, buffer.shape, 1
            if ref not in call.blocked:
                held += buffer.bytes(self.tiling) * math.prod(factors[axis] for axis in copies.get(ref, ()))
                continue
            own = tuple((axis, factor) for axis, factor in factors.items() if axis in self.axes[ref])
            if ref in apart:
                count = factors[max(factors)]
            elif own and not growth.can_grow(call, ref):
                return None
            else:
                shape = tuple(size * ratio for size, ratio in zip(shape, self._ratios(ref, own)))
            stays = all(size >= extent for size, extent in zip(shape, call.operands[ref].shape))
            moving = [axis for axis in self.axes[ref] if grid[axis] > 1 and not stays]
            held += count * self.tiling.bytes(shape, buffer.dtype) * (2 if moving else 1)
            # The first or the last DMA overlaps no compute, so one more is counted.
            fetches = math.prod(grid[: max(moving, default=-1) + 1]) + 1
            passes = 1 if self._is_legal(ref, shape) else _PASSES_OF_A_COPY
            moved += passes * count * fetches * tiled_bytes(shape, buffer.dtype, self.chip)
        steps = math.prod(grid)
        turns = steps * math.prod(factor for axis, factor in factors.items() if axis not in self.fusable)
        seconds = (
            moved / self.chip.hbm_bandwidth
            + steps * self.chip.latency
            + turns * _TURN_CYCLES / self.chip.hertz
        )
        return Plan(factors, bool(apart), seconds, held)

    def _allows(self, ref: int, block: Sequence[int]) -> bool:
        operand = self.call.operands[ref]
        return self.tiling.allows(
            operand.replace(block=tuple(map(pl.Blocked, map(min, block, operand.shape))))
        )
