"""JAX's own translation of a kernel body into a function of values."""

import inspect
from collections.abc import Sequence
from typing import Any

from jax._src import core
from jax._src.pallas import core as pallas_core
from jax._src.pallas import hlo_interpreter

from torch_pallas._private.jaxprs import Equation, opened


def stepper(eqn: Equation) -> tuple[Any, list[Any]]:
    """Return `step(ids, grid, values) -> values` for the body, and the types of its scratch."""
    mapping, translate = eqn.params["grid_mapping"], hlo_interpreter.kernel_to_hlo_jaxpr
    extra = {"backend": None} if "backend" in inspect.signature(translate).parameters else {}
    jaxpr, consts, scratch = translate(eqn.params["jaxpr"], (), mapping, **extra)

    def step(ids: Sequence[Any], grid: Sequence[Any], values: Sequence[Any]) -> list[Any]:
        with pallas_core.grid_env(tuple(pallas_core.GridAxis(*axis) for axis in zip(ids, grid))):
            return core.eval_jaxpr(opened(jaxpr), consts, *values)

    return step, scratch


def starts(eqn: Equation, ids: Sequence[Any], grid: Sequence[Any], scalars: Sequence[Any]) -> list[Any]:
    with pallas_core.grid_env(tuple(pallas_core.GridAxis(*axis) for axis in zip(ids, grid))):
        blocks = eqn.params["grid_mapping"].block_mappings
        return [block.compute_start_indices_interpret(ids, *scalars) for block in blocks]
