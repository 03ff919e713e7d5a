"""What an estimate says."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch_pallas.errors import Location

Bound = Literal["matrix", "vector", "memory", "scalar", "steps"]
BOUNDS: tuple[Bound, ...] = ("matrix", "vector", "memory", "scalar", "steps")


@dataclass(frozen=True)
class Part:
    """One kernel, or one kind of XLA's own work. Each figure is the sum over all its runs."""

    name: str
    seconds: float
    flops: int  # of matrix products and of arithmetic on floats
    matrix_flops: int
    hbm_bytes: int
    # Seconds for which each unit works. They overlap. "steps" is the time in which all wait for a step to start.
    busy: Mapping[Bound, float]
    is_kernel: bool = True
    owner: str = ""  # the function that a kernel is in
    runs: int = 1
    steps: int = 0  # of the grid
    location: Location | None = None
    advice: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    # Seconds of the body's work, or of XLA's, for each line of the user's.
    lines: Mapping[Location | None, float] = field(default_factory=dict, repr=False)

    @property
    def bound(self) -> Bound:
        """What takes the most time."""
        return max(BOUNDS, key=lambda bound: self.busy.get(bound, 0.0))

    def times(self, factor: float) -> "Part":
        return dataclasses.replace(
            self,
            seconds=self.seconds * factor,
            busy={bound: seconds * factor for bound, seconds in self.busy.items()},
            lines={line: seconds * factor for line, seconds in self.lines.items()},
            flops=round(self.flops * factor),
            matrix_flops=round(self.matrix_flops * factor),
            hbm_bytes=round(self.hbm_bytes * factor),
            runs=round(self.runs * factor),
            steps=round(self.steps * factor),
        )


@dataclass(frozen=True)
class Estimate:
    """A program's time and memory on one device, worked out with no device."""

    name: str
    target: str
    kernels: tuple[Part, ...]
    argument_bytes: int
    output_bytes: int  # of results that do not reuse an argument's memory
    temp_bytes: int  # the most that is alive at once beyond those
    assumptions: tuple[str, ...] = ()
    method: str = "roofline"

    @property
    def seconds(self) -> float:
        return float(sum(part.seconds for part in self.kernels))

    @property
    def flops(self) -> int:
        return sum(part.flops for part in self.kernels)

    @property
    def hbm_bytes(self) -> int:
        return sum(part.hbm_bytes for part in self.kernels)

    @property
    def peak_bytes(self) -> int:
        return self.argument_bytes + self.output_bytes + self.temp_bytes


def merged(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Make one part of the equal runs of a kernel, and of each kind of XLA's work."""
    groups: dict[object, list[Part]] = {}
    for part in parts:
        alike = (part.location, f"{part.seconds / max(part.runs, 1):.6g}") if part.is_kernel else None
        groups.setdefault((part.name, part.owner, alike), []).append(part)
    return tuple(map(_sum, groups.values()))


def _sum(parts: list[Part]) -> Part:
    return dataclasses.replace(
        parts[0],
        seconds=sum(part.seconds for part in parts),
        busy={bound: sum(part.busy.get(bound, 0.0) for part in parts) for bound in BOUNDS},
        lines=seconds_by_line(parts),
        flops=sum(part.flops for part in parts),
        matrix_flops=sum(part.matrix_flops for part in parts),
        hbm_bytes=sum(part.hbm_bytes for part in parts),
        runs=sum(part.runs for part in parts),
        steps=sum(part.steps for part in parts),
    )


def seconds_by_line(parts: Iterable[Part]) -> dict[Location | None, float]:
    lines: Counter[Location | None] = Counter()
    for part in parts:
        lines.update(part.lines)
    return dict(lines)
