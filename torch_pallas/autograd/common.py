"""Helpers that reverse mode, forward mode and batching share."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private import derivatives, jaxprs
from torch_pallas._private.types import Equation, Jaxpr
from torch_pallas.errors import GradientError, KernelError
from torch_pallas.ir.interpret import KEEP_CUSTOM, evaluate
from torch_pallas.ir.program import Program
from torch_pallas.ir.regions import callee

T = TypeVar("T")
Flags = tuple[bool, ...]
Arrays = Sequence[Any]  # among tangents and cotangents, None stands for zero

ASK_FOR_BACKWARD = "Write its backward with `@k.backward`, or give it a `jax.custom_vjp`."


def is_inexact(array: Any) -> bool:
    """Whether `array`, or a value of this type, can have a gradient."""
    return bool(jnp.issubdtype(getattr(array, "dtype", bool), jnp.inexact))


def wide(dtype: Any) -> np.dtype:
    """The type in which gradients of `dtype` are summed."""
    return np.dtype(dtype) if np.dtype(dtype).itemsize >= 4 else np.dtype(np.float32)


def zeros(array: Any) -> Any:
    return jnp.zeros(array.shape, array.dtype)


def like(array: Any, dtype: Any = None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, dtype or array.dtype)


def pick(flags: Iterable[Any], items: Iterable[T]) -> list[T]:
    return [item for flag, item in zip(flags, items, strict=True) if flag]


def merge(flags: Sequence[Any], chosen: Iterable[Any], rest: Sequence[Any] | None = None) -> list[Any]:
    """Undo `pick`. The other places come from `rest`, or are None."""
    given = iter(chosen)
    return [next(given) if flag else None if rest is None else rest[n] for n, flag in enumerate(flags)]


def present(items: Iterable[Any]) -> Flags:
    return tuple(item is not None for item in items)


def holds(jaxpr: Jaxpr, *names: str) -> bool:
    return not jaxprs.primitives_in(jaxpr).isdisjoint(names)


def vjp(function: Callable[..., Arrays], args: Arrays, moving: Flags, used: Flags) -> Callable[..., Arrays]:
    """Return the VJP from the cotangents of the `used` results, in any float dtype, to the `moving` arguments."""
    results, pullback = jax.vjp(
        lambda *some: pick(used, function(*merge(moving, some, args))), *pick(moving, args)
    )
    return lambda *cotangents: pullback([c.astype(result.dtype) for c, result in zip(cotangents, results)])


def repeat(count: Any, step: Callable[[Any, T], T], carry: T, unroll: bool = False) -> T:
    """`fori_loop` from zero, with an int32 index even under `jax_enable_x64`."""
    if not isinstance(count, int):
        return lax.fori_loop(np.int32(0), count, step, carry)
    advance = lambda state, _: ((state[0] + 1, step(*state)), None)
    return lax.scan(advance, (np.int32(0), carry), length=count, unroll=unroll)[0][1]


def reason(error: Exception) -> str:
    text = error.summary if isinstance(error, KernelError) else str(error).strip()
    return text.partition("\n")[0] or type(error).__name__


def inlined(jaxpr: Jaxpr, chosen: Callable[[Equation], bool]) -> Callable[..., list[Any]]:
    """Return `jaxpr` as a function in which the chosen calls are replaced by their bodies."""

    def inline(eqn: Equation, *args: Any) -> Any:
        if not chosen(eqn):
            return jaxprs.bind(eqn, *args) if eqn.primitive.name in KEEP_CUSTOM else NotImplemented
        return evaluate(callee(eqn), args, rules)

    names = {eqn.primitive.name for eqn in jaxprs.equations(jaxpr) if chosen(eqn)}
    rules = dict.fromkeys([*names, *KEEP_CUSTOM], inline)
    return lambda *args: evaluate(jaxpr, args, rules)


def pruned(program: Program, function: Callable[..., Arrays], avals: Arrays) -> Program:
    """Trace `function` as a program of the same kernel, and remove its dead code."""
    traced = program.retrace(function, avals)
    return traced.replace(jaxpr=derivatives.without_dead_code(traced.jaxpr), rewrites=(), donated=())


@contextlib.contextmanager
def differentiating(program: Program, remedy: str = ASK_FOR_BACKWARD) -> Iterator[None]:
    """Turn whatever stops JAX from differentiating `program` into a `GradientError`."""
    try:
        with jaxprs.x64(program.x64):
            yield
    except GradientError:
        raise
    except Exception as error:
        location = getattr(error, "location", None) or program.location
        raise GradientError(
            f"{program.name} has no derivative: {reason(error)}", location=location, remedy=remedy
        ) from error
