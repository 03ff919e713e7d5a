"""Detect a kernel that may compute on padding or uninitialised memory, whose NaNs must be kept out of gradients."""

from collections.abc import Collection, Iterable

from torch_pallas._private import jaxprs
from torch_pallas._private.kernels import is_semaphore
from torch_pallas._private.refs import allocated_by
from torch_pallas.autograd.body.nodes import (
    Ref,
    refs_in,
    walk,
)
from torch_pallas.autograd.derived.block_places import Tiling
from torch_pallas.autograd.derived.kernel import Kernel
from torch_pallas.ir.analyses.usage import usage_of
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.grid.per_step import grid_indices
from torch_pallas.ir.record import Call


def discards_undefined(kernel: Kernel, tilings: Iterable[Tiling], lasting: Collection[Ref]) -> bool:
    """Whether the body may compute from padding or unwritten memory, or overwrite a result unread.

    A body that tests for NaN, as a guarded backward does, is taken to expect such values.
    """
    ops, read = list(walk(kernel.ops)), refs_in(kernel.ops, "load", "add")
    return (
        any(op.mask or op.counts for op in ops)
        or any(op.primitive == "ne" and op.ins[0] is op.ins[1] for op in ops)
        or any(tiling.is_ragged for tiling in tilings)
        or any(ref not in read and ref not in lasting for ref in kernel.outputs)
        or _may_read_unwritten(kernel.call)
    )


def _may_read_unwritten(call: Call) -> bool:
    """Whether a load may see an uninitialised part of an output, of scratch or of a `run_scoped` ref."""
    analysis, ids = analyse(call), grid_indices(call.grid)
    for ref, usage in list(enumerate(analysis.usages))[call.first_output :]:
        # Where data places the blocks, the first step stands for the first visit to each.
        starts_well = usage.overwrites.values.flat[0] and not usage.reads_old.values.flat[0]
        is_filled = analysis.blocks_filled(ref) is not None if analysis.visits(ref) else starts_well
        if usage.reads_old.any() and not is_filled and ref not in call.donors:
            return True
    for scope in (eqn for eqn in jaxprs.equations(call.jaxpr) if eqn.primitive.name == "run_scoped"):
        body = jaxprs.opened(scope.params["jaxpr"])
        of_var = dict(zip(body.invars, usage_of(body, ids)))
        if any(
            of_var[var].reads_old.any() for var in allocated_by(scope) if not is_semaphore(var.aval.dtype)
        ):
            return True
    return False
