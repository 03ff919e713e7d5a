"""What stands in a repaired program for a kernel that the host launches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend.core import Primitive

from torch_pallas._private import jaxprs
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call
from torch_pallas.layouts.buffers import may_stay_unwritten

ALIGNMENT = 16  # of every pointer that a kernel gets, in bytes


@dataclass(frozen=True)
class Argument:
    """A contiguous array that the kernel gets a pointer to."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


class Launched(Protocol):
    """A kernel takes a pointer for each operand and then one for each result, and writes only to the results."""

    @property
    def results(self) -> Sequence[Argument]: ...

    @property
    def starts(self) -> Sequence[int | None]:
        """For each result, the operand whose contents it starts with."""


@dataclass(frozen=True)
class Pointers:
    """How a call's arguments and refs map to the operands and results of its kernel."""

    operands: list[Argument]
    sources: list[int | None]  # for each operand, the call's argument, or None for an array of one value
    written: list[
        int
    ]  # the ref that each result is: the outputs, and then the inputs that the kernel writes to
    starts: list[int | None]
    of_refs: list[int]  # the number of each ref's pointer, among the operands and then the results


def pointers_of(call: Call, arrays: Sequence[Argument], watching: Sequence[int]) -> Pointers:
    """`arrays` is what lies in memory for each ref. The `watching` inputs read their aliased outputs' memory."""
    sizes, analysis = call.dynamic_sizes, analyse(call)
    written = [*range(call.first_output, len(arrays)), *filter(analysis.is_written, range(call.first_output))]
    operands = [
        *[Argument("a size of the grid", (), np.dtype(np.int32))] * sizes,
        *arrays[: call.first_output],
    ]
    sources: list[int | None] = list(range(len(operands)))
    starts: list[int | None] = []

    def is_spare(source: int) -> bool:
        is_used = source < len(call.prefetch) or analysis.is_read(source) or analysis.is_written(source)
        return source in watching or not is_used

    for ref in written:
        donor = call.donors.get(ref, ref if ref < call.first_output else None)
        if donor is None and not may_stay_unwritten(call, ref):
            starts.append(None)
        elif donor == ref or (
            donor is not None and is_spare(donor) and arrays[donor].shape == arrays[ref].shape
        ):
            starts.append(sizes + donor)
        else:
            starts.append(len(operands))
            operands.append(arrays[ref])
            sources.append(None if donor is None else sizes + donor)
    own = {ref: n for n, ref in enumerate(written, len(operands))}
    own |= {source: own[ref] for ref, source in call.donors.items() if source in watching}
    return Pointers(
        operands, sources, written, starts, [own.get(ref, sizes + ref) for ref in range(len(arrays))]
    )


LAUNCH = Primitive("launch")
LAUNCH.multiple_results = True
LAUNCH.def_abstract_eval(lambda *_, kernel: [jax.core.ShapedArray(a.shape, a.dtype) for a in kernel.results])


def kernels_in(program: Program) -> list[Any]:
    """Each kernel that a repaired program launches, however deeply nested."""
    launches = (eqn for eqn in jaxprs.equations(program.jaxpr) if eqn.primitive is LAUNCH)
    return list(dict.fromkeys(eqn.params["kernel"] for eqn in launches))
