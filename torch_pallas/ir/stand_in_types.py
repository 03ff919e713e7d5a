"""Emulate a dtype that the target lacks, by replaying a jaxpr with each such value held in supported dtypes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Atom, Aval, Equation, Jaxpr
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call, describe
from torch_pallas.ir.regions import TRANSPARENT, Kind, kind_of, rebuild


class StandIn:
    """How to emulate a dtype. A value may be represented by any pytree of arrays."""

    def __init__(self, target: str) -> None:
        self.target = target

    def replaces(self, dtype: np.dtype) -> bool:
        raise NotImplementedError

    def constant(self, value: np.ndarray) -> Any:
        raise NotImplementedError

    def memory(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[tuple[int, ...], np.dtype]:
        """Return the shape and dtype of the ref that holds such an array."""
        raise NotImplementedError

    def view(self, ref: Any) -> Any:
        """Wrap the ref that stores the representation, so that it is used as a ref of the emulated dtype."""
        return ref

    def compute(self, eqn: Equation, *args: Any) -> list[Any]:
        """Apply an operation that has an operand or a result of the emulated dtype."""
        raise NotImplementedError

    def is_in(self, typed: object) -> bool:
        dtype = getattr(typed, "dtype", None)
        return isinstance(dtype, np.dtype) and self.replaces(dtype)

    def first_use(self, jaxpr: Jaxpr) -> Equation | None:
        return next(filter(self._touches, jaxprs.equations(jaxpr)), None)

    def allocation(self, aval: Aval) -> refs.Allocation:
        if not self.is_in(aval):
            return refs.Allocation(aval)
        shape, dtype = self.memory(aval.shape, aval.dtype)
        return refs.Allocation(aval.update(inner_aval=aval.inner_aval.update(shape=shape, dtype=dtype)))

    def retyped_call(self, call: Call) -> Call:
        """Return the call with its operands and scratch in the storage dtypes. Shapes must not change."""
        body = call.jaxpr
        operands = [
            o.replace(dtype=self.memory(o.shape, o.dtype)[1]) if self.is_in(o) else o for o in call.operands
        ]
        scratch = tuple(self.allocation(var.aval) for var in body.invars[len(operands) :])
        return call.with_operands(operands, scratch=scratch).with_traced(
            lambda *given: self.replay(body, given)
        )

    def refusal(self, eqn: Equation, kind: str) -> UnsupportedError:
        aval = next(atom.aval for atom in (*eqn.invars, *eqn.outvars) if self.is_in(atom.aval))
        return UnsupportedError(
            f"The kernel's {eqn.primitive.name} of {describe(aval)} cannot run on {self.target}: it has no {kind}, and "
            "this operation has no rewrite.",
            location=jaxprs.location_of(eqn),
            remedy="Write it with other operations or types, or compute it outside the kernel's function.",
        )

    def replay(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        return list(map(self._held, evaluate(jaxpr, args, {"*": self._visit}), jaxprs.opened(jaxpr).outvars))

    def viewed(self, given: Sequence[Any], variables: Sequence[Atom]) -> list[Any]:
        return [self.view(ref) if self.is_in(var.aval) else ref for ref, var in zip(given, variables)]

    def _touches(self, eqn: Equation) -> bool:
        return any(self.is_in(atom.aval) for atom in (*eqn.invars, *eqn.outvars))

    def _held(self, x: Any, atom: Atom) -> Any:
        is_constant = self.is_in(atom.aval) and (jaxprs.is_literal(atom) or self.is_in(x))
        return self.constant(np.asarray(x, atom.aval.dtype)) if is_constant else x

    def _visit(self, eqn: Equation, *given: Any) -> Any:
        name, args = eqn.primitive.name, list(map(self._held, given, eqn.invars))
        is_inside = any(self.first_use(inner) for inner in jaxprs.subjaxprs(eqn))
        if not self._touches(eqn) and not is_inside:
            return bind(eqn, *args)
        if name == "run_scoped":
            allocated = refs.allocated_by(eqn)
            body = lambda *scoped: self.replay(eqn.params["jaxpr"], [*args, *self.viewed(scoped, allocated)])
            return refs.run_scoped(eqn, body, [self.allocation(var.aval) for var in allocated])
        if name in TRANSPARENT or (kind_of(eqn) is Kind.WRAPPER and name != "run_state"):
            return rebuild(eqn, args, self.replay)
        return self.compute(eqn, *args)


def bind(eqn: Equation, *args: Any, **changed: Any) -> list[Any]:
    has_views = any(isinstance(arg, refs.View) for arg in args)
    return refs.bind_on_views(eqn, args) if has_views else jaxprs.bind(eqn, *args, **changed)


def retyped(eqn: Equation, types: dict[np.dtype, np.dtype]) -> dict[str, Any]:
    """Return the parameters that name one of `types`, each with its replacement."""
    return {key: types[x] for key, x in eqn.params.items() if isinstance(x, np.dtype) and x in types}
