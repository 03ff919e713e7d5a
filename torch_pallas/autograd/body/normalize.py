"""Rewrites of a body that make its backward cheaper."""

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from torch_pallas.autograd.body.builder import Builder
from torch_pallas.autograd.body.from_jaxpr import builder
from torch_pallas.autograd.body.nodes import (
    WRITES,
    Block,
    Op,
    Ref,
    Span,
    SsaValue,
    Window,
    constant,
    free_values,
    refs_in,
    walk,
)
from torch_pallas.autograd.body.simplify import place

_FEW_SLICES = 8


def _with_fresh_loads(ops: Sequence[Op]) -> Iterator[tuple[Op, set[SsaValue]]]:
    """Yield each operation. A store comes with the loaded values that its window still holds."""
    fresh: list[Op] = []
    for op in ops:
        own = (load for load in fresh if op.kind == "store" and load.ref is op.ref)
        yield op, {load.outs[0] for load in own if place(load) == place(op)}
        written = refs_in([op], *WRITES)
        fresh = [load for load in fresh if load.ref not in written] if written else fresh
        fresh += [op] * (op.kind == "load")


def with_sums(ops: Sequence[Op]) -> list[Op]:
    """Turn `ref[i] = ref[i] + x` into an `add`, whose backward reads the ref's cotangent and does not change it."""
    sums, result = {op.outs[0]: op.ins for op in ops if op.primitive == "add"}, []
    for op, held in _with_fresh_loads(ops):
        terms = sums.get(op.ins[0], ()) if held and not op.gathers else ()
        for old, new in zip(terms, terms[::-1]):
            op = op.replace(kind="add", ins=[new]) if old in held and new.shape == old.shape else op
        result.append(op.with_blocks(with_sums))
    return result


def without_idle_stores(ops: Sequence[Op]) -> list[Op]:
    """Drop `ref[i] = ref[i]`."""
    return [
        op.with_blocks(without_idle_stores) for op, held in _with_fresh_loads(ops) if held.isdisjoint(op.ins)
    ]


def with_state_read_again(ops: Sequence[Op], carried: Collection[Ref]) -> list[Op]:
    """Make a branch load a value that was just stored to a carried ref, so an epilogue need not recompute it."""
    stored: dict[Ref, SsaValue] = {}
    b = builder()

    def fill(block: Block, taken: Collection[SsaValue]) -> Sequence[SsaValue]:
        names = {value: b.load(ref) for ref, value in stored.items() if value in taken}
        renamed = block.renamed(names)
        b.ops.extend(renamed.ops)
        return renamed.results

    for op in ops:
        b.source = op.eqn
        if op.kind == "cond" and not set(stored.values()).isdisjoint(taken := free_values(op)):
            op = b.refilled(op, functools.partial(fill, taken=taken))
        written = refs_in([op], *WRITES)
        stored = {ref: value for ref, value in stored.items() if ref not in written}
        if op.kind == "store" and op.ref in carried and op.is_whole:
            stored[op.ref] = op.ins[0]
        b.ops.append(op)
    return b.ops


def narrowest(ops: Sequence[Op], value: SsaValue) -> np.dtype:
    """Return bfloat16 if every use of a float32 `value` casts it to that, and otherwise the value's own dtype."""
    users = [op for op in walk(ops) if value in (*op.operands, *(v for i in op.blocks for v in i.results))]
    dtypes = {op.outs[0].dtype if op.primitive == "convert_element_type" else value.dtype for op in users}
    return (
        np.dtype(jnp.bfloat16)
        if dtypes == {np.dtype(jnp.bfloat16)} and value.dtype == np.float32
        else value.dtype
    )


def without_round_trips(ops: Sequence[Op]) -> Sequence[Op]:
    """Remove casts from bfloat16 to float32 and straight back."""
    casts = {op.outs[0]: op.ins[0] for op in walk(ops) if op.primitive == "convert_element_type"}
    widened = {new: old for new, old in casts.items() if (old.dtype, new.dtype) == (jnp.bfloat16, np.float32)}
    names = {new: widened[old] for new, old in casts.items() if old in widened and new.dtype == jnp.bfloat16}
    return Block((), list(ops)).renamed(names).ops


def sunk(ops: Sequence[Op], results: Collection[SsaValue] = ()) -> list[Op]:
    """Move each operation that only one branch uses into that branch."""
    users: dict[SsaValue, set[Block | None]] = {value: {None} for value in results}
    moved: dict[Block, list[Op]] = {}
    spoiled: dict[Block, set[Ref]] = {}  # the refs written between here and each later branch
    kept: list[Op] = []
    for op in reversed(ops):
        homes = set().union(*(users.get(out, ()) for out in op.outs))
        home = next(iter(homes)) if len(homes) == 1 and op.kind in ("pure", "load") else None
        if home is not None and op.ref in spoiled[home]:
            home = None
        (kept if home is None else moved[home]).append(op)
        for value in op.operands:
            users.setdefault(value, set()).add(home)
        for written in spoiled.values():
            written.update(refs_in([op], *WRITES))
        for block in op.blocks:
            moved[block], spoiled[block] = [], set()
            for value in free_values(op.replace(blocks=[block])):
                users.setdefault(value, set()).add(block if op.kind == "cond" else None)

    def filled(block: Block) -> Block:
        return Block(block.params, sunk([*moved[block][::-1], *block.ops], block.results), block.results)

    return [op.replace(blocks=list(map(filled, op.blocks))) if op.blocks else op for op in reversed(kept)]


def with_direct_slices(ops: Sequence[Op], read_only: Collection[SsaValue]) -> list[Op]:
    """Turn repeated slices of a value into loads from a ref, so that no slice's gradient is padded to full size."""
    everything = list(walk(ops))
    loaded = {op.outs[0]: op.ref for op in everything if op.kind == "load" and op.is_whole}
    sources = {value: ref for value, ref in loaded.items() if ref in read_only and not ref.staged}
    stores = [op for op in everything if op.kind in WRITES]
    local = {op.ref for op in everything if op.kind == "alloc"}
    copies = {
        op.ref: sources[op.ins[0]]
        for op in stores
        if op.ref in local and op.kind == "store" and op.is_whole and op.ins[0] in sources
        if sum(other.ref is op.ref for other in stores) == 1
    }
    cuts = Counter(op.ins[0] for op in everything if op.primitive == "slice" and op.ins[0].dtype != bool)
    b = builder()

    def fill(block: Block) -> Sequence[SsaValue]:
        for op in block.ops:
            b.source = op.eqn
            often = op.primitive == "slice" and cuts[op.ins[0]] > _FEW_SLICES
            for value in op.ins if often else _sliced_in_loop(op):
                if value not in sources:
                    sources[value] = b.alloc(value.shape, value.dtype)
                    b.store(sources[value], value)
                    scoped.setdefault(block, []).append(value)
            if often or op.primitive == "dynamic_slice" and op.ins[0] in sources:
                b.ops.append(Op("load", (), op.outs, (), sources[op.ins[0]], _window(b, op), eqn=op.eqn))
            elif op.blocks:
                b.ops.append(b.refilled(op, fill))
            else:
                b.ops.append(op.renamed(copies) if op.kind == "load" else op)
        for value in scoped.get(block, ()):
            del sources[value]
        return block.results

    scoped: dict[Block, list[SsaValue]] = {}
    fill(Block((), list(ops)))
    return b.ops


def _sliced_in_loop(op: Op) -> list[SsaValue]:
    """Return the values from outside a loop of which it takes dynamic slices."""
    sliced = {inner.ins[0] for inner in walk([op]) if inner.primitive == "dynamic_slice"}
    return [v for v in free_values(op) if v in sliced and v.dtype != bool] if op.kind == "loop" else []


def _window(b: Builder, op: Op) -> Window:
    """Return the window that a `slice` or a `dynamic_slice` reads. A `dynamic_slice` clamps its start."""
    if op.primitive == "slice":
        starts, shape = map(constant, op.eqn.params["start_indices"]), op.outs[0].shape
        return tuple(map(Span, starts, shape, op.eqn.params["strides"] or [1] * len(shape)))

    def start(index: SsaValue, last: int) -> SsaValue:
        if index.literal is not None or last == 0:
            return constant(np.clip(index.literal or 0, 0, last))
        return b.value(lambda i: jnp.clip(i.astype(np.int32), 0, last), index)

    source, *indices = op.ins
    sizes = zip(indices, source.shape, op.outs[0].shape)
    return tuple(Span(start(index, size - part), part) for index, size, part in sizes)
