"""The integer scalars that depend on nothing but the grid's indices."""

import math
from collections.abc import Sequence

import numpy as np

from torch_pallas._private import refs
from torch_pallas._private.types import Atom, Aval, Equation, Literal, OpenJaxpr
from torch_pallas.ir.grid.per_step import OPERATIONS, Axis, Known, PerStep, TooManySteps, compute, merged_axes
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import Loop, Region
from torch_pallas.ir.walk import Domain, Facts, Visit, walk

# A scalar with no closed form is enumerated over the axes that it uses. Past this many steps it counts as data.
MOST_ENUMERATED = 2**18


class Table(PerStep):
    """Marks a ref whose contents are the constant `values`."""


def tables_of(call: Call) -> list[Known]:
    """Return what is known of the contents of each scalar prefetch ref."""
    return [
        None if table.values is None or 0 in table.shape else Table((), table.values)
        for table in call.prefetch
    ]


class Scalars(Domain[Known]):
    """Evaluates scalars at every step. `ids` holds the value of `program_id` for each axis."""

    def __init__(self, ids: Sequence[Known] = (), limit: int = MOST_ENUMERATED) -> None:
        self.ids, self.limit = ids, limit
        self.gave_up = False  # whether some scalar was past the limit

    def unknown(self, var: Atom) -> Known:
        return None

    def literal(self, atom: Literal) -> Known:
        return PerStep.of(np.asarray(atom.val, atom.aval.dtype)) if is_integer_scalar(atom.aval) else None

    def transfer(self, visit: Visit[Known]) -> Sequence[Known]:
        if visit.name == "get" and isinstance(table := visit.args[0], Table):
            return [self._looked_up(table, visit)]
        return self.apply(visit.eqn, visit.args) if visit.name in _FOLDED else self.unknowns(visit)

    def _looked_up(self, table: Table, visit: Visit[Known]) -> Known:
        views = refs.transforms_of(visit.eqn)
        if (
            len(views) != 1
            or not isinstance(views[0], refs.Indexer)
            or not is_integer_scalar(visit.eqn.outvars[0].aval)
        ):
            return None
        indices = [index for atom in views[0].indices if (index := visit.facts[atom]) is not None]
        axes = tuple(axis and Axis.enumerated(axis.size) for axis in merged_axes(indices))
        if len(indices) < table.values.ndim or math.prod(axis.size for axis in axes if axis) > self.limit:
            return None
        at = [(index.on(axes).astype(np.int64), size) for index, size in zip(indices, table.values.shape)]
        found = table.values[tuple(np.clip(np.where(i < 0, i + size, i), 0, size - 1) for i, size in at)]
        return PerStep(axes, np.asarray(found))

    def apply(self, eqn: Equation, args: Sequence[Known]) -> list[Known]:
        """Return the results of an operation that holds no jaxpr."""
        if eqn.primitive.name == "program_id" and self.ids:
            return [self.ids[eqn.params["axis"]]]
        if eqn.primitive.name not in OPERATIONS or len(eqn.outvars) != 1:
            return [None] * len(eqn.outvars)
        return [self._computed(eqn.primitive.name, args, eqn.outvars[0].aval)]

    def branch(self, visit: Visit[Known], branches: Sequence[Region]) -> Sequence[Known]:
        index = visit.args[0]
        cases = [self.enter_branch(visit, number, branch) for number, branch in enumerate(branches)]
        return [
            self._computed("select_n", [index, *case], var.aval)
            for var, *case in zip(visit.eqn.outvars, *cases)
        ]

    def enter_branch(self, visit: Visit[Known], number: int, branch: Region) -> Sequence[Known]:
        return visit.enter(branch).results

    def loop(self, visit: Visit[Known], loop: Loop) -> Sequence[Known]:
        return self.unknowns(visit)

    def _computed(self, name: str, args: Sequence[Known], aval: Aval) -> Known:
        known = [arg for arg in args if arg is not None]
        if len(known) < len(args) or not is_integer_scalar(aval):
            return None
        try:
            return compute(name, *known, dtype=aval.dtype, limit=self.limit)
        except TooManySteps:
            self.gave_up = True
            return None


_FOLDED = {*OPERATIONS, "program_id"}


def scalars_in(body: OpenJaxpr, ids: Sequence[Known], limit: int = MOST_ENUMERATED) -> Facts[Known]:
    return walk(body, Scalars(ids, limit))


def fold(eqn: Equation, numbers: Sequence[np.generic | np.ndarray]) -> np.ndarray | None:
    """Return the result of an integer operation on constants."""
    results = Scalars().apply(eqn, [PerStep.of(number) for number in numbers])
    return results[0].values if results and results[0] is not None else None


def is_integer_scalar(aval: Aval) -> bool:
    dtype = getattr(aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "biu" and aval.shape == ()
