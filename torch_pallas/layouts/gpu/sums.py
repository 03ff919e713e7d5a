"""Share out a sum over the grid among programs, each of which adds up one run of steps."""

import math
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas.executor.grid.sums import only_added_to
from torch_pallas.ir.analyses.collisions import colliding_axes
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.primitives import for_sums
from torch_pallas.ir.record import Call, Operand
from torch_pallas.layouts.gpu.schedule import runs_only_at, steps_of_whens, written_for_triton
from torch_pallas.layouts.ordering import has_ordered_effects, renumbering

_PROGRAMS = 512  # enough for every card
_LEAST_WORK = 2**17  # elements that a program reads; less takes about as long as another launch
_MOST_PARTIAL = 2**22  # elements in all the partial sums


def in_partial_sums(call: Call) -> Call:
    """Cut the outermost loop into runs, if it has few programs and all that it carries is sums in outputs."""
    if call.dynamic_sizes or written_for_triton(call) or _work(call) < 2 * _LEAST_WORK:
        return call
    collisions = colliding_axes(call)
    loops = frozenset().union(*collisions)
    if not loops or has_ordered_effects(call):
        return call
    axis = min(loops)
    summed = [ref for ref, axes in enumerate(collisions) if axis in axes]
    if not all(_is_sum(call, ref, axis) for ref in summed):
        return call
    programs = math.prod(size or 0 for a, size in enumerate(call.grid) if a not in loops)
    elements = sum(math.prod(call.operands[ref].shape) for ref in summed)
    most = min(_PROGRAMS // programs, _work(call) // programs // _LEAST_WORK, _MOST_PARTIAL // elements)
    runs = max((n for n in range(1, most + 1) if (call.grid[axis] or 0) % n == 0), default=1)
    return call if runs == 1 else _in_runs(call, axis, runs, summed)


def _work(call: Call) -> int:
    return math.prod(size or 0 for size in call.grid) * sum(math.prod(o.block_shape) for o in call.inputs)


def _is_sum(call: Call, ref: int, axis: int) -> bool:
    """Whether the ref is an output that steps past the first along `axis` only add to."""
    results = set(range(len(call.outputs))) - {result for _, result in call.aliases}
    if ref - call.first_output not in results:
        return False
    body, operand = call.jaxpr, call.operands[ref]
    first = {position for position, runs in steps_of_whens(call).items() if runs_only_at(call, runs, axis, 0)}
    later = [eqn for position, eqn in enumerate(body.eqns) if position not in first]
    is_wide = for_sums(np.dtype(operand.dtype)) == operand.dtype
    return is_wide and operand.is_tiled and 0 not in operand.shape and only_added_to(body.invars[ref], later)


def _in_runs(call: Call, axis: int, runs: int, summed: list[int]) -> Call:
    """A new first axis of the grid, and a new first dimension of each sum, count the runs."""
    body, size = call.jaxpr, call.grid[axis] or 0
    length, shifted = size // runs, renumbering(range(1, len(call.grid) + 1))

    def moved(ref: int, old: Operand) -> Operand:
        def index_map(run: Any, *step: Any) -> tuple[Any, ...]:
            indices = old.index_map(*step[:axis], run * length + step[axis], *step[axis + 1 :])
            return (run, *indices) if ref in summed else indices

        more = {"shape": (runs, *old.shape), "block": (pl.Squeezed(), *old.block)} if ref in summed else {}
        return old.replace(index_map=index_map, **more)

    def program_id(eqn: Any) -> Any:
        index = shifted["program_id"](eqn)
        return pl.program_id(0) * length + index if eqn.params["axis"] == axis else index

    def after(*results: Any) -> list[Any]:
        return [y.sum(0, y.dtype) if ref in summed else y for ref, y in enumerate(results, call.first_output)]

    rules = {"program_id": program_id, "num_programs": lambda eqn: np.int32(call.grid[eqn.params["axis"]])}
    names = ", ".join(call.operands[ref].name for ref in summed)
    cut = call.replace(
        grid=(runs, *call.grid[:axis], length, *call.grid[axis + 1 :]),
        inputs=tuple(moved(ref, old) for ref, old in enumerate(call.inputs, len(call.prefetch))),
        outputs=tuple(moved(ref, old) for ref, old in enumerate(call.outputs, call.first_output)),
        body=lambda *body_refs: evaluate(body, body_refs, rules),
    )
    return cut.around(after=after).noting(
        f"added up {names} in {runs} parts",
        f"one loop over all of grid axis {axis} would leave most of the card idle",
        cost="a sum of the parts after the kernel",
    )
