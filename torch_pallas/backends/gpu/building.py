"""Turn a call into a Triton kernel that fits the target."""

import math
from dataclasses import dataclass, replace

import numpy as np

from torch_pallas._private import mosaic
from torch_pallas.backends.gpu import compiler, resources
from torch_pallas.backends.gpu.kernel import Kernel
from torch_pallas.backends.gpu.loops import Schedule, is_tuned, schedule
from torch_pallas.backends.gpu.passes import PASSES, TILES, Lowering
from torch_pallas.backends.gpu.resources import Room
from torch_pallas.backends.gpu.translation import WORKSPACE, Settings, Translation, translate
from torch_pallas.backends.gpu.ttir import text
from torch_pallas.backends.host.launches import Argument
from torch_pallas.backends.remedies import MORE_TIME, SMALLER_BLOCKS
from torch_pallas.errors import CompileError, UnsupportedError
from torch_pallas.ir.passes import run_passes
from torch_pallas.ir.record import Call, describe
from torch_pallas.schedule.tiles import rounded
from torch_pallas.targets import MIB, GpuTarget

_MOST_PROGRAMS = 2**31 - 1
_MOST_ON_HIP = (2**32 - 1) // 1024  # HIP counts a grid in threads, of which a program has at most 1024
_FULL_CARD = 1024  # programs that keep the largest card busy
_WORKSPACE_BYTES = (
    256 * MIB
)  # past this, fewer programs take turns with the grid, but enough to fill the card
_LEAST_VALUE = 1024  # elements
_MOST_SPILLING = 3  # forms that are tried, of which the one that spills least is then taken


@dataclass(frozen=True)
class Built:
    call: Call  # with its repairs listed
    kernel: Kernel
    sources: tuple[int | None, ...]  # for each operand of the kernel: the call's argument, or None for zeros
    shapes: tuple[tuple[int, ...], ...]  # of the call's outputs, which the kernel's results start with


def build(call: Call, target: GpuTarget, *, in_place: bool) -> Built:
    """Try ever fewer stages and smaller tiles, until Triton takes the kernel and it fits the chip with no spills."""
    lowering = Lowering(
        in_place, target, frozenset(mosaic.dropped_results(call.original) if call.original else ())
    )
    call = run_passes(PASSES, call, lowering)
    _require_types(call, target)
    room, refusals, spilling = Room.of(target), list[CompileError](), list[tuple[int, Built]]()
    while room.value >= _LEAST_VALUE and len(spilling) < _MOST_SPILLING:
        if (built := _built(call, lowering, room, refusals)) is None:
            # The first retry only cuts the products finer.
            by = 2 if room.shared < target.shared_bytes else 1
            room = replace(
                room, value=room.value // by, registers=room.registers // by, shared=room.shared // 2
            )
            continue
        is_checked = resources.may_spill(built.kernel) and not is_tuned(call)
        if not is_checked or not (spilled := compiler.spilled_bytes(built.kernel, target)):
            return built
        spilling.append((spilled, built))
        registers = room.registers if room.splits_loops else room.registers * 3 // 4
        room = replace(room, registers=registers, splits_loops=False)
    if spilling:
        return min(spilling, key=lambda pair: pair[0])[1]
    if refusals:
        raise refusals[0]
    raise UnsupportedError(
        f"{call.name} cannot run on {target}: it needs more than {target.shared_bytes} bytes of shared memory.",
        location=call.location,
        remedy=SMALLER_BLOCKS,
    )


def _built(call: Call, lowering: Lowering, room: Room, refusals: list[CompileError]) -> Built | None:
    target, watching = lowering.target, tuple(lowering.watching)
    arrays = tuple(Argument(o.name, o.shape, np.dtype(o.dtype)) for o in call.operands)
    scheduled, plan = schedule(call if watching else run_passes([TILES], call, room), in_order=bool(watching))
    settings = Settings(target, room, _programs(scheduled, plan, target), arrays, watching)
    translation = _translated(scheduled, plan, settings)
    for kernel in resources.with_fewer_stages(translation.kernel, target):
        if _is_taken(kernel, target, refusals):
            done = _noting_stages(translation.call, kernel, target)
            done = (
                done.noting("used smaller tiles or fewer stages", refusals[0].summary) if refusals else done
            )
            return Built(done, kernel, translation.sources, tuple(o.shape for o in call.outputs))
    return None


def _is_taken(kernel: Kernel, target: GpuTarget, refusals: list[CompileError]) -> bool:
    """Add to `refusals` if Triton fails. Some of its passes for AMD do so only at certain tile sizes."""
    try:
        return (not refusals and resources.surely_fits(kernel, target)) or compiler.fits(kernel, target)
    except CompileError as error:
        if error.remedy == MORE_TIME:
            raise
        refusals.append(error)
        return False


def _require_types(call: Call, target: GpuTarget) -> None:
    for operand in call.operands:
        if not text.has_type(operand.dtype) or max(operand.shape, default=0) >= 2**31:
            raise UnsupportedError(
                f"{call.name} cannot run on {target}: Triton cannot address {operand.name}, {describe(operand)}.",
                location=call.location,
                remedy="Use a real type of at least 8 bits, and dimensions below 2**31.",
            )


def _programs(call: Call, plan: Schedule, target: GpuTarget) -> int:
    """Where there are fewer programs than steps, they take turns."""
    sizes = [call.grid[axis] for axis in plan.parallel]
    steps = math.prod(1 if size is None else size for size in sizes)
    if steps > _MOST_PROGRAMS:
        raise UnsupportedError(
            f"{call.name} has {steps} parallel steps, and a GPU takes at most {_MOST_PROGRAMS}.",
            location=call.location,
            remedy="Use larger blocks.",
        )
    most = _MOST_ON_HIP if target.platform == "rocm" else steps
    return _FULL_CARD if None in sizes else max(min(steps, most), 1)


def _translated(call: Call, plan: Schedule, settings: Settings) -> Translation:
    """A first translation shows which arrays need room for their padding, and how large the workspace is."""
    translation, arrays = translate(call, plan, settings), list(settings.arrays)
    spent = sum(
        math.prod(a.shape) * a.dtype.itemsize for a in translation.kernel.results if a.name == WORKSPACE
    )
    programs = min(
        settings.programs, max(settings.programs * _WORKSPACE_BYTES // max(spent, 1), settings.room.programs)
    )
    if programs == settings.programs and not translation.needs_padding:
        return translation
    for ref in translation.needs_padding:
        operand = rounded(call.operands[ref])
        why = "the kernel reads back what it stores in the padding"
        arrays[ref] = replace(arrays[ref], shape=operand.shape)
        call = call.noting(
            f"padded {operand.name} to whole blocks", why, argument=operand.name, cost="a copy of it"
        )
    return translate(call, plan, replace(settings, programs=programs, arrays=tuple(arrays)))


def _noting_stages(call: Call, kernel: Kernel, target: GpuTarget) -> Call:
    asked = getattr(call.compiler_params, "num_stages", None)
    if asked is None or not is_tuned(call) or asked <= kernel.num_stages:
        return call
    return call.noting(
        f"lowered num_stages to {kernel.num_stages}", f"{asked} may need more shared memory than {target} has"
    )
