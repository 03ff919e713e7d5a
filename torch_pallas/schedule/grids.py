"""The operations that change the grid alone. Each step keeps its blocks and its body."""

from dataclasses import dataclass, replace

import numpy as np

from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call
from torch_pallas.schedule.ops import Op, check_refs_tell_all, require
from torch_pallas.schedule.remap import Remap

_MOST_LISTED = 2**18  # steps for which an index map is listed


@dataclass(frozen=True)
class Reorder(Op):
    """Axis `n` of the new grid is axis `order[n]` of the old one."""

    order: tuple[int, ...]

    def check(self, call: Call) -> None:
        check_refs_tell_all(call)
        analysis, place = analyse(call), self.order.index
        carried = sorted(analysis.moving_axes - set(analysis.independent_axes))
        require(carried == sorted(carried, key=place), "axes whose steps hand on a ref would change places")
        for ref in call.unblocked:
            own = analysis.carried_axes(ref)
            require(
                not any(b < a and place(a) < place(b) for a in own for b in analysis.moving_axes - own),
                "other steps would come between those that hand on a scratch",
            )

    def rewrite(self, call: Call) -> Call:
        return Remap(call, [call.grid[axis] for axis in self.order], self.order).apply()

    def describe(self, call: Call) -> str:
        return f"ran the grid's axes in the order {self.order}"


@dataclass(frozen=True)
class Split(Op):
    """Make two axes of one, of which the second has `inner` steps. The steps keep their order."""

    axis: int
    inner: int

    def check(self, call: Call) -> None:
        size = call.grid[self.axis]
        require(
            size and size % self.inner == 0, "the size of the axis is not a known multiple of the new one"
        )

    def rewrite(self, call: Call) -> Call:
        axis, inner, rank = self.axis, self.inner, len(call.grid)
        grid = (*call.grid[:axis], (call.grid[axis] or 0) // inner, inner, *call.grid[axis + 1 :])
        sources = (*range(axis + 1), *range(axis, rank))
        remap = Remap(call, grid, sources, {axis: lambda at: at(axis) * inner + at(axis + 1)})
        # An index map leaves out the new axis that does not move its block, so that the analysis sees that.
        simpler = {(False, True): lambda at: at(axis) * inner, (True, False): lambda at: at(axis + 1)}
        simpler[True, True] = lambda at: np.int32(0)
        indices = {ref: simpler.get(self.idle_axes(call, ref)) for ref in call.blocked}
        return remap.apply(
            {
                ref: replace(remap, computed={axis: f}).moved(call.operands[ref])
                for ref, f in indices.items()
                if f
            }
        )

    def describe(self, call: Call) -> str:
        return f"split grid axis {self.axis} into groups of {self.inner} steps"

    def idle_axes(self, call: Call, ref: int) -> tuple[bool, bool]:
        """Whether the ref's block is known to stay the same along each of the two new axes."""
        placement, axis = analyse(call).placements[ref], self.axis
        indices = [index for index, axes in zip(placement.indices, placement.axes) if axis in axes]
        used = frozenset().union(*(axes for axes in placement.axes if axis in axes))
        shape = [size or 0 if n in used else 1 for n, size in enumerate(call.grid)]
        if not indices or None in indices or not 0 < np.prod(shape) <= _MOST_LISTED:
            return False, False
        listed = np.stack([index.listed(shape) for index in indices if index], -1)
        cut = np.moveaxis(listed, axis, 0).reshape(shape[axis] // self.inner, self.inner, -1)
        return bool((cut == cut[:1]).all()), bool((cut == cut[:, :1]).all())
