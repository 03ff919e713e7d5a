"""The GPU family: Triton payloads, Triton's compiler and a simulator of Triton IR."""

from torch_pallas.backends.gpu import pricing  # noqa: F401 (tells estimates how to read a kernel)
from torch_pallas.backends.gpu.compiler import compile, unavailable
from torch_pallas.backends.gpu.lowering import lower, tracing
from torch_pallas.backends.gpu.repairs import repair
from torch_pallas.backends.gpu.simulation import simulate

__all__ = ["compile", "lower", "repair", "simulate", "tracing", "unavailable"]
