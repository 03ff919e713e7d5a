"""Take the branches out of a loop. Triton pipelines no load and overlaps no product inside a branch.

    for k in range(64):                         for k in range(start, stop):
        if k * 64 < length: step(k)                 step(k)

A test that changes at most once becomes a bound, found by bisection, whether the grid or data decides it. With any
other test, as from a table of blocks, a scan finds each unbroken run of turns, and each run gets a plain loop.

Of a loop with products, the turns in which its masks hide nothing get a loop of their own too.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torch_pallas.backends.gpu.ttir import arith, control, ops, passes
from torch_pallas.backends.gpu.ttir.control import Values
from torch_pallas.backends.gpu.ttir.masks import Mask, masks_of
from torch_pallas.backends.gpu.ttir.ops import BOOL, I32, Block, Op, Value, walk
from torch_pallas.backends.gpu.ttir.tensors import constant, number_of
from torch_pallas.backends.gpu.ttir.turns import Turns

_FEW_TURNS = 7  # for so few, one more loop costs more than the masks
Test = Callable[[Value], Value]  # of a turn


def loop(
    start: Value | int,
    stop: Value | int,
    carried: Values,
    body: Callable[[Value, Values], Values],
    splits: bool,
) -> Values:
    """As `control.loop`. Turns that would only skip their work are not made. With `splits`, some need no mask."""
    bodies = []

    def noted(counter: Value, values: Values) -> Values:
        bodies.append(ops.current())
        return body(counter, values)

    block, results = ops.current(), control.loop(start, stop, carried, noted)
    if not bodies or bodies[0] is block or bodies[0].args[0].dtype != I32:  # one turn needs no loop
        return results
    if (guarded := _Guarded.of(block.ops[-1])) is not None:
        block.ops.pop()
        results = list(guarded.emit())
    return _unmasked(results) if splits and results != list(carried) else results


def _unmasked(results: Values) -> Values:
    """Cut the loop that was just made, and gave `results`, around the turns in which its masks hide nothing."""
    loop = results[0].op if results else None
    if loop is None or ops.current().ops[-1:] != [loop] or loop.name != "scf.for" or loop.results != results:
        return results
    body, (first, last, _, *carried) = passes.pruned(loop.regions[0], checks=True), loop.operands
    turns, (least, most) = Turns(body), arith.span_of(body.args[0])
    is_heavy = most - least >= _FEW_TURNS and any(op.name == "tt.dot" for op in body.ops)
    if not (masks := list(masks_of(body, turns)) if is_heavy else []):
        return results
    ops.current().ops.pop()
    tests = [(functools.partial(_passes, body, mask), mask.trend) for mask in masks]
    start, stop = _bounds(tests, first, last)
    for low, high, known in ((first, start, []), (start, stop, masks), (stop, last, [])):
        if low is not high:
            fixed = {mask.value: constant(mask.passes, BOOL, mask.value.shape) for mask in known}
            carried = _copy(body, low, high, carried, {}, fixed)
    return carried


def _passes(body: Block, mask: Mask, turn: Value) -> Value:
    return mask.test(lambda scalar: _at(body, scalar, turn))


def _behind(body: Block, value: Value) -> list[Op]:
    return passes.pruned(Block([], [op for op in body.ops if op.pure], [value]), checks=False).ops


def _at(body: Block, value: Value, turn: Value) -> Value:
    """What a value of the loop's body is in `turn`. The masks of its loads were folded for the turns that it makes."""
    names = {body.args[0]: arith.clamp(turn, *arith.span_of(body.args[0]))}
    for op in _behind(body, value):
        ops.copy(op, names)
    return names.get(value, value)


def _copy(
    body: Block,
    start: Value,
    stop: Value,
    carried: Values,
    arms: Mapping[Op, int],
    fixed: Mapping[Value, Value],
) -> list[Value]:
    """Loop over some of the turns. Each branch in `arms` takes that arm, and each value in `fixed` is that one."""

    def turn(counter: Value, values: Values) -> Values:
        names = dict(zip(body.args, [counter, *values]))
        for op in body.ops:
            for each in op.regions[arms[op]].ops if op in arms else [op]:
                ops.copy(each, names)
            if op in arms:
                names.update(zip(op.results, [names.get(v, v) for v in op.regions[arms[op]].yields]))
            names.update((result, fixed[result]) for result in op.results if result in fixed)
        return [names.get(value, value) for value in body.yields]

    low, high = arith.span_of(body.args[0])
    start, stop = arith.maximum(start, low), arith.minimum(stop, high + 1)
    return control.loop(start, stop, carried, turn)


@dataclass(frozen=True)
class _Branch:
    op: Op
    busy: int  # which of its regions does the work
    followers: tuple[
        Op, ...
    ] = ()  # later branches, which stay, and which only turns that take this one can take


def _is_idle(block: Block) -> bool:
    return all(op.pure for op in block.ops)


def _follows(op: Op, idle: int, leader: _Branch) -> bool:
    """Whether a branch with no product has the leader's test among its own."""
    test = op.operands[0].op
    is_implied = test is not None and test.name == "arith.andi" and leader.op.operands[0] in test.operands
    return (
        is_implied
        and (idle, leader.busy) == (1, 0)
        and all(each.name != "tt.dot" for each in walk(op.regions[0]))
    )


class _Guarded:
    """A loop in which only some branches have any effect."""

    def __init__(self, loop: Op, body: Block, branches: Sequence[_Branch]) -> None:
        self.loop, self.body, self.branches, self.turns = loop, body, branches, Turns(body)

    @staticmethod
    def of(loop: Op) -> "_Guarded | None":
        body, branches = passes.pruned(loop.regions[0], checks=True), list[_Branch]()
        state, turns = list(body.args[1:]), Turns(body)
        outdated, read_early = set[Value](), False
        for op in body.ops:
            if op.pure or op.name == passes.CHECK:
                read_early |= not turns.stateful.isdisjoint(op.results)
                continue
            idle = next((n for n in (1, 0) if op.name == "scf.if" and _is_idle(op.regions[n])), None)
            if (
                idle is None
                or op.operands[0] in turns.stateful
                or not set(op.regions[idle].yields) <= set(state)
            ):
                return None
            inner = [op, *walk(op.regions[1 - idle])]
            read_early |= any(not outdated.isdisjoint(each.operands) for each in inner)
            read_early |= any(not outdated.isdisjoint(r.yields) for each in inner for r in each.regions)
            newer = dict(zip(op.regions[idle].yields, op.results))
            if len(newer) < len(op.results):
                return None
            outdated.update(newer)
            state = [newer.get(value, value) for value in state]
            if len(branches) == 1 and _follows(op, idle, branches[0]):
                branches[0] = replace(branches[0], followers=(*branches[0].followers, op))
            else:
                branches.append(_Branch(op, 1 - idle))
        # Several branches run one at a time, so each must take what it reads after those before it have run.
        if not branches or state != body.yields or ((read_early or branches[0].followers) and branches[1:]):
            return None
        tests = (op for branch in branches for op in _behind(body, branch.op.operands[0]))
        return None if any(op.results[0].shape for op in tests) else _Guarded(loop, body, branches)

    def _test(self, value: Value, holds: bool = True) -> Test:
        """`value`, or its negation, as a function of the turn."""
        at = functools.partial(_at, self.body, value)
        return at if holds else lambda turn: arith.negated(at(turn))

    def _factors(self, value: Value, holds: bool) -> Iterator[tuple[Test, int | None]]:
        """Tests that all pass exactly where `value` is `holds`, each with its trend."""
        op = value.op if value in self.turns.moving else None
        name, operands = (op.name, op.operands) if op else ("", [])
        if name == ("arith.andi" if holds else "arith.ori"):
            for operand in operands:
                yield from self._factors(operand, holds)
        elif name == "arith.xori" and number_of(operands[1]):
            yield from self._factors(operands[0], not holds)
        elif op and op.attrs.get("test") == ("eq" if holds else "ne") and operands[0].dtype.kind == "i":
            a, b = map(self._test, operands)
            for relation, signs in (("ge", [1, -1]), ("le", [-1, 1])):
                test = lambda turn, relation=relation: arith.compare(relation, a(turn), b(turn))
                yield test, self.turns.joint(operands, signs)
        else:
            yield self._test(value, holds), self.turns.joint([value], [1 if holds else -1])

    def emit(self) -> Values:
        first, last, _, *carried = self.loop.operands
        tests = [list(self._factors(b.op.operands[0], b.busy == 0)) for b in self.branches]
        starts, stops = zip(*(_bounds(own, first, last) for own in tests))
        start, stop = functools.reduce(arith.minimum, starts), functools.reduce(arith.maximum, stops)
        if len(tests) == 1 and all(trend is not None for _, trend in tests[0]):
            return self._run(self.branches[0], start, stop, carried)
        if any(op.name == "tt.dot" for op in walk(self.body)):
            return self._in_runs(start, stop, carried)
        return self._run(None, start, stop, carried)

    def _run(self, taken: _Branch | None, start: Value, stop: Value, carried: Values) -> Values:
        """Loop over turns that take this branch alone. With none, the branches stay."""
        arms = {b.op: b.busy if b is taken else 1 - b.busy for b in self.branches if taken}
        return _copy(self.body, start, stop, carried, arms, {})

    def _in_runs(self, start: Value, stop: Value, carried: Values) -> Values:
        tests = [self._test(branch.op.operands[0], branch.busy == 0) for branch in self.branches]

        def none_of(tests: Sequence[Test], turn: Value) -> Value:
            return arith.all_of(*(arith.negated(test(turn)) for test in tests))

        def skipped(turn: Value, goes_on: Test) -> Value:
            """The first turn from this one that fails the test, or `stop`."""
            tested = lambda turn: [turn, arith.both(arith.compare("lt", turn, stop), goes_on(turn))]
            return control.loop_while(tested(turn), lambda turns: tested(arith.add(turns[0], 1)))[0]

        def next_busy(turn: Value, values: Values) -> Values:
            turn = skipped(turn, functools.partial(none_of, tests))
            return [turn, *values, arith.compare("lt", turn, stop)]

        def runs(state: Values) -> Values:
            turn, values = state[0], state[1:]
            for n, branch in enumerate(self.branches):

                def is_next(later: Value, n: int = n, turn: Value = turn) -> Value:
                    between = arith.both(
                        none_of(tests[n + 1 :], arith.sub(later, 1)), none_of(tests[:n], later)
                    )
                    return arith.both(
                        tests[n](later), arith.binary("or", arith.compare("eq", later, turn), between)
                    )

                end = skipped(turn, is_next)
                turn, values = arith.maximum(turn, arith.sub(end, 1)), self._run(branch, turn, end, values)
            return next_busy(arith.add(turn, 1), values)

        return control.loop_while(next_busy(start, carried), runs)[1:]


def _bounds(tests: Sequence[tuple[Test, int | None]], start: Value, stop: Value) -> tuple[Value, Value]:
    """Narrow a range of turns to those that pass each test that has a trend. An empty range stays empty."""
    for test, trend in tests:
        if trend == 1:
            start = _first_with(True, test, start, stop)
    for test, trend in tests:
        if trend in (0, -1):
            stop = _first_with(False, test, start, stop) if trend else arith.select(test(start), stop, start)
    return start, stop


def _first_with(outcome: bool, test: Test, start: Value, stop: Value) -> Value:
    """Bisect for the first turn at which a test has an outcome that it then keeps. `stop` if there is none.

    Where the range is empty, that is `start`.
    """

    least, most = arith.span_of(start)[0], arith.span_of(stop)[1]

    def halve(_: Value, ends: Values) -> Values:
        low, high = ends
        middle = arith.add(low, arith.binary("shift_right_arithmetic", arith.sub(high, low), 1))
        is_met = test(middle) if outcome else arith.negated(test(middle))
        is_past = arith.binary("or", arith.compare("ge", low, high), is_met)
        return [arith.select(is_past, low, arith.add(middle, 1)), arith.select(is_past, middle, high)]

    found = control.loop(0, max(most - least, 0).bit_length(), [start, stop], halve)[0]
    if found is not start:
        found.span = least, max(most, arith.span_of(start)[1])
    return found
