"""Which operations the installed Mosaic lowering and libtpu know."""

import functools
import importlib
from typing import Any

import jax
from jax.experimental.pallas import tpu as _  # noqa: F401  The lowering cannot be imported before this.
from packaging.version import Version

from torch_pallas._private.mosaic import libtpu_version


@functools.cache
def lowered_primitives() -> frozenset[str]:
    """The names of the primitives that Mosaic's lowering has a TensorCore rule for."""
    tables = importlib.import_module("jax._src.pallas.mosaic.lowering").lowering_rules
    return frozenset(p.name for core, table in tables.items() if core.name == "TC" for p in table)


@functools.cache
def is_early_stack() -> bool:
    """Whether to assume the limits of jax 0.7.1 with libtpu 0.0.21, which every later stack also runs."""
    libtpu = libtpu_version()
    return Version(jax.__version__).release < (0, 12) or (libtpu is not None and libtpu < Version("0.0.53"))


def runs_on_tensor_core(compiler_params: Any) -> bool:
    return getattr(getattr(compiler_params, "kernel_type", None), "name", "TC") == "TC"
