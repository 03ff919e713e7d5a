"""Triton starts a loop's loads some turns ahead. Find what it would load so, and where that is not safe."""

import collections
import dataclasses
import math
from collections.abc import Mapping

from torch_pallas.backends.gpu.ttir.ops import Block, Op, Value, walk
from torch_pallas.backends.gpu.ttir.tensors import number_of

# Triton may find that these leave the elements as they were loaded.
_KEEPING = ("tt.trans", "tt.reshape", "tt.bitcast", "arith.extf", "arith.truncf")
# Triton merges loads that are alike. These ask the cache to evict first and last, and change no value.
_POLICIES = ("evict = 2 : i32", "evict = 3 : i32")


def staged(loop: Op) -> set[Value]:
    """What a loop loads anew in each turn, and what it makes of that short of a dot."""
    changing, loaded = set(loop.regions[0].args), set[Value]()
    for op in walk(loop.regions[0]):
        if op.regions or not changing.isdisjoint(op.operands):
            changing.update(op.results, *(region.args for region in op.regions))
            if op.name == "tt.load" or (op.name != "tt.dot" and not loaded.isdisjoint(op.operands)):
                loaded.update(op.results)
    return loaded


def shared_operands(body: Block) -> dict[Op, list[Value]]:
    """The operands of each dot that lie in shared memory. A left one made from another dot stays in registers."""
    computed, operands = set[Value](), {}
    for op in walk(body):
        if op.name == "tt.dot":
            operands[op] = op.operands[op.operands[0] in computed : 2]
        if op.name == "tt.dot" or (op.name != "tt.trans" and not computed.isdisjoint(op.operands)):
            computed.update(op.results)
    return operands


def forbid_unsafe(body: Block, *, asynchronous_dots: bool, room: int) -> None:
    """Mark as `serial` each loop that must not be pipelined. `room` is the shared memory, in bytes."""
    loops = [op for op in walk(body) if op.name == "scf.for"]
    # A load would start before the barrier that it has to wait for.
    ordered = {loop for loop in loops if any(op.name == "gpu.barrier" for op in walk(loop.regions[0]))}
    for loop in loops if asynchronous_dots else ():
        # Triton pipelines only innermost loops.
        is_innermost = not any(op.name in ("scf.for", "scf.while") for op in walk(loop.regions[0]))
        if loop not in ordered and is_innermost and _two_stages(loop) <= room * 3 // 4:
            _load_for_each_dot(loop)
    for loop in loops:
        loop.attrs["serial"] = loop in ordered or (asynchronous_dots and bool(_Loads(loop).shared()))


def _two_stages(loop: Op) -> int:
    loaded = staged(loop)
    operands = (value for values in shared_operands(loop.regions[0]).values() for value in values)
    return sum(math.prod(v.shape) * v.dtype.itemsize * (2 if v in loaded else 1) for v in operands)


class _Loads:
    """If a dot takes a load that has another use, Triton may refill its buffer before the dot is done."""

    def __init__(self, loop: Op) -> None:
        self.ops, self.loaded = list(walk(loop.regions[0])), staged(loop)
        self.blocks = [region for op in (loop, *self.ops) for region in op.regions]
        self.uses = collections.Counter(value for op in self.ops for value in op.operands)
        self.uses.update(value for block in self.blocks for value in block.yields)

    def shared(self) -> list[tuple[Op, int]]:
        """Each such dot, and which of its operands it is."""
        dots = (op for op in self.ops if op.name == "tt.dot")
        return [(dot, side) for dot in dots for side in (0, 1) if self.behind(dot.operands[side])]

    def behind(self, value: Value, shared: bool = False) -> list[Op]:
        """The loads that reach `value` unchanged, with another use on the way unless `shared` says so already."""
        op, shared = value.op, shared or self.uses[value] > 1
        if op is None or value not in self.loaded:
            return []
        if op.name == "tt.load":
            return [op] * shared
        varying = [operand for operand in op.operands if number_of(operand) is None]
        keeps = op.name in _KEEPING or len(varying) < len(op.operands)
        return [load for operand in varying for load in self.behind(operand, shared)] if keeps else []

    def loaded_again(self, value: Value, policies: Mapping[Op, list[str]]) -> Value:
        """Return a copy of `value` that has loads of its own, each just after the first."""
        op = value.op
        if op is None or not self.behind(value, shared=True):
            return value
        copy = dataclasses.replace(op, results=[dataclasses.replace(result) for result in op.results])
        if op.name == "tt.load":
            copy.attrs = {**op.attrs, "hints": (*op.attrs.get("hints", ()), policies[op].pop())}
        else:
            copy.operands = [self.loaded_again(operand, policies) for operand in op.operands]
        for result in copy.results:
            result.op = copy
        block = next(block for block in self.blocks if op in block.ops)
        block.ops.insert(block.ops.index(op) + 1, copy)
        return copy.results[op.results.index(value)]


def _load_for_each_dot(loop: Op) -> None:
    """Give each dot loads that nothing else uses, if all can have them. The second read comes from the cache."""
    loads = _Loads(loop)
    needed = collections.Counter(
        load for dot, side in loads.shared() for load in loads.behind(dot.operands[side], shared=True)
    )
    is_flat = all(not op.regions for op in loads.ops if not loads.loaded.isdisjoint(op.results))
    if not is_flat or any(n > len(_POLICIES) or load.attrs.get("volatile") for load, n in needed.items()):
        return
    policies = {load: list(_POLICIES) for load in needed}
    for dot, side in loads.shared():
        now = _Loads(loop)
        if now.behind(dot.operands[side]):
            dot.operands[side] = now.loaded_again(dot.operands[side], policies)
            _drop_unused(loop.regions[0], loads.loaded)


def _drop_unused(block: Block, loaded: set[Value]) -> None:
    """Drop what led from a load to a dot that now has its own, which would still count as a use."""
    while True:
        blocks = [block, *(region for op in walk(block) for region in op.regions)]
        used = {
            value
            for inner in blocks
            for value in (*inner.yields, *(v for op in inner.ops for v in op.operands))
        }
        idle = {
            op
            for op in walk(block)
            if op.pure and loaded.intersection(op.results) and used.isdisjoint(op.results)
        }
        if not idle:
            return
        for inner in blocks:
            inner.ops[:] = [op for op in inner.ops if op not in idle]
