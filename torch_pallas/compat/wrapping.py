"""`make_kernel_from_pallas`, for kernels that were wrapped with torch_xla's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch.compiler import is_dynamo_compiling

from torch_pallas._private import jaxprs
from torch_pallas.backends.dtypes import TO_JAX
from torch_pallas.bridge.kernel import Kernel
from torch_pallas.bridge.keys.definition import define, location_of
from torch_pallas.bridge.keys.signature import caller
from torch_pallas.bridge.keys.statics import Static
from torch_pallas.caches.memory import Memo
from torch_pallas.errors import KernelError
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import describe

Declared = tuple[tuple[tuple[int, ...], torch.dtype], ...]
# Code for torch_xla often makes its kernel anew in every call.
_KERNELS: Memo[Kernel[Any]] = Memo(256)


def jax_import_guard() -> None:
    """Do nothing: importing torch_pallas has already kept JAX away from the TPU."""


def make_kernel_from_pallas(
    kernel: Callable[..., Any], output_shape_dtype_fn: Callable[..., Any]
) -> Callable[..., Any]:
    """Make a JAX function callable on torch tensors, as torch_xla's function of this name does.

        add = make_kernel_from_pallas(add_vectors, lambda x, y: [(x.shape, x.dtype)])

    The result gives one tensor, or a tuple where there are several. It accepts `static_argnums` and
    `static_argnames` and has no need of them, since whatever is not a tensor is static.
    """
    if is_dynamo_compiling():
        from torch_pallas.bridge.calls.constants import constant

        return functools.partial(_call, constant(_kernel_of, kernel), output_shape_dtype_fn)
    return functools.partial(_call, _kernel_of(kernel), output_shape_dtype_fn)


def _call(
    kernel: Kernel[Any],
    output_shape_dtype_fn: Callable[..., Any],
    /,
    *args: Any,
    static_argnums: Any = None,
    static_argnames: Any = None,
    **kwargs: Any,
) -> Any:
    given = output_shape_dtype_fn(*args)
    if not isinstance(given, (list, tuple)) or not all(map(_is_shape_and_dtype, given)):
        raise KernelError(
            f"output_shape_dtype_fn must return a list of (shape, dtype) pairs, but returned {given!r}.",
            location=caller(),
            remedy="Write it as in `lambda x, y: [(x.shape, x.dtype)]`.",
        )
    results = kernel(tuple([(tuple(shape), dtype) for shape, dtype in given]), *args, **kwargs)
    return results[0] if len(results) == 1 else results


def _is_shape_and_dtype(entry: Any) -> bool:
    is_pair = isinstance(entry, (list, tuple)) and len(entry) == 2
    return (
        is_pair
        and isinstance(entry[0], (list, tuple))
        and isinstance(entry[1], torch.dtype)
        and entry[1] in TO_JAX
    )


def _kernel_of(function: Callable[..., Any]) -> Kernel[Any]:
    def checked(declared: Declared, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple(_as_declared(lambda: function(*args, **kwargs), declared, function))

    def make() -> Kernel[Any]:
        return Kernel(define(checked, define(function, None, (), False).op_name, (), False))

    return _KERNELS.get(Static(function), make)


def _as_declared(
    compute: Callable[[], Any], declared: Declared, function: Callable[..., Any]
) -> Sequence[Any]:
    """Return the function's results, or else its `pallas_call`'s, which are all that torch_xla ever gives."""
    expected = [
        jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(TO_JAX[dtype])) for shape, dtype in declared
    ]
    jaxpr = jaxprs.trace(lambda: jax.tree.leaves(compute()), [])
    wanted = list(map(describe, expected))
    if list(map(describe, jaxpr.out_avals)) == wanted:
        return evaluate(jaxpr, [])
    calls = [eqn for eqn in jaxprs.equations(jaxpr) if eqn.primitive.name == "pallas_call"]
    in_control_flow = any(
        _holds_call(eqn) for eqn in jaxprs.equations(jaxpr) if eqn.primitive.name in _CONTROL
    )
    if len(calls) == 1 and not in_control_flow and [describe(var.aval) for var in calls[0].outvars] == wanted:
        found: list[Any] = []

        def keep(eqn: Any, *args: Any) -> list[Any]:
            found.extend(jaxprs.bind(eqn, *args))
            return found

        evaluate(jaxpr, [], {"pallas_call": keep})
        return found
    raise KernelError(
        f"output_shape_dtype_fn gives {', '.join(wanted) or 'nothing'}, but the kernel returns "
        f"{', '.join(map(describe, jaxpr.out_avals)) or 'nothing'}.",
        location=location_of(function) or caller(),
        remedy="Correct it, or use @tp.kernel, which works out the shapes itself.",
    )


_CONTROL = ("cond", "scan", "while", "shard_map")


def _holds_call(eqn: Any) -> bool:
    nested = (each for inner in jaxprs.subjaxprs(eqn) for each in jaxprs.equations(inner))
    return any(each.primitive.name == "pallas_call" for each in nested)
