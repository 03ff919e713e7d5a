"""Keep an output in HBM, and let the kernel itself copy each block in and out in the grid's order."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private.types import Ref
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import Change, change_operands, step_of, with_donor
from torch_pallas.ir.record import Call
from torch_pallas.layouts.tpu.blocks.enclosing_tiles import EnclosingTiles, enclosing_tiles_of
from torch_pallas.layouts.tpu.pipeline.dimension_semantics import in_order
from torch_pallas.layouts.tpu.tiling import Tiling


def copy(source: Ref, destination: Ref, semaphore: Any) -> None:
    transfer = pltpu.make_async_copy(source, destination, semaphore)
    transfer.start()
    transfer.wait()


def all_of(conditions: Sequence[Any]) -> Any:
    return functools.reduce(operator.and_, conditions) if conditions else True


def stage(call: Call, output: int, tiling: Tiling) -> tuple[Call, EnclosingTiles]:
    call = with_donor(call, output) if call.first_output + output in call.donors else call
    ref, jaxpr, rank = call.first_output + output, call.jaxpr, len(call.grid)
    enclosing, usage = enclosing_tiles_of(call, ref, tiling), analyse(call).usages[ref]
    replaces = (
        enclosing.shape == enclosing.operand.block_shape
        and usage.overwrites.all()
        and not usage.reads_old.any()
    )

    def body(*refs: Ref) -> None:
        *refs, buffer, resident, semaphore = refs  # type: ignore[assignment]
        step = step_of(call, refs)
        bases = enclosing.bases(step)
        first = all_of([index == 0 for index in step[:rank]])

        def in_hbm(starts: Sequence[Any]) -> Any:
            parts = zip(starts, enclosing.shape, enclosing.padded, enclosing.tiles)
            return refs[ref].at[
                tuple(
                    slice(None) if n == end else pl.ds(pl.multiple_of(s, tile), n)
                    for s, n, end, tile in parts
                )
            ]

        def remember() -> None:
            for axis, base in enumerate(bases):
                resident[axis] = jnp.asarray(base, jnp.int32)
            if not replaces:
                copy(in_hbm(bases), buffer, semaphore)

        pl.when(first)(remember)

        @pl.when(~all_of([resident[axis] == base for axis, base in enumerate(bases)]))
        def _() -> None:
            copy(buffer, in_hbm([resident[axis] for axis in range(len(bases))]), semaphore)
            remember()

        evaluate(jaxpr, [*refs[:ref], enclosing.view(buffer, *step), *refs[ref + 1 :]])
        last = all_of([index == pl.num_programs(axis) - 1 for axis, index in enumerate(step[:rank])])
        pl.when(last)(lambda: copy(buffer, in_hbm(bases), semaphore))

    padded = enclosing.operand.replace(shape=enclosing.padded).in_hbm()
    scratch = (
        pltpu.VMEM(enclosing.shape, padded.dtype),
        pltpu.SMEM((len(enclosing.shape),), jnp.int32),
        pltpu.SemaphoreType.DMA(()),
    )
    changes = {ref: Change(padded, relayout=enclosing.relayout)}
    if (source := call.donors.get(ref)) is not None:
        changes[source] = Change(padded.replace(name=call.operands[source].name), relayout=enclosing.relayout)
    staged = change_operands(call, changes).replace(body=body, scratch=(*call.scratch, *scratch))
    return in_order(staged, range(rank)), enclosing
