"""Compile for a TPU that is not here, with the real libtpu."""

import functools
import importlib.util
import os
import re
import warnings

from torch_pallas import _private
from torch_pallas._private import mosaic, offline
from torch_pallas.backends.family import KernelReport, Module, Report
from torch_pallas.backends.tpu import refusals
from torch_pallas.backends.worker import Worker
from torch_pallas.errors import CompilerStoppedError, KernelWarning, MissingPackageError
from torch_pallas.layouts.tpu import vmem
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.targets import TpuTarget

WORKER = Worker(os.path.join(os.path.dirname(_private.__file__), "tpu_worker.py"), offline.ENVIRONMENT)
_USED_VMEM = re.compile(
    r'tpu_custom_call.*"used_scoped_memory_configs":\[\{"memory_space":"1".*?"size":"(\d+)"'
)


def unavailable(target: TpuTarget) -> str | None:
    """Return why nothing can be compiled for `target` here, and the remedy. None if it can."""
    if importlib.util.find_spec("libtpu") is None:
        return "libtpu is not installed. On x86-64 Linux, `pip install libtpu` gets it; no TPU is needed."
    installed, needed = mosaic.libtpu_version(), mosaic.first_libtpu_for(target)
    if installed is not None and needed is not None and installed < needed:
        return f"libtpu {installed} cannot compile for {target}. Install libtpu {needed} or later."
    return None


@functools.cache
def starts(target: TpuTarget) -> bool:
    """Whether the offline compiler really starts on this machine."""
    if unavailable(target) is not None:
        return False
    try:
        reply = WORKER.request("libtpu", job="compile", topology=target.topology)
    except CompilerStoppedError as error:  # a call on a real chip needs no offline compiler, and must go on
        reply = {"outcome": "was stopped", "error": str(error)}
    if "error" in reply:
        warnings.warn(
            f"libtpu does not start for {target} with no device, so kernels go to the chip with no trial "
            f"compilation. It {reply.get('outcome', 'said')}: {reply['error'][:300]}",
            KernelWarning,
            stacklevel=2,
        )
    return "error" not in reply


def compile(module: Module, target: TpuTarget) -> Report:
    program, reason = module.program, unavailable(target)
    if reason is not None:
        raise MissingPackageError(
            f"{program.name} cannot be compiled for {target} here.", location=program.location, remedy=reason
        )
    match = re.search(r"mhlo\.num_partitions = (\d+)", module.stablehlo)
    partitions = int(match[1]) if match else 1
    reply = WORKER.request(
        "libtpu", job="compile", stablehlo=module.stablehlo, topology=target.topology, partitions=partitions
    )
    if "error" in reply:
        raise refusals.from_judge("libtpu", reply, program, target)
    return Report(target.name, _kernels(module, target, reply["text"]), **reply)


def _kernels(module: Module, target: TpuTarget, text: str) -> tuple[KernelReport, ...]:
    """Take each kernel's VMEM from the compiler where it tells, and otherwise from the kernel's buffers."""
    tiling = Tiling(target.generation, mosaic.is_lenient())
    sizes: dict[str, int] = {}
    for call in module.program.calls:
        name = re.sub(r"[^\w.-]", "_", call.name)
        sizes[name] = max(sizes.get(name, 0), vmem.total(vmem.buffers(call), tiling))
    used = [int(size) for size in _USED_VMEM.findall(text)]
    if len(used) == len(module.payloads) == 1 and used[0]:
        return (KernelReport(module.payloads[0].name, used[0]),)
    return tuple(KernelReport(payload.name, sizes.get(payload.name)) for payload in module.payloads)
