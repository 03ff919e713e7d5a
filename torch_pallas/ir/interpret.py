"""Replay a jaxpr under the current trace, with chosen primitives replaced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import lax

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation, Jaxpr, Var
from torch_pallas.errors import UnsupportedError

Rule = Callable[..., Any]
Rules = Mapping[str, Rule]
Replay = Callable[[Jaxpr, Sequence[Any]], list[Any]]


def evaluate(jaxpr: Jaxpr, args: Sequence[Any], rules: Rules | None = None) -> list[Any]:
    """Replay `jaxpr` on `args`. Refs among them may be views, such as `ref.at[0]`.

    `rules` maps a primitive's name, or `"*"` for any other, to `rule(eqn, *args)`. A rule returns the
    result (a list where the primitive has several) or `NotImplemented` to keep the equation. Rules reach
    into control flow and calls, but not into the body of a `pallas_call`. A call that holds a ruled
    primitive is inlined, and so loses a custom derivative: differentiate first.
    """
    rules = rules or {}
    inner = jaxprs.opened(jaxpr)
    env, read = environment(jaxpr, args)
    for eqn in inner.eqns:
        with jaxprs.as_equation(eqn):
            env.update(zip(eqn.outvars, _apply(eqn, [read(atom) for atom in eqn.invars], rules), strict=True))
    return [read(atom) for atom in inner.outvars]


def environment(jaxpr: Jaxpr, args: Sequence[Any]) -> tuple[dict[Var, Any], Callable[[Any], Any]]:
    """Bind `args`, with or without the constants before them. Return the table, and what reads an atom of it."""
    variables = jaxprs.parameters(jaxpr)
    values = list(args) if len(args) == len(variables) else [*jaxprs.constants(jaxpr), *args]
    env = dict(zip(variables, values, strict=True))
    return env, lambda atom: atom.val if jaxprs.is_literal(atom) else env[atom]


def _apply(eqn: Equation, args: list[Any], rules: Rules) -> list[Any]:
    name = eqn.primitive.name
    rule = rules.get(name) or rules.get("*")
    result = NotImplemented if rule is None else rule(eqn, *args)
    if result is not NotImplemented:
        return list(result) if eqn.primitive.multiple_results else [result]
    has_views = any(isinstance(arg, refs.View) for arg in args)
    if name in HIGHER_ORDER and (has_views or _refs_changed(eqn, args) or _holds_ruled(eqn, rules)):
        return HIGHER_ORDER[name](eqn, args, lambda inner, values: evaluate(inner, values, rules))
    if not has_views:
        return jaxprs.bind(eqn, *args)
    result = refs.bind_on_views(eqn, args)
    if result is NotImplemented:
        raise UnsupportedError(
            f"This kernel needs a repair that cannot be applied to its `{name}` operation.",
            location=jaxprs.location_of(eqn),
        )
    return result


def _refs_changed(eqn: Equation, args: list[Any]) -> bool:
    return any(
        refs.is_ref(atom.aval) and jaxprs.aval_of(arg) != atom.aval for atom, arg in zip(eqn.invars, args)
    )


def _holds_ruled(eqn: Equation, rules: Rules) -> bool:
    return "*" in rules or any(jaxprs.primitives_in(inner) & set(rules) for inner in jaxprs.subjaxprs(eqn))


def _call(eqn: Equation, args: list[Any], replay: Replay) -> list[Any]:
    return replay(jaxprs.callee(eqn), args)


def _cond(eqn: Equation, args: list[Any], replay: Replay) -> list[Any]:
    index, *operands = args
    branches = [lambda branch=branch: replay(branch, operands) for branch in eqn.params["branches"]]
    platforms = eqn.params.get("branches_platforms")
    if platforms is not None:
        named = {name: branch for names, branch in zip(platforms, branches) for name in names or ["default"]}
        return lax.platform_dependent(**named)
    if len(branches) == 2:
        return lax.cond(index != 0, branches[1], branches[0])
    return lax.switch(index, branches)


def _scan(eqn: Equation, args: list[Any], replay: Replay) -> list[Any]:
    fixed, carried = jaxprs.scan_counts(eqn)

    def step(carry: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = replay(eqn.params["jaxpr"], [*args[:fixed], *carry, *inputs])
        return results[:carried], results[carried:]

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, outputs = lax.scan(step, args[fixed : fixed + carried], args[fixed + carried :], **options)
    return [*carry, *outputs]


def _while(eqn: Equation, args: list[Any], replay: Replay) -> list[Any]:
    tests, steps = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    return lax.while_loop(
        lambda carry: replay(eqn.params["cond_jaxpr"], [*args[:tests], *carry])[0],
        lambda carry: replay(eqn.params["body_jaxpr"], [*args[tests : tests + steps], *carry]),
        args[tests + steps :],
    )


def _run_scoped(eqn: Equation, args: list[Any], replay: Replay) -> list[Any]:
    return refs.run_scoped(eqn, lambda *scoped: replay(eqn.params["jaxpr"], [*args, *scoped]))


def _shard_map(eqn: Equation, args: list[Any], replay: Replay) -> list[Any]:
    params = eqn.params
    mapped = jax.shard_map(
        lambda *shards: tuple(replay(params["jaxpr"], shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params.get("newly_manual_axes") or params["manual_axes"],
        check_vma=False,
    )
    return list(mapped(*args))


CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})
CALLS = CUSTOM_CALLS | {"jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"}
# Rules that keep a call with a custom derivative from being inlined.
KEEP_CUSTOM: Rules = dict.fromkeys(CUSTOM_CALLS, jaxprs.bind)

# How to rebuild each primitive that holds jaxprs, given a way to replay them.
HIGHER_ORDER: dict[str, Callable[[Equation, list[Any], Replay], list[Any]]] = {
    **dict.fromkeys(CALLS, _call),
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "run_scoped": _run_scoped,
    "shard_map": _shard_map,
}
