"""Go backwards through a call one stripe of its grid at a time, where its checkpoints would be too big.

Attention with its key blocks along the grid has a checkpoint for each pair of blocks. Those of one stripe of
queries are made again in the backward and dropped before the next stripe, so memory stays linear.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.tree_util import Partial

from torch_pallas.autograd.common import Arrays, Flags, pick, repeat, wide
from torch_pallas.autograd.custom import VjpRule
from torch_pallas.autograd.derived.block_places import Tiling, nbytes
from torch_pallas.autograd.derived.primal import Primal
from torch_pallas.ir.emit import emit
from torch_pallas.ir.grid.per_step import ALWAYS
from torch_pallas.ir.record import Call, Operand
from torch_pallas.schedule.remap import Remap


def in_stripes(
    primal: Primal, moving: Flags, excess: float, derive: Callable[[Call, Flags], VjpRule]
) -> VjpRule | None:
    """Return a rule whose checkpoints are about `excess` times smaller, or None where no axis can be cut."""
    call, tilings = primal.kernel.call, [tiling.where_used(ALWAYS) for tiling in primal.tilings.values()]
    outputs = tilings[call.first_output :]
    axes = [
        a for a in primal.independent if primal.grid[a] > 1 and all(_dim(t, a) is not None for t in outputs)
    ]
    if (
        not axes
        or primal.is_random
        or call.aliases
        or not primal.written.isdisjoint([*primal.kernel.prefetch, *primal.kernel.inputs])
    ):
        return None
    # The gradient of an input that an axis does not cut is made whole for each stripe, and added up.
    shared = lambda a: sum(
        nbytes(t.operand) for t in pick(moving, tilings[: len(moving)]) if _dim(t, a) is None
    )
    axis = max(reversed(axes), key=lambda a: (-shared(a), primal.grid[a]))
    size, dims = primal.grid[axis], [_dim(tiling, axis) for tiling in tilings]
    width = max(n for n in range(1, size) if size % n == 0 and (n == 1 or n * excess <= size))
    stripe = _stripe(call, axis, width, dims)
    rule = derive(stripe, (False, *moving))
    given = list(zip(call.operands, dims))

    def padded(array: Any, operand: Operand, dim: int | None) -> Any:
        if dim is None or array is None:
            return array
        missing = size * operand.block_shape[dim] - operand.shape[dim]
        return jnp.pad(array, [(0, missing * (d == dim)) for d in range(array.ndim)]) if missing else array

    def pullback(args: Arrays, cotangents: Arrays) -> list[Any]:
        arrays = [padded(array, *where) for array, where in zip([*args, *cotangents], given)]

        def step(number: Any, sums: dict[int, Any]) -> dict[int, Any]:
            starts = [None if dim is None else number * width * o.block_shape[dim] for o, dim in given]
            parts = [
                array
                if dim is None or array is None
                else lax.dynamic_slice_in_dim(array, start, o.shape[dim], dim)
                for array, start, o, dim in zip(arrays, starts, stripe.operands[1:], dims)
            ]
            _, back = rule([(number * width)[None], *parts[: len(args)]])
            _, *grads = back(parts[len(args) :])

            def added(n: int) -> Any:
                if grads[n] is None or dims[n] is None:
                    return sums[n] if grads[n] is None else sums[n] + grads[n]
                return lax.dynamic_update_slice_in_dim(sums[n], grads[n], starts[n], dims[n])

            return {n: added(n) for n in sums}

        dtypes = {n: wide(a.dtype) if dims[n] is None else a.dtype for n, a in enumerate(args) if moving[n]}
        sums = {n: jnp.zeros(arrays[n].shape, dtype) for n, dtype in dtypes.items()}
        sums = repeat(size // width, step, sums)
        return [
            lax.slice(sums[n], [0] * arg.ndim, arg.shape).astype(arg.dtype) if moving[n] else None
            for n, arg in enumerate(args)
        ]

    return lambda args: (emit(call, args), Partial(pullback, args))


def _dim(tiling: Tiling, axis: int) -> int | None:
    """The dimension that `axis` walks along from end to end, if the axis moves the block in no other way."""
    moved = [dim for dim, axes in enumerate(tiling.placement.axes) if axis in axes]
    if len(moved) != 1 or tiling.placement.follows[moved[0]] != axis:
        return None
    (dim,), operand = moved, tiling.operand
    spans = operand.index_limit(dim) == tiling.grid[axis]
    return dim if spans and not isinstance(operand.block[dim], pl.Element) else None


def _stripe(call: Call, axis: int, width: int, dims: list[int | None]) -> Call:
    """Return the call for `width` indices of `axis`. One more scalar prefetch array gives the first of them."""
    within = Remap.resized(call, {axis: width}, tables=(Operand.table("stripe", 1),))
    cut = {
        ref: within.moved(old).replace(
            shape=tuple(width * old.block_shape[d] if d == dim else n for d, n in enumerate(old.shape))
        )
        for ref, (old, dim) in enumerate(zip(call.operands, dims))
        if dim is not None
    }
    return replace(within, computed={axis: lambda at, first: at(axis) + first[0]}).apply(cut)
