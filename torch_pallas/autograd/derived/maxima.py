"""Find a running maximum that only keeps exponentials in range, as in an online softmax.

An abstract interpreter gives each value a `Law` (`body/shifts.py`): how it changes if each version of the maximum
is shifted. If no output changes, the backward may use the final maximum in place of every version.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from torch_pallas.autograd.body.nodes import (
    WRITES,
    Block,
    Op,
    Ref,
    Span,
    SsaValue,
    refs_in,
    walk,
    window_shape,
    written_outside,
)
from torch_pallas.autograd.body.shifts import ONE, Fact, Law, NoLaw, fact_of, joined, moved
from torch_pallas.autograd.derived.primal import Primal
from torch_pallas.ir.grid.per_step import ALWAYS, PerStep
from torch_pallas.ir.grid.visits import visits

State = dict[SsaValue, Fact]  # of refs, and of the results of a loop or a branch
_LATEST = SsaValue((), None)  # in a state, the newest version of the maximum
_MOST_ROUNDS = 4  # of the fixed-point iteration over a loop


@dataclass
class Maximum:
    """A candidate. `home` is the ref or the loop carry that holds it, or the result of a `reduce_max`."""

    primal: Primal
    home: SsaValue
    dims: tuple[int, ...]  # of `home`, along which it may differ
    laws: dict[SsaValue, Law] = field(default_factory=dict)  # of the values and refs that change with it
    # Each `max`, and the value that it compares the maximum with.
    updates: dict[Op, SsaValue] = field(default_factory=dict)
    finals: frozenset[SsaValue] = frozenset()  # read after the last update; any use is allowed
    exits: dict[SsaValue, Law] = field(default_factory=dict)  # the finals through which it gets a gradient
    is_cut: bool = False  # whether `stop_gradient` lies between two versions
    _facts: dict[SsaValue, Fact] = field(default_factory=dict)
    _steps: PerStep = ALWAYS  # that are being followed
    _may_start: bool = True

    @property
    def is_carried(self) -> bool:
        """Whether it passes from one step of the grid to the next."""
        return self.home in self._carried

    @functools.cached_property
    def _carried(self) -> list[Ref]:
        primal = self.primal
        moving = {axis for axis in primal.independent if primal.grid[axis] > 1}
        still = [
            ref
            for ref in primal.kernel.outputs
            if primal.tilings[ref].is_regular and primal.tilings[ref].axes == moving
            if ref not in primal.kernel.aliases
        ]
        return [*primal.kernel.scratch, *still] if primal.carried else []

    @functools.cached_property
    def _holders(self) -> set[Ref]:
        """The refs that are allowed to hold a value that depends on the maximum."""
        return {*refs_in(self.primal.kernel.ops, "alloc"), *(self._carried if self.is_carried else ())}

    @functools.cached_property
    def _makers(self) -> dict[SsaValue, Op]:
        return {out: op for op in walk(self.primal.kernel.ops) for out in op.outs}

    @functools.cached_property
    def _firsts(self) -> set[SsaValue]:
        """The values that are stored to `home`, or that initialise it as a loop's carry."""
        ops = list(walk(self.primal.kernel.ops))
        starts = (
            pair for op in ops if op.kind == "loop" for pair in zip(op.blocks[0].params[1:], op.ins[1:])
        )
        return {op.ins[0] for op in ops if op.kind == "store" and op.ref is self.home} | {
            start for carry, start in starts if carry is self.home
        }

    def follow(self) -> None:
        """Interpret the first, middle and last steps. Raise `NoLaw` if an output may depend on the maximum."""
        primal, state = self.primal, State()
        first, last = primal.kernel.route.ends(primal.carried if self.is_carried else ())
        state = self._step(state, first)
        if self.is_carried:
            self._may_start, middle = False, ~first & ~last
            for _ in range(_MOST_ROUNDS):
                before, state = state, _joined([state, self._step(state, middle)]) if middle.any() else state
                if state == before:
                    break
            else:
                raise NoLaw
            state = self._step(state, last)
        if any(isinstance(state.get(ref), Law) for ref in primal.kernel.outputs):
            raise NoLaw

    def _step(self, state: State, steps: PerStep) -> State:
        state, self._steps = dict(state), steps
        self._run(Block((), list(self.primal.kernel.ops)), state)
        newest = _version(state.get(_LATEST))
        if isinstance(self.home, Ref) and (newest is None or _version(state.get(self.home)) != newest):
            raise NoLaw
        return _renamed({key: state.get(key) for key in (_LATEST, *self._carried)}, "step")

    def __getitem__(self, value: SsaValue) -> Fact:
        if value.literal is not None:
            return None if value.dtype.kind == "c" else float(value.literal)
        return self._facts.get(value)

    def _note(self, value: SsaValue, fact: Fact) -> None:
        self._facts[value] = fact
        if isinstance(fact, Law):
            self.laws[value] = fact

    def _run(self, block: Block, state: State) -> list[Fact]:
        for op in block.ops:
            if op.kind == "cond":
                self._branch(op, state)
            elif op.kind == "loop":
                self._loop(op, state)
            elif op.kind in WRITES:
                self._write(op, state)
            elif op.kind == "load":
                self._give(op.outs[0], _part(op, state.get(op.ref)), state)
            elif op.kind == "pure":
                self._compute(op, state)
            elif op.kind == "alloc":
                state[op.ref] = None
            elif any(not self.laws.keys().isdisjoint([inner.ref, *inner.operands]) for inner in walk([op])):
                raise NoLaw
        return [self[value] for value in block.results]

    def _start(self, initial: Fact, state: State) -> Law:
        if not self._may_start or not isinstance(initial, float) or state.get(_LATEST):
            raise NoLaw
        state[_LATEST] = law = Law(False, {"start": ONE}, self.dims, bare=True)
        return replace(law, detached=None)

    def _compute(self, op: Op, state: State) -> None:
        facts = [self[value] for value in op.ins]
        if op.primitive == "max" and op.outs[0] in self._firsts and not state.get(_LATEST):
            facts[0] = self._start(facts[0], state)
        for old, new, other in zip(facts, facts[::-1], op.ins[::-1]) if op.primitive == "max" else ():
            if isinstance(old, Law) and old.version and old.version == _version(state.get(_LATEST)):
                if isinstance(new, Law) or not self._varying(other) <= set(old.dims):
                    raise NoLaw
                self.updates[op], law = other, replace(old, rates={op: ONE}, detached=False)
                self.is_cut |= bool(old.detached)
                state[_LATEST] = replace(law, dims=self.dims)
                self._note(op.outs[0], law)
                return
        fact = Law(False, {op: ONE}, self.dims) if self.home in op.outs else fact_of(op, facts)
        for out in op.outs:
            self._note(out, fact)

    def _varying(self, value: SsaValue) -> set[int]:
        maker = self._makers.get(value)
        if maker is not None and maker.primitive == "broadcast_in_dim":
            return {maker.eqn.params["broadcast_dimensions"][dim] for dim in self._varying(maker.ins[0])}
        return {dim for dim, size in enumerate(value.shape) if size > 1}

    def _write(self, op: Op, state: State) -> None:
        fact, old = self[op.ins[0]], state.get(op.ref)
        if op.ref is self.home and not isinstance(fact, Law):
            fact = self._start(fact, state)
        elif isinstance(fact, Law):
            places = [dim for dim, index in enumerate(op.window) if isinstance(index, Span)]
            if op.ref not in self._holders or not _is_box(op):
                raise NoLaw
            fact = moved(fact, op.ins[0].shape, op.ref.shape, dict(enumerate(places)))
        fills = _is_box(op) and all(
            index.size == size if isinstance(index, Span) else size == 1
            for index, size in zip(op.window, op.ref.shape)
        )
        if op.kind == "add" or not fills:
            fact = joined(old, fact)
            if isinstance(fact, Law) and not fact.scales:
                raise NoLaw
            fact = replace(fact, bare=False) if isinstance(fact, Law) else fact if fact == 0 else None
        state[op.ref] = fact
        if isinstance(fact, Law):
            self.laws[op.ref] = fact

    def _branch(self, op: Op, state: State) -> None:
        steps, ends = self.primal.steps, []
        index, reached = steps[op.ins[0]], steps.may_run[op] & self._steps
        for number, block in enumerate(op.blocks):
            if index is None or (reached & index.equals(number)).any():
                own = dict(state)
                results = self._run(block, own)
                ends.append({**own, **dict(zip(op.outs, results))})
        if not ends:
            return
        ends = [{key: end.get(key) for key in (_LATEST, *op.outs, *written_outside(op))} for end in ends]
        if not isinstance(self.home, Ref) and not state.get(_LATEST):
            ends = [{**end, _LATEST: None} for end in ends]  # it begins and ends inside the branch
            if any(isinstance(fact, Law) for end in ends for fact in end.values()):
                raise NoLaw
        elif any(end[_LATEST] != ends[0][_LATEST] for end in ends):
            if not isinstance(self.home, Ref):
                raise NoLaw  # no single value would be the final maximum
            ends = [_renamed(end, op) for end in ends]
        self._leave(op, _joined(ends), state)

    def _loop(self, op: Op, state: State) -> None:
        (body,), carry = op.blocks, op.blocks[0].params[1:]
        starts = [
            self._start(self[v], state) if own is self.home and not isinstance(self[v], Law) else self[v]
            for own, v in zip(carry, op.ins[1:])
        ]
        head: State = {key: state.get(key) for key in (_LATEST, *written_outside(op))} | dict(
            zip(op.outs, starts)
        )
        raises = any(_version(fact) for key, fact in head.items() if key is not _LATEST)
        raises |= any(self.home in inner.outs for inner in walk(body.ops))  # anew in each iteration
        head = _renamed(head, body) if raises else head
        may_start, self._may_start = self._may_start, False
        for _ in range(_MOST_ROUNDS):
            for value, out in zip(carry, op.outs):
                self._note(value, head[out])
            own = {**state, **head}
            results = self._run(body, own)
            end = {key: own.get(key) for key in head} | dict(zip(op.outs, results))
            before, head = head, _joined([head, _renamed(end, body) if raises else end])
            if head == before:
                self._may_start = may_start
                return self._leave(op, _renamed(head, op) if raises else head, state)
        raise NoLaw

    def _leave(self, op: Op, end: State, state: State) -> None:
        results = [end.pop(out) for out in op.outs]
        state.update(end)
        for out, fact in zip(op.outs, results):
            self._give(out, fact, state)

    def _give(self, value: SsaValue, fact: Fact, state: State) -> None:
        self._note(value, fact)
        if value in self.finals and isinstance(fact, Law):
            if list(fact.rates) != [_version(state.get(_LATEST))]:
                raise NoLaw
            self._facts[value] = None
            if not fact.detached:
                self.exits[value] = fact


class Order:
    """Tells which operations run only after the last update of a maximum."""

    def __init__(self, maximum: Maximum) -> None:
        self.maximum, ops = maximum, maximum.primal.kernel.ops
        frame = list(walk(ops, into_loops=False))
        self.outer = {inner: op for op in frame for inner in walk([op]) if op.kind != "cond" or inner is op}
        self.places = {op: place for place, op in enumerate(frame)}
        self.raising = {self.outer[op] for op in maximum.updates}

    def is_late(self, op: Op) -> bool:
        primal, op = self.maximum.primal, self.outer[op]
        if any(self.places[update] >= self.places[op] for update in self.raising):
            return False
        if not self.maximum.is_carried:
            return True
        runs = [primal.steps.may_run[each] for each in (op, *self.raising)]
        if (met := visits(primal.grid, (), runs)) is None:
            return False
        order = (*primal.independent, *primal.carried)
        length = np.prod([met.shape[a] for a in primal.carried])
        own, *raised = (
            np.broadcast_to(met.sparse(r), met.shape).transpose(order).reshape(-1, length) for r in runs
        )
        return not (np.logical_or.accumulate(own, 1)[:, :-1] & np.any(raised, 0)[:, 1:]).any()

    @property
    def last(self) -> Op:
        """The update, or the loop of updates, that comes last in a step."""
        return max(self.raising, key=self.places.__getitem__)

    @property
    def results(self) -> Sequence[SsaValue]:
        """The results of the last loop of updates, unless the maximum is carried on to a later grid step."""
        return self.last.outs if self.last.kind == "loop" and not self.maximum.is_carried else ()


def _with_free_epilogue(tried: Maximum) -> Maximum:
    """Repeat the proof, and this time allow any use of the values that are read after the last update."""
    order = Order(tried)
    loads = (op for op in walk(tried.primal.kernel.ops, into_loops=False) if op.kind == "load")
    late = [op.outs[0] for op in loads if op.ref in tried.laws and order.is_late(op)]
    maximum = Maximum(tried.primal, tried.home, tried.dims, finals=frozenset([*late, *order.results]))
    maximum.follow()
    # Ties are counted in the shape of the maximum itself.
    alike = (
        (len(op.outs[0].shape), maximum.laws[op.outs[0]].dims) == (len(tried.home.shape), tried.dims)
        for op in maximum.updates
    )
    if maximum.updates != tried.updates or not all(alike) or tried.home.dtype.itemsize > 4 or not tried.dims:
        raise NoLaw
    if maximum.exits and maximum.is_cut:
        raise NoLaw  # the gradient would reach only the last block
    return maximum


def maxima(primal: Primal) -> Iterator[Maximum]:
    """Yield each running maximum that the outputs depend on only through its final value, if at all."""
    ops = primal.kernel.ops
    if not {"max"} < {op.primitive for op in walk(ops)} & {"max", "exp", "exp2"}:
        return
    loops = (op for op in walk(ops, into_loops=False) if op.kind == "loop")
    refs = [*primal.kernel.scratch, *(op.ref for op in ops if op.kind == "alloc")]
    for home in (*refs, *(value for op in loops for value in op.blocks[0].params[1:])):
        rows = tuple(dim for dim, size in enumerate(home.shape) if size > 1)
        # Kernels often broadcast the maximum along the lanes, so the last dimension is first left out.
        for dims in dict.fromkeys([tuple(dim for dim in rows if dim < len(home.shape) - 1), rows]):
            if maximum := _followed(Maximum(primal, home, dims)):
                yield maximum
                break


def _followed(maximum: Maximum) -> Maximum | None:
    with contextlib.suppress(NoLaw):
        maximum.follow()
        return maximum if maximum.updates else None
    with contextlib.suppress(NoLaw):
        return _with_free_epilogue(maximum) if maximum.updates else None
    return None


def cancelling(primal: Primal) -> Iterator[SsaValue]:
    """Yield each `reduce_max` that no output depends on, as in a plain softmax. Its gradient sums to zero."""
    for op in (op for op in walk(primal.kernel.ops) if op.primitive == "reduce_max"):
        rows = tuple(dim for dim, size in enumerate(op.outs[0].shape) if size > 1)
        with contextlib.suppress(NoLaw):
            Maximum(primal, op.outs[0], rows).follow()
            yield op.outs[0]


def _version(fact: Fact) -> Hashable | None:
    return fact.version if isinstance(fact, Law) else None


def _is_box(op: Op) -> bool:
    return op.mask is None and not op.gathers and not op.counts


def _part(load: Op, fact: Fact) -> Fact:
    if not isinstance(fact, Law):
        return fact if _is_box(load) else None
    if not _is_box(load):
        raise NoLaw
    dims = [dim for dim, index in enumerate(load.window) if isinstance(index, Span)]
    return moved(fact, load.ref.shape, window_shape(load.window), {dim: n for n, dim in enumerate(dims)})


def _renamed(state: State, name: Hashable) -> State:
    """Where control flow joins, give each path's newest version the same `name`. An older version raises `NoLaw`."""
    latest = _version(state[_LATEST])

    def renamed(fact: Fact) -> Fact:
        if isinstance(fact, Law) and list(fact.rates) != [latest]:
            raise NoLaw
        return replace(fact, rates={name: fact.rates[latest]}) if isinstance(fact, Law) else fact

    return {key: renamed(fact) for key, fact in state.items()}


def _joined(states: Sequence[Mapping[SsaValue, Fact]]) -> State:
    return {key: functools.reduce(joined, [state[key] for state in states]) for key in states[0]}
