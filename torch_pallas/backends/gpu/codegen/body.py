"""Translate a jaxpr, equation by equation."""

import math
from collections.abc import Sequence
from typing import Any

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Equation, Jaxpr, Var
from torch_pallas.backends.gpu.codegen import (
    accesses,
    arrays,
    dots,
    elementwise,
    flow,
    gathers,
    hints,
    keys,
    reductions,
    shapes,
    tiles,
)
from torch_pallas.backends.gpu.codegen.unit import Emitter, unit
from torch_pallas.backends.gpu.ttir import ops, text
from torch_pallas.ir import effects
from torch_pallas.ir.record import describe
from torch_pallas.ir.regions import CONTROL_FLOW
from torch_pallas.rewrites.registry import decomposition_for

_RULES: dict[str, Emitter] = {
    name: rule
    for family in (accesses, dots, elementwise, flow, gathers, hints, keys, reductions, shapes)
    for name, rule in family.RULES.items()
}
_PART_OF_A_VALUE = (
    *("slice", "dynamic_slice", "dynamic_update_slice"),
    *("concatenate", "pad", "rev", "roll", "gather"),
)
_MOST_CONSTANTS = 1024


def run(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    inner = jaxprs.opened(jaxpr)
    variables = [*inner.constvars, *inner.invars]
    constants = (
        [] if len(args) == len(variables) else map(_constant, jaxprs.constants(jaxpr), inner.constvars)
    )
    env = dict(zip(variables, [*constants, *args], strict=True))
    run_equations(needed(inner.eqns, inner.outvars), env)
    return [_read(env, atom) for atom in inner.outvars]


def needed(
    eqns: Sequence[Equation], results: Sequence[Any] = (), wanted: Sequence[Equation] | None = None
) -> list[Equation]:
    """The equations that `results` and those in `wanted` rest on. By default, all with effects are wanted."""
    kept = effects.needed(eqns, results, _acts if wanted is None else wanted.__contains__)
    unit().used.update(jaxprs.used_by(kept, results))
    return kept


def _acts(eqn: Equation) -> bool:
    if eqn.primitive.name in refs.READS:
        return False
    return bool(eqn.effects) or not eqn.outvars or any(refs.is_ref(atom.aval) for atom in eqn.invars)


def run_equations(eqns: Sequence[Equation], env: dict[Var, Any]) -> None:
    for eqn in eqns:
        with ops.located(jaxprs.location_of(eqn)):
            env.update(zip(eqn.outvars, _apply(eqn, [_read(env, atom) for atom in eqn.invars]), strict=True))


def _read(env: dict[Var, Any], atom: Any) -> Any:
    return _constant(atom.val, atom) if jaxprs.is_literal(atom) else env[atom]


def _constant(value: Any, atom: Any) -> Any:
    _require_type(atom.aval)
    if math.prod(atom.aval.shape) > _MOST_CONSTANTS:
        raise unit().refusal(f"it holds a constant {describe(atom.aval)}", "Pass the array as an input.")
    return arrays.literal(value, atom.aval)


def _require_type(aval: Any) -> None:
    if not hasattr(aval, "dtype") or not text.has_type(arrays.dtype_of(aval)):
        raise unit().refusal(f"Triton has no type for a value of {aval.str_short()}")


def _apply(eqn: Equation, args: list[Any]) -> list[Any]:
    name, current = eqn.primitive.name, unit()
    for var in eqn.outvars:
        if not refs.is_ref(var.aval):
            _require_type(var.aval)
        if (
            var in current.used
            and tiles.padded(var.aval.shape) != tuple(var.aval.shape)
            and name not in CONTROL_FLOW
        ):
            current.note(
                "padded values to powers of two, and masked the padding",
                f"Triton has no tensor of {describe(var.aval)}",
            )
    if name in _PART_OF_A_VALUE or name.startswith("scatter"):
        current.note(f"turned `{name}` on a value into indexing", "Triton has no such operation")
    result = _RULES[name](eqn, *args) if name in _RULES else NotImplemented
    if result is not NotImplemented:
        return list(result) if eqn.primitive.multiple_results else [result]
    if (plain := jaxprs.in_plain_operations(eqn)) is not None:
        return run(plain, args)
    if (decomposition := decomposition_for(eqn, current.target)) is None:
        raise current.refusal(f"Triton has nothing for its `{name}` operation")
    if name not in ("argmax", "argmin"):
        current.note(f"wrote `{name}` with simpler operations", "Triton has no such operation")
    return current.apply(decomposition, *args)
