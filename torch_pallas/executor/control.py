"""Branches, loops, calls and scopes. Each carries only the refs that it writes."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from torch_pallas._private import jaxprs, kernels, refs
from torch_pallas._private.types import Equation
from torch_pallas.errors import GradientError
from torch_pallas.executor.indices import Index, index, is_static, typed
from torch_pallas.executor.machine import (
    Machine,
    assign,
    carrying,
    cells_among,
    values_of,
)
from torch_pallas.executor.memory.storage import Cell, dense, strong
from torch_pallas.ir import regions
from torch_pallas.ir.effects import written_by, written_refs
from torch_pallas.ir.regions import CALLS, CUSTOM_CALLS, Loop

# JAX can run these outside a kernel, so a function with a custom derivative may keep them.
_PORTABLE = frozenset({"reciprocal", "roll", "bitcast", "multiple_of", "max_contiguous"})
_WRAPPERS = frozenset({"custom_linear_solve", "call_hi_primitive"})


def repeat(count: Index, cells: Sequence[Cell], step: Callable[[Index], None]) -> None:
    """Run `step(0)` to `step(count - 1)`, which change `cells`."""
    if is_static(count) and count <= 1:
        for number in range(count):
            step(number)
        return
    pure = carrying(cells, lambda number: step(index(number)))
    assign(
        cells, lax.fori_loop(np.int32(0), typed(count), lambda n, carry: pure(carry, n)[0], values_of(cells))
    )


def _ruled_inside(machine: Machine, eqn: Equation) -> set[str]:
    """The primitives nested in `eqn` that need one of the executor's rules, and so cannot just be bound again."""
    return {
        nested.primitive.name
        for nested in regions.nested(eqn)
        if (
            nested.primitive.name in machine.rules
            and nested.primitive.name not in regions.TRANSPARENT | _WRAPPERS
        )
        or not kernels.has_plain_lowering(nested)
        or nested.primitive.name == "run_scoped"
    }


def _unless_plain(rule: Callable[..., Any]) -> Callable[..., Any]:
    def apply(machine: Machine, eqn: Equation, *args: Any) -> Any:
        return (
            rule(machine, eqn, *args) if cells_among(args) or _ruled_inside(machine, eqn) else NotImplemented
        )

    return apply


def _changed(machine: Machine, eqn: Equation, args: Sequence[Any]) -> list[Cell]:
    written = written_by([eqn])
    targets = (arg for atom, arg in zip(eqn.invars, args) if jaxprs.is_among(atom, written))
    return [*cells_among(targets), *machine.hidden.values()]


def _typed_like(values: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
    return [strong(value, var.aval.dtype) for value, var in zip(values, variables)]


def _call(machine: Machine, eqn: Equation, *args: Any) -> Any:
    if machine.mode.differentiable and eqn.primitive.name in CUSTOM_CALLS:
        inside = {name for name in _ruled_inside(machine, eqn) - _PORTABLE if not name.startswith("random_")}
        if not inside and not cells_among(args):
            return NotImplemented
        if "pallas_call" not in inside:
            raise GradientError(
                "A function with a custom derivative uses refs or asks for its place in the grid, so its "
                "rule cannot be applied.",
                remedy="Pass it the values that it needs, and not refs or calls to pl.program_id.",
            )
    return machine.run(regions.callee(eqn), args, inline=True)


def _opened(machine: Machine, eqn: Equation, *args: Any) -> Any:
    return regions.rebuild(eqn, args, machine.run) if regions.holds(eqn, regions.KERNELS) else NotImplemented


def _cond(machine: Machine, eqn: Equation, which: Any, *operands: Any) -> list[Any]:
    cells = _changed(machine, eqn, (which, *operands))

    def replay(branch: Any, _: Any) -> list[Any]:
        run = carrying(cells, lambda: _typed_like(machine.run(branch, operands), eqn.outvars))
        values, results = run(values_of(cells))
        return [*values, *results]

    results = regions.rebuild(eqn, [which], replay)
    assign(cells, results[: len(cells)])
    return results[len(cells) :]


def _scan(machine: Machine, eqn: Equation, *args: Any) -> list[Any]:
    loop, cells = Loop(eqn), _changed(machine, eqn, args)
    _, fixed, first, rows = loop.split(args)
    run = carrying(cells, lambda *rest: machine.run(loop.body.jaxpr, [*fixed, *rest]))

    def step(state: Any, inputs: Sequence[Any]) -> Any:
        values, results = run(state[0], *state[1], *inputs)
        return (values, _typed_like(results[: len(first)], eqn.outvars)), results[len(first) :]

    # Unrolling is a hint for the chip's scheduler. Here it would only make the program longer.
    start = values_of(cells), _typed_like(first, eqn.outvars)
    (values, carry), outputs = lax.scan(step, start, rows, length=loop.length, reverse=loop.reverse)
    assign(cells, values)
    return [*carry, *outputs]


def _while(machine: Machine, eqn: Equation, *args: Any) -> list[Any]:
    if regions.is_batched_while(eqn):  # JAX allows it no effects
        return regions.rebuild(eqn, args, machine.run)
    loop, cells = Loop(eqn), _changed(machine, eqn, args)
    constants, fixed, first, _ = loop.split(args)
    test = carrying(cells, lambda carry: machine.run(loop.test.jaxpr, [*constants, *carry])[0])

    def step(carry: Sequence[Any]) -> list[Any]:
        return _typed_like(machine.run(loop.body.jaxpr, [*fixed, *carry]), eqn.outvars)

    start = values_of(cells), _typed_like(first, eqn.outvars)
    if not written_by(loop.test.jaxpr.eqns):
        values, carry = lax.while_loop(lambda s: test(*s)[1], lambda s: carrying(cells, step)(*s), start)
    else:
        # The test has effects, as a spin lock's has, so its result is carried too.
        def tested(values: Any, carry: Any) -> Any:
            return *test(values, carry), carry

        again = lambda state: tested(*carrying(cells, step)(state[0], state[2]))
        values, _, carry = lax.while_loop(lambda state: state[1], again, tested(*start))
    assign(cells, values)
    return list(carry)


def allocate(machine: Machine, variables: Sequence[Any]) -> list[Cell]:
    return [Cell(machine.mode.kept(machine.mode.blank(var.aval.shape, var.aval.dtype))) for var in variables]


def _run_scoped(machine: Machine, eqn: Equation, *args: Any) -> list[Any]:
    return machine.run(eqn.params["jaxpr"], [*args, *allocate(machine, refs.allocated_by(eqn))], inline=True)


def _run_state(machine: Machine, eqn: Equation, *args: Any) -> list[Any]:
    body, given = jaxprs.opened(eqn.params["jaxpr"]), iter(args)
    allocated = [
        next(given) if filled else machine.mode.blank(var.aval.shape, var.aval.dtype)
        for var, filled in zip(body.invars, eqn.params["is_initialized"])
    ]
    cells = [
        x if isinstance(x, Cell) else Cell(strong(x, v.aval.dtype)) for x, v in zip(allocated, body.invars)
    ]
    machine.run(body, cells)
    return [x if isinstance(x, Cell) else dense(cell.value) for x, cell in zip(allocated, cells)]


def _for(machine: Machine, eqn: Equation, *args: Any) -> list[Any]:
    """The `for_loop` of older JAX, which puts each operand in a ref and returns them all."""
    body, steps = eqn.params["jaxpr"], eqn.params["nsteps"]
    cells = [
        x if isinstance(x, Cell) else Cell(strong(x, atom.aval.dtype)) for x, atom in zip(args, eqn.invars)
    ]

    def step(n: Index) -> None:
        machine.run(body, [typed(steps - 1 - n if eqn.params["reverse"] else n), *cells])

    repeat(steps, [*(cells[ref - 1] for ref in written_refs(body)), *machine.hidden.values()], step)
    return [x if isinstance(x, Cell) else dense(cell.value) for x, cell in zip(args, cells)]


def _shard_map(machine: Machine, eqn: Equation, *args: Any) -> list[Any]:
    params, cells = eqn.params, list(machine.hidden.values())
    axes = params.get("newly_manual_axes") or params["manual_axes"]

    def shard(*shards: Any) -> Any:
        values, results = carrying(cells, machine.run)(values_of(cells), params["jaxpr"], shards)
        # The only hidden state outside kernels is the status, which any shard may raise.
        return lax.pmax(values, tuple(axes)), tuple(results)

    specs = {"in_specs": tuple(params["in_specs"]), "out_specs": (jax.P(), tuple(params["out_specs"]))}
    values, results = jax.shard_map(shard, mesh=params["mesh"], axis_names=axes, check_vma=False, **specs)(
        *args
    )
    assign(cells, values)
    return list(results)


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(CALLS, _unless_plain(_call)),
    **dict.fromkeys(_WRAPPERS, _opened),
    "cond": _unless_plain(_cond),
    "scan": _unless_plain(_scan),
    "while": _unless_plain(_while),
    "shard_map": _unless_plain(_shard_map),
    "for": _for,
    "run_scoped": _run_scoped,
    "run_state": _run_state,
    **dict.fromkeys(
        regions.PIPELINES, lambda machine, eqn, *args: machine.run(*regions.pipeline_as_loops(eqn, args))
    ),
}
