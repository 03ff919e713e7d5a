"""Run a repaired program under JAX's TPU interpreter."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import debugging, jaxprs, meshes, mosaic, tpu_interpreter
from torch_pallas._private.types import Array, Ref
from torch_pallas.backends.tpu import bounds, counted_semaphores, dropped_reads, staged_copies, stand_ins
from torch_pallas.errors import KernelError, Location, UnsupportedError
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import has_copies, talks_to_others
from torch_pallas.ir.emit import emit
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.memory_constraints import without_memory_constraints
from torch_pallas.ir.operands import Change, change_operands, padding, step_of, with_donor
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call, Operand, space_of
from torch_pallas.layouts.meshes import on_grids_if_possible
from torch_pallas.layouts.tidying import with_new_refs_as_scratch
from torch_pallas.layouts.tpu.blocks.reshaping import reach_of
from torch_pallas.layouts.tpu.pipeline.dimension_semantics import doubtful_scratch, in_order, parallel_axes
from torch_pallas.layouts.tpu.pipeline.write_back import is_scheduled, moving_axes
from torch_pallas.targets import TpuTarget

# What the interpreter says, what that means, and the remedy.
_FINDINGS = (
    ("RACE DETECTED", "two of its accesses race", "Wait for each copy before using either of its buffers."),
    ("non-zero count", "it ends with a copy or a signal that it never waited for", "Wait for each one."),
    (
        tpu_interpreter.DEADLOCK,
        "it waits for a copy or a signal that never comes",
        "Start each copy before waiting for it, on the same core and with the same size.",
    ),
    ("Revisited block", "it comes back to an output block that it has left", bounds.UNSORTED),
    ("[Oo]ut.of.bounds", "an access is out of bounds", bounds.OUT_OF_BOUNDS),
)


def simulate(repaired: Program, target: TpuTarget) -> Callable[..., Sequence[Any]]:
    if debugging.OUT_OF_BOUNDS.value == "raise":
        return _simulation(target, repaired, None)
    return dropped_reads.judged(functools.partial(_simulation, target), repaired, target)


def _simulation(
    target: TpuTarget, repaired: Program, strays: dropped_reads.Strays | None
) -> Callable[..., Sequence[Any]]:
    with mosaic.on_chip(target):
        repaired = on_grids_if_possible(without_memory_constraints(repaired), for_tpu=True, sparse=True)
    faults: list[KernelError] = []
    start = f"{repaired.name} fails on a simulated {target}"
    location = repaired.kernel_location

    def report(what: str, where: Location | None, remedy: str) -> None:
        if not faults:
            faults.append(KernelError(f"{start}: {what}.", location=where or location, remedy=remedy))

    def refusal(error: Exception) -> KernelError:
        summary = f"{repaired.name} cannot be simulated for {target}: JAX's TPU interpreter fails on it."
        details = [f"{type(error).__name__}: {line}" for line in str(error).strip().splitlines()[-1:]]
        remedy = "Run it on CPU tensors outside tp.simulate, and check it with tp.lower(...).compile()."
        return UnsupportedError(summary, location=location, details=details, remedy=remedy)

    cooperating = any(map(talks_to_others, repaired.calls))
    alone = meshes.device_count(repaired.jaxpr) == 1
    try:
        with mosaic.on_chip(target):
            program = repaired.map_calls(
                lambda call, args: _interpreted(call, args, target, report, alone, strays)
            )
    except KernelError:
        raise
    except Exception as error:
        raise refusal(error) from error
    jitted = meshes.jit_on_cpus(program.__call__, program.jaxpr)

    def run(*arrays: Array) -> Sequence[Any]:
        try:
            with tpu_interpreter.running(cooperating) as printed, jaxprs.x64(repaired.x64):
                faults.clear()
                results = jax.block_until_ready(jitted(*arrays))
                jax.effects_barrier()
                findings = [*faults, *filter(None, (_finding(text, start, location) for text in printed))]
        except Exception as error:
            raise (
                faults[0] if faults else _finding(str(error), start, location) or refusal(error)
            ) from error
        if findings:
            raise findings[0]
        return results

    return run


def _finding(text: str, start: str, location: Location | None) -> KernelError | None:
    for pattern, meaning, remedy in _FINDINGS:
        said = re.search(f"{pattern}.*", text, re.DOTALL)
        if said:
            lines = [Location(file, int(n)) for file, n in re.findall(r"(\S+\.py):(\d+)", said[0][:2000])]
            lines = list(dict.fromkeys(line for line in lines if jaxprs.is_user_file(line.file)))
            return KernelError(
                f"{start}: {meaning}.",
                location=lines[0] if lines else location,
                details=[f"and {line}  {line.source}" for line in lines[1:2]],
                remedy=remedy,
            )
    return None


def _interpreted(
    call: Call,
    args: Sequence[Any],
    target: TpuTarget,
    report: bounds.Report,
    alone: bool,
    strays: dropped_reads.Strays | None,
) -> Sequence[Any]:
    if call.outputs and all(0 in output.shape for output in call.outputs):
        return [np.zeros(output.shape, output.dtype) for output in call.outputs]
    # The interpreter shares out only leading axes of a known size.
    shared = list(
        itertools.takewhile(lambda a: a in parallel_axes(call) and call.grid[a], range(len(call.grid)))
    )
    # The interpreter sees no revisit of an aliased output, so we watch those, on one core.
    aliased = list(call.donors)
    watched = [ref - call.first_output for ref in aliased if is_scheduled(call, ref) and alone]
    # A staged copy writes back more than it changes, and would undo another core's work.
    needs_one_core = watched or counted_semaphores.reads_semaphores(call) or staged_copies.writes_views(call)
    is_shared = set(shared) & set(moving_axes(call)) and not talks_to_others(call) and not needs_one_core
    call = counted_semaphores.with_counters(with_new_refs_as_scratch(call))

    def run(cores: int) -> Sequence[Any]:
        ordered = in_order(call, range(len(shared) if cores > 1 else 0, len(call.grid)))
        params = tpu_interpreter.parameters(cores, detect_races=has_copies(call) or cores > 1)
        return emit(_checked(_with_plain_aliases(ordered), watched, report, strays), args, interpret=params)

    if not is_shared or target.cores == 1:
        return run(1)
    results = run(target.cores)
    if doubtful_scratch(call):
        _compare(results, run(1), call, report)
    return results


def _compare(shared: Sequence[Any], ordered: Sequence[Any], call: Call, report: bounds.Report) -> None:
    def compare(name: str, a: Array, b: Array) -> None:
        if np.asarray(a).tobytes() != np.asarray(b).tobytes():
            what = f"`{name}` changes when two cores share the grid, each with scratch of its own"
            report(what, call.location, 'Mark an axis "arbitrary" if its steps pass anything on.')

    for output, a, b in zip(call.outputs, shared, ordered):
        jax.debug.callback(functools.partial(compare, output.name), a, b)


def _with_plain_aliases(call: Call) -> Call:
    """The interpreter cannot alias a scalar prefetch array, and gives ragged aliased outputs back padded."""
    for source, output in call.aliases:
        result, given = call.outputs[output], call.operands[source]
        ragged = reach_of(result) != result.shape or reach_of(given) != given.shape
        if source < len(call.prefetch) or (ragged and given.block != result.block):
            call = with_donor(call, output)
    changes = {}
    for source, output in call.aliases:
        result, given = call.outputs[output], call.operands[source]
        reach = reach_of(result)
        if reach != result.shape or reach != reach_of(given):
            padded, relayout = result.replace(shape=reach), padding(result.shape, reach)
            donor = Operand.whole(given.name, padded, pl.ANY) if analyse(call).is_unused(source) else given
            changes[source] = Change(donor.replace(shape=reach), relayout=relayout)
            changes[call.first_output + output] = Change(padded, relayout=relayout)
    return change_operands(call, changes)


def _checked(
    call: Call, watched: Sequence[int], report: bounds.Report, strays: dropped_reads.Strays | None
) -> Call:
    jaxpr, count = call.jaxpr, len(call.jaxpr.invars)
    limits = [bounds.limits(call, ref) for ref in range(len(call.operands))]
    operands = list(map(bounds.clamped, call.operands, limits))
    if has_copies(call):  # the interpreter would look in HBM for a block whose memory has no name
        operands = [o.replace(memory_space=pltpu.VMEM) if space_of(o) == "vmem" else o for o in operands]
    # It has no memory of the host's, which a copy reaches as it does HBM.
    operands = [o.replace(memory_space=pl.ANY) if space_of(o) == "host" else o for o in operands]
    state = (pltpu.SMEM((2,), np.uint32),) if stand_ins.uses_generator(jaxpr) else ()

    def body(*body_refs: Ref) -> None:
        for ref, (operand, greatest) in enumerate(zip(call.operands, limits)):
            step, rules = step_of(call, body_refs), bounds.rules(report, strays, call.location)
            indices = evaluate(call.index_map_jaxpr(ref), step, rules) if greatest else ()
            for axis, limit in greatest.items():
                what = f"dimension {axis} of the block of `{operand.name}`"
                bounds.checked(indices[axis], limit, what, call.location, report)
        for output in (call.outputs[n] for n in watched):
            step = step_of(call, body_refs)
            visit = bounds.watching_revisits(output.name, call.location, report)
            visit(step[: len(call.grid)], output.index_map(*step))
        evaluate(jaxpr, body_refs[:count], stand_ins.rules(bounds.rules(report, strays), body_refs[-1]))

    return call.with_operands(operands, scratch=(*call.scratch, *state), body=body)
