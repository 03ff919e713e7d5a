"""Canonicalise a call, so that the analyses and the back ends have fewer cases to handle."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Equation, Ref
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.emit import emit
from torch_pallas.ir.interpret import INLINE, Rules, evaluate, rules_where
from torch_pallas.ir.operands import Refs
from torch_pallas.ir.read import arguments, read
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import PIPELINES, Loop, is_batched_while, pipeline_as_loops, rebuild
from torch_pallas.ir.stand_in_types import StandIn
from torch_pallas.ir.window import has_no_stride


def without_for_loops(call: Call) -> Call:
    """Write the `for_loop` of jax 0.7.1, whose state is in refs of its own, as a `fori_loop`."""
    return call.replaying({"for": _for_loop}) if "for" in jaxprs.primitives_in(call.jaxpr) else call


def _for_loop(eqn: Equation, *args: Any) -> list[Any]:
    body, count = eqn.params["jaxpr"], eqn.params["nsteps"]
    values = [position for position, atom in enumerate(eqn.invars) if not refs.is_ref(atom.aval)]

    def loop(*states: Any) -> list[Any]:
        body_refs = list(args)
        for position, state in zip(values, states):
            body_refs[position], state[...] = state, args[position]

        def turn(i: Any, _: None) -> None:
            evaluate(body, [count - 1 - i if eqn.params["reverse"] else i, *body_refs], {"for": _for_loop})

        lax.fori_loop(0, count, turn, None)
        return [state[...] for state in states]

    ends = dict(zip(values, pl.run_scoped(loop, *(refs.Allocation(body.invars[1 + n].aval) for n in values))))
    return [ends.get(position, arg) for position, arg in enumerate(args)]


def with_scalar_conditions(call: Call) -> Call:
    """Give each `while_loop` under `jax.vmap` a scalar condition."""

    def unbatch(eqn: Equation, *args: Any) -> list[Any]:
        replay = lambda jaxpr, args: evaluate(jaxpr, args, rules_where(jaxpr, is_batched_while, unbatch))
        return rebuild(eqn, args, replay)

    return call.replacing(is_batched_while, unbatch)


def with_state_in_each_while(call: Call) -> Call:
    """Give a counter to each `while_loop` that carries nothing, since older JAX lowers none."""
    is_bare = lambda eqn: eqn.primitive.name == "while" and not eqn.outvars

    def loop(eqn: Equation, *args: Any) -> Any:
        if not is_bare(eqn):
            return NotImplemented
        old, rules = Loop(eqn), {"while": loop}
        tested, fixed, _, _ = old.split(args)
        test = lambda _: evaluate(old.test.jaxpr, tested, rules)[0]
        lax.while_loop(test, lambda n: (evaluate(old.body.jaxpr, fixed, rules), n + 1)[1], jnp.int32(0))
        return []

    return call.replaying({"while": loop}) if any(map(is_bare, jaxprs.equations(call.jaxpr))) else call


def with_whole_masks(call: Call) -> Call:
    """Broadcast each access's mask to the shape of its value."""

    def is_short(eqn: Equation) -> bool:
        mask = refs.decode_access(eqn, eqn.invars).mask if eqn.primitive.name.startswith("masked_") else None
        return mask is not None and mask.aval.shape != eqn.outvars[0].aval.shape

    def access(eqn: Equation, *args: Any) -> Any:
        old = refs.decode_access(eqn, args)
        mask = jnp.broadcast_to(old.mask, eqn.outvars[0].aval.shape)
        return refs.bind_access(eqn, dataclasses.replace(old, mask=mask))

    return call.replacing(is_short, access)


def without_zero_strides(call: Call) -> Call:
    """Write a load that repeats a row by a stride of 0 as the load of one row, and a broadcast."""

    def load(eqn: Equation, *args: Any) -> Any:
        access = refs.decode_access(eqn, args)
        *outer, last = access.transforms
        once = tuple(pl.ds(index.start, 1) if has_no_stride(index) else index for index in last.indices)
        return jnp.broadcast_to(refs.view(access.ref, outer)[once], eqn.outvars[0].aval.shape)

    return call.replacing(_repeats, load)


def _repeats(eqn: Equation) -> bool:
    last = refs.transforms_of(eqn)[-1:] if eqn.primitive.name == "get" else []
    return any(isinstance(t, refs.Indexer) and any(map(has_no_stride, t.indices)) for t in last)


def with_new_refs_as_scratch(call: Call, makers: frozenset[str] = refs.FILLED | refs.EMPTY) -> Call:
    """If the body makes a ref with one of `makers`, give each ref that it makes a scratch buffer instead."""
    if jaxprs.primitives_in(call.jaxpr).isdisjoint(makers):
        return call
    call = call.replaying(INLINE)  # so that each equation is at one place only
    jaxpr, count = call.jaxpr, len(call.jaxpr.invars)
    made = [eqn for eqn in jaxprs.equations(jaxpr) if eqn.primitive.name in refs.FILLED | refs.EMPTY]

    def body(*body_refs: Ref) -> None:
        buffers = dict(zip(map(id, made), body_refs[count:]))

        def make(eqn: Equation, *contents: Array) -> Ref:
            for value in contents:
                buffers[id(eqn)][...] = value
            return buffers[id(eqn)]

        ends = {"freeze": lambda eqn, ref: ref[...], "free_ref": lambda eqn, ref: []}
        evaluate(jaxpr, body_refs[:count], {**dict.fromkeys(refs.FILLED | refs.EMPTY, make), **ends})

    avals = [eqn.outvars[0].aval for eqn in made]
    scratch = [refs.Allocation(aval.update(memory_space=aval.memory_space or pltpu.VMEM)) for aval in avals]
    return call.replace(scratch=(*call.scratch, *scratch), body=body)


def dropping_outputs(call: Call, unused: frozenset[int]) -> Call:
    """Make scratch of the outputs in `unused` that are one block, so that programs need not share them."""
    edit, analysis, dropped = Refs(call), analyse(call), dict[Hashable, Any]()
    for ref in (call.first_output + result for result in sorted(unused)):
        operand, uses = call.operands[ref], uses_of(call.jaxpr, call.jaxpr.invars[ref])
        is_one_block = not analysis.placements[ref].all_axes and operand.shape == operand.ref_shape
        is_plain = all("args_tree" not in eqn.params for eqn in uses)
        if is_one_block and is_plain and analysis.is_read(ref) and ref not in call.donors:
            dropped[ref] = pltpu.VMEM(edit.outputs.pop(ref).shape, operand.dtype)
    edit.scratch = dropped | edit.scratch
    return edit.apply() if dropped and edit.outputs else call


def without_pipelines(call: Call) -> Call:
    """Expand each `emit_pipeline` into loops and DMAs, as older JAX does while tracing."""
    rules: Rules = dict.fromkeys(PIPELINES, lambda eqn, *args: evaluate(*pipeline_as_loops(eqn, args), rules))
    return call if jaxprs.primitives_in(call.jaxpr).isdisjoint(rules) else call.replaying(rules)


def emit_retyped(stand_in: StandIn, eqn: Equation, args: Sequence[Any]) -> list[Any]:
    """Apply a `pallas_call` equation with a type replaced. Its pipelines and `for` loops are expanded first."""
    return emit(stand_in.retyped_call(without_pipelines(without_for_loops(read(eqn)))), arguments(eqn, args))
