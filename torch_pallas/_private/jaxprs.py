"""Jaxprs and their equations, the same on every JAX version."""

import contextlib
import os
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np
from jax._src import config, core, source_info_util
from jax.extend.core import ClosedJaxpr

from torch_pallas._private.types import Atom, Aval, Equation, Jaxpr, Literal, OpenJaxpr, Var
from torch_pallas.errors import Location

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def opened(jaxpr: Jaxpr) -> OpenJaxpr:
    return _untyped(getattr(jaxpr, "jaxpr", jaxpr))


def constants(jaxpr: Jaxpr) -> list[Any]:
    return list(getattr(jaxpr, "consts", ()))


def is_literal(atom: object) -> TypeGuard[Literal]:
    return isinstance(atom, core.Literal)


def literal(number: int | np.integer | np.ndarray) -> Literal:
    value = np.asarray(number, np.int64 if isinstance(number, int) else None)
    return core.Literal(value, core.ShapedArray(value.shape, value.dtype))


def is_key(dtype: Any) -> bool:
    """Whether this is the dtype of a random key."""
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if not is_literal(atom)]


def used_by(eqns: Iterable[Equation], results: Iterable[Atom] = ()) -> set[Var]:
    """Return the variables among the operands of `eqns` and among `results`."""
    return set(variables([*(atom for eqn in eqns for atom in eqn.invars), *results]))


def is_among(atom: Atom, variables: Container[Var]) -> bool:
    """As `atom in variables`, which fails for a literal, since that has no hash."""
    return not is_literal(atom) and atom in variables


def users(eqns: Iterable[Equation], var: Var) -> list[Equation]:
    return [eqn for eqn in eqns if var in eqn.invars]


def makers(eqns: Iterable[Equation]) -> dict[Atom, Equation]:
    return {var: eqn for eqn in eqns for var in eqn.outvars}


def parameters(jaxpr: Jaxpr) -> list[Var]:
    """Return the variables of the constants, and then those of the inputs."""
    return [*opened(jaxpr).constvars, *opened(jaxpr).invars]


def part(inputs: Iterable[Var], eqns: Iterable[Equation], results: Iterable[Atom]) -> OpenJaxpr:
    """Return some equations of a jaxpr as a jaxpr of their own, to be replayed."""
    return types.SimpleNamespace(constvars=[], invars=list(inputs), eqns=list(eqns), outvars=list(results))


def aval_of(value: object) -> Aval:
    return jax.typeof(value)


def trace(function: Callable[..., Sequence[Any]], avals: Sequence[Any]) -> Jaxpr:
    """Trace a function from flat arrays to a flat list of arrays."""
    return jax.make_jaxpr(lambda *args: list(function(*args)))(*avals)


def subjaxprs(eqn: Equation) -> list[OpenJaxpr]:
    return list(core.jaxprs_in_params(eqn.params))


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


def in_plain_operations(eqn: Equation) -> Jaxpr | None:
    """Return the jaxpr that JAX puts in place of a high-level operation on arrays, or None for any other."""
    avals = [atom.aval for atom in (*eqn.invars, *eqn.outvars)]
    if eqn.primitive.name != "call_hi_primitive" or not all(type(a) is core.ShapedArray for a in avals):
        return None
    with as_equation(eqn):
        return trace(
            lambda *args: _untyped(eqn).primitive.to_lojax(*args, **eqn.params), avals[: len(eqn.invars)]
        )


def faults_of(jaxpr: Jaxpr) -> list[str]:
    """Return each use of a variable that is not defined there, at any depth."""
    defined, faults = set(parameters(jaxpr)), []
    for eqn in jaxpr.eqns:
        faults += [f"`{eqn.primitive.name}` uses a value from elsewhere" for _ in used_by([eqn]) - defined]
        faults += [fault for inner in subjaxprs(eqn) for fault in faults_of(inner)]
        defined.update(eqn.outvars)
    return faults


def _untyped(part: object) -> Any:
    """For the members that differ between versions, or that only this package may use."""
    return part


def bind(eqn: Equation, *args: Any, **changed: Any) -> list[Any]:
    """Apply the equation's primitive to `args`, with the parameters in `changed` replaced."""
    primitive = _untyped(eqn.primitive)
    bound = primitive.get_bind_params({**eqn.params, **changed})
    functions, params = bound if isinstance(bound, tuple) else ((), bound)
    result = primitive.bind(*functions, *args, **params)
    return list(result) if eqn.primitive.multiple_results else [result]


@contextlib.contextmanager
def as_equation(eqn: Equation) -> Iterator[None]:
    """Give whatever is traced in this context the source line and name scope of `eqn`."""
    source = _untyped(eqn).source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        yield


def scopes_of(eqn: Equation) -> str:
    """Return the names of the `jax.named_scope`s that the equation was traced in."""
    return str(_untyped(eqn).source_info.name_stack)


def x64(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Turn 64-bit types on or off for this thread."""
    return config.enable_x64(enabled)


def whole_tracebacks() -> contextlib.AbstractContextManager[Any]:
    """A context in which JAX leaves its own frames in tracebacks, so that we can inspect them."""
    return config.traceback_filtering("off")


def x64_enabled() -> bool:
    return bool(config.enable_x64.value)


def is_user_file(file: str) -> bool:
    return not file.startswith(_PACKAGE) and source_info_util.is_user_filename(file)


def location_of(eqn: Equation) -> Location | None:
    """Return the innermost line of the user's code that led to `eqn`."""
    for frame in source_info_util.user_frames(_untyped(eqn).source_info.traceback):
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
