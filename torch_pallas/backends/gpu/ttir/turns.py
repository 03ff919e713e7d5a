"""How the values in a counted loop change from one turn to the next.

    for k in range(16):
        first = k * 64 + row        rises, by a stride of 64
        first < length              falls: once false, it stays false

An integer whose bounds are not known may wrap around, and nothing is said of it.
"""

import collections
import functools
import itertools
from collections.abc import Iterable

from torch_pallas.backends.gpu.ttir.arith import span_of
from torch_pallas.backends.gpu.ttir.ops import BOOL, Block, Value, walk
from torch_pallas.backends.gpu.ttir.tensors import number_of

SPREADS = ("tt.splat", "tt.broadcast", "tt.expand_dims")
_MONOTONE = ("arith.addi", "arith.minsi", "arith.maxsi", "arith.extsi")


class Turns:
    def __init__(self, body: Block) -> None:
        """`body` is the region of an `scf.for`."""
        self.counter, ops = body.args[0], list(walk(body))
        # What is not a function of its operands alone: carried values, and loads of memory that is written.
        self.stateful = {*body.args[1:], *(arg for op in ops for region in op.regions for arg in region.args)}
        self.stateful.update(
            result for op in ops if op.regions or "memory" in op.attrs for result in op.results
        )
        self.moving = {self.counter}
        for op in ops:
            for found in (self.moving, self.stateful):
                found.update(() if found.isdisjoint(op.operands) else op.results)
        self.trend, self.stride = functools.cache(self._trend), functools.cache(self._stride)

    def is_fixed(self, value: Value) -> bool:
        return value not in self.moving and value not in self.stateful

    def _trend(self, value: Value) -> int | None:
        """1 if a scalar never falls, -1 if it never rises, 0 if it stays the same, and else None."""
        if value is self.counter or self.is_fixed(value):
            return int(value is self.counter)
        if value.op is None or value in self.stateful or value.span is None or value.shape:
            return None
        name, operands = value.op.name, value.op.operands
        if name in _MONOTONE or (value.dtype == BOOL and name in ("arith.andi", "arith.ori")):
            return self.joint(operands, [1] * len(operands))
        if name == "arith.subi":
            return self.joint(operands, [1, -1])
        if name == "arith.cmpi" and (test := value.op.attrs["test"])[0] == "s":
            return self.joint(operands, [1, -1] if test[1] == "g" else [-1, 1])
        if name == "arith.xori" and value.dtype == BOOL and number_of(operands[1]):
            return self.joint(operands[:1], [-1])
        for x, factor in {"arith.muli": (operands, operands[::-1]), "arith.divsi": (operands,)}.get(name, ()):
            if self.is_fixed(factor) and (span_of(factor)[0] > 0 or span_of(factor)[1] < 0):
                return self.joint([x], [1 if span_of(factor)[0] > 0 else -1])
        return None

    def joint(self, values: list[Value], signs: list[int]) -> int | None:
        """The trend of a function that rises with each of `values` times its sign."""
        trends = {trend and trend * sign for trend, sign in zip(map(self.trend, values), signs)} - {0}
        return None if len(trends) > 1 else next(iter(trends), 0)

    def trend_of_sum(self, terms: Iterable[tuple[Value, int]]) -> int | None:
        """The trend of a sum of multiples, in which `k // 8 * 512 + k % 8 * 64` counts as `k * 64`."""
        factors, waiting = collections.Counter[Value](), list(terms)
        while waiting:
            value, factor = waiting.pop()
            name, operands = (value.op.name, value.op.operands) if value.op and value.span else ("", [])
            if name in ("arith.addi", "arith.subi"):
                waiting += [(operands[0], factor), (operands[1], factor if name == "arith.addi" else -factor)]
            elif name == "arith.muli" and (number := number_of(operands[1])) is not None:
                waiting.append((operands[0], factor * int(number)))
            else:
                factors[value] += factor
        made = lambda name: [(v, v.op.operands) for v in factors if v.op and v.op.name == name]
        for (rest, pair), (quotient, other) in itertools.product(made("arith.remsi"), made("arith.divsi")):
            size = number_of(pair[1])
            if (
                pair[0] is other[0]
                and size
                and size == number_of(other[1])
                and factors[quotient] == size * factors[rest]
            ):
                factors[pair[0]], factors[rest], factors[quotient] = factors[pair[0]] + factors[rest], 0, 0
        kept = {value: 1 if factor > 0 else -1 for value, factor in factors.items() if factor}
        return self.joint(list(kept), list(kept.values()))

    def _stride(self, value: Value) -> tuple[int, int] | None:
        """What each turn adds to an integer, and how far apart its elements can be in one turn."""
        if value is self.counter or (self.is_fixed(value) and not value.shape):
            return int(value is self.counter), 0
        if value.span is None:
            return None
        name, operands = (value.op.name, value.op.operands) if value.op else ("", [])
        if name in SPREADS:
            return self.stride(operands[0])
        if name in ("arith.addi", "arith.subi"):
            a, b = map(self.stride, operands)
            return a and b and (a[0] + b[0] if name == "arith.addi" else a[0] - b[0], a[1] + b[1])
        for x, factor in (operands, operands[::-1]) if name == "arith.muli" else ():
            if (number := number_of(factor)) is not None and (found := self.stride(x)):
                return found[0] * int(number), found[1] * abs(int(number))
        return 0, value.span[1] - value.span[0]

    def never_repeats(self, index: Value) -> bool:
        """Whether no two turns share an element of `index`."""
        found = self.stride(index)
        return found is not None and abs(found[0]) > found[1]
