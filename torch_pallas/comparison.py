"""Say how a tensor differs from its reference."""

import math
from collections.abc import Iterable

import numpy as np
import torch

from torch_pallas.errors import KernelError

TOLERANCES = {8: 1e-9, 4: 1e-4, 2: 3e-2, 1: 0.25}  # by bytes in the narrowest float
_MASK = -9e3  # the values that mask logits start at about -1e4


def has_fractions(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def tolerance_for(tensors: Iterable[torch.Tensor]) -> float:
    """Return the error to allow, relative to the largest magnitude, in results computed from `tensors`."""
    sizes = [t.element_size() // (1 + t.is_complex()) for t in tensors if has_fractions(t)]
    return TOLERANCES[min(sizes, default=4)]


def gradient_seed(seed: int) -> int:
    """Return a seed for cotangents that differs from the inputs'. A norm's VJP along its input is nearly zero."""
    return (seed + 0x9E3779B9) % 2**63


def differing(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> torch.Tensor:
    """Return which elements `mismatch` objects to."""
    actual, expected = _widened(actual, expected)
    errors, allowed = _errors(actual, expected, tolerance)
    return errors > allowed


def mismatch(actual: torch.Tensor, expected: torch.Tensor, tolerance: float) -> str | None:
    """Describe the worst element, or return None where all are within `tolerance`.

    That is relative to the largest finite magnitude in `expected`, apart from mask values such as -1e30.
    Integers, NaNs and infinities must be equal.
    """
    if actual.shape != expected.shape:
        return f"the shape is {list(actual.shape)} and the reference's is {list(expected.shape)}"
    if not expected.numel():
        return None
    actual, expected = _widened(actual, expected)
    errors, allowed = _errors(actual, expected, tolerance)
    wrong = errors > allowed
    if not wrong.any():
        return None
    worst = tuple(int(i) for i in np.unravel_index(int(errors.where(wrong, 0).argmax()), tuple(errors.shape)))
    ours, theirs = (format(t[worst].item(), ".6g" if has_fractions(t) else "d") for t in (actual, expected))
    return (
        f"the worst element, at {worst}, is {ours} and the reference has {theirs}: an error of "
        f"{errors[worst].item():.3g} where {allowed[worst].item():.3g} is allowed "
        f"({int(wrong.sum())} of {errors.numel()} elements differ)"
    )


def unchecked(expected: torch.Tensor) -> str | None:
    """Describe where `expected` is NaN, if anywhere. `mismatch` treats NaNs as equal, so it checks nothing there."""
    nans = expected.isnan()
    if not nans.any():
        return None
    return (
        f"the reference is NaN in {int(nans.sum())} of {nans.numel()} elements, from "
        f"{tuple(nans.nonzero()[0].tolist())} on, so nothing can be checked there"
    )


def _widened(*pair: torch.Tensor) -> list[torch.Tensor]:
    dtype = torch.int64
    if any(map(has_fractions, pair)):
        is_double = any(t.dtype in (torch.float64, torch.complex128) or not has_fractions(t) for t in pair)
        dtype = torch.float64 if is_double else torch.float32
        dtype = dtype.to_complex() if any(t.is_complex() for t in pair) else dtype
    return [tensor.detach().cpu().to(dtype) for tensor in pair]


def _errors(
    actual: torch.Tensor, expected: torch.Tensor, tolerance: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each element's error, and what it may be."""
    if not 0 <= tolerance < math.inf:
        raise KernelError(
            f"A tolerance of {tolerance} checks nothing.", remedy="Use a fraction, such as 1e-3."
        )
    if not has_fractions(expected):
        errors = (actual.double() - expected.double()).abs().clamp(min=1).masked_fill(actual == expected, 0)
        return errors, torch.zeros_like(errors)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    errors = (actual - expected).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
    sizes = expected.abs().nan_to_num(0, 0)
    return errors, tolerance * sizes.clamp(min=_scale(expected.real, sizes))


def _scale(values: torch.Tensor, sizes: torch.Tensor) -> float:
    """Return the largest magnitude. One mask value would hide any error elsewhere, so those do not count."""
    largest = float(sizes.max()) if sizes.numel() else 0.0
    if largest < -_MASK:
        return largest
    rest = float(sizes.masked_fill(values < min(_MASK, -largest / 4), 0).max())
    return rest if 0 < rest < largest / 100 else largest
