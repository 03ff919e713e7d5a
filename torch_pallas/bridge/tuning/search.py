"""Find the fastest candidate that the target accepts and that gives the reference's results.

Every candidate is traced, repaired and estimated, which takes milliseconds at any size. Compiling and running take
seconds, so only the leaders by estimate get that, and then as many others as a small allowance of work pays for.
"""

import hashlib
import json
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from torch_pallas.backends.timing import best_seconds
from torch_pallas.bridge.keys.signature import Signature
from torch_pallas.bridge.keys.space import Space, candidates_of, defaults_of
from torch_pallas.bridge.plan import Mask
from torch_pallas.bridge.tuning import values
from torch_pallas.bridge.tuning.candidates import Candidate
from torch_pallas.caches import disk
from torch_pallas.costs.chips import CHIPS
from torch_pallas.errors import CompilerStoppedError, KernelError
from torch_pallas.reports.tuning import Trial, Tuning, reasons, statics_text
from torch_pallas.targets import CPU

T = TypeVar("T")

_TIMED = 8  # leaders, where the device is there
# Past the leaders: at most this many candidates, and this many FLOPs or bytes of HBM traffic among them.
_SPARE_RUNS, _SPARE_FLOPS, _SPARE_BYTES = 12, 2**35, 2**30
_ROUNDS, _TURN_SECONDS, _BEHIND = 4, 0.02, 2.0
UNCOMPARED = "Results were not compared"


class NoCandidateError(KernelError):
    """Every candidate was rejected."""


@dataclass(frozen=True)
class Request:
    signature: Signature  # of the call, without the space's parameters
    space: Space
    given: values.Given
    is_timed: bool = False  # on the signature's device
    wanted: Mask = ()  # the inputs whose gradients count too
    tolerance: float | None = None
    for_any_values: bool = False  # whether the choice will stand for calls with other integers than `given`


@dataclass(frozen=True)
class Status:
    """What the search is about to do, and for how many of its candidates that is done."""

    doing: str
    done: int
    total: int


Steps = Generator[Status, None, T]


def search(request: Request) -> Steps[Tuning]:
    work = _Search(request)
    yield from work.trace()
    reference = work.reference()
    key = work.cache_key(reference)
    if key and (stored := disk.read(key)):
        return work.revived(stored, reference)
    yield from work.estimate(reference)
    yield from work.examine(reference)
    tuning = work.tuning(reference)
    if key:
        trials = [{**vars(trial), "statics": None} for trial in tuning.trials]
        disk.write(key, json.dumps([trials, tuning.judge, tuning.notes]).encode())
    return tuning


def likeliest(request: Request) -> dict[str, object]:
    """The statics that would be the reference, which nothing is compiled or run to find."""
    work = _Search(request)
    for _ in work.trace():
        pass
    return work.reference().statics


def _digest(tensor: torch.Tensor) -> str:
    return hashlib.sha256(tensor.numpy().tobytes()).hexdigest()


class _Search:
    def __init__(self, request: Request) -> None:
        # A call that runs as plain XLA is a candidate that the target refused.
        definition = replace(request.signature.definition, fallback=False)
        self.request, self.signature = request, replace(request.signature, definition=definition)
        self.trials = [Trial(statics) for statics in candidates_of(request.space)]
        self.left: dict[int, Candidate] = {}  # by their places in `trials`
        self.judges: dict[int, str | None] = {}
        self.notes: dict[str, None] = {}

    def record(self, place: int, **facts: object) -> None:
        self.trials[place] = replace(self.trials[place], **facts)  # type: ignore[arg-type]

    def reject(self, place: int, why: str | KernelError) -> None:
        if isinstance(why, CompilerStoppedError):
            raise why
        self.left.pop(place, None)
        self.record(place, seconds=None, refusal=why if isinstance(why, str) else why.summary)

    def require_some(self) -> None:
        if not self.left:
            definition = self.signature.definition
            raise NoCandidateError(
                f"Cannot tune {definition.name} for {self.signature.target}: "
                f"no candidate is left of {len(self.trials)}.",
                location=definition.location,
                details=reasons(tuple(self.trials)),
                remedy="Add other values to the space.",
            )

    def trace(self) -> Steps[None]:
        for place, trial in enumerate(self.trials):
            yield Status(f"tracing {statics_text(trial.statics)}", place, len(self.trials))
            try:
                candidate = Candidate.traced(
                    self.signature, trial.statics, self.request.wanted, self.request.given
                )
                for plan in candidate.plans:
                    plan.program  # noqa: B018 (derives it)
            except KernelError as error:
                self.reject(place, error)
            else:
                self.left[place] = candidate
        self.require_some()

    def reference(self) -> Candidate:
        """The one that reaches most of its arrays with least padding: by the function's defaults, or else the first."""
        known = list(self.left.values())
        if defaults := defaults_of(self.request.space, self.signature.definition.signature):
            try:
                own = Candidate.traced(self.signature, defaults, self.request.wanted, self.request.given)
            except KernelError:
                pass  # they need not suit these shapes
            else:
                known.insert(0, next((each for each in known if each.statics == defaults), own))
        return min(known, key=lambda each: (each.coverage.missed, each.coverage.overhangs))

    def cache_key(self, reference: Candidate) -> str | None:
        request = self.request
        keys = [plan.cache_key() for each in (reference, *self.left.values()) for plan in each.plans]
        if None in keys or disk.folder() is None:
            return None
        refusals = [trial.refusal for trial in self.trials]
        facts = (
            keys,
            refusals,
            request.is_timed,
            [
                tensor is None if tensor is None or request.for_any_values else _digest(tensor)
                for tensor in request.given
            ],
            request.wanted,
            request.tolerance,
            values.device_name(self.signature),
        )
        return f"tuning {hashlib.sha256(repr(facts).encode()).hexdigest()}"

    def revived(self, stored: bytes, reference: Candidate) -> Tuning:
        trials, judge, notes = json.loads(stored)
        self.trials = [Trial(**{**facts, "statics": own.statics}) for facts, own in zip(trials, self.trials)]
        return replace(self.tuning(reference), judge=judge, notes=tuple(notes))

    def estimate(self, reference: Candidate) -> Steps[None]:
        has_model, theirs = self.signature.target.name in CHIPS, statics_text(reference.statics)
        for place, candidate in list(self.left.items()):
            yield Status(f"estimating {statics_text(candidate.statics)}", place, len(self.trials))
            try:
                seconds = candidate.seconds
            except KernelError as error:
                self.reject(place, error)
                continue
            self.record(
                place, estimate=seconds if has_model else None, repairs=candidate.repairs, pruned=True
            )
            self.record(place, seconds=None if self.request.is_timed else seconds)
            if candidate.result_types != reference.result_types:
                why = f"it gives {candidate.result_types}, and {theirs} gives {reference.result_types}"
            elif tail := candidate.coverage.dropped(reference.coverage):
                why = f"it drops a tail, and {tail}"
            else:
                continue
            self.record(place, pruned=False)
            self.reject(place, f"It changes the result: {why}.")
        self.require_some()
        for tail in reference.coverage.tails.values():
            if tail.is_remainder:
                self.notes[f"{UNCOMPARED} with a whole run: even the reference {tail}."] = None

    def examine(self, reference: Candidate) -> Steps[None]:
        order = sorted(self.left, key=lambda place: (self.left[place].seconds, self.trials[place].repairs))
        leaders, passed = _TIMED if self.request.is_timed else 1, list[int]()
        # The reference is run as written, and the target may well refuse it.
        plain = reference.on_cpu()
        flops, size = (
            sum(getattr(each, name) for each in plain.estimates) for name in ("flops", "hbm_bytes")
        )
        spare = min(_SPARE_RUNS, _SPARE_FLOPS // max(flops, 1), _SPARE_BYTES // max(size, 1))
        total = min(max(leaders, spare), len(order))
        yield Status(f"running the reference, {statics_text(reference.statics)}", 0, total)
        expected = self._expected(reference, values.fits_on_cpu(plain))
        for done, place in enumerate(order):
            candidate = self.left[place]
            if len(passed) >= leaders and done >= spare and not self._may_win(candidate, passed):
                break
            yield Status(f"checking {statics_text(candidate.statics)}", done, max(total, done + 1))
            self.record(place, pruned=False)
            try:
                self._judge(place, candidate)
                fault = None if expected is None or candidate is reference else expected.difference(candidate)
                if self.request.is_timed:
                    candidate.runner([], [])  # this loads it, which the device may refuse
            except KernelError as error:
                self.reject(place, error)
                continue
            if fault:
                self.reject(place, f"It changes the result: {fault}.")
            else:
                self.record(place, compared=expected is not None)
                if not self.request.is_timed:
                    seconds = candidate.compiled_seconds()
                    self.record(place, seconds=seconds, estimate=seconds)
                passed.append(place)
        self.require_some()
        if self.request.is_timed:
            yield Status(f"timing {len(passed)} candidates", 0, 1)
            self._time(
                passed, expected.sample if expected else values.sample_for(reference, self.request.given)
            )

    def _may_win(self, candidate: Candidate, passed: list[int]) -> bool:
        """Those that passed may have turned out slower than they seemed."""
        return not self.request.is_timed and all(
            candidate.seconds < (self.trials[n].seconds or 0) for n in passed
        )

    def _expected(self, reference: Candidate, fits_on_cpu: bool) -> values.Expected | None:
        request, why = self.request, "the call is too large to run on this CPU"
        if fits_on_cpu or request.is_timed:
            try:
                expected = values.expected_of(reference, request.given, request.tolerance, fits_on_cpu)
            except CompilerStoppedError:
                raise
            except KernelError as error:
                why = f"the reference does not run here. {error.summary.rstrip('.')}"
            else:
                if undefined := expected.undefined:
                    self.notes[
                        f"{UNCOMPARED} where the reference is NaN: {undefined} of {expected.size} elements."
                    ] = None
                return expected if undefined < expected.size else None
        self.notes[f"{UNCOMPARED}, but for their shapes and the blocks that they cover: {why}."] = None
        return None

    def _judge(self, place: int, candidate: Candidate) -> None:
        if self.signature.target == CPU:
            self.judges[place] = "XLA"  # to run it is to compile it
            return
        verdict = candidate.judge()
        self.judges[place] = verdict.judge
        if verdict.caveat and not self.request.is_timed:
            self.notes[verdict.caveat] = None

    def _time(self, places: list[int], sample: values.Sample) -> None:
        device = self.signature.device
        operands = sample.to(device)
        calls = [self.left[place].runner(*operands) for place in places]
        for place, seconds in zip(places, best_seconds(calls, device, _ROUNDS, _TURN_SECONDS, _BEHIND)):
            self.record(place, seconds=seconds)

    def tuning(self, reference: Candidate) -> Tuning:
        request = self.request
        tuning = Tuning(
            self.signature.definition.name,
            self.signature.target.name,
            "timing" if request.is_timed else "roofline",
            tuple(self.trials),
            reference.statics,
            backward=bool(request.wanted),
            notes=tuple(self.notes),
        )
        best = next(place for place, trial in enumerate(self.trials) if trial is tuning.ranked[0])
        return replace(tuning, judge=self.judges.get(best))
