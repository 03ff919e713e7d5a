import functools
import os
import signal

import pytest
from tools.forked import Running

from torch_pallas.cli.supervisor import Died, Stage, supervised
from torch_pallas.progress import Progress


def ends_by(number):
    yield Stage("compiling")
    os.kill(os.getpid(), number)


def show_ending(number):
    try:
        with Progress(1) as progress:
            list(supervised(functools.partial(ends_by, number), 60, progress))
    except Died as died:
        print(died.was_killed, died)


@pytest.mark.parametrize(
    ("number", "said"),
    [
        (
            signal.SIGKILL,
            "True compiling did not finish: its process was killed (SIGKILL), as happens when memory",
        ),
        (
            signal.SIGTERM,
            "True compiling did not finish: its process was killed (SIGTERM). That says nothing",
        ),
        (signal.SIGABRT, "False compiling aborted"),
    ],
)
def test_being_killed_is_told_apart_from_an_abort(number, said, tmp_path):
    assert Running(show_ending, number, folder=tmp_path).wait().out.startswith(said)
