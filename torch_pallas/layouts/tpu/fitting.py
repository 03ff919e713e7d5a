"""Make a call fit in VMEM: split its blocks, else raise its limit, else leave arrays in HBM, else refuse."""

import math
from collections.abc import Callable, Sequence

from jax.experimental.pallas import tpu as pltpu

from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.operands import round_up
from torch_pallas.ir.record import Call
from torch_pallas.layouts.tpu import vmem
from torch_pallas.layouts.tpu.tiling import LANES, Tiling
from torch_pallas.layouts.tpu.vmem import Buffer, size_text
from torch_pallas.schedule import Tile, apply, is_legal, tiles
from torch_pallas.schedule.tiles import Dimension
from torch_pallas.targets import MIB, TpuTarget

# Applies every other repair. Where its second argument is true, it also leaves large arrays in HBM.
Finish = Callable[[Call, bool], Call]
# Asks the offline compiler whether a call runs out of VMEM. None where it cannot be asked.
Overflows = Callable[[Call], bool | None]


def fit(
    call: Call, name: str, target: TpuTarget, tiling: Tiling, finish: Finish, overflows: Overflows
) -> Call:
    done, limit = finish(call, False), vmem.limit_of(call, target)
    fixed, most = vmem.needs(done, tiling)
    if most <= limit:
        return done
    verdict = True if fixed > limit else overflows(done)
    if verdict is False:
        return done
    what = f"its blocks need {size_text(fixed)}" if fixed > limit else f"it may need {size_text(most)}"
    why = f"{what} of VMEM and the limit is {size_text(limit)}"
    if verdict is None and most <= target.vmem_bytes:
        # Nothing shows that it does not fit, so its blocks stay. A higher limit does no harm.
        return with_limit(done, min(round_up(most + most // 4, MIB), target.vmem_bytes), limit, why)
    smaller = _split(call, tiling, most, limit // 2, why)
    if smaller is not call:
        done = finish(smaller, False)
        fixed, most = vmem.needs(done, tiling)
        if most <= limit:
            return done
    if most > target.vmem_bytes:
        done = finish(smaller, True)
        fixed, most = vmem.needs(done, tiling)
        if most <= limit:
            return done
    roomy = with_limit(done, min(round_up(most + most // 4, MIB), target.vmem_bytes), limit, why)
    if fixed > target.vmem_bytes or (most > target.vmem_bytes and overflows(roomy)):
        raise _refusal(call, name, target, tiling, fixed if fixed > target.vmem_bytes else None)
    return roomy


def with_limit(call: Call, size: int, old: int, why: str) -> Call:
    if size <= old:
        return call
    params = (call.compiler_params or pltpu.CompilerParams()).replace(vmem_limit_bytes=size)
    return call.replace(compiler_params=params).guarding(f"raised the VMEM limit to {size_text(size)}", why)


def _split(call: Call, tiling: Tiling, need: int, goal: int, why: str) -> Call:
    """Keep halving the dimension that saves the most, until the call should need no more than `goal`."""
    dimensions, buffers = tiles.splittable(call), vmem.buffers(call)
    pieces = {dimension: dimension.size for dimension in dimensions}
    # The body's values, and the buffers that other repairs add, are taken to shrink with the blocks.
    rest = max(need - vmem.total(buffers, tiling), 0)
    cut = {ref for dimension in dimensions for ref in dimension.ref_axes}
    buffers = [buffer.moving() if buffer.ref in cut else buffer for buffer in buffers]

    def estimate(sizes: dict[Dimension, int]) -> float:
        resized = [_resized(call, buffer, sizes) for buffer in buffers]
        return vmem.total(resized, tiling) + rest * math.prod(n / d.size for d, n in sizes.items())

    while estimate(pieces) > goal:
        halves = [
            {**pieces, d: n} for d in dimensions if (n := _half(call, d, pieces[d], tiling)) is not None
        ]
        best = min(halves, key=estimate, default=None)
        if best is None or estimate(best) > 0.97 * estimate(pieces):
            break
        pieces = best
    if estimate(pieces) > 0.9 * need:
        return call
    before = call
    for dimension, piece in pieces.items():
        if piece < dimension.size and is_legal(call, tile := Tile.along(dimension, piece)):
            call = apply(call, tile)
    for old, new in zip(before.outputs, call.outputs):
        cost = "one copy of the array, to pad it" if new.shape != old.shape else None
        what = f"split blocks of {old.block_shape} into {new.block_shape}"
        call = call.noting(what, why, argument=old.name, cost=cost, schedules=True)
    return call


def _axis_in(call: Call, buffer: Buffer, dimension: Dimension) -> int | None:
    if buffer.ref is None or buffer.ref not in dimension.ref_axes:
        return None
    axis = dimension.ref_axes[buffer.ref]
    return axis if buffer.array is None else tiles.array_axis(call.operands[buffer.ref], axis)


def _resized(call: Call, buffer: Buffer, pieces: dict[Dimension, int]) -> Buffer:
    return buffer.resized({a: n for d, n in pieces.items() if (a := _axis_in(call, buffer, d)) is not None})


def _half(call: Call, dimension: Dimension, piece: int, tiling: Tiling) -> int | None:
    """Return the next smaller piece, of whole tiles if it can be."""
    tile = 1
    for buffer in vmem.buffers(call):
        axis = _axis_in(call, buffer, dimension)
        if axis is not None:
            own = tiling.tiles(len(buffer.shape), buffer.dtype)[axis]
            tile = max(tile, own if piece > 2 * own else min(own, LANES))
    sizes: Sequence[int] = range(round_up(-(-piece // 2), tile), 0, -tile)
    dividing = next((n for n in sizes[:4096] if dimension.size % n == 0 and n < piece), None)
    if not tiles.must_divide(call, dimension):
        return dividing if dividing and 4 * dividing > piece else next((n for n in sizes if n < piece), None)
    if dividing or piece <= tile:
        return dividing
    return next((n for n in range(piece // 2, tile - 1, -1) if dimension.size % n == 0), None)


def _refusal(call: Call, name: str, target: TpuTarget, tiling: Tiling, fixed: int | None) -> UnsupportedError:
    buffers, values = vmem.buffers(call), vmem.live_bytes(call.jaxpr, tiling)
    own = vmem.total(buffers, tiling)
    need = (
        f"its blocks need {size_text(fixed)}"
        if fixed
        else f"its blocks and values need {size_text(own + values)}"
    )
    room = int(target.vmem_limit * own / max(own + values, 1))
    fitting = vmem.block_that_fits(buffers, tiling, room) if buffers else None
    return UnsupportedError(
        f"{name} cannot run on {target}: {need} of VMEM and the chip has {size_text(target.vmem_bytes)}.",
        location=call.location,
        details=vmem.table(buffers, tiling)
        + ([] if fixed else [f"values in the body, up to {size_text(values)}"]),
        # We cut the blocks ourselves wherever that provably keeps the result, so here it may not.
        remedy=(
            f"Blocks of {fitting.shape} for `{fitting.name}` would fit" if fitting else "Use smaller blocks"
        )
        + ", but the result changes unless the body does too: what it reduces or mixes across a block must then "
        "be accumulated over the grid's steps.",
    )
