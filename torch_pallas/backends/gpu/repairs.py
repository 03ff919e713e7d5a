"""Replace each `pallas_call` of a program with the launch of a Triton kernel."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas import executor
from torch_pallas._private import gpu, jaxprs, refs
from torch_pallas.backends.gpu import policy
from torch_pallas.backends.gpu.building import Built, build
from torch_pallas.backends.gpu.resources import Room
from torch_pallas.backends.host.launches import LAUNCH, Argument
from torch_pallas.errors import KernelWarning, UnsupportedError
from torch_pallas.ir.emit import apply
from torch_pallas.ir.memory_constraints import without_memory_constraints
from torch_pallas.ir.platforms import for_platform
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call, Rewrite
from torch_pallas.layouts.four_bits import without_four_bits
from torch_pallas.layouts.meshes import on_grids_if_possible
from torch_pallas.schedule.stages import without_repeats
from torch_pallas.targets import GpuTarget

_MOST_ROUNDS = 4  # in which a kernel may become two
_WARPGROUP = 128  # threads


def repair(program: Program, target: GpuTarget, *, fallback: bool = False) -> Program:
    program = without_memory_constraints(program)
    built: dict[Call, Built | None] = {}
    made: list[Rewrite] = []

    def give_up(name: str, error: UnsupportedError) -> None:
        if not fallback:
            raise error
        warnings.warn(f"{name} runs as plain JAX: {error}", KernelWarning, stacklevel=1)
        made.append(Rewrite.at(error.location or program.location, f"ran {name} as plain JAX", error.summary))

    def attempt(call: Call) -> Built | None:
        try:
            result = build(call, target, in_place=bool(program.donated))
        except UnsupportedError as error:
            give_up(call.name, error)
            return None
        made.extend(result.call.rewrites)
        return result

    def handle(call: Call, args: Sequence[Any]) -> Sequence[Any]:
        if (
            call.original
            and target.platform == "cuda"
            and gpu.stays_mosaic_gpu(call)
            and not _needs_triton(call)
        ):
            return gpu.bind_for_mosaic_gpu(call.original, args)
        outcome = built[call] = built[call] if call in built else attempt(call)
        if outcome is None:
            return executor.execute(call, args, for_cpu=False)
        return apply(outcome.call, args, lambda call, args: _launch(outcome, args))

    program = _with_cores_as_grids(for_platform(program, target.platform))
    try:
        program = without_four_bits(program, str(target))
    except UnsupportedError:
        if not fallback:  # under which each call that holds such a type is refused in its turn
            raise
    if (refusal := _refusal_of_tpu_cores(program, target)) is not None:
        give_up(program.name, refusal)
        repaired = executor.run_program(program, for_cpu=False)
    else:
        room = Room.of(target)
        for _ in range(_MOST_ROUNDS):
            program, before = program.rescheduled(lambda call: policy.prepared(call, room)), program
            if len(program.calls) == len(before.calls):
                break
        program = without_repeats(program).rescheduled(lambda call: policy.reshaped(call, room))
        repaired = program.map_calls(handle)
    return repaired.replace(rewrites=tuple(dict.fromkeys([*program.rewrites, *made])))


def _needs_triton(call: Call) -> bool:
    """Whether a body of plain loads and stores has an array that Mosaic GPU cannot share among its threads."""
    equations = list(jaxprs.equations(call.jaxpr))
    sizes = [
        math.prod(var.aval.shape)
        for eqn in equations
        if eqn.primitive.name in refs.ACCESSES
        for var in eqn.outvars
    ]
    blocks = [
        math.prod(o.block_shape) * o.dtype.itemsize
        for o in call.operands
        if not gpu.is_left_in_gmem(o.memory_space)
    ]
    is_ragged = any(size % _WARPGROUP for size in (*blocks, *(size for size in sizes if size > 1)))
    return is_ragged and not any(map(gpu.is_mosaic_gpu_operation, equations))


def _with_cores_as_grids(program: Program) -> Program:
    made = [
        Rewrite.at(jaxprs.location_of(eqn), "ran a mesh of cores as a grid", "a GPU has no TensorCores")
        for eqn in filter(gpu.is_for_tpu_cores, jaxprs.equations(program.jaxpr))
    ]
    if (on_grids := on_grids_if_possible(program)) is program:
        return program
    return on_grids.replace(rewrites=(*program.rewrites, *made))


def _refusal_of_tpu_cores(program: Program, target: GpuTarget) -> UnsupportedError | None:
    for eqn in filter(gpu.is_for_tpu_cores, jaxprs.equations(program.jaxpr)):
        return UnsupportedError(
            f"{program.name} cannot run on {target}: it maps a kernel over a TPU's cores, in a way that no grid can.",
            location=jaxprs.location_of(eqn) or program.location,
            remedy="Use a pallas_call with a grid, or pass fallback=True to run it as plain JAX.",
        )
    return None


def _launch(built: Built, args: Sequence[Any]) -> Sequence[Any]:
    """The kernel's arrays may be larger than the call's."""

    def operand(source: int | None, wanted: Argument) -> Any:
        if source is None:
            return jnp.zeros(wanted.shape, wanted.dtype)
        array = jnp.asarray(args[source], wanted.dtype)
        extra = [(0, size - given, 0) for size, given in zip(wanted.shape, array.shape)]
        return array if array.shape == wanted.shape else lax.pad(array, np.zeros((), wanted.dtype), extra)

    results = LAUNCH.bind(*map(operand, built.sources, built.kernel.operands), kernel=built.kernel)
    return [y if y.shape == s else lax.slice(y, [0] * len(s), s) for y, s in zip(results, built.shapes)]
