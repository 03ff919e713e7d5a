"""The limits of `check --max-time`, `--max-temp` and `--max-on-chip`."""

import argparse
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch_pallas._private import mosaic
from torch_pallas.backends.family import Report
from torch_pallas.bridge.offline.lowered import Lowered
from torch_pallas.cli.request import WrongCall
from torch_pallas.costs.chips import CHIPS
from torch_pallas.costs.units import bytes_text, time_text
from torch_pallas.layouts.tpu import vmem
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.targets import CPU, TpuTarget, find_target

_SECONDS = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ns": 1e-9}
_BYTES: dict[str, float] = {"": 1, "b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _BYTES |= {_letter: 1024**_power, f"{_letter}ib": 1024**_power, f"{_letter}b": 1000**_power}


def seconds(text: str) -> float:
    return _quantity(text, _SECONDS, "a time, such as 2ms, 500us or 0.1s")


def size(text: str) -> int:
    return int(_quantity(text, _BYTES, "a size, such as 16MiB, 1.5GB or 4096"))


def _quantity(text: str, units: Mapping[str, float], wanted: str) -> float:
    match = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([^\W\d]*)", text.strip().lower())
    if match is None or match[2] not in units or math.isinf(value := float(match[1]) * units[match[2]]):
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is not {wanted}")
    return value


@dataclass(frozen=True)
class Budget:
    """One limit, beside what a target's program takes."""

    option: str
    limit: float
    value: float | None  # None where nothing here gives the figure, which fails the row
    source: str

    @property
    def ok(self) -> bool:
        return self.value is not None and self.value <= self.limit

    def __str__(self) -> str:
        text = time_text if self.option == "--max-time" else bytes_text
        if self.value is None:
            return f"{self.option} cannot be checked: nothing here gives that figure."
        side = "within" if self.ok else "over"
        return f"{text(self.value)}, by {self.source}, is {side} {self.option} {text(self.limit)}."


def refuse_unused(options: argparse.Namespace, targets: Sequence[str]) -> None:
    """The CPU has no model and no memory on a chip, and a budget that applies to no row would always pass."""
    if all(find_target(target) == CPU for target in targets):
        for option, limit in (("--max-time", options.max_time), ("--max-on-chip", options.max_on_chip)):
            if limit is not None:
                raise WrongCall(
                    f"{option} does not apply to the CPU.", remedy="Name a chip, as in --target v5e."
                )


def budgets_of(options: argparse.Namespace, lowered: Lowered, report: Report | None) -> list[Budget]:
    """A size is the compiler's where it gives one."""
    target, budgets = lowered.target, []
    is_wanted = options.max_time is not None or options.max_temp is not None
    estimate = lowered.estimate() if is_wanted and target.name in CHIPS else None
    if options.max_time is not None and target != CPU:
        budgets.append(
            Budget(
                "--max-time",
                options.max_time,
                estimate.seconds if estimate else None,
                "the roofline estimate",
            )
        )
    if options.max_temp is not None:
        known = report.temp_bytes if report else None
        guess = estimate.temp_bytes if estimate else None
        budgets.append(_sized("--max-temp", options.max_temp, known, guess, "the estimate"))
    if options.max_on_chip is not None and target != CPU:
        known = report.on_chip_bytes if report else None
        budgets.append(
            _sized(
                "--max-on-chip",
                options.max_on_chip,
                known,
                _buffer_bytes(lowered),
                "the sum of blocks and scratch",
            )
        )
    return budgets


def _sized(option: str, limit: int, known: int | None, guess: int | None, source: str) -> Budget:
    return (
        Budget(option, limit, guess, source)
        if known is None
        else Budget(option, limit, known, "the compiler")
    )


def _buffer_bytes(lowered: Lowered) -> int | None:
    if not lowered.payloads:
        return 0
    if not isinstance(lowered.target, TpuTarget) or not lowered.module.program.calls:
        return None
    with lowered.plan.running():
        tiling = Tiling(lowered.target.generation, mosaic.is_lenient())
        return max(vmem.total(vmem.buffers(call), tiling) for call in lowered.module.program.calls)
