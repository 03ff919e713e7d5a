"""What a grid means, and the operations that reshape it. Each target's policy chooses among them.

axes_of(call)[2]                                   a reduction: `total` is a sum
apply(call, PartialSums(axis=2, runs=8, length=4))     a call with the same results, or `Illegal` and why
"""

from torch_pallas.schedule.axes import Kind, Order, axes_of, loops_of
from torch_pallas.schedule.columns import AsColumns
from torch_pallas.schedule.first_terms import StartFromNothing
from torch_pallas.schedule.gathers import GatherFromRefs
from torch_pallas.schedule.grids import Reorder, Split
from torch_pallas.schedule.loops import GuardInside, LiftLoop, StoreRows
from torch_pallas.schedule.merging import Merge
from torch_pallas.schedule.ops import Illegal, Op, apply, is_legal
from torch_pallas.schedule.owners import Owners
from torch_pallas.schedule.partial_sums import PartialSums
from torch_pallas.schedule.pieces import TileFolds, TileReduction
from torch_pallas.schedule.stages import Separate, Stage
from torch_pallas.schedule.starts import FinishInBranch, StartInBranches
from torch_pallas.schedule.tiles import Tile
from torch_pallas.schedule.windows import Narrow

__all__ = [
    "AsColumns",
    "FinishInBranch",
    "GatherFromRefs",
    "GuardInside",
    "Illegal",
    "Kind",
    "LiftLoop",
    "Merge",
    "Narrow",
    "Op",
    "Order",
    "Owners",
    "PartialSums",
    "Reorder",
    "Separate",
    "Split",
    "Stage",
    "StartFromNothing",
    "StartInBranches",
    "StoreRows",
    "Tile",
    "TileFolds",
    "TileReduction",
    "apply",
    "axes_of",
    "is_legal",
    "loops_of",
]
