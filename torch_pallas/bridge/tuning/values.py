"""Run candidates on the same inputs, and compare what they give with what the reference gives."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from torch_pallas.bridge.keys.signature import Signature, Spec
from torch_pallas.bridge.tuning.candidates import Candidate, Tensors
from torch_pallas.bridge.tuning.inputs import index_limit, rounding_of
from torch_pallas.comparison import gradient_seed, mismatch
from torch_pallas.errors import KernelError

_MOST_FLOPS = 2**40  # of one run on the CPU: a matmul of 8192
_COPIES = 24  # of the arrays, in their own dtypes, that a comparison in float32 may hold
_SHARES = 0.83, 0.29  # of the call's integers, which then fall on no round boundary

Given = Sequence[torch.Tensor | None]  # on the CPU; None where the caller's tensor has no values to read


@dataclass(frozen=True)
class Sample:
    """Inputs on the CPU, and the gradients of the results where the backward is tuned too."""

    inputs: Tensors
    grads: Tensors

    def to(self, device: torch.device) -> tuple[Tensors, Tensors]:
        return [tensor.to(device) for tensor in self.inputs], [tensor.to(device) for tensor in self.grads]


@dataclass(frozen=True)
class Expected:
    sample: Sample
    results: Tensors
    tolerance: float
    is_on_cpu: bool
    others: Sequence["Expected"] = ()  # on other integers and on outliers, which later calls may bring
    kind: str = ""  # how the sample differs from the call's own

    @property
    def undefined(self) -> int:
        return sum(int(result.isnan().sum()) for result in self.results)

    @property
    def size(self) -> int:
        return sum(result.numel() for result in self.results)

    def difference(self, candidate: Candidate) -> str | None:
        """Say how the candidate's results differ. Where the reference gives NaN, anything will do."""
        actual = _run(candidate, self.sample, self.is_on_cpu)
        for name, ours, theirs in zip(candidate.result_names, actual, self.results, strict=True):
            if (undefined := theirs.isnan()).any():
                ours = torch.where(undefined, theirs, ours)
            if fault := mismatch(ours, theirs, self.tolerance):
                return f"in {name}{self.kind}, {fault}"
        return next(filter(None, (other.difference(candidate) for other in self.others)), None)


def fits_on_cpu(candidate: Candidate) -> bool:
    size = max(estimate.argument_bytes + estimate.output_bytes for estimate in candidate.estimates)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return sum(estimate.flops for estimate in candidate.estimates) <= _MOST_FLOPS and _COPIES * size <= memory


def is_steering(spec: Spec) -> bool:
    """Whether the tensor may hold indices or lengths. Bytes are quantised data far more often."""
    return not (spec.dtype.is_floating_point or spec.dtype.is_complex) and spec.dtype.itemsize > 1


def expected_of(reference: Candidate, given: Given, tolerance: float | None, is_on_cpu: bool) -> Expected:
    """Use the first of a few samples that gives no error and no NaN, or else the best of them."""
    if tolerance is None:
        tolerance = rounding_of(reference.plan.program)
    best, errors = None, []
    for sample in _samples(reference, given, may_guess=is_on_cpu):
        try:
            expected = Expected(sample, _run(reference, sample, is_on_cpu), tolerance, is_on_cpu)
        except KernelError as error:
            errors.append(error)
            continue
        if not expected.undefined:
            best = expected
            break
        if best is not None and expected.undefined == best.undefined < best.size:
            break  # the inputs are not the cause
        best = expected if best is None or expected.undefined < best.undefined else best
    if best is None:
        raise errors[0]
    others = []
    for kind, sample in _variations(best.sample, reference, is_on_cpu):
        with contextlib.suppress(KernelError):  # these integers are not ones that the kernel takes
            others.append(
                Expected(sample, _run(reference, sample, is_on_cpu), tolerance, is_on_cpu, kind=kind)
            )
    return replace(best, others=others)


def _variations(sample: Sample, reference: Candidate, may_guess: bool) -> Iterator[tuple[str, Sample]]:
    """Blocks that agree on one length may drop the tail of another, and an overflow may hide behind mild values."""
    specs, generator = reference.plan.signature.specs, torch.Generator().manual_seed(0)

    def varied(change: Callable[[torch.Tensor], torch.Tensor], applies: Callable[[Spec], bool]) -> Sample:
        return replace(
            sample, inputs=[change(x) if applies(spec) else x for x, spec in zip(sample.inputs, specs)]
        )

    def with_outliers(x: torch.Tensor) -> torch.Tensor:
        """One element in each thousand, and at least one, is thirty times as large."""
        flat = x.float().flatten().clone()
        flat[
            torch.randint(max(len(flat), 1), (-(-len(flat) // 1000),), generator=generator, device="cpu")
        ] *= 30
        return flat.view(x.shape).to(x.dtype)

    if any(is_real := [spec.dtype.is_floating_point and spec.dtype.itemsize > 1 for spec in specs]):
        yield " with outliers", varied(with_outliers, lambda spec: is_real[specs.index(spec)])
    # Smaller integers stay in range and keep their order. Made-up ones could halt an accelerator.
    for share in _SHARES if may_guess and any(map(is_steering, specs)) else ():
        yield " with other integers", varied(lambda x: (x.double() * share).to(x.dtype), is_steering)  # noqa: B023


def _run(candidate: Candidate, sample: Sample, is_on_cpu: bool) -> Tensors:
    candidate = candidate.on_cpu() if is_on_cpu else candidate
    return [result.cpu() for result in candidate.runner(*sample.to(candidate.plan.signature.device))()]


def _samples(reference: Candidate, given: Given, may_guess: bool) -> Iterator[Sample]:
    """The caller's floats are never used: a warm-up call on zeros would agree with any candidate."""
    plan, specs = reference.plan, reference.plan.signature.specs
    limit = index_limit([torch.empty(s.shape, dtype=s.dtype, device="meta") for s in specs], plan.program)
    steering = [tensor for spec, tensor in zip(specs, given) if is_steering(spec)]
    choices = [(given, limit)] if not steering or any(tensor is not None for tensor in steering) else []
    if steering and may_guess:
        choices += [([None] * len(specs), below) for below in (limit, 2, 1)]
    results = [spec for spec, is_used in zip(plan.outputs, reference.used) if is_used and reference.wanted]
    grads = [_random(spec, gradient_seed(seed), False, 0) for seed, spec in enumerate(results)]
    for known, below in choices:
        for is_positive in (False, True):
            inputs = [
                tensor
                if tensor is not None and is_steering(spec)
                else _random(spec, seed, is_positive, below)
                for seed, (spec, tensor) in enumerate(zip(specs, known))
            ]
            yield Sample(inputs, grads)


def _random(spec: Spec, seed: int, is_positive: bool, below: int) -> torch.Tensor:
    generator, values = (
        torch.Generator().manual_seed(seed),
        torch.empty(spec.shape, dtype=torch.float32, device="cpu"),
    )
    if not (spec.dtype.is_floating_point or spec.dtype.is_complex):
        values.random_(
            2 if spec.dtype == torch.bool else below if is_steering(spec) else 128, generator=generator
        )
    elif is_positive:
        values.uniform_(0.1, 0.9, generator=generator)
    else:
        values.normal_(generator=generator)
    return values.to(spec.dtype)


def sample_for(candidate: Candidate, given: Given) -> Sample:
    return next(_samples(candidate, given, may_guess=True))


def device_name(signature: Signature) -> str:
    """Cards of one architecture share a target, and differ in speed."""
    is_card = signature.device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.get_device_name(signature.device) if is_card else ""
