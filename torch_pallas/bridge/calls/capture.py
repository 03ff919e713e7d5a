"""A call of a kernel, as Dynamo traces it: the statics become a handle, and the graph gets one op.

Dynamo interprets `call` and what it calls. `_classify` and `_plan` run for real, in the middle of that.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_pallas._private import debugging, dynamo, jax_config, torch_state, torch_xla_api
from torch_pallas.bridge.calls import autocast, differentiable, in_place
from torch_pallas.bridge.graphs import handles, symbolic
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.keys.signature import Signature, signature_of, split
from torch_pallas.bridge.keys.statics import Global
from torch_pallas.bridge.planning import plan_of
from torch_pallas.bridge.simulation import SIMULATION
from torch_pallas.bridge.traces import new_values
from torch_pallas.errors import KernelError

_WORTH_DONATING = 2**18  # bytes, below which a copy costs less than cutting torch_xla's graph


def call(definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors: list[torch.Tensor] = []
    arguments = take_apart((args, kwargs), tensors)  # noqa: F841 (read by _plan)
    simulated = SIMULATION.target  # noqa: F841 (read by _plan, so that Dynamo guards on it)
    planned: Any = None  # set by _plan
    dynamo.comptime(_plan)
    route, handle, op, mutated, has_others, structure, casts, donated = planned
    if route == "error":
        # The kernel is then called eagerly, where it works or raises the error in full.
        dynamo.graph_break(msg=handle)
    for position, dtype in casts:
        tensors[position] = tensors[position].to(dtype)
    if route == "in_place":
        results = _room_for_results(tensors, handle) if has_others else []
        rest = [tensor for position, tensor in enumerate(tensors) if position not in mutated]
        op([tensors[position] for position in mutated] + results, rest, handle)
    else:
        operands = list(in_place.operands(mutated, tensors))
        for position in donated:
            operands[position] = torch_xla_api.donated(operands[position])
        if route == "no_autocast":
            with torch.autocast(operands[0].device.type, enabled=False):
                results = op(operands, handle)
        else:
            results = _with_tangents(operands, handle) if route == "tangents" else op(operands, handle)
        for position, result in zip(mutated, results):
            tensors[position].copy_(result)
        results = results[len(mutated) :]
    return put_together(structure, iter(results))


def take_apart(value: Any, tensors: list[torch.Tensor]) -> tuple[Any, ...]:
    """Return nested tuples of (kind, context, children), which Dynamo can hand to `_plan` as they are."""
    node: Any = None  # set by _classify
    dynamo.comptime(_classify)
    name, context = node
    if name == "tensor":
        tensors.append(value)
    if name in ("tensor", "static"):
        return "static", value, ()
    if name in ("tuple", "list", "size"):
        items = list(value)
    elif name == "dict":
        context, items = tuple(value.keys()), list(value.values())
    elif name == "partial":
        items = [value.func, tuple(value.args), dict(value.keywords)]
    else:
        context, children = trees.open_node(value, name, context)
        items = list(children)
        if name == "torch":
            context = (context[0], take_apart(context[1], []))
    return name, context, tuple([take_apart(item, tensors) for item in items])


def _classify(context: dynamo.Context) -> None:
    kind = dynamo.local_type(context, "value")
    name = "tensor" if issubclass(kind, torch.Tensor) else _CONTAINERS.get(kind)
    node = (name, None) if name else trees.classify(kind, lambda: dynamo.local_attributes(context, "value"))
    dynamo.set_local(context, "node", node or ("static", None))


_CONTAINERS = {tuple: "tuple", list: "list", dict: "dict", torch.Size: "size", functools.partial: "partial"}
_BUILDERS: dict[str, Callable[[Any, list[Any]], Any]] = {
    **trees.BUILDERS,
    "static": lambda context, items: context,
    "size": lambda context, items: torch.Size(items),
    "partial": lambda context, items: functools.partial(items[0], *items[1], **items[2]),
    "torch": lambda context, items: trees.BUILDERS["torch"]((context[0], put_together(context[1])), items),
}


def put_together(parts: tuple[Any, ...], leaves: Iterator[object] | None = None) -> Any:
    kind, context, children = parts
    if kind == "leaf":
        assert leaves is not None
        return next(leaves)
    return _BUILDERS[kind](context, [put_together(child, leaves) for child in children])


def _plan(context: dynamo.Context) -> None:
    definition = dynamo.local_value(context, "definition")
    dynamo.local_value(context, "simulated")
    try:
        planned = _route(context, definition, *put_together(dynamo.local_value(context, "arguments")))
    except dynamo.NotConstant as error:
        planned = "error", f"A static argument of {definition.name} is {error}.", *[None] * 6
    except KernelError as error:
        planned = "error", str(error), *[None] * 6
    dynamo.set_local(context, "planned", planned)


def _route(
    context: dynamo.Context, definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    tree, tensors = split(definition, args, kwargs)
    dtypes = autocast.dtypes_for(definition, tree, tensors)
    casts = tuple(
        (position, dtype) for position, dtype in enumerate(dtypes) if dtype != tensors[position].dtype
    )
    wanted = differentiable.wanted_of(tensors)
    signature = signature_of(definition, tree, tensors, SIMULATION.target)
    specs = tuple(spec._replace(dtype=dtype) for spec, dtype in zip(signature.specs, dtypes))
    _refuse_pending_changes(context, tree)
    plan = plan_of(dataclasses.replace(signature, specs=specs), wanted=wanted if any(wanted) else ())
    for name, owner in definition.watch.places:
        if dynamo.has_assigned(context, name) if owner is None else dynamo.has_changed(context, owner):
            raise KernelError(f"{definition.name} reads `{name}`, which the compiled code changes.")
    signature, exporting = plan.signature, torch.compiler.is_exporting()
    if signature.device.type in ("xla", "tpu") and debugging.TRACES_NANS.value:
        raise KernelError(
            f"tp.debug reads the results of {definition.name}, which a device's graph cannot do."
        )
    is_functional = any(wanted) or exporting or torch_state.in_func_transform()
    route, op = "op", plan.op
    is_functional |= op is not definition.op.default
    if torch_state.in_forward_ad():
        route = "tangents"
    elif signature.mutated and not is_functional and signature.device.type in ("cpu", "cuda"):
        route, op, plan = "in_place", definition.op.in_place, plan.derived("in_place")
    elif signature.mutated and torch_state.may_have_rules(op) and autocast.is_on(signature.device):
        # The op's rule would cast the tensors that are updated too.
        route = "no_autocast"
    handle = handles.handle_of(plan, () if exporting else wanted, captured=True)
    structure = as_tuples(new_values.returned_tree(signature, plan.traced.results))
    _guard(context, definition, tree, signature.device)
    has_others = len(plan.outputs) > len(signature.mutated)
    donated = () if is_functional or route == "tangents" else _donations(context, signature)
    return route, handle, op, signature.mutated, has_others, structure, casts, donated


def _donations(context: dynamo.Context, signature: Signature) -> tuple[int, ...]:
    """Return the updated tensors to donate to `openxla`, which otherwise copies each of them."""
    if signature.device.type != "xla" or not signature.mutated:
        return ()
    is_input, specs = dynamo.unchanged_inputs(context, "tensors"), signature.specs
    is_large = [math.prod(spec.shape) * spec.dtype.itemsize >= _WORTH_DONATING for spec in specs]
    donated = tuple(position for position in signature.mutated if is_input[position] and is_large[position])
    if donated:
        # A lazy tensor may still need the old contents, and a guard is all of ours that runs before the graph.
        dynamo.guard_on(context, torch_xla_api.run_pending)
    return donated


def _refuse_pending_changes(context: dynamo.Context, tree: trees.Tree) -> None:
    """Raise if the kernel reads state that the traced code assigns. Dynamo defers those assignments."""
    for static in trees.statics_in(tree):
        for read in static.mutables:
            if (
                dynamo.has_assigned(context, read.name)
                if type(read) is Global
                else dynamo.has_changed(context, read)
            ):
                raise dynamo.NotConstant(f"{static}, which reads something that the compiled code changes")


def _guard(context: dynamo.Context, definition: Definition, tree: trees.Tree, device: torch.device) -> None:
    """Install a Dynamo guard on JAX's settings and the statics' contents, which Dynamo cannot see itself."""
    # They are read again, because the trace may have filled in a cached property.
    statics = [static for static in trees.statics_in(trees.refreshed(tree)) if static.mutables]
    settings = jax_config.current()
    rule = functools.partial(torch_state.autocast_rule, definition.op.default, device.type)
    is_casting, first_rule, version = autocast.is_on(device), rule(), definition.watch.current()
    dynamo.guard_on(
        context,
        lambda: (
            jax_config.current() == settings
            and definition.watch.current() == version
            and (not is_casting or rule() is first_rule)
            and all(static.is_current() for static in statics)
        ),
    )


def as_tuples(tree: trees.Tree) -> tuple[Any, ...]:
    context = None if tree.context is None else tree.context.value
    if tree.kind == "torch" and context is not None:
        context = (context[0], as_tuples(trees.flatten(context[1], (), [])))
    return tree.kind, context, tuple(map(as_tuples, tree.children))


@torch.compiler.allow_in_graph
def _with_tangents(tensors: list[torch.Tensor], handle: str) -> list[torch.Tensor]:
    """Run the plan in forward mode. The op itself cannot tell when a compiled graph has entered that mode."""
    return list(differentiable.TransformedKernel.apply(handles.resolve(handle, tensors), *tensors))


@torch.compiler.allow_in_graph
def _room_for_results(tensors: list[torch.Tensor], handle: str) -> list[torch.Tensor]:
    plan = handles.resolve(handle, tensors)
    return symbolic.empty_results(plan, tensors, skipped=len(plan.signature.mutated))
