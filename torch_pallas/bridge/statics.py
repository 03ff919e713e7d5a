"""Static arguments as cache keys: equal only where both type and value are, all the way down."""

import dataclasses
import functools
import types
from typing import Any

import numpy as np

from torch_pallas.caches.memory import is_hashable

_ATOMS = frozenset({type(None), bool, int, str, bytes})
_CODE = (type, types.ModuleType, types.FunctionType)
_DEEPEST = 8  # also ends the walk around an object that holds itself


class Static:
    """A value that compares by `key_of`."""

    __slots__ = ("_hash", "_key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = key_of(value)
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __repr__(self) -> str:
        return repr(self.value)


class _Identity:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


def key_of(value: Any, depth: int = 0) -> tuple[Any, ...]:
    kind = type(value)
    if kind in _ATOMS:
        return kind, value
    if kind is float or kind is complex or isinstance(value, np.generic):
        # As numbers, 0.0 equals -0.0 and NaN does not equal itself.
        return kind, repr(value)
    parts = None if depth > _DEEPEST else _parts(value)
    if parts is None:
        return kind, value if is_hashable(value) and not hasattr(value, "__array__") else _Identity(value)
    return kind, *(key_of(part, depth + 1) for part in parts)


def _parts(value: Any) -> list[Any] | None:
    """Return what makes up a value that Python compares too loosely, or too strictly, for a cache."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
        # A lambda or an inner function is a new object each time that its line runs.
        cells = [_contents(cell) for cell in value.__closure__ or ()]
        return [
            value.__code__,
            _Identity(value.__globals__),
            value.__defaults__,
            value.__kwdefaults__,
            *cells,
        ]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if type(value).__hash__ is object.__hash__ and not isinstance(value, _CODE):
        # It is hashed by identity and so can change unseen: look at its plain attributes too.
        attributes = getattr(value, "__dict__", {}).items()
        plain = [
            item for item in attributes if type(item[1]) in (*_ATOMS, float, tuple) and item[0][:1] != "_"
        ]
        return [_Identity(value), *plain]
    return None


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
