"""Write the kernels of `pl.core_map` and `pl.kernel` as `pallas_call`s, whose backward can be derived."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, kernels, refs
from torch_pallas._private.jaxprs import Equation, Jaxpr
from torch_pallas.autograd.common import holds
from torch_pallas.autograd.derived import Underivable
from torch_pallas.executor import accesses, control
from torch_pallas.executor.machine import Machine, written_by
from torch_pallas.executor.storage import Cell, Mode
from torch_pallas.ir.emit import emit
from torch_pallas.ir.interpret import CUSTOM_CALLS, evaluate
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call, Operand


def maps_cores(jaxpr: Jaxpr, *, under_rules: bool = False) -> bool:
    """Whether there is a kernel that is no `pallas_call`. One under a rule of the user's counts only if asked."""
    return any(
        eqn.primitive.name in ("core_map", "mpmd_map")
        or any(maps_cores(inner, under_rules=under_rules) for inner in jaxprs.subjaxprs(eqn))
        for eqn in jaxprs.opened(jaxpr).eqns
        if under_rules or eqn.primitive.name not in CUSTOM_CALLS
    )


def as_pallas_calls(program: Program) -> Program:
    """Return `program` with no refs outside its kernels, and a grid axis for each axis of a mesh of cores."""
    machine = Machine(_RULES, Mode(tuned=False, differentiable=True))
    return program.retrace(lambda *args: machine.run(program.jaxpr, args))


def on_grids_if_possible(program: Program) -> Program:
    """A mesh that cannot be a grid is left to JAX's own rules, which raise where there is none."""
    with contextlib.suppress(Underivable):
        return as_pallas_calls(program) if maps_cores(program.jaxpr) else program
    return program


def _core_map(machine: Machine, eqn: Equation, *args: Any) -> list[Any]:
    return _on_grid(eqn, eqn.params["mesh"], eqn.params["jaxpr"], args, {})


def _mpmd_map(machine: Machine, eqn: Equation, *args: Any) -> list[Any]:
    if len(eqn.params["meshes"]) > 1:
        raise Underivable("it runs on several kinds of core")
    return _on_grid(
        eqn, eqn.params["meshes"][0], eqn.params["jaxprs"][0], args, eqn.params["input_output_aliases"]
    )


def _on_grid(
    eqn: Equation, mesh: Any, body: Jaxpr, args: Sequence[Any], aliases: Mapping[int, int]
) -> list[Any]:
    """`body` takes `args`, the results and scratch. Each ref among `args` that it writes is one more result."""
    variables, given, made = jaxprs.parameters(body), len(args), len(eqn.outvars)
    if not kernels.has_tensor_cores(mesh) or not all(refs.is_ref(var.aval) for var in variables):
        raise Underivable("it is not written for TensorCores, or closes over a value")
    if math.prod(mesh.shape.values()) > 1 and holds(body, "semaphore_signal"):
        raise Underivable("its cores may wait for each other")
    operands = [
        Operand.whole(f"ref {n}", var.aval, var.aval.memory_space or pl.ANY)
        for n, var in enumerate(variables[: given + made])
    ]
    changed = [
        n for n, arg in enumerate(args) if isinstance(arg, Cell) and variables[n] in written_by(body.eqns)
    ]
    axes = list(mesh.shape)

    def axis_index(eqn: Equation) -> Any:
        name = eqn.params["axis_name"]
        return pl.program_id(axes.index(name)) if name in axes else NotImplemented

    def step(*held: Any) -> None:
        own = [*held[: given + made], *held[given + made + len(changed) :]]
        for n, result in zip(changed, held[given + made :]):
            own[n] = result
        evaluate(body, own, {"axis_index": axis_index})

    call = Call(
        name=str(eqn.params["name"]),
        location=jaxprs.location_of(eqn),
        grid=tuple(mesh.shape.values()),
        inputs=tuple(operands[:given]),
        outputs=(*operands[given:], *(operands[n] for n in changed)),
        scratch=tuple(refs.Allocation(var.aval) for var in variables[given + made :]),
        body=step,
        aliases=(*aliases.items(), *((n, made + position) for position, n in enumerate(changed))),
    )
    results = emit(call, [arg.value if isinstance(arg, Cell) else arg for arg in args])
    for n, value in zip(changed, results[made:]):
        args[n].value = value
    return results[:made]


def _kept(machine: Machine, eqn: Equation, *args: Any) -> list[Any]:
    if any(isinstance(arg, Cell) for arg in args):
        raise Underivable(f"it passes a ref to `{eqn.primitive.name}`")
    return jaxprs.bind(eqn, *args)


_RULES: dict[str, Callable[..., Any]] = {
    **control.RULES,
    **accesses.RULES,
    **dict.fromkeys(("pallas_call", *CUSTOM_CALLS), _kept),
    "core_map": _core_map,
    "mpmd_map": _mpmd_map,
}
