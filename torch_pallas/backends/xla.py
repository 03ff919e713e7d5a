"""Run programs on `xla` tensors, as nodes of torch_xla's lazy graph."""

import hashlib
import re
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from torch_pallas._private import startup, torch_xla_api
from torch_pallas.backends.place import Job, Runner, family_of
from torch_pallas.backends.stored import stored
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.program import Program
from torch_pallas.targets import CPU, Target, tpu_of_kind

# Each program is in a function with such a name, by which `tp.lower_step` finds it in the graph.
MARKER = re.compile(r"torch_pallas_[0-9a-f]{16}")
LOADED: weakref.WeakValueDictionary[str, Job] = weakref.WeakValueDictionary()


def target_of(device: torch.device) -> Target:
    startup.check_tpu_is_free()
    kind = torch_xla_api.tpu_kind(device)
    return CPU if kind is None else tpu_of_kind(kind)


def load(job: Job) -> Runner:
    marker = "torch_pallas_" + hashlib.sha256((job.cache_key() or uuid.uuid4().hex).encode()).hexdigest()[:16]

    def build() -> tuple[bytes, Callable[[], bytes]]:
        proto = _hlo_proto(job.repaired(), job.target, marker)
        return proto, lambda: proto

    call = torch_xla_api.computation_caller(marker, stored(job, build, bytes))
    run = call if job.program.in_avals else lambda tensors: call([torch.zeros((), device=job.device)])
    # Equal programs share a marker, and any living runner of theirs keeps its entry alive.
    vars(run)["job"] = LOADED.setdefault(marker, job)
    return run


def _hlo_proto(repaired: Program, target: Target, marker: str) -> bytes:
    if (
        any(re.search("Callback|Debug|IOEffect", type(effect).__name__) for effect in repaired.jaxpr.effects)
        and target == CPU
    ):
        raise UnsupportedError(
            f"{repaired.name} calls back into Python (a debug print or a callback), which torch_xla cannot run.",
            location=repaired.location,
            remedy="Remove it, or debug the kernel on CPU tensors.",
        )

    def marked(*args: Any) -> list[Any]:
        return repaired(*args[: len(repaired.in_avals)])

    marked.__name__ = marker
    # torch_xla needs at least one operand, and reuses buffers by its own rules.
    avals = repaired.in_avals or [jax.ShapeDtypeStruct((), np.float32)]
    program = repaired.retrace(jax.jit(marked), avals).replace(donated=())
    return torch_xla_api.hlo_proto(family_of(target).lower(program, target).lowered)
