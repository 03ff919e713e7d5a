"""Run one analysis of a kernel for each target, in a supervised process."""

import argparse
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from torch_pallas.cli.arguments import Invocation, invocation
from torch_pallas.cli.request import WrongCall
from torch_pallas.cli.supervisor import Died, Note, Stage, supervised, text_of
from torch_pallas.cli.terminal import print_json, print_text
from torch_pallas.progress import Progress

T = TypeVar("T")
# Yields each stage as it starts, and returns what it found for the target.
Work = Callable[[argparse.Namespace, Invocation, str], Generator[Stage, None, T]]

_PAGE = '<!doctype html>\n<meta charset="utf-8">\n<title>{}</title>\n<body style="font-family: sans-serif">\n'


@dataclass(frozen=True)
class Account(Generic[T]):
    """What was found for one target, or else why nothing could be."""

    target: str
    facts: T | None
    error: str | None = None


@dataclass(frozen=True)
class Accounts(Generic[T]):
    options: argparse.Namespace
    each: list[Account[T]]
    warnings: list[str]

    def draw(self, title: str, as_svg: Callable[[T], str], as_html: Callable[[T], str]) -> list[str]:
        """Write what `--svg` and `--html` ask for, and return a line that says so."""
        facts = {account.target: account.facts for account in self.each if account.facts is not None}
        files = {}
        if self.options.svg:
            path = Path(self.options.svg)
            for target, own in facts.items():
                name = path.name if len(self.each) == 1 else f"{path.stem}-{target}{path.suffix}"
                files[path.parent / name] = as_svg(own)
        if self.options.html and facts:
            files[Path(self.options.html)] = _PAGE.format(title) + "\n".join(map(as_html, facts.values()))
        for path, content in files.items():
            try:
                path.write_text(content, encoding="utf-8")
            except OSError as error:
                raise WrongCall(f"Cannot write {path}: {error.strerror}.") from None
        return [f"Wrote {', '.join(map(str, files))}."] * bool(files)

    def show(
        self,
        as_text: Callable[[T], str],
        as_json: Callable[[T | None], Mapping[str, object]],
        last_lines: Sequence[str] = (),
    ) -> int:
        """Print them, and return the command's exit status."""
        ok = all(account.error is None for account in self.each)
        if self.options.json:
            targets = [
                {"target": a.target, "ok": a.error is None, "error": a.error, **as_json(a.facts)}
                for a in self.each
            ]
            print_json(
                {"kernel": self.options.kernel, "ok": ok, "targets": targets, "warnings": self.warnings}
            )
        else:
            paragraphs = [
                f"{a.target}: {a.error}" if a.facts is None else as_text(a.facts) for a in self.each
            ]
            print_text(
                "\n\n".join([*paragraphs, *(f"Warning: {note}" for note in self.warnings), *last_lines])
            )
        return 0 if ok else 1


def accounts_of(
    options: argparse.Namespace, targets: list[str], work: Work[T], *, fresh: bool = False
) -> Accounts[T]:
    """Run `work` for each target. After an abort or a hang, a new process continues with the remaining targets."""
    accounts: list[Account[T]] = []
    notes: dict[str, None] = {}
    with Progress(len(targets)) as progress:
        while pending := targets[len(accounts) :]:
            stage, job = Stage("starting", is_import=True), functools.partial(_work, options, pending, work)
            try:
                for message in supervised(job, options.timeout, progress, fresh=fresh):
                    if isinstance(message, Stage):
                        stage = message
                    elif isinstance(message, Note):
                        notes[message.text] = None
                    else:
                        accounts.append(message)
            except Died as died:
                if stage.is_import:
                    raise WrongCall(str(died)) from None
                accounts += [Account(target, None, str(died)) for target in targets[len(accounts) :][:1]]
    return Accounts(options, accounts, list(notes))


def _work(options: argparse.Namespace, targets: Sequence[str], work: Work[T]) -> Iterator[Stage | Account[T]]:
    yield Stage(f"importing {options.kernel}", is_import=True)
    call = invocation(options.kernel, options.arguments, getattr(options, "space", None) or ())
    for target in targets:
        try:
            account = Account(target, (yield from work(options, call, target)))
        except WrongCall:
            raise
        except Exception as error:  # the user's code may raise anything, and the account shows it
            account = Account(target, None, text_of(error))
        yield account
