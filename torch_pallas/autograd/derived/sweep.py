"""The reverse sweep: visit a block's operations from last to first, and propagate cotangents.

The cotangent of a ref is another ref. The backward of a load adds to it, and that of a store reads and clears it.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas.autograd.body.builder import Builder, Names
from torch_pallas.autograd.body.nodes import Block, Op, Ref, Span, SsaValue, free_values
from torch_pallas.autograd.common import pick, wide
from torch_pallas.autograd.derived.replay import Replay
from torch_pallas.autograd.derived.vjps import pullback

Given = Sequence[SsaValue | None]  # the cotangent of each result
Passed = Sequence[tuple[SsaValue, SsaValue | None]]  # operands and their cotangents


@dataclass
class Sweep:
    b: Builder
    active: Collection[SsaValue]
    cot_refs: dict[Ref, Ref]
    lasting: Collection[Ref]  # no store to these overwrites an earlier one
    repeating: Collection[Op]  # the stores whose indices may repeat
    guard: bool  # whether values may hold padding

    def run(self, block: Block, replay: Replay, results: Sequence[SsaValue | None] = ()) -> Names:
        """Return the cotangents of the values that `block` uses from outside. `replay` has recomputed its forward."""
        b = self.b
        cotangents: Names = {}
        for value, cotangent in zip(block.results, results):
            self._add(cotangents, value, cotangent)
        for ref in (op.ref for op in block.ops if op.kind == "alloc" and op.ref in self.active):
            self.cot_refs[ref] = cot_ref = b.alloc(ref.shape, wide(ref.dtype), ref.space)
            b.store(cot_ref, b.zeros(cot_ref.shape, cot_ref.dtype))
        for op in reversed(block.ops):
            b.source = op.eqn
            rule = getattr(self, f"_undo_{op.kind}", None)
            given = [cotangents.pop(out, None) for out in op.outs]
            for value, cotangent in rule(op, replay, given) if rule else ():
                self._add(cotangents, value, cotangent)
        return cotangents

    def _add(self, cotangents: Names, value: SsaValue, new: SsaValue | None) -> None:
        if new is None or value not in self.active:
            return
        if value in cotangents:
            dtype = wide(value.dtype)
            new = self.b.value(lambda x, y: x.astype(dtype) + y.astype(dtype), cotangents[value], new)
        cotangents[value] = new

    def _filled(self, value: SsaValue, cotangent: SsaValue | None) -> SsaValue:
        dtype = wide(value.dtype)
        return self.b.zeros(value.shape, dtype) if cotangent is None else self.b.cast(cotangent, dtype)

    def _undo_pure(self, op: Op, replay: Replay, given: Given) -> Passed:
        moving = tuple(value in self.active for value in op.ins)
        if not any(given) or not any(moving):
            return []
        args = [replay[value] for value in op.ins]
        return list(zip(op.ins, pullback(self.b, op.eqn, args, moving, given, self.guard)))

    def _undo_load(self, op: Op, replay: Replay, given: Given) -> Passed:
        if given[0] is not None and op.ref in self.active:
            access = op.renamed(replay.names)
            self.b.store(self.cot_refs[op.ref], given[0], access.window, access.mask, "add")
        return []

    def _undo_add(self, op: Op, replay: Replay, given: Given) -> Passed:
        if op.ref not in self.active:
            return []
        access, (value,) = op.renamed(replay.names), op.ins
        cotangent = self.b.load(self.cot_refs[op.ref], access.window, access.mask, value.shape)
        return [(value, self._within_array(access, cotangent) if op.counts else cotangent)]

    def _within_array(self, copy: Op, cotangent: SsaValue) -> SsaValue:
        """Zero the cotangent past the array's end. `emit_pipeline` rounds a ragged block up to whole tiles."""
        spans = [(span, size) for span, size in zip(copy.window, copy.ref.shape) if isinstance(span, Span)]

        def cleared(x: Any, *starts: Any) -> Any:
            for dim, (start, (span, size)) in enumerate(zip(starts, spans)):
                x = (
                    jnp.where(start + lax.broadcasted_iota(np.int32, x.shape, dim) < size, x, 0)
                    if span.count
                    else x
                )
            return x

        return self.b.value(cleared, cotangent, *(span.start for span, _ in spans))

    def _undo_store(self, op: Op, replay: Replay, given: Given) -> Passed:
        passed = self._undo_add(op, replay, given)
        if passed and op.ref not in self.lasting:
            access, cot_ref = op.renamed(replay.names), self.cot_refs[op.ref]
            if op in self.repeating:
                passed = [(value, self._of_last_stores(access, cot_ref, x)) for value, x in passed if x]
            self.b.store(cot_ref, self.b.zeros(op.ins[0].shape, cot_ref.dtype), access.window, access.mask)
        return passed

    def _of_last_stores(self, store: Op, cot_ref: Ref, cotangent: SsaValue) -> SsaValue:
        """Where a scatter's indices repeat, only one store wins. Scatter the elements' numbers to find which."""
        b, shape = self.b, cotangent.shape
        numbers = b.value(lambda: _numbered(shape).astype(cot_ref.dtype))
        b.store(cot_ref, numbers, store.window, store.mask)
        kept = b.load(cot_ref, store.window, store.mask, shape)
        return b.value(lambda kept, numbers, x: jnp.where(kept == numbers, x, 0), kept, numbers, cotangent)

    def _undo_cond(self, op: Op, replay: Replay, given: Given) -> Passed:
        free = [value for value in free_values(op) if value in self.active]

        def undo(block: Block) -> list[SsaValue]:
            branch = replay.again()
            branch.run(block)
            cotangents = self.run(block, branch, given)
            reached.update(cotangents)
            return [self._filled(value, cotangents.get(value)) for value in free]

        reached: set[SsaValue] = set()
        passed = self.b.cond(replay[op.ins[0]], [lambda block=block: undo(block) for block in op.blocks])
        return [(value, cotangent) for value, cotangent in zip(free, passed) if value in reached]

    def _undo_loop(self, op: Op, replay: Replay, given: Given) -> Passed:
        (body,) = op.blocks
        flags = [value in self.active for value in body.params[1:]]
        carried, free = pick(flags, body.params[1:]), [v for v in free_values(op) if v in self.active]

        def undo(iteration: Replay, *carry: SsaValue) -> list[SsaValue]:
            later = iter(carry)
            cotangents = self.run(body, iteration, [next(later) if flag else None for flag in flags])
            for value, total in zip(free, later):
                self._add(cotangents, value, total)
            return [self._filled(value, cotangents.get(value)) for value in (*carried, *free)]

        start = map(self._filled, [*carried, *free], [*pick(flags, given), *[None] * len(free)])
        return list(zip([*pick(flags, op.ins[1:]), *free], replay.backwards[op](list(start), undo)))


def _numbered(shape: tuple[int, ...]) -> Any:
    numbers = jnp.zeros(shape, np.int32)
    for dim, size in enumerate(shape):
        numbers = numbers * size + lax.broadcasted_iota(np.int32, shape, dim)
    return numbers
