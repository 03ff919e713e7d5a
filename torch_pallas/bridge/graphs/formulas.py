"""The shapes of a function's results as formulas in its operands' sizes, found by tracing it on symbols."""

import functools
import logging
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import sympy
import torch
from jax import export

from torch_pallas._private import dimensions, jaxprs, torch_state
from torch_pallas._private.dimensions import Comparison
from torch_pallas._private.interception import Request, intercepted
from torch_pallas._private.symbols import Shapes, Size
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.plan import Plan
from torch_pallas.bridge.traces.leniency import lenient_call

logger = logging.getLogger(__name__)
Pattern = tuple[tuple[str | None, ...], ...]  # for each dimension of each tensor, its symbol

_OPERATIONS: dict[type, Callable[[Size, Size], Size]] = {
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Pow: lambda base, power: functools.reduce(operator.mul, [base] * power),
    dimensions.FLOORDIV: operator.floordiv,
    dimensions.MOD: operator.mod,
    dimensions.MAX: torch.sym_max,
    dimensions.MIN: torch.sym_min,
}
# A kernel often asserts, or reshapes as if, a size is a whole number of blocks.
_MULTIPLES = tuple(2**power for power in range(11))
_MOST_CONDITIONS = 16
# The steps of JAX's symbolic reasoning for each symbol, about a second. Past them its size is specialised.
_MOST_STEPS = 20_000


@dataclass(frozen=True)
class Formulas:
    shapes: list[tuple[sympy.Expr, ...]]
    multiples: Mapping[str, int]  # a size is its symbol times this; any other symbol's size is fixed
    conditions: tuple[Comparison, ...] = ()  # on the symbols, under which the shapes are right

    def shapes_at(self, values: Mapping[str, Size]) -> Shapes:
        return [tuple(evaluate(size, values) for size in shape) for shape in self.shapes]


def evaluate(formula: sympy.Expr, values: Mapping[str, Size]) -> Size:
    """Substitute `values` into a formula. sympy's own `subs` would specialise torch's symbolic sizes."""
    if formula.is_Atom:
        return values[formula.name] if formula.is_Symbol else int(formula)
    return functools.reduce(_OPERATIONS[formula.func], [evaluate(part, values) for part in formula.args])


def holds(condition: Comparison, values: Mapping[str, Size]) -> bool:
    """Evaluate a condition. On torch's symbolic sizes, this adds a guard to the graph."""
    return bool(evaluate(condition.high, values) >= evaluate(condition.low, values))


def formulas_of(plan: Plan, pattern: Pattern) -> Formulas:
    """Return the result shapes, with as many sizes left symbolic as the function's trace allows."""
    specs, expected = plan.signature.specs, [spec.shape for spec in plan.outputs]
    sizes = {
        name: size for names, spec in zip(pattern, specs) for name, size in zip(names, spec.shape) if name
    }
    kept = Formulas([tuple(map(sympy.Integer, shape)) for shape in expected], {})
    for name, size in sizes.items():
        with dimensions.reasoning_within(_MOST_STEPS) as has_steps:
            for multiple in (multiple for multiple in _MULTIPLES if size % multiple == 0 and has_steps()):
                multiples = {**kept.multiples, name: multiple}
                values = {symbol: sizes[symbol] // unit for symbol, unit in multiples.items()}
                followed = _following(plan, pattern, replace(kept, multiples=multiples), values)
                if followed is not None and followed.shapes_at(values) == expected:
                    kept = followed
                    break
    return kept


def _following(plan: Plan, pattern: Pattern, trial: Formulas, values: Mapping[str, int]) -> Formulas | None:
    """Trace on symbols. Decide each comparison, as in `min(rows, 128)`, by `values`, and record it as a condition."""
    for _ in range(_MOST_CONDITIONS):
        try:
            return replace(trial, shapes=_traced_shapes(plan, pattern, trial))
        except _Untraceable as error:
            logger.info("%s does not trace with sizes of %s: %s", plan.program.name, trial.multiples, error)
            outcomes = dimensions.undecided(error)
        condition = next((outcome for outcome in outcomes if holds(outcome, values)), None)
        if condition is None or condition in trial.conditions:
            break
        trial = replace(trial, conditions=(*trial.conditions, condition))
    return None


class _Untraceable(Exception):
    """The function cannot be traced with these sizes symbolic."""


def _traced_shapes(plan: Plan, pattern: Pattern, trial: Formulas) -> list[tuple[sympy.Expr, ...]]:
    signature, spelled = plan.signature, ", ".join(f"{unit}*{name}" for name, unit in trial.multiples.items())
    try:
        dims = dict(
            zip(
                trial.multiples,
                export.symbolic_shape(spelled, constraints=[c.constraint for c in trial.conditions]),
            )
        )
    except (ValueError, dimensions.TooMuchReasoning) as error:
        raise _Untraceable(error) from error
    avals = [
        jax.ShapeDtypeStruct(
            [dims.get(name or "", size) for name, size in zip(names, aval.shape)], aval.dtype
        )
        for names, aval in zip(pattern, plan.program.in_avals)
    ]

    def flat(*arrays: jax.Array) -> list[Any]:
        args, kwargs = trees.rebuild(signature.tree, iter(arrays))
        leaves: list[Any] = []
        trees.flatten(signature.definition.function(*args, **kwargs), trees.ARRAYS, leaves)
        return leaves

    with plan.tracing(), torch_state.unobserved(), intercepted(_shapes_only):
        try:
            # Otherwise JAX drops the frame that says which comparison it could not decide.
            with jaxprs.whole_tracebacks():
                results = jax.eval_shape(flat, *avals)
        except Exception as error:
            # It traces with plain sizes, so whatever the user's code raises here is about the symbols.
            raise _Untraceable(error) from error
    return [tuple(map(dimensions.as_sympy, result.shape)) for result in results]


def _shapes_only(request: Request, *args: object) -> Any:
    """Pallas cannot trace symbolic blocks, and only the results' shapes matter here."""
    # JAX caches traces by shape, so one with plain shapes must be the real thing.
    if not any(export.is_symbolic_dim(size) for leaf in jax.tree.leaves(args) for size in jnp.shape(leaf)):
        return lenient_call(request, *args)
    return jax.tree.map(
        lambda leaf: jnp.zeros(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)), request.out_shape
    )
