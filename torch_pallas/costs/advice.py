"""What to change in a TPU kernel. A gain that is quoted comes from the same model, run on the changed kernel."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas.costs import pipeline
from torch_pallas.costs.body import Work
from torch_pallas.costs.chips import chip_of
from torch_pallas.costs.estimate import Bound
from torch_pallas.costs.operations import product_sizes
from torch_pallas.costs.pipeline import Stream, Timing
from torch_pallas.costs.registers import plain_bytes, tiled_bytes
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
    grid = findings.steps.grid
    factors = (1,) * len(grid)
    start = least = _time_with(findings, factors)
    movable = [axis for axis in range(len(grid)) if _can_merge(findings, axis)]
    while True:
        doubled = [
            (*factors[:axis], 2 * factors[axis], *factors[axis + 1 :])
            for axis in movable
            if 2 * factors[axis] <= grid[axis]
        ]
        seconds, best = min(
            ((_time_with(findings, f), f) for f in doubled if _fits(findings, f)), default=(least, ())
        )
        if seconds > 0.95 * least:
            break
        least, factors = seconds, best
    count, source = findings.steps.count, findings.source
    size, time = findings.timing.bytes / count, findings.timing.seconds * findings.cores / count
    each = f"Each step moves {bytes_text(size)} and costs {time_text(time)}."
    if least < _WORTH * start:
        grown = [(o, _block(source, ref, factors)) for ref, o in enumerate(source.operands)] if source else []
        blocks = ", ".join(
            f"{_as_written(o, block)} for `{o.name}`" for o, block in grown if block != o.block_shape
        )
        yield (
            f"{each} {math.prod(factors)} times the work in a step would take about {share_text(least / start)} of "
            f"the time{blocks and ': blocks of '}{blocks}."
        )
    elif bound == "steps" and count > 2 and not findings.work.waiting:
        yield f"{each} Most of that is waiting, so use fewer and larger steps."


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
    copied = findings.steps.total(work.copied) * even
    return pipeline.time_of(steps, streams, body, copied, chip_of(findings.target), findings.cores).seconds


def _memory(findings: Findings) -> Iterator[str]:
    for ref, stream in findings.streams.items():
        operand, copies = findings.call.operands[ref], findings.steps.total(stream.copying) + 1
        name = (findings.source or findings.call).operands[ref].name
        if copies * stream.bytes < findings.timing.bytes / 4:
            continue
        useful = plain_bytes(operand.block_shape, operand.dtype)
        times = copies * useful / max(plain_bytes(operand.shape, operand.dtype), 1)
        if times >= 2:
            yield (
                f"`{name}` crosses HBM {times:.0f} times. Make the blocks larger along the axes that it does "
                "not follow, or put those axes last in the grid."
            )
        if 2 * useful <= stream.bytes:
            yield (
                f"{1 - useful / stream.bytes:.0%} of what is copied for `{name}` is padding. Give it a last "
                "dimension that is a multiple of 128."
            )


def _matrix(findings: Findings) -> Iterator[str]:
    chip = chip_of(findings.target)
    [(eqn, _)] = findings.work.products.most_common(1)
    _, m, k, n = product_sizes(eqn)
    side = chip.matrix_side
    if "HIGH" in str(eqn.params["precision"]) and eqn.invars[0].aval.dtype == np.float32:
        yield "Its float32 product makes several passes for its precision. The default precision makes one."
    elif (
        findings.work.matrix_flops
        < sum(findings.work.products.values()) * chip.matrix_flops / chip.cores / 1.5
    ):
        yield (
            f"A product of ({m}, {k}) by ({k}, {n}) leaves much of the matrix units idle. They want at least "
            f"{side // 2} rows, and multiples of {side} for the other sizes."
        )


def _hottest_line(findings: Findings) -> Iterator[str]:
    for line, seconds in findings.work.lines.most_common(1):
        if line is not None and line.source:
            share = seconds / findings.steps.total(findings.work.seconds)
            yield f"Line {line.line} takes {share:.0%} of the body's time: {line.source}"


def _waits(findings: Findings) -> Iterator[str]:
    if findings.work.waiting > findings.timing.seconds / 4:
        yield (
            f"It spends {time_text(findings.work.waiting / findings.cores)} waiting for copies that it has just "
            "started. Start the next copy before it waits for this one."
        )


def _idle_core(findings: Findings, bound: Bound) -> Iterator[str]:
    if findings.cores < chip_of(findings.target).cores and findings.steps.count > 1 and bound != "memory":
        yield 'One of the two cores is idle. Mark an independent axis "parallel" in dimension_semantics.'


_BY_BOUND = {
    "memory": _memory,
    "matrix": _matrix,
    "vector": _hottest_line,
    "scalar": _hottest_line,
    "steps": _waits,
}
