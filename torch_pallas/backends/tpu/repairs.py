"""Apply the repairs that a TPU needs, in order."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from torch_pallas import executor
from torch_pallas._private import mosaic
from torch_pallas.backends.tpu import trial
from torch_pallas.errors import KernelWarning, UnsupportedError
from torch_pallas.ir.emit import emit
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call
from torch_pallas.layouts.tidying import without_for_loops
from torch_pallas.layouts.tpu import (
    accesses,
    aliases,
    blocks,
    copies,
    fitting,
    hbm,
    hulls,
    indexing,
    negatives,
    revisits,
    semantics,
    sharing,
    small,
    tables,
)
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.rewrites.tpu import rewrite
from torch_pallas.targets import TpuTarget

_ROUNDS = 3


def repair(program: Program, target: TpuTarget, *, fallback: bool = False) -> Program:
    refused: set[Call] = set()

    def repair_or_refuse(call: Call) -> Call:
        try:
            repaired = _repair_call(call, program, target)
            if fallback:
                trial.check(repaired, program.name, target)
            return repaired
        except UnsupportedError as error:
            error.location = error.location or call.location
            if not fallback:
                raise
            warnings.warn(f"{error}\n  It runs as plain XLA instead.", KernelWarning, stacklevel=2)
            noted = call.noting("ran the call as plain XLA", error.summary, error.location, cost="no kernel")
            refused.add(noted)
            return noted

    def place(call: Call, args: Sequence[Any]) -> Sequence[Any]:
        return executor.execute(call, args, tuned=False) if call in refused else emit(call, args)

    with mosaic.on_chip(target):
        return program.repair_calls(repair_or_refuse, place)


def _repair_call(call: Call, program: Program, target: TpuTarget) -> Call:
    if call.original is not None and not mosaic.is_tensor_core_call(call.original):
        return call
    unused = mosaic.dropped_results(call.original) if call.original is not None else []
    name, tiling = program.name, Tiling(target.generation, mosaic.is_lenient())
    call = tables.repair_written_tables(tables.repair_schedules(call, program))
    call = without_for_loops(semantics.repair_parameters(call))
    call = copies.repair_copies(call, tiling)
    call = negatives.repair_negative_indices(indexing.repair_indexing(call))
    call = sharing.repair_shared_pairs(call, tiling)
    call = semantics.repair_parallel_axes(call, unused, target.cores)
    call = hbm.repair_direct_use(call, tiling)
    call = revisits.repair_order(call)
    finish = functools.partial(_finish, target, tiling, unused)
    return fitting.fit(call, name, target, tiling, finish, lambda done: trial.overflows(done, name, target))


def _finish(target: TpuTarget, tiling: Tiling, unused: Sequence[int], call: Call, spill: bool) -> Call:
    # Rewrites come first, since they may change an operand's dtype and so its tiling.
    call = rewrite(call, target)
    call = small.repair_scalar_operands(call, tiling)
    call = small.repair_packed_vectors(call, tiling)
    call = hbm.serve_from_hbm(call, tiling, hbm.windowed_refs(call, tiling) if spill else ())
    call = revisits.repair_written_inputs(call, tiling)
    call = revisits.repair_revisits(call, tiling)
    call = hulls.repair_element_inputs(call, tiling)
    call = blocks.repair_missing_grid(blocks.repair_blocks(call, tiling))
    call = aliases.repair_aliases(call)
    call = semantics.repair_parallel_axes(call, unused, target.cores)
    # Repaired accesses compute on values, and rewritten operations access scratch.
    for _ in range(_ROUNDS):
        before = accesses.repair_accesses(small.repair_scratch(call, tiling), tiling)
        call = before if before.original is not None else rewrite(before, target)
        if call is before:
            break
    return call
