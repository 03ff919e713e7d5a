"""Check a lowered program with the best judge that is installed: the target's compiler, or Mosaic's layout passes."""

from dataclasses import dataclass, field

from torch_pallas import environment
from torch_pallas.backends.family import Module, Report
from torch_pallas.backends.place import family_of
from torch_pallas.backends.tpu import layout_passes
from torch_pallas.targets import Target, TpuTarget

LAYOUT_PASSES = "layout passes"
_COMPILERS = {"cpu": "XLA", "tpu": "libtpu", "gpu": "Triton"}


@dataclass(frozen=True)
class Verdict:
    """What accepted a program. A refusal raises `CompileError` instead.

    Attributes:
        judge: `"libtpu"`, `"Triton"`, `"XLA"` (for the CPU) or `"layout passes"`. None if the program was only lowered.
        caveat: where no compiler ran, what is left unchecked and how to install the compiler.
        report: the compiler's `Report`, or None where no compiler ran.
    """

    target: str
    judge: str | None
    caveat: str | None = None
    report: Report | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return f"{self.target}: {self.caveat or f'compiled by {self.judge}.'}"


def best_for(target: Target) -> Verdict:
    """Return the verdict that an accepted program would get on this machine, without compiling anything."""
    missing = family_of(target).unavailable(target)
    if missing is None:
        return Verdict(target.name, _COMPILERS[target.family])
    if not isinstance(target, TpuTarget) or environment.requires_libtpu():
        return _unjudged(target, missing)
    if lacking := layout_passes.unavailable(target):
        return _unjudged(target, f"{missing} {lacking}")
    accepted = (
        f"Only {layout_passes.NAME} judge the kernels here, and they do not see {layout_passes.UNSEEN}."
    )
    return Verdict(target.name, LAYOUT_PASSES, f"{accepted} {missing}")


def judge(module: Module, target: Target) -> Verdict:
    """Raise `CompileError` if the best judge refuses. Call this in the target's tracing context."""
    verdict = best_for(target)
    if verdict.caveat is None or (isinstance(target, TpuTarget) and environment.requires_libtpu()):
        return Verdict(target.name, verdict.judge, report=family_of(target).compile(module, target))
    if isinstance(target, TpuTarget) and verdict.judge == LAYOUT_PASSES:
        layout_passes.check(module, target)
        if not all(map(layout_passes.applies_to, module.payloads)):
            return _unjudged(target, "Only libtpu can judge a SparseCore kernel, and it is not installed.")
    return verdict


def _unjudged(target: Target, why: str) -> Verdict:
    return Verdict(target.name, None, f"The kernel was only lowered. {why}")
