"""The VJP of one primitive operation."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pallas._private import derivatives, jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.autograd.body.builder import Builder
from torch_pallas.autograd.body.nodes import Underivable
from torch_pallas.autograd.common import Arrays, Flags, like, merge, pick, present, reason, vjp, wide
from torch_pallas.autograd.padding_guard import dependents, guarded
from torch_pallas.executor import run_program
from torch_pallas.ir.program import Program

Pullback = Callable[..., Arrays]  # from the nonzero cotangents to the gradients that are needed


def pullback(
    b: Builder, eqn: Equation, args: Arrays, moving: Flags, cotangents: Arrays, guard: bool
) -> list[Any]:
    """Append the VJP of `eqn` to `b`. Return a gradient or None for each operand, in any floating dtype."""
    used, rule = present(cotangents), _RULES.get(eqn.primitive.name, _by_jax)
    variable = tuple(arg.literal is None for arg in args)
    given = pick(variable, args)

    def gradients(*arrays: Any) -> Arrays:
        values = merge(variable, arrays, [arg.literal for arg in args])
        linear, rest = rule(eqn, values, moving, used), arrays[len(given) :]
        return guarded(linear, rest) if guard else linear(*rest)

    operands = [*given, *pick(used, cotangents)]
    with jaxprs.as_equation(eqn):
        jaxpr = jaxprs.trace(gradients, list(map(like, operands)))
    linear = dependents(jaxpr, len(given))
    results = zip(jaxprs.opened(jaxpr).outvars, b.splice(jaxpr, operands))
    return merge(moving, [grad if jaxprs.is_among(v, linear) else None for v, grad in results])


def differentiable(eqn: Equation) -> Callable[..., Arrays]:
    """Return `eqn` as a function. One that JAX cannot differentiate, such as `pltpu.repeat`, becomes plain JAX."""
    function = functools.partial(jaxprs.bind, eqn)
    if derivatives.has_derivative(eqn.primitive):
        return function
    return run_program(
        Program.trace(function, [atom.aval for atom in eqn.invars]), for_cpu=False, differentiable=True
    )


def _by_jax(eqn: Equation, args: Arrays, moving: Flags, used: Flags) -> Pullback:
    function = differentiable(eqn)
    with _asking_jax():
        linear = vjp(function, args, moving, used)
    return _asking_jax()(linear)


@contextlib.contextmanager
def _asking_jax() -> Iterator[None]:
    """Turn a failure of JAX's rule for one primitive into `Underivable`. None of our code runs in this context."""
    try:
        yield
    except (NotImplementedError, TypeError, ValueError) as error:
        raise Underivable(reason(error)) from error


def _roll(eqn: Equation, args: Arrays, moving: Flags, used: Flags) -> Pullback:
    if eqn.params["stride"] is not None:
        return _by_jax(eqn, args, moving, used)
    return lambda cotangent: jaxprs.bind(eqn, cotangent, -args[1] % cotangent.shape[eqn.params["axis"]])


def _convert(eqn: Equation, args: Arrays, moving: Flags, used: Flags) -> Pullback:
    """Do not cast the cotangent down. It keeps its precision until an operation needs a narrower dtype."""
    real = all(jnp.issubdtype(atom.aval.dtype, jnp.floating) for atom in (*eqn.invars, *eqn.outvars))
    return (lambda cotangent: [cotangent]) if real else _by_jax(eqn, args, moving, used)


def _dot(eqn: Equation, args: Arrays, moving: Flags, used: Flags) -> Pullback:
    """Unlike JAX's rule, this uses no mixed-dtype matmul, sums in float32 or wider, and transposes no operand."""
    if not all(jnp.issubdtype(arg.dtype, jnp.floating) for arg in args):
        return _by_jax(eqn, args, moving, used)
    contracted, batch = eqn.params["dimension_numbers"]
    free = [[d for d in range(x.ndim) if d not in (*contracted[n], *batch[n])] for n, x in enumerate(args)]
    leading = list(range(len(batch[0])))

    def gradient(side: int, cotangent: Any) -> Any:
        other = args[1 - side]
        # A cotangent could overflow or vanish in the short range of float16 or float8.
        dtype = other.dtype if other.dtype == args[side].dtype == jnp.bfloat16 else wide(other.dtype)
        first = len(leading) + (0 if side else len(free[0]))
        paired = dict(zip(contracted[1 - side], contracted[side]))
        operands = [
            (cotangent.astype(dtype), range(first, first + len(free[1 - side])), leading, free[side]),
            (other.astype(dtype), free[1 - side], batch[1 - side], [paired[d] for d in sorted(paired)]),
        ]
        if operands[0][3] > operands[1][3]:
            operands.reverse()
        arrays, summed, batched, kept = zip(*operands)
        numbers = tuple(map(tuple, summed)), tuple(map(tuple, batched))
        result = lax.dot_general(*arrays, numbers, eqn.params["precision"], wide(dtype))
        dims = [*batch[side], *kept[0], *kept[1]]
        return jnp.transpose(result, [dims.index(dim) for dim in range(len(dims))])

    return lambda cotangent: [gradient(side, cotangent) for side in pick(moving, (0, 1))]


_RULES = {"dot_general": _dot, "convert_element_type": _convert, "roll": _roll}
