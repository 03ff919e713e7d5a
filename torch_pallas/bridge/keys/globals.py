"""Notice when a value that a kernel's function reads from outside its arguments has changed.

    TEMPERATURE = 2.0                    watched: (globals(), "TEMPERATURE") is 2.0
    def scale(x): ... config.eps ...     watched: (globals(), "config") is config, (vars(config), "eps") is 1e-6

The code is followed once, when it is traced. A warm call only compares the identities of what was found.
"""

import functools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torch_pallas._private import torch_state
from torch_pallas.bridge.keys.statics import contents_of, is_library, names_in

Read = Callable[[], object]

# JAX caches the traces of bodies and jitted helpers, which may have read the old value.
ON_CHANGE: list[Callable[[], object]] = [jax.clear_caches]

_ABSENT = object()
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
_MOST_OBJECTS = 20_000
_MOST_STEPS_ABROAD = 3  # a package's module, its function, and the helper or the settings that this reads


class _Binding(NamedTuple):
    name: str  # as the code spells it
    owner: object  # the object, container or cell that holds it; None for a global
    read: Read
    value: object

    @property
    def has_changed(self) -> bool:
        return not _is_same(self.read(), self.value)


class Watch:
    """The outside values that one kernel's traces have read. `version` goes up whenever one of them changes."""

    def __init__(self) -> None:
        self.version = 0
        self.changed = ""  # the name that changed last
        self._seen: dict[object, _Binding] = {}
        self._written: set[object] = set()  # what tracing itself changes, such as a counter or a memo
        self._lock, self._traces = threading.RLock(), 0  # that are under way, in any thread
        self._pairs: tuple[tuple[Read, ...], tuple[object, ...]] = (), ()

    def __reduce__(self) -> tuple[type["Watch"], tuple[()]]:
        return Watch, ()

    @property
    def places(self) -> list[tuple[str, object]]:
        """The name of each watched value, and what holds it. None stands for a module's globals."""
        return [(binding.name, binding.owner) for binding in self._seen.values()]

    def current(self) -> int:
        """Return the version, after looking for changes."""
        reads, values = self._pairs
        if reads and not all(map(operator.is_, map(operator.call, reads), values)):
            self._refresh()
        return self.version

    def _refresh(self) -> None:
        with self._lock:
            if self._traces:
                return
            changed = [binding.name for binding in self._seen.values() if binding.has_changed]
            if changed:
                self.version, self.changed = self.version + 1, changed[0]
                for clear in ON_CHANGE:
                    clear()
            self._keep({} if changed else {key: b._replace(value=b.read()) for key, b in self._seen.items()})

    def add(self, functions: Iterable[object]) -> None:
        """Start watching what these functions read."""
        found = _Finder(functions).found
        with self._lock:
            self._keep({key: b for key, b in (found | self._seen).items() if key not in self._written})

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """A context for tracing. Values that the function itself changes in it are no longer watched."""
        with self._lock:
            self.current()
            self._traces += 1
        try:
            yield
        finally:
            with self._lock:
                self._traces -= 1
                self._written.update(key for key, binding in self._seen.items() if binding.has_changed)
                self.add(())

    def _keep(self, seen: dict[object, _Binding]) -> None:
        self._seen = seen
        self._pairs = tuple(b.read for b in seen.values()), tuple(b.value for b in seen.values())


def _is_same(new: object, old: object) -> bool:
    return new is old or (type(new) is type(old) and isinstance(new, _PLAIN) and repr(new) == repr(old))


def _installed_package(value: Any) -> str | None:
    """The package in site-packages that defines a function, a class or a module, or an object's class."""
    value = value if isinstance(value, types.FunctionType | types.ModuleType | type) else type(value)
    name = str(value.__name__ if isinstance(value, types.ModuleType) else value.__module__).partition(".")[0]
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name if "-packages" in file and not is_library(value) else None


class _Finder:
    """Follows globals and closures into the user's functions, and into the attributes that their code names."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.found: dict[object, _Binding] = {}
        self._attributes: set[str] = set()
        self._objects: dict[int, object] = {}
        # Mappings of attributes, each with the names that were tried in it.
        self._owners: list[tuple[str, _Attributes, set[str]]] = []
        self._waiting = [("", root) for root in roots]
        self._own = {_installed_package(root) for _, root in self._waiting}
        # One round for the user's code, and one for each step into other packages, which lead to everything.
        for _ in range(1 + _MOST_STEPS_ABROAD):
            self._waiting = self._round({id(value) for _, value in self._waiting})

    def _round(self, admitted: set[int]) -> list[tuple[str, object]]:
        """Visit the queued objects and all that they refer to. Return those that belong to other installed packages."""
        abroad = []
        while self._waiting and len(self._objects) < _MOST_OBJECTS:
            while self._waiting and len(self._objects) < _MOST_OBJECTS:
                name, value = self._waiting.pop()
                if isinstance(value, _PLAIN) or id(value) in self._objects:
                    continue
                if (
                    not self._attributes
                ):  # no function has been read yet, so this is the kernel's own, unwrapped
                    self._own.add(_installed_package(value))
                if id(value) in admitted or _installed_package(value) in (None, *self._own):
                    self._objects[id(value)] = value
                    self._open(name, value)
                else:
                    abroad.append((name, value))
            for name, members, tried in self._owners:
                for attribute in sorted((self._attributes & members.names) - tried):
                    tried.add(attribute)
                    if attribute in members:
                        self._item(f"{name}.{attribute}", members, attribute)
        return abroad

    def _watch(self, name: str, key: object, owner: object, read: Read) -> None:
        value = read()
        self.found.setdefault(key, _Binding(name, owner, read, value))
        self._waiting.append((name, value))

    def _item(self, name: str, mapping: Any, key: object) -> None:
        if isinstance(module := mapping.get(key), types.ModuleType) and is_library(module):
            return
        owner = mapping.owner if isinstance(mapping, _Attributes) else None
        self._watch(
            name,
            (id(mapping if owner is None else owner), key),
            owner,
            functools.partial(mapping.get, key, _ABSENT),
        )

    def _holds(self, name: str, value: object, is_unchanged: Callable[[], object]) -> None:
        self.found[id(value)] = _Binding(name, value, is_unchanged, True)

    def _open(self, name: str, value: Any) -> None:
        if isinstance(value, types.FunctionType):
            self._function(value)
        elif isinstance(value, functools.partial):
            self._waiting += [(name, part) for part in (value.func, *value.args, *value.keywords.values())]
        elif isinstance(value, types.MethodType):
            self._waiting += [(name, value.__func__), (name, value.__self__)]
        elif isinstance(value, property | staticmethod | classmethod):
            self._waiting.append((name, value.fget if isinstance(value, property) else value.__func__))
        elif isinstance(value, np.ndarray):
            data = value.tobytes()
            self._holds(name, value, lambda: value.tobytes() == data)
        elif isinstance(value, torch.Tensor):
            version = torch_state.version_of(value)
            self._holds(name, value, lambda: torch_state.version_of(value) == version)
        elif isinstance(value, dict | list | set | tuple | frozenset):
            self._container(name, value)
        elif isinstance(value, types.ModuleType | type):
            owners = value.__mro__ if isinstance(value, type) else (value,)
            self._owners += [(name, _Attributes(owner), set()) for owner in owners if not is_library(owner)]
        else:
            self._instance(name, value)

    def _function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self._waiting.append((code.co_name, vars(function).get("__wrapped__")))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            if not is_library(function) or callable(contents_of(cell)):
                self._watch(name, id(cell), cell, functools.partial(contents_of, cell))
        if not is_library(function):
            names = names_in(code)
            self._attributes.update(names.attributes, ("__call__",), names.strings)
            self._waiting += [(code.co_name, function.__defaults__), (code.co_name, function.__kwdefaults__)]
            for name in filter(function.__globals__.__contains__, names.globals):
                self._item(name, function.__globals__, name)

    def _container(self, name: str, value: Any) -> None:
        items = lambda: (*value, *value.values()) if isinstance(value, dict) else tuple(value)
        first = items()
        if not isinstance(value, tuple | frozenset):
            self._holds(
                name, value, lambda: len(now := items()) == len(first) and all(map(_is_same, now, first))
            )
        self._waiting += [(f"an item of {name}", item) for item in first]

    def _instance(self, name: str, value: object) -> None:
        members, kind = _members(value), type(value)
        if "__wrapped__" in members:
            # Such as jax.jit, jax.custom_vjp and our own kernels, which hold the user's functions.
            rule = getattr(members.get("definition"), "rule", None)
            self._waiting += [(name, member) for member in (*members.values(), rule) if callable(member)]
        elif not is_library(kind) or kind.__name__.endswith("Namespace"):
            self._owners.append((name, _Attributes(value), set()))
            self._waiting.append((name, kind))


class _Attributes:
    """An object's own attributes as a mapping, wherever it keeps them. It runs none of the object's code."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    @functools.cached_property
    def names(self) -> set[str]:
        """All that it may contain. Trying every name on every object takes seconds for a large library."""
        members, kind = _members(self.owner), type(self.owner)
        parts = [members["_modules"], members["_buffers"]] if isinstance(self.owner, torch.nn.Module) else []
        return set().union(members, *parts, *map(vars, (*kind.__mro__, *type(kind).__mro__)))

    def __contains__(self, name: str) -> bool:
        # A class attribute, which the object may shadow.
        is_setting = name not in vars(object) and hasattr(type(self.owner), name)
        return self.get(name, _ABSENT) is not _ABSENT or (
            is_setting and not callable(getattr(type(self.owner), name))
        )

    def get(self, name: str, default: object = None) -> object:
        owner = self.owner
        if isinstance(getattr(type(owner), name, None), types.MemberDescriptorType):
            return getattr(owner, name, default)
        members = _members(owner)
        if name not in members and isinstance(owner, torch.nn.Module):
            return members["_modules"].get(name, members["_buffers"].get(name, default))
        return members.get(name, default)


def _members(value: object) -> Any:
    """Read attributes without `getattr`, which would run the `__getattr__` of a proxy that has only slots."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def code_of(static: object) -> object:
    """Return the part of a static argument whose globals its key does not cover: a module's function, or a class."""
    if isinstance(static, functools.partial):
        return tuple(map(code_of, (static.func, *static.args, *static.keywords.values())))
    if isinstance(static, types.FunctionType):
        return None if "<" in static.__code__.co_qualname else static
    if isinstance(static, types.MethodType):
        return static.__func__, type(static.__self__)
    return static if isinstance(static, type) or hasattr(static, "__wrapped__") else type(static)
