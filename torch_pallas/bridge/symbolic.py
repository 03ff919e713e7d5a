"""Result shapes for symbolic sizes, so that one compiled or exported graph serves many shapes.

The kernel itself is still traced and compiled for each shape that it meets at run time.
"""

import logging
import math
from collections.abc import Mapping, Sequence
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
_LARGEST_MULTIPLE = 128


def is_symbolic(tensors: Sequence[torch.Tensor]) -> bool:
    return any(torch_state.symbol_of(size) for tensor in tensors for size in tensor.shape)


def specialise(tensors: Sequence[torch.Tensor]) -> None:
    """Tie the graph that is being traced to these tensors' present sizes."""
    for tensor in tensors:
        for size in tensor.shape:
            int(size)


def result_shapes(plan: Plan, tensors: Sequence[torch.Tensor]) -> Shapes:
    """Return the shapes of the plan's results, and specialise whichever sizes they cannot be written in."""
    if is_symbolic(tensors):
        if not plan.steps:
            return _general_shapes(plan, tensors)
        if plan.follows_operands:
            _, wanted, _ = plan.steps[0]
            return [tuple(tensor.shape) for tensor, is_wanted in zip(tensors, wanted) if is_wanted]
        specialise(tensors)
    return [spec.shape for spec in plan.outputs]


def _general_shapes(plan: Plan, tensors: Sequence[torch.Tensor]) -> Shapes:
    sizes = {
        name: size for tensor in tensors for size in tensor.shape if (name := torch_state.symbol_of(size))
    }
    letters = {name: f"d{number}" for number, name in enumerate(sizes)}
    pattern = tuple(
        tuple(letters.get(torch_state.symbol_of(size) or "") for size in t.shape) for t in tensors
    )
    multiples, formulas = plan.part(("formulas", pattern), lambda: _generalise(plan, pattern))
    values = {}
    for name, size in sizes.items():
        multiple = multiples.get(letters[name])
        # Each test of a symbolic size becomes a guard of the graph.
        if multiple is None or (multiple > 1 and size % multiple != 0):
            int(size)
        else:
            values[letters[name]] = size // multiple
    return _evaluate(formulas, values)


def _generalise(plan: Plan, pattern: Pattern) -> tuple[dict[str, int], Shapes]:
    """Return the symbols that can stay, each as a multiple of what, and the results' shapes in them."""
    specs, expected = plan.signature.specs, [spec.shape for spec in plan.outputs]
    hints = {
        name: size for names, spec in zip(pattern, specs) for name, size in zip(names, spec.shape) if name
    }
    kept: dict[str, int] = {}
    formulas: Shapes = list(expected)
    for name, hint in hints.items():
        # A kernel often asserts, or reshapes as if, a size is a whole number of blocks.
        for multiple in dict.fromkeys([1, math.gcd(hint, _LARGEST_MULTIPLE)]):
            trial = {**kept, name: multiple}
            found = _formulas(plan, pattern, trial)
            if (
                found is not None
                and _evaluate(found, {n: hints[n] // m for n, m in trial.items()}) == expected
            ):
                kept, formulas = trial, found
                break
    return kept, formulas


def _formulas(plan: Plan, pattern: Pattern, multiples: Mapping[str, int]) -> Shapes | None:
    signature = plan.signature
    dims = dict(zip(multiples, export.symbolic_shape(", ".join(f"{m}*{n}" for n, m in multiples.items()))))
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

    try:
        with plan.tracing(), torch_state.unobserved(), intercepted(_shapes_only):
            results = jax.eval_shape(flat, *avals)
    except Exception as error:
        logger.debug("%s needs to know one of the sizes %s: %s", signature.definition.name, avals, error)
        return None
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


def _evaluate(formulas: Shapes, values: Mapping[str, Any]) -> Shapes:
    """Each formula is an integer, or JAX's spelling of a polynomial in our own symbols."""
    scope = {**_FUNCTIONS, **values}
    return [
        tuple(size if isinstance(size, int) else eval(size.replace("^", "**"), {}, scope) for size in shape)
        for shape in formulas
    ]
