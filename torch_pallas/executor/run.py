"""Run the grid as a loop that carries only the refs that the body writes."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pallas._private import discharge
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.emit import apply
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call


def execute(
    call: Call, args: Sequence[Any], *, tuned: bool = True, differentiable: bool = False
) -> list[Any]:
    """Return what `call` computes from `args`, as plain JAX."""
    return apply(call, args, _run)


def run_program(program: Program, *, tuned: bool = True, differentiable: bool = False) -> Program:
    """Replace every kernel in `program` with plain JAX."""
    return program.map_calls(
        lambda call, args: execute(call, args, tuned=tuned, differentiable=differentiable)
    )


def _run(call: Call, args: Sequence[Any]) -> list[Any]:
    sizes = iter(args)
    grid = [next(sizes) if size is None else size for size in call.grid]
    given = list(args[call.dynamic_sizes :])
    step, scratch = discharge.stepper(call.equation)
    sources = {result: given[source] for source, result in call.aliases}
    arrays = given + [sources.get(n, jnp.zeros(o.shape, o.dtype)) for n, o in enumerate(call.outputs)]
    arrays = [
        jnp.pad(array, [(0, -size % max(block, 1)) for size, block in zip(o.shape, o.block_shape)])
        if o.shape
        else array
        for o, array in zip(call.operands, arrays)
    ] + [jnp.zeros(aval.shape, aval.dtype) for aval in scratch]
    written = [ref for ref in range(len(arrays)) if analyse(call).is_written(ref)]
    blocked = range(len(call.prefetch), len(call.operands))

    def body(number: Any, carry: dict[int, Any]) -> dict[int, Any]:
        ids = [jnp.int32(number // math.prod(grid[a + 1 :]) % size) for a, size in enumerate(grid)]
        held = [carry.get(ref, array) for ref, array in enumerate(arrays)]
        found = discharge.starts(call.equation, ids, grid, held[: len(call.prefetch)])
        starts = {ref: [jnp.int32(s) for s in start] for ref, start in zip(blocked, found)}
        values = list(held)
        for ref, start in starts.items():
            operand = call.operands[ref]
            values[ref] = lax.dynamic_slice(held[ref], start, operand.block_shape).reshape(operand.ref_shape)
        values = step(ids, grid, values)
        for ref in set(written) & set(starts):
            block = values[ref].reshape(call.operands[ref].block_shape)
            values[ref] = lax.dynamic_update_slice(held[ref], block, starts[ref])
        return {ref: values[ref] for ref in written}

    final = lax.fori_loop(0, math.prod(grid), body, {ref: arrays[ref] for ref in written})
    return [
        lax.slice(final.get(ref, arrays[ref]), [0] * len(operand.shape), operand.shape)
        for ref, operand in enumerate(call.outputs, call.first_output)
    ]
