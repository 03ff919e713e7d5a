"""Tables of scalars that together do not fit in SMEM. Each, from the largest down, gets the first of these that helps.

1. It is flattened, if it is the padding of its rows that does not fit.
2. If only index maps read it, what they give at each step is worked out before the call, in smaller tables.
3. It stays in HBM, and the body reads it through a cache of pages. An index map cannot do that, so the kernel
   fetches the blocks that depend on the table itself.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Equation, Shaped
from torch_pallas.errors import UnsupportedError
from torch_pallas.executor import blocks
from torch_pallas.executor.machine import Machine
from torch_pallas.executor.memory.storage import Mode
from torch_pallas.executor.run import RULES
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import Change, Relayout, change_operands, round_up
from torch_pallas.ir.record import Call, Operand, describe, space_of
from torch_pallas.ir.window import is_plain
from torch_pallas.layouts.tidying import without_pipelines
from torch_pallas.layouts.tpu import tiling
from torch_pallas.layouts.tpu.pipeline import paging
from torch_pallas.layouts.tpu.vmem import size_text
from torch_pallas.schedule.remap import Remap
from torch_pallas.targets import TpuTarget


def repair_large_tables(call: Call, target: TpuTarget) -> Call:
    fits = lambda call: sum(_sizes(call).values()) <= target.smem_bytes
    if fits(call):
        return call
    call, why = without_pipelines(call), f"the tables do not fit in {size_text(target.smem_bytes)} of SMEM"
    while not fits(call):
        sizes = _sizes(call)
        tables = sorted((ref for ref in sizes if _is_table(call, ref)), key=sizes.__getitem__, reverse=True)
        padded = [ref for ref in tables if sizes[ref] > _words(call.operands[ref]) * 4 + 4 * tiling.LANES]
        spare = sum(sizes[ref] - 4 * _words(call.operands[ref]) for ref in padded)
        if padded and sum(sizes.values()) - spare <= target.smem_bytes:
            name = call.operands[padded[0]].name
            call = _flattened(call, padded[0]).noting("flattened a table", why, argument=name)
        elif tables and sizes[tables[0]] > 2 * paging.cache_bytes(target):
            call = _without(call, tables[0], target, why)
        else:
            break
    # How a chip pads a table is the compiler's to say.
    if sum(4 * _words(call.jaxpr.invars[ref].aval) for ref in _sizes(call)) > target.smem_bytes:
        raise _refusal(call, target)
    return call


def _words(array: Shaped) -> int:
    return -(-math.prod(array.shape) // tiling.packing(array.dtype))


def _sizes(call: Call) -> dict[int, int]:
    """The bytes of each ref in SMEM, whose rows are padded to whole lanes."""
    sizes = {}
    for ref, aval in enumerate(var.aval for var in call.jaxpr.invars):
        if (ref < len(call.prefetch) or space_of(aval) == "smem") and tiling.is_plain(aval.dtype):
            width = aval.shape[-1] if len(aval.shape) > 1 else 0
            sizes[ref] = 4 * _words(aval) * (round_up(width, tiling.LANES) or 1) // (width or 1)
    return sizes


def _readers(call: Call, table: int) -> dict[int, list[Equation]]:
    """The uses of the table in each index map that has some."""
    maps = {
        ref: jaxprs.opened(call.index_map_jaxpr(ref)) for ref in call.blocked if table < len(call.prefetch)
    }
    uses = {ref: list(uses_of(jaxpr, jaxpr.invars[len(call.grid) + table])) for ref, jaxpr in maps.items()}
    return {ref: eqns for ref, eqns in uses.items() if eqns}


def _is_table(call: Call, ref: int) -> bool:
    """Whether the ref is a whole input, of which nothing but single elements is ever loaded."""
    if ref >= call.first_output or call.operands[ref].ref_shape != call.operands[ref].shape:
        return False
    uses = [
        *uses_of(call.jaxpr, call.jaxpr.invars[ref]),
        *(e for each in _readers(call, ref).values() for e in each),
    ]
    is_scalar_load = lambda eqn: (
        eqn.primitive.name == "get"
        and not eqn.outvars[0].aval.shape
        and all(map(is_plain, refs.transforms_of(eqn)))
    )
    is_placed = all(call.operands[reader].is_tiled for reader in _readers(call, ref))
    return all(map(is_scalar_load, uses)) and is_placed and ref not in dict(call.aliases)


def _flattened(call: Call, table: int) -> Call:
    old, jaxpr = call.operands[table], call.jaxpr
    flat = Operand.whole(old.name, old.replace(shape=(math.prod(old.shape),)), old.memory_space)
    rules = lambda ref: paging.reading(ref, old, ref.__getitem__)
    changes = {table: Change(flat, relayout=Relayout("flat", jnp.ravel, lambda x: x.reshape(old.shape)))}
    for ref in _readers(call, table):

        def index_map(*step: Any, ref: int = ref) -> tuple[Any, ...]:
            return tuple(evaluate(call.index_map_jaxpr(ref), step, rules(step[len(call.grid) + table])))

        changes[ref] = Change(call.operands[ref].replace(index_map=index_map))
    return change_operands(call, changes).replace(
        body=lambda *body_refs: evaluate(jaxpr, body_refs, rules(body_refs[table]))
    )


def _without(call: Call, table: int, target: TpuTarget, why: str) -> Call:
    name, readers = call.operands[table].name, list(_readers(call, table))
    placements = analyse(call).placements
    entries = [
        math.prod(call.grid[axis] or math.inf for axis in axes)
        for ref in readers
        for axes in placements[ref].axes
        if axes
    ]
    if readers and 4 * sum(entries) <= min(target.smem_bytes, _sizes(call)[table]) // 2:
        call, count = _looked_up(call, readers), len(call.prefetch)
        table += len(call.prefetch) - count
        what = "worked out the index maps that read a table before the call"
        call = call.noting(what, why, argument=name, cost="a gather")
    if _readers(call, table) or not analyse(call).is_unused(table):
        return paging.paged(call, table, list(_readers(call, table)), target, why)
    return paging.left_in_hbm(call, table)


def _looked_up(call: Call, readers: Sequence[int]) -> Call:
    """Give each index of the readers' blocks a table of its own, over the axes that it depends on."""
    count, rank, sizes = len(call.prefetch), len(call.grid), call.dynamic_sizes
    indices = [(ref, dim) for ref in readers for dim in range(len(call.operands[ref].shape))]
    axes = {(ref, dim): sorted(analyse(call).placements[ref].axes[dim]) for ref, dim in indices}
    extents = {index: [call.grid[axis] or 1 for axis in axes[index]] for index in indices}

    def table_of(ref: int, dim: int, scalars: Sequence[Array], grid: Sequence[Any]) -> Array:
        def entry(number: Array) -> Array:
            ids = dict(zip(axes[ref, dim], jnp.unravel_index(number, extents[ref, dim])))
            machine = Machine(RULES, Mode(for_cpu=False), [ids.get(axis, 0) for axis in range(rank)], grid)
            return jnp.asarray(blocks.mapped(call, ref, machine, scalars)[dim], np.int32)

        return jax.vmap(entry)(jnp.arange(math.prod(extents[ref, dim]), dtype=np.int32))

    def before(*args: Array) -> list[Array]:
        given, scalars = iter(args), args[sizes : sizes + count]
        grid = [next(given) if size is None else size for size in call.grid]
        return [*args[:sizes], *(table_of(*index, scalars, grid) for index in indices), *args[sizes:]]

    def placed(ref: int) -> Operand:
        def index_map(*step: Any) -> tuple[Any, ...]:
            own = [(index, table) for index, table in zip(indices, step[rank:]) if index[0] == ref]
            return tuple(table[paging.flat_index([step[a] for a in axes[i]], extents[i])] for i, table in own)

        return call.operands[ref].replace(index_map=index_map)

    names = {(ref, dim): f"index {dim} of {call.operands[ref].name}" for ref, dim in indices}
    tables = tuple(Operand.table(name, math.prod(extents[index])) for index, name in names.items())
    return Remap.resized(call, {}, tables=tables).apply({ref: placed(ref) for ref in readers}).around(before)


def _refusal(call: Call, target: TpuTarget) -> UnsupportedError:
    sizes, avals = _sizes(call), [var.aval for var in call.jaxpr.invars]
    names = [*(operand.name for operand in call.operands), *["scratch"] * len(call.scratch)]
    return UnsupportedError(
        f"{call.name} cannot run on {target}: it needs {size_text(sum(sizes.values()))} of SMEM, and the chip has "
        f"{size_text(target.smem_bytes)}.",
        location=call.location,
        details=[f"{names[ref]}  {describe(avals[ref])}  {size_text(size)}" for ref, size in sizes.items()],
        remedy="A table is paged in if it is a whole input that the kernel only loads single elements from.",
    )
