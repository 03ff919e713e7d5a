"""A compiler in a process of its own, so that an abort or a hang is an error and no more."""

import atexit
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import IO, Any

from torch_pallas import environment
from torch_pallas.errors import CompilerStoppedError

DEFAULT_TIMEOUT = 300.0
# Signals that come from outside. A compiler that fails by itself gets SIGABRT, SIGSEGV and the like.
_SENT = {"SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGXCPU"}


# A launcher sets these for each rank. They would give an offline compiler that rank's chips, peers and port.
_OF_THE_RANK = re.compile(
    r"TPU_PROCESS_\w+|TPU_VISIBLE_\w+|TPU_CHIPS_PER_\w+|TPU_HOST_BOUNDS|TPU_WORKER_ID|CLOUD_TPU_TASK_ID"
)


class Worker:
    """Runs `script` on first use and keeps it. Requests and replies are JSON objects, one a line."""

    def __init__(self, script: str, variables: Mapping[str, str]) -> None:
        self._script, self._variables = script, variables
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None
        atexit.register(self.stop)
        environment.after_fork(self._forget)

    def request(self, compiler: str, /, **message: Any) -> dict[str, Any]:
        """Return the reply. One with an `error` is a failure, and its `outcome` tells of an abort or a hang.

        Raises `CompilerStoppedError` where the process did not start, or ended for a reason that is not the kernel's.
        """
        timeout = environment.positive("TORCH_PALLAS_COMPILE_TIMEOUT", DEFAULT_TIMEOUT)
        with self._lock:
            try:
                return self._exchange(compiler, json.dumps(message).encode() + b"\n", timeout)
            except BaseException:
                # Also on Ctrl-C: a late reply must not answer the next request.
                self.stop()
                raise

    def _exchange(self, compiler: str, line: bytes, timeout: float) -> dict[str, Any]:
        if self._running is None or self._running[0].poll() is not None:
            self._running = self._start(compiler)
        process, log = self._running
        assert process.stdin is not None and process.stdout is not None
        printed_before, is_late = log.seek(0, os.SEEK_END), threading.Event()

        def give_up() -> None:
            is_late.set()
            process.kill()

        timer = threading.Timer(timeout, give_up)
        timer.start()
        try:
            with contextlib.suppress(BrokenPipeError):  # its exit status says why
                process.stdin.write(line)
                process.stdin.flush()
            reply = process.stdout.readline()
        finally:
            timer.cancel()
        if is_late.is_set():
            self.stop()
            return {"outcome": f"gave no answer in {timeout:g} s", "error": "", "is_late": True}
        if reply.endswith(b"\n"):
            return dict(json.loads(reply))
        status = process.wait()
        log.seek(printed_before)
        return _post_mortem(compiler, status, log.read().decode(errors="replace"))

    def _start(self, compiler: str) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        self.stop()
        inherited = {name: value for name, value in os.environ.items() if not _OF_THE_RANK.fullmatch(name)}
        try:
            log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
            process = subprocess.Popen(
                [sys.executable, "-P", self._script],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**inherited, **self._variables},
            )
        except OSError as error:
            raise CompilerStoppedError(
                f"The process for {compiler} could not start, so there is no verdict on the kernel.",
                details=[str(error)],
                remedy="Run `torch-pallas doctor`.",
            ) from error
        return process, log

    def stop(self) -> None:
        if self._running is not None:
            (process, log), self._running = self._running, None
            process.kill()
            process.communicate()
            log.close()

    def _forget(self) -> None:
        self._running, self._lock = None, threading.Lock()


def _post_mortem(compiler: str, status: int, printed: str) -> dict[str, Any]:
    name = next((known.name for known in signal.Signals if known == -status), f"status {status}")
    if name in _SENT:
        raise CompilerStoppedError(
            f"The process that ran {compiler} was killed by {name}, so there is no verdict on the kernel.",
            remedy="Free some memory, which is the usual cause, and try again."
            if name == "SIGKILL"
            else "Try again.",
        )
    if status > 0 and "Traceback (most recent call last)" in printed:
        raise CompilerStoppedError(
            f"The process for {compiler} failed by itself, so there is no verdict on the kernel.",
            details=printed.splitlines()[-3:],
            remedy="Run `torch-pallas doctor`.",
        )
    return {"outcome": f"aborted ({name})", "error": _gist(printed)}


def _gist(printed: str) -> str:
    """Keep the lines that say why a process died, without its stack dump."""
    lines = printed.splitlines()
    fatal = [line for line in lines if line.startswith("F") and "]" in line or "Check failed" in line]
    return "\n".join(fatal[:3] or lines[-5:])
