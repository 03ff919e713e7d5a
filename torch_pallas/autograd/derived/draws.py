"""Recompute a TPU's random bits from their seed in the backward, instead of saving them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from torch_pallas._private import jaxprs
from torch_pallas.autograd.body.nodes import Op, walk
from torch_pallas.autograd.common import like


class _Unseeded(Exception):
    """A draw continues the stream of an earlier step or iteration, or of a branch that may not have run."""


def with_seeded_draws(ops: Sequence[Op]) -> Sequence[Op]:
    """Make each draw a pure function of its seed. Return `ops` unchanged if some draw's seed is not known."""
    try:
        return _seeded(ops, [])
    except _Unseeded:
        return ops


def _uses_generator(op: Op) -> bool:
    return any(
        inner.kind == "effect" and inner.eqn.primitive.name.startswith("prng_") for inner in walk([op])
    )


def _seeded(ops: Sequence[Op], earlier: Sequence[Op]) -> list[Op]:
    """`earlier` is the latest seed and the draws since, or empty where those are not known."""
    result: list[Op] = []
    for op in ops:
        if not _uses_generator(op):
            result.append(op)
        elif op.blocks:
            known = earlier if op.kind == "cond" else []
            result.append(op.with_blocks(functools.partial(_seeded, earlier=known)))
            earlier = []
        elif op.primitive == "prng_seed":
            earlier = [op]
        elif earlier and not op.ins and all(o.outs[0].shape == op.outs[0].shape for o in earlier[1:]):
            earlier = [*earlier, op]
            result.append(_last_of(earlier))
        else:
            raise _Unseeded
    return result


def _last_of(sequence: Sequence[Op]) -> Op:
    """Return one pure operation that seeds the generator, repeats the earlier draws and gives the last."""
    seed, *draws = sequence

    def draw(*words: Any) -> list[Any]:
        jaxprs.bind(seed.eqn, *words)
        *dropped, bits = (jaxprs.bind(op.eqn)[0] for op in draws)
        # JAX would delete a draw that nothing uses, and the next one would then get its bits.
        return [functools.reduce(lambda bits, other: bits | (other & 0), dropped, bits)]

    with jaxprs.as_equation(draws[-1].eqn):
        (eqn,) = jaxprs.opened(jaxprs.trace(jax.jit(draw), list(map(like, seed.ins)))).eqns
    return Op("pure", seed.ins, draws[-1].outs, eqn=eqn)
