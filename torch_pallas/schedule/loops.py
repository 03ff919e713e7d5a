"""Make a loop of the body an axis of the grid, and the window that it moves a block.

    for j in range(8): total += x[pl.ds(j * 128, 128)]          grid (8,), blocks of 128: total += x[...]

The other operations then apply to kernels that are written with loops too, and so does the derived backward.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Array, Atom, Equation, OpenJaxpr, Ref
from torch_pallas.ir import effects
from torch_pallas.ir.analyses import aliases
from torch_pallas.ir.analyses.scalars import scalars_in
from torch_pallas.ir.grid.per_step import grid_indices
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import Loop, regions
from torch_pallas.schedule.edges import fixed_in, recomputed
from torch_pallas.schedule.ops import Op, check_refs_tell_all, require
from torch_pallas.schedule.remap import Remap
from torch_pallas.schedule.starts import is_whole


class _Turns(NamedTuple):
    size: int  # of the new axis
    counters: Sequence[int]  # the positions of the carried values that follow from the index along it
    bounds: Sequence[Atom] = ()  # of a `while`: where its counter starts and stops
    is_guarded: bool = False  # whether some steps make only some of the turns


@dataclass(frozen=True)
class LiftLoop(Op):
    """The loop at `position` of the inlined body becomes the last axis, and what it carries becomes scratch."""

    position: int

    def _turns(self, call: Call) -> _Turns:
        body = inlined_body(call)
        require(body.eqns[self.position].primitive.name in ("scan", "while"), "the equation is no loop")
        loop = Loop(body.eqns[self.position])
        require(not loop.body.rows and len(loop.eqn.outvars) == loop.carried, "the loop takes or gives rows")
        starts = [carry.start for carry in loop.body.carries]
        if loop.length is not None:
            return _Turns(loop.length, [n for n in loop.counters if jaxprs.is_literal(starts[n])])
        require(loop.bound, "each turn decides whether there is another")
        counter, stop = loop.bound or (0, starts[0])
        first, last = map(scalars_in(body, grid_indices(call.grid)).__getitem__, (starts[counter], stop))
        require(first and last and first.min() >= 0, "data decides the number of turns")
        assert first is not None and last is not None
        return _Turns(
            last.max(), [counter], [starts[counter], stop], first.max() > 0 or last.min() < last.max()
        )

    def check(self, call: Call) -> None:
        check_refs_tell_all(call)
        require(not aliases.shared_pairs(call), "an aliased input may show what an earlier turn wrote")
        body, turns = inlined_body(call), self._turns(call)
        loop = Loop(body.eqns[self.position])
        require(turns.size > 1, "the loop has one turn at most")
        require(
            all(isinstance(var.aval.dtype, np.dtype) for var in loop.eqn.outvars),
            "the loop carries a random key",
        )
        early = {var for eqn in body.eqns[: self.position] for var in eqn.outvars} - fixed_in(body)
        later = jaxprs.used_by(body.eqns[self.position + 1 :], [*loop.body.fixed.values(), *turns.bounds])
        require(early.isdisjoint(later), "a value from before the loop cannot be computed again")

    def rewrite(self, call: Call) -> Call:
        body, turns, axis = inlined_body(call), self._turns(call), len(call.grid)
        loop, fixed = Loop(body.eqns[self.position]), fixed_in(body)
        before, after = body.eqns[: self.position], body.eqns[self.position + 1 :]
        carries = loop.body.carries
        is_fixed = lambda atom: jaxprs.is_literal(atom) or atom in fixed
        steady = [
            n for n, (var, start) in enumerate(carries) if loop.body.results[n] is var and is_fixed(start)
        ]
        kept = [n for n in range(len(carries)) if n not in (*turns.counters, *steady)]

        def new_body(*given: Ref) -> None:
            own, homes = given[: len(body.invars)], dict(zip(kept, given[len(body.invars) :]))
            index, again = pl.program_id(axis), functools.partial(recomputed, body, given=own)

            def carried(turn: Array | int) -> list[Any]:
                def value(n: int) -> Any:
                    if n in homes or n in steady:
                        return homes[n][...] if n in homes else again([carries[n].start])[0]
                    count = jnp.asarray(turn, carries[n].var.aval.dtype)
                    start = 0 if turns.bounds else again([carries[n].start])[0]
                    return count + start if start else count

                return list(map(value, range(len(carries))))

            def start() -> None:
                starts = [carries[n].start for n in kept]
                for n, value in zip(kept, evaluate(jaxprs.part(body.invars, opening, starts), own)):
                    homes[n][...] = jnp.asarray(value, homes[n].dtype)

            def turn() -> None:
                results = evaluate(loop.body.jaxpr, [*again(list(loop.body.fixed.values())), *carried(index)])
                for n in kept:
                    homes[n][...] = jnp.asarray(results[n], homes[n].dtype)

            def finish() -> None:
                ends = carried(jnp.maximum(*again(turns.bounds)) if turns.bounds else turns.size)
                evaluate(jaxprs.part([*body.invars, *loop.eqn.outvars], closing, ()), [*own, *ends])

            opening = effects.needed(before, [carries[n].start for n in kept], effects.writes)
            closing = effects.needed([*before, *after], (), lambda eqn: eqn in after and effects.writes(eqn))
            if opening or kept:
                pl.when(index == 0)(start)
            if turns.is_guarded:
                first, stop = again(turns.bounds)
                pl.when((index >= first) & (index < stop))(turn)
            else:
                turn()
            if closing:
                pl.when(index == turns.size - 1)(finish)

        homes = [pltpu.VMEM(carries[n].var.aval.shape, carries[n].var.aval.dtype) for n in kept]
        return Remap.with_last_axis(call, turns.size).apply(body=new_body, scratch=(*call.scratch, *homes))

    def describe(self, call: Call) -> str:
        return f"made a loop of {self._turns(call).size} turns an axis of the grid"


def _stored_stacks(body: OpenJaxpr) -> Iterator[tuple[Equation, int, list[Equation]]]:
    """Each stacked result of a scan that only goes, cast or not, into all of a ref that nothing else uses."""
    users = functools.partial(jaxprs.users, body.eqns)
    for scan in (eqn for eqn in body.eqns if eqn.primitive.name == "scan"):
        for n, stack in list(enumerate(scan.outvars))[Loop(scan).carried :]:
            chain = users(stack)
            if [eqn.primitive.name for eqn in chain] == ["convert_element_type"]:
                chain += users(chain[0].outvars[0])
            if [eqn.primitive.name for eqn in chain] in (["swap"], ["convert_element_type", "swap"]):
                ref, store = chain[-1].invars[0], chain[-1]
                is_alone = ref in body.invars and users(ref) == [store] and not users(store.outvars[0])
                if is_alone and is_whole(store, "swap"):
                    yield scan, n, chain


@dataclass(frozen=True)
class StoreRows(Op):
    """Each turn of a scan stores its own row of an output, so that the rows are not stacked first."""

    def check(self, call: Call) -> None:
        require(not aliases.shared_pairs(call), "an aliased input may show a row that was stored early")
        require(any(_stored_stacks(inlined_body(call))), "no scan fills an output")

    def rewrite(self, call: Call) -> Call:
        body = inlined_body(call)
        stacks = list(_stored_stacks(body))
        rest = [eqn for eqn in body.eqns if not any(eqn in chain for _, _, chain in stacks)]

        def new_body(*given: Ref) -> None:
            def scan(eqn: Equation, *args: Any) -> Any:
                homes = {
                    n: given[body.invars.index(chain[-1].invars[0])] for own, n, chain in stacks if own is eqn
                }
                if not homes:
                    return NotImplemented
                loop = Loop(eqn)
                (_, fixed, start, rows), length = loop.split(args), loop.length or 0

                def turn(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Any]]:
                    results = evaluate(loop.body.jaxpr, [*fixed, *carry[1:], *row])
                    for n, home in homes.items():
                        home[length - 1 - carry[0] if loop.reverse else carry[0]] = jnp.asarray(
                            results[n], home.dtype
                        )
                    kept = [None if n in homes else result for n, result in enumerate(results)]
                    return [carry[0] + 1, *results[: len(start)]], kept[len(start) :]

                ends, others = lax.scan(turn, [np.int32(0), *start], list(rows), length, loop.reverse)
                return [*ends[1:], *others]

            evaluate(jaxprs.part(body.invars, rest, ()), given, {"scan": scan})

        return call.replace(body=new_body)

    def describe(self, call: Call) -> str:
        return "stored each row of a scan in its own turn"


@dataclass(frozen=True)
class GuardInside(Op):
    """The `pl.when` at `position` holds a loop that carries nothing. The loop then holds the `pl.when`."""

    position: int

    def _loop(self, call: Call) -> tuple[OpenJaxpr, Loop, int]:
        """The branch, its loop and the number of turns."""
        body = inlined_body(call)
        eqn = body.eqns[self.position]
        is_when = eqn.primitive.name == "cond" and not eqn.outvars and len(regions(eqn)) == 2
        require(
            is_when and not regions(eqn)[0].jaxpr.eqns and regions(eqn)[1].jaxpr.eqns, "there is no `pl.when`"
        )
        branch = jaxprs.opened(regions(eqn)[1].jaxpr)
        require(branch.eqns[-1].primitive.name in ("scan", "while"), "the branch does not end in a loop")
        loop, known = Loop(branch.eqns[-1]), scalars_in(branch, ())
        early = {var for each in branch.eqns[:-1] for var in each.outvars}
        require(
            early <= fixed_in(branch) and not effects.written_by(branch.eqns[:-1]), "the branch does more"
        )
        carries = [
            (n in loop.counters, loop.body.results[n] is var) for n, (var, _) in enumerate(loop.body.carries)
        ]
        require(
            all(map(any, carries)) and len(loop.eqn.outvars) == loop.carried and not loop.body.rows,
            "the loop carries a value",
        )
        if loop.length is not None:
            return branch, loop, loop.length
        ends = (
            [known[atom] for atom in (loop.body.carries[loop.bound[0]].start, loop.bound[1])]
            if loop.bound
            else []
        )
        first, stop = (end.constant for end in ends) if ends and all(ends) else (None, None)  # type: ignore[union-attr]
        require(first is not None and stop is not None, "the number of turns is no constant")
        return branch, loop, (stop or 0) - (first or 0)

    def check(self, call: Call) -> None:
        check_refs_tell_all(call)
        require(not aliases.shared_pairs(call), "an aliased input may show what an earlier turn wrote")
        self._loop(call)

    def rewrite(self, call: Call) -> Call:
        body, (branch, loop, turns) = inlined_body(call), self._loop(call)

        def cond(eqn: Equation, index: Array, *args: Any) -> Any:
            if eqn is not body.eqns[self.position]:
                return NotImplemented

            def turn(number: Array) -> None:
                values = recomputed(branch, list(loop.body.operands.values()), args)
                for n in loop.counters:
                    at = len(loop.body.fixed) + n
                    values[at] = values[at] + number.astype(loop.body.carries[n].var.aval.dtype)
                evaluate(loop.body.jaxpr, values)

            lax.fori_loop(0, turns, lambda number, _: pl.when(index != 0)(lambda: turn(number)), None)
            return []

        return call.replace(body=lambda *given: evaluate(body, given, {"cond": cond}))

    def describe(self, call: Call) -> str:
        return "moved a `pl.when` inside its loop"
