"""Cut a repaired program into steps, by what runs each: a launch, the host, torch or JAX."""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_pallas._private.jaxprs import variables
from torch_pallas._private.types import Equation, OpenJaxpr, Var
from torch_pallas.backends.host import control
from torch_pallas.backends.host.launches import LAUNCH
from torch_pallas.backends.host.torch_ops import (
    Function,
    has_torch_types,
    is_reshape,
    may_be_view,
    torch_function,
)
from torch_pallas.ir.effects import needed
from torch_pallas.ir.regions import nested

_SMALL = 4096  # elements: one tile of one program
_ONE_PASS = ("broadcast_in_dim", "concatenate", "pad", "reduce_sum")  # as fast in torch, on a CPU
_PICKING = ("gather", "slice", "dynamic_slice")
_MANY_LAUNCHES = ("gather", "scatter-add", "scatter_add", "dynamic_update_slice")  # as torch does them


class Kind(enum.Enum):
    LAUNCH = enum.auto()
    CONTROL = enum.auto()  # a loop or a branch around launches
    TORCH = enum.auto()
    SMALL = enum.auto()  # equations on small arrays that torch lacks
    JAX = enum.auto()  # other equations that torch lacks


@dataclass(frozen=True)
class Segment:
    kind: Kind
    eqns: Sequence[Equation]
    inputs: Sequence[Any]  # variables and literals
    outputs: Sequence[Var]
    in_torch: Function | None = None


def steps_of(body: OpenJaxpr, device: torch.device, *, prefer_jax: bool = False) -> Iterator[Segment]:
    """With `prefer_jax`, which suits a CPU, XLA fuses all the arithmetic between two launches."""
    steps = [_alone(eqn, device) for eqn in needed(body.eqns, body.outvars, lambda eqn: bool(eqn.effects))]
    if prefer_jax:
        runs = itertools.groupby(steps, lambda step: step.kind in (Kind.LAUNCH, Kind.CONTROL))
        steps = [step for launching, run in runs for step in (run if launching else _gathered(list(run)))]
    last_read, done = last_reads(steps, body), 0
    for span in _spans(steps):
        yield from steps[done : span.start]
        done = span.stop
        yield _joined(steps[span], {var for var, at in last_read.items() if at >= done})
    yield from steps[done:]


def last_reads(steps: Sequence[Segment], body: OpenJaxpr) -> dict[Var, int]:
    """The number of the last step that reads each variable. The results are read after all steps."""
    readers = enumerate([*(step.inputs for step in steps), body.outvars])
    return {var: at for at, atoms in readers for var in variables(atoms)}


def _alone(eqn: Equation, device: torch.device) -> Segment:
    small = has_torch_types(eqn) and _is_small(eqn)
    function = None if small and eqn.primitive.name in _MANY_LAUNCHES else torch_function(eqn, device)
    if eqn.primitive is LAUNCH:
        kind = Kind.LAUNCH
    elif function is not None:
        kind = Kind.TORCH
    elif any(inner.primitive is LAUNCH for inner in nested(eqn)):
        kind = Kind.CONTROL if has_torch_types(eqn) and control.runs_on_host(eqn) else Kind.JAX
    else:
        kind = Kind.SMALL if small else Kind.JAX
    return Segment(kind, [eqn], eqn.invars, eqn.outvars, function)


def _gathered(steps: Sequence[Segment]) -> list[Segment]:
    """Put the steps for JAX next to each other. Views stay with torch, so that a large cache is not copied."""
    wanted, in_jax = set[Var](), set[int]()
    for at, step in reversed(list(enumerate(steps))):
        eqn = step.eqns[0]
        is_move = step.kind is Kind.TORCH and (may_be_view(eqn) or eqn.primitive.name in _ONE_PASS)
        if not is_move or not wanted.isdisjoint(step.outputs):
            in_jax.add(at)
            wanted.update(variables(step.inputs))
    made, groups = set[Var](), [list[Segment]() for _ in range(3)]  # before, in and after JAX
    for at, step in enumerate(steps):
        is_early = made.isdisjoint(variables(step.inputs))
        if at in in_jax and not (is_early and step.kind is Kind.TORCH and is_reshape(step.eqns[0])):
            groups[1].append(replace(step, kind=Kind.JAX))
        else:
            groups[0 if is_early else 2].append(step)
        if not groups[0] or groups[0][-1] is not step:
            made.update(step.outputs)
    return [step for group in groups for step in group]


def _is_small(eqn: Equation) -> bool:
    atoms = [var for inner in (eqn, *nested(eqn)) for var in inner.outvars]
    if eqn.primitive.name not in _PICKING:
        atoms += eqn.invars
    return not eqn.effects and all(math.prod(getattr(a.aval, "shape", ())) <= _SMALL for a in atoms)


def _spans(steps: Sequence[Segment]) -> Iterator[slice]:
    """The runs of steps that become one. Each reaches from an equation that torch lacks to another."""
    lacking = lambda at: steps[at].kind in (Kind.SMALL, Kind.JAX)
    launching = lambda at: steps[at].kind in (Kind.LAUNCH, Kind.CONTROL)
    small = lambda at: _is_small(steps[at].eqns[0])
    for _, group in itertools.groupby(range(len(steps)), launching):
        between = list(group)
        needs_jax = any(steps[at].kind is Kind.JAX for at in between)
        for run in [between] if needs_jax else (list(run) for _, run in itertools.groupby(between, small)):
            if unsupported := list(filter(lacking, run)):
                yield slice(unsupported[0], unsupported[-1] + 1)


def _joined(steps: Sequence[Segment], wanted: set[Var]) -> Segment:
    made = dict.fromkeys(var for step in steps for var in step.outputs)
    taken = dict.fromkeys(var for step in steps for var in variables(step.inputs) if var not in made)
    kind = Kind.JAX if any(step.kind is Kind.JAX for step in steps) else Kind.SMALL
    return Segment(
        kind, [step.eqns[0] for step in steps], list(taken), [var for var in made if var in wanted]
    )
