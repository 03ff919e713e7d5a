"""Make two kernels of one, where two products need different tiles.

    Stage       total += f(x @ w.T) @ w         first: kept = f(x @ w.T), for every step; then: total += kept @ w
    Separate    dx = g @ w.T; dw = x.T @ g      a kernel for each

The first is the backward of a fused loss. Its `total` is as wide as the model, and a program that had a piece of it
would make all of `x @ w.T` again.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation, OpenJaxpr, Ref, Var
from torch_pallas.ir import effects
from torch_pallas.ir.analyses import aliases
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.emit import emit
from torch_pallas.ir.fingerprint import fingerprint
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import Refs, inlined_body, without_inputs
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call, Operand
from torch_pallas.schedule.dimensions import pointwise_dimensions
from torch_pallas.schedule.edges import fixed_in
from torch_pallas.schedule.ops import Op, check_refs_tell_all, require
from torch_pallas.schedule.remap import Remap

_FIRST = "_first_stage"


@dataclass(frozen=True)
class Stage(Op):
    """An earlier kernel writes out the matrix that equation `position` of the inlined body gives, for all steps."""

    position: int

    def _value(self, call: Call) -> tuple[OpenJaxpr, Var, list[Equation]]:
        body = inlined_body(call)
        (value,) = body.eqns[self.position].outvars
        return body, value, effects.needed(body.eqns, [value])

    def axes(self, call: Call) -> list[int]:
        """The grid axes that the value depends on. The last two run along its rows and its columns, where some do."""
        (body, value, sources), placements = self._value(call), analyse(call).placements
        used = effects.used_refs(body, sources)
        axes = {axis for ref in used for axis in placements[ref].all_axes}
        axes |= {
            e.params["axis"]
            for e in jaxprs.equations(jaxprs.part((), sources, ()))
            if e.primitive.name == "program_id"
        }

        def place(axis: int) -> int:
            for found in pointwise_dimensions(jaxprs.part(body.invars, sources, ())):
                if value in found and any(
                    body.invars[r] in found and axis in placements[r].all_axes for r in used
                ):
                    return found[value]
            return -1

        return sorted(axes & analyse(call).moving_axes, key=place)

    def check(self, call: Call) -> None:
        check_refs_tell_all(call)
        eqn, body = inlined_body(call).eqns[self.position], inlined_body(call)
        require(len(eqn.outvars) == 1 and eqn.outvars[0].aval.ndim == 2, "the value is no matrix")
        require(eqn.outvars[0] in fixed_in(body), "the value depends on a ref that the kernel writes")
        require(not aliases.shared_pairs(call), "an aliased input may show what an earlier step wrote")
        require(call.static_grid is not None and 0 not in call.grid, "data decides the size of the grid")
        used = effects.used_refs(body, self._value(call)[2])
        require(max(used, default=0) < call.first_output, "the value depends on an output or a scratch")

    def kept(self, call: Call) -> Operand:
        """The array, with a block for each step."""
        aval, axes = self._value(call)[1].aval, self.axes(call)
        sizes = [1, 1, *(call.grid[axis] or 0 for axis in axes)][-max(len(axes), 2) :]
        return Operand(
            "staged",
            (*sizes[:-2], sizes[-2] * aval.shape[0], sizes[-1] * aval.shape[1]),
            aval.dtype,
            (*[pl.Squeezed()] * (len(sizes) - 2), *map(pl.Blocked, aval.shape)),
            lambda *step: (0, 0, *(step[axis] for axis in axes))[-len(sizes) :],
        )

    def rewrite(self, call: Call) -> Call:
        (body, value, sources), first = self._value(call), call.first_output
        axes, kept = self.axes(call), self.kept(call)
        still = {axis: lambda at: np.int32(0) for axis in range(len(call.grid)) if axis not in axes}
        remap = Remap(call, [call.grid[axis] for axis in axes], axes, still)

        def produce(*given: Ref) -> None:
            given[-1][...] = evaluate(
                jaxprs.part(body.invars[:first], sources, [value]), given[:-1], remap.rules()
            )[0]

        producer = remap.apply(
            body=produce, outputs=(remap.moved(kept),), scratch=(), aliases=(), compiler_params=None
        )
        producer = without_inputs(producer.bare.replace(name=call.name + _FIRST), range(first))
        rest = [eqn for n, eqn in enumerate(body.eqns) if n != self.position]
        rest = effects.needed(rest, (), effects.writes)

        refs, consumer = Refs(call), jaxprs.part([*body.invars, value], rest, ())
        refs.inputs["kept"] = kept
        return refs.apply(
            lambda *args: {"kept": emit(producer, args)[0]},
            lambda old, new: evaluate(consumer, [*old, new["kept"][...]]),
        )

    def describe(self, call: Call) -> str:
        return "wrote out the result of a product in a kernel of its own, for the product that takes it"


@dataclass(frozen=True)
class Separate(Op):
    """An earlier kernel makes output number `output` alone."""

    output: int

    def _parts(self, call: Call) -> tuple[list[Equation], list[Equation]]:
        body = inlined_body(call)
        outputs = set(body.invars[call.first_output : len(call.operands)])
        own = {body.invars[call.first_output + self.output]}
        return _behind(body, own), _behind(body, outputs - own)

    def check(self, call: Call) -> None:
        check_refs_tell_all(call)
        require(len(call.outputs) > 1 and not call.aliases, "there is one output, or one that is aliased")
        first, second = map(effects.written_by, self._parts(call))
        require(first and second and first.isdisjoint(second), "the outputs need the same written ref")

    def rewrite(self, call: Call) -> Call:
        (own, rest), variables = self._parts(call), inlined_body(call).invars
        replaying = lambda eqns: lambda old, _: evaluate(jaxprs.part(variables, eqns, ()), old)
        ref, earlier, later = call.first_output + self.output, Refs(call.bare), Refs(call)
        earlier.outputs = {ref: call.operands[ref]}
        alone = earlier.apply(body=replaying(own)).bare
        # The later kernel hands that output on untouched.
        later.inputs["made"] = later.outputs[ref] = call.operands[ref].in_hbm()
        later.donors[ref] = "made"
        return later.apply(lambda *args: {"made": emit(alone, args)[0]}, replaying(rest))

    def describe(self, call: Call) -> str:
        return f"made {call.outputs[self.output].name} in a kernel of its own"


def _behind(body: OpenJaxpr, written: set[Var]) -> list[Equation]:
    """The equations that write to these refs, and to the refs that those equations use, with all that they need."""
    eqns = effects.needed(body.eqns, (), lambda eqn: not written.isdisjoint(effects.written_by([eqn])))
    more = jaxprs.used_by(eqns) & effects.written_by(body.eqns)
    return eqns if more <= written else _behind(body, written | more)


def without_repeats(program: Program) -> Program:
    """The gradients of a product's two operands stage the same array, which is then made once."""
    firsts = [
        call for call in program.calls if call.name.endswith(_FIRST) and call.original in program.jaxpr.eqns
    ]
    if len(firsts) < 2:
        return program
    made: dict[Hashable, Sequence[Any]] = {}

    def once(call: Call, args: Sequence[Any]) -> Sequence[Any]:
        if call not in firsts or call.original is None:
            return emit(call, args)
        key = (
            fingerprint(jaxprs.part(call.original.invars, [call.original], ())).unique,
            *map(id, call.original.invars),
        )
        return made.get(key) or made.setdefault(key, emit(call, args))

    return program.map_calls(once)
