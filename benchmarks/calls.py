"""What a warm call costs, beside a native op and beside the other ways to reach JAX from torch."""

import importlib.util
import json
import sys

import fresh
import jax
import jax.numpy as jnp
import torch
from jax.experimental import pallas as pl
from timing import best_times, duration, markdown

import torch_pallas as tp


def multiply(x, y, **options):
    def body(x, y, out):
        out[...] = x[...] * y[...]

    return pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype), **options)(x, y)


def times():
    kernel, jitted = tp.kernel(multiply), jax.jit(jnp.multiply)
    x, y = torch.randn(8, 128), torch.randn(8, 128)
    calls = {
        "cpu": lambda: kernel(x, y),
        "dlpack": lambda: torch.from_dlpack(jitted(jnp.from_dlpack(x), jnp.from_dlpack(y))),
    }
    if importlib.util.find_spec("torch_xla"):
        from torch_xla.core.xla_builder import call_jax

        a, b, leaf = x.to("xla"), y.to("xla"), x.to("xla").requires_grad_()
        calls |= {
            "xla": lambda: kernel(a, b),
            "lazy": lambda: a * b,
            "recording": lambda: kernel(leaf, b),
            "call_jax": lambda: call_jax(jnp.multiply, (a, b)),
        }
    return best_times(calls, rounds=25)


COMPARISONS = [
    ("Warm call on xla tensors, no grad", "xla", "a native lazy `x * y`", "lazy", "≤ 2"),
    ("Warm call on xla tensors, no grad", "xla", "`call_jax`", "call_jax", "≤ 0.33"),
    ("The same, recording for autograd", "recording", "`call_jax`", "call_jax", "≤ 0.33"),
    ("Warm call on small CPU tensors", "cpu", "`jax.jit` with `from_dlpack`", "dlpack", "≤ 0.17"),
]


def measure():
    native, python = (fresh.run(__file__, TORCH_PALLAS_NATIVE=flag) for flag in "10")
    return [
        {
            "What": what,
            "Time": duration(native[ours]),
            "Beside": f"{beside}: {duration(native[theirs])}",
            "Ratio": f"{native[ours] / native[theirs]:.2f}",
            "Target": target,
            "Ratio without csrc": f"{python[ours] / python[theirs]:.2f}",
        }
        for what, ours, beside, theirs, target in COMPARISONS
        if ours in native
    ]


if __name__ == "__main__":
    print(json.dumps(times()) if fresh.FLAG in sys.argv else markdown(measure()))
