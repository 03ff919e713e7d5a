"""Cut a repaired program into steps, and work out whose memory each step may take over."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_pallas._private import jaxprs
from torch_pallas._private.jaxprs import Equation, Jaxpr, Var
from torch_pallas.backends.dtypes import TO_TORCH
from torch_pallas.backends.gpu.kernel import LAUNCH
from torch_pallas.backends.gpu.torch_ops import VIEWS, Function, fills, torch_function


@dataclass(frozen=True)
class Step:
    """A launch, a scan around launches, an operation that torch does, or a run of equations that are left to JAX."""

    eqns: Sequence[Equation]
    inputs: Sequence[Any]  # variables and literals
    outputs: Sequence[Var]
    in_torch: Function | None = None

    @property
    def is_launch(self) -> bool:
        return self.eqns[0].primitive is LAUNCH

    @property
    def is_loop(self) -> bool:
        return _loops_over_launches(self.eqns[0])


def _loops_over_launches(eqn: Equation) -> bool:
    """A scan has a known length, so the host can run it without waiting for the card."""
    inner = (
        jaxprs.equations(eqn.params["jaxpr"]) if eqn.primitive.name == "scan" and eqn.params["length"] else ()
    )
    shared = all(getattr(atom.aval, "dtype", None) in TO_TORCH for atom in eqn.invars)
    return shared and any(nested.primitive is LAUNCH for nested in inner)


def variables(atoms: Sequence[Any]) -> list[Var]:
    return [atom for atom in atoms if not jaxprs.is_literal(atom)]


def steps_of(body: Jaxpr, device: torch.device) -> Iterator[Step]:
    """Between two launches, JAX gets everything from the first equation that torch lacks to the last."""
    done, live = 0, _live(body)
    for launches, group in itertools.groupby(
        live, lambda eqn: eqn.primitive is LAUNCH or _loops_over_launches(eqn)
    ):
        eqns = list(group)
        functions = [torch_function(eqn, device) for eqn in eqns]
        lacking = [n for n, function in enumerate(functions) if function is None and not launches]
        for n, (eqn, function) in enumerate(zip(eqns, functions)):
            if not lacking or not lacking[0] <= n <= lacking[-1]:
                yield Step([eqn], eqn.invars, eqn.outvars, function)
            elif n == lacking[0]:
                later = [atom for after in live[done + lacking[-1] + 1 :] for atom in after.invars]
                yield _for_jax(eqns[n : lacking[-1] + 1], set(variables([*later, *body.outvars])))
        done += len(eqns)


def _live(body: Jaxpr) -> list[Equation]:
    wanted, kept = set(variables(body.outvars)), []
    for eqn in reversed(body.eqns):
        if eqn.effects or not wanted.isdisjoint(eqn.outvars):
            wanted.update(variables(eqn.invars))
            kept.append(eqn)
    return kept[::-1]


def _for_jax(eqns: Sequence[Equation], wanted: set[Var]) -> Step:
    made = dict.fromkeys(var for eqn in eqns for var in eqn.outvars)
    taken = dict.fromkeys(var for eqn in eqns for var in variables(eqn.invars) if var not in made)
    return Step(eqns, list(taken), [var for var in made if var in wanted])


class Ownership:
    """Follows views back to the value whose memory they may share."""

    def __init__(self, body: Jaxpr, steps: Sequence[Step], donated: Sequence[int]) -> None:
        self._roots: dict[Var, Var | None] = {}  # None for memory that outlives the call
        self._roots.update(dict.fromkeys([*body.invars, *body.constvars]))
        self._donors: dict[Var, int | None] = {body.invars[position]: position for position in donated}
        self._roots.update({var: var for var in self._donors})
        for step in steps:
            eqn = step.eqns[0]
            is_view = step.in_torch is not None and eqn.primitive.name in VIEWS and not fills(eqn)
            self._roots.update({var: self._root(step.inputs[0]) if is_view else var for var in step.outputs})
        readers = enumerate([*(step.inputs for step in steps), body.outvars])
        self._last_use = {self._root(atom): at for at, atoms in readers for atom in atoms}
        for at, step in enumerate(steps):
            starts = step.eqns[0].params["kernel"].starts if step.is_launch else ()
            for var, start in zip(step.outputs, starts):
                if start is not None and self.may_overwrite(at, step)[start]:
                    self._donors[var] = self._donors.get(self._root(step.inputs[start]))

    def _root(self, atom: Any) -> Var | None:
        return None if jaxprs.is_literal(atom) else self._roots[atom]

    def may_overwrite(self, at: int, step: Step) -> list[bool]:
        """For each input of step number `at`, whether nothing else needs its memory from there on."""
        roots = [self._root(atom) for atom in step.inputs]
        return [root is not None and self._last_use[root] == at and roots.count(root) == 1 for root in roots]

    def results(self, outvars: Sequence[Any], donated: Sequence[int]) -> Iterator[tuple[bool, int | None]]:
        """For each result, whether its memory is its own, and the donated input whose memory that may be."""
        roots = [self._root(atom) for atom in outvars]
        for position, root in enumerate(roots):
            donor = self._donors.get(root)
            rightful = donor is None or donated.index(donor) == position
            yield root is not None and root not in roots[:position] and rightful, donor
