"""Run programs on CPU tensors: native kernels, the executor's plain JAX, or another target's in simulation."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from torch_pallas import executor
from torch_pallas._private import jaxprs, meshes, xla_cpu
from torch_pallas.backends.cpu import handoff, processor, stored_kernels, words
from torch_pallas.backends.cpu.kernel import Kernel
from torch_pallas.backends.host.card import Tensors
from torch_pallas.backends.host.launches import kernels_in
from torch_pallas.backends.host.running import runner
from torch_pallas.backends.place import Job, Runner, family_of
from torch_pallas.backends.stored import stored
from torch_pallas.errors import Location
from torch_pallas.ir.fingerprint import fingerprint
from torch_pallas.ir.program import Program
from torch_pallas.targets import CPU, Target


def target_of(device: torch.device) -> Target:
    return CPU


def load(job: Job) -> Runner:
    program = job.program
    if job.target.family != "cpu":
        return words.on_floats(_simulated(job), program.in_avals, program.out_avals)
    repaired, host = stored_kernels.repaired(job, processor.host()), _Host(job)
    return runner(repaired, host) if kernels_in(repaired) else host.through_jax(program)


class _Host:
    """The CPU as a `Card`."""

    device, target = torch.device("cpu"), CPU

    def __init__(self, job: Job) -> None:
        self._job = job

    def keep(self, constants: Tensors) -> list[torch.Tensor]:
        return list(constants)

    def note_use(self, constants: Tensors) -> None:
        """No call is recorded for replays."""

    def launcher(self, kernel: Kernel) -> Callable[[Tensors], None]:
        return kernel.launcher()

    def reader(self, what: str, location: Location | None) -> Callable[[torch.Tensor], int]:
        return int

    def through_jax(self, program: Program, what: str = "", location: Location | None = None) -> Runner:
        def cache_key() -> str | None:
            whole, own = self._job.cache_key(), fingerprint(program.jaxpr)
            return f"{whole} {own.digest}" if whole and own.complete else None

        run = stored(
            dataclasses.replace(self._job, cache_key=cache_key),
            lambda: _compile(executor.run_program(program, checked=True, printing=True)),
            lambda data: handoff.executable_runner(xla_cpu.deserialize(data)),
        )
        if executor.has_status(program):
            run = _checked(run, program)
        return words.on_floats(run, program.in_avals, program.out_avals)


def _checked(run: Runner, program: Program) -> Runner:
    error_for = executor.status_error(program)

    def checked(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        *results, status = run(tensors)
        code, *step = status.tolist()
        if code:
            raise error_for(code, step)
        return results

    return checked


def _compile(program: Program) -> tuple[Runner, Callable[[], bytes] | None]:
    if meshes.mesh_of(program.jaxpr) is not None:  # a shard_map runs on stand-in devices, through JAX
        return _through_jax(
            program, meshes.jit_on_cpus(words.on_words(program, program.in_avals), program.jaxpr)
        ), None
    avals = [words.crossing(aval) for aval in program.in_avals]
    with jaxprs.x64(program.x64):
        lowered = xla_cpu.lower(program.name, words.on_words(program, program.in_avals), avals)
        compiled = xla_cpu.compile(lowered, executor.compiler_options(program))
    if xla_cpu.stands_alone(compiled):
        executable = compiled.runtime_executable()
        return handoff.executable_runner(executable), functools.partial(xla_cpu.serialize, executable)
    return _through_jax(program, compiled), None


def _through_jax(program: Program, function: Callable[..., Any]) -> Runner:
    def call(arrays: list[Any]) -> list[Any]:
        with jaxprs.x64(program.x64):
            return [jax.device_put(result, xla_cpu.device()) for result in function(*arrays)]

    return handoff.on_tensors(call)


def _simulated(job: Job) -> Runner:
    family, repaired = family_of(job.target), job.repaired()
    with jaxprs.x64(repaired.x64):
        simulation = words.on_words(family.simulate(repaired, job.target), repaired.in_avals)

    def call(*arrays: Any) -> list[Any]:
        with jax.default_device(xla_cpu.device()):
            # A result may be an input or a constant that JAX keeps, so torch gets a copy.
            return [np.array(result) for result in simulation(*arrays)]

    return _through_jax(repaired, call)
