"""`gmm` and `tgmm`: JAX's Megablox kernels for any number of rows, and ours on a GPU. Each is the other's backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm as shipped_gmm
from jax.experimental.pallas.ops.tpu.megablox.gmm import tgmm as shipped_tgmm

from torch_pallas.compat import blocks, grouped_gpu, values
from torch_pallas.compat.blocks import LANES, ROWS, even_block, padded
from torch_pallas.compat.checks import FLOATS, Check
from torch_pallas.compat.defining import own_kernel
from torch_pallas.ir.operands import round_up

Tiling = tuple[int, int, int]
_CUBE = (512, 512, 512)


class _Options(NamedTuple):
    tiling: Tiling | None = None
    first: int = 0  # the first group, where no tensor gives it


def _gmm_shape(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: object,
    tiling: object = None,
    group_offset: object = None,
    transpose_rhs: bool = False,
) -> Sequence[Any]:
    return lhs.shape[0], rhs.shape[1 if transpose_rhs else 2]


def _tgmm_shape(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    tiling: object = None,
    group_offset: object = None,
    num_actual_groups: int | None = None,
) -> Sequence[Any]:
    return num_actual_groups or group_sizes.shape[0], lhs.shape[0], rhs.shape[1]


@own_kernel(_gmm_shape, values.of_gmm)
def gmm(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    tiling: Sequence[int] | None = None,
    group_offset: jax.Array | int | None = None,
    transpose_rhs: bool = False,
) -> jax.Array:
    """Multiply each group of consecutive rows of `lhs` by its own matrix. Rows of no group give zeros.

        out = gmm(tokens, experts, tokens_per_expert)

    Args:
        lhs: [m, k].
        rhs: [groups, k, n], or [groups, n, k] with `transpose_rhs`.
        group_sizes: how many rows each group has, which may be 0.
        tiling: the blocks of m, k and n on a TPU, and the largest that a CPU takes.
        group_offset: the group that `rhs[0]` belongs to, where `rhs` holds only some of them.
    """
    check = Check("gmm")
    transpose_rhs = check.flag("transpose_rhs", transpose_rhs)
    check.tensor("lhs", lhs, "m k", FLOATS)
    check.tensor("rhs", rhs, "matrices n k" if transpose_rhs else "matrices k n", FLOATS)
    least, *groups = _groups(check, group_sizes, group_offset, len(rhs), "`rhs` has")
    return _gmm(_Options(_tiling(check, tiling), least), transpose_rhs, lhs.dtype, lhs, rhs, *groups)


@own_kernel(_tgmm_shape, values.of_tgmm)
def tgmm(
    lhs: jax.Array,
    rhs: jax.Array,
    group_sizes: jax.Array,
    tiling: Sequence[int] | None = _CUBE,
    group_offset: jax.Array | int | None = None,
    num_actual_groups: int | None = None,
) -> jax.Array:
    """Return [groups, k, n]: for each group, its columns of `lhs` [k, m] times its rows of `rhs` [m, n].

    With `group_offset` and `num_actual_groups`, only that many groups from that one on.
    """
    check = Check("tgmm")
    check.tensor("lhs", lhs, "k m", FLOATS)
    check.tensor("rhs", rhs, "m n", FLOATS)
    every = len(check.indices("group_sizes", group_sizes, "groups"))
    count = check.count_or(every, "num_actual_groups", num_actual_groups)
    least, *groups = _groups(check, group_sizes, group_offset, count, "`num_actual_groups` asks for")
    return _tgmm(_Options(_tiling(check, tiling), least), count, lhs.dtype, lhs, rhs, *groups)


def grouped_product(lhs: jax.Array, rhs: jax.Array, sizes: jax.Array, transpose_rhs: bool) -> jax.Array:
    """`gmm` in JAX, with no check of its arguments."""
    return _gmm(_Options(), transpose_rhs, lhs.dtype, lhs, rhs, sizes, None)


def grouped_sums(rows: jax.Array, sizes: jax.Array) -> jax.Array:
    ones = jnp.ones((1, len(rows)), rows.dtype)
    return _tgmm(_Options(), len(sizes), rows.dtype, ones, rows, sizes, None)[:, 0]


def gmm_backward(
    grad: torch.Tensor,
    lhs: torch.Tensor,
    rhs: torch.Tensor,
    group_sizes: torch.Tensor,
    tiling: Sequence[int] | None = _CUBE,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradients of `gmm`'s `lhs` and `rhs`."""
    grad_lhs = gmm(grad, rhs, group_sizes, tiling, transpose_rhs=True)
    return grad_lhs, tgmm(lhs.mT, grad, group_sizes, tiling, num_actual_groups=len(rhs))


class GMM(torch.autograd.Function):
    """`GMM.apply(lhs, rhs, group_sizes)` is `gmm`, which here has a backward by itself too."""

    @staticmethod
    def forward(
        ctx: Any,
        lhs: torch.Tensor,
        rhs: torch.Tensor,
        group_sizes: torch.Tensor,
        tiling: Sequence[int] | None = _CUBE,
    ) -> torch.Tensor:
        ctx.tiling = tiling
        ctx.save_for_backward(lhs, rhs, group_sizes)
        return gmm(lhs, rhs, group_sizes, tiling)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        lhs, rhs, group_sizes = ctx.saved_tensors
        return *gmm_backward(grad, lhs, rhs, group_sizes, ctx.tiling), None, None


def _groups(
    check: Check, group_sizes: jax.Array, offset: jax.Array | int | None, count: int, whose: str
) -> tuple[int, jax.Array, jax.Array | None]:
    """Return the first of the `count` groups to compute, the sizes, and the first group again if it is a tensor."""
    sizes, least, first = check.indices("group_sizes", group_sizes, "groups"), 0, None
    check.not_empty("groups")
    if isinstance(offset, jax.Array):
        first = check.indices("group_offset", offset.reshape(()) if offset.size == 1 else offset, "")
    elif offset is not None:
        least = check.count("group_offset", offset, least=0)
    if not 0 < count <= len(sizes) - least:
        check.fail(f"{whose} {count} groups from group {least} on, but `group_sizes` has {len(sizes)}")
    return least, sizes, first


def _in_range(sizes: jax.Array, first: jax.Array | int, rows: int, count: int) -> tuple[jax.Array, jax.Array]:
    """A device's values are not checked, and must not send the kernel out of bounds."""
    ends = jnp.minimum(jnp.cumsum(jnp.maximum(sizes, 0), dtype=jnp.int32), rows)
    return ends - jnp.pad(ends[:-1], (1, 0)), jnp.clip(jnp.int32(first), 0, len(sizes) - count)


def _tiling(check: Check, tiling: Sequence[int] | None) -> Tiling | None:
    if tiling is None:
        return None
    if not isinstance(tiling, tuple | list) or len(tiling) != 3:
        check.fail(f"`tiling` must be three integers, for m, k and n, but is {tiling!r}")
    tm, tk, tn = (check.count(f"tiling[{axis}]", size) for axis, size in enumerate(tiling))
    return tm, tk, tn


def _blocks(
    options: _Options, choose: Callable[..., Tiling], sides: Tiling, groups: int, size: int
) -> Tiling:
    (m, k, n), (tm, tk, tn) = sides, options.tiling or choose(*sides, groups, size)
    if blocks.is_cpu():  # a block that two groups share is multiplied twice, and the cores share the columns
        tm, tn = min(tm, round_up(max(m // groups // 3, 1), ROWS), 256), min(tn, 256)
    return min(tm, round_up(m, ROWS)), min(tk, k), min(tn, n)


def _row_block(m: int, groups: int) -> int:
    """A block that two groups share is multiplied twice, so it is no more than twice a mean group."""
    return min(512, round_up(max(2 * m // groups, 1), LANES), round_up(m, ROWS))


def _gmm_tiling(m: int, k: int, n: int, groups: int, itemsize: int) -> Tiling:
    # With all of k in one block, a group's matrix stays on the chip from one block of rows to the next.
    tm, tk = _row_block(m, groups), even_block(k, 2048 if k <= 2048 else 1024)
    # Each block is double-buffered, and the float32 sums have two temporaries of their size.
    room = (blocks.vmem_limit() - 2 * tm * tk * itemsize) // (2 * (tm + tk) * itemsize + 12 * tm)
    return tm, tk, even_block(n, max(room // LANES, 1) * LANES)


def _tgmm_tiling(m: int, k: int, n: int, groups: int, itemsize: int) -> Tiling:
    return _row_block(m, groups), even_block(k, 1024), even_block(n, 2048 // itemsize)


def _accepted(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype == jnp.float16 else x


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _gmm(
    options: _Options,
    transposed: bool,
    dtype: jnp.dtype,
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
) -> jax.Array:
    (m, k), n = lhs.shape, rhs.shape[1 if transposed else 2]
    if not m * k * n:
        return jnp.zeros((m, n), dtype)
    first = options.first if offset is None else offset
    if blocks.is_gpu():
        return grouped_gpu.gmm(lhs, rhs, sizes, first, dtype, transposed)
    sizes, first = _in_range(sizes, first, m, len(rhs))
    lhs, rhs = _accepted(lhs), _accepted(rhs)
    tiles = _blocks(options, _gmm_tiling, (m, k, n), len(sizes), max(lhs.itemsize, rhs.itemsize))
    rows = padded(lhs, {0: round_up(m, tiles[0])})
    out = shipped_gmm(rows, rhs, sizes, dtype, tiles, first, transpose_rhs=transposed)[:m]
    if len(rhs) < len(sizes):
        return out  # the kernel has cleared the other rows itself
    return jnp.where(jnp.arange(m)[:, None] < sizes.sum(), out, 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _tgmm(
    options: _Options,
    count: int,
    dtype: jnp.dtype,
    lhs: jax.Array,
    rhs: jax.Array,
    sizes: jax.Array,
    offset: jax.Array | None,
) -> jax.Array:
    (k, m), n = lhs.shape, rhs.shape[1]
    if not m * k * n:
        return jnp.zeros((count, k, n), dtype)
    first = options.first if offset is None else offset
    if blocks.is_gpu():
        return grouped_gpu.tgmm(lhs.T, rhs, sizes, first, dtype, count)
    sizes, first = _in_range(sizes, first, m, count)
    lhs, rhs = _accepted(lhs), _accepted(rhs)
    tiles = _blocks(options, _tgmm_tiling, (m, k, n), len(sizes), max(lhs.itemsize, rhs.itemsize))
    rows = round_up(m, tiles[0])
    lhs, rhs = padded(lhs, {1: rows}), padded(rhs, {0: rows})
    return shipped_tgmm(lhs, rhs, sizes, dtype, tiles, first, count)


def _gmm_gradients(
    options: _Options, transposed: bool, _: jnp.dtype, saved: Sequence[jax.Array], grad: jax.Array
) -> tuple[jax.Array | None, ...]:
    lhs, rhs, *groups = saved
    left, right = (grad, lhs) if transposed else (lhs, grad)
    grad_lhs = _gmm(options, not transposed, lhs.dtype, grad, rhs, *groups)
    return grad_lhs, _tgmm(options, len(rhs), rhs.dtype, left.T, right, *groups), None, None


def _tgmm_gradients(
    options: _Options, count: int, _: jnp.dtype, saved: Sequence[jax.Array], grad: jax.Array
) -> tuple[jax.Array | None, ...]:
    lhs, rhs, *groups = saved
    grad_lhs = _gmm(options, True, lhs.dtype, rhs, grad, *groups).T
    return grad_lhs, _gmm(options, False, rhs.dtype, lhs.T, grad, *groups), None, None


_gmm.defvjp(lambda *args: (_gmm(*args), args[3:]), _gmm_gradients)
_tgmm.defvjp(lambda *args: (_tgmm(*args), args[3:]), _tgmm_gradients)
