"""Matrix products, as tiles of the result that stay in registers while a loop runs along the depth.

With many rows, some columns of the right operand are first packed into a panel, which every tile of rows then reads
from the cache. With few rows nothing is packed, and vectors run whichever way the right operand lies in memory.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_pallas._private.types import Equation
from torch_pallas.backends.cpu.codegen import arrays, elementwise, memory, moves, numbers, reductions
from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.arrays import Array, Computed, Emit, Stored, Streamed
from torch_pallas.backends.cpu.codegen.indices import Index, Point, loop, pieces, points
from torch_pallas.backends.cpu.codegen.instructions import Reg, Variable
from torch_pallas.backends.cpu.codegen.numbers import BFLOAT16, FLOAT32, INT32
from torch_pallas.backends.cpu.codegen.workspace import ALIGNMENT, Buffer
from torch_pallas.ir.traits import for_sums

_FEW_ROWS = 8
_PANEL_BYTES = 2**18  # which stay in the second-level cache
_LEFT_BYTES = 2**15  # of a few rows, which stay in the first
_STREAMS = 32  # rows of an operand that is not packed, which the prefetcher must follow at once


@dataclass(frozen=True)
class _Instruction:
    """A multiply-accumulate instruction."""

    operands: np.dtype
    totals: np.dtype
    group: int  # how many neighbours along the depth one lane of an operand holds
    add: Callable[[Reg, Reg, Reg], Reg]  # of the totals, the left operand and the right

    @property
    def lanes(self) -> int:
        return ir.function().processor.lanes * 4 // max(self.totals.itemsize, 4)

    @property
    def zeros(self) -> Reg:
        return ir.splat(numbers.literal(0, self.totals), self.lanes)


def _add_pairs(totals: Reg, a: Reg, b: Reg) -> Reg:
    pairs = [ir.cast("bitcast", ir.splat(x, 16), "bfloat", 32) for x in (a, b)]
    return ir.call("llvm.x86.avx512bf16.dpbf16ps.512", [totals, *pairs], "float", 16)


def _add_bytes(totals: Reg, a: Reg, b: Reg) -> Reg:
    """The right operand is unsigned."""
    return ir.call("llvm.x86.avx512.vpdpbusd.512", [totals, ir.splat(b, 16), ir.splat(a, 16)], "i32", 16)


def _instruction(a: Array, b: Array, totals: np.dtype, grouped: bool) -> _Instruction:
    has, depth = ir.function().processor.has, a.shape[1]
    if (
        grouped
        and a.dtype == b.dtype == BFLOAT16
        and totals == FLOAT32
        and has("avx512bf16")
        and depth % 2 == 0
    ):
        return _Instruction(BFLOAT16, totals, 2, _add_pairs)
    if grouped and a.dtype == b.dtype == np.int8 and totals == INT32 and has("avx512vnni") and depth % 4 == 0:
        return _Instruction(a.dtype, totals, 4, _add_bytes)
    return _Instruction(
        totals, totals, 1, lambda sums, x, y: ir.fma(x, y, sums) if x.is_float else sums + x * y
    )


def _in_words(x: Array, group: int) -> Array:
    """See each `group` of rows as one row of 32-bit words."""

    def element(point: Point) -> Reg:
        k, column = point
        if column.lanes == 1:
            lanes = k.lanes * group
            if x.dtype == BFLOAT16 and x.cost and lanes == 32:  # one instruction narrows two registers
                values = ir.splat(x.at(((k.first * group).run(lanes), column)), lanes)
                halves = [ir.part(values, first, 16) for first in (16, 0)]
                return ir.cast(
                    "bitcast",
                    ir.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", halves, "bfloat", 32),
                    "i32",
                    16,
                )
            return ir.cast(
                "bitcast",
                ir.splat(x.in_memory_at(((k.first * group).run(lanes), column)), lanes),
                "i32",
                k.lanes,
            )
        fields = (
            ir.with_bits(x.in_memory_at((k * group + n, column)), 32) << (n * 32 // group)
            for n in range(group)
        )
        return sum(fields, ir.constant(0, "i32"))

    return (
        x
        if group == 1
        else Computed((x.shape[0] // group, x.shape[1]), INT32, element, [x], strided=x.strided)
    )


def _is_along_depth(a: Array, b: Array) -> bool:
    is_deep = 0 not in b.strided and b.shape[0] >= ir.function().processor.lanes
    return a.shape[0] <= _FEW_ROWS and is_deep and (1 in b.strided or b.shape[1] == 1)


def _multiply(a: Array, b: Array, dtype: np.dtype, emit: Emit) -> None:
    along_depth, is_packed = _is_along_depth(a, b), _is_packed(a, b)
    op = _instruction(a, b, dtype, grouped=along_depth or is_packed)
    a, b = elementwise.as_type(a, op.operands), elementwise.as_type(b, op.operands)
    if not isinstance(a, Stored) or (a.strides[1].known != 1 and (op.group > 1 or along_depth)):
        a = arrays.copied(a)
    if op.add is _add_bytes:  # a @ b is a @ (b + 128), less 128 times the sum of each row of a
        sums, unshifted = reductions.reduced(elementwise.as_type(a, INT32), "add", [1]), emit
        b = arrays.mapped(lambda x: x ^ 0x80, b.dtype, [b], 1)
        emit = lambda point, total: unshifted(point, total - (sums.at((point[0], Index())) << 7))
    source = b if is_packed and isinstance(b, Stored) and b.buffer.next_block else None
    if source:  # its prefetches are spread over the tiles, where they wait for nothing
        b = Stored(Buffer(source.buffer.pointer), b.shape, b.dtype, source.strides, source.start)
    left, right = _in_words(arrays.transposed(a, (1, 0)), op.group), _in_words(b, op.group)
    if along_depth:
        _along_depth(left, right, op, emit)
    else:
        _along_columns(left, right, op, is_packed, emit, source)


def _is_packed(a: Array, b: Array) -> bool:
    return not _is_along_depth(a, b) and (a.shape[0] > _FEW_ROWS or 1 in b.strided)


def _accumulators() -> int:
    return ir.function().processor.registers * 3 // 4


def _along_depth(left: Array, right: Array, op: _Instruction, emit: Emit) -> None:
    """The depth is the first dimension of both operands."""
    (depth, rows), lanes = left.shape, op.lanes
    for j, count in pieces(right.shape[1], min(max(ir.function().processor.registers // 2 // rows, 1), 8)):
        totals = [[Variable(op.zeros) for _ in range(count)] for _ in range(rows)]
        for k, size in pieces(depth, lanes):
            whole = lambda x, column, k=k, size=size: ir.padded(
                ir.splat(x.at((k.run(size), column)), size), lanes, 0
            )
            for i, row in enumerate(totals):
                for n, total in enumerate(row):
                    total.set(op.add(total.get(), whole(left, Index(i)), whole(right, j + n)))
        sums = reductions.across_lanes([total.get() for row in totals for total in row], Reg.__add__)
        for i in range(rows):
            emit((Index(i), j.run(count)), ir.part(sums, i * count, count))


def _panel_width(rows: int, lanes: int, is_packed: bool) -> int:
    return lanes * (
        _accumulators() // 6 if is_packed else min(1 << (_accumulators() // rows).bit_length() >> 1, 16)
    )


def _prefetch_panel(b: Stored, j: Index, width: int, share: Reg, shares: int) -> None:
    """Prefetch one share of the panel after that at column `j`, which may be the first of the next block."""
    panel = arrays.window(b, (0, 0), (b.shape[0], width))
    panel = panel if b.strides[1].known == 1 else arrays.transposed(panel, (1, 0))
    following = ((j + width) * b.strides[1] * b.dtype.itemsize).reg
    distance = ir.select((j + width).reg < b.shape[1], following, Reg(b.buffer.next_block or "0", "i64"))
    count = -(-panel.shape[0] // shares)
    with loop(count) as n:
        for point in points((1, panel.shape[1]), 1, 4 * ALIGNMENT // b.dtype.itemsize):
            first = panel.offset((Index.of(share) * count + n, point[1].first))
            memory.prefetch(
                memory.address(b.buffer, b.dtype, first), distance.name, point[1].lanes * b.dtype.itemsize
            )


def _along_columns(
    left: Array, right: Array, op: _Instruction, is_packed: bool, emit: Emit, source: Stored | None
) -> None:
    (depth, rows), lanes = left.shape, op.lanes
    for j, width in pieces(right.shape[1], _panel_width(rows, lanes, is_packed)):
        panel = arrays.window(right, (0, j), (depth, width))
        panel = arrays.copied(panel) if is_packed else panel
        vectors = [(first, min(lanes, width - first)) for first in range(0, width, lanes)]
        most = min(_accumulators() // len(vectors), 12)
        for i, height in pieces(rows, most):
            if source and height == min(most, rows):
                _prefetch_panel(source, j, width, ir.binary("udiv", i.reg, most), rows // height)
            totals = [[Variable(op.zeros) for _ in vectors] for _ in range(height)]
            with loop(depth) as k:
                ys = [
                    ir.padded(ir.splat(panel.at((k, Index(first).run(n))), n), lanes, 0)
                    for first, n in vectors
                ]
                for row, own in enumerate(totals):
                    for total, y in zip(own, ys):
                        total.set(op.add(total.get(), left.at((k, i + row)), y))
            for row, own in enumerate(totals):
                for total, (first, n) in zip(own, vectors):
                    emit((i + row, (j + first).run(n)), ir.part(total.get(), 0, n))


def _deepest(a: Array, b: Array) -> int:
    """The size of the contraction's blocks, each of which takes one pass over the result."""
    lanes = ir.function().processor.lanes
    if _is_packed(a, b):
        return _PANEL_BYTES // (4 * _panel_width(a.shape[0], lanes, True))
    if _is_along_depth(a, b):
        return _LEFT_BYTES // (1 << (a.shape[0] - 1).bit_length()) // max(a.dtype.itemsize, 2)
    return 2**10 if b.shape[1] <= 2 * _panel_width(a.shape[0], lanes, False) else _STREAMS


def _in_batch(emit: Emit, at: Point) -> Emit:
    return lambda point, value: emit((*at, *point), value)


def _product(a: Array, b: Array, dtype: np.dtype) -> Array:
    """Both have the same batch dimensions, and then two more."""
    (*batch, rows, depth), columns = a.shape, b.shape[-1]
    swapped = (*range(len(batch)), len(batch) + 1, len(batch))
    if rows == columns == 1:
        factors = elementwise.as_type(a, dtype), elementwise.as_type(arrays.transposed(b, swapped), dtype)
        return reductions.reduced(elementwise.apply("mul", dtype, *factors), "add", [len(batch) + 1])
    if columns < min(rows, ir.function().processor.lanes):
        other = _product(arrays.transposed(b, swapped), arrays.transposed(a, swapped), dtype)
        return arrays.transposed(arrays.readable(other), swapped)
    shape, origin = (*batch, rows, columns), [Index()] * len(batch)
    deepest = _deepest(moves.row_of(a, *origin), moves.row_of(b, *origin))
    if depth > deepest:
        total = arrays.copied(arrays.uniform(shape, dtype, numbers.literal(0, dtype)))
        for k, size in pieces(depth, deepest):
            parts = (
                arrays.window(a, (*origin, 0, k), (*batch, rows, size)),
                arrays.window(b, (*origin, k, 0), (*batch, size, columns)),
            )
            arrays.store(total, elementwise.apply("add", dtype, total, _product(*parts, dtype)))
        return total

    def stream(emit: Emit) -> None:
        for at in points(batch):
            _multiply(moves.row_of(a, *at), moves.row_of(b, *at), dtype, _in_batch(emit, at))

    return Streamed(shape, dtype, stream, arrays.reads_of(a, b))


def _dot(eqn: Equation, *operands: Array) -> Array:
    aval, (summed, batch), matrices = eqn.outvars[0].aval, eqn.params["dimension_numbers"], []
    for side, x in enumerate(operands):
        free = [dim for dim in range(len(x.shape)) if dim not in (*summed[side], *batch[side])]
        groups = (summed[side], free) if side else (free, summed[side])
        shape = [
            *(x.shape[dim] for dim in batch[side]),
            *(math.prod(x.shape[d] for d in group) for group in groups),
        ]
        matrices.append(moves.reshaped(arrays.transposed(x, (*batch[side], *groups[0], *groups[1])), shape))
    floats = [for_sums(x.dtype) for x in (*operands, aval) if numbers.is_float(x.dtype)]
    dtype = max(floats or [INT32, aval.dtype], key=lambda dtype: dtype.itemsize)
    return elementwise.as_type(
        moves.reshaped(_product(matrices[0], matrices[1], dtype), aval.shape), aval.dtype
    )


RULES: dict[str, Callable[..., Any]] = {"dot_general": _dot}
