"""`scan`, `while` and `cond`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs
from torch_pallas.ir.interpret import HIGHER_ORDER, evaluate
from torch_pallas.rewrites.constants import constant
from torch_pallas.rewrites.engine import Table
from torch_pallas.rewrites.tpu import windows
from torch_pallas.rewrites.tpu.chip import Chip, is_packed
from torch_pallas.rewrites.tpu.layout import Form, is_column, layout
from torch_pallas.rewrites.tpu.moves import lay_flat, narrow, wide_type, widen
from torch_pallas.rewrites.values import Site, Value

RULES = Table()


def _counter_fails(site: Site) -> bool:
    """Mosaic takes a first carry that goes up by one for the loop's index, and deletes the addition."""
    fixed, carried = jaxprs.scan_counts(site.eqn)
    if not carried:
        return False
    (body,) = site.bodies
    result, first = body.results[0], jaxprs.opened(site.params["jaxpr"]).invars[fixed]
    step = result.maker
    counts = step is not None and step.name == "add" and step.eqn.invars[0] is first
    if not (counts and step and jaxprs.is_literal(step.eqn.invars[1]) and constant(step.inputs[1]) == 1):
        return site.chip.early
    if result.shape or result.dtype != jnp.int32:
        return site.chip.early
    is_read = any(result in inner.inputs for inner in body.sites) or result in body.results[1:]
    # Early releases return the number of steps as the counter's last value, wherever it started.
    is_miscounted = (
        site.chip.early and constant(site.inputs[fixed]) != 0 and not _is_dropped(site.eqn.outvars[0])
    )
    return is_read or is_miscounted


def _is_dropped(var: Any) -> bool:
    return type(var).__name__ == "DropVar"


def _scan_fails(site: Site) -> bool:
    params, (fixed, carried) = site.params, jaxprs.scan_counts(site.eqn)
    if len(site.inputs) > fixed + carried or len(site.eqn.outvars) > carried:
        return True
    is_partly_unrolled = params["unroll"] not in (1, params["length"])
    if params["reverse"] or jaxprs.constants(params["jaxpr"]) or (site.chip.early and is_partly_unrolled):
        return True
    return _counter_fails(site)


def _stack_for(aval: Any) -> Any:
    """Return a buffer with a slab for each step. Scalars go down a column."""
    return pltpu.VMEM(aval.shape if len(aval.shape) > 1 else (*aval.shape, 1), wide_type(aval.dtype))


def _read_step(ref: Any, step: Any, stacked: Any) -> Any:
    return narrow(ref[pl.ds(step, 1)].reshape(stacked.shape[1:]), stacked.dtype)


def _repeat(count: int, unroll: int, step: Any, carry: Any) -> Any:
    if unroll in (0, count):
        return lax.fori_loop(0, count, step, carry, unroll=True)
    if unroll == 1 or unroll > count:
        return lax.fori_loop(0, count, step, carry, unroll=unroll > count)

    def several(start: Any, steps: int, carry: Any) -> Any:
        for offset in range(steps):
            carry = step(start + offset, carry)
        return carry

    carry = lax.fori_loop(0, count // unroll, lambda i, carry: several(i * unroll, unroll, carry), carry)
    return several(count - count % unroll, count % unroll, carry)


@RULES.rule("scan", "as a loop over scratch memory", "Mosaic has only loops that count upwards", _scan_fails)
def _scan(site: Site, *args: Any) -> list[Any]:
    (fixed, carried), count = jaxprs.scan_counts(site.eqn), site.params["length"]
    inputs, outputs = args[fixed + carried :], [var.aval for var in site.eqn.outvars[carried:]]

    def loop(sources: Sequence[Any] = (), sinks: Sequence[Any] = ()) -> list[Any]:
        for ref, x in zip(sources, inputs):
            ref[...] = widen(x).reshape(ref.shape)

        def step(index: Any, carry: list[Any]) -> list[Any]:
            index = count - 1 - index if site.params["reverse"] else index
            slabs = [_read_step(ref, index, x) for ref, x in zip(sources, inputs)]
            results = evaluate(site.params["jaxpr"], [*args[:fixed], *carry, *slabs])
            for ref, y, aval in zip(sinks, results[carried:], outputs):
                ref[pl.ds(index, 1)] = widen(jnp.asarray(y, aval.dtype)).reshape(1, *ref.shape[1:])
            return [jnp.asarray(new, old.dtype) for new, old in zip(results, args[fixed : fixed + carried])]

        carry = _repeat(count, int(site.params["unroll"]), step, list(args[fixed : fixed + carried]))
        return [*carry, *(narrow(ref[...].reshape(y.shape), y.dtype) for ref, y in zip(sinks, outputs))]

    if not inputs and not outputs:
        return loop()
    return list(pl.run_scoped(loop, [_stack_for(x) for x in inputs], [_stack_for(y) for y in outputs]))


def _sliced_inside(site: Site) -> list[int]:
    """Return the positions of the operands that each step takes a dynamic slice of."""
    inner = [each for body in site.bodies for each in body.sites if each.name == "dynamic_slice"]
    sliced = [each.first for each in inner if any(constant(start) is None for start in each.inputs[1:])]
    return [site.inputs.index(value) for value in dict.fromkeys(sliced) if value in site.inputs]


@RULES.rule(
    "scan while",
    "with the values that it slices in scratch memory",
    "Mosaic takes dynamic slices of refs only",
    _sliced_inside,
)
def _hoist_slices(site: Site, *args: Any) -> list[Any]:
    arrays = [args[position] for position in _sliced_inside(site)]

    def loop(*buffers: Any) -> list[Any]:
        for ref, x in zip(buffers, arrays):
            windows.fill(ref, x)

        def load(eqn: Any, x: Any, *starts: Any) -> Any:
            ref = next((ref for ref, array in zip(buffers, arrays) if array is x), None)
            if ref is None:
                return NotImplemented
            sizes = eqn.params["slice_sizes"]
            known = [Value(atom.aval, array=start) for atom, start in zip(eqn.invars[1:], starts)]
            return windows.load_window(ref, windows.starts_of(known, starts, x.shape, sizes), sizes, x.dtype)

        return _rebuild(site, args, lambda jaxpr, values: evaluate(jaxpr, values, {"dynamic_slice": load}))

    return list(pl.run_scoped(loop, *map(windows.scratch_for, arrays)))


def _rebuild(site: Site, args: Sequence[Any], replay: Any) -> list[Any]:
    return list(HIGHER_ORDER[site.name](site.eqn, list(args), replay))


def _is_awkward(values: Sequence[Value], chip: Chip) -> bool:
    """Whether Mosaic fails to join these values, which all become one result of a loop or branch."""
    shape, dtype = values[0].shape, values[0].dtype
    if not shape:
        return is_packed(dtype)
    if dtype == jnp.bool_ or (not chip.gathers_sublanes and any(map(is_column, values))):
        return True
    is_odd = is_packed(dtype) or any(layout(v).thin or layout(v).form is Form.COLUMN for v in values)
    return chip.early and len(shape) == 1 and is_odd


def _awkward_results(site: Site) -> dict[int, Sequence[Value]]:
    origins = [body.results for body in (site.bodies[1:] if site.name == "while" else site.bodies)]
    if site.name != "cond":
        origins.append(site.inputs[len(site.inputs) - len(site.eqn.outvars) :])
    return {i: values for i, values in enumerate(zip(*origins)) if _is_awkward(values, site.chip)}


@RULES.rule(
    "scan while cond",
    "with its results as 32-bit matrices",
    "Mosaic cannot carry masks, or vectors in this layout, out of a loop or branch",
    _awkward_results,
)
def _plain_results(site: Site, *args: Any) -> list[Any]:
    awkward, avals = _awkward_results(site), [var.aval for var in site.eqn.outvars]
    count, loops = len(avals), site.name != "cond"

    def pack(values: Sequence[Any], origin: int) -> list[Any]:
        values = list(values)
        for i, origins in awkward.items():
            x = widen(jnp.asarray(values[i], avals[i].dtype))
            x = lay_flat(x) if is_column(origins[origin]) else x
            values[i] = x[None] if x.ndim == 1 else x
        return values

    def unpack(values: Sequence[Any]) -> list[Any]:
        pairs = enumerate(zip(values, avals))
        return [narrow(x.reshape(aval.shape), aval.dtype) if i in awkward else x for i, (x, aval) in pairs]

    def replay(jaxpr: Any, values: Sequence[Any]) -> list[Any]:
        results = evaluate(jaxpr, [*values[:-count], *unpack(values[-count:])] if loops else values)
        if jaxpr is site.params.get("cond_jaxpr"):
            return results
        return pack(results, 0 if loops else [b is jaxpr for b in site.params["branches"]].index(True))

    return unpack(_rebuild(site, [*args[:-count], *pack(args[-count:], -1)] if loops else args, replay))
