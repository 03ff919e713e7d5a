"""For each operation of a body, the grid steps at which it may run, and the values of its integer scalars there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch_pallas.autograd.body.nodes import Op, SsaValue
from torch_pallas.ir.analyses.scalars import Scalars
from torch_pallas.ir.grid.per_step import ALWAYS, Known, PerStep, static_indices

_MOST_ITERATIONS = 2**20  # over the whole grid; the index of a longer loop is taken as unknown


@dataclass
class Steps:
    """Inside a loop, each `PerStep` has one more leading axis, for the iterations."""

    known: dict[SsaValue, Known] = field(default_factory=dict)
    may_run: dict[Op, PerStep] = field(default_factory=dict)
    unsure: set[Op] = field(default_factory=set)  # whether these run depends on data
    repeated: set[Op] = field(default_factory=set)  # these are in a loop whose iterations are not tracked

    @staticmethod
    def of(ops: Sequence[Op], ids: Sequence[SsaValue], grid: Sequence[int]) -> "Steps":
        steps = Steps(dict(zip(ids, static_indices(grid))))
        steps._follow(ops, ALWAYS, tuple(grid), unsure=False, repeated=False)
        return steps

    def __getitem__(self, value: SsaValue) -> Known:
        if value.literal is None:
            return self.known.get(value)
        return PerStep.of(value.literal) if value.dtype.kind in "biu" else None

    def _follow(
        self, ops: Sequence[Op], reached: PerStep, space: tuple[int, ...], unsure: bool, repeated: bool
    ) -> None:
        for op in ops:
            self.may_run[op] = reached
            self.unsure.update([op] * unsure)
            self.repeated.update([op] * repeated)
            if op.kind == "pure":
                self.known.update(zip(op.outs, Scalars().apply(op.eqn, [self[value] for value in op.ins])))
            elif op.kind == "cond":
                index = self[op.ins[0]]
                for number, block in enumerate(op.blocks):
                    taken = reached if index is None else reached & index.equals(number)
                    self._follow(block.ops, taken, space, unsure or index is None, repeated)
            elif op.blocks:
                count = self[op.ins[0]] if op.kind == "loop" else None
                if count is None or count.max() * math.prod(space) > _MOST_ITERATIONS:
                    self._follow(op.blocks[0].ops, reached, space, unsure=True, repeated=True)
                    continue
                iteration = PerStep.index(max(count.max(), 0), len(space))
                self.known[op.blocks[0].params[0]] = iteration
                inner = (max(count.max(), 0), *space)
                self._follow(op.blocks[0].ops, reached & (iteration < count), inner, unsure, repeated)
