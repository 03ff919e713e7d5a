"""Derive the VJP of one `pallas_call`: choose what the forward saves, and build the backward kernels."""

import functools
from typing import Any

from jax.tree_util import Partial

from torch_pallas.autograd.body.nodes import Block, Op, Ref, SsaValue, constant, refs_in
from torch_pallas.autograd.common import Arrays, Flags, holds, is_inexact, pick, present
from torch_pallas.autograd.custom import VjpRule
from torch_pallas.autograd.derived.backward import Backward, backward_of
from torch_pallas.autograd.derived.block_places import tiled_bytes
from torch_pallas.autograd.derived.checkpoints import checkpoints, ports_of, recording
from torch_pallas.autograd.derived.dynamic_grids import within_bounds
from torch_pallas.autograd.derived.forms import Form
from torch_pallas.autograd.derived.from_call import read_kernel
from torch_pallas.autograd.derived.grouped_axes import with_groups_apart
from torch_pallas.autograd.derived.kernel import Kernel
from torch_pallas.autograd.derived.preparing import prepared
from torch_pallas.autograd.derived.primal import Primal
from torch_pallas.autograd.derived.settling import Settled, settled
from torch_pallas.autograd.derived.sinks import with_starts_as_updates
from torch_pallas.autograd.derived.skipping import without_idle_fetches
from torch_pallas.autograd.derived.stripes import in_stripes
from torch_pallas.autograd.derived.tape import changing, sites
from torch_pallas.ir.emit import emit
from torch_pallas.ir.record import Call
from torch_pallas.schedule.plain_form import in_plain_form

_SMALL = 2**18  # bytes of checkpoints that are not worth avoiding
_MOST_CHECKPOINTS = 8  # each is one more operand of both kernels


def derive(call: Call, moving: Flags, form: Form) -> VjpRule:
    """Return the VJP with respect to the `moving` arguments of `call`, or raise `Underivable`."""
    call = prepared(call)
    if form.is_for_gpu:  # where the gradient of a window that a loop moves would be added up in main memory
        call = in_plain_form(call, lifts=True)
    static = functools.partial(_on_static_grid, form=form)
    return within_bounds(call, moving, static) if call.dynamic_sizes else static(call, moving)


def _on_static_grid(
    call: Call, moving: Flags, *, form: Form, padded: bool = False, budget: int | None = None
) -> VjpRule:
    """Checkpoints should fit in `budget` bytes, which is by default the size of the operands."""
    grouped = with_groups_apart(call, moving)
    kernel = read_kernel(grouped, form)
    primal = Primal(kernel, padded=padded)
    budget, plain = budget or max(primal.nbytes, _SMALL), settled(primal)
    if not plain and holds(call.jaxpr, "max") and (started := with_starts_as_updates(grouped)) is not grouped:
        plain = settled(Primal(read_kernel(started, form), padded=padded))
    if plain:
        best = _Derivation(call, Primal(plain.plain, padded=primal.padded), moving, plain)
        # The final accumulators are as large as the outputs, but in float32, hence twice the budget.
        if plain.unsettled.isdisjoint(best.kept) and best.saved_bytes <= 2 * budget:
            return best.traced()
    best = _Derivation(call, primal, moving)
    temporaries = set(refs_in(kernel.ops, "alloc"))
    many = len(best.kept) > _MOST_CHECKPOINTS
    if not best.primal.is_random and (many or any((s.ref or s.op.ref) in temporaries for s in best.kept)):
        other = _Derivation(call, Primal(_as_one_iteration(kernel), padded=padded), moving)
        best = other if many or other.saved_bytes < best.saved_bytes else best
    rule = None
    if best.saved_bytes > budget:
        again = functools.partial(_on_static_grid, form=form, padded=best.primal.padded, budget=budget)
        excess = sum(map(tiled_bytes, ports_of(best.kept).values())) / budget
        rule = in_stripes(best.primal, moving, excess, again)
    return rule or best.traced()


def _as_one_iteration(kernel: Kernel) -> Kernel:
    """Wrap the body in a loop of one iteration. A step then saves each carried ref once, and no single loads."""
    once = Block([SsaValue.like(constant(0))], list(kernel.ops))
    return kernel.replace(ops=[Op("loop", [constant(1)], (), [once])])


class _Derivation:
    def __init__(self, call: Call, primal: Primal, moving: Flags, plain: Settled | None = None) -> None:
        self._call, self.primal, kernel = call, primal, primal.kernel
        self._forward = plain.forward if plain else kernel
        self._given = [*kernel.prefetch, *kernel.inputs]
        self._wanted = pick(moving, self._given)
        self._possible = (
            plain.possible
            if plain
            else checkpoints(kernel, sites(kernel.ops, changing(kernel.ops)), primal.carried)
        )
        self._backwards: dict[Flags, Backward] = {}
        # Build the backward with every checkpoint. The forward saves those that it still reads after simplification.
        needed = self._backward(tuple(map(is_inexact, kernel.outputs))).inputs
        self.kept = {
            site: checkpoint for site, checkpoint in self._possible.items() if checkpoint.ref in needed
        }
        self.saved_bytes = sum(map(kernel.form.bytes, ports_of(self.kept).values()))
        self._saved = [ref for ref in (*self._given, *kernel.outputs, *ports_of(self.kept)) if ref in needed]

    def _backward(self, used: Flags) -> Backward:
        if used not in self._backwards:
            results = set(pick(used, self.primal.kernel.outputs))
            self._backwards[used] = backward_of(self.primal, self._possible, self._wanted, results)
        return self._backwards[used]

    def traced(self) -> "_Derivation":
        """Trace the backward kernels now, so that a failure comes while the reference gradient can still be used."""
        for kernel in self._backward(tuple(map(is_inexact, self.primal.kernel.outputs))).kernels:
            _ = kernel.record.equation
        return self

    def __call__(self, args: Arrays) -> tuple[Arrays, Partial]:
        kernel, arrays = self.primal.kernel, dict(zip(self._given, args))
        if self.kept:
            forward = recording(self._forward, self.kept)
            arrays.update((without_idle_fetches(forward) if kernel.form.tpu else forward)(arrays))
        else:
            arrays.update(zip(kernel.outputs, emit(self._call, args)))
        pullback = Partial(self._pullback, [arrays[ref] for ref in self._saved])
        return [arrays[ref] for ref in kernel.outputs], pullback

    def _pullback(self, saved: Arrays, cotangents: Arrays) -> list[Any]:
        kernel, backward = self.primal.kernel, self._backward(present(cotangents))
        ended = backward(dict(zip(self._saved, saved)), dict(zip(kernel.outputs, cotangents)))

        def gradient(ref: Ref) -> Any:
            holders = [ref, *(out for out, source in kernel.aliases.items() if source is ref)]
            parts = [ended[holder] for holder in holders if holder in ended]
            return sum(parts[1:], parts[0]).astype(ref.dtype) if parts else None

        return [gradient(ref) if ref in self._wanted else None for ref in self._given]
