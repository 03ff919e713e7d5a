"""Run a body's script at the sampled steps of its grid: how often each stretch runs, and how long it waits for copies.

Copies share HBM in the order in which they start, so a hand-written pipeline overlaps as far as it would on a chip.
A table that has no values, and that a loop's length depends on, gets those that `filling` finds.
"""

import functools
import itertools
import math
import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from torch_pallas._private import jaxprs
from torch_pallas.costs.chips import Chip
from torch_pallas.costs.filling import UNLIMITED, Reach, fullest
from torch_pallas.costs.sampling import Steps, sample_of_turns
from torch_pallas.costs.scalars import FUNCTIONS, OPAQUE, Memory, Scalar, Unknown
from torch_pallas.costs.script import Script
from torch_pallas.costs.tables import Tables

# Turns of loops and steps of the grid. Past the first count, loops are sampled; past the second, so is the grid.
_EXACT_TURNS, _MOST_TURNS = 2**14, 2**16
_LONGEST_LOOP, _SAMPLED_LOOP = 2**11, 16
_PROBED_TURNS = 2**11


@dataclass(frozen=True)
class Outcome:
    runs: np.ndarray  # of each stretch, over the grid
    seconds: np.ndarray  # at each sampled step, with its waits
    copied: float  # bytes to or from HBM, over the grid
    waiting: float  # seconds for which the body waits for its copies, over the grid
    exposed: float  # the part of that in which HBM is idle too
    copies_ahead: bool  # whether most copies start while another is on its way
    assumptions: tuple[str, ...]


class _NeedsValues(Exception):
    def __init__(self, table: Memory) -> None:
        self.table = table


class _Run:
    """What a script calls."""

    def __init__(self, script: Script, chip: Chip) -> None:
        self.script, self.chip = script, chip
        self.spent, self.assumed = 0, dict[tuple[int, str, str], None]()
        self.copied = self.waiting = self.exposed = self._free = 0.0
        self.lead = 0  # copies that started while another had not been waited for, less those that did not
        self._on_the_way: dict[Hashable, deque[list[float]]] = defaultdict(deque)

    def side(self, index: Scalar, count: int, costliest: int, place: int) -> int:
        if isinstance(index, Unknown):
            self.assumed[place, "the branch", "its costliest side is taken to run every time"] = None
            return costliest
        return min(max(index, 0), count - 1)

    def kept(self, index: Scalar, result: Scalar) -> Scalar:
        return OPAQUE if index is OPAQUE else result

    def both(self, first: Any, second: Any, place: int) -> Scalar:
        if (first is OPAQUE and second is True) or (first is True and second is OPAQUE):
            self.assumed[place, "part of the condition", "that part is taken to hold"] = None
            return True
        return first & second  # type: ignore[no-any-return]

    def count(self, turns: Scalar, place: int) -> int:
        if not isinstance(turns, Unknown):
            return max(turns, 0)
        if turns.source is not None:
            raise _NeedsValues(turns.source)
        self.assumed[place, "the length of the loop", "it is taken to make 1 turn, for want of any bound"] = (
            None
        )
        return 1

    def goes_on(self, holds: Scalar, turn: int, place: int) -> bool:
        self.spent += 1
        if isinstance(holds, Unknown):
            return turn < self.count(holds, place)
        if holds and turn and self.spent > 4 * _MOST_TURNS:
            self.assumed[place, "the length of the loop", "it is too long to follow, and is cut short"] = None
            return False
        return bool(holds)

    def turns(self, count: int, weight: float, is_free: bool) -> Iterable[tuple[int, float]]:
        """Turns that are free of each other are sampled all along the loop. Of the others, the first stand for all."""
        kept = _LONGEST_LOOP if self.spent < _EXACT_TURNS else _SAMPLED_LOOP
        self.spent += min(count, kept)
        if count > kept and is_free:
            return [(turn, weight * share) for turn, share in sample_of_turns(count, kept, self.spent)]
        return zip(range(min(count, kept)), itertools.repeat(weight * max(count / kept, 1)))

    def share(self, size: Scalar, whole: int) -> float:
        return 1 if isinstance(size, Unknown) else min(max(size, 0) / max(whole, 1), 1)

    def start(self, semaphore: Hashable, size: float, now: float, weight: float) -> None:
        self.lead += 1 if any(self._on_the_way.values()) else -1
        begin = max(now + self.chip.latency, self._free)
        self._free = begin + size / self.chip.hbm_bandwidth
        self._on_the_way[semaphore].append([size, begin, self._free])
        self.copied += weight * size

    def wait(self, semaphore: Hashable, size: float, now: float, weight: float) -> float:
        """A semaphore counts bytes, so one wait may be for several copies."""
        copies, until, moving = self._on_the_way[semaphore], now, 0.0
        while copies and size > 0:
            left, begin, end = copies[0]
            moving, until = moving + max(end - max(begin, now), 0), max(until, end)
            size, copies[0][0] = size - left, left - size
            if size >= 0:
                copies.popleft()
        self.waiting += weight * (until - now)
        self.exposed += weight * min(until - now - moving, self.chip.latency)
        return until


class _Stopped(Exception):
    pass


class _Probe(_Run):
    """A run that notes how far along its array each index gets, and stops when it has had enough turns."""

    def __init__(self, script: Script, chip: Chip) -> None:
        super().__init__(script, chip)
        self.reached: dict[int, float] = {}

    def reach(self, index: Scalar, size: int, place: int) -> None:
        if not isinstance(index, Unknown):
            self.reached[place] = max(self.reached.get(place, 0), (index + 1) / max(size, 1))

    def goes_on(self, holds: Scalar, turn: int, place: int) -> bool:
        if self.spent > _PROBED_TURNS:
            raise _Stopped
        return super().goes_on(holds, turn, place)

    def turns(self, count: int, weight: float, is_free: bool) -> Iterable[tuple[int, float]]:
        if is_free:
            return [(turn, weight * count / 2) for turn in (0, count - 1) if count]
        return ((turn, weight) for turn in range(count) if self.goes_on(True, turn, 0))


R = TypeVar("R", bound=_Run)


class _Rehearsal:
    def __init__(
        self,
        script: Script,
        seconds: Sequence[float],
        steps: Steps,
        tables: Tables,
        names: Sequence[str],
        chip: Chip,
    ) -> None:
        self.script, self.seconds, self.steps, self.chip = script, list(seconds), steps, chip
        self.memories = {
            name: Memory(name, shape)
            if number is None
            else Memory(names[number], shape, functools.partial(tables.values, number))
            for name, (number, shape) in script.memories.items()
        }
        self.filled: list[str] = []
        self._functions = functools.cache(self._function)

    def _function(self, checked: bool) -> tuple[Callable[..., float], list[int], bool]:
        """Return the script as a function of one step, the axes that it reads, and whether steps depend on others."""
        source = self.script.source(checked)
        axes = sorted({int(axis) for axis in re.findall(r"\bi(\d+)", source)})
        ids = "".join(f", i{axis}" for axis in axes)
        scope: dict[str, Any] = {"OPAQUE": OPAQUE, "itertools": itertools, **FUNCTIONS, **self.memories}
        exec(f"def step(run, runs, seconds, now, w0{ids}):\n{source}\n return now", scope)
        return scope["step"], axes, bool(re.search(r"run\.start|\.write\(", source))

    def outcome(self) -> Outcome:
        while True:
            try:
                return self._whole()
            except _NeedsValues as need:
                self._fill(need.table)

    def _whole(self) -> Outcome:
        (function, axes, has_state), steps = self._functions(False), self.steps
        ids = np.stack([np.zeros_like(steps.weights, int), *(steps.indices[axis] for axis in axes)], 1)
        if has_state:
            kinds, kind_of, order = ids, np.arange(len(ids)), np.arange(len(ids))
        else:
            # Steps that agree on the axes that the script reads do the same. Any prefix of the order is a fair sample.
            flat = np.ravel_multi_index(ids.T, ids.max(0, initial=0) + 1)
            _, firsts, kind_of = np.unique(flat, return_index=True, return_inverse=True)
            kinds, order = ids[firsts], np.random.default_rng(0).permutation(len(firsts))
        weights, seconds = np.bincount(kind_of, steps.weights, len(kinds)), np.full(len(kinds), np.nan)
        run, runs, now = self._new_run(_Run(self.script, self.chip)), [0.0] * len(self.seconds), 0.0
        for kind, weight, own in zip(order.tolist(), weights[order].tolist(), kinds[order, 1:].tolist()):
            if run.spent > _MOST_TURNS:
                break
            waited, counts = run.waiting, [0.0] * len(runs)
            now = function(run, counts, self.seconds, now, weight, *own)
            seconds[kind] = (sum(map(float.__mul__, counts, self.seconds)) + run.waiting - waited) / (
                weight or 1
            )
            runs = list(map(float.__add__, runs, counts))
        done = ~np.isnan(seconds)
        share = float(weights[done].sum() / weights.sum()) if weights.sum() else 1
        seconds[~done] = (seconds[done] * weights[done]).sum() / (weights[done].sum() or 1)
        copied, waiting, exposed = (total / share for total in (run.copied, run.waiting, run.exposed))
        assumed = (*self.filled, *self._said(run))
        return Outcome(
            np.array(runs) / share, seconds[kind_of], copied, waiting, exposed, run.lead > 0, assumed
        )

    def _new_run(self, run: R) -> R:
        for memory in self.memories.values():
            memory.clear()
        return run

    def _said(self, run: _Run) -> Iterator[str]:
        for place, what, guess in run.assumed:
            line = jaxprs.location_of(self.script.places[place])
            where = f" at {line.short}" if line else ""
            yield f"Data decides {what}{where}: {guess}."

    def _fill(self, table: Memory) -> None:
        """Lengths and counts get one value throughout. Offsets, of which differences count, rise evenly."""
        is_offsets = any(self.memories[name] is table for name in self.script.offsets)
        unit = (
            np.arange(math.prod(table.shape)).reshape(table.shape)
            if is_offsets
            else np.ones(table.shape, np.int64)
        )
        borrowed: list[Memory] = []
        entry = fullest(functools.cache(lambda entry: self._probe(table, entry * unit, borrowed)))
        for other in borrowed:
            other.values = None  # it is filled in its own turn
        entry = 1 if entry == UNLIMITED and is_offsets else entry
        table.values = entry * unit
        holds = f"rise by {entry} from one to the next" if is_offsets else f"are all {entry}"
        holds = "ask for all that the kernel allows" if entry == UNLIMITED else holds
        self.filled.append(
            f"`{table.name}` has no values, so the work is taken to be full and even: its entries {holds}."
        )

    def _probe(self, table: Memory, values: np.ndarray, borrowed: list[Memory]) -> Reach:
        """Run the first and the last step. Any other table that they need is added to `borrowed`, and holds ones."""
        (function, axes, _), table.values = self._functions(True), values
        while True:
            run, runs = self._new_run(_Probe(self.script, self.chip)), [0.0] * len(self.seconds)
            try:
                for step in (0, -1):
                    function(
                        run,
                        runs,
                        self.seconds,
                        0.0,
                        1.0,
                        *(int(self.steps.indices[axis][step]) for axis in axes),
                    )
            except _Stopped:
                return Reach(None, run.reached)
            except _NeedsValues as need:
                need.table.values = np.ones(need.table.shape, np.int64)
                borrowed.append(need.table)
            else:
                return Reach(sum(runs), run.reached)


def rehearse(
    script: Script, seconds: Sequence[float], steps: Steps, tables: Tables, names: Sequence[str], chip: Chip
) -> Outcome:
    """`seconds` is the time of each stretch, and `names` has one for each operand."""
    return _Rehearsal(script, seconds, steps, tables, names, chip).outcome()
