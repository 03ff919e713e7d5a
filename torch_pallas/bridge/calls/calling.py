"""Call a kernel outside Dynamo: find its plan, and run it by the cheapest path that is correct."""

import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from torch_pallas import environment
from torch_pallas._private import jax_config, torch_state, torch_xla_api
from torch_pallas.bridge.calls import differentiable, in_place, nesting
from torch_pallas.bridge.calls.launch import is_unobserved, through_op
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.keys.globals import ON_CHANGE
from torch_pallas.bridge.keys.signature import split
from torch_pallas.bridge.plan import Plan
from torch_pallas.bridge.planning import CAPACITY, plan_for
from torch_pallas.bridge.simulation import SIMULATION
from torch_pallas.bridge.traces import new_values
from torch_pallas.caches import memory
from torch_pallas.native import NATIVE

Tensors = Sequence[torch.Tensor]
# What a warm call does: run the first on the tensors, then give the results their structure.
Entry = tuple[Callable[[Tensors], Tensors], Callable[[Tensors], Any]]

_AMBIENT = (
    (SIMULATION, "target"),
    (SIMULATION, "lowering_for"),
    torch_state.FORWARD_AD_LEVEL,
    *jax_config.AMBIENT,
)
_WARM: dict[Hashable, Entry] = {}
_WARM_LOCK = threading.Lock()
memory.on_clear(_WARM.clear)
environment.after_fork(_WARM.clear)  # a cold call checks that it can run there
ON_CHANGE.append(_WARM.clear)


def _call_in_python(definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The Python version of csrc/caller.cpp."""
    tensors: list[torch.Tensor] = []
    tree = _flatten((args, kwargs), tensors)
    if tree is None or not is_unobserved(tensors) or any(tensor.is_nested for tensor in tensors):
        return _call_cold(definition, args, kwargs, None)
    facts = [
        (tensor.shape, tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad) for tensor in tensors
    ]
    key = (definition, tree, torch.is_grad_enabled(), *[getattr(*where) for where in _AMBIENT], *facts)
    entry = _WARM.get(key)
    return _call_cold(definition, args, kwargs, key) if entry is None else entry[1](entry[0](tensors))


def _call_cold(definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable) -> Any:
    """The slow path, which handles any call. If there is a `key`, it caches a fast path for that key."""
    if key is None and nesting.is_nested(args, kwargs):
        return nesting.call(definition, args, kwargs)
    tree, tensors = split(definition, args, kwargs)
    plan = plan_for(definition, tree, tensors)
    finish = plan.part(
        "finish", lambda: _finisher(new_values.returned_tree(plan.signature, plan.traced.results))
    )
    is_direct = (
        is_unobserved(tensors) and not torch_state.in_forward_ad() and plan.signature.device.type != "meta"
    )
    if not is_direct:
        return finish(_with_stores(plan, functools.partial(through_op, plan))(tensors))
    wanted = differentiable.wanted_of(tensors)
    if any(wanted):
        recording = differentiable.recording(plan, wanted)
        run = _with_stores(plan, dataclasses.replace(recording, direct=recording.forward.runner).apply)
    else:
        direct = (
            plan.derived("in_place")
            if plan.signature.mutated and plan.signature.device.type != "xla"
            else plan
        )
        run = _with_stores(plan, direct.runner)
    if key is not None and not plan.signature.is_outdated:
        with _WARM_LOCK:
            _WARM[key] = run, finish
            if len(_WARM) > CAPACITY:
                del _WARM[next(iter(_WARM))]
    return finish(run(tensors))


def _with_stores(plan: Plan, run: Callable[[Tensors], Tensors]) -> Callable[[Tensors], Tensors]:
    signature = plan.signature
    if not signature.mutated:
        return run

    def update(tensors: Tensors) -> Tensors:
        in_place.check_writable(signature, tensors)
        return in_place.store(signature.mutated, tensors, run(in_place.operands(signature.mutated, tensors)))

    def update_on_xla(tensors: Tensors) -> Tensors:
        if not torch_xla_api.is_eager() or torch_state.is_observed():
            return update(tensors)
        with torch_xla_api.one_step():
            return update(tensors)

    return update_on_xla if signature.device.type == "xla" else update


def _finisher(tree: trees.Tree) -> Callable[[Tensors], Any]:
    if tree == trees.LEAF:
        return operator.itemgetter(0)
    if tree.kind in ("tuple", "list") and all(child == trees.LEAF for child in tree.children):
        return tuple if tree.kind == "tuple" else list
    return lambda results: trees.rebuild(tree, iter(results))


def _flatten(value: object, tensors: list[torch.Tensor]) -> trees.Tree | None:
    """Return the structure of `value`, or None where it can have no key."""
    try:
        return trees.flatten(value, torch.Tensor, tensors)
    except trees.Unhashable:
        return None


call: Callable[[Definition, tuple[Any, ...], dict[str, Any]], Any] = (
    _call_in_python
    if NATIVE is None
    else NATIVE.caller(
        _WARM,
        _call_cold,
        _flatten,
        torch_state.PLAIN_TENSORS,
        torch_state.OBSERVERS,
        _AMBIENT,
        torch.is_grad_enabled,
    )
)
