"""Register each kernel as a torch custom op."""

import functools
import threading
from typing import Any

import torch

from torch_pallas._private import torch_state
from torch_pallas.bridge.calls import autocast, differentiable, in_place
from torch_pallas.bridge.graphs import flops, handles, symbolic
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.plan import Plan
from torch_pallas.errors import KernelError

_LOCK = threading.Lock()
# Kernels of one name share an op: the handle says which of them is meant.
_LIBRARIES: dict[str, torch.library.Library] = {}


def register(definition: Definition) -> None:
    namespace, name = definition.op_name.split("::")
    with _LOCK:
        if definition.op_name not in _LIBRARIES:
            if hasattr(getattr(torch.ops, namespace), name):
                raise KernelError(
                    f"There is already a torch op called {definition.op_name}, and it is not a Pallas kernel.",
                    location=definition.location,
                    remedy="Choose another name=.",
                )
            _LIBRARIES[definition.op_name] = _define(namespace, name)
        handles.remember(definition)


def _define(namespace: str, name: str) -> torch.library.Library:
    library, tags = torch.library.Library(namespace, "FRAGMENT"), (torch.Tag.pt2_compliant_tag,)
    # Tags belong to an overload, and only the traced call shows whether the host will wait for the card.
    # torch aborts at exit if two overloads have the same argument names.
    for overload, first, more in (
        ("", "operands", ()),
        (".waiting", "tensors", (torch.Tag.cudagraph_unsafe,)),
    ):
        library.define(f"{name}{overload}(Tensor[] {first}, str handle) -> Tensor[]", tags=(*tags, *more))
        op = getattr(getattr(getattr(torch.ops, namespace), name), overload[1:] or "default")
        library.impl(name + overload, _run, "CompositeExplicitAutograd")
        library.impl(name + overload, functools.partial(_record, op), "Autograd")
        library.impl(name + overload, _transform, torch_state.TRANSFORMS_KEY)
        torch.library.register_fake(f"{namespace}::{name}{overload}", _fake, lib=library)
    library.define(f"{name}.in_place(Tensor(a!)[] written, Tensor[] operands, str handle) -> ()", tags=tags)
    library.impl(f"{name}.in_place", _run_in_place, "CompositeExplicitAutograd")
    torch.library.register_fake(
        f"{namespace}::{name}.in_place", lambda written, operands, handle: None, lib=library
    )
    flops.register(op.overloadpacket, _plan_of)
    return library


@torch_state.opaque_to_dynamo
def _run(operands: list[torch.Tensor], handle: str) -> list[torch.Tensor]:
    if handle == autocast.ECHO:
        return [operand.clone() for operand in operands]
    return handles.resolve(handle, operands).runner(operands)


def _fake(operands: list[torch.Tensor], handle: str) -> list[torch.Tensor]:
    return symbolic.empty_results(handles.resolve(handle, operands), operands)


@torch_state.opaque_to_dynamo
def _transform(operands: list[torch.Tensor], handle: str) -> list[torch.Tensor]:
    return list(differentiable.apply(handles.resolve(handle, operands), operands))


@torch_state.opaque_to_dynamo
def _record(op: torch_state.Op, operands: list[torch.Tensor], handle: str) -> list[torch.Tensor]:
    if torch_state.is_carrying_tangents():
        return _transform(operands, handle)
    wanted = differentiable.wanted_of(operands)
    if any(wanted):
        recording = differentiable.recording(handles.resolve(handle, operands), wanted)
        if symbolic.is_symbolic(operands):
            recording = differentiable.for_symbolic_sizes(recording, operands)
        return list(recording.apply(operands))
    with torch_state.below_autograd():
        is_on_card = operands and operands[0].device.type == "cuda"
        return (handles.resolve(handle, operands).op if is_on_card else op)(operands, handle)


def _plan_of(*arguments: Any) -> Plan:
    """Return the plan for the arguments of either overload of the op."""
    return handles.resolve(arguments[-1], arguments[0] if len(arguments) == 2 else _in_order(*arguments))


def _in_order(written: list[torch.Tensor], operands: list[torch.Tensor], handle: str) -> list[torch.Tensor]:
    own, rest = dict(zip(handles.known(handle).signature.mutated, written)), iter(operands)
    return [own[i] if i in own else next(rest) for i in range(len(own) + len(operands))]


def _run_in_place(written: list[torch.Tensor], operands: list[torch.Tensor], handle: str) -> None:
    """`written` holds the mutated tensors and then room for the other results. `operands` holds the rest."""
    mutated = handles.known(handle).signature.mutated
    tensors = _in_order(written, operands, handle)
    results = in_place.store(mutated, tensors, handles.resolve(handle, tensors).runner(tensors))
    for room, result in zip(written[len(mutated) :], results):
        in_place.copy(room, result)
