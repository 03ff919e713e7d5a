"""JAX's TPU interpreter cannot read a semaphore, so a counter in SMEM follows each one."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, kernels, refs
from torch_pallas._private.types import Array, Equation, Ref
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.effects import COPIES, talks_to_others
from torch_pallas.ir.interpret import INLINE, Rules, evaluate
from torch_pallas.ir.record import Call


def reads_semaphores(call: Call) -> bool:
    return "semaphore_read" in jaxprs.primitives_in(call.jaxpr)


def with_counters(call: Call) -> Call:
    """The counters start at the grid's first step, so the steps must run on one core."""
    if not reads_semaphores(call):
        return call
    if talks_to_others(call):
        raise UnsupportedError(
            f"{call.name} cannot be simulated: it reads a semaphore, and signals or copies to another core or device.",
            location=call.location,
            remedy="What it reads depends on timing. Wait for the semaphore instead.",
        )
    jaxpr, count = call.jaxpr, len(call.jaxpr.invars)

    def body(*body_refs: Ref) -> None:
        counters = _Counters()
        is_first = functools.reduce(
            jnp.logical_and, [pl.program_id(n) == 0 for n in range(len(call.grid))], True
        )
        counters.attach(body_refs[:count], body_refs[count:])
        pl.when(is_first)(lambda: _clear(body_refs[count:]))
        evaluate(jaxpr, body_refs[:count], counters.rules)

    return call.replace(
        scratch=(*call.scratch, *_counters_for([var.aval for var in jaxpr.invars])), body=body
    )


def _semaphores(candidates: Sequence[Any]) -> list[Any]:
    return [each for each in candidates if kernels.is_semaphore(each.dtype)]


def _counters_for(avals: Sequence[Any]) -> list[Any]:
    return [pltpu.SMEM(aval.shape, np.int32) for aval in _semaphores(avals)]


def _clear(counters: Sequence[Ref]) -> None:
    for counter in counters:
        counter[...] = jnp.zeros(counter.shape, np.int32)


class _Counters:
    def __init__(self) -> None:
        self._pairs: list[tuple[Ref, Ref]] = []
        self.rules: Rules = {
            **INLINE,
            **dict.fromkeys(("semaphore_signal", "semaphore_wait"), self._signal_or_wait),
            **dict.fromkeys(COPIES, self._copy),
            "semaphore_read": self._read,
            "run_scoped": self._scope,
        }

    def attach(self, given: Sequence[Ref], counters: Sequence[Ref]) -> None:
        self._pairs += zip(_semaphores(given), counters, strict=True)

    def _of(self, semaphore: Ref, transforms: Sequence[Any] = ()) -> Ref:
        base, chain = refs.split_view(refs.view(semaphore, transforms))
        return refs.view(next(counter for known, counter in self._pairs if known is base), chain)

    def _read(self, eqn: Equation, *args: Any) -> Array:
        return self._of(*kernels.semaphore_arguments(eqn, args))[...].astype(eqn.outvars[0].aval.dtype)

    def _signal_or_wait(self, eqn: Equation, *args: Any) -> Any:
        semaphore, transforms, amount, *more = kernels.semaphore_arguments(eqn, args)
        if eqn.primitive.name == "semaphore_wait":
            amount = -amount * (more[0] if more else 1)
        self._of(semaphore, transforms)[...] += amount
        return NotImplemented

    def _copy(self, eqn: Equation, *args: Any) -> Any:
        copy = refs.decode_copy(eqn, args)
        sign = 1 if eqn.primitive.name == "dma_start" else -1
        self._of(copy.semaphore)[...] += sign * math.prod(copy.destination.shape)
        return NotImplemented

    def _scope(self, eqn: Equation, *args: Any) -> list[Any]:
        def with_own(*own: Ref) -> list[Any]:
            def with_counters(*counters: Ref) -> list[Any]:
                self.attach(own, counters)
                _clear(counters)
                return evaluate(eqn.params["jaxpr"], [*args, *own], self.rules)

            return list(pl.run_scoped(with_counters, *_counters_for(own)))

        return refs.run_scoped(eqn, with_own)
