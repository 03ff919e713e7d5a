"""The estimate of one Triton kernel.

A program loads what its body reads, straight from global memory. Programs that run at the same time share the L2,
so HBM serves an array about once if it fits there, and otherwise once for each wave of programs that reads it.
"""

import math

from torch_pallas.costs.blocks import steps_of
from torch_pallas.costs.body import lines_of, work_of
from torch_pallas.costs.chips import chip_of
from torch_pallas.costs.estimate import Bound, Part
from torch_pallas.costs.registers import plain_bytes
from torch_pallas.costs.tables import Tables
from torch_pallas.costs.units import bytes_text
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call
from torch_pallas.targets import GpuTarget

LAUNCH_SECONDS = 3e-6
_RESIDENT = 4  # programs that share a multiprocessor, and so hide each other's waits


def estimate_call(call: Call, target: GpuTarget, programs: int, tables: Tables) -> Part:
    """`programs` share the call's grid, and each takes its steps in order."""
    chip, (steps, assumed) = chip_of(target), steps_of(call, tables)
    work, programs = (
        work_of(call.jaxpr, call, steps, chip, tables),
        max(min(programs, steps.count), 1),
    )
    # The last wave takes as long as a full one.
    cores = programs / math.ceil(programs / chip.cores)
    loaded, from_hbm = 0.0, 0.0
    for ref, operand in enumerate(call.operands):
        size, whole = float(work.accessed[ref]), plain_bytes(operand.shape, operand.dtype)
        if ref >= call.first_output:
            # An output's block is held on the chip for as long as its steps last.
            axes = analyse(call).placements[ref].all_axes
            visits = max(math.prod(steps.grid[axis] for axis in axes), programs)
            size = min(size, visits * plain_bytes(operand.block_shape, operand.dtype))
        loaded += size
        # The programs of a wave cover about a square of the grid, so its side is how many share a block.
        from_hbm += min(size, whole if whole <= chip.cache_bytes / 2 else max(whole, size / math.sqrt(cores)))
    copied = work.copied
    loaded, from_hbm = loaded + copied, from_hbm + copied
    busy: dict[Bound, float] = {bound: seconds / cores for bound, seconds in work.busy.items()}
    busy["memory"] = max(from_hbm / chip.hbm_bandwidth, loaded / (chip.cache_bandwidth * cores / chip.cores))
    working = max(steps.total(work.seconds) / cores, busy["memory"])
    waits = steps.count / min(programs, _RESIDENT * chip.cores) * chip.latency
    seconds = LAUNCH_SECONDS + max(working, waits)
    busy["steps"] = seconds - working
    return Part(
        name=call.name,
        seconds=seconds,
        flops=round(work.flops),
        matrix_flops=round(work.matrix_flops),
        hbm_bytes=round(from_hbm),
        busy=busy,
        steps=steps.count,
        location=call.location,
        advice=_advice(steps.count, programs, chip.cores, loaded, from_hbm, busy),
        assumptions=(*assumed, *work.assumptions),
        lines=lines_of(work, 1 / cores),
    )


def _advice(
    steps: int, programs: int, cores: int, loaded: float, from_hbm: float, busy: dict[Bound, float]
) -> tuple[str, ...]:
    bound = max(busy, key=busy.__getitem__)
    if busy[bound] <= 2 * LAUNCH_SECONDS:
        return ("It takes little more than its launch. Only fusing it with its neighbours would help.",)
    if programs < cores / 2:
        return (
            f"Only {programs} of the {cores} multiprocessors get a program. Give the grid more independent steps.",
        )
    if bound == "steps":
        return (f"Each step loads only {bytes_text(loaded / steps)}, and waits for it. Use larger blocks.",)
    if bound == "memory" and loaded > 2 * from_hbm:
        return (
            f"It loads each byte {loaded / from_hbm:.0f} times through the L2. Larger blocks would reuse more.",
        )
    return ()
