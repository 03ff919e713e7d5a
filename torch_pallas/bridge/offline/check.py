"""`tp.check_backward`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_pallas.bridge.kernel import Kernel
from torch_pallas.bridge.keys.definition import location_of
from torch_pallas.bridge.keys.signature import caller
from torch_pallas.bridge.offline.lowered import gradient_masks, plan_on
from torch_pallas.bridge.plan import Mask, Plan
from torch_pallas.bridge.simulation import SIMULATION
from torch_pallas.bridge.tuning.inputs import rounding_of
from torch_pallas.comparison import gradient_seed, mismatch, unchecked
from torch_pallas.errors import GradientError, KernelError
from torch_pallas.targets import CPU


def check_backward(
    kernel: Kernel[Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
    seed: int = 0,
) -> None:
    """Raise `GradientError` if a kernel's backward differs from JAX's gradient of its steps, or if that holds NaN.

        tp.check_backward(rms_norm, (x, weight))

    Both run on the CPU. Under `tp.simulate`, the kernel's backward is simulated. The gradients of the tensors that
    require grad are checked, or of all floating tensors if none does.

    Args:
        tolerance: relative to the largest magnitude in each reference gradient. By default it follows the dtypes.
        seed: for the random gradients of the results.
    """
    plan, tensors = plan_on(kernel, args, kwargs, SIMULATION.target or CPU, "tp.check_backward")
    plain, _ = plan_on(kernel, args, kwargs, CPU, "tp.check_backward")
    if any(tensor.is_meta for tensor in tensors):
        raise KernelError("tp.check_backward needs tensors with values, not meta tensors.", location=caller())
    wanted, used = gradient_masks(plan, tensors)
    tensors = [tensor.detach().cpu() for tensor in tensors]
    generator = torch.Generator().manual_seed(gradient_seed(seed))
    specs = [spec for spec, is_used in zip(plan.outputs, used) if is_used]
    grads = [torch.randn(spec.shape, generator=generator, device="cpu").to(spec.dtype) for spec in specs]
    actual = _gradients(plan, wanted, used, tensors, grads, reference=False)
    expected = _gradients(plain, wanted, used, tensors, grads, reference=True)
    if tolerance is None:
        tolerance = rounding_of(plain.program)
    names = [name for name, is_wanted in zip(plan.signature.names, wanted) if is_wanted]
    definition = plan.signature.definition
    if undefined := {name: fault for name, grad in zip(names, expected) if (fault := unchecked(grad))}:
        raise GradientError(
            f"The gradient of {definition.name} for `{'`, `'.join(undefined)}` is NaN at these inputs.",
            location=definition.location,
            details=[f"{name}: {fault}" for name, fault in undefined.items()],
            remedy="Use inputs at which the kernel is differentiable. A branch that jnp.where discards still gets "
            "a gradient, so give it a safe operand, as in jnp.where(ok, jnp.sqrt(jnp.where(ok, x, 1)), 0).",
        )
    faults = {
        name: fault
        for name, *pair in zip(names, actual, expected)
        if (fault := mismatch(pair[0], pair[1], tolerance))
    }
    if faults:
        raise GradientError(
            f"The backward of {definition.name} gives a wrong gradient for `{'`, `'.join(faults)}`.",
            location=location_of(definition.rule or definition.function),
            details=[f"{name}: {fault}" for name, fault in faults.items()],
            remedy="Correct the rule (@backward, jax.custom_vjp or custom_jvp), or remove it to get the derived one.",
        )


def _gradients(
    plan: Plan,
    wanted: Mask,
    used: Mask,
    tensors: list[torch.Tensor],
    grads: list[torch.Tensor],
    reference: bool,
) -> list[torch.Tensor]:
    values = [*tensors, *plan.derived("forward", wanted, reference).runner(tensors)]
    saved = [values[position] for position in plan.gradient(wanted, reference).saved]
    return plan.derived("backward", wanted, used, reference).runner([*saved, *grads])
