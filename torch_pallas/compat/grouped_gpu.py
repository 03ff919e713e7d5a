"""`gmm` and `tgmm` on a GPU. Each program finds its own group and rows, so that all of them run side by side."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import gpu, refs
from torch_pallas._private.types import Array, Ref

_FEW = 16  # groups, that a program goes through one by one


def _side(size: int, most: int) -> int:
    return min(max(pl.next_power_of_2(size), 16), most)


def _along(axis: int, start: Array, size: int) -> Array:
    return start + lax.broadcasted_iota(np.int32, (size, 1) if axis == 0 else (1, size), axis)


def _spans(sizes: Ref, first: Ref | Array | int, rows: int, count: int) -> tuple[Array, Array, Array]:
    """Each group's first row, its end, and its place among the `count` matrices. Values out of range are clamped."""
    own = jnp.clip(sizes[...], 0, rows)
    ends = jnp.cumsum(own, dtype=np.int32)
    places = lax.iota(np.int32, len(own)) - (
        first if isinstance(first, int) else jnp.clip(first[0], 0, len(own) - count)
    )
    return jnp.clip(ends - own, 0, rows), jnp.clip(ends, 0, rows), places


def _tile_at_once(
    sizes: Ref, first: Ref | Array | int, m: int, count: int, tm: int, tile: Array
) -> tuple[Array, ...]:
    """Return a tile's first row, the end of its group, and its matrix. They are all 0 for a spare tile."""
    starts, ends, places = _spans(sizes, first, m, count)
    tiles = jnp.where(
        (places >= 0) & (places < count), lax.div(jnp.maximum(ends - starts, 0) + tm - 1, np.int32(tm)), 0
    )
    within = tile - (jnp.cumsum(tiles, dtype=np.int32) - tiles)
    is_own = (within >= 0) & (within < tiles)
    return tuple(jnp.where(is_own, x, 0).sum(dtype=np.int32) for x in (starts + within * tm, ends, places))


def _tile_in_turn(
    sizes: Ref, first: Ref | Array | int, m: int, count: int, tm: int, tile: Array
) -> tuple[Array, ...]:
    """The same in scalars, for which a program's threads need not wait for each other."""
    first = first if isinstance(first, int) else jnp.clip(first[0], 0, sizes.shape[0] - count)
    end = jnp.int32(0)
    found: tuple[Array, ...] = (end, end, end)
    for group in range(sizes.shape[0]):
        start, end, place = end, end + jnp.clip(sizes[group], 0, m - end), jnp.int32(group - first)
        tiles = jnp.where((place >= 0) & (place < count), lax.div(end - start + tm - 1, np.int32(tm)), 0)
        is_own = (tile >= 0) & (tile < tiles)
        found = tuple(jnp.where(is_own, *pair) for pair in zip((start + tile * tm, end, place), found))
        tile -= tiles
    return found


def _operand(first: Array | int) -> Array | None:
    return None if isinstance(first, int) else first.reshape(1)


def _load(ref: Ref, index: tuple[Array, ...], is_inside: Array | None) -> Array:
    if is_inside is None:
        return ref[index]
    shape = jnp.broadcast_shapes(*map(jnp.shape, index))
    return refs.masked_load(ref, index, jnp.broadcast_to(is_inside, shape), jnp.zeros(shape, ref.dtype))


def _product(x: Array, y: Array, axes: tuple[int, int]) -> Array:
    dtype = jnp.promote_types(x.dtype, y.dtype)
    numbers = (axes[:1], axes[1:]), ((), ())
    return lax.dot_general(x.astype(dtype), y.astype(dtype), numbers, preferred_element_type=np.float32)


def gmm(
    lhs: Array, rhs: Array, sizes: Array, first: Array | int, dtype: jnp.dtype, transposed: bool
) -> Array:
    """Each group starts a tile of rows of its own, so there are at most `m // tm + groups` tiles."""
    (m, k), count, n = lhs.shape, len(rhs), rhs.shape[1 if transposed else 2]
    itemsize = max(lhs.itemsize, rhs.itemsize)
    tm, tk, tn = _side(2 * m // len(sizes), 128), _side(k, 128 // itemsize), _side(n, 512 // itemsize)

    def body(sizes: Ref, offset: Ref | None, lhs: Ref, rhs: Ref, _: Ref, out: Ref) -> None:
        find = _tile_in_turn if sizes.shape[0] <= _FEW else _tile_at_once
        start, end, matrix = find(sizes, first if offset is None else offset, m, count, tm, pl.program_id(1))
        column = pl.program_id(0) * tn
        rows = jnp.minimum(_along(0, start, tm), jnp.maximum(end - 1, 0))
        columns = lambda axis: (
            jnp.minimum(_along(axis, column, tn), n - 1) if n % tn else _along(axis, column, tn)
        )

        def add(turn: Array, total: Array) -> Array:
            across, down = (_along(axis, turn * tk, tk) for axis in (1, 0))
            inside = lambda inner: inner < k if k % tk else None
            left = _load(lhs, (rows, across), inside(across))
            if transposed:
                return total + _product(
                    left, _load(rhs, (matrix, columns(0), across), inside(across)), (1, 1)
                )
            return total + _product(left, _load(rhs, (matrix, down, columns(1)), inside(down)), (1, 0))

        turns = jnp.where(start < end, np.int32(pl.cdiv(k, tk)), 0)
        total = lax.fori_loop(np.int32(0), turns, add, jnp.zeros((tm, tn), np.float32))
        place = _along(0, start, tm), _along(1, column, tn)
        refs.masked_store(out, place, total.astype(dtype), (place[0] < end) & (place[1] < n))

    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((m, n), dtype),
        grid=(pl.cdiv(n, tn), min(m // tm + count, m)),
        input_output_aliases={3 + (_operand(first) is not None): 0},
        compiler_params=gpu.TritonParams(),
        name="gmm",
    )(sizes, _operand(first), lhs, rhs, jnp.zeros((m, n), dtype))


def tgmm(lhs: Array, rhs: Array, sizes: Array, first: Array | int, dtype: jnp.dtype, count: int) -> Array:
    """`lhs` is [m, k]. A program adds up one tile of one matrix, over that group's rows."""
    (m, k), n = lhs.shape, rhs.shape[1]
    itemsize = max(lhs.itemsize, rhs.itemsize)
    tm, tk, tn = _side(m, 128 // itemsize), _side(k, 128), _side(n, 512 // itemsize)

    def body(sizes: Ref, offset: Ref | None, lhs: Ref, rhs: Ref, out: Ref) -> None:
        starts, ends, places = _spans(sizes, first if offset is None else offset, m, count)
        start, end = (jnp.where(places == pl.program_id(0), x, 0).sum(dtype=np.int32) for x in (starts, ends))

        def add(turn: Array, total: Array) -> Array:
            rows = _along(0, start + turn * tm, tm)

            def block(ref: Ref, axis: int, side: int) -> Array:
                columns = _along(1, pl.program_id(axis) * side, side)
                return _load(ref, (rows, columns), (rows < end) & (columns < ref.shape[1]))

            return total + _product(block(lhs, 1, tk), block(rhs, 2, tn), (0, 0))

        turns = lax.div(end - start + tm - 1, np.int32(tm))
        out[...] = lax.fori_loop(np.int32(0), turns, add, jnp.zeros((tk, tn), np.float32)).astype(dtype)

    return pl.pallas_call(
        body,
        jax.ShapeDtypeStruct((count, k, n), dtype),
        grid=(count, pl.cdiv(k, tk), pl.cdiv(n, tn)),
        out_specs=pl.BlockSpec((None, tk, tn), lambda *ids: ids),
        name="tgmm",
    )(sizes, _operand(first), lhs, rhs)
