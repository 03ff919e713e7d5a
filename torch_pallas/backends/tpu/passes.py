"""The repairs that a TPU needs, in order, each beside the rule of the chip that it serves."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch_pallas._private import refs
from torch_pallas.backends.tpu import trial
from torch_pallas.ir.analyses.ranges import Range
from torch_pallas.ir.passes import Pass, run_passes, until_stable
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call
from torch_pallas.ir.validate import with_idle_blocks_in_range
from torch_pallas.layouts import tidying
from torch_pallas.layouts.complex_numbers import without_complex_numbers
from torch_pallas.layouts.tpu import fitting
from torch_pallas.layouts.tpu.accesses import copies, guards, hbm, index_arrays, loads_and_stores
from torch_pallas.layouts.tpu.blocks import cheapest, enclosing_tiles, low_rank, unsqueezing
from torch_pallas.layouts.tpu.optimize import search
from torch_pallas.layouts.tpu.pipeline import (
    aliased_outputs,
    dimension_semantics,
    large_tables,
    prefetch_tables,
    revisits,
    shared_pairs,
    stale_memory,
)
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.layouts.written_tables import repair_written_tables
from torch_pallas.rewrites.registry import rewrite_for_tpu
from torch_pallas.rewrites.tpu.choices import Choices
from torch_pallas.targets import TpuTarget


@dataclass(frozen=True)
class Lowering:
    program: Program
    target: TpuTarget
    tiling: Tiling
    unused: Sequence[int]  # the outputs that the program drops
    operands: Sequence[Range]  # what the user's scalar prefetch arrays and inputs may hold
    spill: bool = False  # whether to leave large arrays in HBM
    choices: Choices = field(default_factory=Choices)  # the ways that the search is trying


def _fit(call: Call, to: Lowering) -> Call:
    """Run `LAYOUT`, and again on smaller blocks for as long as the result does not fit."""
    lay_out = lambda call, spill: run_passes(LAYOUT, call, replace(to, spill=spill))
    overflows = lambda done: trial.overflows(done, to.program.name, to.target)
    return fitting.fit(call, to.program.name, to.target, to.tiling, lay_out, overflows)


def _repair_copied_blocks(call: Call, to: Lowering) -> Call:
    return unsqueezing.repair_copied_blocks(call, lambda call: trial.lowers(call, to.program.name, to.target))


def _optimize(call: Call, to: Lowering) -> Call:
    finish = lambda call, choices: _repair_copied_blocks(_fit(call, replace(to, choices=choices)), to)
    check = lambda call: trial.check(call, to.program.name, to.target)
    return search.fastest(call, search.Bench(to.target, to.tiling, finish, check, bool(to.program.optimize)))


def _serve_from_hbm(call: Call, to: Lowering) -> Call:
    return hbm.serve_from_hbm(call, to.tiling, hbm.windowed_refs(call, to.tiling) if to.spill else ())


# A chip with two cores gives each a part of a "parallel" axis, with scratch of its own.
_PARALLEL_AXES = Pass[Lowering](
    "parallel axes",
    lambda call, to: dimension_semantics.repair_parallel_axes(call, to.unused, to.target.cores),
)

PASSES: list[Pass[Lowering]] = [
    # A block is written back when the next step's differs, so a table must not lead back to it.
    Pass("unsorted schedules", lambda call, to: prefetch_tables.repair_schedules(call, to.program)),
    Pass("foreign parameters", lambda call, to: dimension_semantics.repair_parameters(call)),
    Pass("idle blocks", lambda call, to: with_idle_blocks_in_range(call)),
    Pass("for loops", lambda call, to: tidying.without_for_loops(call)),
    Pass("new refs", lambda call, to: tidying.with_new_refs_as_scratch(call, refs.FILLED)),
    Pass("bare loops", lambda call, to: tidying.with_state_in_each_while(call)),
    Pass("masks", lambda call, to: tidying.with_whole_masks(call)),
    # An address is added as it is: nothing counts it from the end or keeps it in range.
    Pass("indices", lambda call, to: guards.guard_indices(call, to.operands)),
    # Index maps read SMEM a step ahead of the body.
    Pass("written tables", lambda call, to: repair_written_tables(call)),
    Pass("stale memory", lambda call, to: stale_memory.clear_stale_memory(call, to.unused, to.target.cores)),
    Pass("complex numbers", lambda call, to: without_complex_numbers(call, str(to.target))),
    # Scalars are loaded only from SMEM, which holds 1 MiB at most.
    Pass("large tables", lambda call, to: large_tables.repair_large_tables(call, to.target)),
    # The DMA engine moves whole tiles, with no strides.
    Pass("copies", lambda call, to: copies.repair_copies(call, to.tiling)),
    # An address is one scalar: there are no gathers or atomics.
    Pass("index arrays", lambda call, to: index_arrays.repair_indexing(call)),
    # An aliased input and its output each get a buffer in VMEM.
    Pass("shared pairs", lambda call, to: shared_pairs.repair_shared_pairs(call, to.tiling)),
    _PARALLEL_AXES,
    # Only copies reach HBM.
    Pass("small arrays in HBM", lambda call, to: hbm.repair_direct_use(call, to.tiling)),
    # A block stays in VMEM only while consecutive steps use it.
    Pass("order of axes", lambda call, to: revisits.repair_order(call)),
    Pass("fit in VMEM", lambda call, to: (_fit if to.program.optimize is False else _optimize)(call, to)),
    Pass("copied blocks", _repair_copied_blocks),
]

LAYOUT: list[Pass[Lowering]] = [
    # These come first, since they may change an operand's dtype and so its tiling.
    Pass("rewrites", lambda call, to: rewrite_for_tpu(call, to.target, to.choices)),
    # SMEM holds 32-bit words, and VMEM packs narrow types down the rows of a tile.
    Pass("scalar operands", lambda call, to: low_rank.repair_scalar_operands(call, to.tiling)),
    Pass("packed vectors", lambda call, to: low_rank.repair_packed_vectors(call, to.tiling)),
    Pass("windows of HBM", _serve_from_hbm),
    # An input's block is never written back, and an output's is never fetched.
    Pass("written inputs", lambda call, to: revisits.repair_written_inputs(call, to.tiling)),
    Pass("revisits", lambda call, to: revisits.repair_revisits(call, to.tiling)),
    # A block is made of whole tiles of (8, 128), or spans its array.
    Pass("blocks by element", lambda call, to: enclosing_tiles.repair_element_inputs(call, to.tiling)),
    Pass(
        "blocks",
        lambda call, to: cheapest.repair_missing_grid(cheapest.repair_blocks(call, to.tiling, to.choices)),
    ),
    Pass("aliases", lambda call, to: aliased_outputs.repair_aliases(call)),
    _PARALLEL_AXES,
    # Loads and stores move whole registers. Repaired ones compute on values, and rewrites access scratch.
    until_stable(
        "accesses and rewrites",
        [
            Pass("scratch", lambda call, to: low_rank.repair_scratch(call, to.tiling)),
            Pass("accesses", lambda call, to: loads_and_stores.repair_accesses(call, to.tiling)),
            Pass(
                "rewrites",
                lambda call, to: call if call.original else rewrite_for_tpu(call, to.target, to.choices),
            ),
        ],
    ),
]
