"""Translate a whole call: programs for its parallel axes, loops for the others, and its blocks."""

import functools
from collections.abc import Sequence
from typing import Any

from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.backends.gpu.codegen import accesses, arrays, body, flow, memory, refs
from torch_pallas.backends.gpu.codegen.memory import Memory
from torch_pallas.backends.gpu.codegen.refs import Ref, Register
from torch_pallas.backends.gpu.codegen.unit import unit
from torch_pallas.backends.gpu.loops import Schedule
from torch_pallas.backends.gpu.ttir import arith, control, ops, tensors
from torch_pallas.backends.gpu.ttir.ops import I32, Value
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.grid.per_step import ALWAYS
from torch_pallas.ir.record import Call


def translate(call: Call, plan: Schedule, sizes: Sequence[Memory], memories: Sequence[Memory]) -> None:
    """`sizes` hold the dynamic sizes of the grid, and `memories` the arrays of `call.operands`."""
    current, given = unit(), iter(sizes)
    current.sizes = [
        arith.maximum(next(given).load([]), 0) if size is None else tensors.constant(size, I32)
        for size in call.grid
    ]
    total = functools.reduce(
        arith.mul, (current.sizes[axis] for axis in plan.parallel), tensors.constant(1, I32)
    )

    def program(number: Value, _: Sequence[Value]) -> Sequence[Value]:
        current.ids = [tensors.constant(0, I32)] * len(call.grid)
        for axis in plan.parallel:
            size = arith.maximum(current.sizes[axis], 1)
            current.ids[axis], number = arith.rem(number, size), arith.div(number, size)
        _Steps(call, plan, memories).run(0)
        return ()

    if tensors.number_of(total) == current.programs:
        program(memory.program_number(), ())
    else:
        control.loop(memory.program_number(), total, (), program, step=current.programs)


class _Steps:
    """The steps that one program makes."""

    def __init__(self, call: Call, plan: Schedule, memories: Sequence[Memory]) -> None:
        self._call, self._plan, self._memories = call, plan, memories
        variables, scalars = call.jaxpr.invars, zip(call.prefetch, memories)
        # Refs that outlast a step. The other blocks are found anew at each one.
        self._lasting = {ref: Ref(o.name, o.shape, o.dtype, at) for ref, (o, at) in enumerate(scalars)}
        for ref in range(len(call.operands), len(variables)):
            self._lasting[ref] = refs.scratch_ref(
                f"scratch {ref - len(call.operands)}", call.jaxpr, variables[ref]
            )
        self._depths = {ref: self._depth(ref) for ref in range(call.first_output, len(call.operands))}
        unit().needs_padding.update(filter(self._forgets_padding, call.blocked))

    def _is_ragged(self, ref: int) -> bool:
        """Whether the body has an unmasked access to a block that may reach past the end of its array."""
        body, pairs = self._call.jaxpr, zip(self._memories[ref].shape, self._call.operands[ref].block)
        ragged = any(size % max(dim.block_size, 1) for size, dim in pairs if isinstance(dim, pl.Blocked))
        return ragged and any("args_tree" not in eqn.params for eqn in uses_of(body, body.invars[ref]))

    def _forgets_padding(self, ref: int) -> bool:
        """Whether the body may read back what it stored in the part of a block that masks leave out."""
        analysis, depth = analyse(self._call), self._depths.get(ref)
        visited_once = depth is not None and set(self._plan.loops[:depth]) <= set(
            analysis.placements[ref].follows
        )
        return (
            analysis.is_read(ref) and analysis.is_written(ref) and not visited_once and self._is_ragged(ref)
        )

    def _depth(self, ref: int) -> int | None:
        """For an output that is worth keeping in registers, how many loops enclose the life of its block."""
        call, analysis = self._call, analyse(self._call)
        placement, var = analysis.placements[ref], call.jaxpr.invars[ref]
        met = analysis.visits(ref)
        shared = analysis.moving_axes - set(placement.follows) if met is None else met.linked_axes(ALWAYS)
        own = shared.isdisjoint(self._plan.parallel)
        tiled = call.operands[ref].is_tiled
        alone = sum(other is self._memories[ref] for other in self._memories) == 1
        steady = not any(analysis.is_written(scalars) for scalars in range(len(call.prefetch)))
        if not (analysis.is_read(ref) and analysis.is_written(ref) and own and tiled and alone and steady):
            return None
        moving = [depth for depth, axis in enumerate(self._plan.loops, 1) if axis in placement.all_axes]
        # A step that skips its work must not load and store the block.
        is_guarded = all(
            eqn.primitive.name == "cond" for eqn in call.jaxpr.eqns if var in jaxprs.used_by([eqn])
        )
        if is_guarded and max(moving, default=0) == len(self._plan.loops) > 0:
            return None
        return max(moving, default=0) if refs.suits_registers(call.jaxpr, var) else None

    def _block(self, ref: int) -> Ref:
        call, current = self._call, unit()
        operand, scalars = call.operands[ref], [self._lasting[ref] for ref in range(len(call.prefetch))]
        if any(isinstance(dim, pl.BoundedSlice) for dim in operand.block):
            raise current.refusal(f"the blocks of {operand.name} have a dynamic size")
        if self._is_ragged(ref):
            why = "its last block reaches past the end of the array"
            current.note(f"masked the edge of {operand.name}", why, argument=operand.name)
        with ops.located(call.location):
            indices = current.run(
                call.index_map_jaxpr(ref), [*(arrays.in_registers((), i) for i in current.ids), *scalars]
            )
        return refs.block_ref(operand, self._memories[ref], indices)

    def run(self, depth: int) -> None:
        """Run the loops from the one at `depth` inwards."""
        homes = {ref: self._block(ref) for ref, level in self._depths.items() if level == depth}
        for ref, home in homes.items():
            self._lasting[ref] = Ref(home.name, home.shape, home.dtype, Register(accesses.read(home)))
        if depth == len(self._plan.loops):
            self._step(self._middle())
        else:
            self._loop(depth)
        for ref, home in homes.items():
            accesses.write(home, accesses.read(self._lasting.pop(ref)))

    @property
    def _hoists(self) -> bool:
        return len(self._plan.loops) not in self._depths.values()

    def _middle(self) -> list[Equation]:
        """What each turn of the innermost loop runs."""
        plan, eqns = self._plan, list(self._call.jaxpr.eqns)
        if not self._hoists:
            return body.needed(eqns)
        return body.needed([eqn for n, eqn in enumerate(eqns) if n not in (*plan.opening, *plan.closing)])

    def _loop(self, depth: int) -> None:
        current, axis, eqns = unit(), self._plan.loops[depth], self._call.jaxpr.eqns
        size, hoists = current.sizes[axis], self._hoists and depth + 1 == len(self._plan.loops)

        def at_end(positions: Sequence[int], index: Value) -> None:
            if hoists and positions:
                current.ids[axis] = index
                self._step(body.needed(eqns, wanted=[eqns[position] for position in positions]))

        def turn(counter: Value, _: list[Any]) -> list[Any]:
            current.ids[axis] = counter
            self.run(depth + 1)
            return []

        at_end(self._plan.opening, tensors.constant(0, I32))
        registers = [ref.storage for ref in self._lasting.values() if isinstance(ref.storage, Register)]
        flow.counted_loop(0, size, [], registers, turn)
        at_end(self._plan.closing, arith.sub(size, 1))
        current.ids[axis] = tensors.constant(0, I32)

    def _step(self, eqns: Sequence[Any]) -> None:
        variables = self._call.jaxpr.invars
        used = [
            (ref, var)
            for ref, var in enumerate(variables)
            if any(a is var for eqn in eqns for a in eqn.invars)
        ]
        body.run_equations(eqns, {var: self._lasting.get(ref) or self._block(ref) for ref, var in used})
