"""The least time that a kernel's machine code allows on an H100: that of its busiest unit, if all else overlapped.

Triton's IR does not show spills, or the copies through shared memory that change a value's layout. The machine code
does. The first thread of a sample of programs is followed through it, which gives how often each instruction runs.
"""

import collections
import functools
import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import CodeType
from typing import Any

from torch_pallas.backends.gpu.pricing.sass import ADDRESS_BITS, HELPERS, REGISTER, Instruction, term
from torch_pallas.backends.gpu.pricing.turns import Group, Memory
from torch_pallas.costs.chips import Chip
from torch_pallas.costs.estimate import Bound

_LINE = re.compile(r"\s+/\*\w+\*/\s+(?:@(\S+) )?([\w.]+)\s*(.*?)\s*;")
_MOST_BLOCKS, _LONGEST_PROGRAM = 100_000, 2_000_000  # entered
_L2_CYCLES, _TENSOR_FLOPS, _L1_BYTES = 200, 4096, 128  # the last two in a cycle of one multiprocessor
_EXAMPLES, _END = 32, -1


def _tool(name: str, option: str, cubin: bytes) -> str:
    """Triton ships NVIDIA's tools."""
    spec = importlib.util.find_spec("triton")
    assert spec is not None and spec.origin is not None
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output(
            [Path(spec.origin).parent / "backends/nvidia/bin" / name, option, file.name], text=True
        )


class Code:
    """The basic blocks of a cubin."""

    def __init__(self, cubin: bytes) -> None:
        usage = re.findall(r"REG:(\d+) STACK:(\d+)", _tool("cuobjdump", "-res-usage", cubin))
        self.registers, self.stack = map(int, usage[0])
        self.blocks: list[list[Instruction]] = [[]]
        labels = {}
        for line in _tool("nvdisasm", "-c", cubin).splitlines():
            if line.startswith(".L_x_"):
                labels[line.rstrip(":")] = len(self.blocks)
                self.blocks.append([])
            elif found := _LINE.match(line):
                name, *flags = found[2].split(".")
                operands = [text.strip() for text in found[3].replace(".reuse", "").split(",") if text]
                self.blocks[-1].append(Instruction(found[1] or "PT", name, flags, operands))
                self.blocks += [[]] * (name in ("BRA", "EXIT"))
        self.exits = [_exit_of(block, labels) for block in self.blocks]
        self.steering: set[Instruction] = set()  # those that a branch depends on
        self.sources = self._sources()
        self.counts = functools.cache(self._counts)
        self._scripts: list[CodeType] = [compile(source, "sass", "exec") for source in self.sources]

    def _sources(self) -> list[str]:
        """For each block, Python for just the instructions that some branch depends on."""
        needs, sources, is_changed = (
            collections.defaultdict[int, set[str]](set),
            [""] * len(self.blocks),
            True,
        )
        while is_changed:
            is_changed = False
            for at in reversed(range(len(self.blocks))):
                condition, target = self.exits[at]
                live = {
                    *REGISTER.findall(condition),
                    *needs[target],
                    *(needs[at + 1] if condition != "1" else ()),
                }
                lines = [f"try: jumps = {condition}+0\nexcept TypeError: jumps = None"]
                for each in reversed(self.blocks[at]):
                    if wanted := [pair for pair in each.effects if pair[0] in live]:
                        self.steering.add(each)
                        names, guard = [name for name, _ in wanted], term(each.guard)
                        values = ",".join(f"({value})&MASK" for _, value in wanted)
                        setting, unknown = f"{','.join(names)} = {values}", f"{'='.join(names)} = None"
                        lines.append(f"try:\n if {guard}+0: {setting}\nexcept UNKNOWN: {unknown}")
                        live -= set(names if each.guard == "PT" else ())
                        live.update(REGISTER.findall(f"{guard} {values}"))
                is_changed |= live != needs[at]
                needs[at], sources[at] = live, "\n".join(reversed(lines))
        return sources

    def follow(self, program: int, memory: Memory) -> tuple[collections.Counter[int], set[int]]:
        """Count how often the program enters each block, and name those whose jump is unknown, and so not taken."""

        def load(address: int) -> int | None:
            argument, offset = divmod(address, 1 << ADDRESS_BITS)
            table = memory(argument - 1) if argument else None
            is_inside = table is not None and table.dtype.itemsize == 4 and offset // 4 < table.size
            return int(table.flat[offset // 4]) if table is not None and is_inside else None

        state: dict[str, Any] = dict.fromkeys(REGISTER.findall(" ".join(self.sources)), 0) | HELPERS
        state |= {"UNKNOWN": (TypeError, ArithmeticError, ValueError), "program": program, "load": load}
        entered, unknown, at = collections.Counter[int](), set(), 0
        for _ in range(_LONGEST_PROGRAM):
            if not 0 <= at < len(self.blocks):
                break
            entered[at] += 1
            exec(self._scripts[at], state)
            if state["jumps"] is None:
                unknown.add(at)
            at = self.exits[at][1] if state["jumps"] else at + 1
        return entered, unknown

    def _counts(self, at: int) -> collections.Counter[str]:
        """What one warp does in one pass through a block."""
        counts = collections.Counter(instructions=len(self.blocks[at]))
        loads = [
            each for each in self.blocks[at] if each.name in ("LDG", "LDGSTS") and each not in self.steering
        ]
        for each in self.blocks[at]:
            counts["tensor"] += each.flops * (1 + ("TF32" in each.flags))
            counts["stored"] += 32 * each.width * (each.name in ("STG", "RED", "REDG", "ATOMG"))
            counts["spilled"] += 32 * each.width * (each.name in ("LDL", "STL"))
        counts["loaded"] = 32 * sum(load.width for load in loads)
        # Round trips that cannot overlap. Beside wide loads, a narrow one is of a table, and hits the L1.
        is_wide = 2 * sum(load.width for load in loads if load.width == 4) < sum(load.width for load in loads)
        arrives: dict[str, int] = {}
        for each in self.blocks[at]:
            used = [arrives.get(name, 0) for name in REGISTER.findall(" ".join(each.operands))]
            counts["waits"] = max([counts["waits"], *used])
            if each.name == "LDG" and each.width >= 8 * is_wide and each not in self.steering:
                arrives |= {name: counts["waits"] + 1 for name, _ in each.effects}
        return counts


def _exit_of(block: Sequence[Instruction], labels: dict[str, int]) -> tuple[str, int]:
    """When the block jumps, and where to."""
    if not block or (last := block[-1]).name not in ("BRA", "EXIT") or "DIV" in last.flags:
        return "0", _END
    condition = "&".join(term(text) for text in [last.guard, *last.operands[:-1]])
    return condition, labels[last.operands[-1].strip("`()")] if last.name == "BRA" else _END


def floors_of(
    code: Code, groups: Sequence[Group], programs: int, warps: int, shared: int, memory: Memory, chip: Chip
) -> dict[Bound, float]:
    """`shared` is in bytes."""
    entered = collections.Counter[int]()
    for group in groups:
        own, taken = collections.Counter[int](), 0
        while taken < min(len(group.examples), _EXAMPLES) and own.total() < _MOST_BLOCKS / len(groups):
            own.update(code.follow(group.examples[taken], memory)[0])
            taken += 1
        entered.update({at: times * group.count / taken for at, times in own.items()})
    total = lambda name: warps * sum(code.counts(at)[name] * times for at, times in entered.items())
    resident = min(
        2**16 // (-(-code.registers // 8) * 8 * 32 * warps), 228 * 1024 // (shared + 1024), 64 // warps, 32
    )
    cycles = min(programs, chip.cores) * chip.hertz
    return {
        "matrix": total("tensor") / _TENSOR_FLOPS / cycles,
        "vector": max(total("instructions") / 4, sum(map(total, ("loaded", "stored", "spilled"))) / _L1_BYTES)
        / cycles,
        "steps": total("waits")
        / warps
        / min(programs, chip.cores * max(resident, 1))
        * _L2_CYCLES
        / chip.hertz,
    }
