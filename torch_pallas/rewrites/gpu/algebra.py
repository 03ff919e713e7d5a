"""Triangular matrices, one row or column at a time, and reductions with a function of the user's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.jaxprs import Equation
from torch_pallas.ir.interpret import evaluate


def _picked(x: Any, index: Any, axis: int) -> Any:
    return lax.dynamic_slice_in_dim(x, index, 1, x.ndim + axis)


def _triangular_solve(eqn: Equation, a: Any, b: Any) -> Any:
    params, size = eqn.params, a.shape[-1]
    flipped = params["transpose_a"] == params["left_side"]
    a, b = a.mT if flipped else a, b if params["left_side"] else b.mT
    lower, rows = params["lower"] != flipped, jnp.arange(size, dtype=np.int32)[:, None]

    def eliminate(turn: Any, x: Any) -> Any:
        at = turn if lower else size - 1 - turn
        column, solved = _picked(a, at, -1), _picked(x, at, -2)
        solved = solved if params["unit_diagonal"] else solved / _picked(column, at, -2)
        later = rows > at if lower else rows < at
        return jnp.where(rows == at, solved, jnp.where(later, x - column * solved, x))

    x = lax.fori_loop(np.int32(0), np.int32(size), eliminate, b)
    return x if params["left_side"] else x.mT


def _cholesky(eqn: Equation, a: Any) -> Any:
    columns = jnp.arange(a.shape[-1], dtype=np.int32)

    def eliminate(at: Any, a: Any) -> Any:
        column = _picked(a, at, -1)
        column = column / jnp.sqrt(_picked(column, at, -2))
        return jnp.where(columns == at, column, jnp.where(columns > at, a - column * column.mT, a))

    factor = jnp.tril(lax.fori_loop(np.int32(0), np.int32(a.shape[-1]), eliminate, a))
    return jnp.where(jnp.isnan(factor).any((-2, -1), keepdims=True), np.nan, factor)


def _reduce(eqn: Equation, *args: Any) -> list[Any]:
    """Combine neighbours until one is left, so that the elements keep their order."""
    count, shape, axes = len(eqn.outvars), eqn.outvars[0].aval.shape, sorted(eqn.params["dimensions"])
    combine = lambda *scalars: evaluate(eqn.params["jaxpr"], scalars)
    combine = functools.reduce(lambda inner, _: jax.vmap(inner), range(len(shape) + 1), combine)
    rows = [jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *shape) for x in args[:count]]
    starts = [jnp.full((1, *shape), start) for start in args[count : 2 * count]]
    while len(rows[0]) > 1:
        even = len(rows[0]) // 2 * 2
        paired = combine(*(x[first:even:2] for first in (0, 1) for x in rows))
        rows = [jnp.concatenate([pairs, x[even:]]) for pairs, x in zip(paired, rows)]
    return [x[0] for x in (combine(*starts, *rows) if len(rows[0]) else starts)]


EXPANSIONS: dict[str, Callable[..., Any]] = {
    "triangular_solve": _triangular_solve,
    "cholesky": _cholesky,
    "reduce": _reduce,
}
