"""Run programs on `xla` tensors, as nodes of torch_xla's lazy graph."""

import dataclasses
import functools
import hashlib
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from torch_pallas import executor
from torch_pallas._private import jaxprs, meshes, stablehlo, startup, torch_xla_api
from torch_pallas._private.types import Equation
from torch_pallas.backends import spmd
from torch_pallas.backends.dtypes import TO_TORCH
from torch_pallas.backends.family import Module
from torch_pallas.backends.place import Job, Runner, family_of
from torch_pallas.backends.stored import stored
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.program import Program
from torch_pallas.ir.regions import rebuild
from torch_pallas.layouts.tpu.optimize.search import UNJUDGED
from torch_pallas.rewrites.registry import decomposition_for
from torch_pallas.targets import CPU, Target, tpu_of_kind

# Each program is in a function with such a name, by which `tp.lower_step` finds it in the graph.
MARKER = re.compile(r"torch_pallas_[0-9a-f]{16}")
_LOADED: weakref.WeakValueDictionary[str, Job] = weakref.WeakValueDictionary()
# torch_xla calls results of these dtypes signed, though its graph has them right.
_MISLABELLED = {torch.uint16, torch.uint32, torch.uint64}


def target_of(device: torch.device) -> Target:
    startup.check_tpu_is_free()
    kind = torch_xla_api.tpu_kind(device)
    return CPU if kind is None else tpu_of_kind(kind)


def load(job: Job) -> Runner:
    _refuse_narrowed_types(job.program)
    devices, key = spmd.devices_for(job.program), job.cache_key()
    placement = "" if devices is None else f" {devices.tolist()}"
    key = key and key + placement
    marker = "torch_pallas_" + hashlib.sha256((job.identity() + placement).encode()).hexdigest()[:16]

    def build() -> tuple[bytes, Callable[[], bytes] | None]:
        with meshes.as_gspmd():
            # torch_xla's graph cannot call a native kernel, so its CPU device gets the executor.
            repaired = (
                _without_lapack(executor.run_program(job.program))
                if job.target.family == "cpu"
                else job.repaired()
            )
            module = family_of(job.target).lower(_marked(repaired, job.target, marker), job.target)
            _refuse_host_routines(module)
            proto = torch_xla_api.hlo_proto(spmd.fit(module, devices))
        is_unjudged = any((rewrite.what, rewrite.why) == UNJUDGED for rewrite in module.program.rewrites)
        return proto, None if is_unjudged else lambda: proto  # the next process asks the judge again

    proto = stored(dataclasses.replace(job, cache_key=lambda: key), build, bytes)
    call = torch_xla_api.computation_caller(marker, proto)
    run = (
        call
        if job.program.in_avals
        else lambda tensors: call([torch.zeros((), dtype=torch.int32, device=job.device)])
    )
    dtypes = [TO_TORCH[aval.dtype] for aval in job.program.out_avals]
    if not _MISLABELLED.isdisjoint(dtypes):
        run = _relabelled(run, dtypes)
    if devices is not None and len(devices) == 1 < devices.size:
        run = _warning_once(job.program, run)
    # Equal programs share a marker, and any living runner of theirs keeps its entry alive.
    vars(run)["job"] = _LOADED.setdefault(marker, job)
    return run


def lower_for(marker: str, target: Target) -> Module:
    """Return the module that the marked program would put in the graph on another chip."""
    module = _LOADED[marker].lower_for(target)
    return dataclasses.replace(module, stablehlo=spmd.fit(module, spmd.devices_for(module.program)).as_text())


def _relabelled(run: Runner, dtypes: Sequence[torch.dtype]) -> Runner:
    return lambda tensors: [result.to(dtype) for result, dtype in zip(run(tensors), dtypes)]


def _warning_once(program: Program, run: Runner) -> Runner:
    waiting = [program]

    def watched(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if waiting and any(map(torch_xla_api.is_split, tensors)):
            spmd.warn_of_gathering(waiting.pop())
        return run(tensors)

    return watched


def _refuse_narrowed_types(program: Program) -> None:
    """Raise if torch_xla narrows one of the program's dtypes. It would otherwise abort at the next sync."""
    for aval in (*program.in_avals, *program.out_avals):
        if switch := torch_xla_api.switch_that_narrows(TO_TORCH[aval.dtype]):
            narrow = "int32" if "LONG" in switch else "bfloat16"
            raise UnsupportedError(
                f"{program.name} takes or gives {aval.dtype}, and under {switch} torch_xla keeps such tensors in a "
                "narrower type than they claim.",
                location=program.location,
                remedy=f"Unset {switch}, or make the kernel take and give {narrow} tensors.",
            )


def _without_lapack(program: Program) -> Program:
    """Decompose the operations that JAX lowers to LAPACK, which torch_xla's CPU device lacks."""
    names = jaxprs.primitives_in(program.jaxpr) & {"triangular_solve", "cholesky", "lu"}
    if not names:
        return program

    def rewritten(eqn: Equation, *args: Any) -> Any:
        rewrite = decomposition_for(eqn, CPU)
        return jaxprs.bind(eqn, *args) if rewrite is None else rewrite(*args)

    rules = dict.fromkeys(names, rewritten)
    rules["custom_linear_solve"] = lambda eqn, *args: rebuild(
        eqn, args, functools.partial(evaluate, rules=rules)
    )
    return program.retrace(lambda *args: evaluate(program.jaxpr, args, rules), program.in_avals)


def _refuse_host_routines(module: Module) -> None:
    """Raise for jaxlib's CPU custom calls, which would make torch_xla fail at the next sync."""
    for name, _ in stablehlo.custom_calls(module.lowered.compiler_ir()):
        if re.search(r"^(lapack|blas|cpu)_|_ffi$", name):
            raise UnsupportedError(
                f"{module.program.name} needs {name}, a routine of jaxlib's that torch_xla's CPU device lacks.",
                location=module.program.location,
                remedy="Do that step in torch, or run the kernel on CPU tensors.",
            )


def _marked(repaired: Program, target: Target, marker: str) -> Program:
    effects = " ".join(type(effect).__name__ for effect in repaired.jaxpr.effects)
    if target == CPU and re.search("Callback|Debug|IOEffect", effects):
        raise UnsupportedError(
            f"{repaired.name} calls back into Python (a debug print or a callback), which torch_xla cannot run.",
            location=repaired.location,
            remedy="Remove it, or debug the kernel on CPU tensors.",
        )

    def marked(*args: Any) -> list[Any]:
        return repaired(*args[: len(repaired.in_avals)])

    marked.__name__ = marker
    # torch_xla needs at least one operand, and reuses buffers by its own rules.
    avals = repaired.in_avals or [jax.ShapeDtypeStruct((), np.int32)]
    return repaired.retrace(jax.jit(marked), avals).replace(donated=())
