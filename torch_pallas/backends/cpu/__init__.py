"""The CPU family: a kernel becomes native code, or else the executor's plain JAX, which XLA compiles."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax

from torch_pallas import executor
from torch_pallas._private import jaxprs, mosaic, xla_cpu
from torch_pallas.backends.family import KernelReport, Module, Payload, Report
from torch_pallas.backends.host.launches import kernels_in
from torch_pallas.backends.host.running import passing_bytes
from torch_pallas.ir.program import Program
from torch_pallas.targets import Target


def tracing(target: Target) -> AbstractContextManager[Any]:
    return mosaic.off_chip(target)


def repair(program: Program, target: Target, *, fallback: bool = False) -> Program:
    # torch_xla's CPU device, and a process whose kernels are all in the disk cache, are spared these imports.
    from torch_pallas.backends.cpu.processor import host
    from torch_pallas.backends.cpu.repairs import with_native_kernels

    return with_native_kernels(program, host())


def _in_plain_jax(repaired: Program) -> Program:
    return executor.run_program(repaired.unrepaired) if repaired.unrepaired else repaired


def lower(repaired: Program, target: Target) -> Module:
    """The payloads are the native kernels. The StableHLO is the executor's, which torch_xla's CPU device runs."""
    plain = _in_plain_jax(repaired)
    with jaxprs.x64(plain.x64):
        lowered = xla_cpu.lower(plain.name, plain, plain.in_avals)
    payloads = (Payload("llvm", k.name, functools.partial(getattr, k, "text")) for k in kernels_in(repaired))
    return Module(repaired, lowered.as_text(), tuple(payloads), lowered)


def compile(module: Module, target: Target) -> Report:
    from torch_pallas.backends.cpu import jit

    program, kernels = module.program, kernels_in(module.program)
    if kernels and not program.calls:
        reports = tuple(KernelReport(k.name, k.workspace, jit.assembly(k.text, k.processor)) for k in kernels)
        given, made = [
            sum(a.size * a.dtype.itemsize for a in avals) for avals in (program.in_avals, program.out_avals)
        ]
        temp = max(k.workspace * min(k.most_threads or k.processor.cores, k.processor.cores) for k in kernels)
        text = "\n".join(report.assembly or "" for report in reports)
        return Report(target.name, reports, temp + passing_bytes(program), given, made, text=text)
    compiled = xla_cpu.compile(module.lowered, executor.compiler_options(_in_plain_jax(program)))
    memory = compiled.memory_analysis()
    return dataclasses.replace(
        Report(target.name, text=compiled.as_text()),
        temp_bytes=memory.temp_size_in_bytes,
        argument_bytes=memory.argument_size_in_bytes,
        output_bytes=memory.output_size_in_bytes,
        alias_bytes=memory.alias_size_in_bytes,
    )


def simulate(repaired: Program, target: Target) -> Callable[..., Sequence[Any]]:
    return jax.jit(executor.run_program(repaired.unrepaired or repaired).__call__)


def unavailable(target: Target) -> str | None:
    return None
