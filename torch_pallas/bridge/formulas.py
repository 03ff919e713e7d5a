"""The shapes of a function's results as formulas in its operands' sizes, found by tracing it on symbols."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import export

from torch_pallas._private import torch_state
from torch_pallas._private.interception import Request, intercepted
from torch_pallas.bridge import trees
from torch_pallas.bridge.leniency import lenient_call
from torch_pallas.bridge.plan import Plan

logger = logging.getLogger(__name__)
Shapes = list[tuple[Any, ...]]
Pattern = tuple[tuple[str | None, ...], ...]  # for each dimension of each tensor, its symbol

_FUNCTIONS = {
    "floordiv": lambda a, b: a // b,
    "mod": lambda a, b: a % b,
    "max": torch.sym_max,
    "min": torch.sym_min,
}
# A kernel often asserts, or reshapes as if, a size is a whole number of blocks.
_MULTIPLES = tuple(2**power for power in range(11))
_MOST_CONDITIONS = 16
_UNDECIDED = re.compile(r"comparison '(.*?)' ([<>]=?) '(.*?)' is inconclusive")


@dataclass(frozen=True)
class Formulas:
    """A formula is an integer, or JAX's spelling of a polynomial in the symbols."""

    shapes: Shapes
    multiples: Mapping[str, int]  # a size is its symbol times this; any other symbol's size is fixed
    conditions: tuple[str, ...] = ()  # on the symbols, under which the shapes are right

    def shapes_at(self, values: Mapping[str, Any]) -> Shapes:
        return [tuple(evaluate(size, values) for size in shape) for shape in self.shapes]


def evaluate(formula: int | str, values: Mapping[str, Any]) -> Any:
    return (
        formula if isinstance(formula, int) else eval(formula.replace("^", "**"), {}, _FUNCTIONS | {**values})
    )


def formulas_of(plan: Plan, pattern: Pattern) -> Formulas:
    """Keep as many of the symbols as the function can be traced without knowing."""
    specs, expected = plan.signature.specs, [spec.shape for spec in plan.outputs]
    sizes = {
        name: size for names, spec in zip(pattern, specs) for name, size in zip(names, spec.shape) if name
    }
    kept = Formulas(list(expected), {})
    for name, size in sizes.items():
        for multiple in (multiple for multiple in _MULTIPLES if size % multiple == 0):
            multiples = {**kept.multiples, name: multiple}
            values = {symbol: sizes[symbol] // unit for symbol, unit in multiples.items()}
            found = _following(plan, pattern, replace(kept, multiples=multiples), values)
            if found is not None and found.shapes_at(values) == expected:
                kept = found
                break
    return kept


def _following(plan: Plan, pattern: Pattern, trial: Formulas, values: Mapping[str, int]) -> Formulas | None:
    """Each comparison of sizes, as in `min(rows, 128)`, goes as it does for `values` and becomes a condition."""
    for _ in range(_MOST_CONDITIONS):
        try:
            return replace(trial, shapes=_traced_shapes(plan, pattern, trial))
        except Exception as error:
            logger.debug("%s does not trace with %s: %s", plan.program.name, trial.multiples, error)
            undecided = _UNDECIDED.search(str(error))
        condition = undecided and _as_it_goes(*undecided.groups(), values=values)
        if not condition or condition in trial.conditions:
            break
        trial = replace(trial, conditions=(*trial.conditions, condition))
    return None


def _as_it_goes(left: str, comparison: str, right: str, *, values: Mapping[str, int]) -> str:
    """Return the comparison or its opposite, whichever holds, with the `>=` that JAX's constraints take."""
    low, high = (left, right) if comparison.startswith("<") else (right, left)
    gap = 0 if comparison.endswith("=") else 1
    condition = f"{high} >= {low} + {gap}"
    return condition if evaluate(condition, values) else f"{low} >= {high} + {1 - gap}"


def _traced_shapes(plan: Plan, pattern: Pattern, trial: Formulas) -> Shapes:
    signature, spelled = plan.signature, ", ".join(f"{unit}*{name}" for name, unit in trial.multiples.items())
    dims = dict(zip(trial.multiples, export.symbolic_shape(spelled, constraints=trial.conditions)))
    avals = [
        jax.ShapeDtypeStruct(
            [dims.get(name or "", size) for name, size in zip(names, aval.shape)], aval.dtype
        )
        for names, aval in zip(pattern, plan.program.in_avals)
    ]

    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = trees.rebuild(signature.tree, iter(arrays))
        leaves: list[Any] = []
        trees.flatten(signature.definition.function(*args, **kwargs), trees.ARRAYS, leaves)
        return leaves

    with plan.tracing(), torch_state.unobserved(), intercepted(_shapes_only):
        results = jax.eval_shape(flat, *avals)
    return [
        tuple(size if isinstance(size, int) else str(size) for size in result.shape) for result in results
    ]


def _shapes_only(request: Request, *args: Any) -> Any:
    """Pallas cannot trace symbolic blocks, and only the results' shapes matter here."""
    # JAX caches traces by shape, so one with plain shapes must be the real thing.
    if not any(export.is_symbolic_dim(size) for leaf in jax.tree.leaves(args) for size in jnp.shape(leaf)):
        return lenient_call(request, *args)
    return jax.tree.map(
        lambda leaf: jnp.zeros(leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)), request.out_shape
    )
