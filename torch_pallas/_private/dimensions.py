"""JAX's symbolic dimensions, as sympy expressions. Importing this imports sympy, which is slow."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

import sympy
from jax._src.export import shape_poly

from torch_pallas._private import patches

Dimension: TypeAlias = int | shape_poly._DimExpr

# They are left unevaluated, so that a formula reaches torch's sizes as the function computed it.
FLOORDIV, MOD, MAX, MIN = map(sympy.Function, ("floordiv", "mod", "max", "min"))


class Comparison(NamedTuple):
    """`high >= low`."""

    high: sympy.Expr
    low: sympy.Expr
    constraint: str  # as `jax.export.symbolic_shape` takes it


def as_sympy(dimension: Dimension) -> sympy.Expr:
    if not isinstance(dimension, shape_poly._DimExpr):
        return sympy.Integer(int(dimension))
    return sympy.Add(
        *(
            sympy.Mul(int(coefficient), *(_factor(factor) ** power for factor, power in term._factors))
            for term, coefficient in dimension._sorted_terms
        )
    )


def _factor(factor: shape_poly._DimFactor) -> sympy.Expr:
    if factor.var is not None:
        return sympy.Symbol(factor.var)
    return sympy.Function(factor.operation)(*map(as_sympy, factor.operands))


class TooMuchReasoning(Exception):
    """JAX has used up its steps in deciding comparisons of symbolic sizes."""


_STEPS_LEFT: ContextVar[list[int] | None] = ContextVar("steps_left", default=None)


def _counted(step: Callable[..., Any]) -> Callable[..., Any]:
    def counting(*args: Any, **options: Any) -> Any:
        if (left := _STEPS_LEFT.get()) is not None:
            left[0] -= 1
            if left[0] < 0:
                raise TooMuchReasoning
        return step(*args, **options)

    return counting


patches.SYMBOLIC_BOUNDS.wrap(_counted)


@contextmanager
def reasoning_within(steps: int) -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether any steps are left."""
    left = [steps]
    token = _STEPS_LEFT.set(left)
    try:
        yield lambda: left[0] >= 0
    finally:
        _STEPS_LEFT.reset(token)


def undecided(error: BaseException | None) -> tuple[Comparison, ...]:
    """If a comparison that JAX could not decide led to `error`, return its two outcomes."""
    if error is None:
        return ()
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is shape_poly._geq_decision.__code__:
            high, low = frame.f_locals["e1"], frame.f_locals["e2"]
            return (
                Comparison(as_sympy(high), as_sympy(low), f"{high} >= {low}"),
                Comparison(as_sympy(low), as_sympy(high) + 1, f"{low} >= {high} + 1"),
            )
    return undecided(error.__cause__ or error.__context__)
