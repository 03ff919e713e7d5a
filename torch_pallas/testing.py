"""Hold a kernel against a torch reference, in one call of a test."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_pallas.bridge.kernel import Kernel
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.signature import caller, split, tensor_names
from torch_pallas.bridge.offline.lowered import lower, plan_on
from torch_pallas.bridge.simulation import simulate
from torch_pallas.comparison import gradient_seed, has_fractions, mismatch, tolerance_for, unchecked
from torch_pallas.errors import KernelError, KernelWarning, MissingPackageError
from torch_pallas.targets import CPU, Target, find_target

__all__ = ["MismatchError", "assert_matches"]

_BACKENDS = {"xla": "openxla", "tpu": "tpu"}
Named = dict[str, torch.Tensor]


class MismatchError(KernelError, AssertionError):
    """A kernel differs from its reference, or fails where the reference works. It is an `AssertionError` too."""


def assert_matches(
    kernel: Kernel[Any],
    reference: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    targets: str | Sequence[str | Target] = (),
    gradients: bool = True,
    compile: bool | str = True,
    tolerance: float | None = None,
    seed: int = 0,
) -> None:
    """Raise `MismatchError`, which lists every difference, unless `kernel` computes what `reference` does.

        tp.testing.assert_matches(rms_norm, torch_rms_norm, (x, weight), targets=["v5e", "sm90"])

    The kernel runs on the tensors' device, and `reference` on the CPU. Both get copies of the same arguments. Results,
    dtypes, gradients and in-place updates are compared.

    Args:
        targets: also compile for each of these, and compare its simulation. Without libtpu, Mosaic's layout passes
            check a TPU's kernels, with a warning. With neither, the assertion fails.
        gradients: compare those of the tensors that require grad, or of all floating tensors if none does.
        compile: also run under `torch.compile(fullgraph=True)`, with the device's usual back end or the one named.
        tolerance: relative to the largest magnitude in each tensor. By default it follows the dtypes.
        seed: for the random gradients of the results.
    """
    __tracebackhide__ = True
    chips = [find_target(target) for target in ([targets] if isinstance(targets, str) else targets)]
    plan, _ = plan_on(kernel, args, kwargs, CPU, "assert_matches")
    definition = plan.signature.definition
    tree, tensors = split(definition, args, kwargs or {})
    if any(tensor.is_meta for tensor in tensors):
        raise KernelError("assert_matches needs tensors with values, not meta tensors.", location=caller())
    by_default = not any(tensor.requires_grad for tensor in tensors)
    wanted = [gradients and (t.requires_grad or (by_default and has_fractions(t))) for t in tensors]
    trial = _Trial(tree, dict(zip(tensor_names(definition, tree), tensors)), wanted, seed)
    device = tensors[0].device if tensors else torch.device("cpu")
    expected = trial.outcome(reference, "cpu")
    allowed = tolerance_for(expected.values()) if tolerance is None else tolerance

    def on_target(chip: Target) -> Named:
        has_backward = any(name.startswith("gradient") for name in expected)
        for backward in (False, True) if has_backward else (False,):
            verdict = lower(kernel, args, kwargs, target=chip, backward=backward).judge()
            if verdict.judge is None:
                raise MissingPackageError(str(verdict.caveat))
        if verdict.caveat:
            warnings.warn(str(verdict), KernelWarning, stacklevel=3)
        with simulate(chip):
            return trial.outcome(kernel, "cpu")

    runs: dict[str, Callable[[], Named]] = {str(device): lambda: trial.outcome(kernel, device)}
    if compile:
        backend = compile if isinstance(compile, str) else _BACKENDS.get(device.type, "inductor")
        runs["torch.compile"] = lambda: trial.outcome(_compiled(kernel, backend), device)
    runs |= {f"target {chip}": functools.partial(on_target, chip) for chip in chips}
    # A test that passes NaN in means to compare where it goes.
    has_nan_inputs = any(tensor.detach().cpu().isnan().any() for tensor in tensors)
    faults, cause = [] if has_nan_inputs else list(_unchecked(expected)), None
    for label, run in runs.items():
        try:
            faults += [f"{label}: {fault}" for fault in _differences(run(), expected, allowed)]
        except Exception as error:  # whatever stops one way of running is a finding, and the rest go on
            faults += f"{label}: {type(error).__name__}: {error}".splitlines()
            cause = cause or error
    if faults:
        summary = f"{definition.name} does not match its reference."
        raise MismatchError(summary, location=definition.location, details=faults) from cause


@dataclass(frozen=True)
class _Trial:
    tree: trees.Tree
    tensors: Named
    wanted: Sequence[bool]
    seed: int

    def outcome(self, function: Callable[..., Any], device: Any) -> Named:
        """Call `function` on fresh copies, and return all that can be seen of the call."""
        leaves = [t.detach().to(device).requires_grad_(w) for t, w in zip(self.tensors.values(), self.wanted)]
        with torch.enable_grad() if any(self.wanted) else contextlib.nullcontext():
            # Autograd lets a copy be updated in place, but not a leaf.
            copies = [leaf.clone() for leaf in leaves]
            args, kwargs = trees.rebuild(self.tree, iter(copies))
            untouched, results = [copy.grad_fn for copy in copies], list[torch.Tensor]()
            returned = trees.flatten(function(*args, **kwargs), torch.Tensor, results)
        # A list stands for a tuple, and a named tuple such as torch.max's too. Only a dict's order is free.
        paths = (
            trees.leaf_paths(returned) if returned.kind == "dict" else [f"[{n}]" for n in range(len(results))]
        )
        named = dict(sorted(zip(paths, results), key=lambda pair: pair[0]))
        results = list(named.values())
        seen = {f"result{path if len(named) > 1 else ''}": result for path, result in named.items()}
        seen |= {f"`{name}` after the call": copy for name, copy in zip(self.tensors, copies)}
        if any(self.wanted) and any(map(has_fractions, results or copies)):
            # An argument that was left alone would add its own gradient, and hide a small one of the kernel's.
            updated = [copy for copy, node in zip(copies, untouched) if copy.grad_fn is not node]
            seen |= self._gradients([*results, *copies], [*results, *updated], leaves)
        return {name: tensor.detach().cpu() for name, tensor in seen.items()}

    def _gradients(
        self, seen: list[torch.Tensor], outputs: list[torch.Tensor], leaves: list[torch.Tensor]
    ) -> Named:
        def random_like(position: int, tensor: torch.Tensor) -> torch.Tensor:
            generator = torch.Generator().manual_seed(gradient_seed(self.seed + position))
            return torch.randn(tensor.shape, generator=generator, device="cpu").to(
                tensor.device, tensor.dtype
            )

        used = [
            (n, t) for n, t in enumerate(seen) if t.requires_grad and any(t is other for other in outputs)
        ]
        inputs = {name: leaf for name, leaf in zip(self.tensors, leaves) if leaf.requires_grad}
        if not used:
            return {f"gradient of `{name}`": torch.zeros_like(leaf) for name, leaf in inputs.items()}
        grads = torch.autograd.grad(
            [tensor for _, tensor in used],
            list(inputs.values()),
            [random_like(*pair) for pair in used],
            allow_unused=True,
            materialize_grads=True,
        )
        return {f"gradient of `{name}`": grad for name, grad in zip(inputs, grads)}


def _compiled(kernel: Kernel[Any], backend: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return kernel(*args, **kwargs)

    # Dynamo limits recompilations by code object, and a test may try many shapes.
    call.__code__ = call.__code__.replace()
    return torch.compile(call, fullgraph=True, dynamic=False, backend=backend)


def _unchecked(expected: Named) -> Iterator[str]:
    for name, tensor in expected.items():
        if (name.startswith("gradient") or tensor.isnan().all()) and (fault := unchecked(tensor)):
            yield f"{name}: {fault}"


def _differences(actual: Named, expected: Named, tolerance: float) -> Iterator[str]:
    ours, theirs = ([name for name in named if name.startswith("result")] for named in (actual, expected))
    if ours != theirs:
        yield f"the kernel returns {', '.join(ours) or 'nothing'} and the reference {', '.join(theirs) or 'nothing'}"
        return
    for name in (name for name in expected if name in actual):
        if actual[name].dtype != expected[name].dtype:
            yield f"{name}: the dtype is {actual[name].dtype} and the reference's is {expected[name].dtype}"
        elif fault := mismatch(actual[name], expected[name], tolerance):
            yield f"{name}: {fault}"
