"""Take a measurement in a fresh process."""

import json
import os
import subprocess
import sys

FLAG = "--fresh"
# Without these, libtpu and torch_xla may ask a cloud metadata server about the machine.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "PJRT_DEVICE": "CPU",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
}
for name, value in OFFLINE.items():
    os.environ.setdefault(name, value)


def run(script, *args, **environment):
    """Run `script` with `FLAG` and `args`, and return the JSON on its last line."""
    command = [sys.executable, script, FLAG, *args]
    done = subprocess.run(
        command, env={**os.environ, **environment}, stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])
