"""How often the programs of a Triton kernel enter each block of its code.

Only what a loop's bounds or a branch's condition depends on is computed, from the program's number and the values of
tables. Thousands of programs are followed in lockstep, since in a grouped matmul all but a few may have nothing to
do: a scalar is then an array with an entry for each program, and a program that is not in a block has weight 0 there.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_pallas.backends.gpu.pricing.sources import (
    NOT_COMPUTED,
    Number,
    behind,
    guards_of,
    sources_in,
    steering_of,
)
from torch_pallas.backends.gpu.ttir.ops import Block, Op, Value, walk
from torch_pallas.backends.gpu.ttir.semantics import function_of
from torch_pallas.backends.gpu.ttir.tensors import is_float
from torch_pallas.costs.sampling import spread

Memory = Callable[[int], np.ndarray | None]  # the values of a pointer argument
_IN_LOCKSTEP, _ONE_BY_ONE = 2**14, 64  # programs
# Past this many operations, loops are sampled more thinly.
_MOST_OPERATIONS, _MANY_TURNS, _FEW_TURNS = 20_000, 256, 8
_CHAINED_TURNS, _MOST_GUESSED = 2**10, 2**20


@dataclass(frozen=True)
class Group:
    """Programs that do about as much as each other."""

    count: float
    examples: list[int]
    entered: dict[Block | Op, float]  # how often one enters each block, and makes each load that has guards


class Follower:
    def __init__(self, body: Block, memory: Memory, sizes: Sequence[int]) -> None:
        """`sizes` has the number of elements of each argument."""
        self.body, self.memory, self.sizes, self.sources = body, memory, sizes, sources_in(body)
        self.steering = steering_of(body, self.sources)
        self.assumed: dict[str, None] = {}
        self._spent, self._program = 0, np.zeros((), np.int32)
        self._kept: dict[Block, list[tuple[Op, Callable[..., Number] | None]]] = {}
        self._guards = {op: guards for op in walk(body) if (guards := guards_of(op))}
        self._values: dict[Value, Number] = {}
        self._entered: dict[Block | Op, Any] = {}

    def groups(self, programs: int) -> list[Group]:
        has_tensors = any(value.shape for value in self.steering)
        is_varied = any(value.op and value.op.name == "tt.get_program_id" for value in self.steering)
        count = min(programs, (_ONE_BY_ONE if has_tensors else _IN_LOCKSTEP) if is_varied else 1)
        ends, draw = np.arange(count + 1) * programs // count, np.random.default_rng(0)
        numbers = draw.permutation(draw.integers(ends[:-1], ends[1:]).astype(np.int32))
        runs = [self._follow(batch) for batch in (numbers if has_tensors else [numbers])]
        entered = {
            part: np.hstack([np.broadcast_to(run.get(part, 0), count // len(runs)) for run in runs])
            for part in dict.fromkeys(itertools.chain(*runs))
        }
        ranks = np.round(2 * np.log2(sum(entered.values())))
        return [
            Group(
                int(own.sum()) * programs / count,
                numbers[own].tolist(),
                {part: float(times[own].mean()) for part, times in entered.items()},
            )
            for own in (ranks == rank for rank in np.unique(ranks))
        ]

    def _follow(self, program: np.ndarray) -> dict[Block | Op, Any]:
        self._entered, self._program = defaultdict(float), np.asarray(program)
        with np.errstate(all="ignore"):
            self._run(self.body, [np.zeros((), np.int64)] * len(self.body.args), np.ones(()))
        return self._entered

    def _run(self, block: Block, args: Sequence[Number], weight: np.ndarray) -> list[Number]:
        values = self._values
        values.update(zip(block.args, args))
        self._entered[block] = self._entered[block] + weight
        if block not in self._kept:
            ops = [op for op in block.ops if op.regions or not self.steering.isdisjoint(op.results)]
            self._kept[block] = [(op, None if op.regions else self._function(op)) for op in ops]
        self._spent += 1 + len(self._kept[block])
        for op, function in self._kept[block]:
            operands = [values.get(operand) for operand in op.operands]
            if op.regions:
                control = {"scf.for": self._for, "scf.if": self._if, "scf.while": self._while}[op.name]
                values.update(zip(op.results, control(op, operands, weight)))
            elif function and not any(operand is None for operand in operands):
                values[op.results[0]] = function(*operands)
            else:
                values[op.results[0]] = _only_value(op, operands)
        for op in filter(self._guards.__contains__, block.ops if self._guards else ()):
            known = [holds for guard in self._guards[op] if (holds := values.get(guard)) is not None]
            self._entered[op] = self._entered[op] + weight * np.prod(np.broadcast_arrays(True, *known), 0)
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
        is_plain = op.pure and op.name not in NOT_COMPUTED
        return function_of(op) if is_plain else None

    def _if(self, op: Op, operands: list[Number], weight: np.ndarray) -> Iterable[Number]:
        if (holds := operands[0]) is None:
            self._assume(op, "the branch", "its costliest side is taken to run every time")
            return self._run(max(op.regions, key=_size), (), weight)
        sides = [(arm, own) for arm, own in zip(op.regions, (weight * holds, weight * ~holds)) if own.any()]
        results = [self._run(arm, (), own) for arm, own in sides]
        return _chosen(holds, results[0], results[-1])

    def _for(self, op: Op, operands: list[Number], weight: np.ndarray) -> Iterable[Number]:
        (first, last, step, *carried), [body] = operands, op.regions
        if first is None or last is None:
            first, last = self._guessed(op, first, last)
        stride = 1 if step is None else step
        trips = np.where(weight > 0, np.maximum(-((first.astype(np.int64) - last) // stride), 0), 0)
        most, kept = int(trips.max()), _MANY_TURNS if self._spent < _MOST_OPERATIONS else _FEW_TURNS
        turns: Iterable[tuple[Any, np.ndarray]]
        if not self.steering.isdisjoint(body.args[1:]):
            turns = (
                (n, (n < trips) * np.maximum(trips / _CHAINED_TURNS, 1))
                for n in range(min(most, _CHAINED_TURNS))
            )
        elif body.args[0] not in self.steering:
            turns = [(0, trips)]
        elif most <= kept:
            turns = ((n, n < trips) for n in range(most))
        else:
            turns = (spread(trips, np.asarray(n), kept, self._program + n) for n in range(kept))
        for turn, share in turns:
            if share.any():
                counter = np.asarray(first + turn * stride).astype(body.args[0].dtype)
                carried = _chosen(share > 0, self._run(body, [counter, *carried], weight * share), carried)
        return carried

    def _guessed(self, op: Op, first: Number, last: Number) -> tuple[np.ndarray, np.ndarray]:
        """Loops that share a range, each from its own entry of a table, share it evenly. Any other gets all of it."""
        low, high = op.regions[0].args[0].span or (0, 0)
        start = np.asarray(low) if first is None else first
        length = int(np.max((high + 1 if last is None else last) - start.astype(np.int64)))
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
        return start, np.minimum(
            start.astype(np.int64) + length, high + 1 if length > 1 else _MOST_GUESSED**2
        )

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

    def _while(self, op: Op, operands: list[Number], weight: np.ndarray) -> Iterable[Number]:
        for turn in range(_CHAINED_TURNS * 16):
            holds, *operands = self._run(op.regions[0], operands, weight)
            if holds is None:
                self._assume(
                    op, "the length of the loop", "it is taken to make 1 turn, for want of any bound"
                )
            if not (weight := weight * (turn == 0 if holds is None else holds)).any():
                return operands
            operands = _chosen(weight > 0, self._run(op.regions[1], operands, weight), operands)
        self._assume(op, "the length of the loop", "it is too long to follow, and is cut short")
        return operands

    def _assume(self, op: Op, what: str, guess: str) -> None:
        self.assumed[f"Data decides {what}{f' at {op.location.short}' if op.location else ''}: {guess}."] = (
            None
        )


def _chosen(holds: np.ndarray, firsts: Sequence[Number], seconds: Sequence[Number]) -> list[Number]:
    if firsts is seconds or holds.all():
        return list(firsts)
    return [None if a is None or b is None else np.where(holds, a, b) for a, b in zip(firsts, seconds)]


def _only_value(op: Op, operands: Sequence[Number]) -> Number:
    """What an operation gives whatever its unknown operands are."""
    if op.name == "arith.select" and operands[0] is not None and not operands[0].shape:
        return operands[1 if operands[0] else 2]
    known = [operand for operand in operands if operand is not None and operand.dtype == bool]
    return known[0] if op.name == "arith.andi" and known and not known[0].any() else None


def _size(block: Block) -> int:
    return sum(int(np.prod(value.shape)) for op in walk(block) for value in (*op.operands, *op.results))
