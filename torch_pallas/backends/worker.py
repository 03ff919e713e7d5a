"""A compiler in a process of its own, so that an abort or a hang is an error and no more."""

import atexit
import json
import os
import select
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from typing import IO, Any

from torch_pallas import environment

DEFAULT_TIMEOUT = 300.0


class WorkerDied(Exception):
    """The worker aborted or hung. The message ends with what it last printed."""


class Worker:
    """Runs `script` on first use and keeps it. Requests and replies are JSON objects, one a line."""

    def __init__(self, script: str, variables: Mapping[str, str]) -> None:
        self._script, self._variables = script, variables
        self._lock = threading.Lock()
        self._running: tuple[subprocess.Popen[bytes], IO[bytes]] | None = None
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self._forget)

    def request(self, **message: Any) -> dict[str, Any]:
        timeout = environment.positive("TORCH_PALLAS_COMPILE_TIMEOUT", DEFAULT_TIMEOUT)
        with self._lock:
            try:
                return self._exchange(json.dumps(message).encode() + b"\n", timeout)
            except BaseException:
                # Also on Ctrl-C: a late reply must not answer the next request.
                self.stop()
                raise

    def _exchange(self, line: bytes, timeout: float) -> dict[str, Any]:
        if self._running is None or self._running[0].poll() is not None:
            self._running = self._start()
        process, log = self._running
        assert process.stdin is not None and process.stdout is not None
        printed_before = log.seek(0, os.SEEK_END)
        try:
            process.stdin.write(line)
            process.stdin.flush()
            if not select.select([process.stdout], [], [], timeout)[0]:
                raise WorkerDied(f"it gave no answer in {timeout:g} s (TORCH_PALLAS_COMPILE_TIMEOUT)")
            reply = process.stdout.readline()
        except BrokenPipeError:
            reply = b""
        if reply.endswith(b"\n"):
            return dict(json.loads(reply))
        status = process.wait()
        log.seek(printed_before)
        raise WorkerDied(f"it aborted with status {status}\n{_gist(log.read().decode(errors='replace'))}")

    def _start(self) -> tuple[subprocess.Popen[bytes], IO[bytes]]:
        self.stop()
        log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        process = subprocess.Popen(
            [sys.executable, "-P", self._script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, **self._variables},
        )
        return process, log

    def stop(self) -> None:
        if self._running is not None:
            (process, log), self._running = self._running, None
            process.kill()
            process.communicate()
            log.close()

    def _forget(self) -> None:
        self._running, self._lock = None, threading.Lock()


def _gist(printed: str) -> str:
    """Keep the lines that say why a process died, without its stack dump."""
    lines = printed.splitlines()
    fatal = [line for line in lines if line.startswith("F") and "]" in line or "Check failed" in line]
    return "\n".join(fatal[:3] or lines[-5:])
