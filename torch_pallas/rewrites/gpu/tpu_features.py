"""What only a TPU has and takes more than one equation to replace: its pipelines and its random generator."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, kernels
from torch_pallas._private.jaxprs import Equation, Jaxpr
from torch_pallas.executor import generator
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.record import Call


def _pipeline(eqn: Equation, *args: Any) -> list[Any]:
    return evaluate(kernels.expand_pipeline(eqn), args, _PIPELINES)


def _pipeline_body(eqn: Equation, *args: Any) -> list[Any]:
    return evaluate(eqn.params["jaxpr"], kernels.pipeline_body_arguments(eqn, args), _PIPELINES)


_PIPELINES: Rules = {"emit_pipeline": _pipeline, "pipeline_body": _pipeline_body}


def without_pipelines(call: Call) -> Call:
    """Write each `emit_pipeline` as the loops and copies that it is from the start in older JAX."""
    body = call.jaxpr
    if not any(eqn.primitive.name in _PIPELINES for eqn in jaxprs.equations(body)):
        return call
    return call.replace(body=lambda *held: evaluate(body, held, _PIPELINES))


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
