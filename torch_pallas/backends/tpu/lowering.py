"""Lower a repaired program to StableHLO with Mosaic payloads."""

import functools
from typing import Any

from torch_pallas._private import jaxprs, meshes, mosaic, stablehlo
from torch_pallas.backends.family import Module, Payload
from torch_pallas.backends.tpu import refusals
from torch_pallas.errors import KernelError
from torch_pallas.ir.program import Program
from torch_pallas.targets import TpuTarget


def lower(repaired: Program, target: TpuTarget) -> Module:
    try:
        with mosaic.on_chip(target), jaxprs.x64(repaired.x64), jaxprs.whole_tracebacks():
            lowered = stablehlo.lower_for("tpu", repaired.name, repaired, repaired.in_avals, repaired.donated)
    except (KernelError, MemoryError):
        raise
    except Exception as error:  # JAX's lowering rules refuse with every kind, down to failed assertions
        raise refusals.from_lowering(error, repaired, target) from error
    meshes.set_partitions(lowered.compiler_ir(), meshes.device_count(repaired.jaxpr))
    return Module(repaired, lowered.as_text(), payloads_in(lowered.compiler_ir()), lowered)


def payloads_in(module: Any) -> tuple[Payload, ...]:
    """Return the Mosaic kernels of an MLIR module."""
    calls = (attributes for name, attributes in stablehlo.custom_calls(module) if name == "tpu_custom_call")
    return tuple(map(_payload, calls))


def _payload(attributes: dict[str, Any]) -> Payload:
    body, options = mosaic.read_config(attributes["backend_config"])
    render = functools.partial(mosaic.payload_text, body)
    return Payload("mosaic", attributes.get("kernel_name", "kernel"), render, options, body)
