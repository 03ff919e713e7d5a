"""Turn one kernel, or every kernel of a program, into plain JAX."""

from collections.abc import Sequence
from typing import Any

import jax

from torch_pallas._private.types import Equation
from torch_pallas.executor import accesses, checks, control, cores, generator, operations
from torch_pallas.executor.indices import index, is_static
from torch_pallas.executor.machine import STATUS, Machine, values_of
from torch_pallas.executor.memory.storage import Cell, Mode, dense, in_form_of, strong
from torch_pallas.executor.nest import Nest
from torch_pallas.executor.xla.dots import with_known_algorithms, with_supported_dots
from torch_pallas.executor.xla.overlaps import with_updates_finished
from torch_pallas.ir.analyses import aliases
from torch_pallas.ir.analyses.ramps import with_masked_ramps_as_slices
from torch_pallas.ir.emit import apply
from torch_pallas.ir.program import Program
from torch_pallas.ir.read import arguments, read
from torch_pallas.ir.record import Call
from torch_pallas.ir.validate import check_addressable

RULES = control.RULES | accesses.RULES | operations.RULES | generator.RULES | cores.RULES | checks.RULES


def execute(
    call: Call, args: Sequence[Any], *, for_cpu: bool = True, differentiable: bool = False
) -> list[Any]:
    """Return what `call` computes from `args`, in plain JAX. This is a handler for `Program.map_calls`.

    `for_cpu` works around XLA's CPU compiler, where that would be wrong or take quadratic time.
    With `differentiable`, JAX can differentiate the result, and unwritten memory holds zeros, not NaN.
    """
    machine = Machine(RULES, Mode(for_cpu, differentiable))
    return apply(call, args, lambda call, args: run_call(call, args, machine, {}))


def run_program(
    program: Program,
    *,
    for_cpu: bool = True,
    differentiable: bool = False,
    checked: bool = False,
    printing: bool = False,
) -> Program:
    """Replace every kernel in `program`, and every use of a ref, with plain JAX.

    With `checked`, and if the program `has_status`, one more result comes last: a vector that is zero
    or else a status for `status_error`. With `printing`, debug prints are kept, as host callbacks.
    """
    mode, calls = Mode(for_cpu, differentiable, printing), {id(call.original): call for call in program.calls}
    watched = checks.checked_operands(program) if checked else []

    def kernel(machine: Machine, eqn: Equation, *args: Any) -> list[Any]:
        codes = {ref: code for code, (call, ref) in enumerate(watched, 1) if call.original is eqn}
        return run_call(calls.get(id(eqn)) or read(eqn), arguments(eqn, args), machine, codes)

    def function(*args: Any) -> list[Any]:
        hidden = {STATUS: checks.blank_status(program)} if checked and checks.has_status(program) else {}
        rules = RULES | {"pallas_call": kernel} | (checks.rules_for(program) if checked else {})
        machine = Machine(rules, mode, hidden=hidden)
        return jax.tree.leaves([machine.run(program.jaxpr, args), values_of(hidden.values())])

    plain = with_known_algorithms(program.retrace(function))
    return (
        with_updates_finished(with_supported_dots(plain))
        if mode.for_cpu and not mode.differentiable
        else plain
    )


def run_call(call: Call, args: Sequence[Any], outer: Machine, codes: dict[int, int]) -> list[Any]:
    check_addressable(call, "run as plain XLA")
    given = iter(args)
    sizes = [index(next(given)) if size is None else size for size in call.grid]
    machine = cores.entering(outer, call.jaxpr, sizes)
    passed = list(given)
    values = [x.value if isinstance(x, Cell) else strong(x, o.dtype) for x, o in zip(passed, call.operands)]
    sources = {result: values[source] for source, result in call.aliases}
    values += [
        sources[n] if n in sources else outer.mode.blank(o.shape, o.dtype) for n, o in enumerate(call.outputs)
    ]
    if not any(is_static(size) and size <= 0 for size in sizes):
        if codes:
            checks.check(call, codes, machine, values[: len(call.prefetch)], outer.hidden[STATUS])
        values = _run_grid(with_masked_ramps_as_slices(call), machine, values)
    for arg, value in zip(passed, values):
        if isinstance(arg, Cell):
            arg.value = in_form_of(arg.value, value)
    return values[call.first_output :]


def _run_grid(call: Call, machine: Machine, values: list[Any]) -> list[Any]:
    arrays = [Cell(machine.mode.kept(value)) for value in values]
    for source, result in aliases.shared_pairs(call).items():
        arrays[source] = arrays[result]
    Nest(call, machine, arrays).run()
    return list(map(dense, values_of(arrays)))
