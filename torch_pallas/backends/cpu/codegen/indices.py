"""Indices as sums of registers, so that a load can tell whether its lanes are neighbours, and loops that give them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.instructions import Reg
from torch_pallas.ir.window import Span


@dataclass(frozen=True, slots=True)
class Index:
    """Lane `n` of `count` is `offset + step * n`, plus each register of `terms` times its factor."""

    offset: int = 0
    terms: tuple[tuple[Reg, int], ...] = ()
    step: int = 0
    count: int = 1

    @staticmethod
    def of(value: "Index | Reg | int") -> "Index":
        if isinstance(value, Index):
            return value
        if not isinstance(value, Reg):
            return Index(int(value))
        if value.name.lstrip("-").isdigit():
            return Index(int(value.name))
        return Index(0, ((ir.with_bits(value, 64, signed=True), 1),))

    @property
    def known(self) -> int | None:
        return None if self.terms or self.step else self.offset

    @property
    def lanes(self) -> int:
        return max((term.lanes for term, _ in self.terms if term.lanes > 1), default=self.count)

    @property
    def is_regular(self) -> bool:
        """Whether the lanes differ by `step` alone."""
        return all(term.lanes == 1 for term, _ in self.terms)

    @property
    def first(self) -> "Index":
        return Index(self.offset, self.terms)

    def run(self, lanes: int) -> "Index":
        """This index and those after it, one in each lane."""
        return Index(self.offset, self.terms, int(lanes > 1), lanes)

    def __add__(self, other: "Index | int") -> "Index":
        other, factors = Index.of(other), dict(self.terms)
        for term, factor in other.terms:
            factors[term] = factors.get(term, 0) + factor
        step, terms = self.step + other.step, tuple(pair for pair in factors.items() if pair[1])
        return Index(self.offset + other.offset, terms, step, max(self.count, other.count) if step else 1)

    def __mul__(self, other: "Index | int") -> "Index":
        other = Index.of(other)
        if (by := other.known) is None:
            return other * self if self.known is not None else Index.of(self.reg * other.reg)
        terms = tuple((term, factor * by) for term, factor in self.terms)
        return Index(self.offset * by, terms, self.step * by, self.count) if by else Index()

    @property
    def reg(self) -> Reg:
        return self.in_bits(64)

    def in_bits(self, bits: int) -> Reg:
        # The scalars come first, and the oldest of them, so that LLVM can move their sum out of inner loops.
        terms = sorted(self.terms, key=lambda pair: pair[0].lanes)
        parts = [ir.with_bits(term if factor == 1 else term * factor, bits) for term, factor in terms]
        if self.offset or self.step or not parts:
            parts.append(ir.constants([self.offset + self.step * n for n in range(self.count)], f"i{bits}"))
        return functools.reduce(Reg.__add__, parts)

    def clamped(self, last: int) -> "Index":
        if last <= 0 or self.known is not None:
            return Index(max(min(self.offset, last), 0))
        return Index.of(ir.intrinsic("smin", ir.intrinsic("smax", self.reg, 0), last))

    def wrapped(self, size: int) -> "Index":
        """Count a negative index from the end."""
        if self.known is not None:
            return self + size * (self.offset < 0)
        return Index.of(ir.select(self.reg < 0, self.reg + size, self.reg))

    def is_below(self, end: "Index | int") -> Reg:
        """Whether it is from 0 up to `end`, which is not negative."""
        size = Index.of(end).known
        if (
            self.step == 1 and self.is_regular and size is not None and size < 2**30
        ):  # narrow lanes are cheaper
            first = ir.intrinsic("smin", ir.intrinsic("smax", self.first.reg, -self.count), size)
            return ir.compare("ult", Index.of(first).run(self.count).in_bits(32), size)
        return ir.compare("ult", self.reg, Index.of(end).reg)


Point: TypeAlias = tuple[Index, ...]


def lanes_of(point: Point) -> int:
    return max((index.lanes for index in point), default=1)


def with_index(point: Point, dim: int, index: Index) -> Point:
    return (*point[:dim], index, *point[dim + 1 :])


class Arithmetic:
    """For a `Window`, whose operands are integers or arrays of no dimensions."""

    def index(self, operand: Any) -> Index:
        return Index.of(operand.index_at(()) if hasattr(operand, "index_at") else operand)

    def constant(self, index: Index) -> int | None:
        return index.known

    def affine(self, start: Index, stride: int, index: Index) -> Index:
        return start + index * stride

    def from_end(self, index: Index, outer: Span[Index]) -> Index:
        return index.wrapped(outer.size)

    def clamped(self, index: Index, last: int) -> Index:
        return index.clamped(last)


ARITHMETIC = Arithmetic()


@contextlib.contextmanager
def loop(count: Index | int) -> Iterator[Index]:
    if Index.of(count).known == 1:
        yield Index()
    else:
        with ir.counting(Index.of(count).reg) as turn:
            yield Index.of(turn)


def pieces(size: int, piece: int) -> Iterator[tuple[Index, int]]:
    """Yield the start and the size of a piece: once inside a loop, and once more for what is left over."""
    whole, rest = divmod(size, piece)
    if whole:
        with loop(whole) as turn:
            yield turn * piece, piece
    if rest:
        yield Index(whole * piece), rest


def points(shape: Sequence[int], dim: int | None = None, width: int = 1) -> Iterator[Point]:
    """Loop over an array, with vectors of `width` along `dim` in the innermost loop."""
    with contextlib.ExitStack() as loops:
        point = tuple(loops.enter_context(loop(1 if d == dim else size)) for d, size in enumerate(shape))
        if dim is None:
            yield point
        else:
            for first, lanes in pieces(shape[dim], width):
                yield with_index(point, dim, first.run(lanes))
