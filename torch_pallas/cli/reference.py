"""Choose inputs that a kernel can take, and compute what it means for them on the CPU."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from torch_pallas import executor
from torch_pallas._private import jaxprs
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.plan import Plan
from torch_pallas.bridge.tuning.inputs import index_limit
from torch_pallas.cli.arguments import Invocation
from torch_pallas.cli.tensors import Described, filled
from torch_pallas.comparison import TOLERANCES, differing, has_fractions, mismatch, tolerance_for
from torch_pallas.errors import KernelError, UnsupportedError
from torch_pallas.ir.program import Program

_COPIES = 3  # that a simulation holds, at the least
_GIVE_VALUES = 'Give values that the kernel can take, as in "f32[8, 128]=0.5..2" or "i32[4]=0,2,5,9".'


@dataclass(frozen=True)
class Reference:
    fills: list[str]
    inputs: list[torch.Tensor]
    results: dict[str, torch.Tensor]
    unwritten: dict[str, torch.Tensor]  # masks of the elements that come from memory that nothing wrote
    tolerance: float

    def faults(self, actual: list[torch.Tensor]) -> list[str]:
        faults = []
        for (name, expected), result in zip(self.results.items(), actual, strict=True):
            if name in self.unwritten and result.shape == expected.shape:
                result = torch.where(self.unwritten[name], expected, result)
            if fault := mismatch(result, expected, self.tolerance):
                faults.append(f"{name}: {fault}")
        return faults

    @property
    def undefined(self) -> int:
        """How many elements are NaN by the kernel's own arithmetic."""
        nans = {name: result.isnan() for name, result in self.results.items()}
        return sum(
            int((nan & ~self.unwritten[n] if n in self.unwritten else nan).sum()) for n, nan in nans.items()
        )


def reference_for(call: Invocation, plan: Plan, seed: int, tolerance: float | None) -> Reference:
    """Use the first of a few choices of inputs that gives no error and no NaN, or else the best of them."""
    _refuse_if_too_large(plan.program)
    tried: list[Reference] = []
    errors: list[KernelError] = []
    for fills in dict.fromkeys(_choices(call.tensors, plan.program)):
        generator = torch.Generator().manual_seed(seed)
        inputs = [filled(tensor, fill, generator) for tensor, fill in zip(call.tensors, fills)]
        try:
            results = dict(zip(trees.leaf_paths(plan.traced.results, "result"), plan.runner(inputs)))
        except KernelError as error:
            errors.append(error)
            continue
        allowed = _tolerance(plan.program, [*inputs, *results.values()]) if tolerance is None else tolerance
        tried.append(Reference(list(fills), inputs, results, _unwritten(plan, inputs, results), allowed))
        if not tried[-1].undefined:
            break
    if not tried:
        raise errors[0]
    return min(tried, key=lambda reference: reference.undefined)


def refuse_if_meaningless(reference: Reference, program: Program, allow_unwritten: bool) -> None:
    """Raise if the reference is uninitialised or all NaN, since any target would then match it."""
    if reference.unwritten and not allow_unwritten:
        raise KernelError(
            f"The results of {program.name} depend on memory that it never wrote, which is arbitrary on a chip.",
            location=program.kernel_location,
            details=[
                f"{name}: {int(mask.sum())} of {mask.numel()} elements, from {tuple(mask.nonzero()[0].tolist())} on"
                for name, mask in reference.unwritten.items()
            ],
            remedy="Zero each accumulator at its first step, under pl.when; make the grid cover the output; and "
            "mask the padding of a last block before a reduction. If they are never used, pass --allow-unwritten.",
        )
    total = sum(result.numel() for result in reference.results.values())
    if total and total == reference.undefined + sum(int(mask.sum()) for mask in reference.unwritten.values()):
        raise KernelError(
            f"Every result of {program.name} is NaN or unwritten for these inputs, so there is nothing to compare.",
            location=program.location,
            remedy=_GIVE_VALUES,
        )


def _refuse_if_too_large(program: Program) -> None:
    size = sum(aval.size * aval.dtype.itemsize for aval in (*program.in_avals, *program.out_avals))
    if _COPIES * size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise UnsupportedError(
            f"The inputs and results of {program.name} take {size / 2**30:,.1f} GiB, too much to simulate here.",
            remedy="Use smaller shapes.",
        )


def _choices(tensors: list[Described], program: Program) -> Iterator[tuple[str, ...]]:
    limit = index_limit([tensor.meta for tensor in tensors], program)
    for highest in (limit - 1, 1, 0):
        for floats in ("randn", "0.1..0.9"):
            yield tuple(tensor.fill or _default(tensor, floats, highest) for tensor in tensors)


def _default(tensor: Described, floats: str, highest: int) -> str:
    if has_fractions(tensor.meta):
        return floats
    if tensor.dtype == torch.bool:
        return "0..1"
    # Bytes are quantised data far more often than indices.
    if tensor.dtype.itemsize == 1 and highest > 1:
        return "-128..127" if tensor.dtype.is_signed else "0..255"
    return f"0..{min(highest, torch.iinfo(tensor.dtype).max)}"


def _tolerance(program: Program, tensors: list[torch.Tensor]) -> float:
    """A 16-bit value inside the kernel can round either way when a sum before it changes its order."""
    avals = (var.aval for eqn in jaxprs.equations(program.jaxpr) for var in eqn.outvars)
    has_halves = any(str(getattr(aval, "dtype", "")) in ("bfloat16", "float16") for aval in avals)
    return max(tolerance_for(tensors), TOLERANCES[2] if has_halves else 0)


def _unwritten(
    plan: Plan, inputs: list[torch.Tensor], results: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Run again with zeros in fresh memory, where the first run had NaN or an extreme, and see what changes."""
    if all(has_fractions(result) and not result.isnan().any() for result in results.values()):
        return {}
    with plan.tracing():
        zeroed = executor.run_program(plan.program, differentiable=True)
    again = Plan(plan.signature, replace(plan.traced, program=zeroed)).runner(inputs)
    masks = {
        name: result.isnan() & ~other.isnan() if has_fractions(result) else differing(other, result, 0)
        for (name, result), other in zip(results.items(), again)
    }
    return {name: mask for name, mask in masks.items() if mask.any()}
