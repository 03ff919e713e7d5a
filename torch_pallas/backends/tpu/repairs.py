"""Repair each call of a program for a TPU, or with `fallback` run it as plain XLA."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch_pallas import executor
from torch_pallas._private import mosaic, mosaic_rules
from torch_pallas.backends.tpu import trial
from torch_pallas.backends.tpu.passes import PASSES, Lowering
from torch_pallas.errors import KernelWarning, UnsupportedError
from torch_pallas.ir.analyses.ranges import Range, Ranges, range_of_type
from torch_pallas.ir.emit import emit
from torch_pallas.ir.passes import run_passes
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call
from torch_pallas.ir.validate import check_addressable
from torch_pallas.layouts import four_bits
from torch_pallas.layouts.meshes import on_grids_if_possible
from torch_pallas.layouts.tpu.optimize.search import UNJUDGED
from torch_pallas.layouts.tpu.pipeline.constant_tables import with_constant_tables
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.rewrites.values import read_body
from torch_pallas.targets import TpuTarget


def repair(program: Program, target: TpuTarget, *, fallback: bool = False) -> Program:
    refused: set[Call] = set()

    def repair_or_refuse(call: Call) -> Call:
        try:
            known = with_constant_tables(call, sites()) if call.prefetch else call
            repaired = _repair_call(call, known, program, target, _operand_ranges(call, ranges))
            if fallback and not trial.check(repaired, program.name, target):
                return repaired.guarding(*UNJUDGED)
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
        return executor.execute(call, args, for_cpu=False) if call in refused else emit(call, args)

    with mosaic.on_chip(target):
        program = _with_known_types(program, target, fallback)
        on_grids = on_grids_if_possible(program, for_tpu=True)
        ranges = functools.cache(lambda: Ranges(on_grids.jaxpr))
        sites = functools.cache(lambda: read_body(on_grids.jaxpr, None).sites)
        repaired = on_grids.repair_calls(repair_or_refuse, place)
    repaired = repaired.replace(unrepaired=program)
    # A mesh of cores that needs nothing reaches the compiler as the user wrote it.
    return program if on_grids is not program and repaired.rewrites == program.rewrites else repaired


def _with_known_types(program: Program, target: TpuTarget, fallback: bool) -> Program:
    """A v3 has no 4-bit types, and early libtpu releases have no 4-bit float."""
    lacking = [four_bits.INT4, four_bits.UINT4] if target.generation < 4 else []
    lacking += [four_bits.FLOAT4] if lacking or mosaic_rules.is_early_stack() else []
    try:
        return four_bits.without_four_bits(program, str(target), lacking)
    except UnsupportedError:
        if not fallback:  # under which each call that holds such a type is refused in its turn
            raise
        return program


def _operand_ranges(call: Call, ranges: Callable[[], Ranges]) -> list[Range]:
    """Bound what each scalar prefetch array and input holds, from the code that makes it."""
    given = call.operands[: call.first_output]
    if call.original is None or not any(operand.dtype.kind in "iu" for operand in given):
        return [range_of_type(operand.dtype) for operand in given]
    return [ranges()[atom] for atom in call.original.invars[call.dynamic_sizes :]]


def _repair_call(
    call: Call, known: Call, program: Program, target: TpuTarget, operands: Sequence[Range]
) -> Call:
    """`known` is `call` with the values of its constant tables."""
    if call.original is not None and not mosaic.is_tensor_core_call(call.original):
        return call
    unused = mosaic.dropped_results(call.original) if call.original is not None else []
    repaired = run_passes(
        PASSES,
        known,
        Lowering(program, target, Tiling(target.generation, mosaic.is_lenient()), unused, operands),
    )
    if repaired is known:
        return call
    if repaired.original is None:
        check_addressable(call, f"be repaired for {target}")
    return repaired
