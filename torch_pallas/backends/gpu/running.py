"""Run a repaired program's steps on torch tensors."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from torch_pallas._private import jaxprs
from torch_pallas._private.jaxprs import Equation
from torch_pallas.backends.dtypes import TO_TORCH
from torch_pallas.backends.gpu.kernel import Kernel
from torch_pallas.backends.gpu.steps import Ownership, Step, steps_of, variables
from torch_pallas.backends.gpu.torch_ops import Function
from torch_pallas.backends.gpu.ttir.text import ALIGNMENT
from torch_pallas.backends.place import Runner
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.program import Program

Tensors = Sequence[torch.Tensor]


class Card(Protocol):
    """The part that needs a GPU. Its functions get contiguous, aligned tensors."""

    device: torch.device

    def launcher(self, kernel: Kernel) -> Callable[[Tensors], None]:
        """The function takes a tensor for each operand and each result of `kernel`."""

    def through_jax(self, program: Program) -> Runner:
        """The function leaves its tensors as they are, and returns fresh ones."""


def runner(program: Program, card: Card) -> Runner:
    flat = program.retrace(lambda *args: evaluate(program.jaxpr, args, {"*": lambda *_: NotImplemented}))
    jaxpr, body = flat.jaxpr, jaxprs.opened(flat.jaxpr)
    steps = list(steps_of(body, card.device))
    ownership = Ownership(body, steps, program.donated)
    # Each value has a slot in a list that starts with the inputs. Constants are in theirs from the start.
    slots = {id(var): slot for slot, var in enumerate([*body.invars, *body.constvars])}
    rest: list[Any] = [
        _constant(c, var.aval, card.device) for var, c in zip(body.constvars, jaxprs.constants(jaxpr))
    ]

    def slot_of(atom: Any) -> int:
        if id(atom) not in slots:
            slots[id(atom)] = len(slots)
            rest.append(_constant(atom.val, atom.aval, card.device) if jaxprs.is_literal(atom) else None)
        return slots[id(atom)]

    readers = enumerate([*(step.inputs for step in steps), body.outvars])
    last_use, code = {var: at for at, atoms in readers for var in variables(atoms)}, []
    for at, step in enumerate(steps):
        if step.is_launch:
            function = _launch(step.eqns[0].params["kernel"], ownership.may_overwrite(at, step), card)
        elif step.is_loop:
            function = _loop(program, step.eqns[0], card)
        else:
            function = step.in_torch or _in_jax(program, step, card)
        single = step.in_torch is not None and not step.eqns[0].primitive.multiple_results
        dead = [
            slot_of(var) for var in variables([*step.inputs, *step.outputs]) if last_use.get(var, at) == at
        ]
        code.append((function, [*map(slot_of, step.inputs)], [*map(slot_of, step.outputs)], single, dead))
    results = list(zip(map(slot_of, body.outvars), ownership.results(body.outvars, program.donated)))

    def run(tensors: Tensors) -> list[torch.Tensor]:
        values = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors] + rest
        for function, inputs, outputs, single, dead in code:
            computed = function(*[values[slot] for slot in inputs])
            for slot, value in zip(outputs, (computed,) if single else computed):
                values[slot] = value
            for slot in dead:
                values[slot] = None
        return [
            _result(values[slot], own, None if donor is None else tensors[donor])
            for slot, (own, donor) in results
        ]

    return run


def _constant(value: Any, aval: Any, device: torch.device) -> torch.Tensor:
    data = np.array(value, aval.dtype).reshape(-1).view(np.uint8)
    with torch.inference_mode(False):
        return torch.from_numpy(data).view(TO_TORCH[aval.dtype]).reshape(aval.shape).to(device)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _addressable(tensor: torch.Tensor) -> torch.Tensor:
    plain = tensor.is_contiguous() and not tensor.data_ptr() % ALIGNMENT and not tensor.is_neg()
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


def _launch(kernel: Kernel, may_overwrite: Sequence[bool], card: Card) -> Function:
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


def _loop(program: Program, scan: Equation, card: Card) -> Function:
    (fixed, carried), body, turns = (
        jaxprs.scan_counts(scan),
        scan.params["jaxpr"],
        range(scan.params["length"]),
    )
    avals, order = [var.aval for var in jaxprs.opened(body).invars], -1 if scan.params["reverse"] else 1
    turn = runner(program.retrace(lambda *args: evaluate(body, args), avals).replace(donated=()), card)

    def run(*args: torch.Tensor) -> list[torch.Tensor]:
        state, rows = list(args[fixed : fixed + carried]), []
        for row in turns[::order]:
            results = turn([*args[:fixed], *state, *(xs[row] for xs in args[fixed + carried :])])
            state = results[:carried]
            rows.append(results[carried:])
        return [*state, *(torch.stack(ys) for ys in zip(*rows[::order]))]

    return run


def _in_jax(program: Program, step: Step, card: Card) -> Function:
    def compute(*args: Any) -> list[Any]:
        env = dict(zip(step.inputs, args))
        for eqn in step.eqns:
            with jaxprs.as_equation(eqn):
                operands = [atom.val if jaxprs.is_literal(atom) else env[atom] for atom in eqn.invars]
                env.update(zip(eqn.outvars, jaxprs.bind(eqn, *operands)))
        return [env[var] for var in step.outputs]

    function = card.through_jax(
        program.retrace(compute, [var.aval for var in step.inputs]).replace(donated=())
    )
    return lambda *tensors: function([_addressable(tensor) for tensor in tensors])
