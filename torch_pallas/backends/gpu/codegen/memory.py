"""Row-major arrays in global memory. No access leaves the array, whatever its indices are."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_pallas.backends.gpu.codegen.tiles import Window, inside, ravel
from torch_pallas.backends.gpu.codegen.unit import unit
from torch_pallas.backends.gpu.ttir import arith, casts, tensors
from torch_pallas.backends.gpu.ttir.ops import BOOL, I8, I32, I64, Op, Shape, Value, append, emit

_GRAIN = 16  # elements; keeps every part of a workspace aligned
_ATOMIC_NAMES = {
    "f": {"add": "fadd"},
    "u": {"max": "umax", "min": "umin"},
}  # for floats and unsigned integers


def stored_as(dtype: np.dtype) -> np.dtype:
    return I8 if dtype == BOOL else dtype


def _advanced(pointer: Value, offset: Value) -> Value:
    if tensors.number_of(offset) == 0:
        return pointer
    operands = tensors.aligned(pointer, offset)
    return emit("tt.addptr", operands, operands[0].like())


def _peeled(index: Value, depth: int = 6) -> tuple[Value, int]:
    """Write an index as a value plus a constant."""
    op, number = index.op, tensors.number_of(index)
    if number is not None:
        return tensors.constant(0, I32), int(number)
    if op is not None and op.name in ("tt.splat", "tt.broadcast"):
        return _peeled(op.operands[0], depth)
    if op is None or op.name != "arith.addi" or op.attrs or not depth:
        return index, 0
    (a, first), (b, second) = (_peeled(operand, depth - 1) for operand in op.operands)
    return (arith.add(a, b), first + second) if first or second else (index, 0)


@dataclass(frozen=True, eq=False)
class Memory:
    pointer: Value
    shape: Shape
    dtype: np.dtype
    key: Hashable | None  # equal for memories that may overlap; None where nothing writes
    private: bool = False  # whether no other program sees it

    def _operands(self, window: Window, mask: Value | None, value: Value) -> list[Value]:
        """The pointers, `value` and, if some lane may be off, the mask."""
        active = inside(window, self.shape)
        active = active if mask is None else arith.both(mask, active)
        wide = I32 if math.prod(self.shape) < 2**31 else I64
        # Unrolled accesses then share their pointers but for a constant, which Triton compiles much faster.
        varying, fixed = zip(*map(_peeled, window)) if window else ((), ())
        offsets = ravel([casts.convert(index, wide) for index in varying], self.shape)
        shift = sum(number * math.prod(self.shape[axis + 1 :]) for axis, number in enumerate(fixed))
        pointers = _advanced(_advanced(self.pointer, offsets), tensors.constant(shift, wide))
        masks = [] if tensors.number_of(active) else [active]
        return tensors.aligned(pointers, casts.convert(value, stored_as(self.dtype)), *masks)

    def _place(self, window: Window) -> dict[str, Any]:
        """What `ttir.barriers` needs to know about an access."""
        rows = {(axis, *_peeled(index)) for axis, index in enumerate(window) if not index.shape}
        return {"memory": self.key, "rows": frozenset(rows), "window": tuple(window)}

    def load(self, window: Window, mask: Value | None = None, **options: Any) -> Value:
        """Lanes that are off get 0."""
        pointers, zero, *masks = self._operands(window, mask, tensors.constant(0, self.dtype))
        operands = [pointers, *masks, zero] if masks else [pointers]
        if self.key is None and not options.get("volatile"):
            loaded = emit("tt.load", operands, zero.like(), **options)
        else:
            attrs = {**self._place(window), **options}
            (loaded,) = append(Op("tt.load", operands, [zero.like()], attrs, pure=True))
        return casts.convert(loaded, self.dtype)

    def store(self, window: Window, value: Value, mask: Value | None = None) -> None:
        append(Op("tt.store", self._operands(window, mask, value), attrs=self._place(window)))

    def update(self, kind: str, window: Window, value: Value, mask: Value | None = None) -> Value:
        """Apply the atomic add, max, min, and, or, xor or xchg, and return what was there."""
        pointers, value, *masks = self._operands(window, mask, value)
        floats = tensors.is_float(self.dtype)
        if self.dtype.itemsize < 4 and not (floats and kind == "add" and self.dtype.itemsize == 2):
            raise unit().refusal(f"a GPU has no atomic {kind} for {self.dtype}", "Use a 32-bit type.")
        if not floats or kind not in ("max", "min"):
            special = _ATOMIC_NAMES.get("f" if floats else self.dtype.kind, {})
            return self._atomic({"xchg": "exch", **special}.get(kind, kind), pointers, value, masks)
        # As integers, floats with no sign bit are in order, and the others in reverse order.
        bits = casts.bitcast(value, tensors.bits_of(self.dtype))
        pointers = emit(
            "tt.bitcast", [pointers], Value(pointers.shape, bits.dtype, argument=pointers.argument)
        )
        upper, lower = (arith.all_of(arith.compare(test, bits, 0), *masks) for test in ("ge", "lt"))
        old_upper = self._atomic(kind, pointers, bits, [upper])
        old_lower = self._atomic("umin" if kind == "max" else "umax", pointers, bits, [lower])
        return casts.bitcast(arith.select(upper, old_upper, old_lower), self.dtype)

    def _atomic(self, kind: str, pointers: Value, value: Value, masks: Sequence[Value]) -> Value:
        operands = tensors.aligned(pointers, value, *masks)
        attrs = {"memory": self.key, "kind": kind, "order": "relaxed" if self.private else "acq_rel"}
        return append(Op("tt.atomic_rmw", operands, [value.like()], attrs))[0]

    def compare_and_swap(self, window: Window, expected: Value, new: Value) -> Value:
        operands = [self._operands(window, None, new)[0], expected, new]
        return append(Op("tt.atomic_cas", operands, [new.like()], {"memory": self.key}))[0]


def allocate(shape: Shape, dtype: np.dtype) -> Memory:
    """Set aside global memory that is this program's own."""
    current, element = unit(), stored_as(dtype)
    fresh = Value((), element, argument=current.first_workspace + len(current.workspaces))
    pointer, used = current.workspaces.get(element, (fresh, 0))
    size = -(-max(math.prod(shape), 1) // _GRAIN) * _GRAIN
    current.workspaces[element] = (pointer, used + size * current.programs)
    offset = arith.add(arith.mul(casts.convert(program_number(), I64), size), used)
    return Memory(_advanced(pointer, offset), shape, dtype, key=object(), private=True)


def program_number() -> Value:
    programs = unit().programs
    return (
        tensors.constant(0, I32)
        if programs == 1
        else emit("tt.get_program_id", [], Value((), I32, (0, programs - 1)))
    )
