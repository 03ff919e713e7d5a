"""In simulation, find out whether a kernel uses what it reads from out of range.

Production kernels read one entry past a table and drop it. If a run has such a read, the program runs twice more:
once as it is, and once with NaN or inverted bits for each value from out of range.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_pallas._private import debugging, jax_config, mosaic
from torch_pallas._private.types import Array
from torch_pallas.backends.tpu.repairs import repair
from torch_pallas.errors import KernelError, KernelWarning, Location
from torch_pallas.ir.program import Program
from torch_pallas.layouts.tpu.accesses.guards import with_stray_loads
from torch_pallas.targets import TpuTarget


@dataclass
class Strays:
    """What first went wrong at each line."""

    reads: dict[Location | None, str] = field(default_factory=dict)
    stores: dict[Location | None, str] = field(default_factory=dict)


Simulation = Callable[..., Sequence[Any]]


def judged(
    simulation: Callable[[Program, Strays], Simulation], repaired: Program, target: TpuTarget
) -> Simulation:
    """Raise if a read from out of range reaches a result, and warn of a store that was moved into range."""
    strays, settings, name = Strays(), jax_config.current(), repaired.name
    plain, is_verbose = simulation(repaired, strays), debugging.OUT_OF_BOUNDS.value == "warn"

    @functools.cache
    def variant(spoiled: bool) -> Simulation:
        with settings.applied(), mosaic.on_chip(target):
            written = (repaired.unrepaired or repaired).replace(optimize=False)
            return simulation(
                repair(written.repair_calls(lambda c: with_stray_loads(c, spoiled)), target), Strays()
            )

    def is_used(arrays: Sequence[Array]) -> bool:
        try:
            pairs = zip(variant(False)(*arrays), variant(True)(*arrays))
        except KernelError:  # the poison has reached an address or a wait
            return True
        return any(np.asarray(a).tobytes() != np.asarray(b).tobytes() for a, b in pairs)

    def run(*arrays: Array) -> Sequence[Any]:
        strays.reads.clear()
        strays.stores.clear()
        results, reads = plain(*arrays), dict(strays.reads)
        if reads and is_used(arrays):
            (location, what), *others = reads.items()
            raise KernelError(
                f"{name} fails on a simulated {target}: {what}, and the results depend on such a read.",
                location=location,
                details=[f"or {other}  {other.source}" for other, _ in others if other],
                remedy="Keep the index within its ref, or drop the value with jnp.where.",
            )
        notes = [(at, what, "Its value is dropped") for at, what in reads.items() if is_verbose]
        notes += [(at, what, "It is moved into range") for at, what in strays.stores.items()]
        for location, what, outcome in notes:
            warnings.warn(f"{location}: in {name}, {what}. {outcome}.", KernelWarning, stacklevel=2)
        return results

    return run
