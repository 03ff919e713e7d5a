"""Where the cotangent of each operand lives while the backward kernel runs."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas.autograd.body.builder import Builder
from torch_pallas.autograd.body.from_jaxpr import builder
from torch_pallas.autograd.body.nodes import Op, Ref, SsaValue, refs_in, walk
from torch_pallas.autograd.common import wide
from torch_pallas.autograd.derived.block_places import Tiling, nbytes, start_of
from torch_pallas.autograd.derived.kernel import Kernel
from torch_pallas.autograd.derived.primal import Primal
from torch_pallas.ir.record import Operand


@dataclass(frozen=True, eq=False)
class CotangentRef:
    """The cotangent of one operand."""

    primal: Ref
    tiling: Tiling
    ref: Ref  # what the reverse sweep reads and writes
    operand: Operand  # the array that holds it
    axes: frozenset[int] | None  # each index along these has a block of its own; None where blocks may meet
    covers: bool  # whether every element of the array is in some block
    given: Ref | None  # the input that holds what it starts as, where that is not zero
    kept: bool  # whether what it ends as is a gradient
    fold: Callable[[Any], Any] | None = None  # from the array to the gradient, where they differ

    @property
    def moved_by(self) -> frozenset[int]:
        return self.tiling.axes if self.axes is None else self.axes

    @functools.cached_property
    def result(self) -> Ref:
        """The output that it ends in, where that is not `ref` itself."""
        return Ref(self.ref.shape, self.primal.dtype, space=self.ref.space)

    @functools.cached_property
    def start(self) -> Ref:
        """The input that an output starts as."""
        return Ref(self.ref.shape, self.ref.dtype, space=self.ref.space)


def cotangent_ref_of(primal: Primal, ref: Ref, given: bool, kept: bool) -> CotangentRef:
    tiling = primal.gradient_tiling(ref)
    name, regular = f"grad_{tiling.operand.name}", tiling.is_regular and not ref.staged
    operand = tiling.operand.replace(name=name)
    source = Ref(ref.shape, ref.dtype, space=ref.space, staged=ref.staged) if given else None
    own = Ref(ref.shape, wide(ref.dtype), space=ref.space, staged=ref.staged)
    if not given and not tiling.axes and _is_cut_by_the_body(primal, ref):
        # Were one step to clear all of it, every other step would have to wait for that one.
        return CotangentRef(ref, tiling, own, operand, None, False, None, kept)
    if source is not None and ref in primal.lasting and not tiling.is_ragged:
        own = source
    if ref not in primal.written and not given and not ref.staged and tiling.starts is not None:
        # Steps that would share a block each get their own, and these are summed afterwards, if that is cheap.
        apart = tiling.axes.union(axis for axis in primal.independent if primal.grid[axis] > 1)
        largest = max(nbytes(other.operand) for other in primal.tilings.values())
        size = lambda axes: math.prod(primal.grid[axis] for axis in axes) * own.nbytes
        axes = apart if 2 * size(apart) <= largest else tiling.axes
        if (axes != tiling.axes or not regular) and size(axes) <= 2 * primal.nbytes:
            spread, fold = _spread(tiling, sorted(axes))
            return CotangentRef(ref, tiling, own, spread.replace(name=name), axes, True, None, kept, fold)
    return CotangentRef(
        ref, tiling, own, operand, tiling.axes if regular else None, regular and tiling.covers, source, kept
    )


def _is_cut_by_the_body(primal: Primal, ref: Ref) -> bool:
    """Whether each access to `ref` is to a window that moves along an independent axis."""

    def moves(index: SsaValue) -> bool:
        known = primal.steps[index]
        return known is not None and any(
            known.moves_along(axis - len(primal.grid)) for axis in primal.independent
        )

    return all(any(map(moves, op.indices)) for op in walk(primal.kernel.ops) if op.ref is ref)


def _spread(tiling: Tiling, axes: list[int]) -> tuple[Operand, Callable[[Any], Any]]:
    """Return an array with a block for each index along `axes`, and the function that adds the blocks up."""
    operand, extent = tiling.operand, tiling.operand.block_shape
    extra = [axis for axis in axes if axis not in tiling.axes]
    if tiling.is_regular:
        rows = (1,) * max(2 - len(operand.shape), 0)
        spread = operand.replace(
            shape=(*(tiling.grid[axis] for axis in extra), *rows, *operand.shape),
            block=(*[pl.Squeezed()] * (len(extra) + len(rows)), *operand.block),
            index_map=lambda *args: (*(args[a] for a in extra), *[0] * len(rows), *operand.index_map(*args)),
        )
        if tiling.covers:
            return spread, lambda parts: parts.sum(range(len(extra) + len(rows)))
    shape = (*[1] * (2 - len(operand.ref_shape)), *operand.ref_shape)
    hidden = len(axes) + len(shape) - len(operand.ref_shape)
    spread = operand.replace(
        shape=(*(tiling.grid[axis] for axis in axes), *shape),
        block=(*[pl.Squeezed()] * hidden, *map(pl.Blocked, operand.ref_shape)),
        index_map=lambda *args: (*(args[axis] for axis in axes), *[0] * len(shape)),
    )

    def fold(parts: Any) -> Any:
        blocks = parts.sum([axes.index(axis) for axis in extra]).reshape(tiling.blocks, *extent)
        starts = tiling.listed_starts()
        low = [dim.padding[0] if isinstance(dim, pl.Element) else 0 for dim in operand.block]
        high = [dim.padding[1] if isinstance(dim, pl.Element) else 0 for dim in operand.block]
        padded = [-(-(size + a + z) // n) * n for size, a, z, n in zip(operand.shape, low, high, extent)]
        dims = tuple(range(len(extent)))
        numbers = lax.ScatterDimensionNumbers(tuple(dim + 1 for dim in dims), (), dims)
        total = jnp.zeros(padded, blocks.dtype)
        total = lax.scatter_add(total, (starts + low).astype(np.int32), blocks, numbers, mode="clip")
        return lax.slice(total, low, np.add(low, operand.shape))

    return spread, fold


def attach(kernel: Kernel, cot_ref: CotangentRef, read_only: bool) -> Kernel:
    """Return `kernel`, whose body uses `cot_ref.ref`, with the operands and the code that this needs.

    `read_only` says that the body never changes the cot_ref.
    """
    ref, axes, route = cot_ref.ref, cot_ref.axes, kernel.route
    inputs, outputs, aliases = dict(kernel.inputs), dict(kernel.outputs), dict(kernel.aliases)
    before, after, scratch = builder(), builder(), list(kernel.scratch)
    if cot_ref.given is ref:
        return kernel.replace(inputs={**inputs, ref: cot_ref.operand})
    resident = axes is not None and (read_only or route.stays(axes))
    preset = axes is None or cot_ref.kept and not cot_ref.covers
    narrow = cot_ref.kept and ref.dtype != cot_ref.primal.dtype and not cot_ref.fold and not preset
    if resident and (narrow or not cot_ref.kept):
        every_step = read_only or route.at_end(builder(), kernel.ids, axes or (), last=False) is None
        if every_step:
            before.ops.append(Op("alloc", ref=ref))
        else:
            scratch.append(ref)
        if cot_ref.kept:
            outputs[cot_ref.result] = cot_ref.operand
            last = route.at_end(after, kernel.ids, axes or (), last=True)
            after.when(last, lambda: after.store(cot_ref.result, after.load(ref)))
    else:
        outputs[ref] = cot_ref.operand.replace(dtype=ref.dtype)
        if preset:
            inputs[cot_ref.start] = outputs[ref].replace(name=f"initial_{cot_ref.operand.name}")
            aliases[ref] = cot_ref.start
    if axes is None:
        if cot_ref.tiling.is_ragged and (cot_ref.given is not None or ref in refs_in(kernel.ops, "load")):
            before.store(ref, _without_padding(before, kernel, cot_ref, before.load(ref)))
    else:
        if cot_ref.given is not None:
            inputs[cot_ref.given] = cot_ref.operand
        first = None if read_only else route.at_end(before, kernel.ids, axes, last=False)
        before.when(first, lambda: before.store(ref, _initial(before, kernel, cot_ref)))
    apart = cot_ref.tiling.separating if axes is None and not ref.staged else axes or ()
    return kernel.replace(
        ops=[*before.ops, *kernel.ops, *after.ops],
        inputs=inputs,
        outputs=outputs,
        scratch=scratch,
        aliases=aliases,
        parallel=[axis for axis in kernel.parallel if read_only or axis in apart],
    )


def _initial(b: Builder, kernel: Kernel, cot_ref: CotangentRef) -> SsaValue:
    if cot_ref.given is None:
        return b.zeros(cot_ref.ref.shape, cot_ref.ref.dtype)
    value = b.cast(b.load(cot_ref.given), cot_ref.ref.dtype)
    return _without_padding(b, kernel, cot_ref, value) if cot_ref.tiling.is_ragged else value


def _without_padding(b: Builder, kernel: Kernel, cot_ref: CotangentRef, block: SsaValue) -> SsaValue:
    operand, ragged = cot_ref.tiling.operand, cot_ref.tiling.ragged_dims
    visible = [dim for dim, size in enumerate(operand.block) if not isinstance(size, pl.Squeezed)]
    index_map = kernel.call.index_map_jaxpr(
        next(n for n, o in enumerate(kernel.call.operands) if o is operand)
    )
    indices = b.splice(index_map, [*kernel.ids, *kernel.prefetch])

    def cleared(block: Any, *indices: Any) -> Any:
        for dim in (dim for dim in ragged if dim in visible):
            at = lax.broadcasted_iota(np.int32, block.shape, visible.index(dim))
            at += start_of(operand.block[dim], indices[dim].astype(np.int32))
            inside = at < operand.shape[dim]
            block = jnp.where(
                inside & (at >= 0) if isinstance(operand.block[dim], pl.Element) else inside, block, 0
            )
        return block

    return b.value(cleared, block, *indices)
