"""Find the turns of a loop in which a mask hides nothing, such as those below the diagonal of causal attention.

where(64 * k + columns <= first_row + rows, scores, -inf)       hides nothing while 64 * k + 63 <= first_row
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch_pallas.backends.gpu.ttir import arith
from torch_pallas.backends.gpu.ttir.ops import I32, Block, Value
from torch_pallas.backends.gpu.ttir.tensors import constant, number_of
from torch_pallas.backends.gpu.ttir.turns import SPREADS, Turns

Scalars = Callable[[Value], Value]  # gives a scalar of the loop's body at some turn
_OPPOSITES = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}


class Mask(NamedTuple):
    value: Value  # a comparison of tensors
    passes: bool  # what it is where it hides nothing
    test: Callable[[Scalars], Value]  # whether it is that in every element
    trend: int  # of the test


def masks_of(body: Block, turns: Turns) -> Iterator[Mask]:
    """The comparisons by which a select chooses between a matrix and a constant."""
    for op in body.ops:
        fillers = [number_of(arm) is not None for arm in op.operands[1:]]
        if op.name == "arith.select" and len(op.results[0].shape) > 1 and sum(fillers) == 1:
            yield from _comparisons(op.operands[0], fillers[1], turns)


def _comparisons(value: Value, passes: bool, turns: Turns) -> Iterator[Mask]:
    if (op := value.op) is None or value in turns.stateful or not value.shape:
        return
    if op.name in (*SPREADS, "arith.andi" if passes else "arith.ori"):
        for operand in op.operands:
            yield from _comparisons(operand, passes, turns)
    elif op.name == "arith.xori" and number_of(op.operands[1]):
        yield from _comparisons(op.operands[0], not passes, turns)
    elif op.name == "arith.cmpi" and op.attrs["test"][0] == "s" and op.operands[0].dtype == I32:
        relation = op.attrs["test"][1:] if passes else _OPPOSITES[op.attrs["test"][1:]]
        signs = [1, -1] if relation[0] == "g" else [-1, 1]
        # The test compares the two sides where they are nearest to failing it.
        ends = [end for side, sign in zip(op.operands, signs) if (end := _end(side, -sign))]
        terms = [(scalar, sign * factor) for end, sign in zip(ends, signs) for scalar, factor in end.terms]
        if len(ends) == 2 and (trend := turns.trend_of_sum(terms)):
            yield Mask(
                value, passes, lambda scalars: arith.compare(relation, *(e.at(scalars) for e in ends)), trend
            )


class _End(NamedTuple):
    """The least or the greatest element of a tensor: a constant, and some scalars that are added or subtracted."""

    offset: int
    terms: tuple[tuple[Value, int], ...] = ()

    def at(self, scalars: Scalars) -> Value:
        total = constant(self.offset, I32)
        for scalar, sign in self.terms:
            total = (arith.add if sign > 0 else arith.sub)(total, scalars(scalar))
        return total


def _end(value: Value, side: int) -> _End | None:
    """A bound from above if `side` is 1, and from below if it is -1."""
    name = value.op.name if value.op else ""
    if not value.shape:
        return _End(0, ((value, 1),))
    if value.op and name in SPREADS:
        return _end(value.op.operands[0], side)
    if value.span is None:
        return None
    if not value.op or name not in ("arith.addi", "arith.subi"):
        return _End(value.span[side > 0])
    sign = 1 if name == "arith.addi" else -1
    a, b = _end(value.op.operands[0], side), _end(value.op.operands[1], side * sign)
    return a and b and _End(a.offset + sign * b.offset, (*a.terms, *((v, s * sign) for v, s in b.terms)))
