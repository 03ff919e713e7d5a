"""Which grid axes a GPU runs at once, and which become loops inside each program."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torch_pallas._private import gpu, jaxprs, refs
from torch_pallas._private.jaxprs import Equation, Var
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.collisions import colliding_axes
from torch_pallas.ir.record import Call
from torch_pallas.ir.scalars import Known, apply_known, grid_indices, lookup


@dataclass(frozen=True)
class Schedule:
    parallel: tuple[int, ...]  # the axis that changes from one program to the next comes first
    loops: tuple[int, ...]  # outermost first
    # Equations of the body, by position, that only the first or the last turn of the innermost loop runs.
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()
    guard: int | None = None  # a `pl.when` that is all the rest, and that one unbroken run of turns passes


def written_for_triton(call: Call) -> bool:
    return gpu.back_end_of(call) == "triton"


def schedule(call: Call, *, in_order: bool = False) -> tuple[Call, Schedule]:
    """Return the call, with the loops listed among its repairs, and its schedule."""
    triton, axes = written_for_triton(call), range(len(call.grid))
    collisions = [frozenset(axes)] if in_order else colliding_axes(call, trust_indices=triton)
    loops = tuple(
        axis for axis in axes if call.grid[axis] != 1 and any(axis in found for found in collisions)
    )
    parallel = [axis for axis in axes if axis not in loops]
    if not triton:
        # Neighbouring programs then get neighbouring memory.
        parallel.reverse()
    elif call.original is not None:
        batched = call.original.params["grid_mapping"].vmapped_dims
        parallel.sort(key=lambda axis: (True, -axis) if axis in batched else (False, axis))
    if not loops:
        return call, Schedule(tuple(parallel), ())
    names = [o.name for o, found in zip(call.operands, collisions) if found and not in_order] or ["scratch"]
    call = call.noting(
        f"made grid {'axis' if len(loops) == 1 else 'axes'} {', '.join(map(str, loops))} a loop inside the program",
        f"a GPU runs its grid in any order, and steps may share {'an aliased array' if in_order else ', '.join(names)}",
        cost="those steps run one after another",
    )
    return call, Schedule(tuple(parallel), loops, *_parts(call, loops[-1]))


def turns_of_whens(call: Call, axis: int) -> dict[int, np.ndarray]:
    """For each `pl.when` that the grid decides, by position: the index along `axis` of steps that run it, or -1."""
    ids, found = grid_indices(call.grid), {}
    known: dict[Var, Known] = {}
    for position, eqn in enumerate(call.jaxpr.eqns):
        known.update(zip(eqn.outvars, apply_known(eqn, [lookup(known, atom) for atom in eqn.invars], ids)))
        if _is_when(eqn) and (runs := known.get(eqn.invars[0])) is not None:
            found[position] = np.where(runs != 0, np.asarray(ids[axis]), -1)
    return found


def _parts(call: Call, axis: int) -> tuple[tuple[int, ...], tuple[int, ...], int | None]:
    """Find `pl.when(k == 0)` at the top of the body, `pl.when(k == last)` at its bottom, and a guard between.

    With no branch left in the loop, Triton can pipeline it and keep its accumulator where the dot wants it.
    """
    body, size = call.jaxpr, call.grid[axis]
    if not size:
        return (), (), None
    whens = turns_of_whens(call, axis)
    # What has the same value wherever in the body it is computed.
    fixed = {var for ref, var in enumerate(body.invars) if not analyse(call).is_written(ref)}
    acting: list[tuple[int, np.ndarray | None]] = []  # with the turns that run each, if it can be moved
    for position, eqn in enumerate(body.eqns):
        loose = [var for var in jaxprs.variables(eqn.invars) if var not in fixed]
        if not loose and eqn.outvars:
            fixed.update(eqn.outvars)
        elif not eqn.outvars or any(refs.is_ref(atom.aval) for atom in loose):
            movable = all(refs.is_ref(atom.aval) for atom in loose)
            acting.append((position, whens.get(position) if movable else None))
    opening = _leading(acting, 0)
    closing = _leading(acting[len(opening) :][::-1], size - 1)[::-1]
    middle = [position for position, _ in acting[len(opening) : len(acting) - len(closing)]]
    turns = whens.get(middle[0]) if len(middle) == 1 else None
    guarded = turns is not None and _is_unbroken(turns >= 0, axis - len(call.grid))
    return opening, closing, middle[0] if guarded else None


def _is_unbroken(runs: np.ndarray, axis: int) -> bool:
    return bool((np.diff(runs.astype(np.int8), axis=axis, prepend=0) > 0).sum(axis).max() <= 1)


def _is_when(eqn: Equation) -> bool:
    if eqn.primitive.name != "cond" or eqn.outvars or jaxprs.is_literal(eqn.invars[0]):
        return False
    return len(eqn.params["branches"]) == 2 and not jaxprs.opened(eqn.params["branches"][0]).eqns


def _leading(acting: Sequence[tuple[int, np.ndarray | None]], turn: int) -> tuple[int, ...]:
    found = []
    for position, turns in acting:
        if turns is None or not np.isin(turns, (-1, turn)).all():
            break
        found.append(position)
    return tuple(found)
