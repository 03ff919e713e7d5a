"""Simulated global memory, which notices what would go wrong on a GPU."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_pallas.backends.gpu.ttir.ops import Op
from torch_pallas.errors import KernelError

_ATOMICS: dict[str, tuple[str | None, Any]] = {
    "add": (None, np.add),
    "fadd": (None, np.add),
    "and": (None, np.bitwise_and),
    "or": (None, np.bitwise_or),
    "xor": (None, np.bitwise_xor),
    "max": ("i", np.maximum),
    "min": ("i", np.minimum),
    "umax": ("u", np.maximum),
    "umin": ("u", np.minimum),
    "exch": (None, lambda old, new: new),
}


@dataclass
class Clock:
    """Ticks at each barrier and at the start of each program."""

    now: int = 0
    program_start: int = 0

    def start_program(self) -> None:
        self.now = self.program_start = self.now + 1


class Buffer:
    """One argument of a kernel. With `watched`, it keeps the time of each element's last load and store."""

    def __init__(self, name: str, data: np.ndarray, clock: Clock, watched: bool) -> None:
        self._name, self._data, self._clock, self._watched = name, data, clock, watched
        self._loaded, self._stored = (np.zeros(data.size if watched else 0, np.int32) for _ in range(2))

    def load(self, op: Op, pointers: np.ndarray, mask: np.ndarray | None = None, other: Any = None) -> Any:
        places = _as_slice(self._places(op, pointers, mask))
        if self._watched and not op.attrs.get("volatile"):
            self._require_order(op, self._stored[places], "reads", "writes")
            # Keep the time of an earlier program's load, which a store must not follow.
            earlier = self._loaded[places]
            self._loaded[places] = np.where(self._elsewhere(earlier), earlier, self._clock.now)
        values = self._data[places].view(op.results[0].dtype).copy()
        if mask is None:
            return values.reshape(pointers.shape)
        result = np.array(other, order="C")
        result[mask] = values
        return result

    def store(self, op: Op, pointers: np.ndarray, value: np.ndarray, mask: np.ndarray | None = None) -> None:
        places = _as_slice(self._places(op, pointers, mask))
        values = _chosen(value, mask).view(self._data.dtype)
        if self._watched:
            stored, loaded = self._stored[places], self._loaded[places]
            if stored.any() or loaded.any():
                bits = f"u{values.dtype.itemsize}"
                changes = self._data[places].view(bits) != values.view(bits)
                self._require_order(op, stored[changes], "writes", "writes")
                self._require_order(op, loaded[changes], "writes", "reads")
            self._stored[places] = self._clock.now
        self._data[places] = values

    def update(self, op: Op, pointers: np.ndarray, value: np.ndarray, mask: np.ndarray | None = None) -> Any:
        places, values = self._places(op, pointers, mask), _chosen(value, mask)
        if self._watched:
            self._require_order(op, self._stored[places], "updates", "writes")
        sign, combine = _ATOMICS[op.attrs["kind"]]
        dtype = np.dtype(f"{sign}{values.itemsize}") if sign else values.dtype
        data, values = self._data.view(dtype), values.view(dtype)
        old, waiting = np.empty_like(values), np.arange(len(places))
        while len(waiting):  # Lanes with one address take turns.
            _, first = np.unique(places[waiting], return_index=True)
            turn, waiting = waiting[first], np.delete(waiting, first)
            old[turn] = data[places[turn]]
            data[places[turn]] = combine(old[turn], values[turn])
        result = np.zeros(pointers.shape, value.dtype)
        result[np.ones(pointers.shape, bool) if mask is None else mask] = old.view(value.dtype)
        return result

    def compare_and_swap(self, op: Op, pointer: np.ndarray, expected: np.ndarray, new: np.ndarray) -> Any:
        places, data = self._places(op, pointer, None), self._data.view(new.dtype)
        old = data[places]
        data[places] = np.where(old == expected, new, old)
        return old.reshape(())

    def _places(self, op: Op, pointers: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        places = _chosen(pointers, mask)
        if places.size and not 0 <= places.min() <= places.max() < self._data.size:
            raise KernelError(
                f"The Triton payload reaches outside {self._name}, which has {self._data.size} elements.",
                location=op.location,
                details=[f"offsets {places.min()} to {places.max()}"],
            )
        return places

    def _elsewhere(self, times: np.ndarray) -> np.ndarray:
        return (times > 0) & (times < self._clock.program_start)

    def _require_order(self, op: Op, times: np.ndarray, does: str, other_does: str) -> None:
        if not times.any():
            return
        if self._elsewhere(times).any():
            raise KernelError(
                f"One program {does} an element of {self._name} that another {other_does}. "
                "A GPU runs them in any order.",
                location=op.location,
                remedy="Use an atomic, or give each program elements of its own. Without Triton's compiler "
                "parameters, grid axes that may collide run in order.",
            )
        if (times == self._clock.now).any():
            raise KernelError(
                f"One thread {does} an element of {self._name} that another {other_does}, with no barrier between.",
                location=op.location,
            )


def _as_slice(places: np.ndarray) -> Any:
    """NumPy is many times faster with a slice than with the same indices."""
    if len(places) > 256 and places[-1] - places[0] == len(places) - 1 and (places[1:] > places[:-1]).all():
        return slice(places[0], places[-1] + 1)
    return places


def _chosen(values: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    return values.reshape(-1) if mask is None else values[mask]
