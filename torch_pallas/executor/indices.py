"""Index arithmetic that stays in Python for as long as its operands are known."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas.ir.window import Span

Index = Any  # a Python int, or a traced int32


def index(value: Any) -> Index:
    if isinstance(value, int | np.integer | np.ndarray):
        return int(value) if np.ndim(value) == 0 else np.asarray(value, np.int32)
    if not hasattr(value, "aval") and np.shape(value) == ():
        return int(np.asarray(value))
    if value.dtype.itemsize == 8:  # an index that is far out of range must not wrap back into it
        value = jnp.clip(value, 0 if value.dtype == np.uint64 else -(2**31), 2**31 - 1)
    return lax.convert_element_type(value, np.int32)


def typed(value: Index) -> Any:
    """Give an index the dtype int32. A Python int would become int64 under `jax_enable_x64`."""
    return np.int32(value) if isinstance(value, int) else value


def is_static(*values: Index) -> bool:
    return all(isinstance(value, int) for value in values)


def plus(a: Index, b: Index) -> Index:
    if is_static(a, b):
        return a + b
    if is_static(a):
        a, b = b, a
    return a if is_static(b) and b == 0 else lax.add(a, typed(b))


def times(a: Index, factor: int) -> Index:
    if is_static(a):
        return a * factor
    return a if factor == 1 else lax.mul(a, typed(factor))


def clamp(value: Index, high: int) -> Index:
    """Move `value` into [0, high]."""
    if high <= 0:
        return 0
    return min(max(value, 0), high) if is_static(value) else lax.clamp(np.int32(0), value, np.int32(high))


def wrap(value: Index, size: int) -> Index:
    """Count a negative index from the end."""
    if is_static(value):
        return value + size if value < 0 else value
    return lax.select(lax.lt(value, np.int32(0)), lax.add(value, np.int32(size)), value)


class Traced:
    """A window's arithmetic for indices that are Python integers or tracers."""

    def index(self, operand: Any) -> Index:
        return index(operand)

    def constant(self, index: Index) -> int | None:
        return index if is_static(index) else None

    def affine(self, start: Index, stride: int, index: Index) -> Index:
        return plus(start, times(index, stride))

    def from_end(self, index: Index, outer: Span[Index]) -> Index:
        return wrap(index, outer.size)

    def clamped(self, index: Index, last: int) -> Index:
        return clamp(index, last)


TRACED = Traced()
