"""The ways to give an operand another block while the body sees the old one."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private.types import Array, Ref
from torch_pallas.ir.operands import Change, Relayout, padding, round_up
from torch_pallas.ir.record import Operand
from torch_pallas.layouts.tpu.tiling import LANES, Tiling


def reach_of(operand: Operand) -> tuple[int, ...]:
    """The array's shape with its ragged last blocks filled out."""
    return tuple(map(round_up, operand.shape, operand.block_shape))


def has_elements(operand: Operand) -> bool:
    return any(isinstance(dim, pl.Element) for dim in operand.block)


def spanning_block(operand: Operand, tiling: Tiling) -> tuple[int, ...]:
    """The least legal block that holds every old one."""
    reach = reach_of(operand)
    if len(reach) == 1 and reach != operand.shape:
        return (round_up(reach[0], tiling.vector_tile(reach[0], operand.dtype)),)
    tiles = tiling.tiles(len(reach), operand.dtype)
    return tuple(
        n if n == extent else round_up(n, tile) for extent, n, tile in zip(operand.shape, reach, tiles)
    )


def starts_of(operand: Operand, step: Sequence[Any]) -> list[Any]:
    """The first element of the step's block."""
    indices = (jnp.asarray(index, jnp.int32) for index in operand.index_map(*step))
    return [
        i * dim.block_size if isinstance(dim, pl.Blocked) else i for dim, i in zip(operand.block, indices)
    ]


def window(ref: Ref, operand: Operand, offsets: Sequence[Any]) -> Any:
    """View the block of `operand` that lies at `offsets` of `ref`. An offset of None is squeezed already."""
    return ref.at[
        tuple(
            offset if isinstance(dim, pl.Squeezed) else pl.ds(offset, dim.block_size)
            for dim, offset in zip(operand.block, offsets)
            if offset is not None
        )
    ]


def widened(operand: Operand, sizes: Sequence[int]) -> Change:
    """Fetch blocks of `sizes`, each a multiple of the old size or the whole array. Nothing is copied."""
    old, reach, rank = operand.block_shape, reach_of(operand), len(sizes)
    kept = [sizes[axis] == old[axis] and axis < rank - 2 for axis in range(rank)]

    def place(axis: int, index: Array) -> tuple[Any, Any]:
        if sizes[axis] == old[axis]:
            return index, None if kept[axis] and isinstance(operand.block[axis], pl.Squeezed) else 0
        if reach[axis] == old[axis]:
            return 0, 0
        index, ratio = jnp.asarray(index, jnp.int32), np.int32(sizes[axis] // old[axis])
        outer, inner = (
            (0, index) if sizes[axis] >= reach[axis] else (lax.div(index, ratio), lax.rem(index, ratio))
        )
        return outer, inner * old[axis]

    def places(step: Sequence[Any]) -> list[tuple[Any, Any]]:
        return [place(axis, index) for axis, index in enumerate(operand.index_map(*step))]

    return Change(
        operand.replace(
            block=tuple(
                dim if keep else pl.Blocked(size) for dim, keep, size in zip(operand.block, kept, sizes)
            ),
            index_map=lambda *step: tuple(index for index, _ in places(step)),
        ),
        lambda ref, *step: window(ref, operand, [offset for _, offset in places(step)]),
    )


def with_unit_dimensions(operand: Operand, rank: int) -> Change:
    """View the array with leading dimensions of size one."""
    extra = rank - len(operand.shape)
    shape = (1,) * extra + operand.shape
    kind = pl.Element if has_elements(operand) else pl.Blocked
    block = (*[kind(1)] * extra, *(kind(1) if isinstance(dim, pl.Squeezed) else dim for dim in operand.block))
    index = (*[0] * extra, *(0 if isinstance(dim, pl.Squeezed) else slice(None) for dim in operand.block))

    def index_map(*step: Any) -> tuple[Any, ...]:
        return (*[0] * extra, *operand.index_map(*step))

    return Change(
        operand.replace(shape=shape, block=block, index_map=index_map),
        lambda ref, *step: ref.at[index],
        Relayout(("reshape", shape), lambda x: x.reshape(shape), lambda x: x.reshape(operand.shape)),
    )


def retiled(operand: Operand, tiling: Tiling) -> Change:
    """Copy the array so that the block's last two dimensions come last, and whole if they are unaligned."""
    shape, sizes, rank = operand.shape, operand.block_shape, len(operand.shape)
    minor = [axis for axis in range(rank) if not isinstance(operand.block[axis], pl.Squeezed)][-2:]
    tiles = dict(zip(reversed(minor), (LANES, tiling.block_rows(operand.dtype))))
    cut = [axis for axis in minor if sizes[axis] != shape[axis] and sizes[axis] % tiles[axis]]
    outer, units = [axis for axis in range(rank) if axis in cut or axis not in minor], 2 - len(minor)
    padded = [round_up(shape[axis], sizes[axis]) if axis in cut else shape[axis] for axis in range(rank)]
    parts = [(n // sizes[axis], sizes[axis]) if axis in cut else (n,) for axis, n in enumerate(padded)]
    first = np.cumsum([0, *map(len, parts)]).tolist()
    order = [*(first[axis] for axis in outer), *(first[axis + 1] - 1 for axis in minor)]
    flat = [size for part in parts for size in part]
    moved = [flat[axis] for axis in order]
    final = (*moved[: len(outer)], *[1] * units, *moved[len(outer) :])
    pad = padding(shape, padded) or Relayout(None, lambda x: x, lambda x: x)

    def index_map(*step: Any) -> tuple[Any, ...]:
        old = operand.index_map(*step)
        return (
            *(old[axis] for axis in outer),
            *[0] * units,
            *(0 if axis in cut else old[axis] for axis in minor),
        )

    block = [pl.Squeezed() if axis in cut else operand.block[axis] for axis in outer]
    block += [*[pl.Blocked(1)] * units, *(operand.block[axis] for axis in minor)]
    return Change(
        operand.replace(shape=final, block=tuple(block), index_map=index_map),
        (lambda ref, *step: ref.at[(*[slice(None)] * (len(ref.shape) - 2), *[0] * units)]) if units else None,
        Relayout(
            ("retile", final, *order),
            lambda x: pad.enter(x).reshape(flat).transpose(order).reshape(final),
            lambda x: pad.leave(x.reshape(moved).transpose(np.argsort(order).tolist()).reshape(padded)),
        ),
    )
