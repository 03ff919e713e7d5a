"""Names for parts of Pallas that are long to spell, or that differ between versions."""

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import triton as plt

ANY = pl.BlockSpec(memory_space=pl.ANY)
ATOMICS = pl if "atomic_add" in vars(pl) else plt


def cores(count):
    make = getattr(pltpu, "create_tensorcore_mesh", None)
    return make("core", num_cores=count) if make else pltpu.TensorCoreMesh(axis_name="core", num_cores=count)
