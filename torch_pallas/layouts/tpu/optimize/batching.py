"""Merge grid steps by vectorizing the body over them, as `jax.vmap` would.

    grid (4096,), blocks (1, 768)           grid (16,), blocks (256, 768)
    out[...] = x[...] - x[...].max()        out[...] = x[...] - x[...].max(1, keepdims=True)

This handles what `Merge` cannot: a body that reduces its whole block, and blocks of one row. The batch axis replaces
a value's leading axes of size one, so that rows fill the vector registers. The steps' terms for an accumulator are
reduced over the batch first.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Equation, Ref
from torch_pallas.ir import window
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.record import Call, Operand, once_per_call
from torch_pallas.ir.regions import CALLS, TRANSPARENT, holds
from torch_pallas.ir.traits import ALONG, COMBINES, ELEMENTWISE, JOINS, for_sums
from torch_pallas.rewrites.tpu.chip import LANES
from torch_pallas.rewrites.tpu.moves import settle
from torch_pallas.schedule import groups
from torch_pallas.schedule.edges import Edges, edges_of
from torch_pallas.schedule.ops import Illegal, Op, require
from torch_pallas.schedule.parts import totals_between

Shape = tuple[int, ...]

_LISTING = {"slice": ("start_indices", "limit_indices", "strides")}  # parameters with an entry for each axis
_IRREGULAR = "the steps differ in a branch, a loop or an address"


@dataclass(frozen=True)
class _Batch:
    """One value for each of the merged steps."""

    array: Array  # its first axis runs over the steps, and the rest is `_core` of the value's shape


@dataclass(frozen=True)
class _Blocks:
    """A ref that holds the blocks of all the merged steps."""

    ref: Ref
    position: int  # of the dimension along which they lie
    is_squeezed: bool  # whether a step's own ref lacks that dimension


def _ones(shape: Sequence[int]) -> int:
    return next((axis for axis, size in enumerate(shape) if size != 1), len(shape))


def _core(shape: Sequence[int]) -> Shape:
    return tuple(shape[_ones(shape) :]) or (1,)


@dataclass(frozen=True)
class Batch(Op):
    """`factor` neighbouring steps along `axis` become one."""

    axis: int
    factor: int

    def check(self, call: Call) -> None:
        """The new body is traced here, since only that shows whether all steps take the same branches and addresses."""
        _batched(call, self.axis, self.factor)

    def rewrite(self, call: Call) -> Call:
        return _batched(call, self.axis, self.factor)

    def describe(self, call: Call) -> str:
        return f"{self.factor} along axis {self.axis} as one batch"


@once_per_call
def _batched(call: Call, axis: int, factor: int) -> Call:
    groups.check_steps_may_merge(call, {axis: factor})
    dims, old = groups.followed_dims(call, axis) or {}, call.operands
    is_stack = dims and all(_ones(old[ref].block_shape) >= dim for ref, dim in dims.items())
    require(is_stack, "the blocks of neighbouring steps do not follow each other in memory")
    jaxpr = inlined_body(call)
    shared = [
        var for ref, var in enumerate(jaxpr.invars) if ref not in dims and analyse(call).is_written(ref)
    ]
    require(
        (call.grid[axis] or 0) % factor == 0 or (not shared and groups.covers_short_group(call, axis, dims)),
        "the last step would be short, and its garbage could reach a result",
    )
    edges = edges_of(jaxpr, call.grid, axis) if shared else Edges(jaxpr)
    ends = jaxprs.used_by(edges.with_sources([*edges.first, *edges.last]))
    require(
        ends.isdisjoint(jaxpr.invars[ref] for ref in dims),
        "the first or the last step takes its own block apart",
    )
    totals, middle = totals_between(edges, shared), jaxprs.part(jaxpr.invars, edges.middle, ())
    require(not any(total.scale for total in totals.of.values()), "a sum depends on a running maximum")

    def rule(eqn: Equation, *args: object) -> object:
        if id(eqn) in totals.terms:
            return _accumulated(eqn, args, totals.terms[id(eqn)], factor)
        return _apply(axis, factor, eqn, *args)

    def body(*given: Ref) -> None:
        seen = [_blocks(ref, old[n], dims[n]) if n in dims else ref for n, ref in enumerate(given)]
        with groups.between_edges(edges, given, axis, factor):
            evaluate(middle, seen, {"*": rule})

    longer = {ref: groups.lengthened(old[ref], dim, factor) for ref, dim in dims.items()}
    return groups.in_groups(call, {axis: factor}).apply(longer).with_traced(body)


def _blocks(ref: Ref, operand: Operand, dim: int) -> _Blocks:
    return _Blocks(ref, groups.ref_position(operand, dim), isinstance(operand.block[dim], pl.Squeezed))


def _accumulated(eqn: Equation, args: Sequence[object], term: int, count: int) -> object:
    """Reduce the steps' terms over the batch, and then combine the result with the accumulator."""
    combine = JOINS.get(eqn.primitive.name, "add")
    require(not any(isinstance(arg, _Batch | _Blocks) for n, arg in enumerate(args) if n != term), _IRREGULAR)
    shape = (eqn.outvars[0] if eqn.outvars else eqn.invars[term]).aval.shape
    terms = _spread(args[term], eqn.invars[term].aval, _core(shape), count)
    if combine == "add" and for_sums(terms.dtype) != terms.dtype:
        old: Any = (
            args[1 - term] if eqn.outvars else refs.view(args[0], refs.decode_access(eqn, args).transforms)
        )
        added = terms.sum(0, np.float32, keepdims=True).reshape(shape)
        total = jnp.asarray(old[...], np.float32) + (-added if eqn.primitive.name == "sub" else added)
        if eqn.outvars:
            return total.astype(terms.dtype)
        old[...] = total.astype(terms.dtype)
        return []
    folded = COMBINES[combine].fold(terms, (0,))[None].reshape(shape)
    return jaxprs.bind(eqn, *(folded if n == term else arg for n, arg in enumerate(args)))


def _apply(axis: int, count: int, eqn: Equation, *args: object) -> object:
    name = eqn.primitive.name
    if name == "program_id" and eqn.params["axis"] == axis:
        return _Batch(pl.program_id(axis) * count + lax.broadcasted_iota(jnp.int32, (count, 1), 0))
    if name in CALLS or (name == "cond" and not eqn.outvars and not isinstance(args[0], _Batch)):
        return NotImplemented
    has_batch = any(isinstance(arg, _Batch | _Blocks) for arg in args)
    if name in TRANSPARENT:
        require(not has_batch and not holds(eqn, {"program_id"}), _IRREGULAR)
        return NotImplemented
    if not has_batch:
        return NotImplemented
    if name in ("get", "swap") and isinstance(args[0], _Blocks):
        return _access(eqn, args[0], args, count)
    require(not any(refs.is_ref(atom.aval) for atom in eqn.invars), _IRREGULAR)
    results = zip(_computed(eqn, args, count), eqn.outvars)
    return [_Batch(array.reshape(count, *_core(var.aval.shape))) for array, var in results]


def _access(eqn: Equation, blocks: _Blocks, args: Sequence[object], count: int) -> _Batch:
    access, shape, at = refs.decode_access(eqn, args), eqn.outvars[0].aval.shape, blocks.position
    require(len(access.transforms) <= 1 and all(map(window.is_plain, access.transforms)), _IRREGULAR)
    if any(isinstance(arg, _Batch | _Blocks) for arg in args[1 + (access.value is not None) :]):
        raise Illegal(_IRREGULAR)
    own = eqn.invars[0].aval.shape
    indices = list(access.transforms[0].indices if access.transforms else (pl.Slice(0, size) for size in own))
    if not blocks.is_squeezed and not window.covers([refs.Indexer((indices.pop(at),), (own[at],), ())]):
        raise Illegal(_IRREGULAR)
    index = (*[0] * at, slice(None), *indices[at:])
    old = blocks.ref[index]
    if access.value is not None:
        blocks.ref[index] = _reshaped(
            _spread(access.value, eqn.invars[1].aval, _core(shape), count), old.shape
        )
    return _Batch(_reshaped(old, (count, *_core(shape))))


def _reshaped(x: Array, shape: Shape) -> Array:
    """Reshape between a vector and a wide matrix by way of 128 columns, which occupy the same registers."""
    matrix = max(x.shape, shape, key=len)
    if min(x.ndim, len(shape)) == 1 and matrix[-1] > LANES and matrix[-1] % LANES == 0:
        x = settle(x.reshape(-1, LANES))
    return x.reshape(shape)


def _spread(arg: object, aval: jax.core.ShapedArray, shape: Shape, count: int) -> Array:
    """Broadcast an operand to `shape` for each step. Any axes that it has before those are of size one."""
    own = (*[1] * len(shape), *aval.shape)[-len(shape) :]
    if isinstance(arg, _Batch):
        return jnp.broadcast_to(arg.array.reshape(count, *own), (count, *shape))
    array = arg if isinstance(arg, jax.core.Tracer) else np.asarray(arg, aval.dtype)
    return jnp.broadcast_to(array.reshape(1, *own) if aval.shape else array, (count, *shape))


def _computed(eqn: Equation, args: Sequence[object], count: int) -> list[Array]:
    """Apply an operation to the batch. Each result has the batch axis first, and the caller reshapes the rest."""
    name, avals, first = eqn.primitive.name, [atom.aval for atom in eqn.invars], args[0]
    shape = eqn.outvars[0].aval.shape
    if name in ELEMENTWISE and all(len(aval.shape) in (0, len(shape)) for aval in avals):
        return jaxprs.bind(eqn, *(_spread(arg, aval, _core(shape), count) for arg, aval in zip(args, avals)))
    if (
        isinstance(first, _Batch)
        and name in ("reshape", "squeeze")
        and not (name == "reshape" and eqn.params["dimensions"])
    ):
        return [first.array]
    if isinstance(first, _Batch) and name == "broadcast_in_dim":
        sizes = dict(zip(eqn.params["broadcast_dimensions"], avals[0].shape))
        placed = avals[0].update(shape=tuple(sizes.get(axis, 1) for axis in range(len(shape))))
        return [_spread(first, placed, _core(shape), count)]
    dropped, params = _without_ones(eqn)
    shapes = [aval.shape[dropped:] for aval in avals]
    arrays = [
        arg.array.reshape(count, *own)
        if isinstance(arg, _Batch)
        else jnp.reshape(arg, own)
        if dropped
        else arg  # type: ignore[arg-type]
        for arg, own in zip(args, shapes)
    ]
    axes = [0 if isinstance(arg, _Batch) else None for arg in args]
    try:
        return list(jax.vmap(lambda *values: jaxprs.bind(eqn, *values, **params), axes)(*arrays))
    except NotImplementedError as error:  # some of Mosaic's own operations have no batching rule
        raise Illegal(_IRREGULAR) from error


def _without_ones(eqn: Equation) -> tuple[int, Mapping[str, object]]:
    """Return how many leading axes of size one the operands may lose, and the parameters that then change."""
    name, params = eqn.primitive.name, eqn.params
    if (name not in ALONG and name not in _LISTING) or name == "roll":
        return 0, {}
    ones = min(min(_ones(atom.aval.shape), len(atom.aval.shape) - 1) for atom in eqn.invars)
    if name in _LISTING:
        return ones, {key: params[key] and params[key][ones:] for key in _LISTING[name]}
    named = params[ALONG[name]]
    if name.startswith("reduce_"):
        return ones, {"axes": tuple(axis - ones for axis in named if axis >= ones)}
    ones = min(ones, int(np.min(named, initial=ones)))
    return ones, {
        ALONG[name]: tuple(axis - ones for axis in named) if isinstance(named, tuple) else named - ones
    }
