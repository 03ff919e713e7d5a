"""The integers that a rehearsed kernel computes with, some of which only data can tell.

lengths = Memory("lengths", (8,))               no values
lengths.read(3) + 1                             Unknown, with `lengths` as its source
lengths.read(3) == lengths.read(3)              True all the same
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


def _absorbing(name: str) -> Callable[..., "Unknown"]:
    return lambda *operands: unknown_of(name, operands)


@dataclass(frozen=True, eq=False, slots=True)
class Unknown:
    source: "Memory | None" = None  # a table whose values would help to tell it
    key: int | None = None  # the same for two that were computed alike

    def __eq__(self, other: object) -> Any:
        is_same = type(other) is Unknown and self.key is not None and self.key == other.key
        return is_same or unknown_of("eq", (self, other))

    def __ne__(self, other: object) -> Any:
        return (self == other) ^ True

    def __hash__(self) -> int:
        return self.key or 0

    def __bool__(self) -> bool:
        return False

    def __and__(self, other: "Scalar") -> "Scalar":
        return other if other is False else unknown_of("and", (self, other))

    def __or__(self, other: "Scalar") -> "Scalar":
        return other if other is True else unknown_of("or", (self, other))

    __rand__, __ror__ = __and__, __or__
    __add__ = __radd__ = _absorbing("add")
    __mul__ = __rmul__ = _absorbing("mul")
    __xor__ = __rxor__ = _absorbing("xor")
    __sub__, __rsub__, __neg__, __abs__, __invert__ = map(_absorbing, ("sub", "rsub", "neg", "abs", "not"))
    __lt__, __le__, __gt__, __ge__ = map(_absorbing, ("lt", "le", "gt", "ge"))


Scalar = int | Unknown
OPAQUE = Unknown()  # no table tells it: it comes from floats, or from a vector


def unknown_of(name: str, operands: Sequence[object]) -> Unknown:
    unknowns = [each for each in operands if type(each) is Unknown]
    if any(each.key is None for each in unknowns):
        return OPAQUE
    return Unknown(unknowns[0].source, hash((name, *operands)))


def _of_two(name: str, function: Callable[[int, int], int]) -> Callable[[Any, Any], Scalar]:
    def apply(a: Any, b: Any) -> Scalar:
        return unknown_of(name, (a, b)) if type(a) is Unknown or type(b) is Unknown else function(a, b)

    return apply


def _quotient(a: int, b: int) -> int:
    return -1 if not b else a // b if (a < 0) == (b < 0) else -(-a // b)


def _wrapped(number: int) -> int:
    """A product in a loop must not grow without end."""
    return number if -(2**62) < number < 2**62 else number % 2**31


def select_n(which: Scalar, *cases: Scalar) -> Scalar:
    return unknown_of("select", (which, *cases)) if isinstance(which, Unknown) else cases[which]


# By the names of JAX's primitives. Python's operators do for the rest.
FUNCTIONS: dict[str, Callable[..., Scalar]] = {
    name: _of_two(name, function)
    for name, function in {
        "mul": lambda a, b: _wrapped(a * b),
        "div": _quotient,
        "rem": lambda a, b: a - b * _quotient(a, b),
        "max": lambda a, b: a if a > b else b,
        "min": lambda a, b: a if a < b else b,
        "shift_left": lambda a, b: _wrapped(a << b % 64),
        "shift_right_arithmetic": lambda a, b: a >> b % 64,
        "shift_right_logical": lambda a, b: a % 2**32 >> b % 64,
    }.items()
} | {"select_n": select_n}


class Memory:
    """An array of integers that a body reads one at a time: a table, or scratch in SMEM."""

    def __init__(
        self, name: str, shape: Sequence[int], values: Callable[[], np.ndarray | None] | None = None
    ) -> None:
        """`values` is asked only if the body reads the array. Scratch has none."""
        self.name, self.shape, self._values = name, tuple(shape), values
        self._source = self if values else None
        self._written: dict[tuple[Scalar, ...], Scalar] = {}
        self._copies = 0

    @functools.cached_property
    def values(self) -> np.ndarray | None:
        values = self._values() if self._values else None
        return None if values is None else values.reshape(self.shape)

    def clear(self) -> None:
        self._written.clear()

    def read(self, *index: Any) -> Scalar:
        if self._written and index in self._written:
            return self._written[index]
        if Unknown in map(type, index):
            return unknown_of(self.name, index)
        if self.values is None:
            return Unknown(self._source, hash((self.name, self._copies, index))) if self._source else OPAQUE
        if all(map(operator.lt, map(abs, index), self.shape)):
            return int(self.values.item(index))
        return 0

    def write(self, value: Scalar, *index: Scalar) -> None:
        self._written[index] = value

    def take(self, source: "Memory", here: Sequence[Any], there: Sequence[Any]) -> None:
        """A copy from a table. Each window is a start and a size for each dimension."""
        self.clear()
        if source.values is None or any(type(start) is Unknown for start, _ in (*here, *there)):
            self.values, self._source, self._copies = None, source._source, self._copies + 1
            return
        if self.values is None:
            self.values = np.zeros(self.shape, np.int64)
        to, given = (tuple(slice(start, start + size) for start, size in own) for own in (here, there))
        room, part = self.values[to], source.values[given].ravel()
        room.flat[: part.size] = part[: room.size]
