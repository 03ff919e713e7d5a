"""Lower a JAX function for a platform that has no device here, and look inside the result."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import config, pjit
from jax._src.interpreters import mlir, pxla
from jax._src.lib.mlir import ir


def lower_for(
    platform: str, name: str, function: Callable[..., Any], avals: Sequence[Any], donated: Sequence[int] = ()
) -> Any:
    """Return a `jax.stages.Lowered` whose module takes every one of `avals`, used or not."""

    def main(*args: Any) -> tuple[Any, ...]:
        return tuple(function(*args))

    main.__name__ = name
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    jitted = jax.jit(main, keep_unused=True, donate_argnums=tuple(donated))
    with _constants_embedded():
        traced = jitted.trace(*shapes)
        lowered = traced.lower(lowering_platforms=(platform,))
    _forget(traced.jaxpr)
    return lowered


def _forget(jaxpr: Any) -> None:
    """Evict a jaxpr from JAX's lowering caches, whose values keep their own weak keys alive and so would leak."""
    for cache in (getattr(pjit, "_pjit_lower", None), getattr(pxla, "_dce_jaxpr", None)):
        if evict := getattr(cache, "evict_weakref", None):
            evict(jaxpr)


def _constants_embedded() -> contextlib.AbstractContextManager[Any]:
    """A context in which large constants stay in the module. Newer JAX would make them extra arguments."""
    limit = getattr(config, "embedded_constants_max_bytes", None)
    return contextlib.nullcontext() if limit is None else limit(sys.maxsize)


def custom_calls(module: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the target and the attributes of each custom call in an MLIR module. Strings are unwrapped."""
    for operation in operations(module.operation):
        if operation.name == "stablehlo.custom_call":
            names = [getattr(entry, "name", entry) for entry in operation.attributes]
            attributes = {name: operation.attributes[name] for name in names}
            plain = {k: v.value if isinstance(v, ir.StringAttr) else v for k, v in attributes.items()}
            yield plain["call_target_name"], plain


def operations(operation: Any) -> Iterator[Any]:
    for region in operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield inner.operation
                yield from operations(inner.operation)


def parse(text: str | bytes) -> Any:
    with mlir.make_ir_context():
        return ir.Module.parse(text)
