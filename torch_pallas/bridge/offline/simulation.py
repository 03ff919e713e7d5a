"""`tp.simulate`."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Literal

from torch_pallas._private import debugging, jaxprs
from torch_pallas.errors import KernelError
from torch_pallas.targets import Target, find_target


class _Simulation(threading.local):
    target: Target | None = None
    lowering_for: Target | None = None  # inside tp.lower_step, where kernels are tuned for its chip


SIMULATION = _Simulation()


@contextlib.contextmanager
def simulate(
    target: str | Target, *, out_of_bounds: Literal["poison", "warn", "raise"] = "poison"
) -> Iterator[None]:
    """Run kernels on CPU tensors as `target` would: its repaired program, forward and backward.

        with tp.simulate("v5e"):
            y = rms_norm(x, weight)

    Uninitialised memory is NaN, and races raise `KernelError`. This applies to the current thread. A backward
    follows its forward, even after the block has ended.

    Args:
        out_of_bounds: by default, a load on a TPU may reach past its ref if the results do not depend on what it
            finds, and a store that data sends past its ref is moved inside with a warning. "warn" also reports each
            dropped load. "raise" makes every such access an error.
    """
    if out_of_bounds not in ("poison", "warn", "raise"):
        raise KernelError(
            f'out_of_bounds={out_of_bounds!r} is not "poison", "warn" or "raise".',
            location=jaxprs.caller_location((contextlib.__file__,)),
        )
    outer, SIMULATION.target = SIMULATION.target, find_target(target)
    try:
        with debugging.OUT_OF_BOUNDS(out_of_bounds):
            yield
    finally:
        SIMULATION.target = outer
