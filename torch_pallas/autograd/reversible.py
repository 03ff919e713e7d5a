"""Evaluate a program with a VJP rule attached to each kernel, so that JAX's reverse mode can differentiate it."""

import functools
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax
from jax.tree_util import Partial

from torch_pallas._private import derivatives, jaxprs
from torch_pallas._private.types import Equation, Jaxpr
from torch_pallas.autograd.common import Arrays, Flags, holds, is_inexact, like, merge, pick, reason, zeros
from torch_pallas.autograd.custom import with_rule
from torch_pallas.autograd.derived import Form, Underivable, derive
from torch_pallas.autograd.reference import fallback_note, reference_rule
from torch_pallas.autograd.whiles import reversible_while
from torch_pallas.errors import KernelError
from torch_pallas.ir import memory_constraints
from torch_pallas.ir.emit import emit
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.operands import with_zeroed_outputs
from torch_pallas.ir.program import Program
from torch_pallas.ir.read import read
from torch_pallas.ir.record import Rewrite
from torch_pallas.ir.regions import callee
from torch_pallas.layouts.clearing import unfilled_outputs
from torch_pallas.layouts.meshes import NoGrid, as_pallas_calls, has_outer_refs


def _all_gather(eqn: Equation, x: Any) -> Any:
    params = eqn.params
    return lax.all_gather(x, params["axis_name"], axis=params["all_gather_dimension"], tiled=params["tiled"])


# A `shard_map` is rebuilt without its check of variance, and its transpose then does the sums that these imply.
_UNCHECKED: Rules = {
    "pvary": lambda eqn, *args: list(args),
    "psum_invariant": lambda eqn, *args: lax.psum(list(args), eqn.params["axes"]),
    "all_gather_invariant": _all_gather,
}


@dataclass
class Reversible:
    """Evaluates jaxprs with those rules. `notes` lists the kernels that fell back to the reference gradient."""

    reference: bool = False  # give every kernel the reference gradient, whatever rule the user put around it
    form: Form = field(default_factory=Form)
    notes: list[Rewrite] = field(default_factory=list)

    def program(self, program: Program, args: Arrays) -> list[Any]:
        if not has_outer_refs(program.jaxpr, under_rules=self.reference):
            return self(program.jaxpr, args)
        return with_rule(program, functools.partial(self._on_cores, program), args)

    def _on_cores(self, program: Program, args: Arrays, moving: Flags) -> tuple[Arrays, Partial]:
        """Run the user's `core_map` kernels forward, and differentiate the equivalent `pallas_call`s."""
        if self.reference:
            return reference_rule(program, moving)(args)
        try:
            calls = as_pallas_calls(program)
        except NoGrid as error:
            return self._by_reference(program, reason(error), args, moving)
        floating = tuple(map(is_inexact, program.out_avals))
        function = lambda *some: pick(floating, self(calls.jaxpr, merge(moving, some, args)))
        _, pullback = jax.vjp(function, *pick(moving, args))
        return program(*args), _for_all(pullback, moving, program.out_avals)

    def __call__(self, jaxpr: Jaxpr, args: Arrays) -> list[Any]:
        return evaluate(jaxpr, args, self._rules)

    @functools.cached_property
    def _rules(self) -> Rules:
        return {
            **_UNCHECKED,
            **memory_constraints.RULES,
            "pallas_call": self._kernel,
            "custom_vjp_call": self._custom_vjp,
            "linear_call": self._custom_vjp,
            "custom_jvp_call": self._custom_jvp,
            "while": lambda eqn, *args: reversible_while(eqn, args, self._rules),
        }

    def _kernel(self, eqn: Equation, *args: Any) -> list[Any]:
        if any(derivatives.varies_across_mesh(var.aval) for var in eqn.outvars):
            eqn = read(eqn).replace().equation  # traced again, for a `shard_map` that no longer checks
        call, alone = read(eqn), functools.partial(jaxprs.bind, eqn)

        if not call.is_derived and (unfilled := unfilled_outputs(call)):
            # The NaNs that stand for unwritten memory would reach the gradients of whatever uses the output.
            cleared = with_zeroed_outputs(call, unfilled)
            return self(jaxprs.trace(lambda *args: emit(cleared, args), [a.aval for a in eqn.invars]), args)

        def forward(args: Arrays, moving: Flags) -> tuple[Arrays, Partial]:
            if not any(var.aval.size for var in eqn.outvars):
                return alone(*args), Partial(lambda _: [None] * len(moving))
            why = ""
            try:
                if not self.reference:
                    return derive(call, moving, self.form)(args)
            except (Underivable, KernelError) as error:  # with no derivative at all, the reference says so
                why = reason(error)
            program = Program.trace(alone, [atom.aval for atom in eqn.invars], call.name)
            return self._by_reference(program.replace(location=call.location), why, args, moving)

        return with_rule(alone, forward, args)

    def _by_reference(
        self, program: Program, why: str, args: Arrays, moving: Flags
    ) -> tuple[Arrays, Partial]:
        if not self.reference:
            self.notes.append(fallback_note(program, why))
        return reference_rule(program, moving)(args)

    def _custom_vjp(self, eqn: Equation, *args: Any) -> list[Any]:
        if self.reference and holds(callee(eqn), "pallas_call"):
            return self(callee(eqn), args)
        return jaxprs.bind(eqn, *args)

    def _custom_jvp(self, eqn: Equation, *args: Any) -> list[Any]:
        """JAX cannot transpose a kernel in a tangent rule. The rule is linear, so its VJP is its transpose."""
        if self.reference and holds(callee(eqn), "pallas_call"):
            return self(callee(eqn), args)
        floating = tuple(is_inexact(var.aval) for var in eqn.outvars)

        def forward(args: Arrays, moving: Flags) -> tuple[Arrays, Partial]:
            rule = _tangent_rule(eqn, moving)

            def linear(*tangents: Any) -> tuple[Arrays, Arrays]:
                results = self(rule, [*args, *tangents])
                return pick(floating, results[len(floating) :]), results[: len(floating)]

            origin = [zeros(atom.aval) for atom in pick(moving, eqn.invars)]
            _, pullback, results = jax.vjp(linear, *origin, has_aux=True)
            return results, _for_all(pullback, moving, [var.aval for var in eqn.outvars])

        if not holds(_tangent_rule(eqn, tuple(is_inexact(a.aval) for a in eqn.invars)), "pallas_call"):
            return jaxprs.bind(eqn, *args)
        return with_rule(functools.partial(jaxprs.bind, eqn), forward, args)


def _for_all(pullback: Any, moving: Flags, results: Arrays) -> Partial:
    """Adapt JAX's pullback to take a cotangent or None for every result, and give one for every argument."""

    def adapted(pullback: Any, cotangents: Arrays) -> list[Any]:
        pairs = pick(map(is_inexact, results), zip(results, cotangents))
        return merge(moving, pullback([zeros(result) if c is None else c for result, c in pairs]))

    return Partial(adapted, pullback)


def _tangent_rule(eqn: Equation, moving: Flags) -> Jaxpr:
    """Trace (*arguments, *tangents of those that move) -> (*results, *their tangents)."""
    avals = [atom.aval for atom in eqn.invars]

    def rule(*values: Any) -> list[Any]:
        args, tangents = values[: len(avals)], list(values[len(avals) :])
        function = lambda *some: jaxprs.bind(eqn, *merge(moving, some, args))
        results, changes = jax.jvp(function, pick(moving, args), tangents)
        return [*results, *changes]

    return jaxprs.trace(rule, [*avals, *map(like, pick(moving, avals))])
