"""Static arguments as cache keys: equal only where everything that a trace could read from them is equal.

lambda v: v * SCALE       its code, and the value of SCALE
config                    its identity, and its attributes all the way down
lambda v: v * random()    its identity: nothing shows what it will read, so a new one is traced again
"""

import argparse
import collections
import dataclasses
import dis
import enum
import functools
import hashlib
import sys
import types
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_pallas._private import torch_state
from torch_pallas.caches.memory import is_hashable

_ATOMS = frozenset({type(None), bool, int, str, bytes})
_DEEPEST = 48
# Packages whose functions and objects give the same answer every time.
_PURE = {"jax", "jaxlib", "numpy", "ml_dtypes", "torch_pallas", "builtins", "math", "cmath", "typing"}
_PURE |= {"functools", "itertools", "operator", "_functools", "_operator", "collections", "_collections"}
_PURE |= {"logging", "warnings"}
_ONLY_WRITE = {"list.append", "list.extend", "set.add"}
_IMPURE_BUILTINS = {"open", "input", "eval", "exec", "globals", "__import__"}
_LIBRARIES = _PURE | {"torch", *sys.stdlib_module_names}
_RECORDS = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, torch.nn.Module)
_MODULE_MACHINERY = frozenset(vars(torch.nn.Module())) - {"training", "_modules"}


class Static:
    """A static argument that is compared by a snapshot of its contents."""

    __slots__ = ("_hash", "_key", "mutables", "value")

    def __init__(self, value: object) -> None:
        reader = _Reader()
        self.value: Any = value
        self._key = reader.key(value)
        self._hash = hash(self._key)
        self.mutables = reader.mutables  # the objects, cells and globals that the key was read from

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __repr__(self) -> str:
        return repr(self.value)

    def is_current(self) -> bool:
        return not self.mutables or Static(self.value) == self


class Global(NamedTuple):
    name: str


class _Identity:
    """A key that compares by identity, and keeps its object alive."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


class _Reader:
    def __init__(self) -> None:
        self.mutables: list[object] = []
        self._seen: dict[int, tuple[int, object]] = {}
        self._depth = 0
        self._unknowns = 0  # values met so far whose state cannot be read
        self._follows_code = False

    def key(self, value: object) -> Hashable:
        kind: Any = type(value)
        if kind in _ATOMS:
            return kind, value
        if kind is float or kind is complex or isinstance(value, np.generic):
            # As numbers, 0.0 equals -0.0 and NaN does not equal itself.
            return kind, repr(value)
        if isinstance(value, enum.Enum | np.dtype | torch.dtype):
            return kind, value
        if kind is tuple:
            return kind, *map(self.key, value)  # type: ignore[call-overload]
        if id(value) in self._seen:
            return "seen", self._seen[id(value)][0]
        if self._depth > _DEEPEST:
            return self._unknown(value)
        self._seen[id(value)] = len(self._seen), value
        self._depth += 1
        key = kind, self._fresh(value) if _may_be_fresh(value) else self._contents(value)
        self._depth -= 1
        return key

    def _fresh(self, value: object) -> Hashable:
        """`jax.jit` traces again for each new one of these. We may skip that only if we see all that it reads."""
        outer, unknowns, self._follows_code = self._follows_code, self._unknowns, True
        if isinstance(value, functools.partial):
            key = self.key((value.func, value.args, value.keywords))
        elif isinstance(value, types.FunctionType):
            key = self._function(value)
        else:
            key = self._attributes(value)
        self._follows_code = outer
        return key if self._unknowns == unknowns else (key, _Identity(value))

    def _contents(self, value: object) -> Hashable:
        if dataclasses.is_dataclass(type(value)) and not isinstance(value, dict | torch.nn.Module):
            return self._attributes(value)
        if isinstance(value, tuple | list | set | frozenset | dict | collections.deque):
            return self._items(value), None if is_library(type(value)) else self._attributes(value)
        if isinstance(value, np.ndarray | bytearray):
            self.mutables.append(value)
            array = np.asarray(value)
            return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if isinstance(value, torch.Tensor):
            # A weak reference, so that the cache keeps no activations alive.
            return _Identity(weakref.ref(value)), torch_state.version_of(value)
        if isinstance(value, types.MethodType):
            return self.key((value.__func__, value.__self__))
        if isinstance(value, property):
            return self.key(value.fget)
        if isinstance(value, functools.cached_property):
            return self.key(value.func)
        if isinstance(value, type | types.ModuleType):
            return self._namespace(value)
        if isinstance(value, types.FunctionType) and not is_library(value):
            return _Identity(value), self._function(value) if self._follows_code else None
        if isinstance(value, _RECORDS) or not is_library(type(value)):
            return _itself(value), self._attributes(value)
        return self._from_library(value)

    def _from_library(self, value: object) -> Hashable:
        if hasattr(value, "__wrapped__"):
            # Such as jax.jit and jax.custom_vjp, which hold the user's functions.
            parts = [value.__wrapped__, *filter(callable, getattr(value, "__dict__", {}).values())]
            return _Identity(value), self.key(tuple(parts)) if self._follows_code else None
        if isinstance(value, types.FunctionType | types.BuiltinFunctionType):
            is_known = _is_pure(value.__module__) or value.__qualname__ in _ONLY_WRITE
        else:
            # An iterator is one of the built-in types that are hashed by identity.
            home = type(value).__module__
            is_known = _is_pure(home) and home.partition(".")[0] not in ("builtins", "itertools")
            is_known = is_known or (type(value).__hash__ is not object.__hash__ and is_hashable(value))
        return _itself(value) if is_known else self._unknown(value)

    def _unknown(self, value: object) -> Hashable:
        self._unknowns += 1
        return _itself(value)

    def _items(self, value: Iterable[object]) -> Hashable:
        if not isinstance(value, tuple | frozenset):
            self.mutables.append(value)
        if isinstance(value, set | frozenset):
            value = sorted(value, key=repr)
        return tuple(map(self.key, list(value.items() if isinstance(value, dict) else value)))

    def _named(self, values: Mapping[str, object]) -> Hashable:
        return tuple([(name, self.key(value)) for name, value in values.items()])

    def _attributes(self, value: object) -> Hashable:
        self.mutables.append(value)
        attributes = attributes_of(value)
        if isinstance(value, torch.nn.Module):
            # Training changes these at every step, and a kernel takes them as operands.
            tensors = {**attributes["_parameters"], **attributes["_buffers"]}
            attributes = {name: item for name, item in attributes.items() if name not in _MODULE_MACHINERY}
            attributes |= {name: None if t is None else t.dtype for name, t in tensors.items()}
        return self._named(attributes), self.key(type(value))

    def _namespace(self, value: type | types.ModuleType) -> Hashable:
        """Read the attributes of a class or a module, which may hold settings too."""
        if isinstance(value, types.ModuleType):
            spaces: list[type | types.ModuleType] = [] if is_library(value) else [value]
            self._unknowns += not _is_pure(value.__name__)
        else:
            spaces = [base for base in value.__mro__ if not is_library(base)]
            self._unknowns += (
                not spaces and not _is_pure(value.__module__) and not issubclass(value, _RECORDS)
            )
        self.mutables += spaces
        return _Identity(value), *[self._named(self._members(space)) for space in spaces]

    def _members(self, space: type | types.ModuleType) -> dict[str, object]:
        members, with_code = list(vars(space).items()), self._follows_code and isinstance(space, type)
        return {
            name: item
            for name, item in members
            if (name[:2] != "__" or name == "__call__")
            and name != "_abc_impl"
            and not isinstance(item, types.ModuleType | types.MemberDescriptorType)
            and (with_code or not (callable(item) or hasattr(item, "__get__")))
        }

    def _function(self, function: types.FunctionType) -> Hashable:
        code, cells = function.__code__, function.__closure__ or ()
        names = names_in(code)
        read = {name: function.__globals__[name] for name in names.globals if name in function.__globals__}
        self.mutables += [*cells, *map(Global, read)]
        self._unknowns += names.reaches_outside
        parts = [*read.values(), *map(contents_of, cells), function.__defaults__, function.__kwdefaults__]
        return code, _Identity(function.__globals__), *[self._read_by(names, value, ()) for value in parts]

    def _read_by(self, names: "_Names", value: object, inside: tuple[object, ...]) -> Hashable:
        """Read what a function refers to. Of a module, only the members that its code names count."""
        if not isinstance(value, types.ModuleType):
            return self.key(value)
        if _is_pure(value.__name__) or value in inside:
            self._unknowns += value is np and "random" in names.attributes
            return value
        self.mutables.append(value)
        members = [vars(value)[name] for name in names.attributes if name in vars(value)]
        if is_library(value):
            self._unknowns += not members or not all(isinstance(member, torch.dtype) for member in members)
            return value
        # With no member named, the module is handed on, or read in a way that we cannot follow.
        if not members or "getattr" in names.globals:
            return self.key(value)
        return value, *[self._read_by(names, member, (*inside, value)) for member in members]


class _Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: tuple[str, ...]
    strings: frozenset[str]  # which may name attributes too, for `getattr`
    reaches_outside: bool


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> _Names:
    inner = [names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    steps = list(dis.get_instructions(code))
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    imports = any(step.opname == "IMPORT_NAME" and not _is_pure(step.argval) for step in steps)
    return _Names(
        tuple(sorted(loaded.union(*(names.globals for names in inner)))),
        tuple(sorted(set(code.co_names).union(*(names.attributes for names in inner)))),
        frozenset(c for c in code.co_consts if isinstance(c, str)).union(*(names.strings for names in inner)),
        imports or bool(loaded & _IMPURE_BUILTINS) or any(names.reaches_outside for names in inner),
    )


def attributes_of(value: object) -> dict[str, Any]:
    """Return what an instance holds, in its `__dict__` and in its slots."""
    state = object.__getstate__(value)
    own, slots = state if isinstance(state, tuple) else (state, None)
    return {**(own or {}), **(slots or {})}  # type: ignore[dict-item]


def _may_be_fresh(value: object) -> bool:
    """Whether it is hashed by identity, and yet commonly made anew for each call."""
    if isinstance(value, types.FunctionType):
        return "<" in value.__code__.co_qualname
    kind = type(value)
    return isinstance(value, functools.partial) or (
        kind.__hash__ is object.__hash__ and dataclasses.is_dataclass(kind)
    )


def _itself(value: object) -> Hashable:
    return value if is_hashable(value) and not hasattr(type(value), "__array__") else _Identity(value)


def _is_pure(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in _PURE and not module.startswith("numpy.random")


def is_library(value: type | types.ModuleType | types.FunctionType) -> bool:
    module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def contents_of(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
