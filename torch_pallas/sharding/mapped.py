"""The whole call as one JAX function: a `shard_map` of the user's, which XLA's partitioner then follows."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from torch_pallas._private import meshes
from torch_pallas.backends import spmd
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.sharding.shards import ruled, shard_shapes, trace_shard
from torch_pallas.sharding.specs import Specs, Split


def mapped_function(definition: Definition, specs: Specs) -> Callable[..., Any]:
    @functools.wraps(definition.function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        arrays: list[Any] = []
        tree = trees.flatten((args, kwargs), jax.Array, arrays)
        inputs = specs.of_arguments(definition, tree, [array.ndim for array in arrays])
        shapes = shard_shapes(definition, tree, specs.axes, [array.shape for array in arrays], inputs)
        avals = [jax.ShapeDtypeStruct(shape, array.dtype) for shape, array in zip(shapes, arrays)]
        shard = trace_shard(definition, specs, tree, avals, inputs)
        function = ruled(shard, specs.axes)
        if shard.active:
            # The other axes stay out of the map, which would sum every gradient along them.
            mesh = meshes.abstract_mesh({axis: specs.axes.shape[axis] for axis in shard.active})
            spmd.prefer(mesh, specs.axes.copies(shard.active))
            in_specs, out_specs = tuple(map(_spec, shard.inputs)), list(map(_spec, shard.outputs))
            function = jax.shard_map(
                function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
            )
        return trees.rebuild(shard.traced.results, iter(function(*arrays)))

    return mapped


def _spec(split: Split) -> Any:
    return jax.P(*(axes or None for axes in split))
