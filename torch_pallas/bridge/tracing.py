"""Trace the user's function to a program, in 64 bits where its operands ask for that."""

import threading
import warnings
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import torch

from torch_pallas._private import jaxprs
from torch_pallas.backends.dtypes import TO_JAX, TO_TORCH
from torch_pallas.bridge import narrowing, trees
from torch_pallas.bridge.mistakes import explained
from torch_pallas.bridge.signature import Signature
from torch_pallas.bridge.trees import Tree
from torch_pallas.errors import KernelError
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import describe

_ARRAYS = (jax.Array, np.ndarray, np.generic)
# Warning filters belong to the process, so only one thread at a time may change them.
_FILTERS = threading.RLock()


@dataclass(frozen=True)
class Traced:
    program: Program
    results: Tree
    dtypes: tuple[torch.dtype, ...]  # of the results, as the caller gets them
    # Where 64-bit integers are computed in 32 bits: the magnitude below which nothing can wrap.
    integer_limit: int | None = None


class _Needs64Bits(KernelError):
    """The function names a 64-bit dtype."""


def trace(signature: Signature) -> Traced:
    """Call this in the target's tracing context."""
    dtypes = [TO_JAX[spec.dtype] for spec in signature.specs]
    wide_floats = jaxprs.x64_enabled() or any(narrowing.is_wide_float(dtype) for dtype in dtypes)
    if not wide_floats and not any(narrowing.is_wide_integer(dtype) for dtype in dtypes):
        try:
            return _trace_unless_64_bits_are_named(signature)
        except _Needs64Bits:
            wide_floats = True
    try:
        wide = _trace(signature, x64=True)
    except KernelError:
        if any(narrowing.is_wide_float(dtype) for dtype in dtypes):
            raise
        # Most kernels were written with JAX's 32-bit defaults, and some trace only with those.
        return _narrowed(signature, None)
    wide = wide if wide_floats else _with_float32_results(wide)
    return _narrowed(signature, wide) if signature.target.family == "tpu" else wide


def _trace_unless_64_bits_are_named(signature: Signature) -> Traced:
    with _FILTERS, warnings.catch_warnings():
        warnings.filterwarnings("error", "Explicitly requested dtype.*(64|128)")
        try:
            return _trace(signature, x64=False)
        except KernelError as error:
            if isinstance(error.__cause__, UserWarning) and "Explicitly requested" in str(error.__cause__):
                raise _Needs64Bits("") from None
            raise


def _with_float32_results(traced: Traced) -> Traced:
    """64-bit types were turned on for the integers' sake, and must not widen the floats that come back."""
    if torch.float64 not in traced.dtypes:
        return traced
    program = traced.program.retrace(
        lambda *args: [x.astype(np.float32) if x.dtype == np.float64 else x for x in traced.program(*args)]
    )
    return replace(traced, program=program, dtypes=tuple(TO_TORCH[aval.dtype] for aval in program.out_avals))


def _narrowed(signature: Signature, wide: Traced | None) -> Traced:
    if wide is not None:
        narrowing.refuse_wide_floats(signature, wide.program)
    with _FILTERS, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Explicitly requested dtype.*int64")
        narrow = _trace(signature, x64=False)
    limit = narrowing.integer_limit(signature, narrow.program)
    program = narrow.program.replace(rewrites=narrowing.rewrites(signature, limit))
    return Traced(program, narrow.results, narrow.dtypes if wide is None else wide.dtypes, limit)


def _trace(signature: Signature, x64: bool) -> Traced:
    definition, found = signature.definition, []

    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = trees.rebuild(signature.tree, iter(arrays))
        leaves: list[Any] = []
        found.append(_flatten_results(signature, definition.function(*args, **kwargs), leaves))
        return leaves

    with jaxprs.x64(x64):
        avals = [
            jax.ShapeDtypeStruct(s.shape, jax.dtypes.canonicalize_dtype(TO_JAX[s.dtype]))
            for s in signature.specs
        ]
        details = [f"{name}  {describe(aval)}" for name, aval in zip(signature.names, avals)]
        with explained(f"Tracing {definition.name}", definition.location, details):
            program = Program(definition.name, definition.location, jaxprs.trace(flat, avals), x64)
    for path, aval in zip(trees.leaf_paths(found[0], "result"), program.out_avals):
        if aval.dtype not in TO_TORCH:
            raise KernelError(
                f"In {definition.name}, `{path}` has dtype {aval.dtype}, which torch lacks.",
                location=definition.location,
                remedy="Cast it before returning it.",
            )
    return Traced(program, found[0], tuple(TO_TORCH[aval.dtype] for aval in program.out_avals))


def _flatten_results(signature: Signature, results: Any, leaves: list[Any]) -> Tree:
    definition = signature.definition
    try:
        tree = trees.flatten(results, _ARRAYS, leaves)
        odd = [node.context.value for _, node in trees.walk(tree) if node.context is not None]
        odd = [value for value in odd if callable(value) or isinstance(value, torch.Tensor)]
    except trees.Unhashable as error:
        odd = [error.args[0]]
    if odd or not leaves:
        raise KernelError(
            f"{definition.name} returned {type(odd[0] if odd else results).__name__} where JAX arrays were expected.",
            location=definition.location,
            remedy="Return what the call gives, as in `return pl.pallas_call(body, ...)(x)`. With mutates=, "
            "return the new values.",
        )
    return tree
