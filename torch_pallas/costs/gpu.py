"""The time of one Triton kernel, from the work that its payload asks for.

A program's warps use one unit after another, and wait for loads that are not pipelined. Programs that share a
multiprocessor fill each other's gaps, so it takes about the longer of its busiest unit and of one program's whole time
over the number that are resident. Programs that run at the same time share the L2, so HBM serves an array about once
if it fits there, and otherwise once for each wave of programs that reads it.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields

from torch_pallas.costs.chips import Chip, chip_of, together
from torch_pallas.costs.estimate import Bound, Part
from torch_pallas.costs.tables import Tables
from torch_pallas.costs.units import bytes_text
from torch_pallas.errors import Location
from torch_pallas.targets import GpuTarget

_REGISTERS, _MOST_EACH, _SPARE = (
    2**16,
    255,
    40,
)  # of a multiprocessor, of a thread, and for addresses and counters
_WARPS, _PROGRAMS, _SCHEDULERS = 64, 32, 4  # of a multiprocessor
_ON_CHIP_BYTES, _SPECIAL_CYCLES, _BARRIER_CYCLES = 128, 2, 40
# Fitted: what the L1 and the L2 together serve a multiprocessor in a cycle, and the overlap, as in `together`.
_CACHE_BYTES, _OVERLAP = 39, 8
_BEST = 0.9  # the share of its time for which a kernel can keep one unit busy


@dataclass
class Demand:
    """Of one program."""

    instructions: float = 0  # of whole warps
    special: float = 0  # those for the special function unit
    matrix: float = 0  # FLOPs in bfloat16 that would keep the tensor cores as long
    on_chip: float = 0  # bytes through the L1 and shared memory
    waits: float = 0  # for global memory, that the program cannot overlap
    barriers: float = 0
    flops: float = 0
    matrix_flops: float = 0
    loaded: Counter[int] = field(default_factory=Counter)  # bytes, by argument
    stored: Counter[int] = field(default_factory=Counter)
    lines: Counter[Location | None] = field(default_factory=Counter)  # instructions

    @staticmethod
    def total(parts: Iterable[tuple["Demand", float]]) -> "Demand":
        whole = Demand()
        for part, times in parts:
            for name in (each.name for each in fields(Demand)):
                if isinstance(own := getattr(part, name), Counter):
                    getattr(whole, name).update({key: times * count for key, count in own.items()})
                else:
                    setattr(whole, name, getattr(whole, name) + times * own)
        return whole


@dataclass(frozen=True)
class MachineCode:
    floors: Mapping[Bound, float]  # the seconds that it needs of each unit
    stack: int  # bytes that each thread spills


@dataclass(frozen=True)
class Launch:
    name: str
    location: Location | None
    programs: int
    warps: int  # of 32 threads, in each program
    sampled: Sequence[tuple[Demand, float]]  # programs, each with how many it stands for
    arrays: Sequence[tuple[str, int]]  # the name and the bytes of each argument
    words: float  # that a program's values hold at once
    shared: float  # the share of a multiprocessor's shared memory that a program takes
    assumptions: tuple[str, ...]
    machine_code: MachineCode | None  # where it was compiled and read


@functools.singledispatch
def launch_of(kernel: object, target: GpuTarget, tables: Tables, compiles: bool) -> Launch:
    """The back end that made the kernel registers how to read it."""
    raise NotImplementedError(type(kernel))


def estimate_launch(kernel: object, target: GpuTarget, tables: Tables, compiles: bool) -> Part:
    chip, launch = chip_of(target), launch_of(kernel, target, tables, compiles)
    mean = Demand.total((demand, count / launch.programs) for demand, count in launch.sampled)
    threads, programs = 32 * launch.warps, launch.programs
    wanted, room = launch.words / threads + _SPARE, min(_MOST_EACH, _REGISTERS // threads)
    code = launch.machine_code
    spilled = max(1 - room / wanted, 0) if code is None else code.stack / (code.stack + 4 * room)
    # The last wave takes as long as a full one.
    turns = math.ceil(programs / chip.cores)
    limits = _REGISTERS / threads / min(wanted, room), 1 / (launch.shared or 1e-3), _WARPS / launch.warps
    resident = max(int(min(*limits, _PROGRAMS, turns)), 1)
    units = _units(mean, spilled, chip)
    longest = max(_alone(demand, launch, spilled, chip) for demand, _ in launch.sampled)
    in_series = max(_alone(mean, launch, spilled, chip) * turns / resident, longest)
    moved, from_hbm = _traffic(launch, mean, min(programs, resident * chip.cores), chip)
    cached = moved / (_CACHE_BYTES * chip.hertz * min(programs, chip.cores))
    busy: dict[Bound, float] = {
        "matrix": turns * units["matrix"],
        "vector": turns * max(units["issue"], units["special"], units["on chip"]),
        "memory": max(from_hbm / chip.hbm_bandwidth, cached),
    }
    floors = {bound: seconds / _BEST for bound, seconds in code.floors.items()} if code else {}
    busy = {bound: max(seconds, floors.get(bound, 0)) for bound, seconds in busy.items()}
    in_series = max(in_series, floors.get("steps", 0))
    seconds = chip.fit.start + max(together([max(busy.values()), in_series], _OVERLAP), in_series)
    busy["steps"] = seconds - max(busy.values())
    return Part(
        name=launch.name,
        seconds=seconds,
        flops=round(mean.flops * programs),
        matrix_flops=round(mean.matrix_flops * programs),
        hbm_bytes=round(from_hbm),
        busy=busy,
        steps=programs,
        location=launch.location,
        advice=tuple(_advice(launch, mean, busy, spilled, from_hbm, chip)),
        assumptions=launch.assumptions,
        lines={
            line: busy["vector"] * count / mean.instructions for line, count in mean.lines.items() if count
        },
    )


def _units(demand: Demand, spilled: float, chip: Chip) -> dict[str, float]:
    """Seconds of each unit. An instruction on spilled values also loads and stores a word for each thread."""
    extra = 2 * spilled * demand.instructions
    return {
        "matrix": demand.matrix * chip.cores / chip.sustained_flops,
        "issue": (demand.instructions + extra)
        * chip.cycles["alu"]
        / _SCHEDULERS
        / chip.fit.vector
        / chip.hertz,
        "special": demand.special * _SPECIAL_CYCLES / chip.hertz,
        "on chip": (demand.on_chip / _ON_CHIP_BYTES + extra) / chip.hertz,
    }


def _alone(demand: Demand, launch: Launch, spilled: float, chip: Chip) -> float:
    """The time of a program that has a multiprocessor to itself. Two groups of warps hide each other a little."""
    units = _units(demand, spilled, chip)
    vector = max(units["issue"], units["special"]) * max(_SCHEDULERS / launch.warps, 1)
    working = together([max(units["matrix"], units["on chip"]), vector], max(launch.warps / 4, 1) ** 0.5)
    return working + demand.waits * chip.latency + demand.barriers * _BARRIER_CYCLES / chip.hertz


def _traffic(launch: Launch, mean: Demand, at_once: int, chip: Chip) -> tuple[float, float]:
    """Return the bytes through the L2, and those that HBM serves."""
    moved = from_hbm = 0.0
    for argument, size in (*mean.loaded.items(), *mean.stored.items()):
        whole, total = launch.arrays[argument][1], size * launch.programs
        # The programs of a wave cover about a square of the grid, so its side is how many share a block.
        again = 0 if whole <= chip.cache_bytes / 2 else total / math.sqrt(at_once)
        moved, from_hbm = moved + total, from_hbm + min(total, max(whole, again))
    return moved, from_hbm


def _advice(
    launch: Launch, mean: Demand, busy: dict[Bound, float], spilled: float, from_hbm: float, chip: Chip
) -> Iterator[str]:
    bound = max(busy, key=busy.__getitem__)
    if busy[bound] <= 2 * chip.fit.start:
        yield "It takes little more than its launch. Only fusing it with its neighbours would help."
    elif launch.programs < chip.cores / 2:
        yield (
            f"Only {launch.programs} of the {chip.cores} multiprocessors get a program. "
            "`explain` says which axes of the grid run in order, and why."
        )
    elif launch.machine_code and spilled > 0.1 and bound != "matrix":
        yield f"Each thread spills {bytes_text(launch.machine_code.stack)} of its registers to memory."
    elif bound == "memory" and mean.loaded and mean.loaded.total() * launch.programs > 2 * from_hbm:
        [(argument, size)] = mean.loaded.most_common(1)
        name, whole = launch.arrays[argument]
        yield f"It loads `{name}` {size * launch.programs / whole:.0f} times through the L2."
    elif bound == "vector":
        for line, count in mean.lines.most_common(1):
            if line is not None and line.source:
                yield f"{line.short} has {count / mean.instructions:.0%} of the instructions: {line.source}"
