"""What to change in a TPU kernel. A gain that is quoted comes from the same model, run on the changed kernel."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs
from torch_pallas.costs import pipeline
from torch_pallas.costs.body import Work
from torch_pallas.costs.chips import chip_of
from torch_pallas.costs.estimate import Bound
from torch_pallas.costs.operations import product_sizes
from torch_pallas.costs.pipeline import Stream, Timing
from torch_pallas.costs.registers import LANES, plain_bytes, tiled_bytes
from torch_pallas.costs.sampling import Steps, sample
from torch_pallas.costs.units import bytes_text, share_text, time_text
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call, Operand
from torch_pallas.targets import TpuTarget

_WORTH = 0.8  # of the present time
_ROOM = 0.75  # of the VMEM limit, for buffers. The body's values need the rest.
_FINE_SAMPLE = 512  # steps, for each blocking that is tried


@dataclass(frozen=True)
class Findings:
    call: Call
    source: Call | None  # what the user wrote for it, where advice can be put in its terms
    names: Sequence[str]  # of the operands
    target: TpuTarget
    steps: Steps
    work: Work
    streams: Mapping[int, Stream]  # by ref
    timing: Timing
    cores: int


def for_tpu(findings: Findings, bound: Bound) -> tuple[str, ...]:
    if not findings.timing.seconds:
        return ()
    return (*_other_blocks(findings, bound), *_BY_BOUND[bound](findings), *_idle_core(findings, bound))


def _other_blocks(findings: Findings, bound: Bound) -> Iterator[str]:
    """Keep doubling the blocks along whichever axis of the grid gains the most, while they fit."""
    grid, source = findings.steps.grid, findings.source
    if source is None:
        return  # repairs chose these blocks, and would choose again
    factors = (1,) * len(grid)
    start = least = _time_with(findings, factors)
    movable = [axis for axis in range(len(grid)) if _can_merge(findings, axis)]
    while True:
        doubled = [
            (*factors[:axis], 2 * factors[axis], *factors[axis + 1 :])
            for axis in movable
            if grid[axis] % (2 * factors[axis]) == 0
        ]
        seconds, best = min(
            ((_time_with(findings, f), f) for f in doubled if _fits(findings, f)), default=(least, ())
        )
        if seconds > 0.95 * least:
            break
        least, factors = seconds, best
    count = findings.steps.count
    size, time = findings.timing.bytes / count, findings.timing.seconds * findings.cores / count
    each = f"Each step moves {bytes_text(size)} and costs {time_text(time)}."
    if least >= _WORTH * start:
        return
    grown = [
        (name, o, _block(source, ref, factors))
        for ref, (name, o) in enumerate(zip(findings.names, source.operands))
    ]
    blocks = ", ".join(
        f"{_as_written(o, block)} for `{name}`" for name, o, block in grown if block != o.block_shape
    )
    if _skips_work(findings):
        yield f"{each} Larger blocks would wait less, but skip less too. Let `tp.tune` try up to {blocks}."
    else:
        yield (
            f"{each} {math.prod(factors)} times the work in a step would take about {share_text(least / start)} of "
            f"the time: blocks of {blocks}."
        )


def _skips_work(findings: Findings) -> bool:
    """Whether many steps do far less than the mean, as under a causal mask."""
    seconds, steps = findings.work.seconds, findings.steps
    return steps.total(seconds < steps.total(seconds) / steps.count / 2) > steps.count / 8


def _can_merge(findings: Findings, axis: int) -> bool:
    """Whether neighbouring steps along the axis have neighbouring blocks, as far as the index maps show."""
    moved = [placement for placement in analyse(findings.call).placements if axis in placement.all_axes]
    is_alone = all(own == {axis} for placement in moved for own in placement.axes if axis in own)
    return is_alone and any(axis in p.follows for p in moved) and not any(p.data_dependent for p in moved)


def _as_written(operand: Operand, block: Sequence[int]) -> tuple[int | None, ...]:
    return tuple(
        None if isinstance(dim, pl.Squeezed) and n == 1 else n for dim, n in zip(operand.block, block)
    )


def _block(call: Call, ref: int, factors: Sequence[int]) -> tuple[int, ...]:
    operand, axes = call.operands[ref], analyse(call).placements[ref].axes
    grown = [math.prod(factors[axis] for axis in own) for own in axes] or [1] * len(operand.shape)
    return tuple(
        min(size * factor, max(whole, size))
        for size, factor, whole in zip(operand.block_shape, grown, operand.shape)
    )


def _bytes(findings: Findings, ref: int, factors: Sequence[int]) -> int:
    return tiled_bytes(
        _block(findings.call, ref, factors), findings.call.operands[ref].dtype, chip_of(findings.target)
    )


def _fits(findings: Findings, factors: Sequence[int]) -> bool:
    call, ones = findings.call, (1,) * len(factors)
    outputs = [ref for ref, stream in findings.streams.items() if stream.is_output and stream.bytes]
    # Scratch holds sums for the outputs, so it is taken to grow with them.
    growth = max((_bytes(findings, ref, factors) / _bytes(findings, ref, ones) for ref in outputs), default=1)
    scratch = growth * sum(plain_bytes(ref.shape, ref.dtype) for ref in call.scratch)
    buffers = sum(stream.buffers * _bytes(findings, ref, factors) for ref, stream in findings.streams.items())
    limit = getattr(call.compiler_params, "vmem_limit_bytes", None) or findings.target.vmem_limit
    return bool(buffers + scratch <= _ROOM * limit)


def _time_with(findings: Findings, factors: Sequence[int]) -> float:
    """The time if each step did the work of `factors` steps along each axis, and all steps did the same."""
    steps = sample([-(-size // factor) for size, factor in zip(findings.steps.grid, factors)], _FINE_SAMPLE)
    sides, streams = (steps.neighbours(-1), steps.neighbours(1)), []
    for ref, stream in findings.streams.items():
        axes = analyse(findings.call).placements[ref].all_axes
        arrives, leaves = (
            np.any([ids[axis] != steps.indices[axis] for axis in axes], axis=0) & ~is_end
            for ids, is_end in sides
        )
        streams.append(replace(stream, bytes=_bytes(findings, ref, factors), arrives=arrives, leaves=leaves))
    work, even = findings.work, np.ones(steps.weights.shape) / steps.count
    delays = work.delays * steps.count / findings.steps.count
    body = (findings.steps.total(work.seconds) - work.delays + delays) * even
    return pipeline.time_of(
        steps, streams, body, work.copied, chip_of(findings.target), findings.cores
    ).seconds


def _memory(findings: Findings) -> Iterator[str]:
    for ref, stream in findings.streams.items():
        operand, copies = findings.call.operands[ref], findings.steps.total(stream.copying) + 1
        if copies * stream.bytes < findings.timing.bytes / 4:
            continue
        name, useful = findings.names[ref], plain_bytes(operand.block_shape, operand.dtype)
        times = copies * useful / max(plain_bytes(operand.shape, operand.dtype), 1)
        placement = analyse(findings.call).placements[ref]
        # It crosses again for each index of an axis that it does not follow, and that is outside one that it does.
        sizes = enumerate(findings.steps.grid[: max(placement.all_axes, default=0)])
        outer = [str(axis) for axis, size in sizes if size > 1 and axis not in placement.all_axes]
        if times >= 2 and outer and findings.source and not placement.data_dependent:
            yield (
                f"`{name}` crosses HBM {times:.0f} times, since it does not follow axis {' or '.join(outer)} of the "
                "grid. Fewer steps along that axis would fetch it less often."
            )
        if 2 * useful <= stream.bytes and operand.block_shape[-1:] and operand.block_shape[-1] % LANES:
            yield (
                f"{1 - useful / stream.bytes:.0%} of what is copied for `{name}` is padding. Give it a last "
                "dimension that is a multiple of 128."
            )


def _matrix(findings: Findings) -> Iterator[str]:
    chip = chip_of(findings.target)
    [(eqn, _)] = findings.work.products.most_common(1)
    _, m, k, n = product_sizes(eqn)
    side, line = chip.matrix_side, jaxprs.location_of(eqn)
    at = f" at {line.short}" if line else ""
    wants = [f"at least {side // 2} rows"] * (m < side // 2) + [
        f"a multiple of {side} in place of {size}" for size in dict.fromkeys((k, n)) if size % side
    ]
    if "HIGH" in str(eqn.params["precision"]) and eqn.invars[0].aval.dtype == np.float32:
        yield f"The float32 product{at} makes several passes for its precision. The default precision makes one."
    elif (
        wants
        and findings.work.matrix_flops
        < sum(findings.work.products.values()) * chip.sustained_flops / chip.cores / 1.5
    ):
        yield (
            f"The product of ({m}, {k}) by ({k}, {n}){at} leaves much of the matrix units idle. They want "
            f"{', and '.join(wants)}."
        )


def _hottest_line(findings: Findings) -> Iterator[str]:
    for line, seconds in findings.work.lines.most_common(1):
        if line is not None and line.source:
            share = seconds / findings.steps.total(findings.work.seconds)
            yield f"{line.short} takes {share:.0%} of the body's time: {line.source}"


def _waits(findings: Findings) -> Iterator[str]:
    work = findings.work
    if work.exposed > findings.timing.seconds / 4:
        remedy = (
            "Make each copy larger."
            if work.copies_ahead
            else "Start the next copy before it waits for this one."
        )
        yield f"It spends {time_text(work.exposed / findings.cores)} waiting for copies to start. {remedy}"


def _idle_core(findings: Findings, bound: Bound) -> Iterator[str]:
    source, grid = findings.source, findings.steps.grid
    if source is None or findings.cores >= chip_of(findings.target).cores or bound == "memory":
        return
    marked = getattr(source.compiler_params, "dimension_semantics", None) or ()
    free = [axis for axis in sorted(analyse(findings.call).independent_axes) if grid[axis] > 1]
    if free and not any("parallel" in str(kind).lower() and size > 1 for kind, size in zip(marked, grid)):
        yield f'One of the two cores is idle. Mark axis {free[0]} of the grid "parallel" in dimension_semantics.'


_BY_BOUND = {
    "memory": _memory,
    "matrix": _matrix,
    "vector": _hottest_line,
    "scalar": _hottest_line,
    "steps": _waits,
}
