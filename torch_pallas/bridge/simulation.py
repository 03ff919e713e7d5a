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

    Uninitialised memory is NaN, and races raise `KernelError`. This applies to the current thread. The backward of a
    simulated call is simulated too, even after the block has ended.

    Args:
        out_of_bounds: what to do about an index out of range. "raise" makes each one an error. "poison" allows two
            kinds: a load on a TPU whose value reaches no result, and, with a warning, an access to a written ref at an
            index from data. "warn" also warns of those loads.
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
