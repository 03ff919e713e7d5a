"""Make two axes of one along which steps share an input's blocks, as heads do in grouped-query attention.

    grid (8,), keys at h // 4        grid (2, 4), keys at the first index alone

Each group then has a block of the gradient to itself, so groups stay independent.
"""

from torch_pallas.autograd.common import Flags
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call
from torch_pallas.schedule import Split, apply


def with_groups_apart(call: Call, moving: Flags) -> Call:
    for ref in (ref for ref in range(len(call.prefetch), call.first_output) if moving[ref]):
        placement = analyse(call).placements[ref]
        for axis in sorted(placement.all_axes.difference(placement.follows)):
            if split := _grouping(call, ref, axis):
                return with_groups_apart(apply(call, split), moving)
    return call


def _grouping(call: Call, ref: int, axis: int) -> Split | None:
    """The best split after which the ref's block moves along only one of the two new axes."""
    size = call.grid[axis] or 0
    splits = [Split(axis, inner) for inner in range(2, size // 2 + 1) if size % inner == 0]
    idle = {split: split.idle_axes(call, ref) for split in splits}
    groups = [split for split in reversed(splits) if idle[split] == (False, True)]
    return next(iter(groups + [split for split in splits if idle[split] == (True, False)]), None)
