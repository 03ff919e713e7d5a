"""Trace the user's function to a program, in 64 bits where its operands ask for that."""

import functools
import re
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import torch

from torch_pallas._private import chips, jaxprs, mosaic, sparsecore
from torch_pallas._private.interception import Interceptor, intercepted
from torch_pallas.autograd.derived import Form
from torch_pallas.autograd.reversible import Reversible
from torch_pallas.backends.dtypes import TO_JAX, TO_TORCH
from torch_pallas.backends.place import family_of
from torch_pallas.bridge.adapters import four_bits
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.signature import Signature
from torch_pallas.bridge.keys.trees import Tree
from torch_pallas.bridge.traces import leniency
from torch_pallas.bridge.traces.leniency import TRUNCATED, lenient_call
from torch_pallas.bridge.traces.mistakes import explained
from torch_pallas.errors import KernelError, Location, UnsupportedError
from torch_pallas.ir.analyses.successors import updated_inputs
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import describe
from torch_pallas.layouts.wide import floats, integers
from torch_pallas.targets import TARGETS, Target

# Warning filters belong to the process, so only one thread at a time may change them.
_FILTERS = threading.RLock()


@dataclass(frozen=True)
class Traced:
    program: Program
    results: Tree
    dtypes: tuple[torch.dtype, ...]  # of the results, as the caller gets them
    stand_in: Target | None = None  # it traces for its own target only if told that it is on this one
    # Where `mutates=` has reordered the results: the function's own trace, and where each result lies in that.
    as_written: "tuple[Traced, tuple[int, ...]] | None" = None


class _Named64Bits(KernelError):
    """The function names a dtype that a 32-bit trace would truncate. `summary` is that dtype."""


def trace(signature: Signature) -> Traced:
    """Call this in the target's tracing context."""
    try:
        return _in_its_width(signature)
    except KernelError as error:
        if signature.target.family == "tpu":
            raise
        if sparsecore.is_missed_by(error):
            return _on_sparsecores(signature)
        if not chips.was_asked() or error.__cause__ is None:  # one with no cause is our own verdict
            raise
        # A kernel that looks its blocks up by the chip may know only TPUs, or GPUs. Its meaning is the same anywhere.
        said = {error.summary}
        for chip in (mosaic.STAND_IN, TARGETS["sm90"])[: 2 if signature.target.family == "cpu" else 1]:
            try:
                return _as_if_on(chip, signature)
            except KernelError as elsewhere:
                if sparsecore.is_missed_by(elsewhere):
                    return _on_sparsecores(signature)
                if elsewhere.summary not in said:
                    error.details += (f"Told that it is on a {chip}: {elsewhere.summary}",)
                said.add(elsewhere.summary)
        raise


def _as_if_on(chip: Target, signature: Signature) -> Traced:
    with family_of(chip).tracing(chip):
        return replace(_in_its_width(signature), stand_in=chip)


def _on_sparsecores(signature: Signature) -> Traced:
    """Trace for the first chip whose counts of cores and lanes suit the kernel."""
    errors = []
    for chip in sparsecore.CHIPS:
        try:
            return _as_if_on(chip, signature)
        except KernelError as error:
            errors.append(error)
    raise errors[0]


def _in_its_width(signature: Signature) -> Traced:
    """Trace in 32 or 64 bits, as the operands require. The choice is the same for every target."""
    dtypes = [TO_JAX[spec.dtype] for spec in signature.specs]
    asks_for_doubles = any(dtype in floats.SINGLES for dtype in dtypes)
    if not (
        asks_for_doubles
        or jaxprs.x64_enabled()
        or any(dtype.itemsize == 8 for dtype in dtypes if dtype.kind in "iu")
    ):
        try:
            return _trace_in_32_bits(signature, refused="int64|float64|complex128")
        except _Named64Bits as named:
            asks_for_doubles = "int" not in named.summary
    try:
        wide = trace_once(signature, x64=True)
    except KernelError as error:
        if asks_for_doubles:
            raise
        return _with_long_inputs(signature, error)
    if not asks_for_doubles and not jaxprs.x64_enabled():
        wide = _with_float32_results(wide)
    is_on_tpu, results = signature.target.family == "tpu", [*wide.program.in_avals, *wide.program.out_avals]
    names = [*(f"argument `{name}`" for name in signature.names), *["a result"] * len(wide.dtypes)]
    need: tuple[str, Location | None] | None = next(
        ((f"{n} is {a.dtype}", None) for n, a in zip(names, results) if a.dtype in floats.SINGLES), None
    )
    need = need or (_need_for_doubles(signature, wide.program) if floats.has_doubles(wide.program) else None)
    if need and is_on_tpu:
        raise UnsupportedError(
            f"{wide.program.name} cannot run on {signature.target}: {need[0]}, and the chip computes "
            "in at most 32 bits.",
            location=need[1] or wide.program.location,
            remedy="If float32 is precise enough, convert with .float() or .astype(jnp.float32).",
        )
    in_float32 = not need and (is_on_tpu or not jaxprs.x64_enabled())
    return replace(wide, program=wide.program.replace(in_float32=in_float32))


def _need_for_doubles(signature: Signature, wide: Program) -> tuple[str, Location | None] | None:
    """Say why the program's float64 values cannot be float32, and where. None if they can."""
    if (eqn := floats.needs_doubles(wide)) is not None:
        return f"its `{eqn.primitive.name}` needs all the bits of a float64", jaxprs.location_of(eqn)
    try:
        _trace_in_32_bits(signature, refused="float64|complex128", ignored="int64")
    except _Named64Bits as named:
        return f"it asks for {named.summary}", named.location
    except KernelError:
        # It has a constant of more than 32 bits, so only the trace can tell. JAX's defaults are mostly weak types.
        for eqn in jaxprs.equations(wide.jaxpr):
            if eqn.params.get("new_dtype") in floats.SINGLES and not eqn.params.get("weak_type", True):
                return "it converts to float64", jaxprs.location_of(eqn)
    return None


def _with_long_inputs(signature: Signature, error: KernelError) -> Traced:
    """Trace with int64 inputs as int32, since some kernels trace only with JAX's 32-bit defaults.

    Such a function sees each int64 tensor as int32. What it computes from one is still exact in 64 bits.
    """
    try:
        narrow = _trace_in_32_bits(signature, refused="int64|float64|complex128")
    except _Named64Bits:
        raise error from error.__cause__
    if any(spec.dtype == torch.uint64 for spec in signature.specs):
        raise error
    longs = tuple(position for position, spec in enumerate(signature.specs) if spec.dtype == torch.int64)
    program = narrow.program.replace(long_inputs=longs)
    updates = updated_inputs(program.jaxpr)
    # A result that updates a tensor keeps that tensor's dtype.
    is_long = [
        bool(sources & {*longs}) and dtype == torch.int32 if sources else flag
        for flag, sources, dtype in zip(integers.long_results(program), updates, narrow.dtypes)
    ]
    dtypes = tuple(torch.int64 if flag else dtype for flag, dtype in zip(is_long, narrow.dtypes))
    return Traced(program, narrow.results, dtypes)


def _trace_in_32_bits(signature: Signature, refused: str, ignored: str = "$^") -> Traced:
    """Trace, and raise where JAX would only warn that it truncates an explicit 64-bit dtype."""
    with _FILTERS, warnings.catch_warnings():
        warnings.filterwarnings("error", f"{TRUNCATED}.*({refused})")
        warnings.filterwarnings("ignore", f"{TRUNCATED}.*({ignored})")
        try:
            return trace_once(signature, x64=False)
        except KernelError as error:
            match = re.match(f"{TRUNCATED}.*?({refused})", str(error.__cause__))
            if match:
                raise _Named64Bits(match[1], location=error.location) from None
            raise


def _with_float32_results(traced: Traced) -> Traced:
    """Cast float results back to float32, since 64-bit types were enabled only for the integers."""
    if torch.float64 not in traced.dtypes:
        return traced
    program = traced.program.retrace(
        lambda *args: [x.astype(np.float32) if x.dtype == np.float64 else x for x in traced.program(*args)]
    )
    return replace(
        traced,
        program=program,
        dtypes=tuple(torch.float32 if dtype == torch.float64 else dtype for dtype in traced.dtypes),
    )


def trace_once(signature: Signature, x64: bool) -> Traced:
    try:
        return _traced_with(lenient_call, signature, x64)
    except KernelError as error:
        if not leniency.lacks_reverse_mode(error.__cause__):
            raise
    jax.clear_caches()  # a jitted helper's trace holds the plain call
    reversible = Reversible(form=Form(signature.target))
    traced = _traced_with(functools.partial(leniency.differentiable_call, reversible), signature, x64)
    return replace(traced, program=traced.program.replace(rewrites=tuple(dict.fromkeys(reversible.notes))))


def _traced_with(interceptor: Interceptor, signature: Signature, x64: bool) -> Traced:
    definition, result_trees, packed_types = signature.definition, [], list[torch.dtype | None]()

    def flat(*arrays: Any) -> list[Any]:
        args, kwargs = arguments_of(signature, arrays)
        leaves: list[Any] = []
        result_trees.append(_flatten_results(signature, definition.function(*args, **kwargs), leaves))
        packed_types.extend(map(four_bits.torch_dtype, leaves))
        return list(map(four_bits.packed, leaves, trees.leaf_paths(result_trees[0], "result")))

    with jaxprs.x64(x64), intercepted(interceptor):
        avals = [
            jax.ShapeDtypeStruct(s.shape, jax.dtypes.canonicalize_dtype(TO_JAX[s.dtype]))
            for s in signature.specs
        ]
        details = [f"{name}  {describe(aval)}" for name, aval in zip(signature.names, avals)]
        with explained(f"Tracing {definition.name}", definition.location, details):
            jaxpr = jaxprs.trace(flat, avals)
            program = Program(definition.name, definition.location, jaxpr, x64, optimize=definition.optimize)
    if not program.out_avals and any(name.startswith("debug_") for name in jaxprs.primitives_in(jaxpr)):
        raise KernelError(
            f"{definition.name} has no results, so it would never run, and its prints and checks would be lost.",
            location=definition.location,
            remedy="Give the call an output, and return that.",
        )
    for path, aval in zip(trees.leaf_paths(result_trees[0], "result"), program.out_avals):
        if aval.dtype not in TO_TORCH:
            raise KernelError(
                f"In {definition.name}, `{path}` has dtype {aval.dtype}, which torch lacks.",
                location=definition.location,
                remedy="Cast it before returning it.",
            )
    dtypes = (packed or TO_TORCH[aval.dtype] for packed, aval in zip(packed_types, program.out_avals))
    return Traced(program, result_trees[0], tuple(dtypes))


def arguments_of(signature: Signature, arrays: Sequence[Any]) -> tuple[Any, Any]:
    """Return the positional and keyword arguments that the user's function gets for the program's inputs."""
    return trees.rebuild(
        signature.tree, map(four_bits.unpacked, arrays, (spec.dtype for spec in signature.specs))
    )


def _flatten_results(signature: Signature, results: Any, leaves: list[Any]) -> Tree:
    definition = signature.definition
    try:
        tree = trees.flatten(results, trees.ARRAYS, leaves)
        odd = [node.context.value for _, node in trees.walk(tree) if node.context is not None]
        odd = [value for value in odd if callable(value) or isinstance(value, torch.Tensor)]
    except trees.Unhashable as error:
        odd = [error.args[0]]
    if odd or (not leaves and not isinstance(results, tuple | list)):
        raise KernelError(
            f"{definition.name} returned {type(odd[0] if odd else results).__name__} where JAX arrays were expected.",
            location=definition.location,
            remedy="Return what the call gives, as in `return pl.pallas_call(body, ...)(x)`. With mutates=, "
            "return the new values.",
        )
    return tree
