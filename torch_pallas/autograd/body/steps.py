"""At which steps of the grid each operation of a body runs, and with what scalars."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from torch_pallas.autograd.body.nodes import Op, Value
from torch_pallas.ir.scalars import Known, apply_known, grid_indices

_MOST_ITERATIONS = 2**20  # over the whole grid; the index of a longer loop is taken as unknown


@dataclass
class Steps:
    """Arrays that broadcast to the grid. Inside a loop they have one more leading axis, for its iterations."""

    known: dict[Value, Known] = field(default_factory=dict)
    may_run: dict[Op, np.ndarray] = field(default_factory=dict)
    unsure: set[Op] = field(default_factory=set)  # the data decides whether these run
    repeated: set[Op] = field(default_factory=set)  # they are in a loop whose iterations are not told apart

    @staticmethod
    def of(ops: Sequence[Op], ids: Sequence[Value], grid: Sequence[int]) -> "Steps":
        steps = Steps(dict(zip(ids, grid_indices(grid))))
        steps._follow(ops, np.ones((1,) * len(grid), bool), tuple(grid), unsure=False, repeated=False)
        return steps

    def __getitem__(self, value: Value) -> Known:
        if value.literal is None:
            return self.known.get(value)
        return value.literal if value.dtype.kind in "biu" else None

    def _follow(
        self, ops: Sequence[Op], reached: np.ndarray, space: tuple[int, ...], unsure: bool, repeated: bool
    ) -> None:
        for op in ops:
            self.may_run[op] = reached
            self.unsure.update([op] * unsure)
            self.repeated.update([op] * repeated)
            if op.kind == "pure":
                self.known.update(zip(op.outs, apply_known(op.eqn, [self[value] for value in op.ins], ())))
            elif op.kind == "cond":
                index = self[op.ins[0]]
                for number, block in enumerate(op.blocks):
                    taken = reached if index is None else reached & (index == number)
                    self._follow(block.ops, taken, space, unsure or index is None, repeated)
            elif op.blocks:
                count = self[op.ins[0]] if op.kind == "loop" else None
                if count is None or int(count.max()) * np.prod(space) > _MOST_ITERATIONS:
                    self._follow(op.blocks[0].ops, reached, space, unsure=True, repeated=True)
                    continue
                iteration = np.arange(count.max(), dtype=np.int32).reshape(-1, *[1] * len(space))
                self.known[op.blocks[0].params[0]] = iteration
                inner = (len(iteration), *space)
                self._follow(op.blocks[0].ops, reached & (iteration < count), inner, unsure, repeated)
