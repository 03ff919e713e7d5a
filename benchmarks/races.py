"""Roofline estimates for a v5e, with no option and with `optimize=True`, beside the chip's limit."""

import fresh  # noqa: F401 (sets the offline environment before torch is imported)

# isort: split
import math
import statistics

import torch
from race_kernels import RACES
from timing import duration, markdown

import torch_pallas as tp
from torch_pallas.costs import matrix_flops
from torch_pallas.costs.chips import CHIPS

CHIP = CHIPS["v5e"]


def lowered(race, optimize):
    kernel = tp.kernel(race.function, name="races::kernel", optimize=optimize)
    tensors = [
        torch.empty(x.shape, dtype=getattr(torch, x.dtype.name), device="meta") for x in race.arguments
    ]
    return [tp.lower(kernel, tensors, backward=backward) for backward in (False, True)[: 1 + race.backward]]


def limit(race, parts):
    """Each array moves once at the peak bandwidth, or the products run at the peak rate. A backward has twice those."""
    forward = parts[0]
    size = lambda avals: sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)
    given, results = size(forward.program.in_avals), size(forward.program.out_avals)
    moved = race.least_bytes or given + results + race.backward * (2 * given + results)
    flops = matrix_flops(forward.program) * (3 if race.backward else 1)
    return max(moved / CHIP.hbm_peak, flops / CHIP.matrix_flops)


def measure():
    rows, ratios = [], []
    for race in RACES:
        plain, optimized = lowered(race, None), lowered(race, True)
        before, after = (sum(part.estimate().seconds for part in parts) for parts in (plain, optimized))
        least, is_repaired = limit(race, plain), any(part.rewrites for part in plain)
        ratios.append((before / least, after / least))
        rows.append(
            _row(
                race.name + ", with backward" * race.backward + " (as written)" * (not is_repaired),
                *map(duration, (before, after, least)),
                *ratios[-1],
            )
        )
    return [*rows, _row("Geometric mean", "", "", "", *map(statistics.geometric_mean, zip(*ratios)))]


def _row(name, before, after, least, *ratios):
    headings = (
        "Kernel",
        "Estimate",
        "With optimize",
        "Limit",
        "Over the limit",
        "With optimize, over the limit",
    )
    return dict(zip(headings, (name, before, after, least, *(f"{ratio:.2f}" for ratio in ratios))))


if __name__ == "__main__":
    print(markdown(measure()))
