"""Share out a reduction among runs of steps, each with totals of its own. This is split-K, and split-key decoding.

    grid (64,), total f32[8, 128]           grid (4, 16), totals f32[4, 8, 128], and then their sum

Where the last step finishes the totals, a second call joins those of the runs and finishes them. It also makes, as they
were written, any steps that the runs stop short of. They must stop short of the last unless its finish is an epilogue.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Ref
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import written_by
from torch_pallas.ir.emit import emit
from torch_pallas.ir.grid.per_step import ALWAYS, grid_indices
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call, Operand, space_of
from torch_pallas.ir.traits import COMBINES, identity_of
from torch_pallas.schedule.axes import Kind, axes_of, names_of
from torch_pallas.schedule.edges import edges_of
from torch_pallas.schedule.ops import Op, apply, is_legal, require
from torch_pallas.schedule.remap import Remap
from torch_pallas.schedule.totals import NoTotal, Question, Total, totals_of


@dataclass(frozen=True)
class PartialSums(Op):
    """`runs` runs of `length` steps each. The steps of the axis after those stay in order."""

    axis: int
    runs: int
    length: int

    @staticmethod
    def best(call: Call, axis: int, most: int) -> "PartialSums":
        """The cut into at most `most` runs that leaves the fewest steps in a row."""
        size, spare = call.grid[axis] or 0, _steps_kept(call, axis)
        cuts = [
            PartialSums(axis, n, (size - spare) // n) for n in range(1, max(min(most, size - spare), 1) + 1)
        ]
        # A second call costs about as much as a few more steps in each run.
        return min(cuts, key=lambda cut: cut.length * (1.25 if cut.tail(call) else 1) + cut.tail(call))

    def tail(self, call: Call) -> int:
        return (call.grid[self.axis] or 0) - self.runs * self.length

    def has_second_call(self, call: Call) -> bool:
        """A scaled sum is joined block by block, which takes one too."""
        order = axes_of(call)[self.axis]
        return bool(
            self.tail(call) or order.has_finish or any(total.scale for total in order.totals.values())
        )

    def check(self, call: Call) -> None:
        orders, analysis, order = axes_of(call), analyse(call), axes_of(call)[self.axis]
        require(order.kind is Kind.REDUCTION, f"the axis is {order}")
        require(all(o.kind is Kind.PARALLEL for o in orders[: self.axis]), "an outer axis is not parallel")
        require(call.static_grid and 0 not in call.grid, "data decides the size of the grid")
        require(
            self.length > 0 and self.tail(call) >= _steps_kept(call, self.axis),
            "a run would make the last step",
        )
        require(not any(map(analysis.is_written, range(call.first_output))), "the kernel writes to an input")
        require(all(analysis.is_unused(source) for source, _ in call.aliases), "an aliased input is read")
        for ref, total in _totals(call, self.axis).items():
            total.check_may_regroup()
            if ref >= len(call.operands):
                require(min(analysis.carried_axes(ref)) == self.axis, "outer steps share a scratch")
                continue
            operand, met = call.operands[ref], analysis.visits(ref)
            is_plain = (
                operand.is_tiled and 0 not in operand.shape and not refs.in_main_memory(operand.memory_space)
            )
            require(is_plain, "a total has no plain blocks")
            own = analysis.placements[ref].all_axes
            is_regular = (
                self.axis not in own and met and met.count(ALWAYS) == operand.block_count == _steps(call, own)
            )
            require(
                is_regular or not self.has_second_call(call), "a total's blocks are not one for each index"
            )
        for ref in call.blocked if self.has_second_call(call) else ():
            require(
                call.operands[ref].is_tiled or not analysis.is_written(ref), "blocks of an output overlap"
            )

    def rewrite(self, call: Call) -> Call:
        return _Runs(call, self).call()

    def describe(self, call: Call) -> str:
        names = ", ".join(names_of(call)[var] for var in axes_of(call)[self.axis].totals)
        return f"added up {names} in {self.runs} parts along grid axis {self.axis}"


def shared_out(call: Call, tasks: int, least_work: int, most_partial: int, why: str) -> Call:
    """Cut the outermost loop into runs, if it is a reduction and the parallel axes give fewer than `tasks`.

    Each task is to read `least_work` elements, and the totals of all runs may have `most_partial`.
    """
    grid = call.static_grid or ()
    work = math.prod(grid) * sum(math.prod(operand.block_shape) for operand in call.inputs)
    if not grid or work < 2 * least_work:
        return call
    loops = [axis for axis, order in enumerate(axes_of(call)) if order.kind is not Kind.PARALLEL]
    if not loops or axes_of(call)[loops[0]].kind is not Kind.REDUCTION:
        return call
    given = math.prod(size for axis, size in enumerate(grid) if axis not in loops)
    elements = sum(
        math.prod(call.operands[ref].shape)
        if ref < len(call.operands)
        else given * call.jaxpr.invars[ref].aval.size
        for ref in _totals(call, loops[0])
    )
    most = min(tasks // given, work // given // least_work, most_partial // max(elements, 1))
    op = PartialSums.best(call, loops[0], most)
    if op.runs < 2 or not is_legal(call, op):
        return call
    return apply(
        call,
        op,
        why,
        cost="a second kernel" if op.has_second_call(call) else "a sum of the parts after the kernel",
    )


def _steps_kept(call: Call, axis: int) -> int:
    """1 if the last step does more with the totals than the others, and not all of that is in its epilogue."""
    order, body, ids = axes_of(call)[axis], call.jaxpr, grid_indices(call.grid)
    if not order.has_finish or order.dead or (index := ids[axis]) is None:
        return int(order.has_finish)
    edges = edges_of(body, call.grid, axis)
    early = jaxprs.part(body.invars, [eqn for eqn in body.eqns if eqn not in edges.last], ())
    own = written_by(early.eqns).intersection(body.invars[len(call.operands) :]).difference(order.totals)
    if not own.isdisjoint(jaxprs.used_by(edges.last)):
        return 1  # the epilogue takes a scratch that the rest of its step has filled
    try:
        return int(totals_of(Question(early, list(order.totals), ids, index > 0)).of != order.totals)
    except NoTotal:
        return 1


def _totals(call: Call, axis: int) -> dict[int, Total]:
    totals = axes_of(call)[axis].totals
    return {ref: totals[var] for ref, var in enumerate(call.jaxpr.invars) if var in totals}


def _steps(call: Call, axes: frozenset[int]) -> int:
    return math.prod(call.grid[axis] or 0 for axis in axes)


class _Runs:
    def __init__(self, call: Call, op: PartialSums) -> None:
        self.old, self.op, self.totals = call, op, _totals(call, op.axis)
        self.donors = call.donors
        self.peaks = {total.scale.peak for total in self.totals.values() if total.scale}
        self.variables, self.edges = call.jaxpr.invars, edges_of(call.jaxpr, call.grid, op.axis)
        self.has_second = op.has_second_call(call)
        early = [eqn for eqn in call.jaxpr.eqns if not (self.has_second and eqn in self.edges.last)]
        self.early = jaxprs.part(self.variables, early, ())
        used, dead = jaxprs.used_by(early), axes_of(call)[op.axis].dead
        others = [ref for ref in range(call.first_output, len(call.operands)) if ref not in self.totals]
        # The outputs that the runs write for good, and those that they need only as scratch.
        self.kept = [r for r in others if not self.has_second or self.variables[r] in used - dead]
        self.spare = [ref for ref in others if self.variables[ref] in used & dead]

    def call(self) -> Call:
        first = self._first()
        if self.has_second:
            return self._second().around(lambda *args: [*args, *emit(first.bare, self._arguments(*args))])
        return first.around(self._arguments, self._results)

    def _home(self, ref: int) -> Operand:
        """An operand, for the old grid, that holds a total of one run."""
        call = self.old
        if ref < len(call.operands):
            return call.operands[ref]
        aval, analysis = self.variables[ref].aval, analyse(call)
        own = sorted(analysis.moving_axes - analysis.carried_axes(ref))
        home = Operand.per_step(call.ref_names[ref], aval, call.grid, own)
        return home.replace(memory_space=aval.memory_space) if space_of(aval).endswith("smem") else home

    def _parts(self, home: Operand, is_whole: bool) -> Operand:
        """`home` for each run. A step gets those of all runs, or that of the run that its first index names."""
        return home.replace(
            shape=(self.op.runs, *home.shape),
            block=(pl.Blocked(self.op.runs) if is_whole else pl.Squeezed(), *home.block),
            index_map=lambda *step: (0 if is_whole else step[0], *home.index_map(*step)),
        )

    def _first(self) -> Call:
        call, axis, length = self.old, self.op.axis, self.op.length
        grid = (self.op.runs, *(length if a == axis else size for a, size in enumerate(call.grid)))
        remap = Remap(
            call, grid, (None, *range(len(call.grid))), {axis: lambda at: at(0) * length + at(axis + 1)}
        )
        made = {ref: self._parts(remap.moved(self._home(ref)), False) for ref in self.totals}
        made |= {ref: remap.moved(call.operands[ref]) for ref in self.kept}
        made = dict(sorted(made.items()))
        starts = [ref for ref in made if ref in self.totals or ref in self.donors]
        scratch = {ref: own for ref, own in enumerate(call.scratch, len(call.operands)) if ref not in made}
        scratch |= {
            ref: pltpu.VMEM(call.operands[ref].ref_shape, call.operands[ref].dtype) for ref in self.spare
        }
        order = [*range(call.first_output), *[None] * len(starts), *made, *scratch]
        self.made, self.starts = made, starts

        def body(*given: Ref) -> None:
            evaluate(
                self.early, list(map(dict(zip(order, given)).get, range(len(self.variables)))), remap.rules()
            )

        moved = [remap.moved(operand) for operand in call.inputs]
        return remap.apply(
            body=body,
            inputs=(*moved, *(made[ref].in_hbm() for ref in starts)),
            outputs=tuple(made.values()),
            scratch=tuple(scratch.values()),
            aliases=tuple((n, list(made).index(ref)) for n, ref in enumerate(starts, call.first_output)),
        )

    def _arguments(self, *args: Array) -> list[Any]:
        """The first run starts as the user's kernel does, and each other one from nothing."""

        def start(ref: int) -> Any:
            if ref not in self.totals:
                return args[self.donors[ref]]
            (runs, *shape), dtype = self.made[ref].shape, self.made[ref].dtype
            # Less than the least finite number would give NaN, where all of a run's scores are masked.
            is_peak = self.variables[ref] in self.peaks
            nothing = jnp.finfo(dtype).min if is_peak else identity_of(self.totals[ref].combine, dtype)
            if ref not in self.donors and not nothing:
                return jnp.zeros((runs, *shape), dtype)
            first = args[self.donors[ref]] if ref in self.donors else jnp.zeros(shape, dtype)
            return jnp.concatenate([first[None], jnp.full((runs - 1, *shape), nothing, dtype)])

        return [*args, *map(start, self.starts)]

    def _results(self, *results: Array) -> list[Any]:
        made = dict(zip(self.made, results))
        made |= self._joined({ref: made[ref] for ref in self.totals})
        return [made[ref] for ref in range(self.old.first_output, len(self.old.operands))]

    def _joined(self, parts: Mapping[int, Array]) -> dict[int, Any]:
        """Join the totals of all runs, which lie along the first axis."""
        joined = {ref: COMBINES[total.combine].fold(parts[ref], (0,)) for ref, total in self.totals.items()}
        for ref, total in self.totals.items():
            if total.scale is not None:
                peak = self.variables.index(total.scale.peak)
                fade = jnp.exp((parts[peak] - joined[peak]).astype(np.float32) * float(total.scale.rate))
                joined[ref] = (parts[ref] * _laid_out(fade, total.rows, parts[ref].ndim)).sum(
                    0, parts[ref].dtype
                )
        for peak in map(self.variables.index, self.peaks):
            joined[peak] = self._true_peak(peak, parts, joined)
        return joined

    def _true_peak(self, peak: int, parts: Mapping[int, Array], joined: Mapping[int, Array]) -> Any:
        """Where no run has added anything, the maximum is the one that the kernel starts from."""
        is_empty = joined[peak] == jnp.finfo(parts[peak].dtype).min
        for ref, total in self.totals.items():
            if total.scale is not None and total.scale.peak is self.variables[peak]:
                back = [(own, dim) for dim, own in total.rows]
                others = tuple(set(range(joined[ref].ndim)).difference(dict(back)))
                size = jnp.abs(joined[ref]).max(others, keepdims=True)
                is_empty &= _laid_out(size[None], back, parts[peak].ndim)[0] == 0
        return jnp.where(is_empty, parts[peak][0], joined[peak])

    def _second(self) -> Call:
        call, axis, steps = self.old, self.op.axis, max(self.op.tail(self.old), 1)
        done = (call.grid[axis] or 0) - steps
        remap = Remap.resized(call, {axis: steps}, computed={axis: lambda at: at(axis) + done})
        taken = [
            self._parts(remap.moved(self._home(ref)), True) if ref in self.totals else operand.in_hbm()
            for ref, operand in self.made.items()
        ]
        first, end = call.first_output, call.first_output + len(taken)

        def body(*given: Ref) -> None:
            own, parts = [*given[:first], *given[end:]], dict(zip(self.made, given[first:end]))

            def resume(totals: Sequence[int]) -> None:
                joined = self._joined({ref: parts[ref][...] for ref in self.totals})
                for ref in totals:
                    own[ref][...] = joined[ref]

            waits = {ref: self._shared_along(ref) for ref in self.totals}
            for axes in dict.fromkeys(waits.values()):
                is_first = functools.reduce(jnp.logical_and, [pl.program_id(a) == 0 for a in sorted(axes)])
                pl.when(is_first)(functools.partial(resume, [ref for ref in waits if waits[ref] == axes]))
            if self.op.tail(call):
                evaluate(call.jaxpr, own, remap.rules())
            else:
                self.edges.replay(self.edges.last, own, remap.rules())

        aliases = {ref: source for ref, source in self.donors.items() if ref not in self.made}
        aliases |= {ref: n for n, ref in enumerate(self.made, first) if ref not in self.totals}
        return remap.apply(
            body=body,
            inputs=(*map(remap.moved, call.inputs), *taken),
            aliases=tuple((source, ref - first) for ref, source in aliases.items()),
        )

    def _shared_along(self, ref: int) -> frozenset[int]:
        analysis = analyse(self.old)
        if ref < len(self.old.operands):
            return analysis.moving_axes - analysis.placements[ref].all_axes
        return analysis.carried_axes(ref)


def _laid_out(x: Array, rows: Sequence[tuple[int, int]], rank: int) -> jax.Array:
    """Move dimension `old` of each run to `new`, for each pair in `rows`. The others are of size 1."""
    pairs = sorted(rows, key=lambda pair: pair[1])
    order = [0, *(old + 1 for old, _ in pairs)]
    shape = [len(x), *[1] * (rank - 1)]
    for old, new in pairs:
        shape[new + 1] = x.shape[old + 1]
    is_in_order = order == sorted(order)
    return (x if is_in_order else lax.transpose(x, (*order, *set(range(x.ndim)).difference(order)))).reshape(
        shape
    )
