"""Split a linearized program into the forward, the part that is linear in the tangents, and the residuals between."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from torch_pallas._private import derivatives, jaxprs
from torch_pallas._private.jaxprs import variables
from torch_pallas._private.types import Equation, Jaxpr, Var
from torch_pallas.autograd.common import Arrays
from torch_pallas.ir.interpret import evaluate

# The backward recomputes these, so that no residual is only a reshape or a cast of an array that is saved anyway.
_REDONE = {
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type", "copy", "iota"),
    *("pad", "concatenate", "stop_gradient", "random_wrap", "pvary"),
}
_BYTES = {"bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"}  # the narrowest dtypes that torch has


@dataclass(frozen=True)
class Cut:
    """A jaxpr from (*inputs, *tangents) to (*outputs, *their tangents), in two parts."""

    jaxpr: Jaxpr
    inputs: int
    outputs: int
    early: list[Equation]
    late: list[Equation]
    crossing: list[Var]  # the residuals: what `late` uses from `early` or from the inputs

    @staticmethod
    def of(jaxpr: Jaxpr, inputs: int, outputs: int) -> "Cut":
        inner = jaxprs.opened(jaxpr)
        linear, early, late = set(inner.invars[inputs:]), [], []
        for eqn in inner.eqns:
            if linear.isdisjoint(variables(eqn.invars)):
                early.append(eqn)
            else:
                late.append(eqn)
                linear.update(eqn.outvars)
        needed = dict.fromkeys(
            variables([*(a for eqn in late for a in eqn.invars), *inner.outvars[outputs:]])
        )
        returned = set(variables(inner.outvars[:outputs]))
        for eqn in reversed(early):
            made = [var for var in eqn.outvars if var in needed]
            cheap = eqn.primitive.name in _REDONE or not variables(eqn.invars) and not jaxprs.subjaxprs(eqn)
            if cheap and made and returned.isdisjoint(made):
                late.insert(0, eqn)
                linear.update(made)
                needed.update(dict.fromkeys(variables(eqn.invars)))
        crossing = [var for var in needed if var not in linear and var not in set(inner.constvars)]
        return Cut(jaxpr, inputs, outputs, early, late, crossing)

    @property
    def _kept(self) -> list[Any]:
        """The inputs, the outputs and the further residuals."""
        inner = jaxprs.opened(self.jaxpr)
        known = [*inner.invars[: self.inputs], *inner.outvars[: self.outputs]]
        return [*known, *(var for var in self.crossing if all(var is not atom for atom in known))]

    @property
    def saved(self) -> tuple[int, ...]:
        positions = {id(atom): n for n, atom in reversed(list(enumerate(self._kept)))}
        return tuple(positions[id(var)] for var in self.crossing)

    def forward(self, *args: Any) -> list[Any]:
        kept = self._kept
        results = self._run(self.early, zip(kept, args), kept[self.inputs :])
        return [*results[: self.outputs], *map(_as_tensor, results[self.outputs :])]

    def linear(self, saved: Arrays, tangents: Arrays) -> list[Any]:
        inner = jaxprs.opened(self.jaxpr)
        restored = [(var, _from_tensor(value, var.aval)) for var, value in zip(self.crossing, saved)]
        given = [*restored, *zip(inner.invars[self.inputs :], tangents)]
        return self._run(self.late, given, inner.outvars[self.outputs :])

    def _run(self, eqns: Sequence[Equation], given: Iterable[tuple[Var, Any]], results: Arrays) -> list[Any]:
        constants = zip(jaxprs.opened(self.jaxpr).constvars, jaxprs.constants(self.jaxpr))
        known = dict([*constants, *given])
        return evaluate(jaxprs.part(known, eqns, results), list(known.values()))


def _as_tensor(value: Any) -> Any:
    """Return `value` in a dtype that torch has."""
    if jaxprs.is_key(value.dtype):
        return jax.random.key_data(value)
    if value.dtype.itemsize == 1 and value.dtype.name not in _BYTES:
        return value.astype(jnp.bfloat16 if jnp.issubdtype(value.dtype, jnp.floating) else jnp.int8)
    return value


def _from_tensor(value: Any, aval: Any) -> Any:
    if value.dtype == aval.dtype:
        return value
    if jaxprs.is_key(aval.dtype):
        return jax.random.wrap_key_data(value, impl=derivatives.key_implementation(aval))
    return value.astype(aval.dtype)
