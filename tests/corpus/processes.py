"""Run a script in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parent.parent


def run_python(source, *args, folder=None, **environment):
    """Return what `source` printed. An environment value of None unsets that variable."""
    paths = [str(path) for path in (folder, TESTS.parent, TESTS) if path]
    merged = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **environment}
    command = [str(source)] if isinstance(source, Path) else ["-c", textwrap.dedent(source)]
    done = subprocess.run(
        [sys.executable, *command, *map(str, args)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
