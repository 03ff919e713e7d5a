"""Read `scan` and `while` as counted loops."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private import jaxprs
from torch_pallas._private.jaxprs import Equation, Jaxpr
from torch_pallas.autograd.body.builder import Builder
from torch_pallas.autograd.body.dependence import prune
from torch_pallas.autograd.body.nodes import WRITES, Op, Underivable, Value, constant, refs_in, whole


def _steps(body: Jaxpr, fixed: int, carried: int) -> dict[int, int]:
    """Find the carried integers that grow by a constant, and that constant."""
    inner = jaxprs.opened(body)
    made = {eqn.outvars[0]: eqn for eqn in inner.eqns if eqn.primitive.name == "add"}
    steps = {}
    for n, (var, result) in enumerate(zip(inner.invars[fixed : fixed + carried], inner.outvars)):
        eqn = None if jaxprs.is_literal(result) else made.get(result)
        counts = eqn and not var.aval.shape and jnp.issubdtype(var.aval.dtype, jnp.signedinteger)
        if eqn and counts and eqn.invars[0] is var and jaxprs.is_literal(eqn.invars[1]):
            steps[n] = int(eqn.invars[1].val)
    return steps


def _counted(
    b: Builder, count: Value, start: Sequence[Value], steps: dict[int, int], body: Callable[..., list[Value]]
) -> list[Value]:
    """Run `body(iteration, carry)`. Counters are worked out from the iteration, so nothing need save them."""

    def full(iteration: Value, rest: Sequence[Value]) -> list[Value]:
        others = iter(rest)
        return [b.affine(v, steps[n], iteration) if n in steps else next(others) for n, v in enumerate(start)]

    def others(carry: Sequence[Value]) -> list[Value]:
        return [value for n, value in enumerate(carry) if n not in steps]

    return full(count, b.loop(count, others(start), lambda i, *rest: others(body(i, full(i, rest)))))


def scan(b: Builder, eqn: Equation, *args: Any) -> list[Value]:
    fixed, carried = jaxprs.scan_counts(eqn)
    length, body = eqn.params["length"], eqn.params["jaxpr"]
    inputs = [b.alloc(value.shape, value.dtype) for value in args[fixed + carried :]]
    outputs = [b.alloc(tuple(var.aval.shape), var.aval.dtype) for var in eqn.outvars[carried:]]
    for ref, value in zip(inputs, args[fixed + carried :]):
        b.store(ref, value)

    def step(iteration: Value, carry: list[Value]) -> list[Value]:
        row = b.affine(constant(length - 1), -1, iteration) if eqn.params["reverse"] else iteration
        rows = [b.load(ref, (row, *whole(ref.shape[1:]))) for ref in inputs]
        results = b.splice(body, [*args[:fixed], *carry, *rows])
        for ref, value in zip(outputs, results[carried:]):
            b.store(ref, value, (row, *whole(value.shape)))
        return results[:carried]

    carry = _counted(b, constant(length), args[fixed : fixed + carried], _steps(body, fixed, carried), step)
    return [*carry, *map(b.load, outputs)]


def while_(b: Builder, eqn: Equation, *args: Any) -> list[Value]:
    tests, fixed = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    test, body, start = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"], args[tests + fixed :]
    steps = _steps(body, fixed, len(start))
    step = lambda _, carry: b.splice(body, [*args[tests : tests + fixed], *carry])
    count = _range_length(b, eqn, args, steps)
    if count is None:
        goes_on = lambda *carry: [*b.splice(test, [*args[:tests], *carry]), *step(None, carry)]
        count = _count_first(b, start, goes_on)
    return _counted(b, count, start, steps, step)


def _range_length(b: Builder, eqn: Equation, args: Sequence[Value], steps: dict[int, int]) -> Value | None:
    """Return the trip count of a loop that `fori_loop` made, or of one like it."""
    tests, fixed = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    test, body = jaxprs.opened(eqn.params["cond_jaxpr"]), jaxprs.opened(eqn.params["body_jaxpr"])
    if [e.primitive.name for e in test.eqns] != ["lt"] or test.outvars[0] is not test.eqns[0].outvars[0]:
        return None
    position = {id(var): n - tests for n, var in enumerate(test.invars)}
    counter, bound = test.eqns[0].invars
    step, place = steps.get(position.get(id(counter), -1), 0), position.get(id(bound), -1)
    if step <= 0 or place >= 0 and body.outvars[place] is not body.invars[fixed + place]:
        return None
    starts = dict(zip(test.invars, [*args[:tests], *args[tests + fixed :]]))
    stop = constant(bound.val, bound.aval.dtype) if jaxprs.is_literal(bound) else starts[bound]

    def length(low: Any, high: Any) -> Any:
        span = jnp.maximum(high - low, 0).astype(np.int32)
        return span if step == 1 else lax.div(span + (step - 1), np.int32(step))

    return b.value(length, starts[counter], stop)


def _count_first(b: Builder, start: Sequence[Value], goes_on: Callable[..., list[Value]]) -> Value:
    """Run as much of a loop as decides its trip count."""
    count = Value((), np.dtype(np.int32))
    op = Op("count", start, [count], [b.block([Value.like(value) for value in start], goes_on)], eqn=b.source)
    (op,) = prune([op], [count])
    if set(refs_in([op], *WRITES)) - set(refs_in([op], "alloc")):
        raise Underivable("a `while` loop's test depends on a ref that the loop writes")
    b.ops.append(op)
    return count
