"""The SSA form of a body: primitive operations, loads and stores, branches and counted loops.

Unlike in a jaxpr, a nested block uses the values and refs around it directly.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from torch_pallas.ir.window import Span

Kind = Literal["pure", "effect", "alloc", "load", "store", "add", "cond", "loop", "count"]
WRITES = ("store", "add")


class Underivable(Exception):
    """The body holds something that no kernel can be derived for. The message says what."""


@dataclass(eq=False)
class SsaValue:
    shape: tuple[int, ...]
    dtype: Any
    literal: Any = None  # a NumPy scalar, where the value is one

    @staticmethod
    def like(array: Any) -> "SsaValue":
        return SsaValue(tuple(array.shape), array.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(eq=False)
class Ref(SsaValue):
    space: Any = None
    staged: bool = False  # it is in HBM, so each access is a DMA through a buffer


class Phantom(Ref):
    """A ref that always reads as zeros. It exists only to carry a gradient from its writes to its reads."""


def constant(number: Any, dtype: Any = np.int32) -> SsaValue:
    return SsaValue((), np.dtype(dtype), np.asarray(number, dtype))


Window = tuple[Span[SsaValue] | SsaValue, ...]  # for each dimension of a ref, a slice or integer indices


def whole(shape: Sequence[int]) -> Window:
    return tuple(Span(constant(0), size) for size in shape)


def window_shape(window: Window) -> tuple[int, ...]:
    return tuple(index.size for index in window if isinstance(index, Span))


@dataclass(frozen=True, eq=False)
class Op:
    """One operation.

    | kind         | ins               | outs    | blocks                                       |
    | pure, effect | operands of `eqn` | results |                                              |
    | alloc        |                   |         | (`ref` lives until its block ends)           |
    | load         |                   | value   |                                              |
    | store, add   | value             |         |                                              |
    | cond         | index             | results | one for each index                           |
    | loop         | count, *carry     | carry   | (iteration, *carry) -> carry                 |
    | count        | *carry            | count   | carry -> (whether to go on, *the next carry) |
    """

    kind: Kind
    ins: Sequence[SsaValue] = ()
    outs: Sequence[SsaValue] = ()
    blocks: Sequence["Block"] = ()
    ref: Any = None
    window: Window = ()
    mask: SsaValue | None = None
    eqn: Any = None  # an Equation or None; it also gives the user's line

    def replace(self, **changes: Any) -> "Op":
        return dataclasses.replace(self, **changes)

    @property
    def indices(self) -> list[SsaValue]:
        return [index.start if isinstance(index, Span) else index for index in self.window]

    @property
    def counts(self) -> list[SsaValue]:
        return [index.count for index in self.window if isinstance(index, Span) and index.count]

    @property
    def operands(self) -> list[SsaValue]:
        return [*self.ins, *self.indices, *self.counts, *([] if self.mask is None else [self.mask])]

    @property
    def primitive(self) -> str | None:
        return self.eqn.primitive.name if self.kind in ("pure", "effect") else None

    @property
    def gathers(self) -> bool:
        return any(index.shape for index in self.indices)

    @property
    def is_whole(self) -> bool:
        """Whether this access covers its ref, in the ref's own shape."""
        return (
            self.mask is None
            and not self.counts
            and all(
                isinstance(index, Span) and index.size == size and index.start.literal == 0
                for index, size in zip(self.window, self.ref.shape)
            )
        )

    def with_blocks(self, change: Callable[[list["Op"]], list["Op"]]) -> "Op":
        """Return this operation with `change` applied to the operations of each of its blocks."""
        blocks = [Block(block.params, change(block.ops), block.results) for block in self.blocks]
        return self.replace(blocks=blocks) if blocks else self

    def renamed(self, names: Mapping[SsaValue, SsaValue]) -> "Op":
        """Return this operation on other operands. Its results and its blocks stay."""
        new = lambda value: names.get(value, value)
        window = tuple(
            Span(new(i.start), i.size, i.stride, count=new(i.count)) if isinstance(i, Span) else new(i)
            for i in self.window
        )
        ins = [new(value) for value in self.ins]
        return Op(self.kind, ins, self.outs, self.blocks, new(self.ref), window, new(self.mask), self.eqn)


@dataclass(eq=False)
class Block:
    params: Sequence[SsaValue] = ()
    ops: list[Op] = field(default_factory=list)
    results: Sequence[SsaValue] = ()

    def renamed(self, names: Mapping[SsaValue, SsaValue]) -> "Block":
        """Return this block on other operands, at every depth."""
        ops = [op.renamed(names).replace(blocks=[i.renamed(names) for i in op.blocks]) for op in self.ops]
        return Block(self.params, ops, [names.get(value, value) for value in self.results])


def replaced(ops: Sequence[Op], change: Callable[[Op], Op | None]) -> list[Op]:
    """Put each operation, at any depth, through `change`, which gives None to drop it."""
    return [new.with_blocks(lambda inner: replaced(inner, change)) for op in ops if (new := change(op))]


def walk(ops: Sequence[Op], *, into_loops: bool = True) -> Iterator[Op]:
    """Yield every operation in order, nested ones too."""
    for op in ops:
        yield op
        if into_loops or op.kind == "cond":
            for block in op.blocks:
                yield from walk(block.ops, into_loops=into_loops)


def refs_in(ops: Sequence[Op], *kinds: str) -> list[Ref]:
    """The refs of the operations of these kinds, at any depth."""
    return list(dict.fromkeys(op.ref for op in walk(ops) if op.kind in kinds))


def written_outside(op: Op) -> list[Ref]:
    """The refs that a branch or a loop writes, and that outlive it."""
    return [ref for ref in refs_in([op], *WRITES) if ref not in refs_in([op], "alloc")]


def free_values(op: Op) -> list[SsaValue]:
    """Return the values that the blocks of `op` use and do not define."""
    blocks = [block for inner in walk([op]) for block in inner.blocks]
    bound = {v for block in blocks for v in (*block.params, *(out for o in block.ops for out in o.outs))}
    used = (v for block in blocks for v in (*(x for o in block.ops for x in o.operands), *block.results))
    return [value for value in dict.fromkeys(used) if value not in bound and value.literal is None]
