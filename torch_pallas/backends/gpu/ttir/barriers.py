"""Put a barrier between accesses to global memory that must happen in order.

The threads of one program share out a tensor's elements as the compiler sees fit, so what one thread
stores another may load, and nothing orders the two but a barrier.
"""

from collections.abc import Hashable
from typing import NamedTuple

from torch_pallas.backends.gpu.ttir.ops import Block, Op, Value, walk
from torch_pallas.backends.gpu.ttir.turns import Turns

_BARRIER = "gpu.barrier"


class Access(NamedTuple):
    memory: Hashable
    kind: str
    # For each dimension in which it has one index: the dimension, and that index as a value plus a constant.
    rows: frozenset[tuple[int, Value, int]] = frozenset()
    window: tuple[Value, ...] = ()
    # Of an access in an earlier turn of a loop: the dimensions in which its index is not that of this turn.
    moved: tuple[int, ...] = ()


def insert_barriers(body: Block) -> None:
    _place(body, frozenset())


def _access(op: Op) -> frozenset[Access]:
    if op.attrs.get("memory") is None:
        return frozenset()
    commutes = op.name == "tt.atomic_rmw" and op.attrs["kind"] != "exch"
    kind = op.attrs["kind"] if commutes else "load" if op.name == "tt.load" else "store"
    return frozenset(
        {Access(op.attrs["memory"], kind, op.attrs.get("rows", frozenset()), op.attrs.get("window", ()))}
    )


def _clash(earlier: frozenset[Access], later: frozenset[Access]) -> bool:
    pairs = ((a, b) for a in earlier for b in later if a.memory == b.memory)
    return any((a.kind != b.kind or a.kind == "store") and not _apart(a, b) for a, b in pairs)


def _apart(a: Access, b: Access) -> bool:
    if any(a.window[dim] is b.window[dim] for dim in a.moved if b.window):
        return True
    return any(one[:2] == other[:2] and one[2] != other[2] for one in a.rows for other in b.rows)


def _place(block: Block, pending: frozenset[Access]) -> frozenset[Access]:
    """`pending` holds the accesses since the last barrier. Return those at the end of `block`."""
    ops: list[Op] = []
    for op in block.ops:
        # One barrier ahead of a loop is cheaper than one inside it.
        inner = [nested for region in op.regions for nested in walk(region)] if op.name == "scf.for" else []
        if _clash(pending, _access(op).union(*map(_access, inner))):
            ops.append(Op(_BARRIER, location=op.location))
            pending = frozenset()
        ops.append(op)
        if op.name == "scf.if":
            pending = frozenset().union(*(_place(region, pending) for region in op.regions))
        elif op.regions:
            pending = _place_in_loop(op, pending)
        else:
            pending = frozenset() if op.name == _BARRIER else pending | _access(op)
    block.ops = ops
    return pending


def _place_in_loop(loop: Op, pending: frozenset[Access]) -> frozenset[Access]:
    turns = Turns(loop.regions[0]) if loop.name == "scf.for" else None

    def earlier(access: Access) -> Access:
        """In the next turn, the same values stand for other indices."""
        moved = (dim for dim, index in enumerate(access.window) if turns and turns.never_repeats(index))
        return Access(access.memory, access.kind, window=access.window, moved=tuple(moved))

    own = {access.window for region in loop.regions for op in walk(region) for access in _access(op)}
    while True:
        start = turn = pending
        for region in loop.regions:
            turn = _place(region, turn)
            pending |= {earlier(access) for access in turn if access.window in own}
        if pending == start or loop.attrs.get("disjoint"):
            return pending
