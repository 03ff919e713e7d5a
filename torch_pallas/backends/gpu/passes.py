"""The repairs that a GPU needs before a call is translated, in order, each beside its reason."""

from dataclasses import dataclass

from torch_pallas._private import gpu, refs
from torch_pallas.backends.gpu import policy
from torch_pallas.backends.gpu.resources import Room
from torch_pallas.executor.generator import without_generator
from torch_pallas.ir.passes import Pass
from torch_pallas.ir.record import Call
from torch_pallas.ir.validate import with_idle_blocks_in_range
from torch_pallas.layouts import buffers, recasts, tidying
from torch_pallas.layouts.complex_numbers import without_complex_numbers
from torch_pallas.layouts.written_tables import repair_written_tables
from torch_pallas.targets import GpuTarget


@dataclass
class Lowering(buffers.Sharing):
    target: GpuTarget
    unused: frozenset[int]  # the outputs that the program drops


def _as_triton(call: Call, to: Lowering) -> Call:
    why = f"the installed JAX does not lower this pallas_call with Mosaic GPU for {to.target}"
    return (
        call.noting("lowered a Mosaic GPU kernel with Triton", why)
        if gpu.back_end_of(call) == "mosaic_gpu"
        else call
    )


PASSES: list[Pass[Lowering]] = [
    Pass("Mosaic GPU", _as_triton),
    Pass("idle blocks", lambda call, to: with_idle_blocks_in_range(call)),
    # Triton has loops, loads and stores, and none of a TPU's pipelines or its generator.
    Pass("for loops", lambda call, to: tidying.without_for_loops(call)),
    Pass("batched loops", lambda call, to: tidying.with_scalar_conditions(call)),
    Pass("new semaphores", lambda call, to: tidying.with_new_refs_as_scratch(call, refs.EMPTY)),
    Pass("pipelines", lambda call, to: tidying.without_pipelines(call)),
    Pass("random bits", lambda call, to: without_generator(call)),
    Pass("written tables", lambda call, to: repair_written_tables(call)),
    Pass("bitcast refs", lambda call, to: recasts.without_bitcast_refs(call)),
    Pass("complex numbers", lambda call, to: without_complex_numbers(call, str(to.target))),
    # Every program sees the same global memory, so what one writes there orders it with the others.
    Pass("unused outputs", lambda call, to: tidying.dropping_outputs(call, to.unused)),
    Pass("aliases", lambda call, to: to.merge_aliases(call)),
    # The steps whose output blocks a table chooses would run on one of the card's hundred or so multiprocessors.
    Pass("owners", lambda call, to: call if to.watching or to.in_place else policy.among_owners(call)),
]
# A program's values live in its registers. This runs again with less room until the kernel fits.
TILES: Pass[Room] = Pass("tiles", policy.in_tiles)
