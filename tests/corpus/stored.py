"""The kernels that the exported programs in test_export.py call. Changing their code orphans stored.json."""

import dataclasses
import enum

import jax
import jax.numpy as jnp
import torch
from jax.experimental import pallas as pl

import torch_pallas as tp

SHIFT = 1.0


class Sign(enum.Enum):
    PLUS = 1
    MINUS = -1


@dataclasses.dataclass(frozen=True)
class Config:
    scale: float
    sign: Sign


def activated(x, extras, config, activation=jnp.tanh, dtype=jnp.float32):
    def body(x, weight, out):
        out[...] = (activation(x[...] * weight[...]) * config.scale * config.sign.value + SHIFT).astype(dtype)

    rows = pl.BlockSpec((8, 128), lambda i: (i, 0))
    specs = {
        "grid": (x.shape[0] // 8,),
        "in_specs": [rows, pl.BlockSpec((1, 128), lambda i: (0, 0))],
        "out_specs": rows,
    }
    return {
        "y": pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct(x.shape, dtype), **specs)(
            x, extras["weight"]
        )
    }


@tp.kernel(name="stored::count", mutates=("calls",))
def count(calls):
    return calls + 1


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 1, 128)[None])
        self.register_buffer("calls", torch.zeros(1))
        self.kernel, self.count = tp.kernel(activated, name="stored::activated"), count

    def forward(self, x):
        self.count(self.calls)
        return self.kernel(
            x, {"weight": self.weight}, Config(0.5, Sign.MINUS), jax.nn.relu, dtype=jnp.float32
        )["y"]

    def expected(self, x):
        return 1 - 0.5 * (x * self.weight).relu()
