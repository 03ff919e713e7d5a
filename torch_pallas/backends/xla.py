"""Run programs on `xla` tensors, as nodes of torch_xla's lazy graph."""

import hashlib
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


def target_of(device: torch.device) -> Target:
    startup.check_tpu_is_free()
    kind = torch_xla_api.tpu_kind(device)
    return CPU if kind is None else tpu_of_kind(kind)


def load(job: Job) -> Runner:
    def build() -> tuple[bytes, Callable[[], bytes]]:
        proto = _hlo_proto(job.repaired(), job.target)
        return proto, lambda: proto

    proto = stored(job, build, bytes)
    call = torch_xla_api.computation_caller(
        f"{job.program.name}_{hashlib.sha256(proto).hexdigest()[:16]}", proto
    )
    if job.program.in_avals:
        return call
    return lambda tensors: call([torch.zeros((), device=job.device)])


def _hlo_proto(repaired: Program, target: Target) -> bytes:
    if any(
        "Callback" in type(effect).__name__ or "Debug" in type(effect).__name__
        for effect in repaired.jaxpr.effects
    ):
        raise UnsupportedError(
            f"{repaired.name} calls back into Python (a debug print or a callback), which torch_xla cannot run.",
            location=repaired.location,
            remedy="Remove it, or debug the kernel on CPU tensors.",
        )
    # torch_xla reuses buffers by its own rules, and needs at least one operand.
    program = repaired.replace(donated=())
    if not program.in_avals:
        program = program.retrace(_ignoring_operand(repaired), [jax.ShapeDtypeStruct((), np.float32)])
    return torch_xla_api.hlo_proto(family_of(target).lower(program, target).lowered)


def _ignoring_operand(program: Program) -> Callable[[Any], list[Any]]:
    return lambda unused: program()
