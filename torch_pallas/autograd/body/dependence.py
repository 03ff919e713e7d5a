"""Activity analysis and dead code elimination, on a dataflow graph that ignores the order of operations."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from torch_pallas.autograd.body.nodes import WRITES, Block, Op, SsaValue, walk
from torch_pallas.autograd.common import is_inexact, pick
from torch_pallas.ir.analyses.ramps import Ramp, axes_told_by, ramp_of

Edges = Iterable[tuple[SsaValue, SsaValue]]


def _edges(ops: Sequence[Op], control: Sequence[SsaValue] = ()) -> Iterator[tuple[SsaValue, SsaValue]]:
    """Yield (source, result) pairs. `control` decides whether and how often `ops` run."""
    for op in ops:
        if op.kind in WRITES:
            yield from ((source, op.ref) for source in (*op.operands, *control))
        elif not op.blocks:
            sources = [*op.operands, op.ref] if op.kind == "load" else op.operands
            yield from ((source, out) for source in sources for out in op.outs)
        elif op.kind == "cond":
            for block in op.blocks:
                yield from (*zip(block.results, op.outs), *((op.ins[0], out) for out in op.outs))
                yield from _edges(block.ops, [*control, op.ins[0]])
        else:
            (block,), skip = op.blocks, int(op.kind == "loop")
            carry, start, results = block.params[skip:], op.ins[skip:], block.results[1 - skip :]
            deciding = op.ins[0] if skip else block.results[0]
            yield from (*zip(start, carry), *zip(results, carry), *((deciding, out) for out in op.outs))
            yield from zip(carry, op.outs) if skip else ()
            yield from _edges(block.ops, [*control, deciding])


def _reach(edges: Edges, roots: Iterable[SsaValue]) -> set[SsaValue]:
    following = defaultdict(list)
    for source, result in edges:
        following[source].append(result)
    reached, waiting = set(), list(roots)
    while waiting:
        value = waiting.pop()
        if value not in reached:
            reached.add(value)
            waiting.extend(following[value])
    return reached


def _smooth(ops: Sequence[Op], fixed: Iterable[SsaValue] = ()) -> list[tuple[SsaValue, SsaValue]]:
    stopped = {op.outs[0] for op in walk(ops) if op.primitive == "stop_gradient"}.union(fixed)
    return [(a, b) for a, b in _edges(ops) if is_inexact(a) and is_inexact(b) and b not in stopped]


def varied(ops: Sequence[Op], sources: Iterable[SsaValue]) -> set[SsaValue]:
    """Return the values and refs that have a derivative with respect to `sources`."""
    return _reach(_smooth(ops), sources)


def repeating(ops: Sequence[Op]) -> set[Op]:
    """Return the stores at arrays of indices that are not proved to name each element at most once."""
    ramps: dict[SsaValue, Ramp | None] = {}
    for op in (op for op in walk(ops) if op.kind == "pure" and op.outs and op.outs[0].shape):
        if all(value.dtype in (np.int32, np.int64) for value in (*op.ins, *op.outs)):
            # NaN stands for a start that is not known.
            flat = lambda x, op=op: Ramp(
                np.nan if x.literal is None else int(x.literal), (0,) * len(op.outs[0].shape)
            )
            given = [ramp for value in op.ins if (ramp := ramps.get(value) if value.shape else flat(value))]
            ramps[op.outs[0]] = ramp_of(op.eqn, given) if len(given) == len(op.ins) else None

    def repeats(store: Op) -> bool:
        shape = np.broadcast_shapes(*(index.shape for index in store.indices))
        told = (axes_told_by(ramp, shape) for index in store.indices if (ramp := ramps.get(index)))
        return not set[int]().union(*told) >= {axis for axis, size in enumerate(shape) if size > 1}

    return {op for op in walk(ops) if op.kind == "store" and repeats(op)}


def active(
    ops: Sequence[Op],
    sources: Iterable[SsaValue],
    results: Iterable[SsaValue],
    fixed: Iterable[SsaValue] = (),
) -> set[SsaValue]:
    """Return the values and refs on a differentiable path from `sources` to `results` that avoids `fixed`."""
    edges = _smooth(ops, fixed)
    return _reach(edges, sources) & _reach(((b, a) for a, b in edges), results)


def prune(ops: Sequence[Op], roots: Iterable[SsaValue]) -> list[Op]:
    """Remove the operations that neither `roots` nor a side effect needs. The remaining values are the same objects."""
    around = [op for op in walk(ops) if any(inner.kind == "effect" for inner in walk([op]))]
    live = _reach(((b, a) for a, b in _edges(ops)), [*roots, *(v for op in around for v in _deciding(op))])

    def kept(ops: Sequence[Op]) -> Iterator[Op]:
        for op in ops:
            if op.blocks:
                op = narrowed(op)
            needed = op.kind == "effect" or op.kind != "load" and op.ref in live
            acts = op.kind != "count" and any(
                i.kind in ("effect", *WRITES) for i in walk([op]) if i is not op
            )
            if needed or acts or not live.isdisjoint(op.outs):
                yield op

    def narrowed(op: Op) -> Op:
        if op.kind == "cond":
            flags = [out in live for out in op.outs]
            blocks = [Block((), list(kept(block.ops)), pick(flags, block.results)) for block in op.blocks]
            return op.replace(outs=pick(flags, op.outs), blocks=blocks)
        (block,), skip = op.blocks, op.kind == "loop"
        flags = [value in live for value in block.params[skip:]]
        given, made = [True] * skip + flags, [True] * (not skip) + flags
        inner = Block(pick(given, block.params), list(kept(block.ops)), pick(made, block.results))
        return op.replace(
            ins=pick(given, op.ins), outs=pick(flags, op.outs) if skip else op.outs, blocks=[inner]
        )

    return list(kept(ops))


def _deciding(op: Op) -> Sequence[SsaValue]:
    return op.ins if op.kind == "effect" else op.ins[:1] if op.kind != "count" else ()
