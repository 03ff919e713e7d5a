"""Run a repaired program under JAX's TPU interpreter."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.pallas import tpu as pltpu

from torch_pallas.ir.emit import emit
from torch_pallas.ir.program import Program
from torch_pallas.targets import TpuTarget


def simulate(repaired: Program, target: TpuTarget) -> Callable[..., Sequence[Any]]:
    params = pltpu.InterpretParams(uninitialized_memory="nan")
    return jax.jit(repaired.map_calls(lambda call, args: emit(call, args, interpret=params)).__call__)
