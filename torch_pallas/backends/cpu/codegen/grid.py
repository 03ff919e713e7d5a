"""The loops over a call's grid, and where each block lies.

A task is one index of each parallel axis, and runs the serial axes in order. Blocks are addressed in place. One that
overhangs its array is staged: at those steps it is copied to a buffer whose padding is blank, and back.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas.backends.cpu.codegen import accesses, arrays, body, memory
from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.arrays import Stored
from torch_pallas.backends.cpu.codegen.body import Step
from torch_pallas.backends.cpu.codegen.indices import Index, loop
from torch_pallas.backends.cpu.codegen.instructions import Reg
from torch_pallas.backends.cpu.codegen.workspace import Buffer
from torch_pallas.executor.blocks import last_start, padding, pitch
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call, is_tiled
from torch_pallas.ir.window import Span, Window


@dataclass(frozen=True)
class Loops:
    parallel: tuple[int, ...]  # both outermost first
    serial: tuple[int, ...]

    def level(self, call: Call, ref: int) -> int:
        """How many serial loops lie outside the place where the ref gets its block."""
        axes = analyse(call).placements[ref].all_axes
        return max((n for n, axis in enumerate(self.serial, 1) if axis in axes), default=0)


def _last_index(call: Call, ref: int, dim: int) -> int:
    """The greatest index of a block. Others are moved into range, so a wrong analysis cannot make a wild access."""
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
    """`plain` is `call` in the operations that have rules. `whole` holds the array of each operand."""

    def __init__(
        self, call: Call, plain: Call, loops: Loops, sizes: Sequence[Index], whole: Sequence[Stored]
    ) -> None:
        self.call, self.plain, self.loops, self.sizes, self.whole = call, plain, loops, sizes, whole
        self.analysis, self.tables = analyse(call), whole[: len(call.prefetch)]
        self.used = [
            ref for ref in call.blocked if self.analysis.is_read(ref) or self.analysis.is_written(ref)
        ]
        scratch = enumerate(plain.jaxpr.invars[len(whole) :], len(whole))
        self.fixed = dict(enumerate(self.tables))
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

    def _block(self, ref: int, step: Step) -> "_Block":
        call, operand, spans = self.call, self.call.operands[ref], []
        loose = overhangs(call, ref, self.whole[ref].shape)
        for n, (dim, index) in enumerate(zip(operand.block, _mapped(self.plain, ref, step, self.tables))):
            count = (last_start(dim, operand.shape[n]) + operand.block_shape[n]) // pitch(dim)
            start = index.wrapped(count).clamped(_last_index(call, ref, n)) * pitch(dim) + -padding(dim)[0]
            spans.append(
                Span(start, operand.block_shape[n], squeezed=isinstance(dim, pl.Squeezed), loose=loose[n])
            )
        # A load is put off until a store to the same buffer, and a staged output is another buffer.
        is_copy = (
            ref < call.first_output
            and len(sharing := self._sharing(ref)) > 1
            and any(any(overhangs(call, other, self.whole[other].shape)) for other in sharing)
        )
        return _Block(self.whole[ref], Window(tuple(spans)), is_copy)


class _Block:
    def __init__(self, whole: Stored, box: Window[Index], is_copy: bool) -> None:
        self._place = accesses.boxed(whole, box)
        self._staged: tuple[Stored, Reg] | None = None
        if is_copy or isinstance(self._place, Stored):
            self.seen = arrays.copied(self._place) if is_copy else arrays.stored(self._place)
            return
        fits = [
            span.start.is_below(max(size - span.size + 1, 0))
            for span, size in zip(box.spans, whole.shape)
            if span.loose
        ]
        inside, room = arrays.both(*fits) or ir.constant(1, "i1"), arrays.temporary(box.shape, whole.dtype)
        with ir.when(~inside):
            arrays.store(room, self._place)
        kept = [(dim, 1) for dim, span in enumerate(box.spans) if not span.squeezed]
        direct = arrays.viewed(whole, box.shape, kept, [span.start for span in box.spans])
        pointer = ir.select(inside, *(memory.address(x.buffer, x.dtype, x.start) for x in (direct, room)))
        strides = [
            a if a == b else Index.of(ir.select(inside, a.reg, b.reg))
            for a, b in zip(direct.strides, room.strides)
        ]
        self.seen, self._staged = (
            Stored(Buffer(pointer.name), box.shape, whole.dtype, strides),
            (room, inside),
        )

    def finish(self, is_written: bool) -> None:
        if self._staged is None:
            return
        room, inside = self._staged
        ir.function().workspace.use(room.buffer)
        if is_written:
            with ir.when(~inside):
                arrays.store(self._place, room)
