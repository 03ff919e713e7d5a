"""Constant folding, common subexpression elimination, store-to-load forwarding and dead store elimination."""

import dataclasses
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch_pallas.autograd.body.builder import Builder, Names
from torch_pallas.autograd.body.dependence import prune
from torch_pallas.autograd.body.from_jaxpr import builder
from torch_pallas.autograd.body.nodes import WRITES, Block, Op, Ref, Span, SsaValue, constant, refs_in, walk
from torch_pallas.caches.memory import is_hashable
from torch_pallas.ir.analyses.scalars import fold


def identity(value: SsaValue) -> Hashable:
    """Return a key that two values share only if they are equal."""
    return value if value.literal is None else (value.dtype, value.literal.tobytes())


def place(op: Op) -> Hashable:
    """Return a key that two accesses share only if they touch the same elements of a ref."""
    window = (
        (identity(i.start), i.size, i.stride) if isinstance(i, Span) else identity(i) for i in op.window
    )
    return *window, op.mask, *op.counts


def simplify(
    ops: Sequence[Op],
    roots: Iterable[SsaValue],
    *,
    opaque: Collection[SsaValue] = (),
    local: Collection[SsaValue] = (),
    names: Names | None = None,
) -> list[Op]:
    """Return simpler operations that compute the same `roots`, with operands renamed by `names`.

    Stores are forwarded to later loads, except for `opaque` refs. For `local` refs that stops at the end of a block.
    """
    roots, b = list(roots), builder()
    _Scope(b, dict(names or {}), opaque, local).run(prune(ops, roots))
    return prune(_without_dead_stores(prune(b.ops, roots)), roots)


@dataclass
class _Scope:
    b: Builder
    names: Names
    opaque: Collection[SsaValue]
    local: Collection[SsaValue]
    computed: dict[Hashable, Sequence[SsaValue]] = field(default_factory=dict)
    contents: dict[Ref, dict[Hashable, SsaValue]] = field(default_factory=dict)
    zeros: set[SsaValue] = field(default_factory=set)

    def run(self, ops: Sequence[Op]) -> None:
        for op in ops:
            op = op.renamed(self.names)
            rule = self._nested if op.blocks else getattr(self, f"_{op.kind}", self.b.ops.append)
            rule(op)

    def _pure(self, op: Op) -> None:
        literals = [value.literal for value in op.ins]
        if (
            all(literal is not None for literal in literals)
            and (number := fold(op.eqn, literals)) is not None
        ):
            self.names[op.outs[0]] = constant(number, op.outs[0].dtype)
            return
        key: Any = op.eqn.primitive, tuple(op.eqn.params.items()), *map(identity, op.ins)
        if not is_hashable(key):
            key = op
        if key in self.computed:
            self.names.update(zip(op.outs, self.computed[key]))
            return
        self.computed[key] = op.outs
        self.b.ops.append(op)
        if op.primitive in ("broadcast_in_dim", "convert_element_type") and self._is_zero(op.ins[0]):
            self.zeros.add(op.outs[0])

    def _is_zero(self, value: SsaValue) -> bool:
        return value in self.zeros or value.literal == 0

    def _load(self, op: Op) -> None:
        stored = self.contents.setdefault(op.ref, {})
        if place(op) in stored:
            self.names[op.outs[0]] = stored[place(op)]
        else:
            stored[place(op)] = op.outs[0]
            self.b.ops.append(op)

    def _store(self, op: Op) -> None:
        passed_on = op.kind == "store" and op.mask is None and not op.gathers and op.ref not in self.opaque
        self.contents[op.ref] = {place(op): op.ins[0]} if passed_on else {}
        self.b.ops.append(op)

    def _add(self, op: Op) -> None:
        old = self.contents.get(op.ref, {}).get(place(op))
        if (
            old is not None
            and op.mask is None
            and not op.gathers
            and op.ref not in {*self.opaque, *self.local}
        ):
            total = op.ins[0] if self._is_zero(old) else self.b.value(lambda a, b: a + b, old, op.ins[0])
            op = op.replace(kind="store", ins=[total])
        self._store(op)

    def _nested(self, op: Op) -> None:
        if op.kind == "cond" and op.ins[0].literal is not None:
            taken = op.blocks[int(op.ins[0].literal)]
            self.run(taken.ops)
            self.names.update((out, self.names.get(v, v)) for out, v in zip(op.outs, taken.results))
            return
        written = refs_in([op], *WRITES)
        lasting = {ref: stored for ref, stored in self.contents.items() if ref not in written}
        inherited = self.contents if op.kind == "cond" else lasting

        def fill(block: Block) -> list[SsaValue]:
            contents = {ref: dict(stored) for ref, stored in inherited.items() if ref not in self.local}
            dataclasses.replace(self, computed=dict(self.computed), contents=contents).run(block.ops)
            return [self.names.get(value, value) for value in block.results]

        self.b.ops.append(self.b.refilled(op, fill))
        self.contents = lasting


def _without_dead_stores(ops: Sequence[Op]) -> list[Op]:
    """Drop the stores that nothing reads before the ref is overwritten or freed."""
    dead = {op.ref for op in ops if op.kind == "alloc"}
    kept = []
    for op in reversed(ops):
        if op.kind in WRITES and op.ref in dead:
            continue
        if op.kind == "store" and op.is_whole:
            dead.add(op.ref)
        dead.difference_update(inner.ref for inner in walk([op]) if inner.kind == "load")
        kept.append(op.with_blocks(_without_dead_stores))
    return kept[::-1]
