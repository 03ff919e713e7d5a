"""LLVM's instructions, as text. Operators on a `Reg` append to the function that is being written.

    with writing(Function(...)): y = select(x > 0, x * 2, x)

A scalar meets a vector by being repeated, and a Python number takes the type of the other operand.
"""

import contextlib
import contextvars
import itertools
import struct
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from torch_pallas.backends.cpu.codegen.workspace import Workspace
from torch_pallas.backends.cpu.processor import Processor
from torch_pallas.errors import Location

_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}


class NotNative(Exception):
    """The call has something that only the executor can run. The message completes "because ..."."""

    location: Location | None = None


class Function:
    def __init__(self, processor: Processor, declarations: dict[str, None]) -> None:
        self.processor, self.declarations = processor, declarations
        self.prologue: list[str] = []
        self.lines: list[str] = []
        self.workspace = Workspace(self.lines)
        self.pure: ChainMap[str, str] = ChainMap()  # the name of each instruction's result, by its text
        self.elements: ChainMap[Any, Reg] = ChainMap()  # of arrays, for as long as nothing is stored
        self._numbers = itertools.count()

    def name(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._numbers)}"


_FUNCTION: contextvars.ContextVar[Function] = contextvars.ContextVar("function")
function = _FUNCTION.get


@contextlib.contextmanager
def writing(new: Function) -> Iterator[Function]:
    token = _FUNCTION.set(new)
    try:
        yield new
    finally:
        _FUNCTION.reset(token)


Number: TypeAlias = "Reg | float"


def _operator(of_integers: str, of_floats: str = "", swapped: bool = False) -> Callable[[Any, Number], "Reg"]:
    def apply(self: "Reg", other: Number) -> "Reg":
        a, b = (other, self) if swapped else (self, other)
        name = of_floats if self.is_float else of_integers
        return compare(name, a, b) if name[1:] in ("lt", "le", "gt", "ge") else binary(name, a, b)

    return apply


@dataclass(frozen=True, slots=True)
class Reg:
    """A scalar or a vector. Comparisons are signed, or false for NaN, and `>>` fills with zeros."""

    name: str
    scalar: str  # LLVM's type of one lane
    lanes: int = 1

    @property
    def type(self) -> str:
        return vector_of(self.scalar, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.scalar in ("float", "double")

    @property
    def bits(self) -> int:
        return {"float": 32, "double": 64}.get(self.scalar) or int(self.scalar[1:])

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __neg__(self) -> "Reg":
        return emit(f"fneg {self}", self.scalar, self.lanes) if self.is_float else 0 - self

    def __invert__(self) -> "Reg":
        return self ^ -1

    def __abs__(self) -> "Reg":
        return intrinsic("fabs", self) if self.is_float else select(self < 0, -self, self)

    __add__, __radd__ = _operator("add", "fadd"), _operator("add", "fadd", True)
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", True)
    __mul__, __rmul__ = _operator("mul", "fmul"), _operator("mul", "fmul", True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__ = _operator("slt", "olt"), _operator("sle", "ole")
    __gt__, __ge__ = _operator("sgt", "ogt"), _operator("sge", "oge")


def vector_of(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def emit(text: str, scalar: str, lanes: int = 1, *, pure: bool = True) -> Reg:
    current = function()
    name = current.pure.get(text) if pure else None
    if name is None:
        name = current.pure[text] = current.name()
        current.lines.append(f"{name} = {text}")
    return Reg(name, scalar, lanes)


def line(text: str) -> None:
    function().lines.append(text)


def constant(value: Any, scalar: str) -> Reg:
    if scalar in ("float", "double"):
        with np.errstate(over="ignore"):
            number = float(np.float32(value) if scalar == "float" else value)
        return Reg("0x" + struct.pack(">d", number).hex(), scalar)
    half = 2 ** (int(scalar[1:]) - 1)
    return Reg(str((int(value) + half) % (2 * half) - half), scalar)


def constants(values: Sequence[Any], scalar: str) -> Reg:
    parts = [constant(value, scalar) for value in values]
    return parts[0] if len(parts) == 1 else Reg(f"<{', '.join(map(str, parts))}>", scalar, len(parts))


def splat(x: Reg, lanes: int) -> Reg:
    if x.lanes == lanes:
        return x
    assert x.lanes == 1, (x, lanes)
    if x.name[0] != "%":
        return Reg(f"splat ({x})", x.scalar, lanes)
    kind = vector_of(x.scalar, lanes)
    first = emit(f"insertelement {kind} poison, {x}, i32 0", x.scalar, lanes)
    return emit(f"shufflevector {first}, {kind} poison, <{lanes} x i32> zeroinitializer", x.scalar, lanes)


def alike(*numbers: Number) -> list[Reg]:
    known = [x for x in numbers if isinstance(x, Reg)]
    scalar, lanes = known[0].scalar, max(x.lanes for x in known)
    return [splat(x if isinstance(x, Reg) else constant(x, scalar), lanes) for x in numbers]


def binary(name: str, a: Number, b: Number) -> Reg:
    a, b = alike(a, b)
    return emit(f"{name} {a}, {b.name}", a.scalar, a.lanes)


def compare(how: str, a: Number, b: Number) -> Reg:
    a, b = alike(a, b)
    return emit(f"{'f' if a.is_float else 'i'}cmp {how} {a}, {b.name}", "i1", a.lanes)


def select(condition: Reg, a: Number, b: Number) -> Reg:
    a, b = alike(a, b)
    lanes = max(condition.lanes, a.lanes)
    return emit(f"select {condition}, {splat(a, lanes)}, {splat(b, lanes)}", a.scalar, lanes)


def cast(how: str, x: Reg, scalar: str, lanes: int | None = None) -> Reg:
    lanes = lanes or x.lanes
    return x if x.scalar == scalar else emit(f"{how} {x} to {vector_of(scalar, lanes)}", scalar, lanes)


def with_bits(x: Reg, bits: int, *, signed: bool = False) -> Reg:
    return cast("trunc" if bits < x.bits else "sext" if signed else "zext", x, f"i{bits}")


def bits_of(x: Reg) -> Reg:
    return cast("bitcast", x, f"i{x.bits}")


def suffix(x: Reg) -> str:
    """How the name of an overloaded intrinsic spells the type."""
    return f"v{x.lanes}" * (x.lanes > 1) + _SUFFIXES.get(x.scalar, x.scalar)


def call(
    name: str, args: Sequence[Reg], scalar: str, lanes: int = 1, *, pure: bool = True, flags: str = ""
) -> Reg:
    kind = vector_of(scalar, lanes)
    function().declarations[f"declare {kind} @{name}({', '.join(x.type for x in args)})"] = None
    text = f"call {flags} {kind} @{name}({', '.join(map(str, args))})"
    if scalar == "void":
        line(text)
        return Reg("", scalar)
    return emit(text, scalar, lanes, pure=pure)


def intrinsic(name: str, *numbers: Number) -> Reg:
    args = alike(*numbers)
    return call(f"llvm.{name}.{suffix(args[0])}", args, args[0].scalar, args[0].lanes)


def fma(a: Number, b: Number, c: Number) -> Reg:
    return intrinsic("fma", a, b, c)


def shuffle(a: Reg, b: Number, order: Iterable[int]) -> Reg:
    """Pick lanes of `a` followed by `b`."""
    (a, b), order = alike(a, b), list(order)
    if a.lanes == 1:
        a, b, order = splat(a, 2), splat(b, 2), [2 * lane for lane in order]
    if len(order) == 1:
        return emit(f"extractelement {b if order[0] >= a.lanes else a}, i32 {order[0] % a.lanes}", a.scalar)
    if order == list(range(a.lanes)):
        return a
    return emit(f"shufflevector {a}, {b}, {constants(order, 'i32')}", a.scalar, len(order))


def part(x: Reg, first: int, lanes: int) -> Reg:
    return shuffle(x, x, range(first, first + lanes))


def padded(x: Reg, lanes: int, filler: Number) -> Reg:
    return x if x.lanes == lanes else shuffle(x, filler, (min(lane, x.lanes) for lane in range(lanes)))


def joined(a: Reg, b: Reg) -> Reg:
    """Put `b`, which has no more lanes than `a`, after it."""
    return shuffle(a, padded(b, a.lanes, 0), range(a.lanes + b.lanes))


def any_lane(x: Reg) -> Reg:
    return x if x.lanes == 1 else call(f"llvm.vector.reduce.or.{suffix(x)}", [x], "i1")


class Variable:
    """A register that loops and branches may change."""

    def __init__(self, start: Reg) -> None:
        self._like, self.slot = start, Reg(function().name(), "ptr")
        function().prologue.append(f"{self.slot.name} = alloca {start.type}")
        self.set(start)

    def get(self) -> Reg:
        return emit(f"load {self._like.type}, {self.slot}", self._like.scalar, self._like.lanes, pure=False)

    def set(self, value: Reg) -> None:
        line(f"store {splat(value, self._like.lanes)}, {self.slot}")


@contextlib.contextmanager
def _scope() -> Iterator[None]:
    """A scope for common subexpressions: values that are computed inside are not reused after it."""
    current = function()
    outer = current.pure, current.elements
    current.pure, current.elements = current.pure.new_child(), current.elements.new_child()
    yield
    current.pure, current.elements = outer


def forget_elements() -> None:
    for known in function().elements.maps:
        known.clear()


@contextlib.contextmanager
def when(condition: Reg) -> Iterator[None]:
    label = function().name("if")
    line(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
    with _scope():
        yield
    line(f"br label %{label}.end\n{label}.end:")


def leave(result: Reg) -> None:
    line(f"ret {result}\n{function().name('after')}:")


@contextlib.contextmanager
def repeat_while(test: Callable[[], Reg], *, stores: bool = True) -> Iterator[None]:
    label = function().name("loop")
    if stores:
        forget_elements()
    line(f"br label %{label}\n{label}:")
    with _scope(), function().workspace.loop():
        line(f"br {test()}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield
        line(f"br label %{label}\n{label}.end:")


@contextlib.contextmanager
def counting(end: "Reg | int", first: "Reg | int" = 0, *, stores: bool = True) -> Iterator[Reg]:
    counter = Variable(first if isinstance(first, Reg) else constant(first, "i64"))
    with repeat_while(lambda: counter.get() < end, stores=stores):
        now = counter.get()
        yield now
        counter.set(binary("add nsw", now, 1))
