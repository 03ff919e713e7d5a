"""Which grid axes a GPU runs at once, and which become loops inside each program."""

from dataclasses import dataclass

import numpy as np

from torch_pallas._private import gpu, jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.ir.analyses.collisions import colliding_axes
from torch_pallas.ir.grid.per_step import PerStep
from torch_pallas.ir.record import Call
from torch_pallas.schedule.edges import edges_of, steps_of_branches

# A causal mask has no closed form, and is worth enumerating further than other conditions: it bounds the loop.
_MOST_GUARDED = 2**22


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
        axis for axis in axes if call.grid[axis] != 1 and any(axis in colliding for colliding in collisions)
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
    names = [o.name for o, colliding in zip(call.operands, collisions) if colliding and not in_order] or [
        "scratch"
    ]
    call = call.noting(
        f"made grid {'axis' if len(loops) == 1 else 'axes'} {', '.join(map(str, loops))} a loop inside the program",
        f"a GPU runs its grid in any order, and steps may share {'an aliased array' if in_order else ', '.join(names)}",
        cost="those steps run one after another",
        schedules=True,
    )
    return call, Schedule(tuple(parallel), loops, *_parts(call, loops[-1]))


def _parts(call: Call, axis: int) -> tuple[tuple[int, ...], tuple[int, ...], int | None]:
    """With no branch left in the loop, Triton can pipeline it and keep its accumulator where the dot wants it."""
    body, edges = call.jaxpr, edges_of(call.jaxpr, call.grid, axis)
    positions = {id(eqn): position for position, eqn in enumerate(body.eqns)}
    acting = [eqn for eqn in edges.middle if not (eqn.outvars and edges.fixed.issuperset(eqn.outvars))]
    guard = positions[id(acting[0])] if len(acting) == 1 and call.grid[axis] and _is_when(acting[0]) else None
    turns = steps_of_branches(body, call.grid, _MOST_GUARDED).get(guard) if guard is not None else None
    opening, closing = (tuple(positions[id(eqn)] for eqn in eqns) for eqns in (edges.first, edges.last))
    return (
        opening,
        closing,
        guard if turns is not None and _is_unbroken(turns, axis - len(call.grid)) else None,
    )


def _is_unbroken(runs: PerStep, axis: int) -> bool:
    if not runs.moves_along(axis):
        return True
    return bool((np.diff(runs.values.astype(np.int8), axis=axis, prepend=0) > 0).sum(axis).max() <= 1)


def _is_when(eqn: Equation) -> bool:
    if eqn.primitive.name != "cond" or eqn.outvars or jaxprs.is_literal(eqn.invars[0]):
        return False
    return len(eqn.params["branches"]) == 2 and not jaxprs.opened(eqn.params["branches"][0]).eqns
