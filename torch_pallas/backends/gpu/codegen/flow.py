"""Branches, loops, scopes and calls."""

from collections.abc import Callable, Sequence
from typing import Any

from torch_pallas._private import gpu, jaxprs
from torch_pallas._private.jaxprs import Equation
from torch_pallas.backends.gpu.codegen import accesses, arrays, memory, refs, shapes, tiles
from torch_pallas.backends.gpu.codegen.arrays import Array
from torch_pallas.backends.gpu.codegen.refs import Ref, Register
from torch_pallas.backends.gpu.codegen.unit import Rule, unit
from torch_pallas.backends.gpu.ttir import arith, casts, control, tensors
from torch_pallas.backends.gpu.ttir.control import Values
from torch_pallas.backends.gpu.ttir.ops import Value
from torch_pallas.ir import loops
from torch_pallas.ir.interpret import CALLS
from torch_pallas.ir.usage import uses_of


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
            arrays.loaded(at) if at else arrays.held(shape, next(waiting)) for shape, at in pairs
        ]
        for register in self._registers:
            register.array = arrays.held(register.array.shape, next(waiting))
        return self._unpacked


def _changed_registers(eqn: Equation, args: Sequence[Any]) -> list[Register]:
    values = {atom: arg for atom, arg in zip(eqn.invars, args) if isinstance(arg, Ref)}
    found = [
        ref.storage
        for inner, operands in jaxprs.bindings(eqn)
        for var, atom in operands.items()
        if not jaxprs.is_literal(atom) and (ref := values.get(atom)) and isinstance(ref.storage, Register)
        if any(use.primitive.name != "get" for use in uses_of(inner, var))
    ]
    return list(dict.fromkeys(found))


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
    return carried.unpack(control.loop(start, stop, carried.pack(values), step))


def _scan(eqn: Equation, *args: Any) -> list[Array]:
    (fixed, count), length = jaxprs.scan_counts(eqn), int(eqn.params["length"])
    starts, sequences, counters = args[fixed : fixed + count], args[fixed + count :], loops.scan_counters(eqn)
    if sequences or len(eqn.outvars) > count:
        unit().note("made a scan a loop over rows", "Triton's loops take no stacked inputs or outputs")
    stacks = [
        memory.allocate(tuple(var.aval.shape), arrays.dtype_of(var.aval)) for var in eqn.outvars[count:]
    ]
    rows = [var.aval for var in jaxprs.opened(eqn.params["jaxpr"]).invars[fixed + count :]]

    def with_counters(turn: Value | int, others: Sequence[Array]) -> list[Array]:
        waiting = iter(others)
        advanced = lambda a: arith.add(
            a.scalar, casts.convert(turn, a.dtype) if isinstance(turn, Value) else turn
        )
        return [
            arrays.held((), advanced(a)) if i in counters else next(waiting) for i, a in enumerate(starts)
        ]

    def step(turn: Value, values: list[Array]) -> list[Array]:
        row = arith.sub(length - 1, turn) if eqn.params["reverse"] else turn
        taken = [shapes.moved(like, xs, lambda window: [row, *window]) for like, xs in zip(rows, sequences)]
        results = unit().run(eqn.params["jaxpr"], [*args[:fixed], *with_counters(turn, values), *taken])
        for stack, y in zip(stacks, results[count:]):
            tiles.each_window(y.shape, lambda window, to=stack, y=y: to.store([row, *window], y.at(window)))  # type: ignore[misc]
        return [result for i, result in enumerate(results[:count]) if i not in counters]

    others = [start for i, start in enumerate(starts) if i not in counters]
    ends = counted_loop(0, length, others, _changed_registers(eqn, args), step)
    return [*with_counters(length, ends), *map(arrays.loaded, stacks)]


def _while(eqn: Equation, *args: Any) -> list[Array]:
    tests, steps = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    starts, registers = args[tests + steps :], _changed_registers(eqn, args)
    advance = lambda values: unit().run(eqn.params["body_jaxpr"], [*args[tests : tests + steps], *values])
    counted = loops.while_counter(eqn)
    if counted is None:
        carried = Carried(starts, registers)

        def tested(values: Sequence[Array]) -> Values:
            goes_on = unit().run(eqn.params["cond_jaxpr"], [*args[:tests], *values])[0].scalar
            return [*carried.pack(values), goes_on]

        turn = lambda packed: tested(advance(carried.unpack(packed)))
        return carried.unpack(control.loop_while(tested(starts), turn))
    position, bound = counted
    first = starts[position].scalar
    stop = (
        args[eqn.invars.index(bound)].scalar
        if not jaxprs.is_literal(bound)
        else tensors.constant(bound.val, first.dtype)
    )
    insert = lambda counter, values: [*values[:position], arrays.held((), counter), *values[position:]]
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


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        CALLS, lambda eqn, *args: unit().run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], args)
    ),
    **dict.fromkeys(("new_ref", "mutable_array", "empty_ref"), _new_ref),
    "freeze": lambda eqn, ref: accesses.read(ref),
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "run_scoped": _run_scoped,
}
