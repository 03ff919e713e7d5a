"""What a body would cost if several steps of the grid ran at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax import tree_util

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation

Axes = frozenset[int]
_NONE: Axes = frozenset()


@dataclass
class Survey:
    """Each value is labelled with the grid axes along which it may differ."""

    everything: Axes
    steering: set[int] = field(default_factory=set)  # axes that decide a branch, a loop or where a store goes
    elements: dict[Axes, int] = field(default_factory=dict)  # of the largest value with each label

    def note(self, axes: Axes, shape: Sequence[int]) -> None:
        self.elements[axes] = max(self.elements.get(axes, 0), math.prod(shape))

    def walk(self, eqns: Sequence[Equation], env: dict[Any, Axes], results: Sequence[Any] = ()) -> list[Axes]:
        """Return the labels of `results`. A ref that `env` lacks is the step's own."""

        def read(atom: Any) -> Axes:
            return _NONE if jaxprs.is_literal(atom) else env.get(atom, self.everything)

        for eqn in eqns:
            if jaxprs.subjaxprs(eqn):
                env.update(zip(eqn.outvars, self._nested(eqn, read)))
                continue
            self.steering.update(*map(read, _addresses(eqn)))
            is_id = eqn.primitive.name == "program_id"
            axes = frozenset({eqn.params["axis"]}) if is_id else _NONE.union(*map(read, eqn.invars))
            for var in eqn.outvars:
                env[var] = self.everything if refs.is_ref(var.aval) else axes
                self.note(axes, getattr(var.aval, "shape", ()))
        return [read(atom) for atom in results]

    def _nested(self, eqn: Equation, read: Any) -> list[Axes]:
        name, found = eqn.primitive.name, [_NONE] * len(eqn.outvars)
        if name == "cond":
            self.steering |= read(eqn.invars[0])
        carried = _carried(eqn)
        while True:
            labels = {n: read(eqn.invars[n]) | found[result] for result, n in enumerate(carried)}
            for inner, operands in jaxprs.bindings(eqn):
                env = {var: read(atom) for var, atom in operands.items()}
                tail = (
                    inner.invars[-len(carried) :] if name == "while" else [inner.invars[n] for n in carried]
                )
                env.update(zip(tail, labels.values()))
                results = self.walk(inner.eqns, env, inner.outvars)
                if name == "while" and inner is jaxprs.opened(eqn.params["cond_jaxpr"]):
                    self.steering |= results[0]
                else:
                    found = [old | new for old, new in zip(found, results)]
            if all(found[result] <= labels[n] for result, n in enumerate(carried)):
                break
        found[: len(carried)] = labels.values()
        for var, axes in zip(eqn.outvars, found):
            self.note(axes, getattr(var.aval, "shape", ()))
        return found


def _carried(eqn: Equation) -> range:
    """The positions of the operands that a loop carries."""
    if eqn.primitive.name == "scan":
        fixed, carried = jaxprs.scan_counts(eqn)
        return range(fixed, fixed + carried)
    count = len(eqn.outvars) if eqn.primitive.name == "while" else 0
    return range(len(eqn.invars) - count, len(eqn.invars))


def _addresses(eqn: Equation) -> list[Any]:
    """The operands that say where something is written."""
    name = eqn.primitive.name
    if name in refs.ACCESSES - refs.READS:
        leaves = tree_util.tree_leaves(refs.decode_access(eqn, eqn.invars).transforms)
        return [leaf for leaf in leaves if hasattr(leaf, "aval")]
    return list(eqn.invars[2:]) if name == "dynamic_update_slice" else []
