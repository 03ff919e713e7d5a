"""Keep padding out of gradients.

Padding may hold NaN, and its cotangent is zero. In a guarded VJP the product of the two is zero too.
Nothing changes where all values are finite, so the result can be differentiated again.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation, Jaxpr, Var
from torch_pallas.autograd.common import Arrays, is_inexact
from torch_pallas.ir.interpret import KEEP_CUSTOM, Rules, evaluate


def guarded(pullback: Callable[..., Arrays], cotangents: Arrays) -> list[Any]:
    """Return `pullback(*cotangents)`, where `pullback` is linear, with zero times anything taken as zero."""
    jaxpr = jaxprs.trace(pullback, [jaxprs.aval_of(cotangent) for cotangent in cotangents])
    inner = jaxprs.opened(jaxpr)
    residuals = {*inner.constvars, *(var for eqn in inner.eqns for var in eqn.outvars)} - dependents(jaxpr)

    def sides(eqn: Equation) -> list[int]:
        """Return the positions of the operands that depend on a cotangent. The other may be a residual with NaNs."""
        literal = any(map(jaxprs.is_literal, eqn.invars))
        if literal or not is_inexact(eqn.outvars[0].aval):
            return []
        return [side for side, atom in enumerate(eqn.invars) if atom not in residuals]

    def product(eqn: Equation, *args: Any) -> Any:
        (result,) = jaxprs.bind(eqn, *args)
        for side in sides(eqn):
            if side == 0 or eqn.primitive.name == "mul":
                zero = jnp.broadcast_to(args[side], result.shape) == 0
                result = jnp.where(zero & (result != result), jnp.zeros_like(result), result)
        return result

    def dot(eqn: Equation, *args: Any) -> Any:
        operands = list(args)
        for side in sides(eqn):
            operands[1 - side] = _without_idle_rows(eqn, side, args[side], args[1 - side])
        return jaxprs.bind(eqn, *operands)[0]

    def mixing(filler: int, eqn: Equation, *args: Any) -> Any:
        """A convolution or a solve mixes all elements, so replace every non-finite residual with `filler`."""
        operands = list(args)
        for other in (1 - side for side in sides(eqn)):
            operands[other] = jnp.where(jnp.isfinite(args[other]), args[other], filler)
        return jaxprs.bind(eqn, *operands)[0]

    rules: Rules = {
        "mul": product,
        "div": product,
        "dot_general": dot,
        "conv_general_dilated": functools.partial(mixing, 0),
        "triangular_solve": functools.partial(mixing, 1),
    }
    return evaluate(jaxpr, cotangents, {**rules, **KEEP_CUSTOM})


def dependents(jaxpr: Jaxpr, first: int = 0) -> set[Var]:
    """The top-level variables that are computed from the inputs, from number `first` on."""
    reached = set(jaxprs.opened(jaxpr).invars[first:])
    for eqn in jaxprs.opened(jaxpr).eqns:
        if reached.intersection(jaxprs.variables(eqn.invars)):
            reached.update(eqn.outvars)
    return reached


def _without_idle_rows(eqn: Equation, side: int, cotangent: Any, other: Any) -> Any:
    """Zero the non-finite elements of `other` that the matmul multiplies only by zero cotangents."""
    contracted, batch = eqn.params["dimension_numbers"]
    pairs = sorted(zip([*contracted[side], *batch[side]], [*contracted[1 - side], *batch[1 - side]]))
    free = tuple(dim for dim in range(cotangent.ndim) if dim not in dict(pairs))
    size = jnp.abs(cotangent.astype(jnp.promote_types(cotangent.dtype, jnp.float32))).max(free, initial=0)
    dims = [dim for _, dim in pairs]
    size = jnp.transpose(size, sorted(range(len(dims)), key=dims.__getitem__))
    idle = lax.broadcast_in_dim(size, other.shape, sorted(dims)) == 0
    return jnp.where(idle & (other - other != 0), jnp.zeros_like(other), other)
