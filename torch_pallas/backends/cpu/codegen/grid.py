"""The loops over a call's grid, and where each block lies.

A task is one index of each parallel axis, and runs the serial axes in order.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas.backends.cpu.codegen import arrays, body
from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.arrays import Stored
from torch_pallas.backends.cpu.codegen.blocks import Block
from torch_pallas.backends.cpu.codegen.body import Step
from torch_pallas.backends.cpu.codegen.indices import Index, loop, with_index
from torch_pallas.backends.cpu.codegen.instructions import Reg
from torch_pallas.executor.blocks import last_start, padding, pitch
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call, is_tiled
from torch_pallas.ir.window import Span, Window

_LAST_CACHE = 2**25  # bytes of arrays, beyond which a result would be out of every cache before its next use
# The bytes of a block to prefetch. More would evict the current block from the second-level cache.
_MOST_PREFETCHED = 2**18


@dataclass(frozen=True)
class Loops:
    parallel: tuple[int, ...]  # both outermost first
    serial: tuple[int, ...]

    def level(self, call: Call, ref: int) -> int:
        """How many serial loops lie outside the place where the ref gets its block."""
        axes = analyse(call).placements[ref].all_axes
        return max((n for n, axis in enumerate(self.serial, 1) if axis in axes), default=0)


def _last_index(call: Call, ref: int, dim: int) -> int:
    """The greatest block index. Indices are clamped to it, so a wrong analysis cannot cause a wild access."""
    operand, known = call.operands[ref], analyse(call).placements[ref].indices[dim]
    last = last_start(operand.block[dim], operand.shape[dim]) // pitch(operand.block[dim])
    return last if known is None or known.min() < 0 else min(int(known.max()), last)


def overhangs(call: Call, ref: int, shape: Sequence[int]) -> list[bool]:
    """For each dimension, whether some block may reach outside an array of `shape`."""
    operand = call.operands[ref]
    return [
        padding(dim)[0] > 0 or _last_index(call, ref, n) * pitch(dim) + side > size
        for n, (dim, side, size) in enumerate(zip(operand.block, operand.block_shape, shape))
    ]


def sizes_of(call: Call, given: Sequence[Stored]) -> list[Index]:
    dynamic = iter(given)
    return [
        Index.of(ir.intrinsic("smax", next(dynamic).at(()), 0) if size is None else size)
        for size in call.grid
    ]


def product(sizes: Sequence[Index]) -> Index:
    return math.prod(sizes, start=Index(1))  # type: ignore[arg-type]


def _unravelled(number: Reg, sizes: Sequence[Index]) -> list[Index]:
    inner = [ir.binary("udiv", number, product(sizes[n + 1 :]).reg) for n in range(len(sizes))]
    return [Index.of(ir.binary("urem", quotient, size.reg)) for quotient, size in zip(inner, sizes)]


def check_blocks(plain: Call, refs: Sequence[int], sizes: Sequence[Index], tables: Sequence[Stored]) -> None:
    """Return from the function with `1 + step * len(refs) + n` if the block of `refs[n]` is out of range at a step."""

    def visit(ids: list[Index], number: Index) -> None:
        if len(ids) < len(sizes):
            with loop(sizes[len(ids)]) as at:
                return visit([*ids, at], number * sizes[len(ids)] + at)
        for n, ref in enumerate(refs):
            operand = plain.operands[ref]
            for dim, index in enumerate(_mapped(plain, ref, Step(ids, sizes), tables)):
                limit = operand.index_limit(dim)
                with ir.when(
                    ~(index.wrapped(limit) if is_tiled(operand.block[dim]) else index).is_below(limit)
                ):
                    ir.leave((number * len(refs) + (n + 1)).reg)
        return None

    visit([], Index())


def _mapped(plain: Call, ref: int, step: Step, tables: Sequence[Stored]) -> list[Index]:
    ids = [arrays.uniform((), np.int32, index.in_bits(32)) for index in step.ids]
    return [x.index_at(()) for x in step.run(plain.index_map_jaxpr(ref), [*ids, *tables])]


class Tasks:
    """`plain` is `call` in the operations that have rules. `whole` holds the array of each operand.

    The `fresh` outputs are allocated for the call, so each starts on a cache line.
    """

    def __init__(
        self,
        call: Call,
        plain: Call,
        loops: Loops,
        sizes: Sequence[Index],
        whole: Sequence[Stored],
        fresh: Sequence[int],
    ) -> None:
        self.call, self.plain, self.loops, self.sizes, self.whole = call, plain, loops, sizes, whole
        self.analysis, self.tables = analyse(call), whole[: len(call.prefetch)]
        self.used = [
            ref for ref in call.blocked if self.analysis.is_read(ref) or self.analysis.is_written(ref)
        ]
        scratch = enumerate(plain.jaxpr.invars[len(whole) :], len(whole))
        self.fixed = dict(enumerate(self.tables))
        is_large = sum(whole[ref].size * whole[ref].dtype.itemsize for ref in self.used) >= _LAST_CACHE
        for ref in fresh if is_large else ():
            is_written_once = not self.analysis.is_read(ref) and not self.analysis.carried_axes(ref)
            whole[ref].buffer.bypasses_cache = (
                is_written_once and whole[ref].size * whole[ref].dtype.itemsize >= _LAST_CACHE // 8
            )
        self.fixed |= {
            ref: body.allocate(var.aval, blank=self.analysis.usages[ref].reads_old.any())
            for ref, var in scratch
        }
        # No step that runs uses these, but a branch that none takes may name them.
        idle = (ref for ref in call.blocked if ref not in self.used)
        self.fixed |= {
            ref: arrays.viewed(whole[ref], shape := call.operands[ref].ref_shape, [None] * len(shape))
            for ref in idle
        }

    def run(self, task: Reg) -> None:
        sizes = [self.sizes[axis] for axis in self.loops.parallel]
        self._visit(dict(zip(self.loops.parallel, _unravelled(task, sizes))), 0, self.fixed)

    def _sharing(self, ref: int) -> list[int]:
        return [other for other in self.used if self.whole[other].buffer is self.whole[ref].buffer]

    def _level(self, ref: int) -> int:
        return self.loops.level(self.call, ref) if self._sharing(ref) == [ref] else len(self.loops.serial)

    def _visit(self, ids: Mapping[int, Index], level: int, blocks: Mapping[int, Stored]) -> None:
        step = Step([ids.get(axis, Index()) for axis in range(len(self.sizes))], self.sizes)
        here = {ref: self._block(ref, step) for ref in self.used if self._level(ref) == level}
        blocks = {**blocks, **{ref: block.seen for ref, block in here.items()}}
        if level == len(self.loops.serial):
            step.run(self.plain.jaxpr, [blocks[ref] for ref in range(len(blocks))])
        else:
            with loop(self.sizes[self.loops.serial[level]]) as at:
                self._visit({**ids, self.loops.serial[level]: at}, level + 1, blocks)
        for ref, block in here.items():
            block.finish(self.analysis.is_written(ref))

    def _box(self, ref: int, step: Step) -> Window[Index]:
        call, operand, spans = self.call, self.call.operands[ref], []
        loose = overhangs(call, ref, self.whole[ref].shape)
        for n, (dim, index) in enumerate(zip(operand.block, _mapped(self.plain, ref, step, self.tables))):
            count = (last_start(dim, operand.shape[n]) + operand.block_shape[n]) // pitch(dim)
            start = index.wrapped(count).clamped(_last_index(call, ref, n)) * pitch(dim) + -padding(dim)[0]
            spans.append(
                Span(start, operand.block_shape[n], squeezed=isinstance(dim, pl.Squeezed), loose=loose[n])
            )
        return Window(tuple(spans))

    def _block(self, ref: int, step: Step) -> Block:
        whole, box, sharing = self.whole[ref], self._box(ref, step), self._sharing(ref)
        if sharing == [ref] and whole.size * whole.dtype.itemsize > 4 * _MOST_PREFETCHED:
            self._plan_prefetches(ref, step, box)
        # A load is put off until a store to the same buffer, and a staged output is another buffer.
        is_staged = any(any(overhangs(self.call, other, self.whole[other].shape)) for other in sharing)
        usage = self.analysis.usages[ref]
        is_new = usage.overwrites.all() and not usage.reads_old.any()
        return Block(whole, box, is_copy=is_staged and ref != sharing[-1], is_new=is_new)

    def _plan_prefetches(self, ref: int, step: Step, box: Window[Index]) -> None:
        """As a TPU's pipeline does, fetch the next step's block while this one is in use. Of a large one, some rows."""
        whole, size = self.whole[ref], self.whole[ref].dtype.itemsize
        axis = [None, *self.loops.parallel, *self.loops.serial][-1]
        if axis is None or axis not in self.analysis.placements[ref].all_axes:
            return
        following = self._box(ref, Step(with_index(tuple(step.ids), axis, step.ids[axis] + 1), step.sizes))
        here, there = (whole.offset(tuple(span.start for span in each.spans)) for each in (box, following))
        whole.buffer.ahead = whole.buffer.next_block = ((there + here * -1) * size).reg.name
        if math.prod(box.shape) * size > _MOST_PREFETCHED:
            rows = min(max(_MOST_PREFETCHED // 16 // (box.spans[-1].size * size), 1), 8)
            whole.buffer.ahead = str(
                rows * whole.shape[-1] * size if box.spans[-1].size * size <= 2**14 else 2**12
            )
