"""`tp.debug`."""

import contextlib
from collections.abc import Iterator

from torch_pallas._private import debugging


@contextlib.contextmanager
def debug(*, nans: bool = True) -> Iterator[None]:
    """Turn `pl.debug_check` on, and raise `KernelError` where a kernel's results hold NaN.

        with tp.debug():
            loss = model(x)
            loss.backward()

    The error names the line, grid step and operand of the first NaN that reaches a result. This applies to the current
    thread, and to the backward of a call in the block, even after the block has ended.

    Args:
        nans: with False, only turn the checks on.
    """
    with debugging.checks_enabled(True), debugging.TRACES_NANS(bool(nans)):
        yield
