"""The time that the busiest unit of an H100 needs for a launch."""

import collections
import random
from dataclasses import dataclass

from .sass import Code

SMS, HERTZ, HBM, L2_CYCLES, LAUNCH = 132, 1.83e9, 3.35e12, 200, 2e-6  # an H100 SXM


class Launch:
    """One launch, with totals over all its programs from a sample of them."""

    def __init__(self, cubin, programs, warps, stages, shared, array_bytes, tables):
        self.code = code = Code(cubin)
        self.programs, self.warps, self.stages, self.shared = programs, warps, stages, shared
        by_registers = 65536 // (-(-code.registers // 8) * 8 * 32 * warps)
        self.resident = min(by_registers, 228 * 1024 // (shared + 1024), 64 // warps, 32)
        # One program from each stretch of the grid, in an order that any prefix of is spread out.
        draw, count = random.Random(0), min(programs, 256 if "program" in " ".join(code.sources) else 1)
        sample = [draw.randrange(n * programs // count, (n + 1) * programs // count) for n in range(count)]
        draw.shuffle(sample)
        visits, taken, self.guessed = collections.Counter(), 0, False
        while taken < count and visits.total() < 400_000:
            more, unknown = code.follow(sample[taken], lambda argument: tables().get(argument))
            visits, taken = visits + more, taken + 1
            self.guessed |= any(map(code.is_guess, unknown))
        self.total = total = collections.Counter()
        for at, times in visits.items():
            total.update({key: n * times * programs * warps / taken for key, n in code.counts(at).items()})
        self.hot = self._hot_loop(visits)
        busy, at_once = min(programs, SMS) * HERTZ, min(programs, SMS * self.resident)
        moved = total["loaded"] + total["stored"]
        self.floors = {
            "issue": total["instructions"] / 4 / busy,
            "tensor cores": total["tensor"] / 4096 / busy,
            "L1": (moved + total["spilled"]) / 128 / busy,
            "HBM": min(array_bytes, moved) / HBM,
            "latency": total["waits"] / warps / at_once * L2_CYCLES / HERTZ,
        }
        self.floor = max(self.floors.values()) + LAUNCH

    def _hot_loop(self, visits):
        """The counts for one turn of the innermost loop that runs most instructions, or else for a whole program."""
        loops = [range(to, at + 1) for at, (_, to) in enumerate(self.code.exits) if 0 <= to <= at]
        inner = [
            a for a in loops if visits[a[0]] and not any(b != a and b[0] in a and b[-1] in a for b in loops)
        ]
        cost = lambda loop: sum(visits[at] * len(self.code.blocks[at]) for at in loop)
        loop, counts = max(inner, key=cost, default=range(len(self.code.blocks))), collections.Counter()
        for at in loop:
            counts.update({key: n * visits[at] / visits[loop[0]] for key, n in self.code.counts(at).items()})
        return counts

    def most(self, *prefixes):
        keys = [key for key in self.total if key.startswith(prefixes)]
        return max(keys, key=self.total.__getitem__, default="none")


@dataclass
class Side:
    launches: list[Launch]
    around: list[tuple[str, int]]  # each other operation, and the bytes that it moves
    temporary: int  # bytes that kernels write and that are not results
    seconds: float  # to compile

    def total(self, *keys):
        return sum(launch.total[key] for launch in self.launches for key in keys)

    @property
    def around_bytes(self):
        return sum(size for _, size in self.around)

    @property
    def moved(self):
        return self.total("loaded", "stored", "spilled") + self.around_bytes

    @property
    def floor(self):
        return sum(launch.floor for launch in self.launches) + self.around_bytes / HBM

    @property
    def main(self):
        return max(self.launches, key=lambda launch: launch.floor)
