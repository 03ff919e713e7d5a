"""Run the command, or a function, in a new process that is spared the seconds of importing torch and JAX."""

import json
import multiprocessing
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from torch_pallas import cli

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch_pallas.cli", "pytest"])


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return {row["target"]: row for row in self.json["targets"]}


class Running:
    def __init__(self, function, *args, folder, terminal=None):
        """`function` returns the exit status. `terminal` is the path of one for standard error."""
        self._streams = tempfile.TemporaryDirectory()
        self._files = [Path(self._streams.name, name) for name in ("out", "err")]
        for file in self._files:
            file.touch()
        streams = [self._files[0], terminal or self._files[1]]
        self.process = _CONTEXT.Process(
            target=_main, args=(function, args, folder, streams, dict(os.environ))
        )
        self.process.start()

    def wait(self):
        self.process.join(600)
        self.process.kill()
        self.process.join()
        with self._streams:
            return Done(self.process.exitcode, *(file.read_text() for file in self._files))


def command(*words, folder):
    return Running(cli.main, words, folder=folder).wait()


def _main(function, args, folder, streams, environment):
    os.chdir(folder)
    os.environ.update(environment)
    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY), number)
    sys.exit(function(*args))
