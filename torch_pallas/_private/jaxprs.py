"""Jaxprs and their equations, the same on every JAX version."""

import contextlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax._src import config, core, source_info_util
from jax.extend.core import ClosedJaxpr

from torch_pallas.errors import Location

Jaxpr = Any  # open or closed: newer JAX has one class for both
Equation = Any
Var = Any

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# These take the values that their body closes over as operands, and allocate its parameters themselves.
_SCOPES = {"run_scoped", "core_map"}


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants(jaxpr: Jaxpr) -> list[Any]:
    return list(getattr(jaxpr, "consts", ()))


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not is_literal(atom)]


def used_by(eqns: Iterable[Equation], results: Iterable[Any] = ()) -> set[Var]:
    """Return the variables among the operands of `eqns` and among `results`."""
    return set(variables([*(atom for eqn in eqns for atom in eqn.invars), *results]))


def parameters(jaxpr: Jaxpr) -> list[Var]:
    """Return the variables of the constants, and then those of the inputs."""
    return [*opened(jaxpr).constvars, *opened(jaxpr).invars]


def part(inputs: Iterable[Var], eqns: Iterable[Equation], results: Iterable[Any]) -> Jaxpr:
    """Return some equations of a jaxpr as a jaxpr of their own, to be replayed."""
    return types.SimpleNamespace(constvars=[], invars=list(inputs), eqns=list(eqns), outvars=list(results))


def aval_of(value: Any) -> Any:
    return jax.typeof(value)


def trace(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Jaxpr:
    """Trace a function from flat arrays to a flat list of arrays."""
    return jax.make_jaxpr(lambda *args: list(function(*args)))(*avals)


def subjaxprs(eqn: Equation) -> list[Jaxpr]:
    return list(core.jaxprs_in_params(eqn.params))


def callee(eqn: Equation) -> Jaxpr:
    """Return the function that a call, with or without a custom rule, applies."""
    return next(eqn.params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in eqn.params)


def equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Yield every equation, nested ones too."""
    for eqn in opened(jaxpr).eqns:
        yield eqn
        for inner in subjaxprs(eqn):
            yield from equations(inner)


def primitives_in(jaxpr: Jaxpr) -> set[str]:
    return {eqn.primitive.name for eqn in equations(jaxpr)}


def scan_counts(eqn: Equation) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in eqn.params:
        fixed, carried, _ = eqn.params["ft_in"].unpack()
        return len(fixed), len(carried)
    return eqn.params["num_consts"], eqn.params["num_carry"]


def bindings(eqn: Equation) -> list[tuple[Jaxpr, dict[Var, Any]]]:
    """Return each inner jaxpr of `eqn`, with the operand of `eqn` that each of its variables starts as."""
    name, params, operands = eqn.primitive.name, eqn.params, eqn.invars
    if name == "while":
        tests, steps = params["cond_nconsts"], params["body_nconsts"]
        test, step = opened(params["cond_jaxpr"]), opened(params["body_jaxpr"])
        return [
            (test, dict(zip(test.invars, [*operands[:tests], *operands[tests + steps :]]))),
            (step, dict(zip(step.invars, operands[tests:]))),
        ]
    if name == "cond":
        operands = operands[1:]
    if name == "pallas_call":
        operands = operands[params["grid_mapping"].num_dynamic_grid_bounds :]
    inner = [opened(jaxpr) for jaxpr in subjaxprs(eqn)]
    if name in _SCOPES:
        return [(jaxpr, dict(zip(parameters(jaxpr), operands))) for jaxpr in inner]
    return [(jaxpr, dict(zip(jaxpr.invars, operands))) for jaxpr in inner]


def bind(eqn: Equation, *args: Any, **changed: Any) -> list[Any]:
    """Apply the equation's primitive to `args`, with the parameters in `changed` replaced."""
    found = eqn.primitive.get_bind_params({**eqn.params, **changed})
    functions, params = found if isinstance(found, tuple) else ((), found)
    result = eqn.primitive.bind(*functions, *args, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


@contextlib.contextmanager
def as_equation(eqn: Equation) -> Iterator[None]:
    """Give whatever is traced in this context the source line and name scope of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
        yield


def x64(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Turn 64-bit types on or off for this thread."""
    return config.enable_x64(enabled)


def x64_enabled() -> bool:
    return bool(config.enable_x64.value)


def is_user_file(file: str) -> bool:
    return not file.startswith(_PACKAGE) and source_info_util.is_user_filename(file)


def location_of(eqn: Equation) -> Location | None:
    """Return the innermost line of the user's code that led to `eqn`."""
    for frame in source_info_util.user_frames(eqn.source_info.traceback):
        if is_user_file(frame.file_name):
            return Location(frame.file_name, frame.start_line)
    return None


def caller_location(skipped: tuple[str, ...] = ()) -> Location | None:
    """Return the innermost line of the user's code on the stack, outside the folders in `skipped`."""
    frame: Any = sys._getframe()
    while frame is not None:
        file = frame.f_code.co_filename
        if is_user_file(file) and not file.startswith(skipped):
            return Location(file, frame.f_lineno)
        frame = frame.f_back
    return None


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | ClosedJaxpr)


def matmul_precision(precision: str | None) -> contextlib.AbstractContextManager[Any]:
    return config.default_matmul_precision(precision)
