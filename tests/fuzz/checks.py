"""Run one generated kernel in each place, and hold it against the oracle."""

import contextlib
import functools
import math
import re
import runpy
import tempfile
import types
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from cpu.support import as_if_large, guard_pages
from fuzz.oracle import Oracle, is_real, widened

import torch_pallas as tp

TPUS, GPUS = ("v5e", "v4", "v6e", "v3", "v5p"), ("sm90", "sm80", "gfx942", "sm100")
# Relative to the largest magnitude, or to 1.
TOLERANCE, TOLERANCE_OF_HALVES = 1e-4, 3e-2


@dataclass(frozen=True)
class Check:
    target: str
    gradient: bool = False
    optimize: bool | None = None

    def __str__(self):
        return f"{self.target}{' gradient' * self.gradient}{' optimize' * bool(self.optimize)}"


@dataclass(frozen=True)
class Outcome:
    check: Check
    kind: str  # "agrees", "wrong", "fails", "refused", or "no oracle"
    detail: str = ""

    @property
    def is_disagreement(self):
        return self.kind in ("wrong", "fails")

    @property
    def gist(self):
        """What stays the same while a kernel shrinks."""
        return self.kind, "" if self.kind == "wrong" else re.sub(
            r"\bv\d\w*|gfx|[\d-]+|\(.*?\)|\[.*?\]|`.*?`", "", self.detail
        )[:90]


def checks_for(kernel, one_simulation=False, only_optimized=False):
    """The CPU, a TPU and a GPU, and the gradient on one of them. The chips take turns.

    A TPU is checked with the defaults. Where the grid has steps to merge, `optimize` is on for one kernel in two.
    On the CPU it stands for scheduling a small kernel as if it were large.
    """
    targets = ["cpu", TPUS[kernel.seed % len(TPUS)], GPUS[kernel.seed % len(GPUS)]]
    differentiated = targets[(0, 2, 0, 1, 2, 0, 0)[kernel.seed % 7]] if kernel.has_gradient else None
    if only_optimized:
        return [Check(targets[1], differentiated == targets[1], optimize=True)]
    if one_simulation:
        targets = [
            "cpu",
            differentiated if differentiated in targets[1:] else targets[1 + (kernel.seed % 3 > 0)],
        ]
    optimize = math.prod(kernel.grid) > 1 and kernel.seed % 4 > 1 or None
    options = {"cpu": kernel.seed % 2 > 0 or None, **dict.fromkeys(TPUS, optimize)}
    return [Check(target, target == differentiated, options.get(target)) for target in targets]


def outcomes(source, checks):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "generated.py")
        path.write_text(source)
        module = types.SimpleNamespace(**runpy.run_path(str(path)))
        try:
            oracle = Oracle(module)
        except (NotImplementedError, TypeError, ValueError, AssertionError) as error:
            return [Outcome(check, "no oracle", _first_line(error)) for check in checks]
        tolerance = TOLERANCE_OF_HALVES if "float16" in source else TOLERANCE
        kernel = functools.partial(
            tp.kernel, module.function, name="fuzz::generated", mutates=getattr(module, "MUTATES", ())
        )
        return [_outcome(kernel(optimize=check.optimize), oracle, check, tolerance) for check in checks]


def _outcome(kernel, oracle, check, tolerance):
    try:
        with (
            guard_pages(),
            as_if_large() if check.optimize and check.target == "cpu" else contextlib.nullcontext(),
        ):
            results, gradients = _run(kernel, oracle, check)
    except Exception as error:
        # A target may refuse a kernel and say why. The CPU may not, and an unforeseen exception is no reason.
        may_refuse = tp.GradientError if check.target == "cpu" else (tp.GradientError, tp.UnsupportedError)
        is_refusal = isinstance(error, may_refuse) and not re.search(
            " failed with | fails on it", error.summary
        )
        return Outcome(check, "refused" if is_refusal else "fails", _first_line(error))
    if fault := _difference("result", results, oracle.results, tolerance):
        if _difference("result", oracle.rounded_results, oracle.results, tolerance / 2) and not _difference(
            "result", results, oracle.rounded_results, tolerance
        ):
            return Outcome(check, "no oracle", "the interpreter's own rounding exceeds the tolerance")
        return Outcome(check, "wrong", fault)
    if check.gradient and (fault := _difference("gradient", gradients, oracle.gradients, tolerance)):
        return Outcome(check, "wrong", fault)
    return Outcome(check, "agrees")


def _run(kernel, oracle, check):
    tensors = [
        torch.tensor(widened([array])[0]).to(getattr(torch, array.dtype.name)) for array in oracle.arguments
    ]
    leaves = [t.requires_grad_() for t, a in zip(tensors, oracle.arguments) if check.gradient and is_real(a)]
    with contextlib.nullcontext() if check.target == "cpu" else tp.simulate(check.target):
        results = kernel(*tensors)
    if updated := {place: tensors[n] for n, place in getattr(oracle.module, "NEW_VALUES", {}).items()}:
        results = [updated.get(place, results) for place in range(len(oracle.results))]
    cotangents = [torch.tensor(c).to(result.dtype) for c, result in zip(oracle.cotangents, results)]
    gradients = torch.autograd.grad(results, leaves, cotangents) if leaves else []
    as_array = lambda x: (x.detach().double() if x.is_floating_point() else x.long()).numpy()
    return (list(map(as_array, group)) for group in (results, gradients))


def _difference(what, found, expected, tolerance):
    for position, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if ours.shape != theirs.shape:
            return f"{what} {position} has the shape {ours.shape}, not {theirs.shape}"
        known = ~np.isnan(theirs) if what == "gradient" else np.ones(theirs.shape, bool)  # NaN: not measured
        allowed = tolerance * np.abs(theirs[known]).max(initial=1) if is_real(theirs) else 0
        wrong = known & (~(np.abs(ours - theirs) <= allowed) if is_real(theirs) else ours != theirs)
        if wrong.any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            return f"{what} {position} is {ours[at]:.6g} at {at}, not {theirs[at]:.6g} ({wrong.sum()} elements differ)"
    return None


def _first_line(error):
    lines = [line.strip() for line in str(error).splitlines()] or [""]
    return " ".join([f"{type(error).__name__}: {lines[0]}", *getattr(error, "details", ())[:1]])[:400]


def shrunk(kernel, outcome, tries=150):
    """Return a smaller kernel with the same kind of outcome, and that outcome."""
    tried, skipped = {kernel.source}, 0
    while len(tried) < tries:
        candidates = list(kernel.smaller())
        # Going on from the last success spares trying again what has just failed.
        for position in [*range(skipped, len(candidates)), *range(min(skipped, len(candidates)))]:
            source = candidates[position].source
            if source not in tried and len(tried) < tries:
                tried.add(source)
                [found] = outcomes(source, [outcome.check])
                if found.gist == outcome.gist:
                    kernel, outcome, skipped = candidates[position], found, position
                    break
        else:
            break
    return kernel, outcome
