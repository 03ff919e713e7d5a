"""`tp.lower`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_pallas import costs, reports
from torch_pallas._private import jax_config
from torch_pallas.autograd import is_inexact
from torch_pallas.backends import judges
from torch_pallas.backends.family import Module, Payload, Report
from torch_pallas.backends.place import family_of
from torch_pallas.bridge.kernel import Kernel, definition_of
from torch_pallas.bridge.keys.signature import Signature, caller, specs_of, split
from torch_pallas.bridge.plan import Mask, Plan
from torch_pallas.bridge.planning import plan_of
from torch_pallas.bridge.tuning.candidates import arguments_for, saved_arguments
from torch_pallas.bridge.tuning.running import differentiated, given_values, is_table
from torch_pallas.errors import GradientError, KernelError
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Rewrite
from torch_pallas.targets import Target, find_target


class HasModule:
    """What a lowered kernel and a lowered step both show."""

    module: Module

    @property
    def stablehlo(self) -> str:
        """The text of the StableHLO module."""
        return self.module.stablehlo

    @property
    def payloads(self) -> list[Payload]:
        """A `Payload` for each kernel in the module."""
        return list(self.module.payloads)

    @property
    def rewrites(self) -> list[Rewrite]:
        """A `Rewrite` for each repair. Empty if none was needed."""
        return list(self.module.program.rewrites)


@dataclass(frozen=True, repr=False)
class Lowered(HasModule):
    """A kernel that has been repaired and lowered for a target. `tp.lower` makes one.

    Printing it gives the report of `torch-pallas explain`, and a notebook adds the picture.
    """

    target: Target
    program: Program  # before any repair
    module: Module
    plan: Plan
    arguments: Sequence[costs.Argument] = ()

    def compile(self) -> Report:
        """Run the target's compiler, with no device, and return its `Report`.

        Raises `CompileError` if the compiler refuses the kernel, and `MissingPackageError` if it is not installed.
        """
        with self.plan.running():
            return family_of(self.target).compile(self.module, self.target)

    def judge(self) -> judges.Verdict:
        """Like `compile`, but use Mosaic's layout passes where libtpu is not installed.

        Returns a `Verdict` that names what checked the kernel, or raises `CompileError`.
        """
        with self.plan.running():
            return judges.judge(self.module, self.target)

    def estimate(self) -> reports.Profile:
        """Return an `Estimate` of the time and memory on the target. Printed, it ends with what to change."""
        with self.plan.running():
            estimate = costs.estimate_program(
                self.module.program, self.target, self.program, self.arguments, compiles=True
            )
        return reports.Profile.of(estimate)

    @property
    def explanation(self) -> reports.Explanation:
        with self.plan.running():
            return reports.explain(self.program, self.target, self.rewrites, self.module.program)

    @property
    def svg(self) -> str:
        """A picture of how blocks and hardware tiles cover each operand."""
        return reports.as_svg(self.explanation)

    def __repr__(self) -> str:
        return reports.as_text(self.explanation)

    def _repr_html_(self) -> str:
        return reports.as_html(self.explanation)


def lower(
    kernel: Kernel[Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str | Target = "v5e",
    backward: bool = False,
) -> Lowered:
    """Repair and lower a kernel for `target`, with no device, and return a `Lowered`.

        tp.lower(rms_norm, (x, weight), {"eps": 1e-5}, target="v5e").compile()

    The result is the program that would run on that chip. The tensors may be meta tensors.

    Args:
        backward: lower the backward instead, for the tensors that require grad, or for all floating tensors if none
            does. If it needs residuals, the forward that saves them is included.
    """
    plan, tensors = plan_on(kernel, args, kwargs, find_target(target), "tp.lower", backward)
    arguments = arguments_for(plan.signature, given_values(plan.signature, tensors, is_table))
    if backward:
        program, arguments = _backward(plan, *gradient_masks(plan, tensors), arguments)
    else:
        program = plan.program.replace(donated=plan.signature.mutated)
    program = plan.with_target_types(program)
    repaired = plan.repair(program)
    with plan.running():
        module = family_of(plan.signature.target).lower(repaired, plan.signature.target)
    return Lowered(plan.signature.target, program, module, plan, arguments)


def plan_on(
    kernel: Kernel[Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    target: Target,
    taker: str,
    backward: bool = False,
) -> tuple[Plan, list[torch.Tensor]]:
    """Return the plan that CPU tensors like these would get for `target`, and the call's tensors."""
    signature, tensors = signature_on(kernel, args, kwargs, target, taker)
    return plan_of(signature, tensors, differentiated(signature, tensors, backward or None)), tensors


def signature_on(
    kernel: Kernel[Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None, target: Target, taker: str
) -> tuple[Signature, list[torch.Tensor]]:
    definition = definition_of(kernel, taker)
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise KernelError(
            f"{taker} takes the kernel's arguments as a tuple and its keywords as a dict.",
            location=caller(),
            remedy=f'Write {taker}({definition.name}, (x,), {{"eps": 1e-5}}).',
        )
    tree, tensors = split(definition, *kernel.prepared(args, kwargs or {}))
    specs = specs_of(definition, tree, tensors)
    return Signature(definition, tree, specs, torch.device("cpu"), target, jax_config.current()), tensors


def gradient_masks(plan: Plan, tensors: Sequence[torch.Tensor]) -> tuple[Mask, Mask]:
    """Return the inputs to differentiate by, and the results that can have a gradient."""
    wanted = tuple(tensor.requires_grad for tensor in tensors)
    if not any(wanted):
        wanted = tuple(is_inexact(aval) for aval in plan.program.in_avals)
    used = tuple(is_inexact(aval) for aval in plan.program.out_avals)
    if not any(wanted) or not any(used):
        raise GradientError(
            f"{plan.program.name} has no backward: none of its {'results' if any(wanted) else 'tensors'} is floating.",
            location=plan.program.location,
        )
    return wanted, used


def _backward(
    plan: Plan, wanted: Mask, used: Mask, arguments: list[costs.Argument]
) -> tuple[Program, list[costs.Argument]]:
    """Return the program, and what is known of its arguments."""
    gradient, backward = plan.gradient(wanted), plan.derived("backward", wanted, used).program
    backward = backward.replace(rewrites=tuple(dict.fromkeys([*plan.program.rewrites, *backward.rewrites])))
    inputs, saved = len(wanted), gradient.saved
    if all(position < inputs + len(used) for position in saved):
        return backward, saved_arguments(arguments, saved)

    def both(*arrays: Any) -> list[Any]:
        values = [*arrays[:inputs], *gradient.forward(*arrays[:inputs])]
        return backward(*(values[position] for position in saved), *arrays[inputs:])

    with plan.tracing():
        whole = backward.retrace(both, [*plan.program.in_avals, *backward.in_avals[len(saved) :]])
    return whole.replace(long_inputs=plan.program.long_inputs), arguments
