"""Triangular solves and factorizations."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.regions import rebuild
from torch_pallas.rewrites.rules import Decompositions
from torch_pallas.rewrites.values import Site

RULES = Decompositions()


def _picked(x: Array, index: Array, axis: int) -> Any:
    return lax.dynamic_slice_in_dim(x, index, 1, x.ndim + axis)


def _from_the_left(site: Site, a: Array, b: Array) -> tuple[Array, Array, bool]:
    """Write the system as `a @ x = b`, and say whether `a` is lower triangular."""
    flipped = site.params["transpose_a"] == site.params["left_side"]
    return a.mT if flipped else a, b if site.params["left_side"] else b.mT, site.params["lower"] != flipped


def _suits_tensor_cores(site: Site) -> bool:
    a, b = (atom.aval for atom in site.eqn.invars)
    return site.chip.target.family == "gpu" and a.dtype == np.float32 and min(b.shape[-2:]) >= 16


@RULES.of("triangular_solve", "by products", _suits_tensor_cores)
def _solve_by_products(site: Site, a: Array, b: Array) -> Any:
    """Invert the diagonal blocks, doubling their size in each turn. One step of refinement wins back the accuracy."""
    (a, b, lower), size = _from_the_left(site, a, b), a.shape[-1]
    rows, columns = (lax.broadcasted_iota(np.int32, (size, size), axis) for axis in (0, 1))
    product = functools.partial(jnp.matmul, precision=lax.DotAlgorithmPreset.TF32_TF32_F32_X3)
    diagonal = jnp.ones_like(a) if site.params["unit_diagonal"] else a
    a = jnp.where(rows == columns, diagonal, jnp.where(rows > columns if lower else rows < columns, a, 0))

    def doubled(level: Any, inverse: Array) -> Any:
        corners = jnp.where((rows ^ columns) >> level == 1, a, 0)
        return inverse - product(inverse, product(corners, inverse))

    inverse = jnp.where(rows == columns, 1 / diagonal, 0)
    inverse = lax.fori_loop(np.int32(0), np.int32((size - 1).bit_length()), doubled, inverse)
    x = product(inverse, b)
    x += product(inverse, b - product(a, x))
    return x if site.params["left_side"] else x.mT


@RULES.of("triangular_solve", "by elimination, a row at a time")
def _triangular_solve(site: Site, a: Array, b: Array) -> Any:
    params, size = site.params, a.shape[-1]
    (a, b, lower), rows = _from_the_left(site, a, b), jnp.arange(size, dtype=np.int32)[:, None]

    def eliminate(turn: Any, x: Array) -> Any:
        at = turn if lower else size - 1 - turn
        column, solved = _picked(a, at, -1), _picked(x, at, -2)
        solved = solved if params["unit_diagonal"] else solved / _picked(column, at, -2)
        later = rows > at if lower else rows < at
        return jnp.where(rows == at, solved, jnp.where(later, x - column * solved, x))

    x = lax.fori_loop(np.int32(0), np.int32(size), eliminate, b)
    return x if params["left_side"] else x.mT


@RULES.of("cholesky", "by elimination, a row at a time")
def _cholesky(site: Site, a: Array) -> Any:
    columns = jnp.arange(a.shape[-1], dtype=np.int32)

    def eliminate(at: Any, a: Array) -> Any:
        column = _picked(a, at, -1)
        column = column / jnp.sqrt(_picked(column, at, -2))
        return jnp.where(columns == at, column, jnp.where(columns > at, a - column * column.mT, a))

    factor = jnp.tril(lax.fori_loop(np.int32(0), np.int32(a.shape[-1]), eliminate, a))
    return jnp.where(jnp.isnan(factor).any((-2, -1), keepdims=True), np.nan, factor)


@RULES.of("lu", "by elimination, a row at a time")
def _lu(site: Site, a: Array) -> list[Any]:
    """With partial pivoting. Return the packed factors, the row chosen at each turn, and the rows' order."""
    *batch, height, width = a.shape
    rows, columns = jnp.arange(height, dtype=np.int32)[:, None], jnp.arange(width, dtype=np.int32)

    def eliminate(at: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        a, chosen, order = state
        sizes = jnp.where(rows >= at, abs(_picked(a, at, -1)), -1)
        best = jnp.argmax(sizes, -2, keepdims=True).astype(np.int32)

        def swapped(x: Array) -> Any:
            other = jnp.where(rows == best, x, 0).sum(-2, x.dtype, keepdims=True)
            return jnp.where(rows == at, other, jnp.where(rows == best, _picked(x, at, -2), x))

        a = swapped(a)
        row = _picked(a, at, -2)
        pivot = _picked(row, at, -1)
        factors = _picked(a, at, -1) / jnp.where(pivot == 0, 1, pivot)
        below = jnp.where(columns == at, factors, jnp.where(columns > at, a - factors * row, a))
        return jnp.where(rows > at, below, a), jnp.where(rows == at, best, chosen), swapped(order)

    turns, order = min(height, width), jnp.broadcast_to(rows, (*batch, height, 1))
    a, chosen, order = lax.fori_loop(np.int32(0), np.int32(turns), eliminate, (a, order, order))
    return [a, chosen[..., :turns, 0], order[..., 0]]


@RULES.of("custom_linear_solve", "by elimination, a row at a time")
def _linear_solve(site: Site, *args: Any) -> list[Any]:
    return rebuild(site.eqn, args, evaluate)
