"""A block as the body sees it: in place in its array, or staged where it overhangs.

At the steps where it does, the part that exists is copied to a buffer whose padding is blank, and back afterwards.
The body is written once, with a pointer and strides that are the array's or the buffer's.
"""

import contextlib
import dataclasses

from torch_pallas.backends.cpu.codegen import arrays, memory, numbers
from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.arrays import Stored
from torch_pallas.backends.cpu.codegen.indices import Index, loop
from torch_pallas.ir.window import Window


class Block:
    """With `is_copy` it is staged at every step. One that `is_new` is written in full before it is read."""

    def __init__(self, whole: Stored, box: Window[Index], *, is_copy: bool, is_new: bool) -> None:
        self._whole, self._box = whole, box
        kept = [(dim, 1) for dim, span in enumerate(box.spans) if not span.squeezed]
        direct = self.seen = arrays.viewed(whole, box.shape, kept, [span.start for span in box.spans])
        spans = [(span, size) for span, size in zip(box.spans, whole.shape) if span.loose]
        fits = arrays.both(*(span.start.is_below(max(size - span.size + 1, 0)) for span, size in spans))
        self._is_staged = ir.constant(1, "i1") if is_copy else fits and ~fits
        if self._is_staged is None:
            return
        self._room = arrays.temporary([span.size for span in box.spans], whole.dtype)
        room = arrays.viewed(self._room, box.shape, kept)
        if not is_new:
            with ir.when(self._is_staged):
                arrays.store(room, arrays.uniform(room.shape, room.dtype, numbers.blank(room.dtype)))
                self._copy(inwards=True)
        pointer = ir.select(
            self._is_staged, *(memory.address(x.buffer, x.dtype, x.start) for x in (room, direct))
        )
        pairs = zip(room.strides, direct.strides)
        strides = [a if a == b else Index.of(ir.select(self._is_staged, a.reg, b.reg)) for a, b in pairs]
        # The buffer is small, so prefetching by the array's distances would only waste loads.
        ahead = whole.buffer.ahead and ir.select(self._is_staged, 0, ir.Reg(whole.buffer.ahead, "i64")).name
        buffer = dataclasses.replace(whole.buffer, pointer=pointer.name, ahead=ahead, bypasses_cache=False)
        self.seen = Stored(buffer, box.shape, whole.dtype, strides)

    def finish(self, is_written: bool) -> None:
        if self._is_staged is not None:
            ir.function().workspace.use(self._room.buffer)
            if is_written:
                with ir.when(self._is_staged):
                    self._copy(inwards=False)

    def _copy(self, *, inwards: bool) -> None:
        """Move the part of the block that lies in the array, a row at a time."""
        spans, size, here, there = self._box.spans, self._whole.dtype.itemsize, [], []
        with contextlib.ExitStack() as loops:
            count = Index(1)
            for dim, (span, extent) in enumerate(zip(spans, self._whole.shape)):
                first, end = ((span.start * -1 + edge).clamped(span.size) for edge in (0, extent))
                count = end + first * -1
                here.append(first if dim == len(spans) - 1 else first + loops.enter_context(loop(count)))
                there.append(span.start + here[-1])
            ends = [(self._room, here), (self._whole, there)][:: 1 if inwards else -1]
            to, source = (memory.address(x.buffer, x.dtype, x.offset(tuple(point))) for x, point in ends)
            ir.call("llvm.memcpy.p0.p0.i64", [to, source, (count * size).reg, ir.constant(0, "i1")], "void")
        ir.forget_elements()
