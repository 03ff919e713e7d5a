"""Take the tensors out of a pytree and put others back. What remains is hashable, and is the cache key.

Tuples, lists, dicts, named tuples, dataclasses and whatever is registered with torch or JAX are pytrees.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import torch

from torch_pallas._private import torch_state
from torch_pallas.bridge.keys.statics import Static, attributes_of
from torch_pallas.caches.memory import is_hashable


class Tree(NamedTuple):
    kind: str  # "leaf", "static" or a key of BUILDERS
    context: Static | None = None
    children: tuple["Tree", ...] = ()


LeafTypes = type | tuple[type, ...]
LEAF, NONE = Tree("leaf"), Tree("static", Static(None))
ARRAYS = (jax.Array, np.ndarray, np.generic)  # the leaves of what JAX code returns
_PLAIN = frozenset({type(None), bool, int, float, str})
_SYMBOLIC: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Unhashable(Exception):
    """`args[0]` is neither a leaf, a pytree nor hashable."""


def flatten(value: Any, leaf_types: LeafTypes, leaves: list[Any]) -> Tree:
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
    node = None if kind in _PLAIN or _is_plain_record(value) else _open(value)
    if node is not None:
        name, context, items = node
        before, is_mutable = len(leaves), name == "dataclass" and kind.__hash__ is None
        try:
            children = _children(value, name, items, leaf_types, leaves)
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


def _is_plain_record(value: object) -> bool:
    """A hashable dataclass of numbers and strings is the commonest static, and has no leaves to look for."""
    is_record = dataclasses.is_dataclass(value) and type(value).__hash__ is not None
    return is_record and _PLAIN.issuperset(map(type, attributes_of(value).values()))


def _children(
    value: Any, name: str, items: Sequence[object], leaf_types: LeafTypes, leaves: list[Any]
) -> tuple[Tree, ...]:
    declared, children = len(dataclasses.fields(value) if name == "dataclass" else items), []
    for position, item in enumerate(items):
        before = len(leaves)
        try:
            children.append(flatten(item, leaf_types, leaves))
        except Unhashable:
            # The caller did not pass what __post_init__ derived, so it need not be hashable.
            if position < declared or len(leaves) > before:
                raise
            children.append(Tree("static", Static(item)))
    return tuple(children)


def _specialised(value: Any) -> Any:
    """Turn a symbolic size into its present value, so that it can be a static argument."""
    if isinstance(value, torch.Size):
        return torch.Size(map(int, value))
    return _SYMBOLIC[type(value)](value)


def classify(kind: type, attributes: Callable[[], Iterable[str]]) -> tuple[str, Any] | None:
    """Return the kind of node that a type which is not a built-in makes, and what is needed to open it."""
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return "namedtuple", kind
    if dataclasses.is_dataclass(kind):
        return "dataclass", (kind, names_in_dataclass(kind, attributes()))
    return None if torch_state.pytree_node(kind) is None else ("torch", kind)


def names_in_dataclass(kind: type, attributes: Iterable[str]) -> tuple[str, ...]:
    """Return the fields, and then the instance's other attributes, such as those that __post_init__ sets."""
    others = [name for name in attributes if not name.startswith("__")]
    return tuple(dict.fromkeys([*(field.name for field in dataclasses.fields(kind)), *others]))


def open_node(value: Any, name: str, context: Any) -> tuple[Any, Sequence[Any]]:
    """Return the context and children of a node, given what `classify` said. Dynamo traces this too."""
    if name == "torch":
        items, own = torch_state.pytree_node(context).flatten_fn(value)
        return (context, own), items
    return context, value if name == "namedtuple" else [getattr(value, field) for field in context[1]]


def _open(value: object) -> tuple[str, Any, Sequence[Any]] | None:
    if (node := classify(type(value), lambda: attributes_of(value))) is not None:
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


def statics_in(tree: Tree) -> list[Static]:
    own = [] if tree.context is None else [tree.context]
    return own + [static for child in tree.children for static in statics_in(child)]


def refreshed(tree: Tree) -> Tree:
    """Return the tree with its statics keyed by what they hold now."""
    context = None if tree.context is None else Static(tree.context.value)
    return Tree(tree.kind, context, tuple(map(refreshed, tree.children)))


def leaf_paths(tree: Tree, path: str = "") -> list[str]:
    return [leaf_path for leaf_path, node in walk(tree, path) if node.kind == "leaf"]


def child_paths(tree: Tree) -> list[str]:
    """Return the Python that reaches each child, such as `[0]` or `.weight`."""
    context: Any = tree.context and tree.context.value
    if tree.kind == "dict":
        return [f"[{key!r}]" for key in context]
    if tree.kind in ("namedtuple", "dataclass"):
        return [f".{name}" for name in (context._fields if tree.kind == "namedtuple" else context[1])]
    return [f"[{position}]" for position in range(len(tree.children))]
