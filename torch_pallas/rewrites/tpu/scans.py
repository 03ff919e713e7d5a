"""`scan`, as a loop that counts upwards and keeps its per-step arrays in memory."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, mosaic, refs
from torch_pallas._private.types import Array, Aval
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.regions import Loop
from torch_pallas.ir.window import covers
from torch_pallas.rewrites.constants import constant
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.tpu.chip import is_word
from torch_pallas.rewrites.tpu.moves import narrow, wide_type, widen
from torch_pallas.rewrites.values import Site, Tracked

RULES = Table()


def _counter_fails(site: Site) -> bool:
    """Mosaic takes a first carry that goes up by one for the loop's index, and deletes the addition."""
    loop = Loop(site.eqn)
    if not loop.carried:
        return False
    (body,) = site.bodies
    result, first = body.results[0], loop.body.carries[0].var
    step = result.maker
    counts = step is not None and step.name == "add" and step.eqn.invars[0] is first
    if not (counts and step and jaxprs.is_literal(step.eqn.invars[1]) and constant(step.inputs[1]) == 1):
        return site.chip.early
    if result.shape or result.dtype != jnp.int32:
        return site.chip.early
    is_read = any(result in inner.inputs for inner in body.sites) or result in body.results[1:]
    # Early releases return the number of steps as the counter's last value, wherever it started.
    start = loop.split(site.inputs).carry[0]
    is_miscounted = site.chip.early and constant(start) != 0 and 0 not in mosaic.dropped_results(site.eqn)
    return is_read or is_miscounted


def _scan_fails(site: Site) -> bool:
    params, loop = site.params, Loop(site.eqn)
    if loop.body.rows or len(site.eqn.outvars) > loop.carried:
        return True
    is_partly_unrolled = params["unroll"] not in (1, params["length"])
    if params["reverse"] or jaxprs.constants(params["jaxpr"]) or (site.chip.early and is_partly_unrolled):
        return True
    return _counter_fails(site)


def _stack_for(aval: Aval) -> Any:
    """Return a buffer with a slab for each step. Scalars go down a column."""
    return pltpu.VMEM(aval.shape if len(aval.shape) > 1 else (*aval.shape, 1), wide_type(aval.dtype))


def _home(value: Tracked) -> tuple[Any, tuple[Any, ...]] | None:
    """Return the read-only ref that `value` was loaded from, and its leading indices, if each step can reload it."""
    load = value.meaning
    if load is None or load.name != "get" or not load.first.read_only or not is_word(value.dtype):
        return None
    rank, access = len(value.shape), refs.decode_access(load.eqn, [v.array for v in load.inputs])
    if rank < 2 or load.first.shape[-rank:] != value.shape or load.first.dtype != value.dtype:
        return None
    if covers(access.transforms) and load.first.shape == value.shape:
        return access.ref, ()
    if len(access.transforms) != 1 or not isinstance(access.transforms[0], refs.Indexer):
        return None
    indices = access.transforms[0].indices
    is_plain = [isinstance(i, pl.Slice) for i in indices] == [False] * (len(indices) - rank) + [True] * rank
    return (access.ref, tuple(indices[:-rank])) if is_plain else None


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
    scan, count = Loop(site.eqn), site.params["length"]
    (_, fixed, start, inputs), carried = scan.split(args), scan.carried
    outputs = [var.aval for var in site.eqn.outvars[carried:]]

    homes = [_home(value) for value in scan.split(site.inputs).rows]
    homeless = [x for x, home in zip(inputs, homes) if home is None]

    def loop(copies: Sequence[Any] = (), sinks: Sequence[Any] = ()) -> list[Any]:
        for ref, x in zip(copies, homeless):
            ref[...] = widen(x).reshape(ref.shape)
        unused = iter(copies)
        sources = [home or (next(unused), ()) for home in homes]

        def step(index: Array, carry: list[Any]) -> list[Any]:
            index = count - 1 - index if site.params["reverse"] else index
            slabs = [ref[(*outer, pl.ds(index, 1))] for ref, outer in sources]
            slabs = [narrow(slab.reshape(x.shape[1:]), x.dtype) for slab, x in zip(slabs, inputs)]
            results = evaluate(site.params["jaxpr"], [*fixed, *carry, *slabs])
            for ref, y, aval in zip(sinks, results[carried:], outputs):
                ref[pl.ds(index, 1)] = widen(jnp.asarray(y, aval.dtype)).reshape(1, *ref.shape[1:])
            return [jnp.asarray(new, old.dtype) for new, old in zip(results, start)]

        carry = _repeat(count, int(site.params["unroll"]), step, list(start))
        return [*map(widen, carry), *(ref[...].reshape(y.shape) for ref, y in zip(sinks, outputs))]

    buffers = [_stack_for(x) for x in homeless], [_stack_for(y) for y in outputs]
    results = pl.run_scoped(loop, *buffers) if homeless or outputs else loop()
    return [narrow(x, var.aval.dtype) for x, var in zip(results, site.eqn.outvars)]
