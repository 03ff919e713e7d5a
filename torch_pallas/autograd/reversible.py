"""Turn a program into a function that JAX's reverse mode can go through."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.tree_util import Partial

from torch_pallas._private import jaxprs
from torch_pallas._private.jaxprs import Equation, Jaxpr
from torch_pallas.autograd.common import Arrays, Flags, holds, is_inexact, like, merge, pick, zeros
from torch_pallas.autograd.custom import with_rule
from torch_pallas.autograd.derived import derive
from torch_pallas.autograd.reference import fallback_note, reference_rule
from torch_pallas.autograd.whiles import reversible_while
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.read import read
from torch_pallas.ir.record import Rewrite


@dataclass
class Reversible:
    """Evaluates jaxprs with a reverse rule on each kernel, and lists those that got the reference gradient."""

    reference: bool = False  # give every kernel the reference gradient, whatever rule the user put around it
    notes: list[Rewrite] = field(default_factory=list)

    def __call__(self, jaxpr: Jaxpr, args: Arrays) -> list[Any]:
        return evaluate(jaxpr, args, self._rules)

    @functools.cached_property
    def _rules(self) -> Rules:
        return {
            "pallas_call": self._kernel,
            "custom_vjp_call": self._custom_vjp,
            "custom_jvp_call": self._custom_jvp,
            "while": lambda eqn, *args: reversible_while(eqn, args, self._rules),
        }

    def _kernel(self, eqn: Equation, *args: Any) -> list[Any]:
        call = read(eqn)

        def forward(args: Arrays, moving: Flags) -> tuple[Arrays, Partial]:
            if self.reference:
                return reference_rule(call, moving)(args)
            try:
                return derive(call, moving)(args)
            except Exception as error:  # the reference gradient raises in its turn if there is no derivative
                import os

                if os.environ.get("AG_RAISE"):
                    raise
                self.notes.append(fallback_note(call, error))
            return reference_rule(call, moving)(args)

        return with_rule(functools.partial(jaxprs.bind, eqn), forward, args)

    def _custom_vjp(self, eqn: Equation, *args: Any) -> list[Any]:
        if self.reference and holds(eqn.params["call_jaxpr"], "pallas_call"):
            return self(eqn.params["call_jaxpr"], args)
        return jaxprs.bind(eqn, *args)

    def _custom_jvp(self, eqn: Equation, *args: Any) -> list[Any]:
        """JAX cannot transpose a kernel in a tangent rule. The rule is linear, so its VJP is its transpose."""
        if self.reference and holds(eqn.params["call_jaxpr"], "pallas_call"):
            return self(eqn.params["call_jaxpr"], args)
        floating = tuple(is_inexact(var.aval) for var in eqn.outvars)

        def forward(args: Arrays, moving: Flags) -> tuple[Arrays, Partial]:
            rule = _tangent_rule(eqn, moving)

            def linear(*tangents: Any) -> tuple[Arrays, Arrays]:
                results = self(rule, [*args, *tangents])
                return pick(floating, results[len(floating) :]), results[: len(floating)]

            def transpose(pull: Partial, cotangents: Arrays) -> list[Any]:
                pairs = pick(floating, zip(eqn.outvars, cotangents))
                return merge(moving, pull([zeros(var.aval) if c is None else c for var, c in pairs]))

            origin = [zeros(atom.aval) for atom in pick(moving, eqn.invars)]
            _, pull, results = jax.vjp(linear, *origin, has_aux=True)
            return results, Partial(transpose, pull)

        if not holds(_tangent_rule(eqn, tuple(is_inexact(a.aval) for a in eqn.invars)), "pallas_call"):
            return jaxprs.bind(eqn, *args)
        return with_rule(functools.partial(jaxprs.bind, eqn), forward, args)


def _tangent_rule(eqn: Equation, moving: Flags) -> Jaxpr:
    """Trace (*arguments, *tangents of those that move) -> (*results, *their tangents)."""
    avals = [atom.aval for atom in eqn.invars]

    def rule(*values: Any) -> list[Any]:
        args, tangents = values[: len(avals)], list(values[len(avals) :])
        function = lambda *some: jaxprs.bind(eqn, *merge(moving, some, args))
        results, changes = jax.jvp(function, pick(moving, args), tangents)
        return [*results, *changes]

    return jaxprs.trace(rule, [*avals, *map(like, pick(moving, avals))])
