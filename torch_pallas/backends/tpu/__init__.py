"""The TPU family: Mosaic payloads, libtpu's compiler and JAX's TPU interpreter."""

from torch_pallas._private.mosaic import on_chip as tracing
from torch_pallas.backends.tpu.compiler import compile, unavailable
from torch_pallas.backends.tpu.lowering import lower
from torch_pallas.backends.tpu.repairs import repair
from torch_pallas.backends.tpu.simulation import simulate

__all__ = ["compile", "lower", "repair", "simulate", "tracing", "unavailable"]
