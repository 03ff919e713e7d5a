"""A TPU VM whose offline compiler gives no answer. Run it to print a hash of the graph for each kind of silence."""

import contextlib
import hashlib
import os
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import torch
import torch_xla
import torch_xla.runtime
from corpus.small import apply
from jax.experimental import pallas as pl

import torch_pallas as tp
from torch_pallas.backends.tpu import compiler

# What stands for libtpu's process: it starts, and then does this at each compilation.
SERVING = """
import json, os, sys, time
for line in sys.stdin:
    assert not [name for name in os.environ if name.startswith(("TPU_PROCESS", "TPU_VISIBLE"))]
    if "stablehlo" in json.loads(line):
        {}
    print('{{"text": ""}}', flush=True)
"""
WORKERS = {
    "accepts": SERVING.format("pass"),
    "is killed": SERVING.format("os.kill(os.getpid(), 9)"),
    "is late": SERVING.format("time.sleep(60)"),
    "cannot import": "import sys; sys.modules['jax'] = None",
    "cannot be spawned": "",
}


def rows_of_20(x):
    block = pl.BlockSpec((20, 128), lambda i: (i, 0))
    return pl.pallas_call(
        lambda x, out: out.set(2 * x[...]), x, grid=(100,), in_specs=[block], out_specs=block
    )(x)


def near_the_limit(x):
    return apply(lambda x: jnp.dot(jax.nn.softmax(jnp.dot(x, x.T)), x), x)


def graph_hash():
    kernels = tp.kernel(rows_of_20), tp.kernel(rows_of_20, fallback=True), tp.kernel(near_the_limit)
    results = [kernel(torch.ones(2000, 128).to("xla")) for kernel in kernels]
    graph = torch_xla._XLAC._get_xla_tensors_hlo(results)
    return graph.count("tpu_custom_call"), hashlib.sha256(graph.encode()).hexdigest()


def main():
    torch_xla.device()
    kind = torch_xla._XLAC._xla_device_kind
    torch_xla._XLAC._xla_device_kind = lambda *device: (kind(*device), "TPU v5 lite")[1]
    torch_xla.runtime.device_type = lambda: "TPU"
    warnings.simplefilter("ignore")
    for name, source in WORKERS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
            Path(folder, "libtpu.py").write_text("def get_library_path():\n    return None\n")
            Path(folder, "sitecustomize.py").write_text(source)
            settings = {
                "PYTHONPATH": folder,
                "TORCH_PALLAS_CACHE_DIR": f"{folder}/cache",
                "TPU_VISIBLE_CHIPS": "1",
            }
            stack.enter_context(
                mock.patch.dict(
                    os.environ, settings, TORCH_PALLAS_COMPILE_TIMEOUT="0.5" if "late" in name else "60"
                )
            )
            stack.enter_context(mock.patch.object(sys, "path", [*sys.path, folder]))
            stack.enter_context(mock.patch.object(sys, "executable", sys.executable + "-gone" * (not source)))
            tp.clear_caches()
            compiler.starts.cache_clear()
            compiler.WORKER.stop()
            print(*graph_hash(), len(list(Path(folder).glob("cache/*"))))


if __name__ == "__main__":
    main()
