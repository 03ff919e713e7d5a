"""Where the values of a Triton kernel live, and so how many registers a program needs."""

import math
from collections import defaultdict
from collections.abc import Iterator

from torch_pallas.backends.gpu.pricing.sources import behind, sources_in
from torch_pallas.backends.gpu.ttir.ops import BOOL, Block, Op, Value, walk

WRITES = ("tt.store", "tt.atomic_rmw", "tt.atomic_cas")
_REPEATS = ("tt.splat", "tt.broadcast", "arith.constant")
VIEWS = (*_REPEATS, "tt.expand_dims", "tt.reshape", "tt.trans", "tt.bitcast")
_NEED_WHOLE_OPERANDS = ("tt.dot", "tt.reduce", "tt.scan", "tt.store", "tt.gather")
_COPIES = 8  # of a value that is the same along a row or a column: each thread that needs it has its own


def size_of(value: Value) -> int:
    return math.prod(value.shape)


def bytes_of(value: Value) -> int:
    return size_of(value) * value.dtype.itemsize


def _maker(value: Value) -> str:
    return value.op.name if value.op else ""


class Values:
    def __init__(self, body: Block) -> None:
        ops = list(walk(body))
        stored = [op.operands[1] for op in ops if op.name in WRITES]
        # Any other tensor is an address or a mask.
        self.data = behind(stored, sources_in(body), lambda value: _maker(value) == "tt.load")
        self._users: dict[Value, list[Op]] = defaultdict(list)
        self._shapes: dict[Value, tuple[int, ...]] = {}  # with 1 wherever a value repeats itself
        for op in ops:
            for operand in op.operands:
                self._users[operand].append(op)
            if len(op.results) == 1 and not op.regions:
                self._shapes[op.results[0]] = self._distinct_shape(op)

    def _distinct_shape(self, op: Op) -> tuple[int, ...]:
        full, shapes = op.results[0].shape, [self._shapes.get(each, each.shape) for each in op.operands]
        if op.name in ("tt.splat", "arith.constant"):
            return (1,) * len(full)
        is_alike = shapes and all(operand.shape == full for operand in op.operands)
        keeps = op.name == "tt.broadcast" or (is_alike and op.name not in ("tt.trans", "tt.dot", "tt.scan"))
        return tuple(map(max, zip(*shapes))) if keeps else full

    def elements(self, value: Value) -> int:
        """How many the program's threads hold among them."""
        return min(size_of(value), _COPIES * math.prod(self._shapes.get(value, value.shape)))

    def feeds_dot(self, value: Value) -> bool:
        """Whether it is a factor of a product, as it is or after a cast or a transpose."""
        return any(
            value in user.operands[:2]
            if user.name == "tt.dot"
            else user.pure and len(user.operands) == 1 and self.feeds_dot(user.results[0])
            for user in self._users[value]
        )

    def _words(self, value: Value) -> float:
        """Addresses and masks are made as they are needed, and a product's loaded factors wait in shared memory."""
        is_free = value not in self.data or value.dtype == BOOL or _maker(value) in _REPEATS
        if is_free or (_is_loaded(value) and self.feeds_dot(value)):
            return 0
        return self.elements(value) * value.dtype.itemsize / 4

    def most_words(self, block: Block, outside: frozenset[Value] = frozenset()) -> float:
        """The most that are alive at once. Element-wise results, and sums of products, replace an operand."""
        alive, most = {*outside, *block.yields}, 0.0
        for op in reversed(block.ops):
            used = set(_uses(op))
            alive -= set(op.results)
            for region in op.regions:
                most = max(most, self.most_words(region, frozenset(alive | used.difference(op.operands))))
            alive |= used
            if op.name in _NEED_WHOLE_OPERANDS:
                is_in_place = op.name == "tt.dot" and self._words(op.operands[2])
                most = max(most, sum(map(self._words, alive.union(() if is_in_place else op.results))))
        return most


def _is_loaded(value: Value) -> bool:
    op = value.op
    if op is not None and op.name in VIEWS and op.operands:
        return _is_loaded(op.operands[0])
    return _maker(value) == "tt.load"


def _uses(op: Op) -> Iterator[Value]:
    """Its operands, and the values from outside that its regions read."""
    inner = [each for region in op.regions for each in walk(region)]
    made = {value for each in (op, *inner) for region in each.regions for value in region.args}
    made.update(result for each in inner for result in each.results)
    return (value for each in (op, *inner) for value in each.operands if value not in made)
