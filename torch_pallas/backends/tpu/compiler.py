"""Compile for a TPU that is not here, with the real libtpu."""

import importlib.util
import os
import re

from torch_pallas import _private
from torch_pallas.backends.family import KernelReport, Module, Report
from torch_pallas.backends.worker import Worker, WorkerDied
from torch_pallas.errors import CompileError, MissingPackageError
from torch_pallas.targets import TpuTarget

# Without these, libtpu asks a cloud metadata server about the machine, and takes a machine-wide lock.
OFFLINE_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "PJRT_DEVICE": "CPU",
    "JAX_PLATFORMS": "cpu",
}
_WORKER = Worker(os.path.join(os.path.dirname(_private.__file__), "libtpu_worker.py"), OFFLINE_ENVIRONMENT)


def compile(module: Module, target: TpuTarget) -> Report:
    name, location = module.program.name, module.program.location
    if importlib.util.find_spec("libtpu") is None:
        raise MissingPackageError(
            f"Compiling {name} for {target} needs the libtpu package, which is not installed.",
            location=location,
            remedy="Install it with `pip install libtpu`. No TPU is needed.",
        )
    found = re.search(r"mhlo\.num_partitions = (\d+)", module.stablehlo)
    try:
        reply = _WORKER.request(
            stablehlo=module.stablehlo, topology=target.topology, partitions=int(found[1]) if found else 1
        )
    except WorkerDied as died:
        reply = {"error": str(died)}
    if "error" in reply:
        raise CompileError(f"libtpu refused {name} for {target}: {reply['error']}", location=location)
    return Report(target.name, tuple(KernelReport(payload.name) for payload in module.payloads), **reply)
