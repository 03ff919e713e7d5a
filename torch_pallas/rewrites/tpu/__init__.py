"""Rewrite the operations in a kernel's body that Mosaic or libtpu would reject."""

from torch_pallas.ir.record import Call
from torch_pallas.targets import TpuTarget

__all__ = ["rewrite"]


def rewrite(call: Call, target: TpuTarget) -> Call:
    return call
