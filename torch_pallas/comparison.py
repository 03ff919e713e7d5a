"""Say how a tensor differs from its reference."""

from collections.abc import Iterable

import numpy as np
import torch

_TOLERANCES = {8: 1e-9, 4: 1e-4, 2: 3e-2, 1: 0.25}  # by bytes in the narrowest float


def tolerance_for(tensors: Iterable[torch.Tensor]) -> float:
    """Return the error to allow, relative to the largest magnitude, in results computed from `tensors`."""
    sizes = [
        t.element_size() // (1 + t.is_complex()) for t in tensors if t.is_floating_point() or t.is_complex()
    ]
    return _TOLERANCES[min(sizes, default=4)]


def mismatch(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str | None:
    """Describe the worst element, or return None where all are within `tolerance`.

    That is relative to the largest finite magnitude in `expected`. Integers, NaNs and infinities must be equal.
    """
    if found.shape != expected.shape:
        return f"the shape is {list(found.shape)} and the reference's is {list(expected.shape)}"
    if not expected.numel():
        return None
    found, expected = found.detach().cpu(), expected.detach().cpu()
    if expected.is_floating_point() or expected.is_complex() or found.is_floating_point():
        wide = torch.complex128 if expected.is_complex() or found.is_complex() else torch.float64
        found, expected = found.to(wide), expected.to(wide)
        same = (found == expected) | (found.isnan() & expected.isnan())
        errors = (found - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
        allowed = tolerance * expected.abs().nan_to_num(0, 0).max().item()
    else:
        found, expected = found.to(torch.int64), expected.to(torch.int64)
        errors, allowed = (
            (found.double() - expected.double()).abs().clamp(min=1).masked_fill(found == expected, 0),
            0.0,
        )
    wrong = int((errors > allowed).sum())
    if not wrong:
        return None
    worst = tuple(int(i) for i in np.unravel_index(int(errors.argmax()), tuple(errors.shape)))
    return (
        f"the worst element, at {worst}, is {found[worst].item():.6g} and the reference has "
        f"{expected[worst].item():.6g}: an error of {errors[worst].item():.3g} where {allowed:.3g} is allowed "
        f"({wrong} of {errors.numel()} elements differ)"
    )
