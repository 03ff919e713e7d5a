"""Trace past `pallas_call`s whose shapes are symbolic, which Pallas itself cannot do."""

import contextlib
import contextvars
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import jax
from jax import export
import jax.numpy as jnp

_ON = contextvars.ContextVar("shapes_only", default=False)


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """In this thread, a call with a symbolic operand gives zeros of its `out_shape`."""
    _install()
    token = _ON.set(True)
    try:
        yield
    finally:
        _ON.reset(token)


@functools.cache
def _install() -> None:
    module: Any = importlib.import_module("jax._src.pallas.pallas_call")
    original = module._pallas_call

    def pallas_call(kernel: Any, out_shape: Any, **options: Any) -> Any:
        real = original(kernel, out_shape, **options)

        def call(*args: Any) -> Any:
            sizes = [size for leaf in jax.tree.leaves(args) for size in jnp.shape(leaf)]
            # JAX caches traces by shape, so one with plain shapes must be the real thing.
            if not _ON.get() or not any(map(export.is_symbolic_dim, sizes)):
                return real(*args)
            return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), out_shape)

        return call if _ON.get() else real

    module._pallas_call = pallas_call
