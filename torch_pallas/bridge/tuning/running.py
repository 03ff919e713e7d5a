"""Run a search from the middle of the user's program: on which device, in which thread, and what it prints."""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from torch_pallas._private import chips, torch_state, torch_xla_api
from torch_pallas.bridge.keys.signature import Signature, Spec
from torch_pallas.bridge.plan import Mask
from torch_pallas.bridge.tuning.search import UNCOMPARED, Request, Status, Steps, search
from torch_pallas.bridge.tuning.values import Given, is_steering
from torch_pallas.costs.tables import LARGEST
from torch_pallas.errors import KernelWarning
from torch_pallas.progress import Progress
from torch_pallas.reports.tuning import Tuning, statics_text
from torch_pallas.targets import CPU

_BYTES = (torch.bool, torch.int8, torch.uint8)


def is_table(spec: Spec) -> bool:
    """Whether an estimate can use the tensor's values."""
    is_integer = not (spec.dtype.is_floating_point or spec.dtype.is_complex)
    return (
        is_integer and (spec.dtype.itemsize > 1 or spec.dtype in _BYTES) and math.prod(spec.shape) <= LARGEST
    )


def differentiated(
    signature: Signature, tensors: Sequence[torch.Tensor], backward: bool | None = None
) -> Mask:
    """The inputs whose gradients a call needs, or () if there are none. `backward` asks for some, or for none."""
    wanted = tuple(tensor.requires_grad for tensor in tensors)
    if backward and not any(wanted):
        wanted = tuple(spec.dtype.is_floating_point or spec.dtype.is_complex for spec in signature.specs)
    return wanted if any(wanted) and (torch.is_grad_enabled() if backward is None else backward) else ()


def given_values(
    signature: Signature, tensors: Sequence[torch.Tensor], takes: Callable[[Spec], bool] = is_steering
) -> Given:
    """Copy the tensors that may steer the kernel, where that neither runs a lazy graph nor disturbs a tracer."""
    given: list[torch.Tensor | None] = [None] * len(signature.specs)
    for position, tensor in enumerate(() if torch_state.is_observed() else tensors):
        is_plain = type(tensor) in torch_state.PLAIN_TENSORS and not tensor.is_meta
        if is_plain and takes(signature.specs[position]):
            is_pending = tensor.device.type == "xla" and torch_xla_api.pending([tensor])
            given[position] = None if is_pending else tensor.detach().to("cpu", copy=True)
    return given


def can_time(signature: Signature, given: Given) -> bool:
    """Whether the signature's device is its target, and timing there is safe."""
    device = signature.device
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    # Ranks that chose differently would compile different programs, or round differently.
    if is_distributed and torch.distributed.get_world_size() > 1:
        return False
    if device.type == "xla" and torch_xla_api.has_peers():
        return False
    if device.type == "cpu":
        return signature.target == CPU
    if device.type == "meta" or (device.type == "cuda" and signature.target == CPU):
        return False
    # Made-up indices may lead a kernel out of bounds, which halts an accelerator.
    return all(tensor is not None for spec, tensor in zip(signature.specs, given) if is_steering(spec))


def run(request: Request, quiet_seconds: float) -> Tuning:
    """Progress shows once the search has taken `quiet_seconds`."""
    steps, name = search(request), request.signature.definition.name
    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(
            Progress(1, f"tuning {name} for {request.signature.target}", quiet_seconds)
        )
        # A new thread is outside the caller's modes, tracers and transforms. It would wait for ever for a trace
        # of ours that the caller is in, and that has left them already.
        thread = stack.enter_context(ThreadPoolExecutor(1)) if chips.target() is None else None
        while isinstance(
            step := thread.submit(advanced, steps).result() if thread else advanced(steps), Status
        ):
            progress.report(step.doing, step.done, step.total)
        progress.conclude(statics_text(step.best))
    for note in step.notes:
        if note.startswith(UNCOMPARED):
            warnings.warn(f"In tuning {name}: {note}", KernelWarning, stacklevel=3)
    return step


def advanced(steps: Steps[Tuning]) -> Status | Tuning:
    try:
        return next(steps)
    except StopIteration as end:
        return end.value
