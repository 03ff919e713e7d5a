"""The values of a body. Most are never stored: they are functions from a point to a vector, which a later loop calls.

    out[...] = exp(x[...]) * 2        for each point: out.put(point, exp(x.at(point)) * 2)

So a chain of element-wise operations, and the loads that feed it, becomes one loop.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen import memory, numbers
from torch_pallas.backends.cpu.codegen.indices import Index, Point, lanes_of, pieces, points, with_index
from torch_pallas.backends.cpu.codegen.instructions import Reg
from torch_pallas.backends.cpu.codegen.workspace import Buffer

# A buffer, and how each element of an array maps to the one that it reads there. None where that is not known.
Read: TypeAlias = tuple[Buffer, Hashable]
Emit: TypeAlias = Callable[[Point, Reg], None]

CHEAP = 3  # instructions that cost less to repeat than a store and a load
_MOST_AFTER_PRODUCT = 12  # instructions, of which each register of a product's tile gets a copy
_LONG_CHAINS = range(23, 100)  # instructions. Past these, twice the code would take long to compile
_DEEPEST = 48  # operations in a chain, which Python follows by recursion


class Array:
    shape: tuple[int, ...]
    dtype: np.dtype
    reads: frozenset[Read] = frozenset()
    strided: frozenset[int] = frozenset()  # the dimensions along which a vector takes a gather
    cost = 0  # of one vector, in instructions
    depth = 0

    def element(self, point: Point) -> Reg:
        raise NotImplementedError

    def at(self, point: Point) -> Reg:
        """The result has one lane where all the lanes of `point` have the same value."""
        known = ir.function().elements.get((self, point))
        if known is None:
            known = ir.function().elements[self, point] = self.element(point)
        return known

    def index_at(self, point: Point) -> Index:
        x = self.at(point)
        if x.bits == 64:  # an index that is far out of range must not wrap back into it
            signed = self.dtype.kind == "i"
            x = ir.intrinsic("smax", ir.intrinsic("smin" if signed else "umin", x, 2**31 - 1), -(2**31))
        return Index.of(ir.with_bits(x, 32) if x.bits < 32 and self.dtype.kind != "i" else x)

    def in_memory_at(self, point: Point) -> Reg:
        return numbers.encoded(self.at(point), self.dtype)

    def is_in(self, buffers: Iterable[Buffer]) -> bool:
        return not {buffer for buffer, _ in self.reads}.isdisjoint(buffers)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inner(self) -> int | None:
        """The last dimension that has more than one element."""
        return max((dim for dim, size in enumerate(self.shape) if size > 1), default=None)

    @property
    def grain(self) -> int | None:
        """The best dimension to vectorise along."""
        free = [dim for dim, size in enumerate(self.shape) if size >= 4 and dim not in self.strided]
        return max(free) if free and self.inner in self.strided else self.inner


def reads_of(*sources: Array) -> frozenset[Read]:
    """What an array reads whose elements come from any place in `sources`."""
    return frozenset((buffer, None) for x in sources for buffer, _ in x.reads)


class Computed(Array):
    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        element: Callable[[Point], Reg],
        sources: Sequence[Array] = (),
        *,
        cost: int = 0,
        strided: Iterable[int] = (),
    ) -> None:
        self.shape, self.dtype, self._element = tuple(shape), np.dtype(dtype), element
        self.reads, self.strided = reads_of(*sources), frozenset(strided)
        self.cost = min(cost + sum(x.cost for x in set(sources)), 1000)
        self.depth = 1 + max((x.depth for x in sources), default=0)

    def element(self, point: Point) -> Reg:
        return self._element(point)


def uniform(shape: Sequence[int], dtype: Any, value: Reg) -> Array:
    return Computed(shape, dtype, lambda point: value)


class Located(Array):
    """Elements in memory, which can be written too."""

    buffer: Buffer
    place: Hashable = None

    def put(self, point: Point, value: Reg, mask: Reg | None = None) -> None:
        raise NotImplementedError


class Stored(Located):
    def __init__(
        self,
        buffer: Buffer,
        shape: Sequence[int],
        dtype: Any,
        strides: Sequence[Index] | None = None,
        start: Index | None = None,
    ) -> None:
        self.buffer = buffer
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self.start = start or Index()
        given = row_major(shape) if strides is None else strides
        self.strides = tuple(
            stride if size > 1 else Index() for stride, size in zip(given, shape, strict=True)
        )
        self.place = (self.start, self.shape, self.strides)
        self.reads = frozenset({(buffer, self.place)})
        self.strided = frozenset(
            dim for dim, stride in enumerate(self.strides) if stride.known not in (-1, 0, 1, 2)
        )

    def offset(self, point: Point) -> Index:
        return sum((index * stride for index, stride in zip(point, self.strides, strict=True)), self.start)

    def in_memory_at(self, point: Point, mask: Reg | None = None) -> Reg:
        return memory.load(self.buffer, self.dtype, self.offset(point), mask)

    def element(self, point: Point) -> Reg:
        return numbers.decoded(self.in_memory_at(point), self.dtype)

    def put(self, point: Point, value: Reg, mask: Reg | None = None) -> None:
        lanes = max(lanes_of(point), value.lanes, mask.lanes if mask else 1)
        memory.store(
            self.buffer,
            self.dtype,
            self.offset(point),
            ir.splat(numbers.encoded(value, self.dtype), lanes),
            mask,
        )


class Picked(Located):
    """Elements of `base`. For each point, `locate` gives the point there, and whether that exists."""

    def __init__(
        self,
        base: Stored,
        shape: Sequence[int],
        locate: Callable[[Point], tuple[Point, Reg | None]],
        indices: Sequence[Array] = (),
    ) -> None:
        self.base, self.locate, self.buffer, self.indices = base, locate, base.buffer, tuple(indices)
        self.shape, self.dtype, self.reads = tuple(shape), base.dtype, reads_of(base, *indices)
        self.cost = CHEAP + 1 + sum(x.cost for x in indices)
        self.depth = 1 + max((x.depth for x in indices), default=0)

    def element(self, point: Point) -> Reg:
        return numbers.decoded(self.base.in_memory_at(*self.locate(point)), self.dtype)

    def put(self, point: Point, value: Reg, mask: Reg | None = None) -> None:
        there, exists = self.locate(point)
        self.base.put(there, value, both(exists, mask))


def both(*conditions: Reg | None) -> Reg | None:
    given = sorted((x for x in conditions if x is not None), key=lambda x: x.lanes)
    return functools.reduce(Reg.__and__, given) if given else None


class Deferred(Array):
    """An array that emits its own loops. It can be stored, but its elements cannot be computed one by one."""

    def __init__(self, like: Any, write: Callable[[Stored], None], reads: frozenset[Read]) -> None:
        self.shape, self.dtype, self.write, self.reads = tuple(like.shape), np.dtype(like.dtype), write, reads


class Streamed(Deferred):
    """A deferred array that passes each vector to a callback, so that element-wise epilogues fuse into its loops."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: Any,
        stream: Callable[[Emit], None],
        reads: frozenset[Read],
        cost: int = 0,
    ) -> None:
        self.shape = tuple(shape)
        self.dtype = np.dtype(dtype)
        self.stream = stream
        self.reads = reads
        self.cost = cost
        self.write = lambda destination: stream(destination.put)


def row_major(shape: Sequence[int]) -> list[Index]:
    return [Index(math.prod(shape[dim + 1 :])) for dim in range(len(shape))]


def temporary(shape: Sequence[int], dtype: Any, inner: int | None = None) -> Stored:
    """With `inner`, the elements along that dimension are neighbours."""
    buffer = memory.allocate(math.prod(shape) * np.dtype(dtype).itemsize)
    if inner is None:
        return Stored(buffer, shape, dtype)
    *strides, last = row_major([*shape[:inner], *shape[inner + 1 :], shape[inner]])
    return Stored(buffer, shape, dtype, [*strides[:inner], last, *strides[inner:]])


def copied(x: Array) -> Stored:
    made = temporary(x.shape, x.dtype)
    store(made, x)
    return made


def stored(x: Array) -> Stored:
    return x if isinstance(x, Stored) else copied(x)


def readable(x: Array) -> Array:
    return copied(x) if isinstance(x, Deferred) or x.depth > _DEEPEST else x


def cheap(x: Array) -> Array:
    """Return `x`, stored in a temporary if its elements are expensive to recompute."""
    return copied(x) if x.cost > CHEAP else readable(x)


def settled(x: Array) -> Array:
    """Compute a scalar at once."""
    return x if x.shape else uniform((), x.dtype, readable(x).at(()))


def mapped(function: Callable[..., Reg], dtype: Any, operands: Sequence[Array], cost: int) -> Array:
    """Apply `function` to each element. An operand may have no dimensions, or 1 for the size of any."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    is_light = cost + sum(x.cost for x in operands) <= _MOST_AFTER_PRODUCT
    source = next((x for x in operands if is_light and isinstance(x, Streamed) and x.shape == shape), None)
    given = [x if x is source else _stretched(readable(x), shape) for x in operands]
    if source or len({x.grain for x in given if x.reads}) > 1:
        given = [copied(x) if x.grain != x.inner else x for x in given]
    reads = frozenset().union(*(x.reads for x in given))
    if source is None:
        strided = frozenset().union(*(x.strided for x in given))
        made = Computed(
            shape, dtype, lambda p: function(*(x.at(p) for x in given)), given, cost=cost, strided=strided
        )
        made.reads = reads
        return made

    def stream(emit: Emit) -> None:
        source.stream(lambda p, value: emit(p, function(*(value if x is source else x.at(p) for x in given))))

    return Streamed(shape, dtype, stream, reads, cost + sum(x.cost for x in given))


def _stretched(x: Array, shape: Sequence[int]) -> Array:
    return x if x.shape == tuple(shape) else broadcast(x, shape, range(len(shape) - len(x.shape), len(shape)))


def broadcast(x: Array, shape: Sequence[int], dims: Iterable[int]) -> Array:
    """Dimension `n` of `x` becomes dimension `dims[n]`."""
    x = (
        copied(x)
        if x.reads and x.cost and math.prod(shape) > x.size
        else cheap(x)
        if math.prod(shape) > x.size
        else x
    )
    sources = {dim: (source, 1) for source, dim in enumerate(dims) if x.shape[source] > 1}
    return viewed(x, shape, [sources.get(dim) for dim in range(len(shape))])


def viewed(
    x: Any, shape: Sequence[int], axes: Sequence[tuple[int, int] | None], starts: Sequence[Index | int] = ()
) -> Any:
    """A step along dimension `n` of the result is `axes[n]`: so many steps along a dimension of `x`, or none."""
    origin = tuple(map(Index.of, starts or [0] * len(x.shape)))
    if isinstance(x, Stored):
        strides = [x.strides[axis[0]] * axis[1] if axis else Index() for axis in axes]
        return Stored(x.buffer, shape, x.dtype, strides, x.offset(origin))

    def element(point: Point) -> Reg:
        there = list(origin)
        for index, axis in zip(point, axes):
            if axis:
                there[axis[0]] += index * axis[1]
        return x.at(tuple(there))

    strided = (
        dim
        for dim, axis in enumerate(axes)
        if axis and shape[dim] > 1 and (axis[0] in x.strided or axis[1] > 2)
    )
    return Computed(shape, x.dtype, element, [x], strided=strided)


def window(x: Any, starts: Sequence[Index | int], shape: Sequence[int]) -> Any:
    return viewed(x, shape, [(dim, 1) for dim in range(len(shape))], starts)


def transposed(x: Any, order: Sequence[int]) -> Any:
    return viewed(x, [x.shape[dim] for dim in order], [(dim, 1) for dim in order])


def store(destination: Located, x: Array, mask: Array | None = None) -> None:
    """`x` and `mask` have the destination's shape, and may read its buffer."""
    if isinstance(x, Stored) and (x.buffer, x.place) == (destination.buffer, destination.place):
        return
    x, mask = apart_from(destination, x), mask and apart_from(destination, readable(mask))
    if isinstance(x, Deferred) and isinstance(destination, Stored) and mask is None:
        x.write(destination)
        return
    x, dim = copied(x) if isinstance(x, Deferred) else x, destination.grain
    if mask is None and dim is not None and dim in x.strided and x.grain not in (dim, None):
        _store_transposing(destination, x, dim, x.grain or 0)
        return
    # A long chain of operations waits for its own results, unless more vectors go through it at once.
    processor = ir.function().processor
    width = processor.width * (2 if x.cost in _LONG_CHAINS and processor.lanes == 16 else 1)
    for point in points(destination.shape, dim, width):
        destination.put(point, x.at(point), mask.at(point) if mask else None)


def apart_from(destination: Located, x: Array) -> Array:
    """Copy `x` if it reads elements of the destination's buffer other than the one that it is about to replace."""
    others = (
        place is None or place != destination.place
        for buffer, place in x.reads
        if buffer is destination.buffer
    )
    return copied(x) if any(others) else x


def _store_transposing(destination: Located, x: Array, along: int, across: int) -> None:
    """Load a square of vectors along one dimension, and shuffle it into vectors along the other."""
    most = max(ir.function().processor.lanes * 4 // max(x.dtype.itemsize, 4), 4)
    side = min(most, 1 << (min(x.shape[along], x.shape[across]) - 1).bit_length())
    zips = [[lane // 2 + half + side * (lane % 2) for lane in range(side)] for half in (0, side // 2)]
    for point in points([1 if dim in (along, across) else size for dim, size in enumerate(x.shape)]):
        at = lambda i, j, point=point: with_index(with_index(point, along, i), across, j)
        for i, height in pieces(x.shape[along], side):
            for j, width in pieces(x.shape[across], side):
                rows = [
                    ir.padded(ir.splat(x.at(at(i + n, j.run(width))), width), side, 0) for n in range(height)
                ]
                rows += rows[:1] * (side - height)
                for _ in range(side.bit_length() - 1):
                    rows = [
                        ir.shuffle(a, b, order) for a, b in zip(rows, rows[side // 2 :]) for order in zips
                    ]
                for n in range(width):
                    destination.put(at(i.run(height), j + n), ir.part(rows[n], 0, height))
