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


def _locator(
    whole: Sequence[int], indices: Array, shape: Sequence[int], dimension_numbers: Any, clips: bool
) -> Callable[[Point], tuple[Point, Reg | None]]:
    """For each point of a gather's result or a scatter's updates, of `shape`, find the point in the operand."""
    # A gather's and a scatter's dimension numbers have their fields in the same order.
    within, dropped, placed, batched, batches = dimension_numbers
    spanned = dict(zip((dim for dim in range(len(whole)) if dim not in (*dropped, *batched)), within))

    def locate(point: Point) -> tuple[Point, Reg | None]:
        which = [index for dim, index in enumerate(point) if dim not in within]
        there = [point[spanned[dim]] if dim in spanned else Index() for dim in range(len(whole))]
        exists = None
        for dim, source in zip(batched, batches):
            there[dim] += which[source]
        for n, dim in enumerate(placed):
            start = indices.index_at((*which, Index(n)))
            last = whole[dim] - (shape[spanned[dim]] if dim in spanned else 1)
            there[dim] += start.clamped(last)
            exists = None if clips else arrays.both(exists, start.is_below(last + 1))
        return tuple(there), exists

    return locate


def _gather(eqn: Equation, x: Array, indices: Array) -> Array:
    aval, fills = eqn.outvars[0].aval, eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    base, indices = arrays.stored(x), arrays.cheap(indices)
    locate = _locator(x.shape, indices, aval.shape, eqn.params["dimension_numbers"], not fills)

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
    dimension_numbers = eqn.params["dimension_numbers"]
    locate = _locator(
        x.shape, indices, updates.shape, dimension_numbers, eqn.params["mode"] == lax.GatherScatterMode.CLIP
    )
    dim = updates.inner if updates.inner in dimension_numbers.update_window_dims else None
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
