"""A TPU's random generator, which takes more than one equation to replace."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private.jaxprs import Equation, Jaxpr
from torch_pallas.executor import generator
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call


class _Generator:
    """As much of the executor's machine as its generator uses."""

    def __init__(self, ref: Any) -> None:
        self.hidden = {"generator": generator.StateInRef(ref)}

    def run(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        return evaluate(jaxpr, args, dict.fromkeys(generator.RULES, self._apply))

    def _apply(self, eqn: Equation, *args: Any) -> Any:
        result = generator.RULES[eqn.primitive.name](self, eqn, *args)
        return [] if result is None else result


def without_generator(call: Call) -> Call:
    """Draw the bits that the CPU executor draws for a TPU's generator."""
    body = call.jaxpr
    if not generator.state_for(body):
        return call
    return call.replace(
        body=lambda *held: _Generator(held[-1]).run(body, held[:-1]),
        scratch=(*call.scratch, pltpu.SMEM((2,), np.uint32)),
    ).noting("drew random bits with Threefry, as on the CPU", "a GPU has no generator of its own")
