"""Replay a jaxpr under the current trace, with chosen primitives replaced."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Atom, Equation, Jaxpr, Var
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir import regions
from torch_pallas.ir.regions import Kind

Override = Callable[..., Any]
Rules = Mapping[str, Override]

# Rules that keep a call with a custom derivative from being inlined.
KEEP_CUSTOM: Rules = dict.fromkeys((*regions.CUSTOM_CALLS, "linear_call"), jaxprs.bind)
# Rules that change nothing, and so only inline every call.
INLINE: Rules = {"*": lambda *_: NotImplemented}


def evaluate(jaxpr: Jaxpr, args: Sequence[Any], rules: Rules | None = None) -> list[Any]:
    """Replay `jaxpr` on `args`. Refs among them may be views, such as `ref.at[0]`.

    `rules` maps a primitive's name, or `"*"` for any other, to `rule(eqn, *args)`. A rule returns the
    list of results, or the only result, or `NotImplemented` to keep the equation. Rules reach
    into control flow and calls, but not into the body of a `pallas_call`. A call that holds a ruled
    primitive is inlined, and so loses a custom derivative: differentiate first.
    """
    rules = rules or {}
    env, read = environment(jaxpr, args)
    for eqn in jaxpr.eqns:
        with jaxprs.as_equation(eqn):
            env.update(zip(eqn.outvars, _apply(eqn, [read(atom) for atom in eqn.invars], rules), strict=True))
    return [read(atom) for atom in jaxprs.opened(jaxpr).outvars]


def lifted(jaxpr: Jaxpr, rank: int) -> Callable[..., Any]:
    """Return a jaxpr of scalars as a function of arrays of one shape."""
    return functools.reduce(lambda f, _: jax.vmap(f), range(rank), lambda *args: evaluate(jaxpr, args))


def rules_where(jaxpr: Jaxpr, applies: Callable[[Equation], object], rule: Override) -> Rules:
    """Return the rules that apply `rule` to the equations for which `applies` holds. Empty if there are none."""
    names = (eqn.primitive.name for eqn in jaxprs.equations(jaxpr) if applies(eqn))
    return dict.fromkeys(names, lambda eqn, *args: rule(eqn, *args) if applies(eqn) else NotImplemented)


def environment(jaxpr: Jaxpr, args: Sequence[Any]) -> tuple[dict[Var, Any], Callable[[Atom], Any]]:
    """Bind the jaxpr's variables to `args`, which may start with its constants. Also return a reader of atoms."""
    variables = jaxprs.parameters(jaxpr)
    values = list(args) if len(args) == len(variables) else [*jaxprs.constants(jaxpr), *args]
    env = dict(zip(variables, values, strict=True))
    return env, lambda atom: atom.val if jaxprs.is_literal(atom) else env[atom]


def _apply(eqn: Equation, args: list[Any], rules: Rules) -> list[Any]:
    name = eqn.primitive.name
    rule = rules.get(name) or rules.get("*")
    result = NotImplemented if rule is None else rule(eqn, *args)
    if result is not NotImplemented:
        return list(result) if eqn.primitive.multiple_results or isinstance(result, list) else [result]
    has_views = any(isinstance(arg, refs.View) for arg in args)
    if name in regions.TRANSPARENT:
        opens = has_views or "*" in rules or _refs_changed(eqn, args) or _holds_ruled(eqn, rules)
    else:
        opens = name not in regions.KERNELS and "pallas_call" in rules and regions.holds(eqn, {"pallas_call"})
        if opens and regions.kind_of(eqn) is not Kind.WRAPPER:
            raise hidden_kernel(eqn)
    if opens:
        return regions.rebuild(eqn, args, lambda inner, values: evaluate(inner, values, rules))
    if not has_views:
        return jaxprs.bind(eqn, *args)
    result = refs.bind_on_views(eqn, args)
    if result is NotImplemented:
        raise UnsupportedError(
            f"This kernel needs a repair that cannot be applied to its `{name}` operation.",
            location=jaxprs.location_of(eqn),
        )
    return result


def hidden_kernel(eqn: Equation) -> UnsupportedError:
    """The error for a kernel inside a primitive that is not in `regions.CONSTRUCTS`."""
    return UnsupportedError(
        f"A kernel inside JAX's `{eqn.primitive.name}` cannot be checked or repaired, so a chip might compute "
        "something else.",
        location=jaxprs.location_of(eqn),
        remedy="Call the kernel outside it. jit, loops, branches, remat and custom_jvp, _vjp and _vmap are fine.",
    )


def _refs_changed(eqn: Equation, args: list[Any]) -> bool:
    return any(
        refs.is_ref(atom.aval) and jaxprs.aval_of(arg) != atom.aval for atom, arg in zip(eqn.invars, args)
    )


def _holds_ruled(eqn: Equation, rules: Rules) -> bool:
    return bool(rules) and regions.holds(eqn, set(rules))
