"""What the first call costs: beside stock Pallas, and in a second process with the disk cache."""

import gc
import importlib.util
import json
import sys
import tempfile
import time

import fresh
import jax
import jax.numpy as jnp
import torch
from jax.experimental import topologies
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu.flash_attention import flash_attention
from timing import duration, markdown

import torch_pallas as tp
from torch_pallas._private import mosaic
from torch_pallas.targets import TARGETS

ROUNDS = 5


def attention(q, k, v, interpret=False):
    if not interpret:
        return flash_attention(q, k, v, causal=True)
    with pltpu.force_tpu_interpret_mode(True):
        return flash_attention(q, k, v, causal=True)


KERNEL = tp.kernel(attention)


def ours_for_v5e(x):
    tp.lower(KERNEL, (x, x, x), target="v5e").compile()


def stock_for_v5e(x):
    device = topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    shape = jax.ShapeDtypeStruct(x.shape, jnp.float32, sharding=jax.sharding.SingleDeviceSharding(device))
    # Stock JAX needs this much help to write a Mosaic version that libtpu reads.
    with mosaic.on_chip(TARGETS["v5e"]):
        traced = jax.jit(attention).trace(shape, shape, shape)
        lowered = traced.lower(lowering_platforms=("tpu",))
    lowered.compile()


def ours_on_cpu(x):
    KERNEL(x, x, x)


def ours_on_xla(x):
    """Until the kernel is in the lazy graph. Compiling that graph is torch_xla's work, with a cache of its own."""
    KERNEL(x, x, x)


def stock_on_cpu(x):
    array = jnp.from_dlpack(x)
    jax.jit(attention, static_argnums=3)(array, array, array, True).block_until_ready()


WAYS = {way.__name__: way for way in (ours_for_v5e, stock_for_v5e, ours_on_cpu, ours_on_xla, stock_on_cpu)}


def time_first_call(way, warm_up):
    if warm_up:
        # Another shape first, so that starting libtpu and importing modules count for neither side.
        way(torch.randn(1, 1, 128, 128))
    x = torch.randn(1, 2, 512, 128)
    if way is ours_on_xla:
        x = x.to(importlib.import_module("torch_xla").device())
    gc.collect()  # or the first collection after the imports, 0.1 s, lands in whichever call comes next
    start = time.perf_counter()
    way(x)
    return time.perf_counter() - start


def row(what, ours, beside, theirs, target):
    ratio = f"{min(ours) / min(theirs):.2f}"
    return {
        "What": what,
        "Time": duration(min(ours)),
        "Beside": f"{beside}: {duration(min(theirs))}",
        "Ratio": ratio,
        "Target": target,
    }


def in_two_processes(way):
    with tempfile.TemporaryDirectory() as folder:
        return [fresh.run(__file__, way, "cold", TORCH_PALLAS_CACHE_DIR=folder) for _ in range(2)]


def measure():
    rows = []
    places = [("on_cpu", "on the CPU", "stock `interpret=True`")]
    if importlib.util.find_spec("libtpu"):
        places.append(("for_v5e", "for a v5e", "stock trace, lower and compile"))
    for place, where, beside in places:
        pairs = [
            [
                fresh.run(__file__, f"{side}_{place}", "warm", TORCH_PALLAS_CACHE_DIR="")
                for side in ("ours", "stock")
            ]
            for _ in range(ROUNDS)
        ]
        ours, stock = zip(*pairs)
        rows.append(row(f"First call of flash attention {where}", ours, beside, stock, "≤ 1.3"))
    for device in ["cpu", "xla"] if importlib.util.find_spec("torch_xla") else ["cpu"]:
        first, second = zip(*(in_two_processes(f"ours_on_{device}") for _ in range(ROUNDS)))
        what = f"First call of flash attention in a second process, on {device} tensors"
        rows.append(row(what, second, "the first process", first, "≤ 0.33"))
    return rows


if __name__ == "__main__":
    if fresh.FLAG in sys.argv:
        print(json.dumps(time_first_call(WAYS[sys.argv[2]], sys.argv[3] == "warm")))
    else:
        print(markdown(measure()))
