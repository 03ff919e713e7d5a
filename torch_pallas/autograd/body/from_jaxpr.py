"""Translate a jaxpr into the SSA form."""

from collections.abc import Callable, Sequence
from typing import Any

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Equation, Jaxpr
from torch_pallas.autograd.body import accesses, loops
from torch_pallas.autograd.body.builder import Builder
from torch_pallas.autograd.body.nodes import Op, SsaValue, Underivable
from torch_pallas.autograd.common import holds
from torch_pallas.ir.regions import CALLS, CUSTOM_CALLS, callee

_GRID = ("program_id", "num_programs")
# These only order local DMAs, which are translated as synchronous.
_IGNORED = ("dma_wait", "semaphore_wait", "delay")


def builder(ids: Sequence[SsaValue] = (), sizes: Sequence[SsaValue] = ()) -> Builder:
    """Return an empty builder, in which `program_id` gives `ids` and `num_programs` gives `sizes`."""
    rules: dict[str, Callable[..., Sequence[Any]]] = {
        **_RULES,
        "program_id": lambda b, eqn: [ids[eqn.params["axis"]]],
        "num_programs": lambda b, eqn: [sizes[eqn.params["axis"]]],
    }

    def read(b: Builder, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        inner, variables = jaxprs.opened(jaxpr), jaxprs.parameters(jaxpr)
        if len(args) < len(variables):
            args = [*(b.literal(c, v.aval) for c, v in zip(jaxprs.constants(jaxpr), variables)), *args]
        env = dict(zip(variables, args, strict=True))
        value = lambda atom: b.literal(atom.val, atom.aval) if jaxprs.is_literal(atom) else env[atom]
        outer = b.source
        for eqn in inner.eqns:
            b.source = eqn if outer is None or jaxprs.location_of(eqn) else outer
            rule = rules.get(eqn.primitive.name, _first_order)
            env.update(zip(eqn.outvars, rule(b, eqn, *map(value, eqn.invars)), strict=True))
        return [value(atom) for atom in inner.outvars]

    return Builder(read)


def _first_order(b: Builder, eqn: Equation, *args: SsaValue) -> list[SsaValue]:
    name = eqn.primitive.name
    if accesses.touches_refs(eqn) or any(refs.is_ref(var.aval) for var in eqn.outvars):
        raise Underivable(f"it applies `{name}` to a ref")
    if any(holds(inner, *_GRID) for inner in jaxprs.subjaxprs(eqn)):
        raise Underivable(f"it asks for `program_id` inside `{name}`")
    # The effect of `axis_index` only records which mesh axis it needs.
    acts = name.startswith("prng_") or bool(eqn.effects) and name != "axis_index"
    if acts and not name.startswith(("prng_", "debug_", "check")):
        raise Underivable(f"`{name}` has a side effect")
    outs = [SsaValue.like(var.aval) for var in eqn.outvars]
    b.ops.append(Op("effect" if acts else "pure", args, outs, eqn=eqn))
    return outs


def _cond(b: Builder, eqn: Equation, index: SsaValue, *args: Any) -> list[SsaValue]:
    return b.cond(index, [lambda branch=branch: b.splice(branch, args) for branch in eqn.params["branches"]])


def _run_scoped(b: Builder, eqn: Equation, *args: Any) -> list[SsaValue]:
    scoped = [accesses.ref_of(var.aval) for var in refs.allocated_by(eqn)]
    b.ops.extend(Op("alloc", ref=ref) for ref in scoped if accesses.is_data(ref))
    return b.splice(eqn.params["jaxpr"], [*args, *scoped])


_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    **dict.fromkeys(CALLS - CUSTOM_CALLS, lambda b, eqn, *args: b.splice(callee(eqn), args)),
    **dict.fromkeys(refs.ACCESSES, accesses.access),
    **dict.fromkeys(_IGNORED, lambda *_: []),
    "dma_start": accesses.copy,
    "semaphore_signal": accesses.signal,
    "cond": _cond,
    "scan": loops.scan,
    "while": loops.while_,
    "run_scoped": _run_scoped,
}
