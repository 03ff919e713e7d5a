"""What the values of a Triton kernel are computed from."""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np

from torch_pallas.backends.gpu.ttir.ops import Block, Op, Value, walk
from torch_pallas.backends.gpu.ttir.semantics import function_of
from torch_pallas.backends.gpu.ttir.tensors import is_float

Number = np.ndarray | None
NOT_COMPUTED = ("tt.load", "tt.dot", "tt.elementwise_inline_asm", "tt.get_program_id")


def sources_in(body: Block) -> dict[Value, list[Value]]:
    """What each value is computed from, across the edges of loops and branches too."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    for op in walk(body):
        if not op.regions:
            sources.update((result, op.operands) for result in op.results)
        elif op.name == "scf.if":
            sources.update(zip(op.results, map(list, zip(*(arm.yields for arm in op.regions)))))
        else:
            count = len(op.results)
            ends = [
                op.operands,
                op.results,
                *(own for each in op.regions for own in (each.args, each.yields)),
            ]
            for same in zip(*(values[len(values) - count :] for values in ends)):
                for value in (same[1], *same[2::2]):
                    sources[value] = list(same)
    return sources


def behind(
    values: Iterable[Value], sources: dict[Value, list[Value]], stops: Callable[[Value], bool]
) -> set[Value]:
    """The values and all that they are computed from, but for what only leads to a value that `stops`."""
    found, waiting = set[Value](), list(values)
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += () if stops(value) else sources.get(value, ())
    return found


def guards_of(op: Op) -> list[Value]:
    """The scalar conditions without which a load's mask hides everything."""
    guards, waiting = [], op.operands[1:2] if op.name == "tt.load" and op.results[0].shape else []
    while waiting:
        if not (mask := waiting.pop()).shape:
            guards.append(mask)
        elif mask.op and mask.op.name in ("arith.andi", "tt.splat", "tt.broadcast", "tt.expand_dims"):
            waiting += mask.op.operands
    return guards


def shown_share(load: Op) -> float:
    """How much of a load is left by the parts of its mask that never change."""
    shown, waiting = np.asarray(True), load.operands[1:2]
    while waiting:
        if (mask := waiting.pop()).op and mask.op.name == "arith.andi":
            waiting += mask.op.operands
        elif (fixed := _constant(mask, {})) is not None:
            shown = shown & fixed
    return float(shown.mean())


def _constant(value: Value, known: dict[Value, Number]) -> Number:
    if value not in known:
        op = value.op
        is_plain = op is not None and op.pure and not is_float(value.dtype) and op.name not in NOT_COMPUTED
        operands = [_constant(operand, known) for operand in op.operands] if op and is_plain else [None]
        known[value] = None if op is None or any(x is None for x in operands) else function_of(op)(*operands)
    return known[value]


def steering_of(body: Block, sources: dict[Value, list[Value]]) -> set[Value]:
    """The values that decide what runs, and what is loaded."""
    bounds = {"scf.for": lambda op: op.operands[:3], "scf.if": lambda op: op.operands}
    bounds["scf.while"] = lambda op: op.regions[0].yields[:1]
    deciding = [value for op in walk(body) if op.regions for value in bounds[op.name](op)]
    is_data = lambda value: (
        bool(value.op) and value.op.name in ("tt.load", "tt.dot") and is_float(value.dtype)
    )
    return behind([*deciding, *(guard for op in walk(body) for guard in guards_of(op))], sources, is_data)
