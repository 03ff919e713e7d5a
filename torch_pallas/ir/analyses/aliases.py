"""What `input_output_aliases` means: when an input and its output are one array, and what passes between them.

Refs are numbered as the body's parameters are. Every target and the derived backward ask here.
"""

import numpy as np

from torch_pallas._private import kernels, refs
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.visits import visits
from torch_pallas.ir.record import Call


def shared_pairs(call: Call) -> dict[int, int]:
    """Map each input ref that the body uses, and that shares an array with an output, to that output."""
    analysis = analyse(call)
    used = lambda ref: ref >= len(call.prefetch) and (analysis.is_read(ref) or analysis.is_written(ref))
    return {
        source: result
        for result, source in call.donors.items()
        if used(source) and _shares(call, source, result)
    }


def _shares(call: Call, source: int, result: int) -> bool:
    analysis = analyse(call)
    if kernels.ALIASES_SEE_WRITES or is_one_ref(call, source, result):
        return True
    if analysis.is_written(source):
        return False
    # Where data places the blocks, two arrays would cost a copy of the cache, and lose repeated updates.
    return analysis.placements[result].data_dependent or keeps_pace(call, source, result)


def is_one_ref(call: Call, source: int, result: int) -> bool:
    """Whether the input and the output both stay in HBM, so that their two refs name one buffer."""
    pair = call.operands[source], call.operands[result]
    return all(o.ref_shape == o.shape and refs.in_main_memory(o.memory_space) for o in pair)


def same_blocks(call: Call, source: int, result: int) -> bool:
    """Whether the input and the output get the same block at every step."""
    if source < len(call.prefetch) or call.operands[source].block != call.operands[result].block:
        return False
    read, written = (analyse(call).placements[ref] for ref in (source, result))
    if read.known and written.known:
        return all(a.equals(b).all() for a, b in zip(read.known_indices, written.known_indices))
    return str(call.index_map_jaxpr(source)) == str(call.index_map_jaxpr(result))


def keeps_pace(call: Call, source: int, result: int) -> bool:
    """Whether each step reads the block that it writes, and no other step writes that block."""
    analysis = analyse(call)
    if not analysis.placements[result].known or not same_blocks(call, source, result):
        return False
    return not analysis.revisited(result) and not analysis.blocks_overlap(result)


def reads_come_first(call: Call, source: int, result: int) -> bool:
    """Whether each step finishes reading the input before it accesses the output."""
    body = call.jaxpr
    uses = [
        [n for n, eqn in enumerate(body.eqns) if body.invars[ref] in eqn.invars] for ref in (source, result)
    ]
    return max(uses[0], default=-1) < min(uses[1], default=len(body.eqns))


def interact(call: Call, source: int, result: int) -> bool:
    """Whether a write through one ref of an aliased pair may be read through the other."""
    analysis = analyse(call)
    if analysis.is_written(source):
        return True
    if not analysis.moving_axes or not analysis.is_written(result):
        return False
    same = same_blocks(call, source, result)
    if same and not analysis.revisited(result):
        return analysis.blocks_overlap(result)
    given, placements = call.operands[source], [analysis.placements[ref] for ref in (source, result)]
    known = call.static_grid is not None and all(placement.known for placement in placements)
    if not known or given.block != call.operands[result].block or not given.is_tiled:
        return True
    reading, writing = analysis.usages[source].reads, analysis.usages[result].writes
    labels = [index for placement in placements for index in placement.known_indices]
    met = visits(call.static_grid or (), labels, [reading, writing], exact=not same)
    if met is None:
        return True
    steps = np.arange(len(met.blocks))
    places = [np.stack([0 * steps, *map(met.at, placement.known_indices)], -1) for placement in placements]
    reads, writes = np.unique(np.concatenate(places), axis=0, return_inverse=True)[1].reshape(2, -1)
    first_write = np.full(2 * len(steps), len(steps))
    np.minimum.at(first_write, writes[met.at(writing)], steps[met.at(writing)])
    return bool(((first_write[reads] < steps) & met.at(reading)).any())
