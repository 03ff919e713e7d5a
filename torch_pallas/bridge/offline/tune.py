"""`tp.tune`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_pallas.bridge.kernel import Kernel
from torch_pallas.bridge.keys.signature import Signature, caller, left_to_tune, signature_of
from torch_pallas.bridge.keys.space import checked_space
from torch_pallas.bridge.offline.lowered import signature_on
from torch_pallas.bridge.simulation import SIMULATION
from torch_pallas.bridge.tuning import running
from torch_pallas.bridge.tuning.search import Request
from torch_pallas.bridge.tuning.values import Given
from torch_pallas.costs.chips import chip_of
from torch_pallas.errors import GradientError, KernelError
from torch_pallas.reports.tuning import Tuning
from torch_pallas.targets import CPU, Target, find_target


def tune(
    kernel: Kernel[Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    space: Mapping[str, Sequence[Any]] | None = None,
    target: str | Target | None = None,
    backward: bool | None = None,
    tolerance: float | None = None,
    progress: bool = True,
) -> Tuning:
    """Choose a kernel's static arguments: by timing if the tensors are on `target`, and else by estimate.

        tuning = tp.tune(matmul, (x, y), space={"block": (128, 256, 512)}, target="v5e")
        matmul(x, y, **tuning.best)

    A candidate that does not trace, fit or compile, or that changes the result, is rejected, and `tuning.trials`
    says why. Meta tensors will do. The outcome is kept in the disk cache.

    Args:
        space: the values to try for each parameter. It adds to the kernel's own `tune=`.
        target: by default the simulated target, or the accelerator that the tensors are on, or else "v5e".
        backward: count the backward's time too, and compare gradients as well as results. By default it
            counts if a tensor requires grad and grad mode is on.
        tolerance: between candidates' results, relative to their largest magnitude. By default it follows the dtypes.
        progress: show it on standard error.
    """
    request = request_for(kernel, args, kwargs, space, target, backward, tolerance)
    return running.run(request, 0 if progress else math.inf)


def request_for(
    kernel: Kernel[Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    space: Mapping[str, Sequence[Any]] | None,
    target: str | Target | None,
    backward: bool | None,
    tolerance: float | None,
    *,
    device: torch.device | None = None,
    given: Given | None = None,
) -> Request:
    """For meta tensors, `device` is where to time, and `given` holds the values that are known."""
    signature, tensors = signature_on(kernel, args, kwargs, CPU, "tp.tune")
    signature = _placed(_with_space(signature, space), tensors, target)
    signature = replace(signature, device=device or signature.device)
    signature.arguments  # noqa: B018 (a wrong call is not the candidates' fault)
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
        raise KernelError(f"tolerance={tolerance!r} is not a number from 0 up.", location=caller())
    given = running.given_values(signature, tensors) if given is None else given
    is_timed = running.can_time(signature, given)
    if not is_timed:
        chip_of(signature.target)
    wanted = running.differentiated(signature, tensors, backward)
    if backward and not wanted:
        definition = signature.definition
        raise GradientError(
            f"{definition.name} has no backward: none of its tensors is floating.",
            location=definition.location,
        )
    return Request(
        signature, left_to_tune(signature.definition, signature.tree), given, is_timed, wanted, tolerance
    )


def _with_space(signature: Signature, space: Mapping[str, Sequence[Any]] | None) -> Signature:
    definition = signature.definition
    if space is None and not left_to_tune(definition, signature.tree):
        raise KernelError(
            f"Cannot tune {definition.name}: there is no space, or the call gives all of its parameters.",
            location=caller(),
            remedy='Pass one, as in space={"block": (128, 256, 512)}.',
        )
    added = () if space is None else checked_space(space, definition.name, definition.signature, caller())
    definition = replace(definition, tune=tuple((dict(definition.tune) | dict(added)).items()))
    if fixed := dict(added).keys() - dict(left_to_tune(definition, signature.tree)).keys():
        raise KernelError(
            f"Cannot tune {definition.name}: `{min(fixed)}` is both in the space and among the arguments.",
            location=caller(),
            remedy="Leave it out of one of them.",
        )
    return replace(signature, definition=definition)


def _placed(signature: Signature, tensors: Sequence[torch.Tensor], target: str | Target | None) -> Signature:
    """On the tensors' own device if that is the target. Otherwise only the CPU runs anything."""
    if any(tensor.is_meta for tensor in tensors):  # integers with values may stand beside them
        tensors = [torch.empty_like(tensor, device="meta") for tensor in tensors]
    own = signature_of(signature.definition, signature.tree, tensors, None)
    if target is None:
        target = SIMULATION.target or ("v5e" if own.target == CPU else own.target)
    chosen = find_target(target)
    return own if own.target == chosen and own.device.type != "meta" else replace(signature, target=chosen)
