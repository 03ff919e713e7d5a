"""Find the tiles that a traced `mask_mod` hides or leaves whole, without evaluating it at every score.

    (kv <= q) & (kv > q - 1024) & (ids[b, q] == ids[b, kv])

The first two terms become the limits of the tiles, which are known when the kernel is compiled. The third is evaluated
on each tile's lowest and highest ids.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from torch_pallas._private.types import Array
from torch_pallas.compat.attention.mods import Bound, ModStep
from torch_pallas.compat.attention.tiles import Tiles

Interval = tuple[Array, Array]
_INTEGERS = ("int32", "int64")


def limited(tiles: Tiles, steps: Sequence[ModStep]) -> tuple[Tiles, list[int]]:
    """Return the tiles with the mask's limits, and the steps that must hold besides."""
    limits: dict[str, list[int]] = {"ahead": [], "behind": []}
    rest = []
    for number in _conjuncts(steps, len(steps) - 1):
        sides = _inequalities(steps, number)
        # One that holds at every corner says nothing.
        sides = sides and [
            x
            for x in sides
            if min(x[0] * (tiles.q_len - 1), 0) + min(x[1] * (tiles.kv_len - 1), 0) + x[2] < 0
        ]
        if sides is None or not all(abs(q) == 1 and q == -k and constant >= 0 for q, k, constant in sides):
            rest.append(number)
            continue
        for q, _, constant in sides:
            limits["ahead" if q == 1 else "behind"].append(int(constant))
    return replace(
        tiles, ahead=min(limits["ahead"], default=None), behind=min(limits["behind"], default=None)
    ), rest


def _conjuncts(steps: Sequence[ModStep], number: int) -> Iterator[int]:
    step = steps[number]
    if step.name in ("and", "cast") and steps[step.operands[0]].dtype == "bool":
        for operand in step.operands:
            yield from _conjuncts(steps, operand)
    elif step.name != "constant" or not step.value:
        yield number


def _inequalities(steps: Sequence[ModStep], number: int) -> list[np.ndarray] | None:
    """Write a comparison as rows (a, b, c), each of which says that a * query + b * key + c >= 0."""
    step = steps[number]
    if step.name not in ("lt", "le", "gt", "ge"):
        return None
    low, high = step.operands if step.name in ("lt", "le") else step.operands[::-1]
    signs, low = ((1, -1), steps[low].operands[0]) if steps[low].name == "abs" else ((1,), low)
    less, more = _affine(steps, low), _affine(steps, high)
    if less is None or more is None:
        return None
    return [more - sign * less - (0, 0, step.name in ("lt", "gt")) for sign in signs]


def _affine(steps: Sequence[ModStep], number: int) -> np.ndarray | None:
    step = steps[number]
    if step.dtype not in _INTEGERS:
        return None
    if step.name in ("query", "key", "constant"):
        return np.array([step.name == "query", step.name == "key", int(step.value or 0)], np.int64)
    if step.name not in ("add", "sub", "neg"):
        return None
    operands = [_affine(steps, operand) for operand in step.operands]
    return None if any(x is None for x in operands) else getattr(operator, step.name)(*operands)


def states_of(mask: Bound, tiles: Tiles, results: Sequence[int]) -> Array:
    """Return [batch, heads, *tiles.grid]. A tile is partial unless `results` provably all hold, or one fails, in it."""

    def exactly(number: int) -> Interval:
        x = mask.everywhere(number)
        x = x.reshape(*[1] * (4 - x.ndim), *x.shape)
        axis = 2 if x.shape[2] > 1 else 3
        if x.shape[axis] == 1:
            return x, x
        widths = [
            (0, tiles.padded[axis - 2] - size if dim == axis else 0) for dim, size in enumerate(x.shape)
        ]
        x = jnp.pad(x, widths, "edge").reshape(
            *x.shape[:axis], tiles.grid[axis - 2], -1, *x.shape[axis + 1 :]
        )
        return x.min(axis + 1), x.max(axis + 1)

    @functools.cache
    def interval(number: int) -> Interval | None:
        step = mask.steps[number]
        if step.dtype not in (*_INTEGERS, "bool"):
            return None
        if not {"query", "key"} <= step.inputs:
            return exactly(number)
        operands = [] if step.name == "load" else list(map(interval, step.operands))
        known = [x for x in operands if x is not None]
        found = _combined(step, *known) if known and len(known) == len(operands) else None
        return (jnp.asarray(False), jnp.asarray(True)) if found is None and step.dtype == "bool" else found

    always, ever = (functools.reduce(operator.and_, side) for side in zip(*map(interval, results)))
    states = always.astype(np.int32) + ever.astype(np.int32)
    return jnp.broadcast_to(states, jnp.broadcast_shapes(states.shape, (1, 1, *tiles.grid)))


def _combined(step: ModStep, x: Interval, y: Interval | None = None) -> Interval | None:
    (a, b), (c, d), is_bool = x, y or x, step.dtype == "bool"
    match step.name:
        case "add" if not is_bool:
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "abs":
            return jnp.maximum(jnp.maximum(a, -b), 0), jnp.maximum(-a, b)
        case "lt" | "le":
            return getattr(operator, step.name)(b, c), getattr(operator, step.name)(a, d)
        case "gt" | "ge":
            return getattr(operator, step.name)(a, d), getattr(operator, step.name)(b, c)
        case "eq":
            return (a == d) & (b == c), (a <= d) & (c <= b)
        case "and" if is_bool:
            return a & c, b & d
        case "or" if is_bool:
            return a | c, b | d
        case "invert" if is_bool:
            return ~b, ~a
        case "cast" if step.dtype in (a.dtype.name, "int64"):
            return a.astype(step.dtype), b.astype(step.dtype)
    return None
