"""Progress, on standard error."""

import contextlib
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

_SPINNER = "|/-\\"
WAIT_SECONDS = 15.0  # between the lines of `waiting`
_LOG_SECONDS = 5.0  # between the lines that `report` writes to a log


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


class Progress:
    """One line that is redrawn on a terminal. In a log, a plain line for each finished item, or now and then."""

    def __init__(self, total: int, title: str = "", quiet_seconds: float = 0.0) -> None:
        self._total, self._done, self._stage, self._title = total, 0, "starting", title and f"{title}: "
        self._start, self._is_live = time.monotonic(), is_terminal(sys.stderr)
        self._shown_from = self._next_line = self._start + quiet_seconds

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
        self._draw(
            f"{spinner} [{bar}] {self._done}/{self._total}  {elapsed:.0f} s  {self._title}{self._stage}"
        )

    def finish(self, outcome: str) -> None:
        self._done += 1
        if not self._is_live:
            print(f"[{self._done}/{self._total}] {outcome}", file=sys.stderr, flush=True)

    def report(self, stage: str, done: int, total: int) -> None:
        """For items that are too many to get a line each."""
        self._done, self._total = done, total
        self.begin(stage)
        if not self._is_live and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LOG_SECONDS
            print(f"[{done + 1}/{total}] {self._title}{stage}", file=sys.stderr, flush=True)

    def conclude(self, outcome: str) -> None:
        self._draw("")
        if (now := time.monotonic()) >= self._shown_from:
            print(f"{self._title}{outcome}, after {now - self._start:.1f} s", file=sys.stderr, flush=True)

    def _draw(self, line: str) -> None:
        if self._is_live and time.monotonic() >= self._shown_from:
            # The cursor goes back to the start, so that what the user's code prints replaces the line.
            width = shutil.get_terminal_size().columns - 1
            print(f"\r\x1b[K{line[:width]}", end="\r", file=sys.stderr, flush=True)


@contextlib.contextmanager
def waiting(what: str) -> Iterator[None]:
    """Say now and then, from a thread, that something long still goes on."""
    start, is_done = time.monotonic(), threading.Event()

    def remind() -> None:
        while not is_done.wait(WAIT_SECONDS):
            print(f"{what}: {time.monotonic() - start:.0f} s so far", file=sys.stderr, flush=True)

    threading.Thread(target=remind, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()
