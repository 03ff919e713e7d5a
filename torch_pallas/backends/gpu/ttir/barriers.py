"""Put a barrier between accesses to global memory that must happen in order.

The threads of one program share out a tensor's elements as the compiler sees fit, so what one thread
stores another may load, and nothing orders the two but a barrier.
"""

from collections.abc import Hashable

from torch_pallas.backends.gpu.ttir.ops import Block, Op, walk

Access = tuple[Hashable, str]  # the memory, and what is done to it

_BARRIER = "gpu.barrier"


def insert_barriers(body: Block) -> None:
    _place(body, frozenset())


def _access(op: Op) -> frozenset[Access]:
    if op.attrs.get("memory") is None:
        return frozenset()
    commutes = op.name == "tt.atomic_rmw" and op.attrs["kind"] != "exch"
    kind = op.attrs["kind"] if commutes else "load" if op.name == "tt.load" else "store"
    return frozenset({(op.attrs["memory"], kind)})


def _clash(earlier: frozenset[Access], later: frozenset[Access]) -> bool:
    return any(
        a == b and (first != second or first == "store") for a, first in earlier for b, second in later
    )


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
    while True:
        start = turn = pending
        for region in loop.regions:
            turn = _place(region, turn)
            pending |= turn
        if pending == start or loop.attrs.get("disjoint"):
            return pending
