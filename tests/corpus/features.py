"""Names for parts of Pallas that are long to spell, or that differ between versions."""

import importlib.util

import pytest
from jax._src.pallas import primitives
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

ANY, SMEM = pl.BlockSpec(memory_space=pl.ANY), pl.BlockSpec(memory_space=pltpu.SMEM)


class _Removed:
    """Skips the test that uses one of its members."""

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        pytest.skip(f"this JAX has no pallas.triton, so no {name}; the xla lane runs this test")


_TRITON = "jax.experimental.pallas.triton"
TRITON = importlib.import_module(_TRITON) if importlib.util.find_spec(_TRITON) else _Removed()
ATOMICS = pl if "atomic_add" in vars(pl) else TRITON


def masked_load(ref, **options):
    return primitives.load(ref, None, **options)


def masked_store(ref, value, **options):
    primitives.store(ref, None, value, **options)


def cores(count):
    make = getattr(pltpu, "create_tensorcore_mesh", None)
    return make("core", num_cores=count) if make else pltpu.TensorCoreMesh(axis_name="core", num_cores=count)
