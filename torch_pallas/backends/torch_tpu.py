"""Run programs on TorchTPU's `tpu` tensors, through `torch.tpu.pallas.jax_op`."""

import hashlib
import importlib
import re
from collections.abc import Sequence
from typing import Any

import jax
import torch

from torch_pallas._private import jaxprs, meshes, startup, torch_state
from torch_pallas.backends import tpu
from torch_pallas.backends.place import Job, Runner
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.program import Program
from torch_pallas.targets import Target, TpuTarget, tpu_of_kind

NAMESPACE = "torch_pallas_tpu"
# torch keeps an op for good, so a program that is loaded again gets the one that it had.
_OPS: dict[str, Any] = {}


def target_of(device: torch.device) -> Target:
    startup.check_tpu_is_free()
    name = _public("torch.tpu").get_device_name(device)
    return tpu_of_kind("TPU v7x" if name == "TPU v7" else name)


def load(job: Job) -> Runner:
    program, target = job.program, job.target
    assert isinstance(target, TpuTarget)
    if (count := meshes.device_count(program.jaxpr)) > 1:
        raise UnsupportedError(
            f"{program.name} is split over {count} devices, and a TorchTPU process has one.",
            location=program.location,
            remedy="Give tp.sharded a DeviceMesh, and pass DTensors.",
        )
    op, donated = op_of(job), program.donated
    kept = [position for position in range(len(program.in_avals)) if position not in donated]

    def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        # torch finds the device of an op by its tensors, so there must be one.
        others = [tensors[position] for position in kept] if tensors else [torch.zeros((), device=job.device)]
        # TorchTPU lowers the function during a call, whenever its own cache misses.
        with tpu.tracing(target), jaxprs.x64(program.x64):
            return list(op([_donor(tensors[position], tensors) for position in donated], others))

    return run


def op_of(job: Job) -> Any:
    """Return the program as an op that takes a list of the donated tensors, and a list of the others."""
    digest = hashlib.sha256(job.identity().encode()).hexdigest()[:16]
    name = f"{NAMESPACE}::{re.sub(r'[^A-Za-z0-9_]', '_', job.program.name)}_{digest}"
    if name not in _OPS:
        repaired = job.repaired()
        # Whatever Mosaic's lowering refuses is raised here, with the user's line and a remedy.
        tpu.lower(repaired, job.target)  # type: ignore[arg-type]
        donate = [0] if repaired.donated else None
        _OPS[name] = _public("torch.tpu.pallas").jax_op(name, _on_lists(repaired), donate_argnums=donate)
    return _OPS[name]


def _on_lists(program: Program) -> Any:
    def function(donated: list[jax.Array], others: list[jax.Array]) -> list[jax.Array]:
        given, rest = dict(zip(program.donated, donated)), iter(others)
        return program(*(given[i] if i in given else next(rest) for i in range(len(program.in_avals))))

    function.__name__ = program.name
    return function


def _donor(tensor: torch.Tensor, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return a tensor that is safe to donate: a copy, if it is a view or shares memory with another operand."""
    sharers = sum(torch_state.root_of(other) is tensor for other in operands)
    return tensor if sharers == 1 else tensor.clone()


def _public(module: str) -> Any:
    """Import one of TorchTPU's modules, which exist under `torch` only once `torch_tpu` is imported."""
    importlib.import_module("torch_tpu")
    return importlib.import_module(module)
