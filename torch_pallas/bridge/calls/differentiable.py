"""Plans as nodes of torch's autograd, and under `torch.func`."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from torch_pallas._private import torch_state
from torch_pallas.backends.place import Runner
from torch_pallas.bridge.calls.launch import launch
from torch_pallas.bridge.graphs import symbolic
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.signature import caller
from torch_pallas.bridge.plan import Mask, Plan
from torch_pallas.errors import GradientError, KernelError

logger = logging.getLogger(__name__)


def apply(plan: Plan, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Run `plan`, recording it for whichever of torch's transforms are on."""
    if torch_state.in_func_transform() or torch_state.in_forward_ad():
        return TransformedKernel.apply(plan, *tensors)
    tensors = torch_state.outside_transforms(tensors)
    wanted = wanted_of(tensors)
    return recording(plan, wanted).apply(tensors) if any(wanted) else launch(plan, tensors)


def wanted_of(tensors: Sequence[torch.Tensor]) -> Mask:
    enabled = torch.is_grad_enabled()
    return tuple([enabled and tensor.requires_grad for tensor in tensors])


@dataclass(frozen=True)
class Recording:
    """How to run a plan so that the gradients of the `wanted` inputs can be had later."""

    plan: Plan
    wanted: Mask
    forward: Plan  # gives the plan's results, then the residuals
    results: int
    saved: tuple[int, ...]  # positions in the inputs followed by the forward's results
    needed: int  # how many of those the backward takes; the rest are the inputs, for a second derivative
    step: str = "backward"  # derives the plan that takes those and the cotangents
    direct: Runner | None = None  # the forward, where the caller has made sure that nothing observes it

    def apply(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return _record(self, *tensors)


def recording(plan: Plan, wanted: Mask) -> Recording:
    def make() -> Recording:
        inputs, results = len(wanted), len(plan.outputs)
        if plan.failure_of_gradient(wanted) is not None:
            # The forward still works, and the backward raises.
            return Recording(plan, wanted, plan, results, (), 0)
        saved = plan.gradient(wanted).saved
        if plan.parent is None and any(static.mutables for static in trees.statics_in(plan.signature.tree)):
            _trace_backward_now(plan, wanted)
        if all(position < inputs + results for position in saved):
            return Recording(plan, wanted, plan, results, saved, len(saved))
        return Recording(
            plan, wanted, plan.derived("forward", wanted), results, (*saved, *range(inputs)), len(saved)
        )

    return plan.part(("recording", wanted), make)


def _trace_backward_now(plan: Plan, wanted: Mask) -> None:
    """Trace the user's backward during the forward, since the statics that it reads may change later."""
    used = tuple(spec.dtype.is_floating_point or spec.dtype.is_complex for spec in plan.outputs)
    # A failure is not remembered, so the backward raises it again.
    with contextlib.suppress(KernelError):
        backward = plan.derived("backward", wanted, used)
        backward.part("unchanged", lambda: backward.program)


def for_symbolic_sizes(recording: Recording, tensors: Sequence[torch.Tensor]) -> Recording:
    """Residuals fix a graph to the present sizes. Specialise it if allowed, and else save only the inputs."""
    plan, inputs = recording.plan, len(tensors)
    if any(position >= inputs for position in recording.saved):
        if symbolic.can_specialise(tensors) and not plan.signature.definition.is_ours:
            symbolic.specialise(tensors)
            return recording
        logger.info(
            "the sizes of %s stay symbolic, so its backward runs the forward again", plan.program.name
        )
    return replace(recording, forward=plan, saved=tuple(range(inputs)), needed=inputs, step="pullback")


def _refuse_changed_statics(plan: Plan) -> None:
    for static in trees.statics_in(plan.signature.tree):
        if not static.is_current():
            raise GradientError(
                f"The static argument {static} of {plan.signature.definition.name} has changed since the forward, "
                "so the backward would be traced for another value.",
                location=caller(),
                remedy="Pass a new object in place of changing that one.",
            )


def _spread(wanted: Mask, grads: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    remaining = iter(grads)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def _gradients(
    plan: Plan, step: str, wanted: Mask, saved: Sequence[torch.Tensor], grads: Sequence[torch.Tensor | None]
) -> list[Any]:
    used = tuple(grad is not None for grad in grads)
    if not any(used):
        return [None] * len(wanted)
    # The gradient from a sparse embedding is sparse.
    operands = [*saved, *(grad.to_dense() if grad.is_sparse else grad for grad in grads if grad is not None)]
    plan = plan.derived(step, wanted, used)
    if plan.signature.definition.rule is not None:
        plan.part("unchanged", lambda: _refuse_changed_statics(plan))
    axes = tuple(0 if torch_state.is_legacy_batched(operand) else None for operand in operands)
    if 0 not in axes:
        return _spread(wanted, apply(plan, operands))
    operands = [x if axis is None else torch_state.legacy_unbatch(x) for x, axis in zip(operands, axes)]
    batches = apply(plan.derived("batched", axes, len(operands[axes.index(0)])), operands)
    return _spread(wanted, [torch_state.legacy_batch(batch) for batch in batches])


class PallasKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, recording: Recording, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = recording.direct(tensors) if recording.direct else launch(recording.forward, tensors)
        values = (*tensors, *results)
        ctx.recording = recording
        ctx.save_for_backward(*[values[position] for position in recording.saved])
        ctx.set_materialize_grads(False)
        return tuple(results[: recording.results])

    @staticmethod
    @torch_state.opaque_to_dynamo
    def backward(ctx: FunctionCtx, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        recording, saved = ctx.recording, ctx.saved_tensors
        if torch.is_grad_enabled() and len(saved) > recording.needed:
            # Residuals are outside torch's graph, so a gradient that has a gradient starts from the inputs.
            return None, *_gradients(
                recording.plan, "pullback", recording.wanted, saved[recording.needed :], grads
            )
        return None, *_gradients(
            recording.plan, recording.step, recording.wanted, saved[: recording.needed], grads
        )


_record = torch_state.bare_apply(PallasKernel)


class TransformedKernel(torch.autograd.Function):
    """The `autograd.Function` for `torch.func`. It saves the inputs, as each level may want other gradients."""

    @staticmethod
    def forward(plan: Plan, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(launch(plan, tensors))

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.plan, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.inexact = tuple(result.is_floating_point() or result.is_complex() for result in output)
        ctx.mark_non_differentiable(*(result for result, inexact in zip(output, ctx.inexact) if not inexact))

    @staticmethod
    @torch_state.opaque_to_dynamo
    def backward(ctx: FunctionCtx, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, *_gradients(
            ctx.plan, "pullback", tuple(ctx.needs_input_grad[1:]), ctx.saved_tensors, grads
        )

    @staticmethod
    def jvp(ctx: FunctionCtx, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        moving = tuple(tangent is not None for tangent in tangents)
        operands = [*ctx.saved_tensors, *(tangent for tangent in tangents if tangent is not None)]
        return tuple(_spread(ctx.inexact, apply(ctx.plan.derived("pushforward", moving), operands)))

    @staticmethod
    def vmap(
        info: Any, in_dims: tuple[int | None, ...], plan: Plan, *tensors: torch.Tensor
    ) -> tuple[Any, Any]:
        results = tuple(apply(plan.derived("batched", tuple(in_dims[1:]), int(info.batch_size)), tensors))
        return results, (0,) * len(results)
