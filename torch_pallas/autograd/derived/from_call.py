"""Translate the user's `pallas_call` into a `Kernel` in SSA form, simplified for differentiation."""

import numpy as np

from torch_pallas._private import pallas
from torch_pallas.autograd.body import accesses
from torch_pallas.autograd.body.from_jaxpr import builder
from torch_pallas.autograd.body.nodes import (
    WRITES,
    Op,
    SsaValue,
    Underivable,
    constant,
    refs_in,
)
from torch_pallas.autograd.body.normalize import sunk, with_direct_slices, with_state_read_again, with_sums
from torch_pallas.autograd.body.simplify import simplify
from torch_pallas.autograd.derived.draws import with_seeded_draws
from torch_pallas.autograd.derived.forms import Form
from torch_pallas.autograd.derived.kernel import Kernel, Route
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call


def read_kernel(call: Call, form: Form) -> Kernel:
    """`call` must come from `prepared`."""
    if call.dynamic_sizes:
        raise Underivable("the size of its grid is not static")
    grid = tuple(size or 0 for size in call.grid)
    refs = [accesses.ref_of(var.aval) for var in call.jaxpr.invars]
    ids, ports = [SsaValue((), np.dtype(np.int32)) for _ in grid], list(zip(refs, call.operands))
    b, usages = builder(ids, [constant(size) for size in grid]), analyse(call).usages
    carried = {ref for ref, usage in zip(refs, usages) if usage.reads_old.any()}
    scratch = [ref for ref in refs[len(ports) :] if accesses.is_data(ref)]
    b.ops.extend(Op("alloc", ref=ref) for ref in scratch if ref not in carried)
    b.splice(call.jaxpr, refs)
    outputs = dict(ports[call.first_output :])
    ops = with_sums(simplify(b.ops, outputs, opaque=carried))
    ops = with_direct_slices(ops, set(refs).difference(refs_in(ops, *WRITES)))
    # An epilogue loads its carried ref. If it used the stored value, every step would have to recompute that.
    ops = list(with_seeded_draws(with_state_read_again(ops, carried)))
    ops = sunk(simplify(ops, outputs, local=carried))
    return Kernel(
        call=call,
        form=form,
        name=call.name,
        route=Route(grid, tuple(range(len(grid)))),
        ids=ids,
        names=dict(zip(refs, pallas.ref_names_of(call.equation))) | {ref: o.name for ref, o in ports},
        ops=ops,
        prefetch=dict(ports[: len(call.prefetch)]),
        inputs=dict(ports[len(call.prefetch) : call.first_output]),
        outputs=outputs,
        scratch=[ref for ref in scratch if ref in carried],
        aliases={refs[output]: refs[source] for output, source in call.donors.items()},
        parallel=range(len(grid)),
    )
