"""Run a SparseCore's subcores on one core. Each runs up to the next barrier before any goes past it.

    a(); barrier(); b()     for subcore: a()
                            for subcore: b()

A value or a buffer that each subcore has for itself, and keeps across a barrier, gets a leading axis of subcores.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, meshes, refs, sparsecore
from torch_pallas._private.types import Array, Equation, Jaxpr, OpenJaxpr, Ref, Var
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir import regions
from torch_pallas.ir.interpret import INLINE, Rules, environment, evaluate
from torch_pallas.ir.regions import Kind, Loop
from torch_pallas.ir.sparsecore import copies, vectors


def on_one_core(mesh: Any, body: OpenJaxpr, given: int) -> tuple[Mapping[Any, int], OpenJaxpr]:
    """Return the axes of the cores, and an ordinary body that takes the first `given` refs of `body` alone."""
    cores, *others = mesh.shape.items()
    subcores, variables = _Subcores(*(others[0] if others else (None, 1))), jaxprs.parameters(body)

    def ordinary(*outer: Ref) -> list[Array]:
        return subcores.scoped(variables[given:], lambda *own: subcores.run(body, [*outer, *own]))

    avals = [var.aval for var in variables[:given]]
    with meshes.with_axes(mesh.shape):
        traced = jaxprs.trace(
            ordinary, [a.update(memory_space=pl.ANY) if refs.is_ref(a) else a for a in avals]
        )
    return dict([cores]), jaxprs.opened(traced)


@dataclass(frozen=True)
class _Each:
    """A value or buffer that differs between subcores, stacked along a first axis."""

    stacked: Any


@dataclass(frozen=True)
class _Subcores:
    axis: Any
    count: int

    def scoped(self, variables: Sequence[Var], body: Callable[..., list[Any]]) -> list[Any]:
        shared = [sparsecore.is_shared(var.aval) for var in variables]
        types = [sparsecore.allocation(v.aval, () if s else (self.count,)) for v, s in zip(variables, shared)]

        def inside(*buffers: Ref) -> list[Array]:
            return list(map(self._stacked, body(*(b if s else _Each(b) for b, s in zip(buffers, shared)))))

        return list(map(_Each, pl.run_scoped(inside, *types)))

    def run(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        env, read = environment(jaxpr, args)
        eqns, results = list(jaxpr.eqns), jaxprs.opened(jaxpr).outvars
        done = 0
        for waits, group in itertools.groupby(eqns, _waits):
            part = list(group)
            done += len(part)
            if not waits:
                self._in_turn(part, env, jaxprs.used_by(eqns[done:], results))
                continue
            for eqn in part:
                with jaxprs.as_equation(eqn):
                    env.update(zip(eqn.outvars, self._together(eqn, [read(atom) for atom in eqn.invars])))
        return [read(atom) for atom in results]

    def _in_turn(self, eqns: Sequence[Equation], env: dict[Var, Any], needed: set[Var]) -> None:
        """Run equations that hold no barrier. Arithmetic that is the same for all subcores is done once."""
        own = []
        for eqn in eqns:
            args = [env.get(var, _Each(None)) for var in jaxprs.variables(eqn.invars)]
            if _is_pure(eqn) and not any(isinstance(arg, _Each) for arg in args):
                part = jaxprs.part(jaxprs.variables(eqn.invars), [eqn], eqn.outvars)
                env.update(zip(eqn.outvars, evaluate(part, args, vectors.RULES)))
            else:
                own.append(eqn)
        taken = list(dict.fromkeys(v for eqn in own for v in jaxprs.variables(eqn.invars) if v in env))
        kept = [var for eqn in own for var in eqn.outvars if var in needed]

        def turn(_: None, subcore: Array) -> tuple[None, list[Array]]:
            args = [_picked(env[var], subcore) for var in taken]
            return None, evaluate(jaxprs.part(taken, own, kept), args, self._rules(subcore))

        stacks = lax.scan(turn, None, lax.iota(np.int32, self.count))[1]
        env.update(zip(kept, map(_Each, stacks)))

    def _together(self, eqn: Equation, args: list[Any]) -> list[Any]:
        """Run a barrier, or a construct that holds one."""
        kind = regions.kind_of(eqn)
        if eqn.primitive.name == "barrier":
            return []
        if kind is Kind.CALL:
            return self.run(regions.callee(eqn), args)
        if kind is Kind.SCOPE:
            return self.scoped(
                refs.allocated_by(eqn), lambda *own: self.run(eqn.params["jaxpr"], [*args, *own])
            )
        if kind is Kind.BRANCH and not isinstance(args[0], _Each):
            branch = lambda jaxpr, _: list(map(self._stacked, self.run(jaxpr, args[1:])))
            return list(map(_Each, regions.rebuild(eqn, args[:1], branch)))
        if kind is Kind.LOOP and (results := self._loop(Loop(eqn), args)) is not None:
            return results
        raise UnsupportedError(
            f"A subcore barrier inside this `{eqn.primitive.name}` can run only on a chip: the subcores may not all "
            "reach it together.",
            location=jaxprs.location_of(eqn),
            remedy="Keep barriers outside pipelines, and outside branches and loops that a subcore's own data decides.",
        )

    def _loop(self, loop: Loop, args: list[Any]) -> list[Any] | None:
        """Run a loop whose bounds are the same on all subcores. Return None for any other."""
        _, fixed, start, rows = loop.split(args)
        common = {n for n in loop.counters if not isinstance(start[n], _Each)}
        turns = loop.length
        if loop.bound is not None and loop.bound[0] in common:
            counter, stop = loop.bound
            last = stop.val if jaxprs.is_literal(stop) else args[loop.eqn.invars.index(stop)]
            turns = None if isinstance(last, _Each) else last - start[counter]
        if turns is None or rows or len(loop.eqn.outvars) > len(start):
            return None
        pack = lambda carry: [x if n in common else self._stacked(x) for n, x in enumerate(carry)]
        unpack = lambda carry: [x if n in common else _Each(x) for n, x in enumerate(carry)]
        step = lambda _, carry: pack(self.run(loop.body.jaxpr, [*fixed, *unpack(carry)]))
        return unpack(lax.fori_loop(0, turns, step, pack(start)))

    def _stacked(self, value: Array) -> Array:
        return value.stacked if isinstance(value, _Each) else lax.broadcast(value, (self.count,))

    def _rules(self, subcore: Array) -> Rules:
        def scope(eqn: Equation, *args: Any) -> list[Any]:
            types = [sparsecore.allocation(var.aval) for var in refs.allocated_by(eqn)]
            return pl.run_scoped(lambda *own: evaluate(eqn.params["jaxpr"], [*args, *own], rules), *types)

        def parallel_loop(eqn: Equation, *args: Any) -> list[Any]:
            first, stop, step, fixed, start = eqn.params["tree"].unflatten(args)
            turn = lambda n, carry: evaluate(eqn.params["jaxpr"], [*fixed, first + n * step, *carry], rules)
            return lax.fori_loop(0, pl.cdiv(stop - first, step), turn, list(start))

        rules: Rules = {
            **INLINE,
            **vectors.RULES,
            **copies.RULES,
            "axis_index": lambda eqn: subcore if eqn.params["axis_name"] == self.axis else NotImplemented,
            "run_scoped": scope,
            "parallel_loop": parallel_loop,
            "sc_fetch_and_add": _fetch_and_add,
            **dict.fromkeys(
                regions.PIPELINES, lambda eqn, *args: evaluate(*regions.pipeline_as_loops(eqn, args), rules)
            ),
        }
        return rules


def _waits(eqn: Equation) -> bool:
    return eqn.primitive.name == "barrier" or regions.holds(eqn, {"barrier"})


def _is_pure(eqn: Equation) -> bool:
    atoms = (*eqn.invars, *eqn.outvars)
    return (
        not eqn.effects
        and not regions.holds(eqn, {"axis_index"})
        and eqn.primitive.name != "axis_index"
        and not any(refs.is_ref(atom.aval) for atom in atoms)
    )


def _picked(value: Array, subcore: Array) -> Any:
    if not isinstance(value, _Each):
        return value
    return value.stacked.at[subcore] if refs.is_ref(jaxprs.aval_of(value.stacked)) else value.stacked[subcore]


def _fetch_and_add(eqn: Equation, ref: Ref, value: Array, *indices: Array) -> Array:
    everyones, chain = refs.split_view(ref)
    if not chain:
        raise UnsupportedError(
            "fetch_and_add reaches a buffer that another subcore may not have allocated yet.",
            location=jaxprs.location_of(eqn),
            remedy="Call plsc.subcore_barrier() after allocating and filling it.",
        )
    place = everyones.at[(indices[-1], *indices[:-1])]
    old = place[...]
    place[...] = old + value
    return old
