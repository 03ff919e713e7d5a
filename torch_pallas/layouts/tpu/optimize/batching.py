"""Merge steps by giving each value of the body a first axis that runs over them, as `jax.vmap` would.

    grid (4096,), blocks (1, 768)           grid (16,), blocks (256, 768)
    out[...] = x[...] - x[...].max()        out[...] = x[...] - x[...].max(1, keepdims=True)

This serves a body that mixes the whole of its block, and blocks of one row. The new axis takes the place of a
value's leading axes of size one, so that rows fill the registers. What the steps add to a total is summed first.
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
from torch_pallas._private.types import Array, Equation, OpenJaxpr, Ref, Var
from torch_pallas.ir import window
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import needed
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.primitives import ELEMENTWISE, for_sums
from torch_pallas.ir.record import Call, Operand
from torch_pallas.ir.regions import CALLS, TRANSPARENT
from torch_pallas.layouts.operands import inlined
from torch_pallas.layouts.tpu.optimize import groups, totals
from torch_pallas.rewrites.engine import with_traced_body
from torch_pallas.rewrites.tpu.chip import LANES
from torch_pallas.rewrites.tpu.moves import settle

Shape = tuple[int, ...]

# The parameters that name axes of the operands, and those that have an entry for each axis.
_NAMING = {
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "split"), "axis"),
    **dict.fromkeys(("concatenate", "sort"), "dimension"),
    **dict.fromkeys(
        ("reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"), "axes"
    ),
    **dict.fromkeys(("argmax", "argmin"), "axes"),
    "rev": "dimensions",
}
_LISTING = {"slice": ("start_indices", "limit_indices", "strides")}


class _Unbatchable(Exception):
    pass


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


def batched(call: Call, axis: int, factor: int) -> Call | None:
    """Return `call` with `factor` steps along `axis` as one, or None if they are not independent or not regular."""
    dims, analysis, size = groups.followed_dims(call, axis), analyse(call), call.grid[axis] or 1
    if not dims or any(_ones(call.operands[ref].block_shape) < dim for ref, dim in dims.items()):
        return None
    jaxpr, old = inlined(call).jaxpr, call.operands
    written = {ref for ref in range(len(jaxpr.invars)) if analysis.is_written(ref)}
    # A last step that is short works on garbage, which must lie outside the arrays and enter no total.
    if size % factor and any(ref not in dims or old[ref].index_limit(dims[ref]) > size for ref in written):
        return None
    shared = [jaxpr.invars[ref] for ref in sorted(written - dims.keys())]
    edges = totals.edges_of(call, jaxpr, axis) if shared else {}
    updates = [totals.plain_updates(jaxpr, total, edges) for total in shared]
    if shared and (None in updates or groups.scratch_copies(call, {axis: factor}) is None):
        return None
    combines = {eqn: name for each in updates for eqn, name in (each or {}).items()}
    operands = [groups.lengthened(o, dims[ref], factor) if ref in dims else o for ref, o in enumerate(old)]

    def rule(eqn: Equation, *args: object) -> object:
        if id(eqn) in edges:
            return _at_edge(
                jaxpr, eqn, args, axis, pl.program_id(axis) * factor + (factor - 1) * edges[id(eqn)]
            )
        if id(eqn) in combines:
            return _accumulated(jaxpr, eqn, args, combines[id(eqn)], shared, factor)
        return _apply(axis, factor, eqn, *args)

    def body(*given: Ref) -> None:
        evaluate(
            jaxpr,
            [_blocks(ref, old[n], dims[n]) if n in dims else ref for n, ref in enumerate(given)],
            {"*": rule},
        )

    merged = call.replace(
        grid=groups.merged_grid(call, {axis: factor}),
        inputs=tuple(operands[len(call.prefetch) : call.first_output]),
        outputs=tuple(operands[call.first_output :]),
    )
    try:
        return with_traced_body(merged, body)
    except _Unbatchable:
        return None


def _blocks(ref: Ref, operand: Operand, dim: int) -> _Blocks:
    return _Blocks(ref, groups.ref_position(operand, dim), isinstance(operand.block[dim], pl.Squeezed))


def _at_edge(body: OpenJaxpr, eqn: Equation, args: Sequence[object], axis: int, index: Array) -> list[Array]:
    """Compute again, for the one step that takes the branch, those of its operands that vary."""
    varying = [atom for atom, arg in zip(eqn.invars, args) if isinstance(arg, _Batch | _Blocks)]
    sources = needed(body.eqns, varying, lambda eqn: False)
    if not jaxprs.used_by(sources, varying).isdisjoint(body.invars):
        raise _Unbatchable
    rules = {"program_id": lambda eqn: index if eqn.params["axis"] == axis else NotImplemented}
    again = iter(evaluate(jaxprs.part([], sources, varying), [], rules))
    return totals.run_edge(
        eqn, [next(again) if isinstance(arg, _Batch) else arg for arg in args], axis, index
    )


def _accumulated(
    body: OpenJaxpr, eqn: Equation, args: Sequence[object], combine: str, shared: Sequence[Var], count: int
) -> object:
    """Combine the steps' terms with each other, and then with the total."""
    olds = [e.outvars[0] for e in body.eqns if e.primitive.name == "get" and e.invars[0] in shared]
    term = 0 if any(eqn.invars[1] is old for old in olds) else 1
    if any(isinstance(arg, _Batch | _Blocks) for n, arg in enumerate(args) if n != term):
        raise _Unbatchable
    shape = (eqn.outvars[0] if eqn.outvars else eqn.invars[term]).aval.shape
    terms = _spread(args[term], eqn.invars[term].aval, _core(shape), count)
    if combine == "add" and for_sums(terms.dtype) != terms.dtype:
        old: Any = (
            args[1 - term] if eqn.outvars else refs.view(args[0], refs.decode_access(eqn, args).transforms)
        )
        total = jnp.asarray(old[...], np.float32) + terms.sum(0, np.float32, keepdims=True).reshape(shape)
        if eqn.outvars:
            return total.astype(terms.dtype)
        old[...] = total.astype(terms.dtype)
        return []
    folded = (
        getattr(terms, "sum" if combine == "add" else combine)(0, keepdims=True)
        .astype(terms.dtype)
        .reshape(shape)
    )
    results = jaxprs.bind(eqn, *(folded if n == term else arg for n, arg in enumerate(args)))
    return results if eqn.primitive.multiple_results else results[0]


def _apply(axis: int, count: int, eqn: Equation, *args: object) -> object:
    name = eqn.primitive.name
    if name == "program_id" and eqn.params["axis"] == axis:
        return _Batch(pl.program_id(axis) * count + lax.broadcasted_iota(jnp.int32, (count, 1), 0))
    if name in CALLS or (name == "cond" and not eqn.outvars and not isinstance(args[0], _Batch)):
        return NotImplemented
    has_batch = any(isinstance(arg, _Batch | _Blocks) for arg in args)
    if name in TRANSPARENT:
        if has_batch or "program_id" in jaxprs.primitives_in(jaxprs.part([], [eqn], [])):
            raise _Unbatchable
        return NotImplemented
    if not has_batch:
        return NotImplemented
    if name in ("get", "swap") and isinstance(args[0], _Blocks):
        return _access(eqn, args[0], args, count)
    if any(refs.is_ref(atom.aval) for atom in eqn.invars):
        raise _Unbatchable
    results = zip(_computed(eqn, args, count), eqn.outvars)
    batches = [_Batch(array.reshape(count, *_core(var.aval.shape))) for array, var in results]
    return batches if eqn.primitive.multiple_results else batches[0]


def _access(eqn: Equation, blocks: _Blocks, args: Sequence[object], count: int) -> _Batch:
    access, shape, at = refs.decode_access(eqn, args), eqn.outvars[0].aval.shape, blocks.position
    if len(access.transforms) > 1 or not all(map(window.is_plain, access.transforms)):
        raise _Unbatchable
    if any(isinstance(arg, _Batch | _Blocks) for arg in args[1 + (access.value is not None) :]):
        raise _Unbatchable
    own = eqn.invars[0].aval.shape
    indices = list(access.transforms[0].indices if access.transforms else (pl.Slice(0, size) for size in own))
    if not blocks.is_squeezed and not window.covers([refs.Indexer((indices.pop(at),), (own[at],), ())]):
        raise _Unbatchable
    index = (*[0] * at, slice(None), *indices[at:])
    old = blocks.ref[index]
    if access.value is not None:
        blocks.ref[index] = _reshaped(
            _spread(access.value, eqn.invars[1].aval, _core(shape), count), old.shape
        )
    return _Batch(_reshaped(old, (count, *_core(shape))))


def _reshaped(x: Array, shape: Shape) -> Array:
    """A vector and a matrix of 128 columns are the same registers, so longer rows go by way of that."""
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
    """Each result has the steps first, and the right number of elements."""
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
        raise _Unbatchable from error


def _without_ones(eqn: Equation) -> tuple[int, Mapping[str, object]]:
    """Return how many leading axes of size one the operands may lose, and the parameters that then change."""
    name, params = eqn.primitive.name, eqn.params
    if name not in _NAMING and name not in _LISTING:
        return 0, {}
    ones = min(min(_ones(atom.aval.shape), len(atom.aval.shape) - 1) for atom in eqn.invars)
    if name in _LISTING:
        return ones, {key: params[key] and params[key][ones:] for key in _LISTING[name]}
    named = params[_NAMING[name]]
    if name.startswith("reduce_"):
        return ones, {"axes": tuple(axis - ones for axis in named if axis >= ones)}
    ones = min(ones, int(np.min(named, initial=ones)))
    return ones, {
        _NAMING[name]: tuple(axis - ones for axis in named) if isinstance(named, tuple) else named - ones
    }
