"""Count from the end, as a CPU does, where an index is known to be negative at some step."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation, Jaxpr, Var
from torch_pallas.ir import loops
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.record import Call
from torch_pallas.ir.scalars import Known, apply_known, evaluate_known, grid_indices, lookup
from torch_pallas.ir.usage import NESTING
from torch_pallas.layouts.operands import Change, change_operands

_WHY = "Mosaic does not count a negative index from the end"
_ALWAYS = np.asarray(True)

Env = dict[Var, Known]


def repair_negative_indices(call: Call) -> Call:
    ids, changes = grid_indices(call.grid), {}
    for ref in range(len(call.prefetch), len(call.operands)) if call.prefetch else ():
        jaxpr = jaxprs.opened(call.index_map_jaxpr(ref))
        if found := list(_negative(jaxpr, dict(zip(jaxpr.invars, ids)), ids, _ALWAYS)):
            closed, rules = call.index_map_jaxpr(ref), _wrapping(found)
            index_map = lambda *step, closed=closed, rules=rules: tuple(evaluate(closed, step, rules))
            changes[ref] = Change(call.operands[ref].replace(index_map=index_map))
    found = list(_negative(call.jaxpr, {}, ids, _ALWAYS))
    if changes:
        call = change_operands(
            call.noting("made an index in an index map positive", _WHY), changes, _wrapping(found)
        )
    elif found:
        body = call.jaxpr
        call = call.replace(body=lambda *held: evaluate(body, held, _wrapping(found)))
    for eqn in found:
        call = call.noting("made an index positive", _WHY, jaxprs.location_of(eqn))
    return call


def _negative(jaxpr: Jaxpr, env: Env, ids: Sequence[Known], reached: np.ndarray) -> Iterator[Equation]:
    """Yield each access with a constant negative index, or one that is negative at a step in `reached`."""
    for eqn in jaxpr.eqns:
        env.update(zip(eqn.outvars, apply_known(eqn, [lookup(env, atom) for atom in eqn.invars], ids)))
        if eqn.primitive.name in refs.ACCESSES:
            access = refs.decode_access(eqn, eqn.invars)
            indices = [i for t in access.transforms for i in getattr(t, "indices", ()) if _is_scalar(i)]
            if access.mask is None and any(_is_negative(index, env, reached) for index in indices):
                yield eqn
        elif eqn.primitive.name in NESTING and any(refs.is_ref(atom.aval) for atom in eqn.invars):
            for inner, local, steps in _entries(eqn, env, ids, reached):
                yield from _negative(inner, local, ids, steps)


def _is_negative(index: Any, env: Env, reached: np.ndarray) -> bool:
    if not hasattr(index, "aval") or jaxprs.is_literal(index):
        return bool(getattr(index, "val", index) < 0)
    known = lookup(env, index)
    return known is not None and bool(((known < 0) & reached).any())


def _entries(
    eqn: Equation, env: Env, ids: Sequence[Known], reached: np.ndarray
) -> Iterator[tuple[Jaxpr, Env, np.ndarray]]:
    """Yield the nested jaxprs with their variables' first values, and the steps that enter them.

    A branch that data decides counts as not entered. A loop of known length is seen at its last turn too.
    """
    name, bound = eqn.primitive.name, jaxprs.bindings(eqn)
    starts = [{var: lookup(env, atom) for var, atom in operands.items()} for _, operands in bound]
    for branch, ((inner, _), local) in enumerate(zip(bound, starts)):
        steps = reached
        if name == "cond":
            index = lookup(env, eqn.invars[0])
            steps = reached & (index is not None and index == branch)
        elif name == "while" and branch:
            [runs] = evaluate_known(bound[0][0], [starts[0][var] for var in bound[0][0].invars], ids)
            steps = reached if runs is None else reached & runs
        yield inner, dict(local), steps
        if name == "scan" and (counters := loops.scan_counters(eqn)):
            fixed = jaxprs.scan_counts(eqn)[0]
            last = {var: local[var] for var in inner.invars[:fixed]}
            for var in (inner.invars[fixed + position] for position in counters):
                last[var] = None if (first := local[var]) is None else first + eqn.params["length"] - 1
            yield inner, last, steps


def _is_scalar(index: Any) -> bool:
    return not isinstance(index, pl.Slice) and not getattr(getattr(index, "aval", index), "shape", ())


def _wrapping(found: Sequence[Equation]) -> Rules:
    def wrapped(index: Any, size: int) -> Any:
        if not _is_scalar(index):
            return index
        if not hasattr(index, "aval"):
            return int(index) + size * (int(index) < 0)
        return jnp.where(index < 0, index + size, index)

    def rule(eqn: Equation, *args: Any) -> Any:
        if not any(eqn is each for each in found):
            return NotImplemented
        access = refs.decode_access(eqn, args)
        transforms = tuple(
            refs.Indexer(tuple(map(wrapped, t.indices, t.shape)), t.shape, t.int_indexer_shape)
            if isinstance(t, refs.Indexer)
            else t
            for t in access.transforms
        )
        results = refs.bind_access(eqn, dataclasses.replace(access, transforms=transforms))
        return results if eqn.primitive.multiple_results else results[0]

    return dict.fromkeys(refs.ACCESSES, rule)
