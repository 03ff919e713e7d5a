"""Translate a jaxpr, equation by equation, with its branches and loops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_pallas._private import jaxprs, kernels, refs
from torch_pallas._private.types import Atom, Equation, Jaxpr, Var
from torch_pallas.backends.cpu.codegen import (
    accesses,
    arrays,
    dots,
    elementwise,
    fusion,
    gathers,
    memory,
    moves,
    numbers,
    reductions,
)
from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.arrays import Array, Deferred, Stored
from torch_pallas.backends.cpu.codegen.indices import Index, loop
from torch_pallas.backends.cpu.codegen.instructions import NotNative, Reg
from torch_pallas.backends.cpu.codegen.workspace import Buffer
from torch_pallas.ir.effects import written_by
from torch_pallas.ir.liveness import live_equations
from torch_pallas.ir.regions import Loop
from torch_pallas.ir.window import covers

_RULES: dict[str, Callable[..., Any]] = {
    name: rule
    for family in (accesses, dots, elementwise, gathers, moves, reductions)
    for name, rule in family.RULES.items()
}


def constant(value: Any, aval: Any) -> Array:
    _require_type(aval)
    if not aval.shape:
        return arrays.uniform((), aval.dtype, numbers.literal(value, aval.dtype))
    return Stored(memory.table(np.asarray(value, aval.dtype)), aval.shape, aval.dtype)


def _require_type(aval: Any) -> None:
    if not numbers.has_type(getattr(aval, "dtype", None)) or 0 in aval.shape:
        raise NotNative(f"it has a value of the type {aval.str_short()}")


def allocate(aval: Any, *, blank: bool) -> Any:
    """Return memory for a ref. A semaphore needs none, since a copy is done where it starts."""
    if kernels.is_semaphore(aval.dtype):
        return arrays.temporary((), np.int32)
    _require_type(aval)
    made = arrays.temporary(aval.shape, aval.dtype)
    if blank:
        arrays.store(made, arrays.uniform(made.shape, made.dtype, numbers.blank(made.dtype)))
    return made


@dataclass(frozen=True)
class Step:
    """A grid step: its program ids and the grid's sizes."""

    ids: Sequence[Index]
    sizes: Sequence[Index]

    def run(self, jaxpr: Jaxpr, args: Sequence[Any], homes: Sequence[Stored] = ()) -> list[Array]:
        """Emit the jaxpr. If one of its first results must be stored, it goes straight to its buffer in `homes`."""
        inner, variables = jaxprs.opened(jaxpr), jaxprs.parameters(jaxpr)
        known = [] if len(args) == len(variables) else zip(jaxprs.constants(jaxpr), inner.constvars)
        env = dict(zip(variables, [*(constant(value, var.aval) for value, var in known), *args], strict=True))
        return _Frame(self, jaxpr, env, {id(atom): home for atom, home in zip(inner.outvars, homes)}).run()


class _Frame:
    def __init__(self, step: Step, jaxpr: Jaxpr, env: dict[Var, Any], homes: Mapping[int, Stored]) -> None:
        self.step, self.env, self.homes = step, env, homes
        self.eqns, self.results = live_equations(jaxpr), jaxprs.opened(jaxpr).outvars
        self.uses = fusion.uses_in(self.eqns, self.results)  # those that are still to come
        self.stored = fusion.worth_storing(self.eqns, self.results)

    def run(self) -> list[Array]:
        for eqn in self.eqns:
            try:
                self._translate(eqn)
            except NotNative as error:
                error.location = error.location or jaxprs.location_of(eqn)
                raise
        return [self._read(atom) for atom in self.results]

    def _read(self, atom: Atom) -> Any:
        return constant(atom.val, atom.aval) if jaxprs.is_literal(atom) else self.env[atom]

    def _before_writing(self, buffers: Sequence[Buffer]) -> None:
        """Emit the pending loads from these buffers. Loads are lazy, and must not move past a store."""
        for var, value in self.env.items() if buffers else ():
            if self.uses[var] and not refs.is_ref(var.aval) and value.is_in(buffers):
                self.env[var] = arrays.copied(value)

    def _translate(self, eqn: Equation) -> None:
        name, operands = eqn.primitive.name, jaxprs.variables(eqn.invars)
        for var in eqn.outvars:
            _require_type(var.aval)
        if name in _CONTROL:  # its operands must stay as they are while it runs
            self._before_writing([self.env[var].buffer for var in written_by([eqn])])
        self.uses.subtract(operands)
        if name not in _CONTROL:
            self._before_writing([self.env[var].buffer for var in written_by([eqn])])
        for var in operands:
            if name in _CONTROL:
                self.env[var] = arrays.cheap(self.env[var])
            elif name not in elementwise.NAMES and not (name == "swap" and var is eqn.invars[1]):
                self.env[var] = arrays.readable(self.env[var])
        args = [self._read(atom) for atom in eqn.invars]
        if name in accesses.WRITES:
            results = [accesses.WRITES[name](eqn, args, any(self.uses[var] for var in eqn.outvars))]
        elif name in _RULES:
            results = (
                _RULES[name](eqn, *args) if eqn.primitive.multiple_results else [_RULES[name](eqn, *args)]
            )
        else:
            results = {**_CONTROL, **_GRID}[name](self.step, eqn, *args)
        for var in operands:
            if not self.uses[var]:
                self.env.pop(var, None)
        for var, value in zip(eqn.outvars, results):
            if self.uses[var]:
                self.env[var] = self._kept(var, value)

    def _kept(self, var: Var, value: Array) -> Array:
        if not value.shape:
            return arrays.settled(value)
        if var not in self.stored and not (isinstance(value, Deferred) and self.uses[var] > 1):
            return value
        if (home := self.homes.get(id(var))) is None:
            return arrays.stored(value)
        self._before_writing([home.buffer])
        arrays.store(home, value)
        return home


def _assign(homes: Sequence[Stored], values: Sequence[Array]) -> None:
    """Store all the values as if at once."""
    left = list(values)
    for n, home in enumerate(homes):
        if left[n] is not home:
            left[n + 1 :] = [arrays.copied(x) if x.is_in([home.buffer]) else x for x in left[n + 1 :]]
            arrays.store(home, left[n])


def _cond(step: Step, eqn: Equation, which: Array, *operands: Any) -> Sequence[Array]:
    branches = eqn.params["branches"]
    chosen = ir.intrinsic("umin", which.index_at(()).reg, len(branches) - 1)
    results = [arrays.temporary(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
    for number, branch in enumerate(branches):
        with ir.when(ir.compare("eq", chosen, number)):
            _assign(results, step.run(branch, operands, results))
    return results


def _scan(step: Step, eqn: Equation, *args: Any) -> Sequence[Array]:
    scan = Loop(eqn)
    (_, fixed, start, rows), length = scan.split(args), scan.length or 0
    carry = [arrays.copied(x) for x in start]
    stacks = [arrays.temporary(var.aval.shape, var.aval.dtype) for var in eqn.outvars[len(carry) :]]
    with loop(length) as turn:
        at = turn * -1 + (length - 1) if scan.reverse else turn
        given = map(arrays.settled, [*carry, *(moves.row_of(x, at) for x in rows)])
        results = step.run(scan.body.jaxpr, [*fixed, *given], carry)
        _assign(
            [*(moves.row_of(x, at) for x in stacks), *carry], [*results[len(carry) :], *results[: len(carry)]]
        )
    return [*carry, *stacks]


def _while(step: Step, eqn: Equation, *args: Any) -> Sequence[Array]:
    repeated = Loop(eqn)
    tested, fixed, start, _ = repeated.split(args)
    carry = [arrays.copied(x) for x in start]

    def test() -> Reg:
        return step.run(repeated.test.jaxpr, [*tested, *map(arrays.settled, carry)])[0].at(())

    with ir.repeat_while(test):
        _assign(carry, step.run(repeated.body.jaxpr, [*fixed, *map(arrays.settled, carry)], carry))
    return carry


def _run_scoped(step: Step, eqn: Equation, *args: Any) -> Sequence[Array]:
    body = eqn.params["jaxpr"]

    def is_overwritten(ref: Var) -> bool:
        first = next(iter(jaxprs.users(body.eqns, ref)), None)
        is_store = first is not None and first.primitive.name == "swap" and covers(refs.transforms_of(first))
        return first is None or (is_store and first.outvars[0] not in jaxprs.used_by(body.eqns, body.outvars))

    return step.run(
        body, [*args, *(allocate(var.aval, blank=not is_overwritten(var)) for var in refs.allocated_by(eqn))]
    )


def _of_grid(indices: Sequence[Index], eqn: Equation) -> list[Array]:
    return [arrays.uniform((), np.int32, indices[eqn.params["axis"]].in_bits(32))]


_CONTROL: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "scan": _scan,
    "while": _while,
    "run_scoped": _run_scoped,
}
_GRID: dict[str, Callable[..., Any]] = {
    "program_id": lambda step, eqn: _of_grid(step.ids, eqn),
    "num_programs": lambda step, eqn: _of_grid(step.sizes, eqn),
}
OPERATIONS = frozenset({*_RULES, *accesses.WRITES, *_CONTROL, *_GRID})
