"""Run a program that updates large inputs by writing only the changed boxes to the caller's tensors."""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch

from torch_pallas.backends.cpu import handoff
from torch_pallas.backends.place import Runner
from torch_pallas.executor import updates
from torch_pallas.ir.program import Program

# load(name of the part, its program with kernels, a function that gives it in plain JAX or None for the usual)
Load = Callable[[str, Program, Callable[[], Program] | None], Runner]
_FIRST_CAPACITY = 16


def runner(program: Program, load: Load, part: str = "") -> Runner:
    update = updates.first_update(program) if program.donated else None
    stores = None if update is None else update.boxes_written()
    if update is None or stores is None:
        return load(part, program, None)
    return _Journaling(program, update, stores, load, part)


class _Journaling:
    """Where data decides how much is written, a journal that proves too small is replaced by a larger one."""

    def __init__(
        self,
        program: Program,
        update: updates.Update,
        stores: list[list[tuple[int, ...]]],
        load: Load,
        part: str,
    ) -> None:
        self._program, self._update, self._load, self._part = program, update, load, part
        self._boxes = [tuple(map(max, zip(*sizes))) for sizes in stores]
        self._shapes = [aval.shape for aval in update.head.out_avals]
        self._lock, self._capacity = threading.Lock(), 0
        self._head: Runner | None = None
        self._copying: Runner | None = None
        self._tail = (
            runner(update.tail, load, f"{part} tail") if update.tail.out_avals else lambda tensors: []
        )
        steps = math.prod(size or 1 for size in update.head.calls[-1].grid)
        self._make_room(max(steps * max(map(len, stores)), _FIRST_CAPACITY))

    def _make_room(self, capacity: int) -> None:
        with self._lock:
            if capacity <= self._capacity or self._copying is not None:
                return
            if any(
                capacity * math.prod(box) > math.prod(shape) for box, shape in zip(self._boxes, self._shapes)
            ):
                self._copying = self._load(self._part, self._program, None)
                return
            journaled = lambda: self._update.journaled(capacity, self._boxes)
            self._head = self._load(f"{self._part} head {capacity}", self._update.head, journaled)
            self._capacity = capacity

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self._copying is not None or self._head is None:
            return self._copying(tensors)  # type: ignore[misc]
        targets, results = self._update.targets, self._head(tensors)
        journals = [results[3 * n : 3 * n + 3] for n in range(len(targets))]
        needed = max(int(count) for count, _, _ in journals)
        if needed > len(journals[0][1]):
            self._make_room(1 << needed.bit_length())
            return self(tensors)
        tensors = self._separated(tensors)
        for target, shape, (count, starts, boxes) in zip(targets, self._shapes, journals):
            updates.replay(
                _memory(tensors[target], shape), starts.numpy()[: int(count)], _memory(boxes, boxes.shape)
            )
        rest = iter(self._tail([*tensors, *results[3 * len(targets) :]]))
        return [*(tensors[n] if n in targets else next(rest) for n in self._program.donated), *rest]

    def _separated(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Copy each target that cannot be written as flat memory, and each input that lies in a target."""
        spans = {n: _span(tensors[n]) for n in self._update.targets}

        def needs_copy(n: int, tensor: torch.Tensor) -> bool:
            if n in spans:
                return not tensor.is_contiguous() or tensor.is_neg() or tensor.is_conj()
            start, end = _span(tensor)
            return any(start < high and low < end for low, high in spans.values())

        return [
            handoff.packed(tensor) if needs_copy(n, tensor) else tensor for n, tensor in enumerate(tensors)
        ]


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _memory(tensor: torch.Tensor, shape: Sequence[int]) -> np.ndarray:
    """View a contiguous tensor of any dtype. `Tensor.numpy` would stop the caller from ever resizing it."""
    data = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return np.ndarray(tuple(shape), f"V{tensor.element_size()}", data)
