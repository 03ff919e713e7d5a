"""The string that tells a kernel's custom op which program to run.

It is JSON and describes the call in full, so it means the same in another process. Exported programs
store it, and torch's own caches hash it. docs/export.md gives the format.
"""

import hashlib
import json
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import torch

from torch_pallas._private import jax_config, symbols
from torch_pallas.bridge.graphs import encoding
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.keys.signature import Signature, Spec, caller, signature_of
from torch_pallas.bridge.keys.source_hash import source_hash
from torch_pallas.bridge.plan import Mask, Plan
from torch_pallas.bridge.planning import plan_of
from torch_pallas.bridge.simulation import SIMULATION
from torch_pallas.errors import KernelError, KernelWarning
from torch_pallas.targets import CPU, find_target

FORMAT = 2
_DEFINITIONS: dict[str, list[weakref.ref[Definition]]] = {}
_KNOWN: weakref.WeakValueDictionary[str, Plan] = weakref.WeakValueDictionary()
# Compiled and exported graphs hold only the string, so their plans are kept here.
_CAPTURED: dict[str, Plan] = {}


def remember(definition: Definition) -> None:
    living = [ref for ref in _DEFINITIONS.get(definition.op_name, ()) if ref() is not None]
    _DEFINITIONS[definition.op_name] = [weakref.ref(definition), *living]


def handle_of(plan: Plan, wanted: Mask = (), *, captured: bool = False) -> str:
    """Return the plan's handle. With `wanted` it also covers the backward, which torch caches with the forward."""
    handle = plan.part(("handle", wanted), lambda: json.dumps(_describe(plan, wanted), separators=(",", ":")))
    (_CAPTURED if captured else _KNOWN)[handle] = plan
    if captured and torch.compiler.is_exporting() and '["lost",' in handle:
        warnings.warn(
            f"{caller()}: a static argument of {plan.signature.definition.name} cannot be stored, so the exported "
            "program will run only in this process. Use numbers, strings, frozen dataclasses or "
            "module-level functions.",
            KernelWarning,
            stacklevel=2,
        )
    return handle


def _describe(plan: Plan, wanted: Mask) -> dict[str, Any]:
    signature, root = plan.signature, plan.root
    definition = signature.definition
    hashed = [plan]
    if any(wanted):
        used = tuple(spec.dtype.is_floating_point or spec.dtype.is_complex for spec in plan.outputs)
        hashed += [plan.derived("forward", wanted), plan.derived("backward", wanted, used)]
    simulated = signature.device.type in ("cpu", "meta") and signature.target != CPU
    settings = signature.settings.by_name
    precision = settings[jax_config.MATMUL_PRECISION]
    portable = root if signature.target == CPU else _portable(signature)
    return {
        "format": FORMAT,
        "kernel": definition.op_name,
        "arguments": encoding.encode_tree(signature.tree, []),
        "example": [[str(spec.dtype).removeprefix("torch."), *spec.shape] for spec in signature.specs],
        "settings": [signature.settings.x64, precision and str(precision)],
        "random": {name: settings[name] for name in jax_config.RANDOM_NUMBERS if name in settings},
        "jax": jax.__version__,
        "trace": portable.fingerprint.digest,
        "source": root.part("source", lambda: source_hash(definition.function)),
        "simulate": signature.target.name if simulated else None,
        "steps": plan.steps,
        **({"tuned": [signature.target.name, *signature.tuned]} if signature.tuned else {}),
        "salt": [
            *map(_salt, hashed),
            root.part("rule", lambda: source_hash(definition.rule)),
            definition.fallback,
            repr({name: value for name, value in definition.options.items() if not callable(value)}),
            hashlib.sha256(repr(signature.settings).encode()).hexdigest()[:16],
        ],
    }


def _portable(signature: Signature) -> Plan:
    """The same call traced for the CPU, so that a program exported on one device can be checked on another."""
    return plan_of(replace(signature, device=torch.device("cpu"), target=CPU))


def _salt(plan: Plan) -> str:
    try:
        return f"{plan.fingerprint.unique} {jax_config.of_equations(plan.program.jaxpr)}"
    except KernelError:
        # It is raised again when this plan runs.
        return "none"


def known(handle: str) -> Plan:
    """Return the plan of a handle that `torch.compile` made in this process."""
    return _CAPTURED[handle]


def resolve(handle: str, tensors: Sequence[torch.Tensor]) -> Plan:
    """Return the plan that `handle` stands for, on these tensors."""
    plan = _CAPTURED.get(handle) or _KNOWN.get(handle)
    if plan is None:
        plan = _CAPTURED[handle] = _find(json.loads(handle), tensors)
    if not plan.follows_operands:
        return plan
    # A graph may be run with other shapes, and an exported one also on another device or under simulation.
    signature = plan.signature
    own = tensors[: len(signature.specs)]
    is_simulated = signature.device.type == "cpu" and signature.target != CPU
    # A backward follows its forward, wherever it is called.
    ambient = None if plan.is_pullback else SIMULATION.target
    simulated = signature.target if is_simulated else ambient
    actual = [(tuple(map(symbols.hint_of, tensor.shape)), tensor.dtype) for tensor in own]
    is_same = actual == list(signature.specs) and all(tensor.device == signature.device for tensor in own)
    if is_same and simulated in (None, signature.target):
        return plan
    # Blocks that were tuned for one shape may drop the tail of another, so they are chosen again.
    # A static may have changed since, and the new trace must not be kept under its old key.
    tree = signature.callers_tree if plan.is_pullback else trees.refreshed(signature.callers_tree)
    wanted = replace(signature_of(signature.definition, tree, own, simulated), settings=signature.settings)
    if signature.is_outdated and plan_of(replace(signature, version=-1)).fingerprint != plan.root.fingerprint:
        # That version runs if it was traced, and is otherwise refused.
        wanted = replace(wanted, version=signature.version)
    # A forward and its backward name the same gradients, and so get the same blocks.
    gradients = next((step[1] for step in plan.steps[:1] if step[0] in ("forward", "backward")), ())
    return plan_of(wanted, own, gradients).following(plan.steps)


def _find(stored: dict[str, Any], tensors: Sequence[torch.Tensor]) -> Plan:
    name = stored["kernel"]
    if stored["format"] > FORMAT:
        raise KernelError(
            f"This program's call of {name} has format {stored['format']}, and this torch_pallas reads up to {FORMAT}.",
            remedy="Upgrade torch_pallas.",
        )
    try:
        tree = encoding.decode_tree(stored["arguments"])
    except encoding.NotStored as error:
        raise KernelError(
            f"This program calls {name} with the static argument {error.args[0]}, which this process cannot find.",
            remedy="Import the module that defines it. A lambda or a local object cannot be stored.",
        ) from None
    specs = tuple(Spec(tuple(shape), getattr(torch, dtype)) for dtype, *shape in stored["example"])
    definitions = [alive for ref in _DEFINITIONS.get(name, ()) if (alive := ref()) is not None]
    if stored["format"] == 1:
        definitions = [replace(each, is_from_format_1=True) if each.mutates else each for each in definitions]
    kept = dict(zip((jax_config.X64, jax_config.MATMUL_PRECISION), stored["settings"]))
    settings = jax_config.current().updated(kept | stored.get("random", {}))
    tuned_for, *tuned = stored.get("tuned", [None])
    for definition in sorted(definitions, key=lambda alive: source_hash(alive.function) != stored["source"]):
        example = Signature(definition, tree, specs, torch.device("cpu"), CPU, settings, tuple(tuned))
        if _is_unchanged(example, stored):
            place = signature_of(
                definition, tree, tensors, stored["simulate"] and find_target(stored["simulate"])
            )
            steps = [tuple(tuple(p) if isinstance(p, list) else p for p in step) for step in stored["steps"]]
            if tuned and not steps and place.target.name != tuned_for:
                example = replace(example, tree=example.callers_tree, tuned=())
            return plan_of(replace(example, device=place.device, target=place.target)).following(steps)
    raise KernelError(
        f"The kernel {name} has changed since this program was exported."
        if definitions
        else f"The kernel {name} is not defined.",
        location=definitions[0].location if definitions else None,
        remedy="Import the version that it was exported with, or export the program again.",
    )


def _is_unchanged(example: Signature, stored: dict[str, Any]) -> bool:
    if example.definition.is_ours:
        return True  # these keep their meaning from release to release, and not their code
    if stored["jax"] != jax.__version__:
        return bool(source_hash(example.definition.function) == stored["source"])
    try:
        return bool(plan_of(example).fingerprint.digest == stored["trace"])
    except KernelError:
        return False
