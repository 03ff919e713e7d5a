"""Write the kernels of `pl.core_map` and `pl.kernel` as `pallas_call`s, and refs outside kernels as values.

    run_state(lambda x, y: core_map(mesh)(copy x to y))     pallas_call(grid=mesh.shape, aliases={y: 0})(x, y)

They then get the repairs, the simulation and the derived backward that any call has.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, kernels, pallas, refs, sparsecore
from torch_pallas._private.types import Array, Equation, Jaxpr, OpenJaxpr, Ref
from torch_pallas.errors import UnsupportedError
from torch_pallas.executor import accesses, control
from torch_pallas.executor.machine import Machine
from torch_pallas.executor.memory.storage import Cell, Mode
from torch_pallas.ir import memory_constraints
from torch_pallas.ir.effects import written_by, written_refs
from torch_pallas.ir.emit import emit
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.program import Program
from torch_pallas.ir.read import arguments, read
from torch_pallas.ir.record import Call, Operand
from torch_pallas.ir.regions import CUSTOM_CALLS, KERNELS, holds
from torch_pallas.ir.sparsecore.lockstep import on_one_core


class NoGrid(UnsupportedError):
    """The mesh of cores has no equivalent `pallas_call`. The summary says why."""


def has_outer_refs(jaxpr: Jaxpr, *, under_rules: bool = False) -> bool:
    """Whether some kernel maps cores or works on the program's refs. One under a user's rule counts only if asked."""

    def counts(eqn: Equation) -> bool:
        name = eqn.primitive.name
        if name == "pallas_call":
            return any(refs.is_ref(atom.aval) for atom in eqn.invars)
        inside = (has_outer_refs(inner, under_rules=under_rules) for inner in jaxprs.subjaxprs(eqn))
        return name in KERNELS or (name == "run_state" and holds(eqn, KERNELS)) or any(inside)

    return any(counts(eqn) for eqn in jaxpr.eqns if under_rules or eqn.primitive.name not in CUSTOM_CALLS)


def as_pallas_calls(program: Program, *, for_tpu: bool = False, sparse: bool = False) -> Program:
    """Return `program` with no refs outside its kernels, and a grid axis for each axis of a mesh of cores.

    `for_tpu` keeps the compiler's parameters and the cores at work, and inlines the functions with a user's rule.
    `sparse` takes SparseCore kernels too. What they become is fit only to be interpreted.
    """
    rules: dict[str, Callable[..., Any]] = {
        **control.RULES,
        **accesses.RULES,
        **dict.fromkeys(() if for_tpu else CUSTOM_CALLS, _kept),
        **dict.fromkeys(("core_map", "mpmd_map"), functools.partial(_mesh_kernel, for_tpu, sparse)),
        **({} if for_tpu else memory_constraints.RULES),
        "pallas_call": _kernel,
    }
    machine = Machine(rules, Mode(for_cpu=False, differentiable=not for_tpu))
    return program.retrace(lambda *args: machine.run(program.jaxpr, args))


def on_grids_if_possible(program: Program, *, for_tpu: bool = False, sparse: bool = False) -> Program:
    """Turn each mesh of cores into a grid where possible, and leave the others to JAX's own lowering."""
    with contextlib.suppress(NoGrid):
        if has_outer_refs(program.jaxpr, under_rules=for_tpu):
            return as_pallas_calls(program, for_tpu=for_tpu, sparse=sparse)
    return program


def _kernel(machine: Machine, eqn: Equation, *args: Array | Cell) -> list[Array]:
    if not any(isinstance(arg, Cell) for arg in args):
        return jaxprs.bind(eqn, *args)
    call = read(eqn)
    return _on_values(call, arguments(eqn, args), written_refs(call.jaxpr))


def _mesh_kernel(
    for_tpu: bool, sparse: bool, machine: Machine, eqn: Equation, *args: Array | Cell
) -> list[Array]:
    """The body takes `args`, the results and scratch."""
    mesh, body, aliases = _parts(eqn)
    shape, params, given, made = mesh.shape, pallas.compiler_params_of(eqn), len(args), len(eqn.outvars)
    if sparse and sparsecore.is_mesh(mesh):
        (shape, body), params = on_one_core(mesh, body, given + made), None
    elif not kernels.has_tensor_cores(mesh):
        raise NoGrid("it is not written for TensorCores")
    variables = jaxprs.parameters(body)
    if not all(refs.is_ref(var.aval) for var in variables):
        raise NoGrid("it closes over a value")
    if math.prod(mesh.shape.values()) > 1 and holds(eqn, {"semaphore_signal"}):
        raise NoGrid("its cores may wait for each other")
    operands = [
        Operand.whole(f"ref {n}", var.aval, var.aval.memory_space or pl.ANY)
        for n, var in enumerate(variables[: given + made])
    ]
    axes = list(shape)
    params = (
        (params or pltpu.CompilerParams()).replace(dimension_semantics=("parallel",) * len(axes))
        if for_tpu
        else None
    )

    def axis_index(eqn: Equation) -> Any:
        name = eqn.params["axis_name"]
        return pl.program_id(axes.index(name)) if name in axes else NotImplemented

    def step(*body_refs: Ref) -> None:
        evaluate(body, body_refs, {"axis_index": axis_index})

    call = Call(
        name=eqn.params["name"] or "kernel",
        location=jaxprs.location_of(eqn),
        grid=tuple(shape.values()),
        inputs=tuple(operands[:given]),
        outputs=tuple(operands[given:]),
        scratch=tuple(refs.Allocation(var.aval) for var in variables[given + made :]),
        body=step,
        aliases=tuple(aliases.items()),
        compiler_params=params,
    )
    written = written_by(body.eqns)
    return _on_values(call, args, [n for n, var in enumerate(variables) if var in written])


def _parts(eqn: Equation) -> tuple[Any, OpenJaxpr, Mapping[int, int]]:
    """Return the mesh, the body and the aliases."""
    meshes = eqn.params.get("meshes") or [eqn.params["mesh"]]
    if len(meshes) > 1:
        raise NoGrid("it runs on several kinds of core")
    (body,) = eqn.params.get("jaxprs") or [eqn.params["jaxpr"]]
    return meshes[0], body, eqn.params.get("input_output_aliases") or {}


def _on_values(call: Call, args: Sequence[Array | Cell], written: Sequence[int]) -> list[Array]:
    """Apply `call`. Each of the program's refs among `args` that it writes becomes one more aliased output."""
    cells = dict(enumerate(args[call.dynamic_sizes :]))
    changed = {ref: cell for ref in written if isinstance(cell := cells.get(ref), Cell)}
    count, made = len(call.operands), len(call.outputs)

    def body(*body_refs: Ref) -> None:
        moved = dict(zip(changed, body_refs[count:]))
        own = [*body_refs[:count], *body_refs[count + len(changed) :]]
        call.body(*(moved.get(ref, given) for ref, given in enumerate(own)))

    updating = call.replace(
        outputs=(*call.outputs, *(call.operands[ref] for ref in changed)),
        aliases=(*call.aliases, *((ref, result) for result, ref in enumerate(changed, made))),
        body=body,
    )
    results = emit(updating, [arg.value if isinstance(arg, Cell) else arg for arg in args])
    for cell, value in zip(changed.values(), results[made:]):
        cell.value = value
    return results[:made]


def _kept(machine: Machine, eqn: Equation, *args: Array | Cell) -> list[Array]:
    if any(isinstance(arg, Cell) for arg in args):
        raise NoGrid(f"it passes a ref to `{eqn.primitive.name}`")
    return jaxprs.bind(eqn, *args)
