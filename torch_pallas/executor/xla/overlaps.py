"""Keep XLA from fusing an in-place update with reads of other elements of the same array.

XLA's CPU compiler may fuse `x.at[1:].set(x[:-1] + 1)` into one loop that overwrites what it has yet to read.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Atom, Equation, Literal
from torch_pallas.executor.memory.storage import fenced
from torch_pallas.ir.analyses.scalars import Scalars
from torch_pallas.ir.grid.per_step import Known
from torch_pallas.ir.program import Program
from torch_pallas.ir.regions import Loop, Region, regions
from torch_pallas.ir.traits import ELEMENTWISE
from torch_pallas.ir.walk import Domain, Visit, walk

# Each store, and which of its operands is the update.
_STORES = {"dynamic_update_slice": 1} | dict.fromkeys(
    ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"), 2
)
_VIEWS = {"reshape", "squeeze", "broadcast_in_dim", "bitcast_convert_type", "copy"}
_ANYWHERE = None  # in place of a box: element `n` of the value may need any element of the array


@dataclass(frozen=True)
class _Value:
    number: int  # shared by values that are computed in the same way
    memories: frozenset[int]  # the numbers of the values that this may be a view of
    # Each memory that a fusion of this value would read, and the box whose element `n` goes into element `n`.
    reads: frozenset[tuple[int, Hashable]] = frozenset()
    constant: Known = None


def with_updates_finished(program: Program) -> Program:
    if not jaxprs.primitives_in(program.jaxpr) & _STORES.keys():
        return program
    # The first walk finds the memories that are stored to, and the second follows the reads of those.
    search = _Search()
    for _ in range(2):
        walk(program.jaxpr, search)

    def store(eqn: Equation, *args: Any) -> Any:
        at = _STORES[eqn.primitive.name]
        return jaxprs.bind(eqn, *args[:at], *fenced(args[at]), *args[at + 1 :])

    return program.replacing(lambda eqn: id(eqn) in search.overlapping, store)


class _Search(Domain[_Value]):
    def __init__(self) -> None:
        self.overlapping: set[int] = set()  # the ids of the stores
        self._stored_to: set[int] = set()
        self._numbers: dict[Hashable, int] = {}

    def unknown(self, var: Atom) -> _Value:
        return self._fresh(var)

    def literal(self, atom: Literal) -> _Value:
        return replace(self._fresh(str(atom.val)), constant=Scalars().literal(atom))

    def transfer(self, visit: Visit[_Value]) -> Sequence[_Value]:
        constants = Scalars().apply(visit.eqn, [operand.constant for operand in visit.args])
        results = zip(self._results(visit.eqn, visit.args), constants)
        return [replace(result, constant=constant) for result, constant in results]

    def loop(self, visit: Visit[_Value], loop: Loop) -> Sequence[_Value]:
        """XLA inlines a loop that it finds to take one turn, or none. Nothing is fused across any other."""
        _, _, carry, rows = loop.split(visit.args)
        if loop.length is None and not _turns_twice(visit, loop):
            return _any_of(self.other(visit), carry, visit.enter(loop.body, carry).results)
        return visit.enter(loop.body, carry, rows).results if loop.length == 1 else self.other(visit)

    def branch(self, visit: Visit[_Value], branches: Sequence[Region]) -> Sequence[_Value]:
        """XLA inlines a branch that it finds to be always taken."""
        return _any_of(self.unknowns(visit), *(visit.enter(branch).results for branch in branches))

    def other(self, visit: Visit[_Value]) -> Sequence[_Value]:
        for region in regions(visit.eqn):
            walk(region.jaxpr, self)
        return self.unknowns(visit)

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def _fresh(self, key: Hashable) -> _Value:
        return _Value(self._number(key), frozenset({self._number(key)}))

    def _results(self, eqn: Equation, operands: list[_Value]) -> list[_Value]:
        name, reads = eqn.primitive.name, set[tuple[int, Hashable]]()
        for position, operand in enumerate(operands):
            in_order = _keeps_order(eqn, position)
            reads |= {(memory, box if in_order else _ANYWHERE) for memory, box in operand.reads}
            for memory in operand.memories & self._stored_to:
                reads.add((memory, _ANYWHERE if position else self._box(eqn, operands)))
        if name in _STORES:
            reads = {read for read in reads if read[0] not in operands[0].memories}
            self._check_store(eqn, operands)
        made = name, str(eqn.params), *(operand.number for operand in operands)
        numbers = [self._number((*made, n, var.aval)) for n, var in enumerate(eqn.outvars)]
        if name in _VIEWS and _keeps_order(eqn, 0):
            return [_Value(numbers[0], operands[0].memories, operands[0].reads)]
        return [_Value(number, frozenset({number}), frozenset(reads)) for number in numbers]

    def _check_store(self, eqn: Equation, operands: list[_Value]) -> None:
        array, at = operands[0].memories, _STORES[eqn.primitive.name]
        self._stored_to |= array
        boxes = {box for memory, box in operands[at].reads if memory in array}
        if eqn.invars[at].aval.size > 1 and (_ANYWHERE in boxes or boxes - {self._box(eqn, operands)}):
            self.overlapping.add(id(eqn))

    def _box(self, eqn: Equation, operands: list[_Value]) -> Hashable:
        """Return a key for the box that a slice reads or a store writes. Boxes with one key are equal or disjoint."""
        name = eqn.primitive.name
        if name == "slice" and set(eqn.params["strides"] or ()) <= {1}:
            part, starts = eqn.outvars[0], [self._number(str(start)) for start in eqn.params["start_indices"]]
        elif name == "dynamic_slice":
            part, starts = eqn.outvars[0], [start.number for start in operands[1:]]
        elif name == "dynamic_update_slice":
            part, starts = eqn.invars[1], [start.number for start in operands[2:]]
        else:
            return _ANYWHERE
        sides = zip(eqn.invars[0].aval.shape, part.aval.shape, starts)
        return tuple(
            (whole, size, start if 1 < size < whole else None) for whole, size, start in sides if whole != 1
        )


def _turns_twice(visit: Visit[_Value], loop: Loop) -> bool:
    """Whether a `while` provably runs at least two iterations."""
    if loop.bound is None:
        return False
    start, stop = loop.split(visit.args).carry[loop.bound[0]].constant, visit.facts[loop.bound[1]].constant
    return start is not None and stop is not None and stop.max() - start.max() > 1


def _any_of(*results: Sequence[_Value]) -> list[_Value]:
    """Join the results that an equation may turn out to have. They keep the numbers of the first."""
    return [
        _Value(
            values[0].number,
            frozenset(memory for value in values for memory in value.memories),
            frozenset(read for value in values for read in value.reads),
        )
        for values in zip(*results, strict=True)
    ]


def _keeps_order(eqn: Equation, position: int) -> bool:
    """Whether element `n` of this operand goes into element `n` of the result, and no other."""
    name = eqn.primitive.name
    if name == "dynamic_update_slice":
        return position == 0
    if name == "reshape" and eqn.params["dimensions"] is not None:
        return False
    return (name in ELEMENTWISE or name in _VIEWS) and eqn.invars[position].aval.size == eqn.outvars[
        0
    ].aval.size
