"""Make one ref of an aliased pair whose input must see what earlier steps wrote to the output.

Whether it must depends on the installed JAX; `ir.analyses.aliases` decides for every target.
"""

from typing import Any

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas.ir.analyses.aliases import interact, is_one_ref, reads_come_first, shared_pairs
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import Change, change_operands, padding, step_of
from torch_pallas.ir.record import Call, Operand, space_of
from torch_pallas.layouts.tpu.accesses.sites import survey
from torch_pallas.layouts.tpu.blocks.reshaping import reach_of, starts_of, window
from torch_pallas.layouts.tpu.pipeline.aliased_outputs import same_blocks
from torch_pallas.layouts.tpu.pipeline.write_back import is_scheduled
from torch_pallas.layouts.tpu.tiling import Tiling


def repair_shared_pairs(call: Call, tiling: Tiling) -> Call:
    for source, result in shared_pairs(call).items():
        if is_one_ref(call, source, result):
            needed = bool(survey(call, tiling).of(source))  # copies reach the one array already
        else:
            needed = not is_scheduled(call, result) and interact(call, source, result)
        if needed:
            call = _through_output(call, source, result).noting(
                "reached an aliased input through its output",
                "the two are one array, and a TPU would keep a block of each",
                argument=call.operands[source].name,
            )
    return call


def _through_output(call: Call, source: int, result: int) -> Call:
    jaxpr, given, written = call.jaxpr, call.operands[source], call.operands[result]
    in_step, writes_input = same_blocks(call, source, result), analyse(call).is_written(source)
    # Within a step the two blocks are apart, so the input is a snapshot where that could show.
    both_written = writes_input and analyse(call).is_written(result)
    direct = space_of(given) == "hbm" or (reads_come_first(call, source, result) and not both_written)
    memory = pltpu.SMEM if space_of(given) == "smem" else pltpu.VMEM

    def body(*refs: Any) -> None:
        body_refs, step = list(refs[: len(jaxpr.invars)]), step_of(call, refs)
        seen = refs[result]
        if not in_step:
            seen, body_refs[result] = (window(refs[result], o, starts_of(o, step)) for o in (given, written))
        body_refs[source] = seen if direct else refs[-1]
        if not direct:
            refs[-1][...] = seen[...]
        evaluate(jaxpr, body_refs)
        if writes_input and not direct:
            seen[...] = refs[-1][...]

    shape = written.shape if in_step else tuple(map(max, reach_of(given), reach_of(written)))
    whole, relayout = written.replace(shape=shape), padding(written.shape, shape)
    changes = {source: Change(Operand.whole(given.name, whole, pl.ANY), relayout=relayout)}
    if not in_step:
        space = pl.ANY if "hbm" in (space_of(given), space_of(written)) else written.memory_space
        changes[result] = Change(Operand.whole(written.name, whole, space), relayout=relayout)
    snapshot = () if direct else (memory(given.ref_shape, given.dtype),)
    return change_operands(call, changes).replace(body=body, scratch=(*call.scratch, *snapshot))
