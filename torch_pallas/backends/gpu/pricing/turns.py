"""How often one program of a Triton kernel enters each block of its code.

Only what a loop's bounds or a branch's condition depends on is computed, with NumPy, from the program's number and
the values of tables. A loop whose turns all do the same is not stepped through.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from torch_pallas.backends.gpu.ttir.ops import Block, Op, Value, walk
from torch_pallas.backends.gpu.ttir.semantics import function_of
from torch_pallas.backends.gpu.ttir.tensors import is_float
from torch_pallas.costs.sampling import sample_of_turns

Number = np.ndarray | None
Memory = Callable[[int], np.ndarray | None]  # the values of a pointer argument
_FREE_TURNS, _CHAINED_TURNS, _MOST_GUESSED = 16, 2**10, 2**20
_NOT_COMPUTED = ("tt.load", "tt.dot", "tt.elementwise_inline_asm", "tt.get_program_id")
_SORTED, _KINDS, _EACH = 2**17, 31, 256


T = TypeVar("T")
Kinds = Sequence[tuple[float, Sequence[int]]]


def sampled(kinds: Kinds, follow: Callable[[int], T], is_enough: Callable[[], bool]) -> list[tuple[T, float]]:
    """Follow a program of each kind in turn. Return what each gave, and how many programs it stands for."""
    found: list[list[T]] = [[] for _ in kinds]
    for programs in itertools.zip_longest(*(programs for _, programs in kinds)):
        for own, program in zip(found, programs):
            own += [] if program is None else [follow(program)]
        if is_enough():
            break
    return [(each, count / len(own)) for (count, _), own in zip(kinds, found) for each in own]


class Follower:
    def __init__(self, body: Block, memory: Memory, sizes: Sequence[int]) -> None:
        """`sizes` has the number of elements of each argument."""
        self.body, self.memory, self.sizes, self.sources = body, memory, sizes, sources_in(body)
        self.guards = {op: guards for op in walk(body) if (guards := guards_of(op))}
        self.steering = _steering(body, self.sources)
        self.assumed: dict[str, None] = {}
        self.spent = 0  # operations computed
        self._kept: dict[Block, list[tuple[Op, Callable[..., Number] | None]]] = {}
        self._values: dict[Value, Number] = {}
        self._entered: dict[Block | Op, float] = {}

    def sample(self, programs: int) -> Kinds:
        """Return for each kind of program how many there are, and some of them.

        In a grouped matmul most programs may have nothing to do, so many are first sorted into kinds, all at once, by
        their conditions and lengths of loops in the first turn of each loop.
        """
        count, draw = min(programs, _SORTED), np.random.default_rng(0)
        ends = np.arange(count + 1) * programs // count
        self._program, self._values = draw.integers(ends[:-1], ends[1:]).astype(np.int32), {}
        with np.errstate(all="ignore"):
            keys = self._keys(self.body, [np.zeros((), np.int64)] * len(self.body.args))
            key = functools.reduce(
                lambda key, more: (key * 37 + more.astype(int)) % 2**31, keys, np.zeros(count, int)
            )
        _, kind_of = np.unique(key % _KINDS, return_inverse=True)
        kinds = [draw.permutation(self._program[kind_of == kind]) for kind in range(kind_of.max() + 1)]
        is_varied = any(value.op and value.op.name == "tt.get_program_id" for value in self.steering)
        return [(len(kind) * programs / count, kind[: _EACH if is_varied else 1].tolist()) for kind in kinds]

    def _keys(self, block: Block, args: Sequence[Number]) -> Iterator[np.ndarray]:
        """A scalar is an array here, with an entry for each program."""
        values = self._values
        values.update(zip(block.args, args))
        for op in block.ops:
            first, *others = operands = [values.get(operand) for operand in op.operands] or [np.zeros(())]
            is_known = not any(operand is None for operand in operands)
            if op.name == "scf.if" and first is not None:
                yield first
            elif op.name == "scf.for" and first is not None and others[0] is not None:
                yield np.log2(np.maximum(others[0] - first, 0) + 1).round()
            for region in op.regions:
                yield from self._keys(region, [first] * (op.name == "scf.for"))
            is_scalar = not any(value.shape for value in (*op.operands, *op.results))
            if is_known and is_scalar and not op.regions and not self.steering.isdisjoint(op.results):
                function = self._function(op)
                values[op.results[0]] = function and function(*operands[: len(op.operands)])

    def follow(self, program: int) -> dict[Block | Op, float]:
        """Return how often it enters each block, and makes each load that has guards."""
        self._entered, self._program = defaultdict(float), np.asarray(program, np.int32)
        with np.errstate(all="ignore"):
            self._run(self.body, [np.zeros((), np.int64)] * len(self.body.args), 1.0)
        return self._entered

    def _run(self, block: Block, args: Sequence[Number], weight: float) -> list[Number]:
        values = self._values
        values.update(zip(block.args, args))
        self._entered[block] += weight
        if block not in self._kept:
            ops = [op for op in block.ops if op.regions or not self.steering.isdisjoint(op.results)]
            self._kept[block] = [(op, None if op.regions else self._function(op)) for op in ops]
        self.spent += 1 + len(self._kept[block])
        for op, function in self._kept[block]:
            operands = [values.get(operand) for operand in op.operands]
            if op.regions:
                control = {"scf.for": self._for, "scf.if": self._if, "scf.while": self._while}[op.name]
                values.update(zip(op.results, control(op, operands, weight)))
            else:
                is_known = function is not None and not any(operand is None for operand in operands)
                values[op.results[0]] = (
                    function(*operands) if function and is_known else _only_value(op, operands)
                )
        for op in block.ops if self.guards else ():
            if op in self.guards and all(
                values.get(guard) is None or values[guard] for guard in self.guards[op]
            ):
                self._entered[op] += weight
        return [values.get(value) for value in block.yields]

    def _function(self, op: Op) -> Callable[..., Number] | None:
        if op.name == "tt.get_program_id":
            return lambda: self._program
        if op.name == "tt.load" and not is_float(op.results[0].dtype):
            table = self.memory(op.operands[0].argument or 0)
            if table is None or not table.size:
                return None
            flat = table.ravel().astype(op.results[0].dtype)
            return lambda at, mask=True, other=0: np.where(mask, flat.take(at, mode="clip"), other).astype(
                flat.dtype
            )
        is_plain = op.pure and op.name not in _NOT_COMPUTED
        return function_of(op) if is_plain else None

    def _if(self, op: Op, operands: list[Number], weight: float) -> Iterable[Number]:
        if (holds := operands[0]) is not None:
            return self._run(op.regions[0 if holds else 1], (), weight)
        self._assume(op, "the branch", "its costliest side is taken to run every time")
        return self._run(max(op.regions, key=_size), (), weight)

    def _for(self, op: Op, operands: list[Number], weight: float) -> Iterable[Number]:
        (first, last, step, *carried), [body] = operands, op.regions
        if first is None or last is None:
            first, last = self._guessed(op, first, last)
        turns = range(int(first), int(last), 1 if step is None else int(step))
        if not turns:
            return carried
        is_chained = not self.steering.isdisjoint(body.args[1:])
        if is_chained:
            chosen = [
                (turn, max(len(turns) / _CHAINED_TURNS, 1)) for turn in range(min(len(turns), _CHAINED_TURNS))
            ]
        elif body.args[0] not in self.steering:
            chosen = [(0, len(turns))]
        else:
            kept = sample_of_turns(len(turns), _FREE_TURNS, self.spent)
            chosen = [(turn, share) for turn, share in kept if share]
        for turn, share in chosen:
            carried = self._run(body, [np.asarray(turns[turn], body.args[0].dtype), *carried], weight * share)
        return carried

    def _guessed(self, op: Op, first: Number, last: Number) -> tuple[np.ndarray, np.ndarray]:
        """Loops that share a range, each from its own entry of a table, share it evenly. Any other gets all of it."""
        low, high = op.regions[0].args[0].span or (0, 0)
        start = low if first is None else int(first)
        length = (high + 1 if last is None else int(last)) - start
        if length >= _MOST_GUESSED:
            length, guess = 1, "it is taken to make 1 turn, for want of any bound"
        elif table := self._offsets(op, length):
            length, guess = (
                -(-length // self.sizes[table.operands[0].argument or 0]),
                "the work is taken to be full and even",
            )
        else:
            guess = "the work is taken to be full and even, with every turn that its bounds allow"
        self._assume(op, "the length of the loop", guess)
        return np.asarray(start), np.asarray(start + length)

    def _offsets(self, loop: Op, length: int) -> Op | None:
        """The load of where this program's part of a range starts, as in `first[p]` to `first[p + 1]`."""
        is_load = lambda value: value.op is not None and value.op.name == "tt.load"
        is_end = lambda value: value.op is None or bool(value.op.regions) or is_load(value)
        loads = lambda value: {
            each.op for each in behind([value], self.sources, is_end) if each.op and is_load(each)
        }
        starts, stops, counter = loads(loop.operands[0]), loads(loop.operands[1]), loop.regions[0].args[0]
        if starts and stops - starts and len({load.operands[0].argument for load in starts | stops}) == 1:
            return starts.pop()
        # Or as in `order[first[p] + i]`, where `i` alone could cover `order`.
        for op in walk(loop.regions[0]):
            if op.name == "tt.load" and self.sizes[op.operands[0].argument or 0] == length:
                is_moved = counter in behind(op.operands[:1], self.sources, is_end)
                if is_moved and len(offsets := loads(op.operands[0])) == 1:
                    return offsets.pop()
        return None

    def _while(self, op: Op, operands: list[Number], weight: float) -> Iterable[Number]:
        for turn in range(_CHAINED_TURNS**2 // 16):
            holds, *operands = self._run(op.regions[0], operands, weight)
            if holds is None:
                self._assume(
                    op, "the length of the loop", "it is taken to make 1 turn, for want of any bound"
                )
            if not (turn == 0 if holds is None else holds):
                return operands
            operands = self._run(op.regions[1], operands, weight)
        self._assume(op, "the length of the loop", "it is too long to follow, and is cut short")
        return operands

    def _assume(self, op: Op, what: str, guess: str) -> None:
        self.assumed[f"Data decides {what}{f' at {op.location.short}' if op.location else ''}: {guess}."] = (
            None
        )


def _only_value(op: Op, operands: Sequence[Number]) -> Number:
    """What an operation gives whatever its unknown operands are."""
    if op.name == "arith.select" and operands[0] is not None and not operands[0].shape:
        return operands[1 if operands[0] else 2]
    known = [operand for operand in operands if operand is not None and operand.dtype == bool]
    return known[0] if op.name == "arith.andi" and known and not known[0].any() else None


def _size(block: Block) -> int:
    return sum(int(np.prod(value.shape)) for op in walk(block) for value in (*op.operands, *op.results))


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
        is_plain = op is not None and op.pure and not is_float(value.dtype) and op.name not in _NOT_COMPUTED
        operands = [_constant(operand, known) for operand in op.operands] if op and is_plain else [None]
        known[value] = None if op is None or any(x is None for x in operands) else function_of(op)(*operands)
    return known[value]


def _steering(body: Block, sources: dict[Value, list[Value]]) -> set[Value]:
    bounds = {"scf.for": lambda op: op.operands[:3], "scf.if": lambda op: op.operands}
    bounds["scf.while"] = lambda op: op.regions[0].yields[:1]
    deciding = [value for op in walk(body) if op.regions for value in bounds[op.name](op)]
    is_data = lambda value: (
        bool(value.op) and value.op.name in ("tt.load", "tt.dot") and is_float(value.dtype)
    )
    return behind([*deciding, *(guard for op in walk(body) for guard in guards_of(op))], sources, is_data)
