"""Run programs one at a time. The threads of one go in step, except where a branch parts them."""

import numpy as np
from gpu.ptx import arithmetic, warps
from gpu.ptx import memory as accesses
from gpu.ptx.memory import Memory
from gpu.ptx.parsing import parse
from gpu.ptx.threads import Threads

_BARRIERS = ("bar", "barrier")
_IDLE = (*_BARRIERS, "fence", "membar")
_WITH_MEMORY = {**accesses.RULES, **warps.RULES}


def run(report, programs, arrays):
    """Launch that many programs of a compiled kernel, last first. The contiguous `arrays` change in place."""
    listing = parse(report.assembly)
    memory = Memory(listing, arrays, report.on_chip_bytes)
    with np.errstate(all="ignore"):
        for program in reversed(range(programs)):
            _run_program(listing, Threads(listing, program, memory.symbols), memory)
    memory.copy_back()


def _patience(instruction):
    """Threads wait for the rest of their warp, and even longer for the rest of their program."""
    if instruction.name in _BARRIERS:
        return 1 if "warp" in instruction.modifiers else 2
    return int(instruction.name in warps.RULES)


def _run_program(listing, threads, memory):
    code, everyone = listing.instructions, np.ones(threads.count, bool)
    waiting = {0: everyone}  # the threads at each position

    def send(position, mask):
        if mask is everyone or mask.any():
            mask = mask | waiting[position] if position in waiting else mask
            waiting[position] = everyone if mask is everyone or mask.all() else mask

    while waiting:
        position = min(waiting, key=lambda position: (_patience(code[position]), position))
        instruction, mask = code[position], waiting.pop(position)
        assert not waiting or _patience(instruction) < 2, "threads wait at different barriers"
        active = mask if instruction.guard is None else mask & threads.get(instruction.guard, "pred")
        if instruction.name in ("bra", "ret"):
            send(position + 1, mask & ~active)
            if instruction.name == "bra":
                send(listing.labels[instruction.operands[0]], active)
            continue
        threads.active = None if active is everyone else active
        try:
            if instruction.name in _WITH_MEMORY:
                _WITH_MEMORY[instruction.name](threads, memory, instruction)
            elif instruction.name not in _IDLE:
                arithmetic.RULES[instruction.name](threads, instruction)
        except Exception as error:
            error.add_note(instruction.text)
            raise
        send(position + 1, mask)
