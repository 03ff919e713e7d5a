"""Loads and stores of one vector."""

import math

import numpy as np

from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen import numbers
from torch_pallas.backends.cpu.codegen.indices import Index
from torch_pallas.backends.cpu.codegen.instructions import Reg
from torch_pallas.backends.cpu.codegen.workspace import ALIGNMENT, Buffer

_ON_STACK = 256  # bytes, up to which LLVM may keep an array in registers
_UNALIGNED = Reg("1", "i32")
# How far ahead a masked access prefetches. Triton-style kernels stream whole arrays with such accesses.
_NEXT_PAGE = "4096"


def allocate(size: int) -> Buffer:
    current = ir.function()
    if size > _ON_STACK:
        return current.workspace.allocate(current.name(), size)
    buffer = Buffer(current.name())
    current.prologue.append(f"{buffer.pointer} = alloca [{size} x i8], align {ALIGNMENT if size > 8 else 8}")
    return buffer


def table(values: np.ndarray) -> Buffer:
    current = ir.function()
    name, text = f"@table{len(current.declarations)}", "".join(f"\\{byte:02x}" for byte in values.tobytes())
    current.declarations[f'{name} = private constant [{values.nbytes} x i8] c"{text}", align {ALIGNMENT}'] = (
        None
    )
    return Buffer(name)


def address(buffer: Buffer, dtype: np.dtype, offset: Index) -> Reg:
    ir.function().workspace.use(buffer)
    step = f"getelementptr {numbers.in_memory(dtype)}"
    # With the constant added last, neighbouring accesses share one address register.
    base = ir.emit(f"{step}, ptr {buffer.pointer}, {(offset + -offset.offset).reg}", "ptr", offset.lanes)
    return ir.emit(f"{step}, {base}, i64 {offset.offset}", "ptr", offset.lanes) if offset.offset else base


def _is_run(offset: Index, lanes: int) -> bool:
    return offset.is_regular and offset.count == lanes and (offset.step == 1 or lanes == 1)


def _reversed(x: Reg) -> Reg:
    return ir.shuffle(x, x, reversed(range(x.lanes)))


def load(buffer: Buffer, dtype: np.dtype, offset: Index, mask: Reg | None = None) -> Reg:
    """Return the elements as they lie in memory. Lanes that are masked out touch nothing, and are blank."""
    scalar, lanes = numbers.in_memory(dtype), max(offset.lanes, mask.lanes if mask else 1)
    if mask is None and offset.is_regular and offset.step in (-1, 2):
        reach = abs(offset.step) * (lanes - 1)
        whole = load(buffer, dtype, (offset.first + min(offset.step * reach, 0)).run(reach + 1))
        return _reversed(whole) if offset.step < 0 else ir.shuffle(whole, whole, range(0, reach + 1, 2))
    if mask is None and _is_run(offset, lanes):
        pointer = address(buffer, dtype, offset.first)
        prefetch(pointer, buffer.ahead, lanes * dtype.itemsize)
        return ir.emit(f"load {ir.vector_of(scalar, lanes)}, {pointer}, align 1", scalar, lanes, pure=False)
    blank = ir.splat(numbers.encoded(numbers.blank(dtype), dtype), lanes)
    if mask is not None and mask.lanes == 1:
        result = ir.Variable(blank)
        with ir.when(mask):
            result.set(load(buffer, dtype, offset))
        return result.get()
    kind, pointer = _masked(buffer, dtype, offset, lanes, "load", "gather")
    name = f"llvm.masked.{kind}.{ir.suffix(blank)}.{ir.suffix(pointer)}"
    return ir.call(name, [pointer, _UNALIGNED, mask or _all(lanes), blank], scalar, lanes, pure=False)


def store(buffer: Buffer, dtype: np.dtype, offset: Index, value: Reg, mask: Reg | None = None) -> None:
    """Where lanes have the same offset, the last of them stays."""
    lanes = value.lanes
    if mask is not None and mask.lanes == 1:
        with ir.when(mask):
            store(buffer, dtype, offset, value)
    elif mask is None and offset.is_regular and offset.step == -1:
        store(buffer, dtype, (offset.first + (1 - lanes)).run(lanes), _reversed(value))
    elif mask is None and _is_run(offset, lanes):
        pointer = address(buffer, dtype, offset.first)
        parts = (lanes, offset.offset, *dict(offset.terms).values())
        if buffer.bypasses_cache and math.gcd(*parts) * dtype.itemsize % ALIGNMENT == 0:
            ir.line(f"store {value}, {pointer}, align {ALIGNMENT}, !nontemporal !{{i32 1}}")
        else:
            prefetch(pointer, buffer.ahead, lanes * dtype.itemsize)
            ir.line(f"store {value}, {pointer}, align 1")
    else:
        kind, pointer = _masked(buffer, dtype, offset, lanes, "store", "scatter")
        name = f"llvm.masked.{kind}.{ir.suffix(value)}.{ir.suffix(pointer)}"
        ir.call(name, [value, pointer, _UNALIGNED, mask or _all(lanes)], "void")
    ir.forget_elements()


def prefetch(pointer: Reg, distance: str | None, size: int) -> None:
    """Ask for the cache lines of `size` bytes, `distance` after `pointer`. No address can make this fault."""
    for line in range(0, size - ALIGNMENT // 2 + 1, ALIGNMENT) if distance else ():
        later = ir.emit(f"getelementptr i8, {pointer}, i64 {distance}", "ptr")
        later = ir.emit(f"getelementptr i8, {later}, i64 {line}", "ptr")
        if (asked := f"prefetch {later}") not in ir.function().pure:
            ir.function().pure[asked] = ""
            ir.call("llvm.prefetch.p0", [later, *(Reg(n, "i32") for n in ("0", "3", "1"))], "void")


def _masked(
    buffer: Buffer, dtype: np.dtype, offset: Index, lanes: int, run: str, spread: str
) -> tuple[str, Reg]:
    if _is_run(offset, lanes):
        pointer = address(buffer, dtype, offset.first)
        prefetch(pointer, buffer.ahead or _NEXT_PAGE, lanes * dtype.itemsize)
        return run, pointer
    return spread, ir.splat(address(buffer, dtype, offset), lanes)


def _all(lanes: int) -> Reg:
    return ir.splat(ir.constant(1, "i1"), lanes)
