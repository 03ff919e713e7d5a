"""A call on DTensors: each process runs the kernel on its own shards. Dynamo traces `run`."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from torch_pallas._private.types import Array
from torch_pallas.bridge.kernel import Kernel
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.keys.signature import caller, split
from torch_pallas.bridge.keys.trees import Tree
from torch_pallas.bridge.plan import Plan
from torch_pallas.bridge.planning import plan_for
from torch_pallas.caches.memory import Memo
from torch_pallas.errors import KernelError
from torch_pallas.sharding.local import REPLICATED, SUMMED, Placement, local_function, placement_of
from torch_pallas.sharding.specs import Specs

Shape = tuple[int, ...]
# The placements of the arguments, of their gradients and of the results, the arguments that are updated, and the
# shape and strides of each whole result, which DTensor cannot work out from an uneven shard.
Layout = tuple[
    tuple[Placement, ...],
    tuple[Placement, ...],
    tuple[Placement, ...],
    tuple[int, ...],
    tuple[tuple[Shape, Shape] | None, ...],
]
# From a pytree to its tensors, and a function that puts others in their place.
Opener = Callable[[Any], tuple[list[Any], Callable[[Sequence[Any]], Any]]]


class OnDeviceMesh:
    def __init__(self, definition: Definition, specs: Specs, mesh: Any) -> None:
        coordinate = dict(zip(specs.axes.names, mesh.get_coordinate() or [0] * mesh.ndim))
        function = local_function(definition, specs, coordinate)
        self.kernel: Kernel[Any] = Kernel(definition.wrapped_in(function))
        self.specs, self.mesh = specs, mesh
        self._layouts: Memo[Layout] = Memo(256)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return run(self.kernel, self.mesh, self.layout(args, kwargs), _opened, (args, kwargs))

    def layout(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Layout:
        tree, tensors = split(self.kernel.definition, args, kwargs)
        for tensor in tensors:
            if isinstance(tensor, DTensor) and tensor.device_mesh != self.mesh:
                raise KernelError(
                    f"{self.kernel.definition.name} runs on {self.mesh}, but got a DTensor on {tensor.device_mesh}.",
                    location=caller(),
                    remedy="Give tp.sharded the mesh that its tensors are on.",
                )
        facts = tuple((tuple(map(int, tensor.shape)), tensor.dtype, tensor.device) for tensor in tensors)
        return self._layouts.get((tree, facts), lambda: self._plan(tree, facts))

    def _plan(self, tree: Tree, facts: Sequence[Any]) -> Layout:
        definition, axes, shapes = self.kernel.definition, self.specs.axes, [fact[0] for fact in facts]
        splits = self.specs.of_arguments(definition, tree, list(map(len, shapes)))
        inputs = tuple(placement_of(each, axes) for each in splits)

        @functools.cache
        def plan_of(local: tuple[Shape, ...]) -> Plan:
            blanks = (torch.empty((), dtype=dtype, device=device) for _, dtype, device in facts)
            return plan_for(definition, tree, [blank.expand(shape) for blank, shape in zip(blanks, local)])

        # Every process traces each size of shard, so that all of them reach the same shapes, or the same error.
        plans = {
            at: plan_of(tuple(_part(shape, placed, axes.sizes, at) for shape, placed in zip(shapes, inputs)))
            for at in itertools.product(*map(range, axes.sizes))
        }
        plan = next(iter(plans.values()))
        grads, outputs = trees.rebuild(plan.traced.results.children[-1], iter(()))
        is_even = plan_of.cache_info().currsize == 1
        wholes = tuple(
            None if is_even else self._joined(plans, n, placed) for n, placed in enumerate(outputs)
        )
        return inputs, grads, outputs, plan.signature.mutated, wholes

    def _joined(self, plans: Mapping[Shape, Plan], result: int, placement: Placement) -> tuple[Shape, Shape]:
        """The shape and strides of a result, of which `plans` make the shard at each place in the mesh."""
        parts = {at: tuple(plan.outputs[result].shape) for at, plan in plans.items()}
        along = lambda dim: (
            part[dim] for at, part in parts.items() if all(i == 0 or d == dim for i, d in zip(at, placement))
        )
        shape = tuple(sum(along(dim)) for dim in range(len(next(iter(parts.values())))))
        if any(part != _part(shape, placement, self.specs.axes.sizes, at) for at, part in parts.items()):
            raise KernelError(
                f"From uneven shards, {self.kernel.definition.name} makes a result with shards of "
                f"{' and '.join(map(str, dict.fromkeys(parts.values())))}, which is not how its spec splits a DTensor.",
                location=caller(),
                remedy="Pad the arguments so that their shards are even.",
            )
        return shape, torch.empty(shape, device="meta").stride()


def _part(shape: Shape, placement: Placement, counts: Sequence[int], at: Shape) -> Shape:
    """The shard at one place in the mesh. As with `torch.chunk`, the last ones may be short or empty."""
    sizes = list(shape)
    for dim, count, index in zip(placement, counts, at):
        if dim >= 0:
            most = -(-sizes[dim] // count)
            sizes[dim] = min(max(sizes[dim] - index * most, 0), most)
    return tuple(sizes)


def run(kernel: Kernel[Any], mesh: Any, layout: Layout, opened: Opener, arguments: Any) -> Any:
    inputs, grads, outputs, mutated, wholes = layout
    tensors, with_tensors = opened(arguments)
    shards = [_shard(tensor, mesh, placed, grad) for tensor, placed, grad in zip(tensors, inputs, grads)]
    staged = [
        position for position in mutated if not _is_writable(tensors[position], inputs[position], tensors)
    ]
    shards = [shard.clone() if position in staged else shard for position, shard in enumerate(shards)]
    args, kwargs = with_tensors(shards)
    results, with_results = opened(kernel(*args, **kwargs)[0])
    for position in mutated:
        if position in staged:
            new = _whole(shards[position], mesh, inputs[position], wholes[mutated.index(position)])
            tensors[position].copy_(new if isinstance(tensors[position], DTensor) else new.full_tensor())
        else:
            torch.autograd.graph.increment_version(tensors[position])
    return with_results(
        [_whole(result, mesh, outputs[n], wholes[n]) for n, result in enumerate(results, len(mutated))]
    )


def _opened(value: Array) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    tensors: list[Any] = []
    tree = trees.flatten(value, torch.Tensor, tensors)
    return tensors, lambda others: trees.rebuild(tree, iter(others))


def _placements(placement: Placement) -> list[Any]:
    return [Replicate() if at == REPLICATED else Partial() if at == SUMMED else Shard(at) for at in placement]


def _shard(tensor: Any, mesh: Any, placement: Placement, grad: Placement) -> torch.Tensor:
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, [Replicate()] * len(placement))
    # Even where nothing moves, the backward of `redistribute` is what sums the gradient.
    if tensor.requires_grad or list(tensor.placements) != _placements(placement):
        tensor = tensor.redistribute(mesh, _placements(placement))
    return tensor.to_local(grad_placements=_placements(grad))


def _whole(shard: torch.Tensor, mesh: Any, placement: Placement, sizes: tuple[Shape, Shape] | None) -> Any:
    given: dict[str, Any] = {} if sizes is None else {"shape": sizes[0], "stride": sizes[1]}
    whole = DTensor.from_local(shard, mesh, _placements(placement), **given)
    if SUMMED in placement:
        return whole.redistribute(mesh, _placements(tuple([max(at, REPLICATED) for at in placement])))
    return whole


def _is_writable(tensor: Any, placement: Placement, operands: Sequence[Any]) -> bool:
    """Whether the kernel can update the tensor's own shard. Otherwise it updates a copy, which is then stored."""
    if torch.compiler.is_compiling() or (torch.is_grad_enabled() and any(t.requires_grad for t in operands)):
        return False
    return isinstance(tensor, DTensor) and list(tensor.placements) == _placements(placement)
