"""Values, operations and blocks of Triton IR, and the builder that collects them."""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from torch_pallas.errors import Location

T = TypeVar("T")
Shape = tuple[int, ...]
Span = tuple[int, int]

BOOL, I8, I32, I64 = map(np.dtype, (np.bool_, np.int8, np.int32, np.int64))
F32, F64 = np.dtype(np.float32), np.dtype(np.float64)


@dataclass(eq=False)
class Value:
    """A scalar, or a tensor whose sides are powers of two."""

    shape: Shape
    dtype: np.dtype  # of a pointer: what it points to
    span: Span | None = None  # the least and greatest that any element of an integer can be
    argument: int | None = None  # of a pointer: the kernel argument that it points into
    lane: int | None = None  # the axis along which it is exactly 0, 1, 2, ...
    op: "Op | None" = field(default=None, repr=False)

    def like(self) -> "Value":
        return Value(self.shape, self.dtype, argument=self.argument)


@dataclass(eq=False)
class Block:
    args: list[Value] = field(default_factory=list)
    ops: list["Op"] = field(default_factory=list)
    yields: list[Value] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    regions: list[Block] = field(default_factory=list)
    pure: bool = False  # may be dropped if its results are not used
    location: Location | None = None


def walk(block: Block) -> Iterator[Op]:
    for op in block.ops:
        yield op
        for region in op.regions:
            yield from walk(region)


@dataclass
class _Builder:
    # Each open block, with what has been computed in it and so may be used again.
    open: list[tuple[Block, dict[Hashable, Any]]] = field(default_factory=list)
    location: Location | None = None


_BUILDER: contextvars.ContextVar[_Builder] = contextvars.ContextVar("triton_builder")


@contextlib.contextmanager
def function(args: list[Value]) -> Iterator[Block]:
    """Collect the operations emitted in this context as the body of a kernel."""
    token = _BUILDER.set(_Builder())
    try:
        with region(args) as block:
            yield block
    finally:
        _BUILDER.reset(token)


@contextlib.contextmanager
def region(args: list[Value]) -> Iterator[Block]:
    blocks = _BUILDER.get().open
    blocks.append((Block(args), {}))
    try:
        yield blocks[-1][0]
    finally:
        blocks.pop()


@contextlib.contextmanager
def located(location: Location | None) -> Iterator[None]:
    builder = _BUILDER.get()
    outer, builder.location = builder.location, location or builder.location
    try:
        yield
    finally:
        builder.location = outer


def location() -> Location | None:
    return _BUILDER.get().location


def current() -> Block:
    """The block that operations now go into."""
    return _BUILDER.get().open[-1][0]


def is_nested() -> bool:
    """Whether operations now go into a loop or a branch."""
    return len(_BUILDER.get().open) > 1


def once(key: Hashable, make: Callable[[], T]) -> T:
    """Return what `make` gave for `key` in a block that is still open, or else call it."""
    blocks = _BUILDER.get().open
    for _, known in reversed(blocks):
        if key in known:
            return known[key]
    made = blocks[-1][1][key] = make()
    return made


def append(op: Op) -> list[Value]:
    builder = _BUILDER.get()
    op.location = builder.location
    for result in op.results:
        result.op = op
    builder.open[-1][0].ops.append(op)
    return op.results


def copy(op: Op, names: dict[Value, Value]) -> None:
    """Add a copy of `op` that takes `names[value]` for each value, and add its results to `names`."""
    current().ops.append(_copied(op, names))


def _copied(op: Op, names: dict[Value, Value]) -> Op:
    def renamed(item: Any) -> Any:
        if type(item) in (list, tuple, frozenset):
            return type(item)(map(renamed, item))
        return names.get(item, item) if isinstance(item, Value) else item

    def fresh(values: list[Value], op: Op | None) -> list[Value]:
        names.update((value, replace(value, op=op)) for value in values)
        return renamed(values)

    new = replace(op, operands=renamed(op.operands), attrs={k: renamed(v) for k, v in op.attrs.items()})
    new.regions = [
        Block(fresh(old.args, None), [_copied(inner, names) for inner in old.ops], renamed(old.yields))
        for old in op.regions
    ]
    new.results = fresh(op.results, new)
    return new


def emit(name: str, operands: Sequence[Value], result: Value, **attrs: Any) -> Value:
    """Add an operation with no effects, unless the same one is already at hand."""
    key = (name, *operands, result.shape, result.dtype, repr(attrs))
    return once(key, lambda: append(Op(name, list(operands), [result], attrs, pure=True))[0])
