"""Record what a grid step or a loop iteration reads from mutable refs, so that it can be recomputed later.

Each such read is a `SavePoint`: a load outside any inner loop, or the start of an inner loop, where the whole ref is
saved. `Record` writes their values to a `Tape`, and `Restore` reads them back.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import tpu as pltpu

from torch_pallas.autograd.body.builder import Builder, Names
from torch_pallas.autograd.body.nodes import (
    WRITES,
    Block,
    Op,
    Phantom,
    Ref,
    SsaValue,
    Underivable,
    Window,
    constant,
    refs_in,
    walk,
    whole,
)

_LANES = 128


@dataclass(frozen=True)
class SavePoint:
    op: Op = field(compare=False)
    anchor: SsaValue  # a result of `op`, or the index of the loop that it is
    ref: Ref | None = None  # the ref that a loop reads

    @property
    def value(self) -> SsaValue:
        return self.ref or self.anchor


def changing(ops: Sequence[Op]) -> set[Ref]:
    """Return the refs that `ops` write, except temporaries that are filled first and afterwards only read."""
    changed = {ref for ref in refs_in(ops, *WRITES) if not isinstance(ref, Phantom)}
    for block in (Block((), list(ops)), *(block for op in walk(ops) for block in op.blocks)):
        settled, read = {op.ref for op in block.ops if op.kind == "alloc"}, set()
        for op in block.ops if settled else ():
            read.update(refs_in([op], "load"))
            settled -= read.intersection(refs_in([op], *WRITES))
        changed -= settled
    return changed


def sites(ops: Sequence[Op], taped: Collection[Ref]) -> Iterator[SavePoint]:
    """Yield the save points of a step or an iteration. `taped` holds the refs that change."""
    for op in walk(ops, into_loops=False):
        inner = set(refs_in([op], "alloc"))
        read = [ref for ref in refs_in([op], "load") if ref in taped and ref not in inner]
        if op.kind == "loop":
            if any(nested.kind == "effect" and nested.outs for nested in walk([op])):
                raise Underivable("it draws random numbers inside a loop")
            yield from (SavePoint(op, op.blocks[0].params[0], ref) for ref in read)
        elif op.kind == "effect" or read and op.kind != "cond":
            yield from (SavePoint(op, out) for out in op.outs)


def slot_for(value: SsaValue, *leading: int, as_row: bool = False) -> Ref:
    """Return a ref that holds copies of `value`. Each copy has at least two dimensions, so no two share a tile.

    With `as_row`, a column is stored as a row, since a TPU pads each element of a column to 128 lanes.
    """
    dtype = np.dtype(np.int32) if value.dtype == bool else value.dtype
    if not isinstance(dtype, np.dtype):
        raise Underivable(f"it carries a value of type {dtype}")
    if not value.shape and leading:
        return Ref(leading, dtype, space=pltpu.SMEM)
    if as_row and value.shape[1:] == (1,) and value.shape[0] % _LANES == 0 and value.dtype == np.float32:
        return Ref((*leading, *value.shape[::-1]), dtype)
    return Ref((*leading, *[1] * (2 - len(value.shape)), *value.shape), dtype)


@dataclass(frozen=True)
class Tape:
    """The storage of each save point's value: a ref from `slot_for`, indexed by `at` in its leading dimensions."""

    slots: Mapping[Hashable, Ref]
    at: Window = ()

    def _window(self, ref: Ref, value: SsaValue) -> Window:
        return (
            *self.at,
            *[constant(0)] * (len(ref.shape) - len(self.at) - len(value.shape)),
            *whole(value.shape),
        )

    def write(self, b: Builder, key: Hashable, value: SsaValue) -> None:
        if _is_turned(self.slots[key], value):
            value = b.value(lambda x: jnp.broadcast_to(x, (len(x), _LANES)).T[:1], value)
        b.store(self.slots[key], value, self._window(self.slots[key], value))

    def read(self, b: Builder, key: Hashable, like: SsaValue) -> SsaValue:
        if _is_turned(self.slots[key], like):
            row = self.read(b, key, SsaValue(like.shape[::-1], like.dtype))
            return b.value(lambda x: jnp.broadcast_to(x, (_LANES, x.size)).T[:, :1], row)
        value = b.load(self.slots[key], self._window(self.slots[key], like))
        return b.value(lambda x: x != 0, value) if like.dtype == bool else b.cast(value, like.dtype)


def _is_turned(slot: Ref, value: SsaValue) -> bool:
    return len(value.shape) == 2 and slot.shape[-2:] != value.shape


@dataclass
class Copy:
    """Appends copies of operations to `b`. Stores are dropped unless their ref is `writable` or newly allocated."""

    b: Builder
    names: Names
    writable: set[Ref]
    effects: bool = False

    def __getitem__(self, value: SsaValue) -> SsaValue:
        return self.names.get(value, value)

    def run(self, block: Block, args: Sequence[SsaValue] = ()) -> list[SsaValue]:
        self.names.update(zip(block.params, args, strict=True))
        for op in block.ops:
            self.b.source = op.eqn
            self.op(op)
        return [self[value] for value in block.results]

    def op(self, op: Op) -> None:
        if isinstance(op.ref, Phantom):
            self.names.update((out, self.b.zeros(out.shape, out.dtype)) for out in op.outs)
        elif op.kind == "alloc":
            self.names[op.ref] = self.b.alloc(op.ref.shape, op.ref.dtype, op.ref.space)
            self.writable.add(op.ref)
        elif op.kind == "cond":
            outs = self.b.cond(self[op.ins[0]], [lambda block=block: self.run(block) for block in op.blocks])
            self.names.update(zip(op.outs, outs))
        elif op.blocks:
            inner, (block,) = Copy(self.b, self.names, self.writable, self.effects), op.blocks
            copied = self.b.block(
                list(map(SsaValue.like, block.params)), lambda *args: inner.run(block, args)
            )
            self.b.copy(op.replace(blocks=[copied]), self.names)
        elif op.ref in self.writable if op.kind in WRITES else op.kind != "effect" or self.effects:
            self.b.copy(op, self.names)


def _by_anchor(tape: Tape, op: Op) -> list[SavePoint]:
    anchors = [*op.blocks[0].params[:1], *op.outs] if op.kind == "loop" else op.outs
    return [site for site in tape.slots if isinstance(site, SavePoint) and site.anchor in anchors]


@dataclass
class Record(Copy):
    """Copies a body, and writes the value at each save point to the tape."""

    tape: Tape = Tape({})

    def op(self, op: Op) -> None:
        anchored = _by_anchor(self.tape, op)
        for site in (site for site in anchored if site.ref):
            self.tape.write(self.b, site, self.b.load(self[site.value]))  # type: ignore[arg-type]
        super().op(op)
        for site in (site for site in anchored if not site.ref):
            self.tape.write(self.b, site, self[site.value])


@dataclass
class Restore(Copy):
    """Copies a body, reading each save point's value from the tape. The copy never touches the `taped` refs."""

    tape: Tape = Tape({})
    taped: Collection[Ref] = ()

    def op(self, op: Op) -> None:
        saved = {site.value: self.tape.read(self.b, site, site.value) for site in _by_anchor(self.tape, op)}
        if op.kind == "loop":
            self.loop(op, {ref: value for ref, value in saved.items() if ref not in op.outs})
            self.names.update((out, saved[out]) for out in op.outs if out in saved)
        elif saved:
            self.names.update(saved)
        elif op.ref not in self.taped:
            super().op(op)

    def loop(self, op: Op, contents: Names) -> None:
        inner = self.with_own(contents, self.writable)
        inner.op(op)
        self.names.update((out, inner[out]) for out in op.outs)

    def with_own(self, contents: Names, writable: Collection[Ref]) -> Copy:
        """Return a `Copy` in which each ref of `contents` is replaced by a new one that holds the saved value."""
        inner = Copy(self.b, dict(self.names), {*writable, *contents})  # type: ignore[arg-type]
        for ref, value in contents.items():
            inner.names[ref] = own = self.b.alloc(ref.shape, ref.dtype, ref.space)  # type: ignore[attr-defined]
            self.b.store(own, value)
        return inner
