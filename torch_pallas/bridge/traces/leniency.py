"""Fix, while tracing, valid-looking code that `pl.pallas_call` rejects or mishandles."""

import functools
import re
import traceback
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.interception import Request
from torch_pallas.autograd.reversible import Reversible
from torch_pallas.ir.interpret import evaluate

TRUNCATED = "Explicitly requested dtype"  # how JAX's own warning starts


def lenient_call(request: Request, *args: object) -> Any:
    request = replace(request, out_shape=jax.tree.map(_canonical, request.out_shape))
    try:
        return request(*args)
    except ValueError as error:
        if "captures constants" not in str(error):
            raise
    return _with_captured_as_inputs(request, *args)


def lacks_reverse_mode(error: BaseException | None) -> bool:
    """Whether JAX failed because the function applies `jax.grad` or `jax.vjp` to a `pallas_call`."""
    frames = traceback.extract_tb(error.__traceback__) if error else []
    return any(Path(frame.filename).name in ("ad.py", "ad_checkpoint.py") for frame in frames) or bool(
        re.search("Linearization failed|[Tt]ranspose rule", str(error))
    )


def differentiable_call(reversible: Reversible, request: Request, *args: object) -> Any:
    """The call, with the derived backward attached for JAX's reverse mode."""
    jaxpr, shapes = jax.make_jaxpr(functools.partial(lenient_call, request), return_shape=True)(*args)
    return jax.tree.structure(shapes).unflatten(reversible(jaxpr, jax.tree.leaves(args)))


def _canonical(shape: Any) -> Any:
    """Treat a 64-bit `out_shape` in a 32-bit trace as jax.numpy treats any such dtype."""
    if not isinstance(shape, jax.ShapeDtypeStruct) or not isinstance(shape.dtype, np.dtype):
        return shape
    dtype = jax.dtypes.canonicalize_dtype(shape.dtype)
    if dtype == shape.dtype:
        return shape
    warnings.warn(f"{TRUNCATED} {shape.dtype} in an out_shape is truncated to {dtype}", stacklevel=2)
    return shape.update(dtype=dtype)


def _with_captured_as_inputs(request: Request, *args: object) -> Any:
    """Pass each array that the body closes over as one more input."""
    captured: list[Any] = []

    def traced(body_refs: Sequence[object], named: Mapping[str, object]) -> tuple[Any, list[Any]]:
        jaxpr = jax.make_jaxpr(lambda: request.body(*body_refs, **named))()
        return jaxpr, [value for value in jaxprs.constants(jaxpr) if not _is_ref(value)]

    def probe(*body_refs: object, **named: object) -> None:
        once, again = (traced(body_refs, named)[1] for _ in range(2))
        # A value that escaped from a branch or a loop of the body is a new tracer in each trace.
        if any(isinstance(value, jax.core.Tracer) and value is not twin for value, twin in zip(once, again)):
            raise ValueError("The body captures constants that leaked from one of its branches or loops.")
        captured.extend(once)

    jax.eval_shape(lambda: replace(request, body=probe)(*args))
    first, end = len(args), len(args) + len(captured)

    def body(*body_refs: jax.Array, **named: object) -> None:
        jaxpr, _ = traced((*body_refs[:first], *body_refs[end:]), named)
        given = iter(body_refs[first:end])
        evaluate(jaxpr, [value if _is_ref(value) else next(given)[...] for value in jaxprs.constants(jaxpr)])

    body.__name__ = getattr(request.body, "__name__", "body")
    return replace(request, body=body, options=request.options_for_more_inputs(len(captured)))(
        *args, *captured
    )


def _is_ref(value: object) -> bool:
    return refs.is_ref(jaxprs.aval_of(value))
