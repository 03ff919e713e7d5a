"""Reverse mode for a `while` loop outside kernels, which JAX cannot differentiate."""

from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.autograd.common import Arrays, Flags, is_inexact, merge, pick, vjp, zeros
from torch_pallas.autograd.custom import with_rule
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.regions import Loop, is_batched_while, rebuild

# The iterations whose residuals are held at once. The loop is recomputed up to the start of each such chunk.
_STRETCH = 16


def reversible_while(eqn: Equation, args: Arrays, rules: Rules) -> list[Any]:
    """Apply a `while` equation, with `rules` applied to its body where that is differentiated."""
    if is_batched_while(eqn):
        unbatched = jaxprs.trace(lambda *args: rebuild(eqn, args, evaluate), [a.aval for a in eqn.invars])
        return evaluate(unbatched, args, rules)
    loop = Loop(eqn)
    test, body, steps = loop.test.jaxpr, loop.body.jaxpr, len(loop.body.fixed)
    floating = tuple(is_inexact(var.aval) for var in eqn.outvars)

    def forward(args: Arrays, moving: Flags) -> tuple[Arrays, Partial]:
        tested, fixed, start, _ = map(list, loop.split(args))
        count, results = lax.while_loop(
            lambda state: evaluate(test, [*tested, *state[1]])[0],
            lambda state: (state[0] + 1, evaluate(body, [*fixed, *state[1]])),
            (jnp.int32(0), start),
        )
        return results, Partial(
            lambda *rest: backward(tuple(loop.split(moving).fixed), *rest), count, fixed, start
        )

    def backward(moving: Flags, count: Any, fixed: Arrays, start: Arrays, cotangents: Arrays) -> list[Any]:
        stretches = (count + _STRETCH - 1) // _STRETCH

        def undo(done: Any, state: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
            first = (stretches - 1 - done) * _STRETCH
            carry = lax.fori_loop(jnp.int32(0), first, lambda _, c: evaluate(body, [*fixed, *c]), start)

            def stretch(*values: Any) -> Arrays:
                def step(carry: Arrays, index: Any) -> tuple[Arrays, None]:
                    advance = lambda: evaluate(body, [*values[:steps], *carry], rules)
                    return lax.cond(first + index < count, advance, lambda: carry), None

                return lax.scan(step, list(values[steps:]), jnp.arange(_STRETCH, dtype=jnp.int32))[0]

            grads = vjp(stretch, [*fixed, *carry], moving + floating, floating)(*state[1])
            return [a + b for a, b in zip(state[0], grads)], list(grads[sum(moving) :])

        last = [zeros(v.aval) if c is None else c for v, c in pick(floating, zip(eqn.outvars, cotangents))]
        state = [zeros(jaxprs.aval_of(value)) for value in pick(moving, fixed)], last
        sums, first = lax.fori_loop(jnp.int32(0), stretches, undo, state)
        return [*[None] * len(loop.test.fixed), *merge(moving, sums), *merge(floating, first)]

    return with_rule(lambda *args: jaxprs.bind(eqn, *args), forward, args)
