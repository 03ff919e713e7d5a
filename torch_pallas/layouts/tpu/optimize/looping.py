"""Merge grid steps by fetching all their blocks in one DMA, and running the body in a loop over the parts.

    grid (64,), blocks (8, 128)         grid (16,), blocks (32, 128)
    out[...] = f(x[...])                for n in range(4): out[8 * n : 8 * n + 8] = f(x[8 * n : 8 * n + 8])

This works for any body, and keeps the order of sums.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import refs, windows
from torch_pallas._private.types import Array, Ref
from torch_pallas.ir.analysis import Placement, analyse
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call, Operand, space_of
from torch_pallas.layouts.tpu.accesses.sites import survey
from torch_pallas.layouts.tpu.blocks import reshaping
from torch_pallas.layouts.tpu.optimize import growth
from torch_pallas.layouts.tpu.tiling import REGISTER, Tiling
from torch_pallas.schedule import groups
from torch_pallas.schedule.groups import Factors
from torch_pallas.schedule.ops import Op, require

Index = Array | int
_SMEM_BYTES = 4 * REGISTER  # a v3 has four times this in all


@dataclass(frozen=True)
class _Grown:
    """An operand whose blocks each hold `ratios` of its old ones."""

    old: Operand
    placement: Placement
    ratios: Sequence[int]
    factors: Factors
    tiling: Tiling

    def _spans(self, dim: int) -> bool:
        return self.ratios[dim] > 1 and self.ratios[dim] >= self.old.index_limit(dim)

    @property
    def operand(self) -> Operand:
        spanning = reshaping.spanning_block(self.old, self.tiling)
        block = [
            old if ratio == 1 else pl.Blocked(spanning[dim] if self._spans(dim) else ratio * size)
            for dim, (old, size, ratio) in enumerate(zip(self.old.block, self.old.block_shape, self.ratios))
        ]
        return self.old.replace(block=tuple(block), index_map=self._index_map)

    def _index_map(self, *step: Array) -> tuple[Index, ...]:
        firsts = self.old.index_map(*_firsts(step, self.factors))

        def index(dim: int) -> Index:
            followed, ratio = self.placement.follows[dim], self.ratios[dim]
            if self._spans(dim):
                return 0
            if followed is not None:
                return step[followed]
            return (
                firsts[dim] if ratio == 1 else lax.div(jnp.asarray(firsts[dim], jnp.int32), np.int32(ratio))
            )

        return tuple(map(index, range(len(firsts))))

    def view(self, ref: Ref, step: Sequence[Array | Ref], turns: dict[int, Index]) -> Ref:
        """Return one old step's block. `step` has its index map's arguments, and `turns` its loop indices."""
        if max(self.ratios, default=1) == 1:
            return ref
        is_direct = all(a is not None or n == 1 for a, n in zip(self.placement.follows, self.ratios))
        indices = () if is_direct else self.old.index_map(*step)

        def offset(dim: int) -> Index | None:
            followed, ratio, size = self.placement.follows[dim], self.ratios[dim], self.old.block_shape[dim]
            if ratio == 1:
                return None if isinstance(self.old.block[dim], pl.Squeezed) else 0
            if followed is not None:
                return turns[followed] * size
            index = jnp.asarray(indices[dim], jnp.int32)
            if self.placement.indices[dim] is None:
                return jnp.clip(windows.within(index, ratio - 1), 0, ratio - 1) * size
            return lax.rem(index, np.int32(ratio)) * size

        return reshaping.window(ref, self.old, [offset(dim) for dim in range(len(self.ratios))])


@dataclass(frozen=True)
class LoopOver(Op):
    """`factors` neighbouring steps along each axis become the iterations of a loop nest in one step.

    The innermost loop is unrolled `unroll` times. With `apart` it is unrolled fully, and an input whose blocks are not
    adjacent is passed once for each iteration, so that each block gets its own DMA.
    """

    factors: Factors
    tiling: Tiling
    unroll: int = 1
    apart: bool = False

    def _grown(self, call: Call) -> dict[int, _Grown]:
        placements, factors = analyse(call).placements, self.factors
        return {
            ref: _Grown(
                call.operands[ref], placements[ref], growth.ratios(call, ref, factors), factors, self.tiling
            )
            for ref in call.blocked
            if not (self.apart and is_scattered(call, ref, factors))
        }

    def check(self, call: Call) -> None:
        groups.check_steps_may_merge(call, self.factors)
        grown, pinned = self._grown(call), survey(call, self.tiling).pinned
        require(not self.apart or len(grown) < len(call.blocked), "no input is scattered")
        require(
            pinned.isdisjoint(groups.scratch_copies(call, self.factors) or ()), "a scratch takes no views"
        )
        for ref, own in grown.items():
            stays = own.placement.all_axes.isdisjoint(self.factors)
            require(stays or growth.can_grow(call, ref), "a block cannot grow")
            if (sizes := own.operand.block_shape) != own.old.block_shape:
                fits = space_of(own.old) != "smem" or self.tiling.bytes(sizes, own.old.dtype) <= _SMEM_BYTES
                require(fits and ref not in pinned, "a block takes no views, or would not fit in SMEM")

    def rewrite(self, call: Call) -> Call:
        last = self.factors[max(self.factors)]
        return _looped(
            call, self.factors, self._grown(call), last if self.apart else math.gcd(self.unroll, last)
        )

    def describe(self, call: Call) -> str:
        return ", ".join(
            f"{factor} along axis {axis} in a loop" for axis, factor in sorted(self.factors.items())
        )


def _looped(call: Call, factors: Factors, grown: Mapping[int, _Grown], unroll: int) -> Call:
    copies, last = groups.scratch_copies(call, factors) or {}, max(factors)
    scattered = [ref for ref in call.blocked if ref not in grown]
    jaxpr, grid, first = call.jaxpr, call.static_grid or (), call.first_output
    extra = [(ref, turn) for ref in scattered for turn in range(1, unroll)]

    def body(*new: Ref) -> None:
        old, spares = [*new[:first], *new[first + len(extra) :]], dict(zip(extra, new[first:]))
        starts = _firsts([pl.program_id(axis) for axis in range(len(grid))], factors)

        def run(turns: dict[int, Index]) -> None:
            ids = [start + turns[axis] if axis in turns else start for axis, start in enumerate(starts)]
            step: list[Array | Ref] = [*ids, *old[: len(call.prefetch)]]
            views = list(old)
            for ref, operand in grown.items():
                views[ref] = operand.view(old[ref], step, turns)
            for ref in scattered:
                views[ref] = spares.get((ref, int(turns[last])), old[ref])
            for ref, axes in copies.items():
                views[ref] = old[ref].at[tuple(turns[axis] for axis in axes)]
            evaluate(jaxpr, views, {"program_id": lambda eqn: ids[eqn.params["axis"]]})

        def nest(axes: Sequence[int], turns: dict[int, Index]) -> None:
            if not axes:
                run(turns)
                return
            axis, inner = axes[0], lambda turn: nest(axes[1:], {**turns, axes[0]: turn})
            _repeat(inner, starts[axis], grid[axis], factors[axis], unroll if axis == last else 1)

        nest(sorted(factors), {})

    def placed(ref: int, turn: int = 0) -> Operand:
        return grown[ref].operand if ref in grown else _at_turn(call, ref, factors, turn)

    scratch = [
        _stacked(own, [factors[axis] for axis in copies[ref]]) if ref in copies else own
        for ref, own in enumerate(call.scratch, len(call.operands))
    ]
    merged = groups.in_groups(call, factors).apply(
        inputs=(*map(placed, range(len(call.prefetch), first)), *(placed(*pair) for pair in extra)),
        outputs=tuple(map(placed, range(first, len(call.operands)))),
        scratch=tuple(scratch),
        body=body,
    )
    return merged.around(before=lambda *args: [*args, *(args[ref] for ref, _ in extra)]) if extra else merged


def _firsts(step: Sequence[Array], factors: Factors) -> list[Array]:
    return [index * np.int32(factors[axis]) if axis in factors else index for axis, index in enumerate(step)]


def _repeat(run: Callable[[Index], None], start: Array, size: int, factor: int, unroll: int) -> None:
    """Run `factor` iterations, or as many as the axis has left from `start`."""

    def several(base: Index) -> None:
        for offset in range(unroll):
            turn = base + offset
            if offset < (size % unroll or unroll):
                run(turn)
            else:
                pl.when(start + turn < size)(lambda turn=turn: run(turn))

    if unroll == factor:
        several(0)
        return
    count: Index | np.int32 = np.int32(factor // unroll)
    if size % factor:
        count = jnp.minimum(count, lax.div(size + unroll - 1 - start, np.int32(unroll)))
    lax.fori_loop(np.int32(0), count, lambda n, _: several(n * np.int32(unroll)), None)


def is_scattered(call: Call, ref: int, factors: Factors) -> bool:
    """Whether the ref is an input that only the innermost loop moves, to blocks that may not be adjacent."""
    placement, last = analyse(call).placements[ref], max(factors)
    if (
        ref >= call.first_output
        or analyse(call).is_written(ref)
        or placement.all_axes & set(factors) != {last}
    ):
        return False
    if call.is_aliased(ref) or space_of(call.operands[ref]) != "vmem":
        return False
    if not growth.can_grow(call, ref) or not placement.known:
        return True
    return math.prod(growth.ratios(call, ref, factors)) > factors[last]


def _at_turn(call: Call, ref: int, factors: Factors, turn: int) -> Operand:
    operand, last = call.operands[ref], max(factors)
    end = np.int32((call.grid[last] or 1) - 1)

    def index_map(*step: Array) -> tuple[Index, ...]:
        ids = _firsts(step, factors)
        ids[last] = jnp.minimum(ids[last] + np.int32(turn), end)
        return operand.index_map(*ids)

    return operand.replace(index_map=index_map)


def _stacked(scratch: refs.Allocation, counts: Sequence[int]) -> refs.Allocation:
    aval = scratch.get_ref_aval()
    return refs.Allocation(aval.update(inner_aval=aval.inner_aval.update(shape=(*counts, *aval.shape))))
