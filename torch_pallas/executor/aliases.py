"""Which aliased inputs and outputs can live in one array, so that an update touches only its blocks."""

import numpy as np

from torch_pallas._private import kernels, refs
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call


def shared_pairs(call: Call) -> dict[int, int]:
    """Map each input ref that the body uses, and that shares an array with an output, to that output."""
    analysis = analyse(call)
    pairs = ((source, call.first_output + result) for source, result in call.aliases)
    used = lambda ref: ref >= len(call.prefetch) and (analysis.is_read(ref) or analysis.is_written(ref))
    return {source: result for source, result in pairs if used(source) and _shares(call, source, result)}


def _shares(call: Call, source: int, result: int) -> bool:
    analysis = analyse(call)
    if kernels.ALIASES_SEE_WRITES or is_one_ref(call, source, result):
        return True
    if analysis.is_written(source):
        return False
    # Where data places the blocks, two arrays would cost a copy of the cache, and lose repeated updates.
    return analysis.placements[result].data_dependent or keeps_pace(call, source, result)


def is_one_ref(call: Call, source: int, result: int) -> bool:
    """Whether both are left in the chip's main memory, where the kernel sees one buffer under two names."""
    pair = call.operands[source], call.operands[result]
    return all(o.ref_shape == o.shape and refs.in_main_memory(o.memory_space) for o in pair)


def same_blocks(call: Call, source: int, result: int) -> bool:
    """Whether the two get the same block at every step."""
    read, written = (analyse(call).placements[ref] for ref in (source, result))
    if call.operands[source].block != call.operands[result].block:
        return False
    if read.known and written.known:
        return all(np.all(a == b) for a, b in zip(read.indices, written.indices))
    return str(call.index_map_jaxpr(source)) == str(call.index_map_jaxpr(result))


def keeps_pace(call: Call, source: int, result: int) -> bool:
    """Whether each step reads the very block that it alone writes."""
    analysis = analyse(call)
    if not analysis.placements[result].known or not same_blocks(call, source, result):
        return False
    return not analysis.revisited(result) and not analysis.blocks_overlap(result)
