"""Lower a repaired program to StableHLO with Triton and Mosaic GPU payloads."""

import contextlib
import functools
from collections.abc import Iterator

from torch_pallas._private import gpu, jaxprs, mosaic, stablehlo
from torch_pallas.backends.family import Module, Payload
from torch_pallas.backends.gpu.kernel import Kernel
from torch_pallas.backends.host.launches import kernels_in
from torch_pallas.errors import KernelError, UnsupportedError
from torch_pallas.ir.program import Program
from torch_pallas.targets import GpuTarget


@contextlib.contextmanager
def tracing(target: GpuTarget) -> Iterator[None]:
    with mosaic.off_chip(target), gpu.compute_capability(target.compute_capability):
        yield


def lower(repaired: Program, target: GpuTarget) -> Module:
    try:
        with jaxprs.x64(repaired.x64):
            lowered = stablehlo.lower_for(
                target.platform, repaired.name, repaired, repaired.in_avals, repaired.donated
            )
    except (KernelError, MemoryError):
        raise
    except Exception as error:  # JAX's lowering rules refuse with every kind, down to failed assertions
        raise UnsupportedError(
            f"{repaired.name} cannot be lowered for {target}: {error}", location=repaired.location
        ) from error
    triton = map(_payload, kernels_in(repaired))
    others = [
        Payload("mosaic_gpu", repaired.name, functools.partial(gpu.mosaic_gpu_text, serialized))
        for serialized in gpu.mosaic_gpu_payloads(lowered.compiler_ir())
    ]
    return Module(repaired, lowered.as_text(), (*triton, *others), lowered)


def _payload(kernel: Kernel) -> Payload:
    options = {
        "num_warps": kernel.num_warps,
        "num_stages": kernel.num_stages,
        "grid": (kernel.programs, 1, 1),
    }
    return Payload("triton", kernel.name, functools.partial(getattr, kernel, "text"), options)
