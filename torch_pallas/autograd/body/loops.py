"""Translate `scan` and `while` into loops whose trip count is known before they start."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.autograd.body.builder import Builder, Names
from torch_pallas.autograd.body.dependence import prune
from torch_pallas.autograd.body.nodes import (
    Block,
    Op,
    SsaValue,
    Underivable,
    constant,
    whole,
    written_outside,
)
from torch_pallas.autograd.common import merge, pick
from torch_pallas.ir.regions import Loop


def _counted(
    b: Builder,
    count: SsaValue,
    start: Sequence[SsaValue],
    counters: Sequence[int],
    body: Callable[..., list[SsaValue]],
) -> list[SsaValue]:
    """Run `body(iteration, carry)`. Counters are recomputed from the iteration, so the backward need not save them."""
    others = [n not in counters for n in range(len(start))]

    def full(iteration: SsaValue, rest: Sequence[SsaValue]) -> list[SsaValue]:
        return merge(
            others, rest, [v if other else b.affine(v, 1, iteration) for v, other in zip(start, others)]
        )

    return full(
        count, b.loop(count, pick(others, start), lambda i, *rest: pick(others, body(i, full(i, rest))))
    )


def scan(b: Builder, eqn: Equation, *args: Any) -> list[SsaValue]:
    loop = Loop(eqn)
    (_, fixed, start, stacked), carried, length = loop.split(args), loop.carried, loop.length or 0
    inputs = [b.alloc(value.shape, value.dtype) for value in stacked]
    outputs = [b.alloc(tuple(var.aval.shape), var.aval.dtype) for var in eqn.outvars[carried:]]
    for ref, value in zip(inputs, stacked):
        b.store(ref, value)

    def step(iteration: SsaValue, carry: list[SsaValue]) -> list[SsaValue]:
        row = b.affine(constant(length - 1), -1, iteration) if loop.reverse else iteration
        rows = [b.load(ref, (row, *whole(ref.shape[1:]))) for ref in inputs]
        results = b.splice(loop.body.jaxpr, [*fixed, *carry, *rows])
        for ref, value in zip(outputs, results[carried:]):
            b.store(ref, value, (row, *whole(value.shape)))
        return results[:carried]

    carry = _counted(b, constant(length), start, loop.counters, step)
    return [*carry, *map(b.load, outputs)]


def while_(b: Builder, eqn: Equation, *args: Any) -> list[SsaValue]:
    loop = Loop(eqn)
    tested, fixed, start, _ = loop.split(args)
    step = lambda _, carry: b.splice(loop.body.jaxpr, [*fixed, *carry])
    if loop.bound is None:
        goes_on = lambda *carry: [*b.splice(loop.test.jaxpr, [*tested, *carry]), *step(None, carry)]
        return _counted(b, _count_first(b, start, goes_on), start, (), step)
    position, bound = loop.bound
    if jaxprs.is_literal(bound):
        stop = constant(bound.val, bound.aval.dtype)
    else:
        stop = next(arg for atom, arg in zip(eqn.invars, args) if atom is bound)
    count = b.value(lambda low, high: jnp.maximum(high - low, 0).astype(np.int32), start[position], stop)
    return _counted(b, count, start, [position], step)


def _count_first(b: Builder, start: Sequence[SsaValue], goes_on: Callable[..., list[SsaValue]]) -> SsaValue:
    """Find a `while` loop's trip count by running the part that decides it, on copies of the refs that it writes."""
    count = SsaValue((), np.dtype(np.int32))
    op = Op(
        "count", start, [count], [b.block([SsaValue.like(value) for value in start], goes_on)], eqn=b.source
    )
    (op,) = prune([op], [count])
    copies: Names = {}
    for ref in written_outside(op):
        if ref.staged:
            raise Underivable("a `while` loop's test depends on a ref in HBM that the loop writes")
        copies[ref] = copy = b.alloc(ref.shape, ref.dtype, ref.space)
        b.store(copy, b.load(ref))
    b.ops.extend(Block((), [op]).renamed(copies).ops)
    return count
