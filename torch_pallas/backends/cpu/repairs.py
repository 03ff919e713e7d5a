"""Replace each `pallas_call` of a program with the launch of a native kernel, or leave it to the executor."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Jaxpr
from torch_pallas.backends.cpu import policy
from torch_pallas.backends.cpu.building import build
from torch_pallas.backends.cpu.codegen.instructions import NotNative
from torch_pallas.backends.cpu.kernel import Kernel
from torch_pallas.backends.cpu.processor import Processor
from torch_pallas.backends.dtypes import TO_TORCH
from torch_pallas.backends.host import parts
from torch_pallas.backends.host.launches import LAUNCH, kernels_in
from torch_pallas.backends.host.steps import Kind, steps_of
from torch_pallas.errors import Location, UnsupportedError
from torch_pallas.ir.emit import apply, emit
from torch_pallas.ir.memory_constraints import without_memory_constraints
from torch_pallas.ir.platforms import for_platform
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call, Rewrite
from torch_pallas.ir.regions import KERNELS, holds, regions
from torch_pallas.layouts.four_bits import without_four_bits
from torch_pallas.layouts.meshes import on_grids_if_possible


def _left(name: str, why: str, location: Location | None) -> Rewrite:
    return Rewrite.at(location, f"ran {name} in the executor", why, cost="slower than native code")


def with_native_kernels(program: Program, processor: Processor | None) -> Program:
    """Replace the calls by launches of native kernels. The result's `unrepaired` is `program`."""
    made: list[Rewrite] = []
    if jaxprs.primitives_in(program.jaxpr).isdisjoint(KERNELS):
        return program
    try:
        native = _launching(program, processor, made)
        _require_host(native.jaxpr)
    except NotNative as error:
        native, made = program, [_left(program.name, str(error), error.location or program.location)]
    chosen = native if kernels_in(native) else program
    return chosen.replace(rewrites=tuple(dict.fromkeys([*chosen.rewrites, *made])), unrepaired=program)


def _launching(program: Program, processor: Processor | None, made: list[Rewrite]) -> Program:
    if processor is None:
        raise NotNative("native code needs Linux or macOS, and AVX2, AVX-512 or NEON")
    if "shard_map" in jaxprs.primitives_in(program.jaxpr):
        raise NotNative("it runs on a mesh of devices")
    prepared = on_grids_if_possible(for_platform(without_memory_constraints(program), "cpu"))
    # If this fails, each call that holds such a type is left to the executor in its turn, with the reason.
    with contextlib.suppress(UnsupportedError):
        prepared = without_four_bits(prepared, "native code")
    for eqn in jaxprs.equations(prepared.jaxpr):
        if eqn.primitive.name in KERNELS - {"pallas_call"}:
            made.append(_left("a mesh of cores", "no grid can stand for it", jaxprs.location_of(eqn)))
    prepared = prepared.rescheduled(lambda call: policy.in_partial_sums(call, processor))

    @functools.cache
    def attempt(call: Call) -> tuple[Call, Kernel] | None:
        try:
            done, kernel = build(call, processor, program.name, in_place=bool(program.donated))
        except (NotNative, UnsupportedError) as error:
            why = error.summary if isinstance(error, UnsupportedError) else str(error)
            made.append(_left(call.name, why, error.location or call.location))
            return None
        made.extend(done.rewrites)
        is_alone = call in program.calls and done.before is None and done.after is None
        return done, dataclasses.replace(kernel, position=program.calls.index(call) if is_alone else None)

    def handle(call: Call, args: Sequence[Any]) -> Sequence[Any]:
        if (outcome := attempt(call)) is None:
            return emit(call, args)
        done, kernel = outcome
        return apply(done, args, lambda _, args: kernel.bind(args)[: len(done.outputs)])

    return parts.inlined(prepared.map_calls(handle))


def _require_host(jaxpr: Jaxpr) -> None:
    """Raise unless the host can launch every kernel, with only tensors passing between the segments."""
    body = jaxprs.opened(jaxpr)
    steps = list(steps_of(body, torch.device("cpu"), prefer_jax=True))
    for atom in (*jaxprs.parameters(body), *body.outvars, *(var for step in steps for var in step.outputs)):
        if getattr(atom.aval, "dtype", None) not in TO_TORCH or refs.is_ref(atom.aval):
            raise NotNative(f"a value of the type {atom.aval.str_short()} passes around a kernel")
    for step in steps:
        for eqn in step.eqns:
            if step.kind is Kind.CONTROL:
                for region in regions(eqn):
                    _require_host(region.jaxpr)
            elif holds(eqn, {LAUNCH.name}):
                raise NotNative(f"a kernel is inside JAX's `{eqn.primitive.name}`")
