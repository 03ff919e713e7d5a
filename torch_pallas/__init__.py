"""Call JAX Pallas kernels on PyTorch tensors."""

# ruff: noqa: E402
from torch_pallas._private.offline import prepare_if_command as _prepare_if_command
from torch_pallas._private.startup import leave_devices_to_torch as _leave_devices_to_torch

_prepare_if_command()
_leave_devices_to_torch()

import importlib
from typing import TYPE_CHECKING

from torch_pallas import testing
from torch_pallas._private import mosaic as _mosaic
from torch_pallas._private import torch_xla_jax as _torch_xla_jax
from torch_pallas.backends.family import Payload, Report
from torch_pallas.backends.judges import Verdict
from torch_pallas.bridge.clearing import clear_caches
from torch_pallas.bridge.kernel import Kernel, kernel
from torch_pallas.bridge.offline.check import check_backward
from torch_pallas.bridge.offline.debug import debug
from torch_pallas.bridge.offline.lowered import Lowered, lower
from torch_pallas.bridge.offline.step import LoweredStep, lower_step
from torch_pallas.bridge.offline.tune import tune
from torch_pallas.bridge.simulation import simulate
from torch_pallas.costs import Estimate
from torch_pallas.errors import (
    CompileError,
    CompilerStoppedError,
    GradientError,
    KernelError,
    KernelWarning,
    MissingPackageError,
    UnsupportedError,
)
from torch_pallas.ir.record import Rewrite
from torch_pallas.reports.tuning import Trial, Tuning
from torch_pallas.sharding.sharded import sharded

_mosaic.install()
_torch_xla_jax.install()

__version__ = "0.1.0"
if TYPE_CHECKING:
    from torch_pallas import compat

__all__ = [
    "CompileError",
    "CompilerStoppedError",
    "Estimate",
    "GradientError",
    "Kernel",
    "KernelError",
    "KernelWarning",
    "Lowered",
    "LoweredStep",
    "MissingPackageError",
    "Payload",
    "Report",
    "Rewrite",
    "Trial",
    "Tuning",
    "UnsupportedError",
    "Verdict",
    "check_backward",
    "clear_caches",
    "compat",
    "debug",
    "kernel",
    "lower",
    "lower_step",
    "sharded",
    "simulate",
    "testing",
    "tune",
]


def __getattr__(name: str) -> object:
    """`tp.compat` is imported on first use, since it registers a dozen ops and loads JAX's own kernels."""
    if name == "compat":
        return importlib.import_module(f"{__name__}.compat")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
