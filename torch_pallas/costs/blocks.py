"""The size of a grid, and the blocks that its index maps give at a sample of its steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Atom, Literal
from torch_pallas.costs.sampling import Steps, sample
from torch_pallas.costs.tables import Tables
from torch_pallas.ir.analyses.scalars import is_integer_scalar
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import OPERATIONS
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import Region
from torch_pallas.ir.walk import Domain, Visit, walk

Indices = np.ndarray | None  # of a scalar at each step, or of a ref that holds a table


def steps_of(call: Call, tables: Tables) -> tuple[Steps, tuple[str, ...]]:
    """Return a sample of the grid, and what was assumed of its size."""
    grid, assumed, given = [], [], map(tables.size, range(call.dynamic_sizes))
    for axis, size in enumerate(call.grid):
        if size is None and (size := next(given)) is None:
            size, why = _full_size(call, axis, tables.names_in(call))
            assumed.append(
                f"Data decides the size of the grid's axis {axis}, so the work is taken to be full and even: "
                f"{size} steps, {why}."
            )
        grid.append(max(size, 0))
    return sample(grid), tuple(assumed)


def _full_size(call: Call, axis: int, names: Sequence[str]) -> tuple[int, str]:
    operands = list(zip(names, call.operands, analyse(call).placements))
    for name, operand, placement in operands:
        if axis in placement.follows:
            return operand.index_limit(placement.follows.index(axis)), f"which covers `{name}`"
    lengths = [(table.shape[-1], "the length of its longest table") for table in call.prefetch if table.shape]
    chosen = [
        (operand.index_limit(dim), f"one for each block of `{name}`")
        for name, operand, placement in operands
        for dim, axes in enumerate(placement.axes)
        if axis in axes
    ]
    return min((max(sizes) for sizes in (chosen, lengths) if sizes), default=(1, "for want of any bound"))


def block_indices(call: Call, ref: int, ids: Sequence[np.ndarray], tables: Tables) -> list[Indices]:
    """What an operand's index map gives at the steps `ids`."""
    jaxpr, dims = call.index_map_jaxpr(ref), call.operands[ref].block
    if any(isinstance(dim, pl.BoundedSlice) for dim in dims):
        return [None] * len(dims)
    variables = jaxprs.opened(jaxpr).invars
    used = jaxprs.used_by(jaxpr.eqns)
    known: dict[Any, Indices] = dict(zip(variables, ids))
    for number, var in enumerate(variables[len(ids) :]):
        if var in used and (values := tables.values(number)) is not None:
            known[var] = values.reshape(var.aval.shape)
    return walk(jaxpr, _Scalars(ids), known).results


class _Scalars(Domain[Indices]):
    def __init__(self, ids: Sequence[np.ndarray]) -> None:
        self.ids = ids

    def unknown(self, var: Atom) -> Indices:
        return None

    def literal(self, atom: Literal) -> Indices:
        return np.asarray(atom.val, atom.aval.dtype) if is_integer_scalar(atom.aval) else None

    def transfer(self, visit: Visit[Indices]) -> Sequence[Indices]:
        eqn, args = visit.eqn, [arg for arg in visit.args if arg is not None]
        if len(eqn.outvars) != 1 or not is_integer_scalar(eqn.outvars[0].aval) or len(args) < len(eqn.invars):
            return self.unknowns(visit)
        if visit.name == "program_id":
            return [self.ids[eqn.params["axis"]] if eqn.params["axis"] < len(self.ids) else None]
        if visit.name == "get":
            return [_looked_up(visit, args[0])]
        if visit.name == "within":
            return args
        if visit.name not in OPERATIONS:
            return [None]
        with np.errstate(all="ignore"):
            return [np.asarray(OPERATIONS[visit.name](*args)).astype(eqn.outvars[0].aval.dtype)]

    def branch(self, visit: Visit[Indices], branches: Sequence[Region]) -> Sequence[Indices]:
        sides, index = [visit.enter(branch).results for branch in branches], visit.args[0]
        is_known = lambda own: index is not None and all(side is not None for side in own)
        return [OPERATIONS["select_n"](index, *own) if is_known(own) else None for own in zip(*sides)]


def _looked_up(visit: Visit[Indices], table: np.ndarray) -> Indices:
    transforms = refs.decode_access(visit.eqn, visit.args).transforms
    if len(transforms) != 1 or not isinstance(transforms[0], refs.Indexer) or not table.size:
        return None
    indices = zip(transforms[0].indices, table.shape)
    return np.asarray(table[tuple(np.clip(index, -size, size - 1) for index, size in indices)])
