"""Work out whose memory each step of a program may take over."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch_pallas._private import jaxprs
from torch_pallas._private.types import OpenJaxpr, Var
from torch_pallas.backends.host.steps import Kind, Segment
from torch_pallas.backends.host.torch_ops import may_be_view


class Ownership:
    """Follows views back to the value whose memory they may share."""

    def __init__(self, body: OpenJaxpr, steps: Sequence[Segment], donated: Sequence[int]) -> None:
        self._outvars, self._donated = body.outvars, donated
        self._donors: dict[Var | None, int | None] = {body.invars[position]: position for position in donated}
        # The root is None for memory that outlives the call.
        self._roots: dict[Var, Var | None] = dict.fromkeys([*body.invars, *body.constvars])
        self._roots.update({var: var for var in self._donors if var})
        for step in steps:
            is_view = step.kind is Kind.TORCH and may_be_view(step.eqns[0])
            self._roots.update({var: self._root(step.inputs[0]) if is_view else var for var in step.outputs})
        readers = enumerate([*(step.inputs for step in steps), body.outvars])
        self._last_use = {self._root(atom): at for at, atoms in readers for atom in atoms}
        for at, step in enumerate(steps):
            starts = step.eqns[0].params["kernel"].starts if step.kind is Kind.LAUNCH else ()
            for var, start in zip(step.outputs, starts):
                if start is not None and self.may_overwrite(at, step)[start]:
                    self._donors[var] = self._donors.get(self._root(step.inputs[start]))

    def _root(self, atom: Any) -> Var | None:
        return None if jaxprs.is_literal(atom) else self._roots[atom]

    def may_overwrite(self, at: int, step: Segment) -> list[bool]:
        """For each input of step number `at`, whether nothing else needs its memory from there on."""
        roots = [self._root(atom) for atom in step.inputs]
        return [root is not None and self._last_use[root] == at and roots.count(root) == 1 for root in roots]

    def results(self) -> Iterator[tuple[bool, int | None]]:
        """For each result, whether its memory is its own, and the donated input whose memory that may be."""
        roots = [self._root(atom) for atom in self._outvars]
        for position, root in enumerate(roots):
            donor = self._donors.get(root)
            rightful = donor is None or self._donated.index(donor) == position
            yield root is not None and root not in roots[:position] and rightful, donor
