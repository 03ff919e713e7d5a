"""What a kernel's body costs one core, at each sampled step.

Within a straight run of operations the compiler keeps the units busy side by side, so the run takes a little longer
than its busiest unit, plus the delays along its longest chain of results. Nothing overlaps across a branch or the
turn of a loop.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation, Jaxpr
from torch_pallas.costs.chips import UNIT_OVERLAP, Chip, Unit, together
from torch_pallas.costs.estimate import Bound
from torch_pallas.costs.operations import Demand, demand_of
from torch_pallas.costs.rehearsal import rehearse
from torch_pallas.costs.sampling import Steps
from torch_pallas.costs.script import Counted, script_of
from torch_pallas.costs.tables import Tables
from torch_pallas.errors import Location
from torch_pallas.ir.record import Call

_BRANCH_CYCLES = 5  # a branch has four delay slots
_BOUND: dict[Unit, Bound] = {"matrix": "matrix", "scalar": "scalar"}


@dataclass
class Work:
    seconds: np.ndarray  # at each sampled step
    # The rest are sums over the grid.
    copied: float  # bytes that the body's own copies move to or from HBM
    waiting: float  # for those copies
    exposed: float  # the part of the waiting in which HBM is idle too
    copies_ahead: bool  # whether most copies start while another is on its way
    assumptions: tuple[str, ...]
    busy: Counter[Bound] = field(default_factory=Counter)
    delays: float = 0.0  # the part of `seconds` that would not grow with the blocks
    flops: float = 0.0
    matrix_flops: float = 0.0
    lines: Counter[Location | None] = field(default_factory=Counter)
    products: Counter[Equation] = field(default_factory=Counter)  # seconds of each `dot_general`


class _Stretch:
    def __init__(self, counted: Sequence[Counted], chip: Chip) -> None:
        self.counted, self.chip = counted, chip
        self.demands: list[Demand] = [demand_of(each.eqn, chip).times(each.times) for each in counted]
        self.cycles: Counter[Unit] = Counter({"scalar": _BRANCH_CYCLES} if counted else {})
        for demand in self.demands:
            self.cycles.update(demand.cycles)
        ready: list[float] = []  # the delays on the longest way to each result
        for each, demand in zip(counted, self.demands):
            own = sum(chip.delays.get(unit, 0) for unit, cycles in demand.cycles.items() if cycles)
            ready.append(own + max((ready[place] for place in each.after), default=0))
        self.delay = max(ready, default=0) / chip.hertz
        self.seconds = together(self.cycles.values(), UNIT_OVERLAP) / chip.hertz + self.delay

    def add_to(self, work: Work, runs: float) -> None:
        cycles, hertz = self.cycles, self.chip.hertz
        busiest = max(cycles, key=cycles.__getitem__)
        work.delays += runs * self.delay
        busy = {_bound(unit): cycles[unit] / hertz for unit in sorted(cycles, key=cycles.__getitem__)}
        work.busy.update(
            {bound: runs * time for bound, time in {**busy, _bound(busiest): self.seconds}.items()}
        )
        for (eqn, *_), demand in zip(self.counted, self.demands):
            work.flops += runs * demand.flops
            work.matrix_flops += runs * demand.matrix_flops
            if demand.matrix_flops:
                work.products[eqn] += runs * demand.cycles["matrix"] / hertz  # type: ignore[assignment]
            if share := demand.cycles.get(busiest, 0) / cycles[busiest]:
                work.lines.update({jaxprs.location_of(eqn): runs * self.seconds * share})


def work_of(body: Jaxpr, call: Call | None, steps: Steps, chip: Chip, tables: Tables) -> Work:
    """`call` is None for the body of a `core_map`."""
    script = script_of(body, call, steps.grid, chip)
    stretches = [_Stretch(counted, chip) for counted in script.stretches]
    names = tables.names_in(call) if call else []
    outcome = rehearse(script, [stretch.seconds for stretch in stretches], steps, tables, names, chip)
    work = Work(
        outcome.seconds,
        outcome.copied,
        outcome.waiting,
        outcome.exposed,
        outcome.copies_ahead,
        outcome.assumptions,
    )
    for stretch, runs in zip(stretches, outcome.runs.tolist()):
        if runs and stretch.counted:
            stretch.add_to(work, runs)
    return work


def _bound(unit: Unit) -> Bound:
    return _BOUND.get(unit, "vector")


def lines_of(work: Work, factor: float) -> Mapping[Location | None, float]:
    return {line: seconds * factor for line, seconds in work.lines.items()}
