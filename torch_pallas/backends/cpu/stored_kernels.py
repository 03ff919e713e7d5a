"""Keep a program's native kernels in the disk cache, so that another process need not analyse or write them."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from torch_pallas.backends.cpu.kernel import Kernel
from torch_pallas.backends.cpu.processor import Processor
from torch_pallas.backends.host.launches import Argument, kernels_in
from torch_pallas.backends.place import Job
from torch_pallas.backends.stored import stored
from torch_pallas.ir.program import Program

_PLAIN = ("name", "sources", "starts", "text", "workspace", "most_threads", "position")
_ARRAYS = ("operands", "results")


def repaired(job: Job, processor: Processor | None) -> Program:
    """Return `job.repaired()`, or the same without its list of repairs."""

    def build() -> tuple[Program, Callable[[], bytes] | None]:
        program = job.repaired()
        kernels = kernels_in(program)
        is_storable = kernels and not program.calls and all(kernel.position is not None for kernel in kernels)
        return program, (lambda: json.dumps(list(map(_fields, kernels))).encode()) if is_storable else None

    def revive(data: bytes) -> Program:
        kernels = {fields["position"]: _kernel(job, fields, processor) for fields in json.loads(data)}
        calls = job.program.calls
        return job.program.map_calls(
            lambda call, args: kernels[calls.index(call)].bind(args)[: len(call.outputs)]
        )

    cache_key = lambda: (key := job.cache_key()) and f"{key} kernels for {processor}"
    return stored(dataclasses.replace(job, cache_key=cache_key), build, revive)


def _fields(kernel: Kernel) -> dict[str, Any]:
    arrays = {key: [(a.name, a.shape, a.dtype.name) for a in getattr(kernel, key)] for key in _ARRAYS}
    return {key: getattr(kernel, key) for key in _PLAIN} | arrays


def _kernel(job: Job, fields: dict[str, Any], processor: Processor | None) -> Kernel:
    def error(*args: Any) -> Any:
        return next(k for k in kernels_in(job.repaired()) if k.position == fields["position"]).error(*args)

    for key in _ARRAYS:
        fields[key] = [Argument(name, tuple(shape), jnp.dtype(dtype)) for name, shape, dtype in fields[key]]
    plain: dict[str, Any] = {
        key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()
    }
    assert processor is not None
    return Kernel(**plain, processor=processor, error=error)
