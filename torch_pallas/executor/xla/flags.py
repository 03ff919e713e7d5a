"""The compiler option under which older XLA updates a slice of an array without passing over whole rows."""

import math
from collections.abc import Iterator
from typing import Any

from torch_pallas._private import jaxprs, kernels
from torch_pallas._private.types import Equation
from torch_pallas.ir.program import Program
from torch_pallas.ir.regions import Loop


def compiler_options(program: Program) -> dict[str, Any]:
    updates = (update for eqn in jaxprs.equations(program.jaxpr) for update in _updates(eqn))
    is_slow = kernels.UPDATES_WHOLE_ROWS and any(_is_narrow(*update) for update in updates)
    return {"xla_cpu_use_fusion_emitters": False} if is_slow else {}


def _updates(eqn: Equation) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Yield the shape of each array that `eqn` updates in place, and the shape of the update."""
    name = eqn.primitive.name
    if name == "dynamic_update_slice":
        yield eqn.invars[0].aval.shape, eqn.invars[1].aval.shape
    elif name.startswith("scatter"):
        yield eqn.invars[0].aval.shape, (1,)
    elif name == "scan":
        for var in eqn.outvars[Loop(eqn).carried :]:
            yield var.aval.shape, (1, *var.aval.shape[1:])


def _is_narrow(array: tuple[int, ...], update: tuple[int, ...]) -> bool:
    """Whether passing over whole rows would cost much more than the update itself."""
    if math.prod(array) <= max(4096, 4 * math.prod(update)):
        return False
    return update[-1] < 16 or 4 * update[-1] < array[-1]
