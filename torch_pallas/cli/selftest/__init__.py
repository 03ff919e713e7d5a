"""`torch-pallas selftest`, which runs on a device."""

import argparse
import dataclasses
import functools
import importlib.util
import platform
import textwrap
from dataclasses import dataclass, field

from torch_pallas._private import hardware
from torch_pallas.backends import health
from torch_pallas.cli.check import grouped
from torch_pallas.cli.doctor import installed_versions
from torch_pallas.cli.request import WrongCall
from torch_pallas.cli.selftest.cases import CAPTURED, CASES, Case
from torch_pallas.cli.selftest.trials import Chip, Outcome, work
from torch_pallas.cli.supervisor import Died, Note, Stage, supervised
from torch_pallas.cli.terminal import print_json, print_text, verdict
from torch_pallas.progress import Progress
from torch_pallas.reports.text import table

_XLA_ON_CPU = "`xla` is torch_xla's CPU device here, and not a TPU: this run says nothing about a TPU."


@dataclass
class Findings:
    device: str
    chip: Chip | None = None
    outcomes: list[Outcome] = field(default_factory=list)
    warnings: dict[str, None] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return all(outcome.error is None for outcome in self.outcomes)

    @property
    def caveat(self) -> str | None:
        return _XLA_ON_CPU if self.device == "xla" and self.chip and not self.chip.is_accelerator else None


def run(options: argparse.Namespace) -> int:
    device = options.device or _best_device()
    cases = _chosen(options.only)
    trials = [(case, way) for case in cases for way in case.ways if way != CAPTURED or device == "cuda"]
    findings = _examine(device, trials, options.timeout)
    findings.warnings |= dict.fromkeys(f"{p.what}\n  Fix: {p.fix}" for p in health.problems())
    if options.json:
        print_json(_as_json(findings))
    else:
        print_text(_as_text(findings))
    return 0 if findings.ok else 1


def _best_device() -> str:
    if hardware.tpu():
        return "tpu" if importlib.util.find_spec("torch_tpu") else "xla"
    return "cuda" if hardware.gpus() else "cpu"


def _chosen(words: list[str] | None) -> list[Case]:
    known = {case.name: case for case in CASES}
    names = dict.fromkeys(part.strip().lower() for word in words or known for part in word.split(","))
    for name in names:
        if name not in known:
            raise WrongCall(f"There is no kernel called {name!r}.", remedy=f"Use {', '.join(known)}.")
    return [known[name] for name in names]


def _examine(device: str, trials: list[tuple[Case, str]], timeout: float) -> Findings:
    """After a failure, an abort or a hang, a new process takes up the trials that are left."""
    findings = Findings(device)
    with Progress(len(trials)) as progress:

        def record(outcome: Outcome) -> None:
            findings.outcomes.append(outcome)
            progress.finish(f"{outcome.case} {outcome.way}: {'failed' if outcome.error else 'ok'}")

        while pending := trials[len(findings.outcomes) :]:
            stage = Stage("starting", is_import=True)
            try:
                for message in supervised(
                    functools.partial(work, device, pending), timeout, progress, fresh=True
                ):
                    if isinstance(message, Stage):
                        stage = message
                    elif isinstance(message, Chip):
                        findings.chip = message
                    elif isinstance(message, Note):
                        findings.warnings[message.text] = None
                    else:
                        record(message)
            except Died as died:
                left = trials[len(findings.outcomes) :]
                for case, way in left if stage.is_import else left[:1]:
                    record(Outcome(case.name, way, str(died)))
    return findings


def _as_json(findings: Findings) -> dict[str, object]:
    return {
        "ok": findings.ok,
        "device": findings.device,
        "chip": findings.chip and dataclasses.asdict(findings.chip),
        "caveat": findings.caveat,
        "system": platform.platform(),
        "versions": installed_versions(),
        "results": [{"ok": each.error is None, **dataclasses.asdict(each)} for each in findings.outcomes],
        "warnings": list(findings.warnings),
    }


def _as_text(findings: Findings) -> str:
    chip, outcomes = findings.chip, findings.outcomes
    facts = [
        ("device", findings.device),
        ("chip", f"{chip.name} (target {chip.target})" if chip else "not opened"),
        ("system", platform.platform()),
        *((name, version) for name, version in installed_versions().items() if version),
    ]
    rows = [
        (
            o.case,
            o.way,
            "FAILED" if o.error else "ok",
            "" if o.repairs is None else str(o.repairs),
            str(o.timing or ""),
            o.timing.estimate_on(chip.target) if o.timing and chip else "",
        )
        for o in outcomes
    ]
    errors = grouped({f"{o.case} {o.way}": o.error for o in outcomes if o.error})
    failed = sum(o.error is not None for o in outcomes)
    summary = f"{failed} of {len(outcomes)} failed." if failed else f"ok: all {len(outcomes)} passed."
    paragraphs = [
        "\n".join(table(facts)),
        "\n".join(table([("kernel", "way", "result", "repairs", "time", "estimate"), *rows])),
        *(f"{names} failed:\n{textwrap.indent(error, '  ')}" for error, names in errors.items()),
        *(f"Warning: {warning}" for warning in findings.warnings),
        findings.caveat,
        verdict(summary, findings.ok),
    ]
    return "\n\n".join(filter(None, paragraphs))
