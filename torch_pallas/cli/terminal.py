"""Progress goes to standard error, and results to standard output."""

import json
import os
import shutil
import sys
import time
from typing import Any, TextIO

_SPINNER = "|/-\\"


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_text(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def verdict(text: str, ok: bool) -> str:
    is_coloured = is_terminal(sys.stdout) and not os.environ.get("NO_COLOR")
    return f"\x1b[{32 if ok else 31}m{text}\x1b[0m" if is_coloured else text


class Progress:
    """One line that is redrawn on a terminal. In a log, a plain line for each finished item."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._stage = total, 0, "starting"
        self._start, self._is_live = time.monotonic(), is_terminal(sys.stderr)

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *raised: object) -> None:
        self._draw("")

    def begin(self, stage: str) -> None:
        self._stage = stage
        self.tick()

    def tick(self) -> None:
        elapsed = time.monotonic() - self._start
        bar = ("#" * (20 * self._done // self._total)).ljust(20, ".")
        spinner = _SPINNER[int(8 * elapsed) % len(_SPINNER)]
        self._draw(f"{spinner} [{bar}] {self._done}/{self._total}  {elapsed:.0f} s  {self._stage}")

    def finish(self, outcome: str) -> None:
        self._done += 1
        if not self._is_live:
            print(f"[{self._done}/{self._total}] {outcome}", file=sys.stderr, flush=True)

    def _draw(self, line: str) -> None:
        if self._is_live:
            # The cursor goes back to the start, so that what the user's code prints replaces the line.
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{line[:width]}", end="\r", file=sys.stderr, flush=True)
