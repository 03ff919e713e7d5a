"""What one shard computes: the user's function traced on a shard's shapes, and checked against the specs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch_pallas._private import jaxprs, meshes
from torch_pallas._private.jaxprs import Equation, Jaxpr
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.keys.signature import Signature, caller, signature_of_arrays, tensor_names
from torch_pallas.bridge.keys.trees import Tree
from torch_pallas.bridge.traces import new_values
from torch_pallas.bridge.traces.backward_rule import with_rule
from torch_pallas.bridge.traces.tracing import Traced, trace_once
from torch_pallas.errors import GradientError, KernelError
from torch_pallas.ir import flow
from torch_pallas.sharding.axes import Axes
from torch_pallas.sharding.specs import Specs, Split, used_axes

# After these, every shard along their axes holds the same value. After any other collective they may differ.
_EQUALISING = {"psum", "pmax", "pmin", "all_gather", "all_gather_invariant", "pbroadcast"}


@dataclass(frozen=True)
class Shard:
    signature: Signature
    traced: Traced
    inputs: list[Split]
    outputs: list[Split]
    active: tuple[str, ...]  # the mesh axes along which the shards' work differs


def shard_shapes(
    definition: Definition, tree: Tree, axes: Axes, shapes: Sequence[Sequence[int]], splits: Sequence[Split]
) -> list[tuple[int, ...]]:
    local = []
    for position, (shape, split) in enumerate(zip(shapes, splits)):
        counts = [math.prod(axes.shape[axis] for axis in names) for names in split]
        for dimension, (size, count) in enumerate(zip(shape, counts)):
            if size % count:
                name = tensor_names(definition, tree)[position]
                raise KernelError(
                    f"Argument `{name}` of {definition.name} cannot be split evenly: its dimension {dimension} has "
                    f"size {size}, which is not divisible by the {count} shards along {', '.join(split[dimension])}.",
                    location=caller(),
                    remedy=f"Pad that dimension to {-(-size // count) * count}, or give it None in in_specs.",
                )
        local.append(tuple(size // count for size, count in zip(shape, counts)))
    return local


def trace_shard(
    definition: Definition, specs: Specs, tree: Tree, avals: Sequence[Any], inputs: list[Split]
) -> Shard:
    """`avals` are one shard's. Call this while the whole call is being traced."""
    signature = signature_of_arrays(definition, tree, avals)
    with meshes.with_axes(specs.axes.shape):
        traced = new_values.arranged(signature, trace_once(signature, jaxprs.x64_enabled()))
    new_values.check_results(signature, traced)
    jaxpr, updated = traced.program.jaxpr, [inputs[position] for position in signature.mutated]
    ranks = [aval.ndim for aval in traced.program.out_avals]
    # With mutates=, out_specs describes what the caller gets, or else all that the function returns.
    written, order = traced.as_written or (traced, range(len(ranks)))
    readings = [
        (new_values.returned_tree(signature, traced.results), ranks[len(updated) :]),
        (written.results, [aval.ndim for aval in written.program.out_avals]),
    ]
    given = specs.of_results(definition, readings)
    given = [given[n] for n in order] if len(given) == len(ranks) else given
    outputs = [*updated, *given[len(given) - len(ranks) + len(updated) :]]
    if meshes.has_device_aware_kernel(jaxpr):
        active = specs.axes.names
    else:
        named = {axis for eqn in jaxprs.equations(jaxpr) for axis in meshes.axes_named_by(eqn)}
        active = tuple(axis for axis in specs.axes.names if axis in named | used_axes([*inputs, *outputs]))
    signature = replace(signature, definition=_with_usable_rule(definition, jaxpr, outputs))
    shard = Shard(signature, traced, inputs, outputs, active)
    if not meshes.has_remote_copies(jaxpr):
        _check_replicated_results(shard, specs.axes)
    return shard


def _check_replicated_results(shard: Shard, axes: Axes) -> None:
    """A result that is called replicated must be the same on every shard, or one shard's part would stand for all."""

    def transfer(eqn: Equation, labels: flow.Labels) -> flow.Labels:
        named = meshes.axes_named_by(eqn)
        return labels - named if eqn.primitive.name in _EQUALISING else labels | named

    signature, definition = shard.signature, shard.signature.definition
    varying = flow.propagate(
        shard.traced.program.jaxpr, [used_axes([split]) for split in shard.inputs], transfer
    )
    names = [f"the new value of `{signature.names[position]}`" for position in signature.mutated]
    names += [
        f"`{path}`"
        for path in trees.leaf_paths(new_values.returned_tree(signature, shard.traced.results), "result")
    ]
    for name, labels, split in zip(names, varying, shard.outputs):
        for axis in axes.names:
            if axis in labels - used_axes([split]) and axes.shape[axis] > 1:
                raise KernelError(
                    f"In {definition.name}, {name} differs between the shards along {axis}, but its spec says that "
                    "it is replicated there.",
                    location=definition.location,
                    remedy=f"Name {axis!r} in its spec, or sum the shards' parts with jax.lax.psum(value, {axis!r}).",
                )


def ruled(shard: Shard, axes: Axes) -> Callable[..., list[Any]]:
    """Return the shard's program as a function, with the user's backward attached."""
    with meshes.with_axes(axes.shape):
        program = with_rule(shard.signature, shard.traced)
    return lambda *arrays: program(*arrays)


def _with_usable_rule(definition: Definition, jaxpr: Jaxpr, outputs: Sequence[Split]) -> Definition:
    """Each shard gets a share of a replicated result's gradient. After a `psum`, a rule would need all of it."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise GradientError(
            f"{definition.name} combines its shards into a replicated result, so its backward cannot run on one shard.",
            location=definition.location,
            remedy="Put a jax.custom_vjp around the pallas_call instead, and leave the collective outside it.",
        )

    collectives = [eqn for eqn in jaxprs.equations(jaxpr) if eqn.primitive.name in _EQUALISING]
    combined = {axis for eqn in collectives for axis in meshes.axes_named_by(eqn)}
    is_usable = definition.rule is None or not any(combined - used_axes([split]) for split in outputs)
    return definition if is_usable else replace(definition, rule=refuse)
