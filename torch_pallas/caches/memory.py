"""A bounded table whose values are each made once, however many threads ask."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


def is_hashable(value: object) -> bool:
    """Whether `value` can be a key. A tuple is `Hashable` even where it holds a list."""
    try:
        hash(value)
    except TypeError:
        return False
    return True


class Once(Generic[T]):
    """A value that the first caller makes while the others wait. A failure is not remembered."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._made: list[T] = []

    def get(self, make: Callable[[], T]) -> T:
        if not self._made:
            with self._lock:
                if not self._made:
                    self._made.append(make())
        return self._made[0]


class Memo(Generic[T]):
    """Keeps the `capacity` most recently used values."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.RLock()
        self._cells: OrderedDict[Hashable, Once[T]] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            cell = self._cells.setdefault(key, Once())
            self._cells.move_to_end(key)
            if len(self._cells) > self._capacity:
                self._cells.popitem(last=False)
        return cell.get(make)
