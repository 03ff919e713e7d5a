"""Take the tensors out of a pytree and put others back. What remains is hashable, and is the cache key.

Tuples, lists, dicts, named tuples, dataclasses and whatever is registered with torch or JAX are pytrees.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torch_pallas._private import torch_state
from torch_pallas.bridge.statics import Static
from torch_pallas.caches.memory import is_hashable


class Tree(NamedTuple):
    kind: str  # "leaf", "static" or a key of BUILDERS
    context: Static | None = None
    children: tuple["Tree", ...] = ()


LEAF, NONE = Tree("leaf"), Tree("static", Static(None))
ARRAYS = (jax.Array, np.ndarray, np.generic)  # the leaves of what JAX code returns


_SYMBOLIC: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Unhashable(Exception):
    """`args[0]` is neither a leaf, a pytree nor hashable."""


def flatten(value: Any, leaf_types: Any, leaves: list[Any]) -> Tree:
    """Append the leaves of `value` to `leaves`, and return the rest."""
    kind = type(value)
    if isinstance(value, leaf_types):
        leaves.append(value)
        return LEAF
    if kind is tuple or kind is list:
        return Tree(kind.__name__, None, tuple([flatten(item, leaf_types, leaves) for item in value]))
    if kind is dict:
        return Tree(
            "dict", Static(tuple(value)), tuple([flatten(v, leaf_types, leaves) for v in value.values()])
        )
    node = None if value is None or kind in (bool, int, float, str) else _open(value)
    if node is not None:
        name, context, items = node
        before, is_mutable = len(leaves), name == "dataclass" and kind.__hash__ is None
        try:
            children = tuple([flatten(item, leaf_types, leaves) for item in items])
        except Unhashable:
            if not is_hashable(value) or len(leaves) > before:
                raise
        else:
            if len(leaves) > before or not (is_hashable(value) or is_mutable):
                return Tree(name, Static(context), children)
    if isinstance(value, (*_SYMBOLIC, torch.Size)):
        value = _specialised(value)
    if isinstance(value, torch.fx.Proxy) or not is_hashable(value):
        raise Unhashable(value)
    return Tree("static", Static(value))


def _specialised(value: Any) -> Any:
    """A size that a tracer keeps symbolic must have a value to be a static."""
    if isinstance(value, torch.Size):
        return torch.Size(map(int, value))
    return _SYMBOLIC[type(value)](value)


def classify(kind: type) -> tuple[str, Any] | None:
    """Return the kind of node that a type which is not a built-in makes, and what is needed to open it."""
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", kind
    if dataclasses.is_dataclass(kind):
        return "dataclass", (kind, tuple(field.name for field in dataclasses.fields(kind)))
    return None if torch_state.pytree_node(kind) is None else ("torch", kind)


def open_node(value: Any, name: str, context: Any) -> tuple[Any, Sequence[Any]]:
    """Return the context and children of a node, given what `classify` said. Dynamo traces this too."""
    if name == "torch":
        items, own = torch_state.pytree_node(context).flatten_fn(value)
        return (context, own), items
    return context, value if name == "namedtuple" else [getattr(value, field) for field in context[1]]


def _open(value: Any) -> tuple[str, Any, Sequence[Any]] | None:
    if (node := classify(type(value))) is not None:
        return node[0], *open_node(value, *node)
    items, treedef = jax.tree.flatten(value, is_leaf=lambda item: item is not value)
    return None if treedef.num_nodes == treedef.num_leaves else ("jax", treedef, items)


def _dataclass(context: tuple[type, tuple[str, ...]], items: list[Any]) -> Any:
    # The fields already hold what __post_init__ made of them, so it must not run again.
    instance: Any = object.__new__(context[0])
    for name, item in zip(context[1], items):
        object.__setattr__(instance, name, item)
    return instance


BUILDERS: dict[str, Callable[[Any, list[Any]], Any]] = {
    "tuple": lambda context, items: tuple(items),
    "list": lambda context, items: items,
    "dict": lambda context, items: dict(zip(context, items)),
    "namedtuple": lambda context, items: context(*items),
    "dataclass": _dataclass,
    "torch": lambda context, items: torch_state.pytree_node(context[0]).unflatten_fn(items, context[1]),
    "jax": lambda context, items: context.unflatten(items),
}


def rebuild(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree.kind == "leaf":
        return next(leaves)
    context = None if tree.context is None else tree.context.value
    if tree.kind == "static":
        return context
    return BUILDERS[tree.kind](context, [rebuild(child, leaves) for child in tree.children])


def walk(tree: Tree, path: str = "") -> Iterator[tuple[str, Tree]]:
    """Yield each leaf and static, with the Python that reaches it, such as `['cache'][0]`."""
    if tree.kind in ("leaf", "static"):
        yield path, tree
    for step, child in zip(child_paths(tree), tree.children):
        yield from walk(child, path + step)


def leaf_paths(tree: Tree, path: str = "") -> list[str]:
    return [found for found, node in walk(tree, path) if node.kind == "leaf"]


def child_paths(tree: Tree) -> list[str]:
    """Return the Python that reaches each child, such as `[0]` or `.weight`."""
    context: Any = tree.context and tree.context.value
    if tree.kind == "dict":
        return [f"[{key!r}]" for key in context]
    if tree.kind in ("namedtuple", "dataclass"):
        return [f".{name}" for name in (context._fields if tree.kind == "namedtuple" else context[1])]
    return [f"[{position}]" for position in range(len(tree.children))]
