"""Find the plan for a call, tracing it if this signature is new."""

import math
import warnings
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch

from torch_pallas import environment
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.keys.signature import Signature, caller, signature_of
from torch_pallas.bridge.plan import Mask, Plan
from torch_pallas.bridge.simulation import SIMULATION
from torch_pallas.bridge.traces import new_values
from torch_pallas.bridge.tuning import automatic
from torch_pallas.bridge.tuning.running import differentiated
from torch_pallas.caches.memory import Memo, on_clear
from torch_pallas.errors import KernelWarning
from torch_pallas.ir import validate

CAPACITY = math.ceil(environment.positive("TORCH_PALLAS_PLANS", 256))
_CHANGES_BEFORE_WARNING = 8
_PLANS: Memo[Plan] = Memo(CAPACITY)


@dataclass
class _History:
    """For each static argument, how many consecutive retraces it has changed in."""

    last: dict[str, Hashable] = field(default_factory=dict)
    shapes: Hashable = None
    changes: dict[str, int] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)


_HISTORIES: weakref.WeakKeyDictionary[Definition, _History] = weakref.WeakKeyDictionary()
on_clear(_HISTORIES.clear)


def plan_for(definition: Definition, tree: trees.Tree, tensors: Sequence[torch.Tensor]) -> Plan:
    signature = signature_of(definition, tree, tensors, SIMULATION.target)
    return plan_of(signature, tensors, differentiated(signature, tensors))


def plan_of(signature: Signature, tensors: Sequence[torch.Tensor] = (), wanted: Mask = ()) -> Plan:
    """Tuning reads the integers among `tensors`, where they are given, and counts the gradients of `wanted`."""
    if SIMULATION.lowering_for and signature.device.type == "xla":
        signature = replace(signature, recorded_for=SIMULATION.lowering_for)
    signature = automatic.completed(signature, tensors, wanted)
    return _PLANS.get(signature, lambda: _new_plan(signature))


def _new_plan(signature: Signature) -> Plan:
    plan = Plan.traced_for(signature)
    new_values.check_results(signature, plan.traced)
    with plan.tracing():
        validate.check_index_maps(plan.program)
        validate.warn_of_unwritten_blocks(plan.program)
    _warn_of_changing_statics(signature)
    return plan


def _warn_of_changing_statics(signature: Signature) -> None:
    history = _HISTORIES.setdefault(signature.definition, _History())
    statics = {
        path: node.context
        for name, (tree, _) in signature.arguments.items()
        for path, node in trees.walk(tree, name)
        if node.kind == "static"
    }
    if signature.specs == history.shapes:
        history.changes = {
            p: history.changes.get(p, 0) + 1 for p, v in statics.items() if history.last.get(p, v) != v
        }
    history.last, history.shapes = dict(statics), signature.specs
    if signature.version == _CHANGES_BEFORE_WARNING and "" not in history.warned:
        history.warned.add("")
        warnings.warn(
            f"{caller()}: {signature.definition.name} reads `{signature.definition.watch.changed}`, which keeps "
            "changing, and each new value compiles the kernel again. Pass it as a tensor instead.",
            KernelWarning,
            stacklevel=2,
        )
    for path, count in history.changes.items():
        if count >= _CHANGES_BEFORE_WARNING and path not in history.warned:
            history.warned.add(path)
            warnings.warn(
                f"{caller()}: the static argument `{path}` of {signature.definition.name} keeps changing, and "
                "each new value compiles the kernel again. Pass it as a tensor instead.",
                KernelWarning,
                stacklevel=2,
            )
