"""The larger block that holds the blocks of several merged steps, and the merge factors that are worth trying.

x: block (8, 128) at (i, 0), 4 steps as one         block (32, 128) at (i // 4, 0)
k: block (8, 128) at (min(i, j), 0), 4 along j      block (32, 128) at (min(i, j) // 4, 0)
t: block (1, 128) at (ids[i], 0)                    the whole array
"""

import math
from collections.abc import Sequence

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import PerStep
from torch_pallas.ir.record import Call, space_of
from torch_pallas.layouts.tpu.tiling import Tiling, is_plain
from torch_pallas.schedule.groups import Factors

_MOST_ENUMERATED = 2**20


def can_grow(call: Call, ref: int) -> bool:
    operand = call.operands[ref]
    return operand.is_tiled and is_plain(operand.dtype) and space_of(operand) in ("vmem", "smem")


def ratios(call: Call, ref: int, factors: Factors) -> list[int]:
    """Return, for each dimension, how many of the ref's old blocks make up the block of a merged step."""
    operand, placement = call.operands[ref], analyse(call).placements[ref]
    counts = []
    for dim, (index, axes, followed) in enumerate(zip(placement.indices, placement.axes, placement.follows)):
        if axes.isdisjoint(factors):
            counts.append(1)
        elif followed is not None:
            counts.append(factors[followed])
        else:
            counts.append(_least_ratio(call, index, factors) or operand.index_limit(dim))
    return counts


def _least_ratio(call: Call, index: PerStep | None, factors: Factors) -> int | None:
    grid = call.static_grid or ()
    if index is None:
        return None
    used = [axis for axis in range(len(grid)) if index.moves_along(axis - len(grid))]
    if math.prod(grid[axis] for axis in used) > _MOST_ENUMERATED:
        return None
    low = high = index.at({axis - len(grid): np.arange(grid[axis]) for axis in used})
    for axis in set(used) & set(factors):
        starts = np.arange(0, grid[axis], factors[axis])
        low = np.minimum.reduceat(low, starts, axis - len(grid))
        high = np.maximum.reduceat(high, starts, axis - len(grid))
    least = int((high - low).max()) + 1
    tried = sorted({least, *factors.values(), math.prod(factors.values()), pl.next_power_of_2(least)})
    return next((ratio for ratio in tried if (low // ratio == high // ratio).all()), None)


def ladder(call: Call, axis: int, tiling: Tiling) -> list[int]:
    """Return the merge factors to try along an axis. Each is about twice the last, and gives blocks of whole tiles."""
    size, unit = call.grid[axis] or 1, _unit(call, axis, tiling)
    count = pl.cdiv(size, unit)
    divisors = [n for low in range(1, math.isqrt(count) + 1) if not count % low for n in (low, count // low)]
    rungs = {count}
    for power in range(count.bit_length()):
        near = [n for n in divisors if not size % unit and 2**power <= n < 2 ** (power + 1)]
        rungs.add(min(near, default=2**power))
    return sorted({size if unit * rung >= size else unit * rung for rung in rungs} - {1})


def _unit(call: Call, axis: int, tiling: Tiling) -> int:
    """The least number of steps whose blocks together are whole tiles."""
    units: list[int] = []
    for ref in call.blocked:
        operand, axes = call.operands[ref], analyse(call).placements[ref].axes
        if can_grow(call, ref) and not analyse(call).placements[ref].data_dependent:
            tiles: Sequence[int] = tiling.tiles(len(operand.shape), operand.dtype)
            units += [
                tile // math.gcd(tile, size)
                for tile, size, extent, sources in zip(tiles, operand.block_shape, operand.shape, axes)
                if axis in sources and size < extent
            ]
    return math.lcm(*units)
