"""Each thread's memory for scratch and temporary arrays. Two that are never alive together share their bytes."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

ALIGNMENT = 64  # a cache line, and the widest vector


@dataclass(eq=False)
class Buffer:
    """Memory that no other buffer overlaps."""

    pointer: str
    size: int = 0  # in bytes, where it lies in the workspace
    first: int = 0  # the lines of the function between which it is alive
    last: int = 0
    loops: int = 0  # how many are open where it is made
    # Of a large array, as operands of LLVM: the bytes from the current block to the next, and to what an access
    # prefetches.
    next_block: str | None = None
    ahead: str | None = None
    bypasses_cache: bool = False  # whether stores of whole cache lines go straight to main memory


class Workspace:
    def __init__(self, lines: list[str]) -> None:
        self._lines = lines
        self._buffers: list[Buffer] = []
        self._open: list[set[Buffer]] = []  # for each open loop, the older buffers that it uses

    def allocate(self, pointer: str, size: int) -> Buffer:
        now = len(self._lines)
        self._buffers.append(Buffer(pointer, -(-size // ALIGNMENT) * ALIGNMENT, now, now, len(self._open)))
        return self._buffers[-1]

    def use(self, buffer: Buffer) -> None:
        buffer.last = len(self._lines)
        if buffer.loops < len(self._open):
            self._open[buffer.loops].add(buffer)

    @contextlib.contextmanager
    def loop(self) -> Iterator[None]:
        self._open.append(set())
        yield
        for buffer in self._open.pop():
            buffer.last = len(self._lines)

    def offsets(self) -> dict[Buffer, int]:
        """Give each buffer the first gap that it fits."""
        offsets: dict[Buffer, int] = {}
        alive: list[Buffer] = []
        for buffer in self._buffers:
            alive, offset = sorted((b for b in alive if b.last >= buffer.first), key=offsets.__getitem__), 0
            for other in alive:
                if offset + buffer.size <= offsets[other]:
                    break
                offset = offsets[other] + other.size
            offsets[buffer] = offset
            alive.append(buffer)
        return offsets
