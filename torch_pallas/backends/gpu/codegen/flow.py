"""Branches, loops, scopes and calls."""

from collections.abc import Callable, Sequence
from typing import Any

from torch_pallas._private import gpu, jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.backends.gpu.codegen import accesses, arrays, memory, refs, shapes, tiles
from torch_pallas.backends.gpu.codegen.arrays import Array
from torch_pallas.backends.gpu.codegen.refs import Ref, Register
from torch_pallas.backends.gpu.codegen.unit import Emitter, unit
from torch_pallas.backends.gpu.ttir import arith, casts, control, guards, tensors
from torch_pallas.backends.gpu.ttir.control import Values
from torch_pallas.backends.gpu.ttir.ops import Value
from torch_pallas.ir.effects import written_by
from torch_pallas.ir.regions import CALLS, Loop, callee


class Carried:
    """Takes arrays and register refs into and out of a region. Arrays that do not fit go through memory."""

    def __init__(self, likes: Sequence[Any], registers: Sequence[Register]) -> None:
        self._shapes, self._registers = [tuple(like.shape) for like in likes], registers
        self._memories = [
            None if tiles.fits(a.shape) else memory.allocate(tuple(a.shape), arrays.dtype_of(a))
            for a in likes
        ]
        self._unpacked: list[Array] = []

    def pack(self, values: Sequence[Array]) -> list[Value]:
        kept = [
            *(v for v, place in zip(values, self._memories) if place is None),
            *(r.array for r in self._registers),
        ]
        moved = [(place, value) for place, value in zip(self._memories, values) if place is not None]
        if self._unpacked:  # The new values may read the memory that they are about to replace.
            same = {id(place): old for place, old in zip(self._memories, self._unpacked)}
            moved = [(place, arrays.spilled(value)) for place, value in moved if value is not same[id(place)]]
        for place, value in moved:
            arrays.write(place, value)
        return [array.full_tensor for array in kept]

    def unpack(self, values: Values) -> list[Array]:
        waiting = iter(values)
        pairs = zip(self._shapes, self._memories)
        self._unpacked = [
            arrays.loaded(at) if at else arrays.in_registers(shape, next(waiting)) for shape, at in pairs
        ]
        for register in self._registers:
            register.array = arrays.in_registers(register.array.shape, next(waiting))
        return self._unpacked


def _changed_registers(eqn: Equation, args: Sequence[Any]) -> list[Register]:
    written = written_by([eqn])
    changed = (arg for atom, arg in zip(eqn.invars, args) if isinstance(arg, Ref) and atom in written)
    return list(dict.fromkeys(ref.storage for ref in changed if isinstance(ref.storage, Register)))


def _cond(eqn: Equation, index: Array, *args: Any) -> list[Array]:
    if (branch := gpu.platform_branch(eqn, unit().target.platform)) is not None:
        return unit().run(branch, args)
    branches = eqn.params["branches"]
    low, high = (min(max(end, 0), len(branches) - 1) for end in arith.span_of(index.scalar))
    if low == high:
        return unit().run(branches[low], args)
    registers = _changed_registers(eqn, (index, *args))
    carried, before = Carried([var.aval for var in eqn.outvars], registers), [r.array for r in registers]

    def arm(number: int) -> Values:
        for register, array in zip(registers, before):
            register.array = array
        return carried.pack(unit().run(branches[number], args))

    def from_arm(number: int) -> Values:
        if number == low:
            return arm(number)
        return control.branch(
            arith.compare("ge", index.scalar, number), lambda: arm(number), lambda: from_arm(number - 1)
        )

    return carried.unpack(from_arm(high))


def counted_loop(
    start: Value | int,
    stop: Value | int,
    values: Sequence[Array],
    registers: Sequence[Register],
    body: Callable[[Value, list[Array]], Sequence[Array]],
) -> list[Array]:
    carried = Carried(values, registers)
    step = lambda counter, packed: carried.pack(body(counter, carried.unpack(packed)))
    return carried.unpack(guards.loop(start, stop, carried.pack(values), step, unit().room.splits_loops))


def _scan(eqn: Equation, *args: Any) -> list[Array]:
    loop = Loop(eqn)
    _, fixed, starts, sequences = loop.split(args)
    count, length, counters = loop.carried, int(loop.length or 0), loop.counters
    if sequences or len(eqn.outvars) > count:
        unit().note("made a scan a loop over rows", "Triton's loops take no stacked inputs or outputs")
    stacks = [
        memory.allocate(tuple(var.aval.shape), arrays.dtype_of(var.aval)) for var in eqn.outvars[count:]
    ]
    rows = [var.aval for var in loop.body.rows]

    def with_counters(turn: Value | int, others: Sequence[Array]) -> list[Array]:
        waiting = iter(others)
        advanced = lambda a: arith.add(
            a.scalar, casts.convert(turn, a.dtype) if isinstance(turn, Value) else turn
        )
        return [
            arrays.in_registers((), advanced(a)) if i in counters else next(waiting)
            for i, a in enumerate(starts)
        ]

    def step(turn: Value, values: list[Array]) -> list[Array]:
        row = arith.sub(length - 1, turn) if loop.reverse else turn
        taken = [shapes.moved(like, xs, lambda window: [row, *window]) for like, xs in zip(rows, sequences)]
        results = unit().run(loop.body.jaxpr, [*fixed, *with_counters(turn, values), *taken])
        for stack, y in zip(stacks, results[count:]):
            tiles.each_window(y.shape, lambda window, to=stack, y=y: to.store([row, *window], y.at(window)))  # type: ignore[misc]
        return [result for i, result in enumerate(results[:count]) if i not in counters]

    others = [start for i, start in enumerate(starts) if i not in counters]
    ends = counted_loop(0, length, others, _changed_registers(eqn, args), step)
    return [*with_counters(length, ends), *map(arrays.loaded, stacks)]


def _while(eqn: Equation, *args: Any) -> list[Array]:
    loop, registers = Loop(eqn), _changed_registers(eqn, args)
    constants, fixed, starts, _ = loop.split(args)
    advance = lambda values: unit().run(loop.body.jaxpr, [*fixed, *values])
    if loop.bound is None:
        carried = Carried(starts, registers)

        def tested(values: Sequence[Array]) -> Values:
            goes_on = unit().run(loop.test.jaxpr, [*constants, *values])[0].scalar
            return [*carried.pack(values), goes_on]

        turn = lambda packed: tested(advance(carried.unpack(packed)))
        return carried.unpack(control.loop_while(tested(starts), turn))
    position, bound = loop.bound
    first = starts[position].scalar
    stop = (
        args[eqn.invars.index(bound)].scalar
        if not jaxprs.is_literal(bound)
        else tensors.constant(bound.val, first.dtype)
    )
    insert = lambda counter, values: [
        *values[:position],
        arrays.in_registers((), counter),
        *values[position:],
    ]
    without = lambda values: [*values[:position], *values[position + 1 :]]
    step = lambda counter, values: without(advance(insert(counter, values)))
    return insert(arith.maximum(first, stop), counted_loop(first, stop, without(starts), registers, step))


def _run_scoped(eqn: Equation, *args: Any) -> list[Array]:
    inner = jaxprs.opened(eqn.params["jaxpr"])
    allocated = [*inner.constvars, *inner.invars][len(args) :]
    return unit().run(inner, [*args, *(refs.scratch_ref("a scoped buffer", inner, var) for var in allocated)])


def _new_ref(eqn: Equation, *start: Array) -> Ref:
    aval = eqn.outvars[0].aval
    ref = Ref(
        "a ref made in the kernel", tuple(aval.shape), aval.dtype, memory.allocate(aval.shape, aval.dtype)
    )
    for value in start:
        accesses.write(ref, value)
    return ref


RULES: dict[str, Emitter] = {
    **dict.fromkeys(CALLS, lambda eqn, *args: unit().run(callee(eqn), args)),
    **dict.fromkeys(("new_ref", "mutable_array", "empty_ref"), _new_ref),
    "freeze": lambda eqn, ref: accesses.read(ref),
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "run_scoped": _run_scoped,
}
