"""What each output holds when the kernel starts, and which inputs share its memory.

Pallas gives an aliased input and its output a block each. On a GPU or a CPU they are one piece of memory, so they
share it only where no step can tell the difference.
"""

from dataclasses import dataclass, field
from typing import Any

from jax.experimental.pallas import tpu as pltpu

from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.analyses import aliases
from torch_pallas.ir.analyses.collisions import colliding_axes
from torch_pallas.ir.analyses.places import is_surely_filled
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.interpret import INLINE, evaluate
from torch_pallas.ir.operands import redirected
from torch_pallas.ir.record import Call


def may_stay_unwritten(call: Call, ref: int) -> bool:
    """Whether an output needs initialising, because the kernel may leave some of it unwritten."""
    is_read_first = analyse(call).usages[ref].reads_old.any()
    return not fills_all(call, ref) and (is_read_first or not is_surely_filled(call, ref))


def fills_all(call: Call, ref: int) -> bool:
    """Whether the kernel surely writes every block of an output in full, before it reads any."""
    operand, analysis = call.operands[ref], analyse(call)
    return (
        operand.is_tiled
        and not analysis.leaves_array(ref)
        and analysis.blocks_filled(ref) == operand.block_count
    )


@dataclass
class Sharing:
    in_place: bool  # whether the program updates its inputs. If not, an alias that would only cost a copy is dropped
    # The inputs that read the memory of the output that they are aliased to. Their steps then run in order.
    watching: list[int] = field(default_factory=list, init=False)

    def merge_aliases(self, call: Call) -> Call:
        """Replace the body's uses of an aliased input with uses of its output, where that gives the same values."""
        shared = aliases.shared_pairs(call)
        for source, result in call.aliases:
            analysis, output = analyse(call), call.first_output + result
            writes, same = analysis.is_written(source), aliases.same_blocks(call, source, output)
            if source in shared and aliases.is_one_ref(call, source, output):
                call = redirected(call, source, output, INLINE)
            elif source in shared and writes:
                if analysis.is_written(output) or not same:
                    raise UnsupportedError(
                        f"{call.name} writes to {call.operands[source].name}, an input that is aliased to an output.",
                        location=call.location,
                        remedy=f"Write to {call.operands[output].name} alone.",
                    )
                call = redirected(call, source, output, INLINE)
            elif source in shared and not (same and _apart(call, source, output)):
                call = (
                    call if aliases.reads_come_first(call, source, output) else _with_snapshot(call, source)
                )
                if same:
                    call = redirected(call, source, output, INLINE)
                else:
                    self.watching.append(source)
            elif not self.in_place and fills_all(call, output):
                call = call.replace(aliases=tuple(pair for pair in call.aliases if pair != (source, result)))
            elif (
                same
                and not writes
                and aliases.reads_come_first(call, source, output)
                and _apart(call, source, output)
            ):
                call = redirected(call, source, output, INLINE)
        return call


def _apart(call: Call, source: int, output: int) -> bool:
    """Whether no step would read, through the input, what another writes to the output."""
    return not colliding_axes(redirected(call, source, output, INLINE))[output]


def _with_snapshot(call: Call, source: int) -> Call:
    body, operand = call.jaxpr, call.operands[source]

    def snapshot(*refs: Any) -> None:
        *others, copy = refs
        copy[...] = refs[source][...]
        evaluate(body, [copy if ref == source else other for ref, other in enumerate(others)])

    return call.replace(
        body=snapshot, scratch=(*call.scratch, pltpu.VMEM(operand.ref_shape, operand.dtype))
    ).noting(
        f"copied each block of {operand.name} before the step",
        "the step overwrites it through an aliased output while it is still being read",
        argument=operand.name,
        cost="a copy of the block",
    )
