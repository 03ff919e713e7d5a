"""Argument structures and statics as JSON, for exported programs. Decoding imports nothing."""

import dataclasses
import enum
import functools
import sys
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.statics import Static, attributes_of
from torch_pallas.bridge.keys.trees import Tree

# JAX defines its functions in private modules that move, so look for them in these first.
_PUBLIC_MODULES = ("jax.numpy", "jax.nn", "jax.lax", "jax.scipy.special")
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "list": list, "frozenset": frozenset, "size": torch.Size}


class NotStored(Exception):
    """A value cannot be restored from JSON. `args[0]` describes it."""


def encode_tree(tree: Tree, lost: list[str]) -> Any:
    """Return the tree as JSON. Append to `lost` a description of each value that another process cannot restore."""
    if tree.kind == "leaf":
        return "tensor"
    context = None if tree.context is None else encode(tree.context.value, lost)
    return [tree.kind, context, *(encode_tree(child, lost) for child in tree.children)]


def decode_tree(data: Any) -> Tree:
    if data == "tensor":
        return trees.LEAF
    kind, context, *children = data
    return Tree(
        kind,
        None if kind in ("tuple", "list") else Static(decode(context)),
        tuple(map(decode_tree, children)),
    )


def encode(value: Any, lost: list[str]) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    for name, sequence in _SEQUENCES.items():
        if kind is sequence:
            return [
                name,
                *(encode(item, lost) for item in (sorted(value, key=repr) if kind is frozenset else value)),
            ]
    if kind in (float, complex):
        return [kind.__name__, repr(value)]
    if kind is bytes:
        return ["bytes", value.hex()]
    if isinstance(value, np.generic | np.dtype):
        return (
            ["dtype", value.name]
            if isinstance(value, np.dtype)
            else ["scalar", value.dtype.name, value.tobytes().hex()]
        )
    if isinstance(value, torch.dtype):
        return ["global", *str(value).split(".")]
    if reference := _reference(value):
        return ["global", *reference]
    tag, parts = _parts(value)
    if tag is not None:
        return [tag, *(encode(part, lost) for part in parts)]
    lost.append(repr(value))
    return ["lost", repr(value), id(value)]


def _parts(value: Any) -> tuple[str | None, list[Any]]:
    kind = type(value)
    if isinstance(value, enum.Enum):
        return "enum", [kind, value.name]
    if kind is dict:
        return "dict", list(value.items())
    if kind is functools.partial:
        return "partial", [value.func, value.args, value.keywords]
    if kind in (slice, range):
        return kind.__name__, [value.start, value.stop, value.step]
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", [kind, *value]
    if dataclasses.is_dataclass(kind):
        fields = {field.name for field in dataclasses.fields(kind)}
        attributes = attributes_of(value)
        names = trees.names_in_dataclass(
            kind, [n for n in attributes if n not in fields and _is_storable(attributes[n], value)]
        )
        return "dataclass", [(kind, names), *(getattr(value, name) for name in names)]
    return None, []


def _is_storable(derived: object, owner: object) -> bool:
    """An attribute that is not a field is often one that the kernel does not read, so it may be left out."""
    lost: list[str] = []
    if not any(mutable is owner for mutable in Static(derived).mutables):
        encode(derived, lost)
        return not lost
    return False


def _reference(value: object) -> tuple[str, str] | None:
    name, qualified = getattr(value, "__name__", None), getattr(value, "__qualname__", None)
    for module, path in (
        *((module, name) for module in _PUBLIC_MODULES),
        (getattr(value, "__module__", None), qualified),
    ):
        if isinstance(module, str) and isinstance(path, str) and find(module, path) is value:
            return module, path
    return None


def find(module: str, path: str) -> Any:
    """Return what has this dotted name in a module that is already imported, or None."""
    return functools.reduce(
        lambda owner, name: getattr(owner, name, None), path.split("."), sys.modules.get(module)
    )


_FROM_PARTS: dict[str, Any] = {
    **{name: lambda *items, sequence=sequence: sequence(items) for name, sequence in _SEQUENCES.items()},
    "float": float,
    "complex": complex,
    "bytes": bytes.fromhex,
    "dtype": jnp.dtype,
    "scalar": lambda dtype, data: np.frombuffer(bytes.fromhex(data), jnp.dtype(dtype))[0],
    "enum": lambda kind, name: kind[name],
    "dict": lambda *items: dict(items),
    "partial": lambda function, args, keywords: functools.partial(function, *args, **keywords),
    "slice": slice,
    "range": range,
    "namedtuple": lambda kind, *items: kind._make(items),
    "dataclass": lambda context, *items: trees.BUILDERS["dataclass"](context, list(items)),
}


def decode(data: Any) -> Any:
    if not isinstance(data, list):
        return data
    tag, *parts = data
    if tag in _FROM_PARTS:
        return _FROM_PARTS[tag](*map(decode, parts))
    imported = find(*parts) if tag == "global" else None
    if imported is None:
        raise NotStored(".".join(parts) if tag == "global" else parts[0])
    return imported
