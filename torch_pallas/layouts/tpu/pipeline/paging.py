"""Keep a table in HBM, and read it through a cache in SMEM.

    table[i, j]      becomes      page, offset = divmod(i * width + j, 1024)
                                  if tags[line of page] != page: copy the page to that line, and wait
                                  cache[line * 1024 + offset]

Blocks that the table places are fetched by the body, one step ahead, as Pallas's own pipeline would.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import refs
from torch_pallas._private.types import Array, Equation, Ref, Shaped
from torch_pallas.executor.indices import TRACED, Index, clamp, index, plus, times, typed
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.interpret import INLINE, Rules, evaluate
from torch_pallas.ir.operands import (
    Change,
    Refs,
    Relayout,
    change_operands,
    padding,
    round_up,
)
from torch_pallas.ir.record import Call, Operand, space_of
from torch_pallas.ir.window import Window
from torch_pallas.layouts.tpu.blocks import reshaping
from torch_pallas.layouts.tpu.blocks.staging import all_of, copy
from torch_pallas.layouts.tpu.pipeline.dimension_semantics import in_order, parallel_axes
from torch_pallas.layouts.tpu.tiling import REGISTER
from torch_pallas.rewrites.tpu.moves import narrow, wide_type
from torch_pallas.targets import TpuTarget

PAGE = REGISTER  # words: XLA's tile for a long vector, which a copy cannot split


def _lines(target: TpuTarget) -> int:
    return max(1, target.smem_bytes // (16 * 4 * PAGE))


def cache_bytes(target: TpuTarget) -> int:
    return 4 * PAGE * _lines(target)


def flat_index(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    terms = (times(index(i), math.prod(shape[axis + 1 :])) for axis, i in enumerate(indices))
    return typed(functools.reduce(plus, terms, 0))


def reading(ref: object, table: Shaped, load: Callable[[Index], Array]) -> Rules:
    """Rules under which `ref` stands for `table`, whose elements `load` gives by their flat index."""

    def get(eqn: Equation, *args: Any) -> Any:
        if args[0] is not ref:
            return NotImplemented
        *_, window = Window.whole(table.shape, TRACED).through(
            refs.decode_access(eqn, args).transforms, TRACED
        )
        return load(flat_index([span.start for span in window.spans], table.shape))

    return {**INLINE, "get": get}


def left_in_hbm(call: Call, table: int) -> Call:
    """Make the table an input in HBM. It becomes the first of them, if it was prefetched."""
    in_hbm = call.operands[table].in_hbm()
    if table >= len(call.prefetch):
        return change_operands(call, {table: Change(in_hbm)})
    refs = Refs(call)
    del refs.prefetch[table]
    refs.inputs = {table: in_hbm, **refs.inputs}
    return refs.apply(body=lambda old, _: call.body(*old))


def paged(call: Call, table: int, readers: Sequence[int], target: TpuTarget, why: str) -> Call:
    """`readers` are the refs whose index maps read the table."""
    old, jaxpr, lines, rank = call.operands[table], call.jaxpr, _lines(target), len(call.grid)
    is_input = lambda ref: (
        ref < call.first_output and not call.is_aliased(ref) and not analyse(call).is_written(ref)
    )
    fetched = [ref for ref in readers if is_input(ref) and space_of(call.operands[ref]) == "vmem"]
    size, dtype = round_up(math.prod(old.shape), PAGE), wide_type(old.dtype)
    as_pages = lambda x: jnp.pad(x.astype(dtype).reshape(-1), (0, size - x.size))
    flat = Operand.whole(old.name, old.replace(shape=(size,), dtype=dtype), old.memory_space)
    changes = {table: Change(flat, relayout=Relayout("pages", as_pages, lambda x: x))}
    for ref, operand in ((ref, call.operands[ref]) for ref in readers):
        whole = operand.replace(shape=reshaping.reach_of(operand))
        changes[ref] = Change(whole.in_hbm(), relayout=padding(operand.shape, whole.shape))
    scratch = [
        pltpu.SMEM((lines * PAGE,), dtype),
        pltpu.SMEM((lines,), np.int32),
        pltpu.SemaphoreType.DMA(()),
    ]
    for operand in (call.operands[ref] for ref in fetched):
        buffers = pltpu.VMEM((2, *operand.ref_shape), operand.dtype)
        scratch += [buffers, pltpu.SMEM((2,), np.int32), pltpu.SemaphoreType.DMA((2,))]
    moved = change_operands(call, changes)
    donors = range(call.first_output, moved.first_output)  # which `change_operands` may have added

    def body(*body_refs: Any) -> None:
        given = [ref for n, ref in enumerate(body_refs[: -len(scratch)]) if n not in donors]
        (cache, tags, done, *own), step = body_refs[-len(scratch) :], [pl.program_id(a) for a in range(rank)]
        first, scalars = all_of([i == 0 for i in step]), given[: len(call.prefetch)]

        @pl.when(first)
        def _() -> None:
            for line in range(lines):
                tags[line] = np.int32(-1)

        source = given[table]
        rules = reading(source, old, lambda at: narrow(_cached(source, cache, tags, done, at), old.dtype))

        def block(ref: int, array: Ref) -> Callable[[Sequence[Array]], tuple[list[Index], Any]]:
            def at(step: Sequence[Array]) -> tuple[list[Index], Any]:
                operand, mapped = (
                    call.operands[ref],
                    evaluate(call.index_map_jaxpr(ref), [*step, *scalars], rules),
                )
                indices = [clamp(index(i), operand.index_limit(dim) - 1) for dim, i in enumerate(mapped)]
                starts = [times(i, n) for i, n in zip(indices, operand.block_shape)]
                return indices, reshaping.window(array, operand, starts)

            return at

        for ref in readers:
            at, n = block(ref, given[ref]), 3 * fetched.index(ref) if ref in fetched else None
            given[ref] = at(step)[1] if n is None else _fetched(at, step, *own[n : n + 3])
        evaluate(jaxpr, given, rules)

    cost = "the kernel waits for each page" + "; no two cores share the grid" * (
        target.cores > 1 and bool(parallel_axes(call))
    )
    done = left_in_hbm(moved.replace(body=body, scratch=(*call.scratch, *scratch)), table)
    done = in_order(done, range(rank)).noting(
        "paged a table in from HBM as it is read", why, argument=old.name, cost=cost
    )
    for ref in readers:
        cost = None if ref in fetched else "the copies do not overlap the body"  # type: ignore[assignment]
        done = done.noting(
            "fetched blocks in the body",
            "an index map cannot read HBM",
            argument=call.operands[ref].name,
            cost=cost,
        )
    return done


def _cached(table: Ref, cache: Ref, tags: Ref, done: Ref, at: Index) -> Array:
    at = jnp.asarray(at, np.int32)
    page = at >> (PAGE.bit_length() - 1)
    # Rows that are read together often lie a power of two apart.
    line = (page ^ (page >> 4) ^ (page >> 8)) & (tags.shape[0] - 1)

    @pl.when(tags[line] != page)
    def _() -> None:
        ends = (
            ref.at[pl.ds(pl.multiple_of(n * PAGE, PAGE), PAGE)] for ref, n in ((table, page), (cache, line))
        )
        copy(*ends, done)  # type: ignore[call-arg]
        tags[line] = page

    return cache[line * PAGE + (at & (PAGE - 1))]


def _fetched(
    block: Callable[[Sequence[Array]], tuple[list[Index], Any]],
    step: Sequence[Array],
    buffers: Ref,
    state: Ref,
    done: Ref,
) -> Ref:
    """Return this step's block, and start on the next one's if that differs. `state` is (buffer, is in flight)."""
    (here, window), later, carries = block(step), list[Array](), jnp.asarray(True)
    for axis in reversed(range(len(step))):
        is_last = step[axis] == pl.num_programs(axis) - 1
        later.insert(0, jnp.where(carries, jnp.where(is_last, 0, step[axis] + 1), step[axis]))
        carries &= is_last
    there, coming = block(later)
    transfer = lambda source, slot: pltpu.make_async_copy(source, buffers.at[slot], done.at[slot])

    @pl.when(all_of([i == 0 for i in step]))
    def _() -> None:
        state[0], state[1] = np.int32(0), np.int32(1)
        transfer(window, 0).start()

    slot, moves = state[0], ~carries & ~jnp.asarray(all_of([a == b for a, b in zip(here, there)]))
    pl.when(moves)(lambda: transfer(coming, 1 - slot).start())
    pl.when(state[1] != 0)(lambda: transfer(window, slot).wait())
    state[0], state[1] = jnp.where(moves, 1 - slot, slot), moves.astype(np.int32)
    return buffers.at[slot]
