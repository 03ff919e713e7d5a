"""Build the backward kernels of one call."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from torch_pallas.autograd.body import dependence
from torch_pallas.autograd.body.from_jaxpr import builder
from torch_pallas.autograd.body.nodes import Block, Ref, refs_in
from torch_pallas.autograd.body.normalize import sunk
from torch_pallas.autograd.common import is_inexact, wide
from torch_pallas.autograd.derived.block_places import nbytes
from torch_pallas.autograd.derived.checkpoints import Checkpoint, ports_of, tape_of
from torch_pallas.autograd.derived.cotangent_refs import CotangentRef, attach, cotangent_ref_of
from torch_pallas.autograd.derived.kernel import Kernel, Route
from torch_pallas.autograd.derived.maxima import cancelling
from torch_pallas.autograd.derived.primal import Primal
from torch_pallas.autograd.derived.replay import Replay
from torch_pallas.autograd.derived.skipping import without_idle_fetches
from torch_pallas.autograd.derived.splitting import kernels_for
from torch_pallas.autograd.derived.sweep import Sweep
from torch_pallas.autograd.derived.tape import SavePoint, changing


@dataclass(frozen=True)
class Backward:
    kernels: Sequence[Kernel]  # each may take what an earlier one made
    cot_refs: Sequence[CotangentRef]

    @property
    def inputs(self) -> set[Ref]:
        return {ref for kernel in self.kernels for ref in (*kernel.prefetch, *kernel.inputs)}

    def __call__(self, arrays: Mapping[Ref, Any], cotangents: Mapping[Ref, Any]) -> dict[Ref, Any]:
        """Return the cotangent of what each kept operand held when the call began."""
        known, inputs = dict(arrays), self.inputs
        for cot_ref in self.cot_refs:
            given = cotangents.get(cot_ref.primal)
            if cot_ref.given is not None:
                known[cot_ref.given] = given
            if cot_ref.start in inputs:
                dtype = cot_ref.ref.dtype
                known[cot_ref.start] = (
                    jnp.zeros(cot_ref.operand.shape, dtype) if given is None else given.astype(dtype)
                )
        for kernel in self.kernels:
            known.update(kernel(known))
        ended = {s: known[s.result if s.result in known else s.ref] for s in self.cot_refs if s.kept}
        return {s.primal: s.fold(array) if s.fold else array for s, array in ended.items()}


def backward_of(
    primal: Primal, kept: Mapping[SavePoint, Checkpoint], wanted: Collection[Ref], used: Collection[Ref]
) -> Backward:
    """`kept` has a checkpoint for every site of the primal's steps."""
    forward, b = primal.kernel, builder()
    wanted = [*wanted, *(out for out, source in forward.aliases.items() if source in wanted)]
    active = dependence.active(forward.ops, wanted, filter(is_inexact, used), cancelling(primal))
    cot_refs = [
        cotangent_ref_of(primal, ref, ref in used, ref in wanted) for ref in primal.tilings if ref in active
    ]
    if not any(cot_ref.kept for cot_ref in cot_refs):
        return Backward((), ())
    state = {
        ref: Ref(ref.shape, wide(ref.dtype), space=ref.space) for ref in forward.scratch if ref in active
    }
    route = _route(primal, cot_refs)

    def clear() -> None:
        for ref in state.values():
            b.store(ref, b.zeros(ref.shape, ref.dtype))

    b.when(route.at_end(b, forward.ids, primal.independent, last=False), clear)
    step = Block((), list(forward.ops))
    replay = Replay(b, {}, set(), False, tape_of(kept), changing(step.ops), primal.limits)
    replay.run(step)
    places = {**state, **{cot_ref.primal: cot_ref.ref for cot_ref in cot_refs}}
    Sweep(b, active, places, primal.lasting, dependence.repeating(step.ops), primal.padded).run(step, replay)
    only_read = {ref: operand for ref, operand in forward.outputs.items() if ref not in primal.written}
    kernel = forward.replace(
        name=f"{forward.name}_backward",
        route=route,
        ops=b.ops,
        inputs={**forward.inputs, **only_read, **ports_of(kept)},
        outputs={},
        scratch=[*state.values(), *(r for r in refs_in(b.ops, "load") if r in forward.scratch)],
        aliases={},
        names={
            cot_ref: f"grad_{forward.names[ref]}" for ref, cot_ref in places.items() if ref in forward.names
        },
        parallel=primal.independent,
    )
    sums = [s for s in cot_refs if s.primal not in primal.written and s.given is None]
    for cot_ref in (cot_ref for cot_ref in cot_refs if cot_ref not in sums):
        kernel = attach(kernel, cot_ref, read_only=cot_ref.primal in primal.lasting)
    kernels = [kernel.replace(ops=sunk(kernel.ops)) for kernel in kernels_for(primal, kernel, sums)]
    return Backward(list(map(without_idle_fetches, kernels)) if forward.form.tpu else kernels, cot_refs)


def _route(primal: Primal, cot_refs: Sequence[CotangentRef]) -> Route:
    """Undo the carried axes, inside the others. Those go in the order that leaves fewest blocks half done."""

    def scattered(route: Route) -> int:
        changed = (s for s in cot_refs if s.primal not in primal.lasting)
        return sum(nbytes(s.operand) for s in changed if not route.stays(s.moved_by))

    orders = itertools.islice(itertools.permutations(primal.independent), 120)
    return min(
        (Route(primal.grid, (*order, *primal.carried), primal.carried) for order in orders), key=scattered
    )
