"""Run a plan on tensors: directly, or through the custom op if a mode, a tracer or the profiler is active."""

from collections.abc import Sequence

import torch

from torch_pallas._private import torch_state
from torch_pallas.bridge.calls import autocast
from torch_pallas.bridge.graphs.handles import handle_of
from torch_pallas.bridge.plan import Plan


def is_unobserved(tensors: Sequence[torch.Tensor]) -> bool:
    for tensor in tensors:
        if type(tensor) not in torch_state.PLAIN_TENSORS or tensor.is_meta:
            return False
    return not torch_state.is_observed()


def launch(plan: Plan, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Run the plan. Autograd must be off, or no tensor may require grad."""
    return plan.runner(tensors) if is_unobserved(tensors) else through_op(plan, tensors)


def through_op(plan: Plan, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    captured = torch.compiler.is_compiling() or torch_state.is_recording_graph()
    op = plan.op
    handle = handle_of(plan, captured=captured)
    device = plan.signature.device
    if torch_state.may_have_rules(op) and autocast.is_on(device):
        # The call's tensors are cast already, and the op's rule must not reach residuals or gradients.
        with torch.autocast(device.type, enabled=False):
            return op(list(tensors), handle)
    return op(list(tensors), handle)
