"""The estimate of one `pallas_call` on a TPU."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from torch_pallas._private import refs
from torch_pallas._private.types import Jaxpr
from torch_pallas.costs import advice, pipeline
from torch_pallas.costs.blocks import block_indices, steps_of
from torch_pallas.costs.body import Work, lines_of, work_of
from torch_pallas.costs.chips import Chip, chip_of
from torch_pallas.costs.estimate import Part
from torch_pallas.costs.pipeline import Stream, Timing
from torch_pallas.costs.registers import tiled_bytes
from torch_pallas.costs.sampling import Steps, sample
from torch_pallas.costs.tables import Tables
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call
from torch_pallas.targets import TpuTarget


def estimate_call(
    call: Call, target: TpuTarget, tables: Tables | None = None, written: Sequence[Call] | None = None
) -> Part:
    """With the calls as they were `written`, it also says what to change."""
    tables = tables or Tables()
    chip, (steps, assumed) = chip_of(target), steps_of(call, tables)
    work, cores = work_of(call.jaxpr, call, steps, chip, tables), _cores(call, steps, chip)
    streams, unknown = _streams(call, steps, chip, tables)
    timing = pipeline.time_of(steps, list(streams.values()), work.seconds, work.copied, chip, cores)
    if unknown:
        assumed += (
            f"Data decides the blocks of {', '.join(f'`{name}`' for name in unknown)}: the work is taken to be "
            "even, with a new block whenever a grid index that it is computed from changes.",
        )
    part = _part(steps, work, timing, chip, cores)
    source = _source_of(call, written or ())
    names = tables.names_in(source or call)
    findings = advice.Findings(call, source, names, target, steps, work, streams, timing, cores)
    return replace(
        part,
        name=call.name,
        location=call.location,
        advice=() if written is None else advice.for_tpu(findings, part.bound),
        assumptions=(*assumed, *part.assumptions),
    )


def estimate_on_cores(body: Jaxpr, count: int, target: TpuTarget) -> Part:
    """The body of a `core_map` runs once on each core, and makes its own copies."""
    chip, steps = chip_of(target), sample([count])
    work, cores = work_of(body, None, steps, chip, Tables()), min(count, chip.cores)
    return _part(
        steps, work, pipeline.time_of(steps, [], work.seconds, work.copied, chip, cores), chip, cores
    )


def _source_of(call: Call, written: Sequence[Call]) -> Call | None:
    """The user's own call, if repairs have kept its grid and its blocks."""
    facts = lambda call: (call.name, call.grid, [operand.block_shape for operand in call.operands])
    alike = [source for source in written if facts(source) == facts(call)]
    return next((source for source in alike if len(alike) == 1 or source.location == call.location), None)


def _part(steps: Steps, work: Work, timing: Timing, chip: Chip, cores: int) -> Part:
    busy = {bound: seconds / cores for bound, seconds in work.busy.items()}
    busy["memory"] = timing.bytes / chip.hbm_bandwidth
    computing = (steps.total(work.seconds) - work.waiting) / cores
    busy["steps"] = max(timing.seconds - max(computing, busy["memory"]), 0.0)
    return Part(
        name="kernel",
        seconds=timing.seconds,
        flops=round(work.flops),
        matrix_flops=round(work.matrix_flops),
        hbm_bytes=round(timing.bytes),
        busy=busy,
        steps=steps.count,
        assumptions=work.assumptions,
        lines=lines_of(work, 1 / cores),
    )


def _cores(call: Call, steps: Steps, chip: Chip) -> int:
    """Cores share a grid only along an axis that is declared parallel."""
    semantics = getattr(call.compiler_params, "dimension_semantics", None) or ()
    parallel = [size for size, kind in zip(steps.grid, semantics) if "parallel" in str(kind).lower()]
    return max(min(chip.cores, math.prod(parallel)), 1)


def _streams(call: Call, steps: Steps, chip: Chip, tables: Tables) -> tuple[dict[int, Stream], list[str]]:
    """Return the stream of each ref that Pallas copies, and the names of those whose blocks data decides."""
    (before, is_first), (after, is_last) = steps.neighbours(-1), steps.neighbours(1)
    streams, unknown = {}, []
    for ref, operand in enumerate(call.operands):
        if refs.in_main_memory(operand.memory_space) or "semaphore" in str(operand.memory_space).lower():
            continue
        places: list[Sequence[np.ndarray]] = [(), (), ()]
        for place, ids in enumerate((before, steps.indices, after) if ref >= len(call.prefetch) else ()):
            indices = block_indices(call, ref, ids, tables)
            places[place] = [
                stand_in
                for dim, index in enumerate(indices)
                for stand_in in (_assumed(call, ref, dim, ids, steps) if index is None else [index])
            ]
            unknown += [tables.names_in(call)[ref]] * any(index is None for index in indices)
        streams[ref] = Stream(
            tiled_bytes(operand.block_shape, operand.dtype, chip),
            getattr(operand.pipeline_mode, "buffer_count", 2),
            ref >= call.first_output,
            _differ(places[0], places[1]) & ~is_first,
            _differ(places[1], places[2]) & ~is_last,
        )
    return streams, list(dict.fromkeys(unknown))


def _assumed(call: Call, ref: int, dim: int, ids: Sequence[np.ndarray], steps: Steps) -> list[np.ndarray]:
    """What changes when a block index from data does. A grid that data sizes sweeps the blocks once, evenly."""
    blocks = call.operands[ref].index_limit(dim)
    return [
        ids[axis].astype(np.int64) * blocks // max(steps.grid[axis], 1)
        if call.grid[axis] is None
        else ids[axis]
        for axis in analyse(call).placements[ref].axes[dim]
    ]


def _differ(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> np.ndarray:
    return functools.reduce(np.logical_or, map(np.not_equal, first, second), np.asarray(False))
