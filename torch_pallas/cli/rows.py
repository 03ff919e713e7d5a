"""What `check` finds out, and the work that finds it. This runs in the supervised process."""

import argparse
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_pallas.backends import judges
from torch_pallas.bridge.offline.check import check_backward
from torch_pallas.bridge.offline.lowered import lower, plan_on
from torch_pallas.bridge.simulation import simulate
from torch_pallas.cli.arguments import Invocation, invocation
from torch_pallas.cli.budgets import Budget, budgets_of
from torch_pallas.cli.reference import Reference, reference_for, refuse_if_meaningless
from torch_pallas.cli.supervisor import Note, Stage, text_of
from torch_pallas.comparison import has_fractions
from torch_pallas.errors import CompilerStoppedError, KernelError, UnsupportedError
from torch_pallas.ir.record import Rewrite
from torch_pallas.targets import CPU, find_target

TRACING, REFERENCE = Stage("tracing the kernel"), Stage("computing the reference")
WITHOUT_VALUES = "\n  To check without values, pass --compile-only."


@dataclass
class Row:
    """One target's forward or backward. None means not reached, or not known."""

    target: str
    backward: bool = False
    compiles: bool | None = None  # True is a real compiler's word alone
    judge: str | None = None  # who accepted it: a compiler, or the layout passes
    caveat: str | None = None  # what is left unchecked where that was no compiler
    values_match: bool | None = None
    repairs: list[Rewrite] | None = None
    on_chip_bytes: int | None = None
    temp_bytes: int | None = None
    budgets: list[Budget] = field(default_factory=list)
    error: str | None = None
    seconds: float | None = None  # set last

    @property
    def label(self) -> str:
        return f"{self.target} backward" if self.backward else self.target

    @property
    def is_past_judging(self) -> bool:
        return self.judge is not None or self.caveat is not None

    def fail(self, error: str, was_stopped: bool = False) -> None:
        """Record an error. A process that was killed from outside does not count as a failed compilation."""
        self.error = error
        if not self.is_past_judging and not was_stopped:
            self.compiles = False


@dataclass
class Setup:
    """What is known before any target is tried."""

    inputs: list[dict[str, Any]] = field(default_factory=list)
    guessed: list[str] = field(default_factory=list)  # the integer tensors whose values we chose
    tolerance: float | None = None
    failure: str | None = None  # why there is no reference


def work(options: argparse.Namespace, rows: Sequence[Row], setup: Setup) -> Iterator[Any]:
    """Yield each stage, the setup, and each row whenever more of it is known."""
    yield Stage(f"importing {options.kernel}", is_import=True)
    call, reference = invocation(options.kernel, options.arguments), None
    if setup.failure is None:
        try:
            reference = yield from _prepare(options, call, setup)
        except Exception as error:  # the user's code may raise anything, and each row shows it
            setup.failure = text_of(error) + (WITHOUT_VALUES if isinstance(error, UnsupportedError) else "")
        yield setup
    for row in rows:
        start = time.monotonic()
        try:
            yield from _compile(options, call, row)
            if reference is not None:
                yield Stage(f"simulating {row.label}")
                _simulate(options, call, reference, row)
            elif not options.compile_only:
                row.error = setup.failure
        except CompilerStoppedError as error:
            row.fail(text_of(error), was_stopped=True)
        except Exception as error:
            row.fail(text_of(error))
            is_wrong = isinstance(error, KernelError) and not isinstance(error, UnsupportedError)
            if row.is_past_judging and is_wrong:
                row.values_match = False
        if row.judge is None:
            row.error = row.error or row.caveat
        if over := [str(budget) for budget in row.budgets if not budget.ok]:
            row.error = "\n".join(filter(None, [row.error, *over]))
        row.seconds = round(time.monotonic() - start, 2)
        yield row


def _prepare(
    options: argparse.Namespace, call: Invocation, setup: Setup
) -> Generator[Any, None, Reference | None]:
    yield TRACING
    plan, _ = plan_on(*call.abstract, CPU, "check")
    setup.inputs = [{"name": name, "type": str(t)} for name, t in zip(plan.signature.names, call.tensors)]
    if options.compile_only:
        return None
    named = zip(plan.signature.names, call.tensors)
    setup.guessed = [name for name, tensor in named if tensor.fill is None and not has_fractions(tensor.meta)]
    yield setup
    yield REFERENCE
    reference = reference_for(call, plan, options.seed, options.tolerance)
    setup.inputs = [{**known, "values": fill} for known, fill in zip(setup.inputs, reference.fills)]
    setup.tolerance = reference.tolerance
    refuse_if_meaningless(reference, plan.program, options.allow_unwritten)
    if reference.undefined:
        yield Note(f"{reference.undefined} elements of the reference are NaN for these inputs.")
    return reference


def _compile(options: argparse.Namespace, call: Invocation, row: Row) -> Iterator[Any]:
    yield Stage(f"compiling for {row.label}")
    lowered = lower(*call.abstract, target=row.target, backward=row.backward)
    row.repairs = lowered.rewrites
    if lowered.target != CPU and not lowered.payloads:
        yield Note(
            f"No Pallas kernel is left in the {'backward' if row.backward else 'function'}: it is plain XLA."
        )
    yield row
    best = judges.best_for(lowered.target)
    verdict = lowered.judge() if best.judge else best
    row.judge, row.caveat = verdict.judge, verdict.caveat
    if report := verdict.report:
        row.compiles, row.on_chip_bytes, row.temp_bytes = True, report.on_chip_bytes, report.temp_bytes
    row.budgets = budgets_of(options, lowered, report)
    yield row


def _simulate(options: argparse.Namespace, call: Invocation, reference: Reference, row: Row) -> None:
    target = find_target(row.target)
    if row.backward:
        # Another seed, so that the results' gradients are not the inputs again.
        with simulate(target):
            check_backward(
                *call.given(reference.inputs), tolerance=reference.tolerance, seed=options.seed + 1
            )
    else:
        plan, tensors = plan_on(*call.given(reference.inputs), target, "check")
        if faults := reference.faults(plan.runner(tensors)):
            raise KernelError(
                f"Simulated for {target}, {plan.program.name} differs from its sequential meaning on the CPU.",
                location=plan.program.location,
                details=faults,
                remedy="If this is rounding, pass --tolerance. Otherwise see its repairs with `torch-pallas explain`.",
            )
    row.values_match = True
