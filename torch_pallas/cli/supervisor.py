"""Run the user's code in a process of its own, so that its prints, aborts and hangs do not reach ours."""

import contextlib
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import IO, Any

import torch

from torch_pallas._private import offline
from torch_pallas.cli.request import WrongCall
from torch_pallas.errors import KernelError, KernelWarning
from torch_pallas.progress import Progress

_TICK = 0.125
_START = 120.0  # seconds for imports, however short the timeout
_FROM_OUTSIDE = {
    each.value
    for each in signal.Signals
    if each.name in ("SIGKILL", "SIGTERM", "SIGHUP", "SIGINT", "SIGXCPU")
}
_GRACE = 1.0  # so that a compiler's own timeout, whose error says more, comes first


@dataclass(frozen=True)
class Stage:
    """A message that the work is starting a new stage, which gets the whole timeout."""

    doing: str
    is_import: bool = False
    count: tuple[int, int] | None = None  # how many are done, and of how many, where the work keeps count


@dataclass(frozen=True)
class Note:
    text: str


class Died(Exception):
    """The work aborted, hung or was killed. A kill is no evidence against the kernel."""

    def __init__(self, message: str, was_killed: bool = False) -> None:
        super().__init__(message)
        self.was_killed = was_killed


def supervised(
    work: Callable[[], Iterator[Any]], timeout: float, progress: Progress, *, fresh: bool = False
) -> Iterator[Any]:
    """Yield what `work` yields in a new process, and a `Note` for each `KernelWarning`. May raise `Died`.

    A `fresh` process is not a fork, which a device's runtime would not survive.
    """
    # A copy of this process is spared seconds of imports.
    can_fork = not fresh and sys.platform == "linux" and not offline.has_jax_started()
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    ours, theirs = context.Pipe()
    stage = Stage("starting", is_import=True)
    with tempfile.NamedTemporaryFile(prefix="torch-pallas-") as log, ours:
        process = context.Process(target=_serve, args=(work, theirs, log.name, timeout))
        try:
            with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                process.start()
            while True:
                limit = max(timeout, _START) if stage.is_import else timeout
                try:
                    message = _receive(ours, process, limit, progress)
                except TimeoutError:
                    raise Died(
                        f"{stage.doing} gave no answer in {limit:g} s. Allow more with --timeout."
                    ) from None
                except (EOFError, ConnectionError):
                    raise _death(process, stage, log) from None
                if message is None:
                    return
                if isinstance(message, WrongCall):
                    raise message
                if isinstance(message, Stage):
                    stage = message
                    if stage.count is None:
                        progress.begin(stage.doing)
                    else:
                        progress.report(stage.doing, *stage.count)
                yield message
        finally:
            _stop(process)


def text_of(error: BaseException) -> str:
    """What to show for a failure. One that the library did not foresee keeps the end of its traceback."""
    if isinstance(error, KernelError):
        return str(error)
    return "".join(traceback.format_exception(error, limit=-3, chain=False)).rstrip()


def _receive(connection: Connection, process: BaseProcess, limit: float, progress: Progress) -> Any:
    deadline = time.monotonic() + limit + _GRACE
    while not connection.poll(_TICK):
        progress.tick()
        if not process.is_alive() and not connection.poll():
            raise EOFError
        if time.monotonic() > deadline:
            raise TimeoutError
    return connection.recv()


def _death(process: BaseProcess, stage: Stage, log: IO[bytes]) -> Died:
    process.join(5)
    status = process.exitcode or 0
    if -status in _FROM_OUTSIDE:
        hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
        return Died(
            f"{stage.doing} did not finish: its process was killed ({signal.Signals(-status).name}){hint}. "
            "That says nothing about whether the kernel is accepted.",
            was_killed=True,
        )
    ending = (
        f"ended its process with status {status}" if status >= 0 else f"aborted ({signal.strsignal(-status)})"
    )
    return Died(f"{stage.doing} {ending}.{_last_words(log)}")


def _last_words(log: IO[bytes]) -> str:
    lines = [
        line for line in log.read().decode(errors="replace").splitlines() if not line.lstrip().startswith("@")
    ]
    return "".join(f"\n  {line}" for line in lines[-6:])


def _stop(process: BaseProcess) -> None:
    if process.pid is not None:
        # The group holds the compilers' workers too.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def _serve(work: Callable[[], Iterator[Any]], connection: Connection, log: str, timeout: float) -> None:
    os.setpgid(0, 0)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ["TORCH_PALLAS_COMPILE_TIMEOUT"] = str(timeout)
    # OpenMP's threads do not survive a fork, and torch does little here.
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    with open(log, "ab") as native:
        os.dup2(native.fileno(), 1)
        os.dup2(native.fileno(), 2)
    show, lock = warnings.showwarning, threading.Lock()

    def send(message: object) -> None:
        sys.stderr.flush()
        with lock:
            connection.send(message)

    warnings.showwarning = lambda message, category, *rest: (  # type: ignore[assignment]
        send(Note(str(message))) if issubclass(category, KernelWarning) else show(message, category, *rest)
    )
    try:
        for message in work():
            send(message)
    except WrongCall as error:
        send(error)
    send(None)
    os._exit(0)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)
