"""`torch-pallas check`."""

import argparse
import dataclasses
import functools
import textwrap
from dataclasses import dataclass, field
from typing import Any

from torch_pallas.cli import budgets
from torch_pallas.cli.request import WrongCall, chosen_targets
from torch_pallas.cli.rows import REFERENCE, TRACING, WITHOUT_VALUES, Row, Setup, work
from torch_pallas.cli.supervisor import Died, Note, Stage, supervised
from torch_pallas.cli.terminal import print_json, print_text, verdict
from torch_pallas.layouts.tpu.vmem import size_text
from torch_pallas.progress import Progress
from torch_pallas.reports.text import table

_HEADINGS = ("target", "compiles", "values match", "repairs", "on-chip", "temporary", "time")
_GUESSED = (
    "The values of {} were random. If they must be sorted, distinct or add up to a size, give them, as in "
    '"i32[4]=0,3,8,16" or "i32[64]=randperm".'
)


@dataclass
class Findings:
    rows: dict[str, Row]
    setup: Setup = field(default_factory=Setup)
    notes: dict[str, None] = field(default_factory=dict)

    @property
    def pending(self) -> list[Row]:
        return [row for row in self.rows.values() if row.seconds is None]

    @property
    def failed(self) -> list[Row]:
        return [row for row in self.rows.values() if row.error is not None]


def run(options: argparse.Namespace) -> int:
    targets, skipped = chosen_targets(options.target or ["all"])
    budgets.refuse_unused(options, targets)
    passes = (False, True) if options.backward else (False,)
    findings = examine(options, [Row(target, backward) for target in targets for backward in passes])
    if findings.setup.guessed and any(row.judge and not row.values_match for row in findings.failed):
        findings.notes[_GUESSED.format(", ".join(f"`{name}`" for name in findings.setup.guessed))] = None
    if options.json:
        print_json(_as_json(options, findings, skipped))
    else:
        print_text(_as_text(options, findings, skipped))
    return 1 if findings.failed else 0


def examine(options: argparse.Namespace, rows: list[Row]) -> Findings:
    """Fill in every row. After an abort or a hang, a new process takes up the rows that are left."""
    findings = Findings({row.label: row for row in rows})
    with Progress(len(rows)) as progress:
        while findings.pending:
            stage = Stage("starting", is_import=True)
            job = functools.partial(work, options, findings.pending, findings.setup)
            try:
                for message in supervised(job, options.timeout, progress):
                    stage = message if isinstance(message, Stage) else stage
                    _record(findings, message, progress)
            except Died as died:
                _blame(findings, stage, died, progress)
    return findings


def _record(findings: Findings, message: Any, progress: Progress) -> None:
    if isinstance(message, Setup):
        findings.setup = message
    elif isinstance(message, Note):
        findings.notes[message.text] = None
    elif isinstance(message, Row):
        findings.rows[message.label] = message
        if message.seconds is not None:
            progress.finish(f"{message.label}: {'ok' if message.error is None else 'failed'}")


def _blame(findings: Findings, stage: Stage, died: Died, progress: Progress) -> None:
    error = str(died)[0].upper() + str(died)[1:]
    if stage.is_import:
        raise WrongCall(error)
    if stage == REFERENCE:
        findings.setup.failure = error + WITHOUT_VALUES
        return
    for row in findings.pending if stage == TRACING else findings.pending[:1]:
        row.fail(error, was_stopped=died.was_killed)
        row.seconds = 0.0
        _record(findings, row, progress)


def _as_text(options: argparse.Namespace, findings: Findings, skipped: dict[str, str]) -> str:
    rows, setup = list(findings.rows.values()), findings.setup
    inputs = [(i["name"], i["type"], _values(i.get("values", ""))) for i in setup.inputs]
    heading, *body = table([_HEADINGS, *map(_cells, rows)])
    lines = [options.kernel, *(f"  {line}" for line in table(inputs)), "", heading]
    lines += [line if row.error is None else verdict(line, False) for line, row in zip(body, rows)]
    errors = grouped({row.label: row.error or "" for row in findings.failed})
    paragraphs = [f"{names} failed:\n{textwrap.indent(error, '  ')}" for error, names in errors.items()]
    if met := [f"{row.label}: {budget}" for row in rows for budget in row.budgets if budget.ok]:
        paragraphs.append("\n".join(met))
    caveats = grouped({row.target: row.caveat for row in rows if row.judge and row.caveat})
    paragraphs += [f"Not compiled for {names}: {caveat}" for caveat, names in caveats.items()]
    paragraphs += [f"Warning: {note}" for note in findings.notes]
    paragraphs += [f"Skipped {names}: {reason}" for reason, names in grouped(skipped).items()]
    total, failed = len({row.target for row in rows}), len({row.target for row in findings.failed})
    outcome = f"{failed or total} of {total} target{'s' * (total > 1)} {'failed' if failed else 'passed'}"
    outcome += f", {', '.join(caveats.values())} without libtpu." if caveats and not failed else "."
    if any(row.repairs for row in rows):
        outcome += " `torch-pallas explain` shows the repairs."
    return "\n\n".join(["\n".join(lines), *paragraphs, verdict(outcome, not failed)])


def _values(fill: str) -> str:
    if fill == "randn":
        return "random, normal"
    return "random, " + fill.replace("..", " to ") if ".." in fill else fill


def _cells(row: Row) -> tuple[str, ...]:
    answers = {True: "yes", False: "NO", None: "-"}
    is_reference = row.label == "cpu" and row.values_match
    return (
        row.label,
        answers[row.compiles] if row.caveat is None else f"unknown ({row.judge or 'no judge'})",
        "reference" if is_reference else answers[row.values_match],
        "-" if row.repairs is None else str(len(row.repairs)),
        *(
            "-" if size is None else size_text(size) if size else "0"
            for size in (row.on_chip_bytes, row.temp_bytes)
        ),
        f"{row.seconds:.1f} s" if row.seconds else "-",
    )


def grouped(texts: dict[str, str]) -> dict[str, str]:
    """Map each text to the names that have it."""
    return {text: ", ".join(name for name in texts if texts[name] == text) for text in texts.values()}


def _as_json(options: argparse.Namespace, findings: Findings, skipped: dict[str, str]) -> dict[str, Any]:
    targets: dict[str, dict[str, Any]] = {}
    for row in findings.rows.values():
        entry = {"ok": row.error is None, **dataclasses.asdict(row), "backward": None}
        if row.backward:
            del entry["backward"]
            targets[row.target].update(backward=entry, ok=entry["ok"] and targets[row.target]["ok"])
        else:
            targets[row.target] = entry
    return {
        "kernel": options.kernel,
        "ok": not findings.failed,
        "inputs": findings.setup.inputs,
        "tolerance": findings.setup.tolerance,
        "targets": list(targets.values()),
        "skipped": skipped,
        "warnings": list(findings.notes),
    }
