"""One process's part of a call on DTensors, as a JAX function with no collective left in it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax

from torch_pallas._private import jaxprs, meshes
from torch_pallas._private.jaxprs import Equation, Jaxpr
from torch_pallas.autograd import is_inexact
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.keys.signature import caller
from torch_pallas.bridge.traces import new_values
from torch_pallas.errors import KernelError, UnsupportedError
from torch_pallas.ir.emit import emit
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.read import read
from torch_pallas.sharding.axes import Axes
from torch_pallas.sharding.shards import Shard, ruled, trace_shard
from torch_pallas.sharding.specs import Specs, Split, used_axes

# For each mesh axis, the dimension that a tensor is split on, or one of these.
Placement = tuple[int, ...]
REPLICATED, SUMMED = -1, -2


def placement_of(split: Split, axes: Axes, summed: frozenset[str] = frozenset()) -> Placement:
    for names in split:
        if list(names) != sorted(names, key=axes.names.index):
            raise KernelError(
                f"A DTensor cannot split a dimension over {names}, which is not the order of the mesh {axes}.",
                location=caller(),
                remedy="List the axes in the mesh's order.",
            )
    dimensions = {axis: dimension for dimension, names in enumerate(split) for axis in names}
    return tuple(dimensions.get(axis, SUMMED if axis in summed else REPLICATED) for axis in axes.names)


def local_function(definition: Definition, specs: Specs, coordinate: Mapping[str, int]) -> Callable[..., Any]:
    """The function gives any new values, the caller's results, and the placements of the gradients and results."""
    axes = specs.axes

    @functools.wraps(definition.function, updated=())
    def local(*args: Any, **kwargs: Any) -> Any:
        arrays: list[Any] = []
        tree = trees.flatten((args, kwargs), jax.Array, arrays)
        shard = trace_shard(
            definition, specs, tree, arrays, specs.of_arguments(definition, tree, [a.ndim for a in arrays])
        )
        summed = _final_sums(shard)
        results = ruled(_alone(shard, axes, coordinate), axes)(*arrays)
        for position, (split, sums) in enumerate(zip(shard.outputs, summed)):
            # Gradients are summed along every active axis, so the copies of a result share its gradient.
            copies = math.prod(axes.shape[axis] for axis in set(shard.active) - used_axes([split]) - sums)
            if copies > 1 and is_inexact(results[position]):
                results[position] = _sharing_gradient(results[position], copies)
        values, signature = iter(results), shard.signature
        absent = trees.NONE, ()
        updated = [
            trees.rebuild(signature.arguments.get(name, absent)[0], values) for name in definition.mutates
        ]
        returned = trees.rebuild(new_values.returned_tree(signature, shard.traced.results), values)
        grads = tuple(placement_of(split, axes, frozenset(shard.active)) for split in shard.inputs)
        outputs = tuple(placement_of(split, axes, sums) for split, sums in zip(shard.outputs, summed))
        return *updated, returned, (grads, outputs)

    return local


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sharing_gradient(value: Any, copies: int) -> Any:
    return value


_sharing_gradient.defjvp(lambda copies, values, tangents: (values[0], tangents[0] / copies))


def _final_sums(shard: Shard) -> list[frozenset[str]]:
    """Return the axes of the `psum` that each result ends with, which DTensor can do in our stead."""
    jaxpr = jaxprs.opened(shard.traced.program.jaxpr)
    read_again = {id(atom) for eqn in jaxpr.eqns for atom in eqn.invars}
    returned = {id(var) for var in jaxpr.outvars[len(shard.signature.mutated) :]} - read_again
    final = [
        eqn for eqn in jaxpr.eqns if eqn.primitive.name == "psum" and not eqn.params["axis_index_groups"]
    ]
    final = [eqn for eqn in final if all(id(var) in returned for var in eqn.outvars)]
    sums = {id(var): meshes.axes_named_by(eqn) for eqn in final for var in eqn.outvars}
    summed = [sums.get(id(var), frozenset()) for var in jaxpr.outvars]
    if any(sums & used_axes([split]) for sums, split in zip(summed, shard.outputs)):
        final = []
    for eqn in jaxprs.equations(jaxpr):
        is_collective = eqn.primitive.name != "axis_index" and meshes.axes_named_by(eqn)
        if is_collective and eqn not in final:
            raise _refusal(f"this `{eqn.primitive.name}`", eqn)
        if eqn.primitive.name == "pallas_call" and meshes.has_remote_copies(eqn.params["jaxpr"]):
            raise _refusal("a copy to another device", eqn)
    return summed


def _refusal(what: str, eqn: Equation) -> UnsupportedError:
    return UnsupportedError(
        f"On DTensors each process runs a kernel alone, so it cannot hold {what}.",
        location=jaxprs.location_of(eqn),
        remedy="It may return jax.lax.psum(value, axis) as it is. Do anything else with DTensor's own operations.",
    )


def _alone(shard: Shard, axes: Axes, coordinate: Mapping[str, int]) -> Shard:
    """Put this process's position in place of each `axis_index`, and leave out the final sums."""

    def kernel(eqn: Equation, *args: Any) -> Any:
        if not _names_axes(eqn):
            return jaxprs.bind(eqn, *args)
        return emit(read(eqn).replace(body=lambda *refs: _run(eqn.params["jaxpr"], refs, rules)), args)

    def custom(eqn: Equation, *args: Any) -> Any:
        if _names_axes(eqn):
            raise _refusal(
                "an `axis_index` inside a custom derivative: pass its value in as an argument", eqn
            )
        return jaxprs.bind(eqn, *args)

    def position(eqn: Equation) -> Any:
        axis = eqn.params["axis_name"]
        return jax.numpy.int32(coordinate[axis]) if axis in coordinate else NotImplemented

    rules: Rules = {
        "axis_index": position,
        "psum": lambda eqn, *args: list(args),
        "pallas_call": kernel,
        **dict.fromkeys(("custom_vjp_call", "custom_jvp_call"), custom),
    }
    definition, program = shard.signature.definition, shard.traced.program
    if definition.rule is not None:
        definition = dataclasses.replace(definition, rule=_replayed(definition.rule, axes, rules))
    program = program.retrace(lambda *args: evaluate(program.jaxpr, args, rules))
    signature = dataclasses.replace(shard.signature, definition=definition)
    return dataclasses.replace(
        shard, signature=signature, traced=dataclasses.replace(shard.traced, program=program)
    )


def _replayed(rule: Callable[..., Any], axes: Axes, rules: Rules) -> Callable[..., Any]:
    @functools.wraps(rule, updated=())
    def replayed(*args: Any, **kwargs: Any) -> Any:
        result_trees = []

        def flat() -> list[Any]:
            leaves: list[Any] = []
            result_trees.append(trees.flatten(rule(*args, **kwargs), jax.Array, leaves))
            return leaves

        with meshes.with_axes(axes.shape):
            jaxpr = jaxprs.trace(flat, [])
        for eqn in jaxprs.equations(jaxpr):
            if eqn.primitive.name != "axis_index" and meshes.axes_named_by(eqn):
                raise _refusal(f"this `{eqn.primitive.name}` in its backward", eqn)
        return trees.rebuild(result_trees[0], iter(evaluate(jaxpr, [], rules)))

    return replayed


def _run(body: Jaxpr, refs: Any, rules: Rules) -> None:
    evaluate(body, refs, rules)


def _names_axes(eqn: Equation) -> bool:
    return any(
        meshes.axes_named_by(nested) for inner in jaxprs.subjaxprs(eqn) for nested in jaxprs.equations(inner)
    )
