"""XLA's gather and scatter, on values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.backends.cpu.codegen import arrays, elementwise, moves, numbers
from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.arrays import Array, Computed, Located, Picked, Stored
from torch_pallas.backends.cpu.codegen.indices import Index, Point, points
from torch_pallas.backends.cpu.codegen.instructions import NotNative, Reg
from torch_pallas.ir.traits import gather_axes


def _locator(
    eqn: Equation, indices: Array, shape: Sequence[int], clips: bool
) -> Callable[[Point], tuple[Point, Reg | None]]:
    """For each point of a gather's result or a scatter's updates, of `shape`, find the point in the operand."""
    (follows, rows, lasts), rank = gather_axes(eqn, shape), eqn.invars[0].aval.ndim

    def locate(point: Point) -> tuple[Point, Reg | None]:
        there, exists = [point[follows[dim]] if dim in follows else Index() for dim in range(rank)], None
        for n, (dim, last) in enumerate(lasts.items()):
            start = indices.index_at((*(point[row] for row in rows), Index(n)))
            there[dim] += start.clamped(last)
            exists = None if clips else arrays.both(exists, start.is_below(last + 1))
        return tuple(there), exists

    return locate


def _gather(eqn: Equation, x: Array, indices: Array) -> Array:
    aval, fills = eqn.outvars[0].aval, eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    base, indices = arrays.stored(x), arrays.cheap(indices)
    locate = _locator(eqn, indices, aval.shape, not fills)

    def element(point: Point) -> Reg:
        there, exists = locate(point)
        value = base.at(there)
        return (
            ir.select(exists, value, numbers.literal(eqn.params["fill_value"], x.dtype)) if exists else value
        )

    return Computed(aval.shape, x.dtype, element, [base, indices], cost=arrays.CHEAP + 1)


def update(
    destination: Located,
    combine: str | None,
    x: Array,
    mask: Array | None,
    dim: int | None,
    old: Stored | None = None,
) -> None:
    """Join each element of `x` to its place in order, with vectors along `dim`. `old` gets what each found there."""
    new = (
        x
        if combine is None
        else elementwise.apply(combine, x.dtype, Computed(x.shape, x.dtype, destination.element), x)
    )
    for point in points(x.shape, dim, ir.function().processor.width):
        if old is not None:
            old.put(point, destination.at(point))
        destination.put(point, new.at(point), mask.at(point) if mask else None)


def _scatter(combine: str | None, eqn: Equation, x: Array, indices: Array, updates: Array) -> Array:
    if combine is None and (function := eqn.params["update_jaxpr"]) and jaxprs.opened(function).eqns:
        raise NotNative("it applies a function at some indices of a value")
    indices = arrays.copied(indices)
    updates = arrays.copied(updates)
    locate = _locator(eqn, indices, updates.shape, eqn.params["mode"] == lax.GatherScatterMode.CLIP)
    dim = updates.inner if updates.inner in eqn.params["dimension_numbers"].update_window_dims else None
    return moves.updated(
        x, lambda whole: update(Picked(whole, updates.shape, locate), combine, updates, None, dim)
    )


RULES: dict[str, Callable[..., Any]] = {
    "gather": _gather,
    "scatter": functools.partial(_scatter, None),
    **{
        f"scatter{mark}{name}": functools.partial(_scatter, name)
        for name in ("add", "sub", "mul", "min", "max")
        for mark in "-_"
    },
}
