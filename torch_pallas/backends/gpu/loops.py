"""Which grid axes a GPU runs at once, and which become loops inside each program."""

from dataclasses import dataclass

from torch_pallas._private import gpu
from torch_pallas.ir.analyses.collisions import colliding_axes
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call
from torch_pallas.schedule.edges import edges_of


@dataclass(frozen=True)
class Schedule:
    parallel: tuple[int, ...]  # the axis that changes from one program to the next comes first
    loops: tuple[int, ...]  # outermost first
    # Equations of the body, by position, that only the first or the last turn of the innermost loop runs.
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()


def written_for_triton(call: Call) -> bool:
    return gpu.back_end_of(call) == "triton"


def is_tuned(call: Call) -> bool:
    """Whether the kernel's author chose its blocks, warps and stages for a GPU."""
    return written_for_triton(call) and not call.is_derived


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
        # Programs that stream the same blocks, such as the queries of one head, run together and share the L2 cache.
        moved = (analyse(call).placements[ref].all_axes for ref in range(call.first_output))
        streaming = frozenset().union(*(axes for axes in moved if not axes.isdisjoint(loops)))
        parallel.sort(key=streaming.__contains__)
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
    return call, Schedule(tuple(parallel), loops, *_edges(call, loops[-1]))


def _edges(call: Call, axis: int) -> list[tuple[int, ...]]:
    """With no branch left in the loop, Triton can pipeline it and keep its accumulator where the dot wants it."""
    edges = edges_of(call.jaxpr, call.grid, axis)
    positions = {id(eqn): position for position, eqn in enumerate(call.jaxpr.eqns)}
    return [tuple(positions[id(eqn)] for eqn in eqns) for eqns in (edges.first, edges.last)]
