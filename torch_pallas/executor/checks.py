"""Find out, as a program runs, whether a check fails or an index map that depends on data goes out of range."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import debugging, jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.errors import KernelError
from torch_pallas.executor import blocks
from torch_pallas.executor.control import repeat
from torch_pallas.executor.indices import Index, typed
from torch_pallas.executor.machine import STATUS, Machine
from torch_pallas.executor.memory.storage import Cell
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call, Operand, describe, is_tiled


def checked_operands(program: Program) -> list[tuple[Call, int]]:
    """Return each call and ref whose block indices depend on data. A status of n refers to the nth."""
    return [(call, ref) for call in program.calls for ref in checked_refs(call)]


def checked_refs(call: Call) -> list[int]:
    placements = analyse(call).placements
    return [ref for ref in call.blocked if not placements[ref].known and 0 not in call.operands[ref].shape]


def _assertions(program: Program) -> list[Equation]:
    """Return the checks that are turned on. Their codes follow those of the operands."""
    return list(filter(debugging.is_active_check, jaxprs.equations(program.jaxpr)))


def has_status(program: Program) -> bool:
    return bool(checked_operands(program) or _assertions(program))


def blank_status(program: Program) -> Cell:
    """Return the status for no fault. A status holds the first fault's code and its grid step, padded with -1."""
    return Cell(jnp.zeros(1 + max((len(call.grid) for call in program.calls), default=0), np.int32))


def _raise_status(status: Cell, fails: Any, code: int, step: Sequence[Index]) -> None:
    numbers = [code, *map(typed, step), *[-1] * len(status.value)][: len(status.value)]
    new = jnp.stack([jnp.asarray(number, np.int32) for number in numbers])
    status.value = jnp.where(fails & (status.value[0] == 0), new, status.value)


def status_error(program: Program) -> Callable[[int, Sequence[int]], KernelError]:
    """Return a function from a fault's code and step to its error. `program` still has its `pallas_call`s."""
    operands, assertions = checked_operands(program), _assertions(program)

    def error(code: int, numbers: Sequence[int]) -> KernelError:
        step = tuple(number for number in numbers if number >= 0)
        if code > len(operands):
            eqn = assertions[code - len(operands) - 1]
            message, where = debugging.decode_check(eqn, eqn.invars)[1], f" at grid step {step}" * bool(step)
            return KernelError(
                f"A check in {program.name} failed{where}: {message}", location=jaxprs.location_of(eqn)
            )
        return out_of_range(program.name, *operands[code - 1], step)

    return error


def out_of_range(name: str, call: Call, ref: int, step: Sequence[int]) -> KernelError:
    operand = call.operands[ref]
    return KernelError(
        f"The index map of `{operand.name}` in {name} went out of range for these inputs.",
        location=call.location,
        details=[f"{operand.name}  {describe(operand)}  block {operand.block_shape}  at grid step {step}"],
        remedy="Check the scalar prefetch arrays and the grid's size: a block must start inside its array.",
    )


def rules_for(program: Program) -> dict[str, Callable[..., list[Any]]]:
    """Return the rule under which a failed check sets the status."""
    identity = lambda eqn: (debugging.decode_check(eqn, eqn.invars)[1], jaxprs.location_of(eqn))
    # Bodies are traced again on the way, so a check is known by its message and its line.
    codes = {
        identity(eqn): n for n, eqn in enumerate(_assertions(program), len(checked_operands(program)) + 1)
    }

    def assertion(machine: Machine, eqn: Equation, *args: Any) -> list[Any]:
        if debugging.is_active_check(eqn):
            fails = debugging.decode_check(eqn, args)[0]
            _raise_status(machine.hidden[STATUS], fails, codes[identity(eqn)], machine.ids)
        return []

    return {"check": assertion}


RULES = {
    "check": lambda machine, eqn, *_: (
        machine.leave_out(eqn, "check") if debugging.is_active_check(eqn) else []
    )
}


def check(call: Call, codes: dict[int, int], machine: Machine, scalars: Sequence[Any], status: Cell) -> None:
    """Set `status`, unless it is set, to the code of the first ref whose block is out of range."""

    def visit(ids: Sequence[Index]) -> None:
        if len(ids) < len(call.grid):
            return repeat(machine.sizes[len(ids)], [status], lambda n: visit([*ids, n]))
        for ref, code in codes.items():
            operand = call.operands[ref]
            indices = blocks.mapped(call, ref, dataclasses.replace(machine, ids=ids), scalars)
            outside = jnp.stack([_is_outside(operand, *position) for position in enumerate(indices)]).any()
            _raise_status(status, outside, code, ids)
        return None

    visit([])


def _is_outside(operand: Operand, dim: int, position: Any) -> Any:
    if isinstance(operand.block[dim], pl.BoundedSlice):
        return (position.start < 0) | (position.start + position.size > operand.shape[dim])
    limit = operand.index_limit(dim)  # a block's number may count from the end
    return (position < (-limit if is_tiled(operand.block[dim]) else 0)) | (position >= limit)
