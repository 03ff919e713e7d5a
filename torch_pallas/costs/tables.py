"""The values of the integer arrays that steer a kernel, such as group sizes, lengths and page tables.

A kernel seldom takes the caller's tensor itself. `sizes` goes through `cumsum` and `repeat` first, so the operations
that depend only on known values are noted, and run on the CPU if a kernel turns out to read what they give.
"""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from torch_pallas._private import jaxprs, xla_cpu
from torch_pallas._private.types import Equation
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import KERNELS, holds

LARGEST = 2**22  # elements of an array whose values are followed
_OPAQUE = KERNELS | {"launch", "shard_map"}


@dataclass(frozen=True, eq=False)
class Computed:
    eqn: Equation
    inputs: Sequence["Known"]
    position: int  # among the equation's results


Known = np.ndarray | Computed


def shape_of(known: Known | None) -> tuple[int, ...] | None:
    array = known.eqn.outvars[known.position].aval if isinstance(known, Computed) else known
    return None if array is None else tuple(array.shape)


def computed(eqn: Equation, inputs: Sequence[Known | None]) -> list[Known | None]:
    """What is known of each result of an equation that is no kernel, and needs no other device."""
    known = [each for each in inputs if each is not None]
    sizes = [math.prod(var.aval.shape) if hasattr(var.aval, "shape") else math.inf for var in eqn.outvars]
    if len(known) < len(inputs) or eqn.effects or max(sizes, default=0) > LARGEST or holds(eqn, _OPAQUE):
        return [None] * len(sizes)
    return [Computed(eqn, known, position) for position in range(len(sizes))]


@dataclass(frozen=True)
class Tables:
    """What is known of a kernel's arguments. The first `sizes` of them are sizes of its grid."""

    known: Sequence[Known | None] = ()
    sizes: int = 0
    names: Sequence[str | None] = ()  # of the user's argument that each comes from

    def names_in(self, call: Call) -> list[str]:
        """What to call each operand: as the user's function does, or else as the body does."""
        given = [*self.names[self.sizes :][: call.first_output], *[None] * len(call.operands)]
        return [name or operand.name for name, operand in zip(given, call.operands)]

    def size(self, number: int) -> int | None:
        return None if (value := self.values(number - self.sizes)) is None else int(value.item())

    def values(self, operand: int) -> np.ndarray | None:
        known = self.known[at] if 0 <= (at := operand + self.sizes) < len(self.known) else None
        return self._computed.get(known) if isinstance(known, Computed) else known

    @functools.cached_property
    def _computed(self) -> dict[Computed, np.ndarray]:
        wanted = [known for known in self.known if isinstance(known, Computed) and _is_integer(known)]
        return dict(zip(wanted, _run(wanted)))


def _is_integer(known: Computed) -> bool:
    dtype = known.eqn.outvars[known.position].aval.dtype
    return isinstance(dtype, np.dtype) and dtype.kind in "biu"


def _run(wanted: Sequence[Computed]) -> list[np.ndarray]:
    # The results of one equation share their list of inputs.
    order, given, waiting = dict[int, Computed](), dict[int, np.ndarray](), list(wanted)
    while waiting:
        inputs = waiting[-1].inputs
        given.update((id(each), each) for each in inputs if isinstance(each, np.ndarray) and each.shape)
        missing = [each for each in inputs if isinstance(each, Computed) and id(each.inputs) not in order]
        if missing:
            waiting += missing
        else:
            order.setdefault(id(inputs), waiting.pop())

    def function(*arrays: Any) -> list[Any]:
        """The arrays are arguments, since XLA's folding of constants is far slower than its code."""
        passed, results = dict(zip(given, arrays)), dict[int, list[Any]]()
        value = lambda x: (
            results[id(x.inputs)][x.position] if isinstance(x, Computed) else passed.get(id(x), x)
        )
        for key, known in order.items():
            results[key] = jaxprs.bind(known.eqn, *map(value, known.inputs))
        return list(map(value, wanted))

    def run(x64: bool) -> list[np.ndarray]:
        with jaxprs.x64(x64), jax.default_device(xla_cpu.device()):
            quickly = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
            return list(map(np.asarray, quickly(*given.values())))

    # The caller may be tracing, and for another chip. A new thread is outside all that.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run, jaxprs.x64_enabled()).result()
