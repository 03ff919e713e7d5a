"""Prove that what neighbouring steps share comes out the same when one step does the work of several.

    @pl.when(k == 0): total[...] = 0        an edge, before all else that touches `total`
    total[...] += a[...] @ b[...]           the old total, plus a part that is folded from the widened dimension
    @pl.when(k == last): out[...] = ...     an edge, after all else

A part may be scaled, reshaped and added to other parts. Any other use of it, or of the old total, would show how
the steps were cut.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import jax.numpy as jnp
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Atom, Equation, OpenJaxpr, Var
from torch_pallas.ir import effects
from torch_pallas.ir.analyses.scalars import scalars_in
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import ALWAYS, grid_indices
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.primitives import ELEMENTWISE, overflows_early
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import Loop, Region, regions
from torch_pallas.ir.walk import Domain, Visit, walk
from torch_pallas.layouts.dimensions import FOLDS

_REARRANGING = ("reshape", "squeeze", "broadcast_in_dim", "transpose")
_COMBINING = {"add": "add", "add_any": "add", "sub": "add", "max": "max", "min": "min"}


@dataclass(frozen=True)
class Shared:
    edges: Mapping[
        int, bool
    ]  # by the id of each such branch, whether it is for the last step and not the first
    has_totals: bool


@dataclass(frozen=True, eq=False)
class _Sum:
    combine: str | None  # how its parts combine; None while it is only the old total
    old: Equation | None = None  # the load of the total, once that is part of it


# "step" is a scalar that depends on the index along the axis. "plain" has the dimension, or is the same for all.
_Fact = _Sum | Literal["plain", "step"]


class _Shows(Exception):
    """The result would show that steps were merged."""


def shared_by_steps(call: Call, body: OpenJaxpr, axis: int, axes: Mapping[Var, int]) -> Shared | None:
    """`body` is the call's, inlined, and `axes` holds the variables that have the widened dimension."""
    edges, analysis = edges_of(call, body, axis), analyse(call)
    written = effects.written_by([eqn for eqn in body.eqns if id(eqn) not in edges])
    totals = {
        var
        for ref, var in enumerate(body.invars)
        if var in written
        and var not in axes
        and (ref < len(call.operands) or axis in analysis.carried_axes(ref))
    }
    try:
        walk(body, _Proof(axis, axes, edges, totals))
    except _Shows:
        return None
    return Shared(edges, bool(totals))


def edges_of(call: Call, body: OpenJaxpr, axis: int) -> dict[int, bool]:
    """Find the branches that only the first or the last step takes, before or after all else that they affect."""
    ids, size = grid_indices(call.grid), call.grid[axis] or 1
    scalars, changed, index, edges = scalars_in(body, ids), effects.written_by(body.eqns), ids[axis], {}
    for is_last, eqns in ((False, body.eqns), (True, body.eqns[::-1])):
        touched: set[Var] = set()
        for eqn in eqns:
            is_when = eqn.primitive.name == "cond" and not eqn.outvars and len(regions(eqn)) == 2
            taken = scalars[eqn.invars[0]] if is_when and not regions(eqn)[0].jaxpr.eqns else None
            own = jaxprs.used_by([eqn]) & changed
            elsewhere = ALWAYS if index is None else index.differs((size - 1) * is_last)
            if taken is not None and own.isdisjoint(touched) and not (taken.differs(0) & elsewhere).any():
                edges[id(eqn)] = is_last
            else:
                touched |= own
    return edges


def run_edge(eqn: Equation, args: Sequence[object], axis: int, index: Array) -> list[Array]:
    """Replay an edge as the step with this index along `axis`."""
    rules = {"program_id": lambda eqn: index if eqn.params["axis"] == axis else NotImplemented}

    @pl.when(args[0] != 0)
    def _() -> None:
        evaluate(regions(eqn)[1].jaxpr, args[1:], rules)

    return []


def plain_updates(body: OpenJaxpr, total: Var, edges: Mapping[int, bool]) -> dict[int, str] | None:
    """Match each use of `total` outside the edges with `total[w] = combine(total[w], anything else)`.

    Return the name of `combine`, by the id of its equation and of each `addupdate`. None if there is another use.
    """
    users = lambda var: [eqn for eqn in body.eqns if any(atom is var for atom in eqn.invars)]
    uses, found, matched = [eqn for eqn in users(total) if id(eqn) not in edges], {}, 0
    for eqn in uses:
        if eqn.primitive.name == "addupdate":
            found[id(eqn)], matched = "add", matched + 1
        if eqn.primitive.name != "get" or len(users(eqn.outvars[0])) != 1:
            continue
        [combine], old = users(eqn.outvars[0]), eqn.outvars[0]
        if (
            combine.primitive.name not in ("add", "add_any", "max", "min")
            or combine.invars[0] is combine.invars[1]
        ):
            return None
        stores = users(combine.outvars[0])
        if [store.primitive.name for store in stores] != ["swap"] or users(stores[0].outvars[0]):
            return None
        if old.aval.shape != combine.outvars[0].aval.shape or not _is_update(body, eqn, stores[0]):
            return None
        found[id(combine)], matched = _COMBINING[combine.primitive.name], matched + 2
    return found if matched == len(uses) and len(set(found.values())) <= 1 else None


class _Proof(Domain[_Fact]):
    def __init__(
        self, axis: int, axes: Mapping[Var, int], edges: Mapping[int, bool], totals: set[Var]
    ) -> None:
        self.axis, self.axes, self.edges, self.totals = axis, axes, edges, totals
        self.combines: dict[Var, str] = {}

    def unknown(self, var: Atom) -> _Fact:
        return "plain"

    def _is_wide(self, atom: Atom) -> bool:
        return not jaxprs.is_literal(atom) and atom in self.axes

    def transfer(self, visit: Visit[_Fact]) -> Sequence[_Fact]:
        eqn, args = visit.eqn, visit.args
        is_wide = any(map(self._is_wide, eqn.outvars))
        if visit.name == "program_id" and eqn.params["axis"] == self.axis:
            return ["step"]
        if not self.totals.isdisjoint(visit.refs):
            return self._access(visit)
        if any(isinstance(arg, _Sum) for arg in args):
            _require("step" not in args and not is_wide)
            return [_combined(eqn, args)]
        if "step" in args:
            _require(visit.name in ELEMENTWISE or (visit.name == "broadcast_in_dim" and is_wide))
            _require(is_wide or not eqn.outvars[0].aval.shape)
            return ["plain" if is_wide else "step"]
        if visit.name in FOLDS and not is_wide and any(map(self._is_wide, eqn.invars)):
            _require(FOLDS[visit.name] != "add" or not overflows_early(eqn.outvars[0].aval.dtype))
            return [_Sum(FOLDS[visit.name])]
        return self.unknowns(visit)

    def _access(self, visit: Visit[_Fact]) -> Sequence[_Fact]:
        eqn = visit.eqn
        _require(visit.name in ("get", "swap", "addupdate"))
        _require(all(arg == "plain" for arg in visit.args[1 + (visit.name != "get") :]))
        if visit.name == "get":
            return [_Sum(None, eqn)]
        value, total = visit.args[1], visit.refs[0]
        if not isinstance(value, _Sum) or value.combine is None or visit.is_result_used:
            raise _Shows
        if visit.name == "addupdate":
            _require(value.old is None and value.combine == "add")
        else:
            _require(value.old is not None and _is_update(visit.facts.jaxpr, value.old, eqn))
        _require(self.combines.setdefault(total, value.combine) == value.combine)
        return self.unknowns(visit)

    def branch(self, visit: Visit[_Fact], branches: Sequence[Region]) -> Sequence[_Fact]:
        if id(visit.eqn) in self.edges:
            _require(not any(map(self._is_wide, visit.eqn.invars)))
            _require(not any(isinstance(arg, _Sum) for arg in visit.args))
            return []
        _require(visit.args[0] == "plain")
        return self._entered(visit)

    def loop(self, visit: Visit[_Fact], loop: Loop) -> Sequence[_Fact]:
        operands = loop.split(visit.args)
        _require(all(fact == "plain" for fact in (*operands.carry, *operands.rows)))
        return self._entered(visit)

    def scope(self, visit: Visit[_Fact], body: Region) -> Sequence[_Fact]:
        return self._entered(visit)

    def other(self, visit: Visit[_Fact]) -> Sequence[_Fact]:
        raise _Shows

    def _entered(self, visit: Visit[_Fact]) -> Sequence[_Fact]:
        _require(
            all(fact == "plain" for region in regions(visit.eqn) for fact in visit.enter(region).results)
        )
        return self.unknowns(visit)


def _require(holds: bool) -> None:
    if not holds:
        raise _Shows


def _combined(eqn: Equation, args: Sequence[_Fact]) -> _Sum:
    """The fact of an operation that takes a part or a total."""
    name, sums = eqn.primitive.name, [arg for arg in args if isinstance(arg, _Sum)]
    is_float = all(jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in (*eqn.invars, *eqn.outvars))
    if name in _COMBINING and len(sums) == 2:
        left, right = sums
        _require({left.combine, right.combine} <= {None, _COMBINING[name]})
        _require(right.old is None or (left.old is None and name != "sub"))
        return _Sum(_COMBINING[name], left.old or right.old)
    _require(len(sums) == 1)
    _require(sums[0].combine != "add" or not overflows_early(eqn.outvars[0].aval.dtype))
    if name == "convert_element_type" and (is_float or eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype):
        return sums[0]
    is_scaled = name in ("mul", "neg") or (name == "div" and is_float and args[0] is sums[0])
    is_folded = name != "dot_general" and FOLDS.get(name) == sums[0].combine
    _require(
        sums[0].old is None
        and (name in _REARRANGING or is_folded or (is_scaled and sums[0].combine == "add"))
    )
    return replace(sums[0])


def _is_update(jaxpr: OpenJaxpr, load: Equation, store: Equation) -> bool:
    """Whether `store` writes the window that `load` read, with no other store between them."""
    positions = {id(eqn): position for position, eqn in enumerate(jaxpr.eqns)}
    if id(load) not in positions or load.invars[0] is not store.invars[0]:
        return False
    if store.invars[0] in effects.written_by(jaxpr.eqns[positions[id(load)] : positions[id(store)]]):
        return False
    keys = lambda atoms: [str(atom.val) if jaxprs.is_literal(atom) else atom for atom in atoms]
    is_plain = all(isinstance(transform, refs.Indexer) for transform in refs.transforms_of(load))
    return (
        is_plain
        and load.params["tree"] == store.params["tree"]
        and keys(load.invars[1:]) == keys(store.invars[2:])
    )
