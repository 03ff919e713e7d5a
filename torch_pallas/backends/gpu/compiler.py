"""Compile for a GPU that need not be here, with the real Triton."""

import base64
import functools
import importlib.util
import os
from typing import Any

from torch_pallas import _private
from torch_pallas.backends.family import KernelReport, Module, Report
from torch_pallas.backends.gpu.kernel import Kernel
from torch_pallas.backends.host.launches import kernels_in
from torch_pallas.backends.remedies import MORE_TIME, SMALLER_BLOCKS
from torch_pallas.backends.worker import Worker
from torch_pallas.errors import CompileError, MissingPackageError
from torch_pallas.progress import waiting
from torch_pallas.targets import GpuTarget

_WORKER = Worker(os.path.join(os.path.dirname(_private.__file__), "triton_worker.py"), {})
_TENSOR_COLUMNS = 512
_SMALL_STACK = 32  # bytes. `sin` and `cos` take some for large arguments


def unavailable(target: GpuTarget) -> str | None:
    """Why kernels cannot be compiled for `target` here, with the remedy, or None if they can."""
    if importlib.util.find_spec("triton") is None:
        return "The triton package is not installed. Install it with `pip install triton`. No GPU is needed."
    return None


def request_for(kernel: Kernel, target: GpuTarget) -> dict[str, Any]:
    options = {"num_warps": kernel.num_warps, "num_stages": kernel.num_stages, "enable_fp_fusion": True}
    return {
        "text": kernel.text,
        "target": [target.platform, target.arch, target.warp_size],
        "options": options,
    }


@functools.lru_cache(maxsize=32)
def compiled(kernel: Kernel, target: GpuTarget) -> dict[str, Any]:
    """What `triton_worker` says about the kernel."""
    if (reason := unavailable(target)) is not None:
        raise MissingPackageError(
            f"{kernel.name} cannot be compiled for {target}.", location=kernel.location, remedy=reason
        )
    with waiting(f"Triton is compiling {kernel.name} for {target}"):
        reply = _WORKER.request("Triton", **request_for(kernel, target))
    if "outcome" in reply:
        raise CompileError(
            f"{kernel.name} could not be compiled for {target}: Triton {reply['outcome']}.",
            location=kernel.location,
            details=reply["error"].splitlines(),
            remedy=MORE_TIME if reply.get("is_late") else None,
        )
    if "error" in reply:
        raise CompileError(
            f"Triton refused {kernel.name} for {target}: {reply['error']}", location=kernel.location
        )
    return reply


def fits(kernel: Kernel, target: GpuTarget) -> bool:
    """Ask the compiler whether the kernel fits the chip. With no compiler, nothing says that it does not."""
    if unavailable(target) is not None:
        return True
    reply = compiled(kernel, target)
    return reply["shared_bytes"] <= target.shared_bytes and reply["tensor_columns"] <= _TENSOR_COLUMNS


def spilled_bytes(kernel: Kernel, target: GpuTarget) -> int:
    """What each thread keeps outside its registers, if that is enough to matter and there is a compiler to say."""
    spilled = 0 if unavailable(target) else compiled(kernel, target)["stack_bytes"]
    return spilled if spilled > _SMALL_STACK else 0


def report_on(kernel: Kernel, target: GpuTarget) -> KernelReport:
    reply = compiled(kernel, target)
    if not fits(kernel, target):
        raise CompileError(
            f"{kernel.name} needs {reply['shared_bytes']} bytes of shared memory and {reply['tensor_columns']} "
            f"columns of tensor memory, and {target} has {target.shared_bytes} and at most {_TENSOR_COLUMNS}.",
            location=kernel.location,
            remedy=SMALLER_BLOCKS,
        )
    return KernelReport(
        kernel.name, reply["shared_bytes"], reply["assembly"], base64.b64decode(reply["binary"])
    )


def compile(module: Module, target: GpuTarget) -> Report:
    for payload in module.payloads:
        if payload.kind == "mosaic_gpu":
            raise MissingPackageError(
                f"{payload.name} is a Mosaic GPU kernel, which only JAX's CUDA plugin compiles, on the device.",
                location=module.program.location,
                remedy="Install `jax[cuda]` on a machine with a GPU and call the kernel there.",
            )
    kernels = tuple(report_on(kernel, target) for kernel in kernels_in(module.program))
    return Report(
        target.name,
        kernels,
        code_bytes=sum(len(kernel.binary or b"") for kernel in kernels),
        text="\n".join(kernel.assembly or "" for kernel in kernels),
    )
