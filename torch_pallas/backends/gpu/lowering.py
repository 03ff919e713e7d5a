"""Lower a repaired program to StableHLO with Triton and Mosaic GPU payloads."""

import contextlib
import functools
from typing import Any

from torch_pallas._private import gpu, jaxprs, stablehlo
from torch_pallas.backends.family import Module, Payload
from torch_pallas.backends.gpu.kernel import kernels_in
from torch_pallas.errors import KernelError, UnsupportedError
from torch_pallas.ir.program import Program
from torch_pallas.targets import GpuTarget


def tracing(target: GpuTarget) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


def lower(repaired: Program, target: GpuTarget) -> Module:
    try:
        with jaxprs.x64(repaired.x64):
            lowered = stablehlo.lower_for(
                target.platform, repaired.name, repaired, repaired.in_avals, repaired.donated
            )
    except KernelError:
        raise
    except Exception as error:
        raise UnsupportedError(
            f"{repaired.name} cannot be lowered for {target}: {error}", location=repaired.location
        ) from error
    triton = [Payload("triton", k.name, functools.partial(getattr, k, "text")) for k in kernels_in(repaired)]
    mosaic = [
        Payload("mosaic_gpu", repaired.name, functools.partial(gpu.mosaic_gpu_text, serialized))
        for serialized in gpu.mosaic_gpu_payloads(lowered.compiler_ir())
    ]
    return Module(repaired, lowered.as_text(), (*triton, *mosaic), lowered)
