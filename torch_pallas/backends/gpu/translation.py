"""Translate a scheduled call into a kernel: its arguments, its body and the passes over that."""

import re
from dataclasses import dataclass

from torch_pallas.backends.gpu import resources
from torch_pallas.backends.gpu.codegen import body, grid
from torch_pallas.backends.gpu.codegen.memory import Memory, stored_as
from torch_pallas.backends.gpu.codegen.unit import Unit, translating
from torch_pallas.backends.gpu.kernel import Kernel
from torch_pallas.backends.gpu.loops import Schedule, is_tuned, written_for_triton
from torch_pallas.backends.gpu.ttir import barriers, ops, passes, pipelines, transposes
from torch_pallas.backends.gpu.ttir.ops import Block, Value
from torch_pallas.backends.host.launches import Argument, pointers_of
from torch_pallas.ir.record import Call
from torch_pallas.targets import GpuTarget

WORKSPACE = "the workspace"
_TAKEN_NAMES = (
    r"_?|\d.*|__.*|WARP_SZ|vprintf|global_smem|malloc|free|printf.*|assert.*|llvm_.*|function_name|inlined_at"
)


@dataclass(frozen=True)
class Settings:
    target: GpuTarget
    room: resources.Room
    programs: int
    arrays: tuple[Argument, ...]  # what really lies in memory for each of the call's operands
    watching: tuple[int, ...]  # inputs that read the memory of the output that they are aliased to


@dataclass(frozen=True)
class Translation:
    call: Call
    kernel: Kernel
    sources: tuple[int | None, ...]
    needs_padding: tuple[int, ...]


def translate(call: Call, plan: Schedule, settings: Settings) -> Translation:
    sizes, arrays = call.dynamic_sizes, settings.arrays
    given = pointers_of(call, arrays, settings.watching)
    operands, written, starts = given.operands, given.written, list(given.starts)
    results = [arrays[ref] for ref in written]
    pointers = [Value((), stored_as(a.dtype), argument=n) for n, a in enumerate([*operands, *results])]
    owners = [*[None] * len(operands), *written]
    memories = [
        Memory(p, a.shape, a.dtype, ref) for p, a, ref in zip(pointers, [*operands, *results], owners)
    ]
    noted, triton = _noting_operands(call, written), written_for_triton(call)
    unit = Unit(noted, settings.target, settings.room, settings.programs, triton, body.run)
    unit.first_workspace = len(pointers)
    with ops.function(pointers) as block, translating(unit), ops.located(call.location):
        grid.translate(call, plan, memories[:sizes], [memories[n] for n in given.of_refs])
    for dtype, (pointer, size) in unit.workspaces.items():
        block.args.append(pointer)
        results.append(Argument(WORKSPACE, (size,), dtype))
        starts.append(None)
    block = _finished(block, settings.target)
    resources.load_ahead(block, settings.programs, settings.target)
    name = _entry_name(call.name)
    options = resources.launch_options(
        block, call.compiler_params if is_tuned(call) else None, settings.target
    )
    kernel = Kernel(
        name,
        call.location,
        tuple(operands),
        tuple(results),
        tuple(starts),
        settings.programs,
        *options,
        block,
        call,
    )
    return Translation(unit.call, kernel, tuple(given.sources), tuple(sorted(unit.needs_padding)))


def _entry_name(name: str) -> str:
    """An assembler's identifier has a letter or two characters, and must not be a name that it knows already."""
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    return f"kernel_{name}" if re.fullmatch(_TAKEN_NAMES, name) else name


def _finished(block: Block, target: GpuTarget) -> Block:
    block = passes.pruned(block, checks=True)
    passes.round_exact_values(block)
    transposes.turn_products(block)
    block = passes.pruned(block, checks=True)
    passes.negate_differences(block)
    passes.accumulate_in_dots(block)
    passes.accumulate_in_loops(block)
    passes.skip_idle_updates(block)
    block = passes.pruned(block, checks=True)
    barriers.insert_barriers(block)
    pipelines.forbid_unsafe(
        block, asynchronous_dots=isinstance(target.arch, int) and target.arch >= 90, room=target.shared_bytes
    )
    return block


def _noting_operands(call: Call, written: list[int]) -> Call:
    if call.prefetch:
        call = call.noting(
            "read the scalar prefetch arrays from global memory", "Triton has no scalar prefetch"
        )
    if call.dynamic_sizes:
        call = call.noting("read the grid's size inside the kernel", "a launch would have to wait for it")
    for name in (call.operands[ref].name for ref in written if ref < call.first_output):
        why = "the kernel writes to it, and the caller's tensor must not change"
        call = call.noting(
            f"gave the kernel a copy of {name}", why, argument=name, cost="a copy of the array"
        )
    return call
