"""Refs, views of refs (`ref.at[...]`), and the primitives that read and write them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jax import tree_util
from jax._src.pallas import primitives as pallas_primitives
from jax._src.state import indexing
from jax._src.state import primitives as state_primitives
from jax._src.state import types as state_types
from jax.experimental import pallas as pl

from torch_pallas._private.jaxprs import bind, parameters
from torch_pallas._private.types import Equation, Var

View = state_types.TransformedRef
Indexer = indexing.NDIndexer

READS = frozenset({"get", "masked_load"})
WRITES = frozenset({"swap", "masked_swap"})
UPDATES = frozenset({"addupdate", "atomic_rmw"})
ACCESSES = READS | WRITES | UPDATES
# These make a ref, with and without contents.
FILLED, EMPTY = frozenset({"new_ref", "array_ref", "mutable_array"}), frozenset({"empty_ref"})


def is_ref(aval: Any) -> bool:
    return isinstance(aval, state_types.AbstractRef)


def in_main_memory(space: Any) -> bool:
    """Whether a ref in this memory space is left in HBM, where only copies reach it."""
    return str(space).lower().rpartition(".")[2] in ("any", "hbm")


def view(ref: Any, transforms: Sequence[Any]) -> Any:
    """Return `ref`, which may itself be a view, seen through `transforms`."""
    base, outer = split_view(ref)
    return View(base, (*outer, *transforms)) if outer or transforms else base


def split_view(ref: Any) -> tuple[Any, tuple[Any, ...]]:
    return (ref.ref, tuple(ref.transforms)) if isinstance(ref, View) else (ref, ())


def shape_of(ref: Any) -> tuple[Any, ...]:
    """Unlike `.shape`, it gives a size that data decides as the value that it is."""
    chain = split_view(ref)[1]
    return tuple(chain[-1].get_indexer_shape() if chain and isinstance(chain[-1], Indexer) else ref.shape)


def row_of(ref: Any, number: Any) -> Any:
    """Return `ref.at[number]`, even where data decides how many rows it has."""
    base, chain = split_view(ref)
    if isinstance(shape_of(ref)[0], int):
        return ref.at[number]
    indices = list(chain[-1].indices)
    axis = next(n for n, index in enumerate(indices) if isinstance(index, pl.Slice))
    indices[axis] = indices[axis].start + number * indices[axis].stride
    return view(base, chain[:-1]).at[tuple(indices)]


@dataclass(frozen=True)
class Access:
    """One of the `ACCESSES`, taken apart."""

    ref: Any
    transforms: tuple[Any, ...]  # Indexers, reshapes and bitcasts, outermost first
    value: Any = None  # what is stored or added
    mask: Any = None
    other: Any = None  # what a masked load gives where the mask is false


def decode_access(eqn: Equation, args: Sequence[Any]) -> Access:
    """Take apart the operands of an access. `args` may be tracers, variables or anything else."""
    name = eqn.primitive.name
    if name == "get":
        return Access(args[0], tuple(tree_util.tree_unflatten(eqn.params["tree"], args[1:])))
    if name in ("swap", "addupdate"):
        return Access(args[0], tuple(tree_util.tree_unflatten(eqn.params["tree"], args[2:])), args[1])
    ref, transforms, third, fourth = tree_util.tree_unflatten(eqn.params["args_tree"], args)
    if name == "masked_load":
        return Access(ref, tuple(transforms), mask=third, other=fourth)
    return Access(ref, tuple(transforms), third, mask=fourth)


def bind_access(eqn: Equation, access: Access) -> list[Any]:
    """Apply the primitive of `eqn` to `access`, whose ref may be a view."""
    ref, transforms = split_view(view(access.ref, access.transforms))
    name = eqn.primitive.name
    if "tree" in eqn.params:
        leaves, tree = tree_util.tree_flatten(transforms)
        return bind(eqn, ref, *([] if name == "get" else [access.value]), *leaves, tree=tree)
    rest = (access.mask, access.other) if name == "masked_load" else (access.value, access.mask)
    leaves, tree = tree_util.tree_flatten((ref, transforms, *rest))
    return bind(eqn, *leaves, args_tree=tree)


def masked_load(ref: Any, index: Any, mask: Any, other: Any) -> Any:
    return pallas_primitives.load(ref, index, mask=mask, other=other)


def masked_store(ref: Any, index: Any, value: Any, mask: Any) -> None:
    pallas_primitives.store(ref, index, value, mask=mask)


def add_at(ref: Any, index: Any, value: Any) -> None:
    """Add to a ref. Unlike `ref[index] += value`, an index that repeats gets each of its terms."""
    state_primitives.ref_addupdate(ref, index, value)


@dataclass(frozen=True)
class Copy:
    """A `dma_start` or `dma_wait`, taken apart. Each ref is a view where the user sliced it."""

    source: Any
    destination: Any
    semaphore: Any
    source_semaphore: Any
    device: Any  # None for a local copy


def decode_copy(eqn: Equation, args: Sequence[Any]) -> Copy:
    # JAX refuses to nest views, so each view passes through the tree as a stand-in.
    stand_ins = {object(): arg for arg in args if isinstance(arg, View)}
    waiting = iter(stand_ins)
    *parts, device = eqn.params["tree"].unflatten([next(waiting) if isinstance(a, View) else a for a in args])
    pairs = map(split_view, parts) if len(parts) == 4 else zip(parts[::2], parts[1::2])
    source, destination, semaphore, source_semaphore = (
        None if ref is None else view(stand_ins[ref] if type(ref) is object else ref, seen)
        for ref, seen in pairs
    )
    return Copy(source, destination, semaphore, source_semaphore, device)


def bind_copy(eqn: Equation, copy: Copy) -> list[Any]:
    refs = (copy.source, copy.destination, copy.semaphore, copy.source_semaphore)
    parts: tuple[Any, ...]
    if len(eqn.params["tree"].children()) == 5:
        from jax._src.pallas.mosaic.primitives import _dma_flatten

        leaves, tree = _dma_flatten(*refs, copy.device)
    else:
        parts = tuple(part for ref in refs for part in ((None, None) if ref is None else split_view(ref)))
        leaves, tree = tree_util.tree_flatten((*parts, copy.device))
    return bind(eqn, *leaves, tree=tree)


def transforms_of(eqn: Equation) -> list[Any]:
    """Return the transforms of the ref that an access takes, or of both ends of a copy."""
    if eqn.primitive.name in ("dma_start", "dma_wait"):
        copy = decode_copy(eqn, eqn.invars)
        return [*split_view(copy.source)[1], *split_view(copy.destination)[1]]
    return list(decode_access(eqn, eqn.invars).transforms) if eqn.primitive.name in ACCESSES else []


def bind_on_views(eqn: Equation, args: Sequence[Any]) -> list[Any]:
    """Like `bind`, where some refs among `args` are views."""
    name = eqn.primitive.name
    if name in ACCESSES:
        return bind_access(eqn, decode_access(eqn, args))
    if name in ("dma_start", "dma_wait"):
        return bind_copy(eqn, decode_copy(eqn, args))
    if name.startswith("semaphore_"):
        ref, transforms, *rest = tree_util.tree_unflatten(eqn.params["args_tree"], args)
        leaves, tree = tree_util.tree_flatten([*split_view(view(ref, transforms)), *rest])
        return bind(eqn, *leaves, args_tree=tree)
    return NotImplemented


@dataclass(frozen=True)
class Allocation:
    """Asks `pallas_call` or `run_scoped` for a ref of exactly this type."""

    aval: Any

    def get_ref_aval(self) -> Any:
        return self.aval

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.aval.shape)

    @property
    def dtype(self) -> Any:
        return self.aval.dtype

    @property
    def memory_space(self) -> Any:
        return self.aval.memory_space


def allocated_by(scope: Equation) -> list[Var]:
    """Return the variables of the refs that a `run_scoped` equation allocates."""
    return parameters(scope.params["jaxpr"])[len(scope.invars) :]


def run_scoped(
    eqn: Equation, body: Callable[..., Any], made: Iterable[Allocation] | None = None
) -> list[Any]:
    """Run `body` on fresh refs, which by default are like those that the `run_scoped` equation allocates."""
    made = made or (Allocation(var.aval) for var in allocated_by(eqn))
    return list(pl.run_scoped(body, *made, collective_axes=eqn.params["collective_axes"]))
