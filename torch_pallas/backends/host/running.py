"""Run a repaired program's steps on torch tensors."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_pallas._private import jaxprs
from torch_pallas._private.types import OpenJaxpr
from torch_pallas.backends.dtypes import TO_TORCH
from torch_pallas.backends.host import control, parts
from torch_pallas.backends.host.card import Card, Tensors
from torch_pallas.backends.host.launches import ALIGNMENT, Launched
from torch_pallas.backends.host.ownership import Ownership
from torch_pallas.backends.host.steps import Kind, Segment, last_reads, steps_of
from torch_pallas.backends.host.torch_ops import Function, may_be_view
from torch_pallas.backends.place import Runner, family_of
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.program import Program
from torch_pallas.ir.regions import Loop


class _Instruction(NamedTuple):
    """A step whose values are slots of one list, which starts with the inputs and the constants."""

    function: Function
    inputs: list[int]
    outputs: list[int]
    dead: list[int]  # what no later step reads


def waits_on_host(repaired: Program) -> bool:
    """Whether the host reads a condition or calls JAX between the launches. A CUDA graph can capture neither."""

    def waits(body: OpenJaxpr) -> bool:
        steps = [
            step for step in steps_of(body, torch.device("meta")) if step.kind in (Kind.CONTROL, Kind.JAX)
        ]
        scans = [
            step.eqns[0]
            for step in steps
            if step.kind is Kind.CONTROL and step.eqns[0].primitive.name == "scan"
        ]
        return len(scans) < len(steps) or any(waits(jaxprs.opened(Loop(eqn).body.jaxpr)) for eqn in scans)

    return waits(jaxprs.opened(parts.inlined(repaired).jaxpr))


def passing_bytes(repaired: Program) -> int:
    """The most memory that values take on their way between steps, beyond the arguments and the results."""
    body = jaxprs.opened(parts.inlined(repaired).jaxpr)
    steps = list(steps_of(body, torch.device("meta"), prefer_jax=True))
    last_read, size = last_reads(steps, body), lambda aval: aval.size * aval.dtype.itemsize
    alive, most = {var: size(var.aval) * (n in repaired.donated) for n, var in enumerate(body.invars)}, 0
    for at, step in enumerate(steps):
        is_view = step.kind is Kind.TORCH and may_be_view(step.eqns[0])
        alive = {var: held for var, held in alive.items() if last_read.get(var, -1) >= at}
        starts = step.eqns[0].params["kernel"].starts if step.kind is Kind.LAUNCH else ()
        passed_on = [step.inputs[start] for start in starts if start is not None]
        passed_on += step.inputs[:1] if is_view else []
        alive |= {var: 0 for var in jaxprs.variables(passed_on) if last_read[var] == at}
        alive |= {var: size(var.aval) for var in step.outputs}
        most = max(most, sum(alive.values()))
    return max(most - sum(map(size, repaired.out_avals)), 0)


def runner(program: Program, card: Card) -> Runner:
    flat = parts.inlined(program).jaxpr
    body = jaxprs.opened(flat)
    steps = list(steps_of(body, card.device, prefer_jax=card.target.family == "cpu"))
    ownership = Ownership(body, steps, program.donated)
    last_read = last_reads(steps, body)

    read = [*(atom for step in steps for atom in step.inputs), *body.outvars]
    literals = {id(atom): atom for atom in read if jaxprs.is_literal(atom)}.values()
    constants = [*zip(body.constvars, jaxprs.constants(flat)), *((atom, atom.val) for atom in literals)]
    made = [var for step in steps for var in step.outputs]
    slots = {id(atom): slot for slot, atom in enumerate([*body.invars, *body.constvars, *literals, *made])}
    kept = card.keep([_tensor(value, atom.aval) for atom, value in constants])
    rest = [*kept, *[None] * len(made)]

    code = []
    for at, step in enumerate(steps):
        touched = jaxprs.variables([*step.inputs, *step.outputs])
        dead = [var for var in touched if last_read.get(var, at) == at]
        places = ([slots[id(atom)] for atom in atoms] for atoms in (step.inputs, step.outputs, dead))
        code.append(_Instruction(_function(program, step, ownership.may_overwrite(at, step), card), *places))
    results = [(slots[id(atom)], *owner) for atom, owner in zip(body.outvars, ownership.results())]

    def run(tensors: Tensors) -> list[torch.Tensor]:
        if kept:
            card.note_use(kept)
        values: list[Any] = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors] + rest
        for function, inputs, outputs, dead in code:
            for slot, value in zip(outputs, function(*[values[slot] for slot in inputs])):
                values[slot] = value
            for slot in dead:
                values[slot] = None
        return [
            _result(values[slot], own, None if donor is None else tensors[donor])
            for slot, own, donor in results
        ]

    guarded = _without_autocast(run, card.device.type) if any(s.kind is Kind.TORCH for s in steps) else run
    return _apart_from_donors(guarded, program.donated) if program.donated else guarded


def _apart_from_donors(run: Runner, donated: Sequence[int]) -> Runner:
    """Copy each input that shares memory with one that a kernel may overwrite as it reads them."""

    def guarded(tensors: Tensors) -> list[torch.Tensor]:
        storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        written = {storages[position] for position in donated}
        shared = [storage in written and position not in donated for position, storage in enumerate(storages)]
        return run([_copy(tensor) if copy else tensor for tensor, copy in zip(tensors, shared)])

    return guarded


def _without_autocast(run: Runner, device_type: str) -> Runner:
    """Autocast would widen some results, and the next kernel would read them as the type that it expects."""

    def guarded(tensors: Tensors) -> list[torch.Tensor]:
        if not torch.is_autocast_enabled(device_type):
            return run(tensors)
        with torch.autocast(device_type, enabled=False):
            return run(tensors)

    return guarded


def _tensor(value: Any, aval: Any) -> torch.Tensor:
    data = np.array(value, aval.dtype, order="C").reshape(-1).view(np.uint8)
    with torch.inference_mode(False):
        return torch.from_numpy(data).view(TO_TORCH[aval.dtype]).reshape(aval.shape)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _addressable(tensor: torch.Tensor) -> torch.Tensor:
    address = tensor.data_ptr()  # which is 0 for the zeros of forward mode, since they have no memory
    plain = address and not address % ALIGNMENT and tensor.is_contiguous() and not tensor.is_neg()
    return tensor if plain else _copy(tensor)


def _result(tensor: torch.Tensor, own: bool, donor: torch.Tensor | None) -> torch.Tensor:
    if donor is not None and own:
        layout = lambda x: (x.data_ptr(), x.shape, x.stride(), x.dtype)
        if layout(tensor) == layout(donor):
            return donor
        own = tensor.untyped_storage().data_ptr() != donor.untyped_storage().data_ptr()
    if not own or not tensor.is_contiguous() or tensor.storage_offset():
        return _copy(tensor)
    # Autograd forbids changing a custom function's result in place if that is a view.
    return tensor.detach()


def _function(program: Program, step: Segment, may_overwrite: Sequence[bool], card: Card) -> Function:
    """The function takes a tensor for each of the step's inputs and returns one for each of its outputs."""
    eqn, in_torch = step.eqns[0], step.in_torch
    if step.kind is Kind.LAUNCH:
        return _launch(eqn.params["kernel"], may_overwrite, card)
    if in_torch is not None:
        return in_torch if eqn.primitive.multiple_results else lambda *tensors: (in_torch(*tensors),)
    what = f"{program.name} has a `{eqn.primitive.name}`"
    location = jaxprs.location_of(eqn) or program.location
    if step.kind is Kind.CONTROL:
        load = lambda jaxpr: runner(parts.of_jaxpr(program, jaxpr), card)
        return control.FUNCTIONS[eqn.primitive.name](eqn, load, card.reader(what, location))
    part = parts.of_step(program, step)
    if step.kind is Kind.SMALL:
        # JAX has the few operations that a kernel cannot, and the card warns when it takes that way.
        with contextlib.suppress(UnsupportedError):
            in_kernel = runner(family_of(card.target).repair(parts.as_kernel(part), card.target), card)
            return lambda *tensors: in_kernel(tensors)
    in_jax = card.through_jax(part, what, location)
    return lambda *tensors: in_jax([_addressable(tensor) for tensor in tensors])


def _launch(kernel: Launched, may_overwrite: Sequence[bool], card: Card) -> Function:
    launch, device = card.launcher(kernel), card.device
    results = [(a.shape, TO_TORCH[a.dtype], start) for a, start in zip(kernel.results, kernel.starts)]
    copied = [start in kernel.starts and not free for start, free in enumerate(may_overwrite)]

    def run(*operands: torch.Tensor) -> list[torch.Tensor]:
        given = [_copy(tensor) if copy else _addressable(tensor) for tensor, copy in zip(operands, copied)]
        made = [
            torch.empty(shape, dtype=dtype, device=device) if n is None else given[n]
            for shape, dtype, n in results
        ]
        launch(given + made)
        return made

    return run
