"""Check a call's arguments, and name a fault in the terms of the function that was called."""

import math
import numbers
from dataclasses import dataclass, field
from typing import NoReturn

import jax
import jax.numpy as jnp

from torch_pallas.backends.dtypes import TO_TORCH
from torch_pallas.bridge.keys.signature import caller
from torch_pallas.errors import KernelError

FLOATS = ("float32", "bfloat16", "float16")
INDICES = ("int32", "int64")
PAGES = (*FLOATS, "int8", "float8_e5m2", "float8_e4m3fn")


class ArgumentError(KernelError, ValueError):
    """torch_xla's kernels raise `ValueError`, and callers may catch that."""


@dataclass
class Check:
    """Dimensions have names, and the first tensor that has one fixes its size for the rest."""

    function: str
    sizes: dict[str, int] = field(default_factory=dict)

    def fail(self, fault: str, remedy: str | None = None) -> NoReturn:
        raise ArgumentError(f"{self.function}: {fault}.", location=caller(), remedy=remedy)

    def tensor(
        self, name: str, value: object, dimensions: str, dtypes: tuple[str, ...] = (), spread: bool = False
    ) -> jax.Array:
        """With `spread`, a dimension may also be 1, to be broadcast."""
        if not isinstance(value, jax.Array):
            self.fail(f"`{name}` must be a tensor, but is {value!r}")
        names = dimensions.split()
        wanted = ", ".join(f"{each}={self.sizes[each]}" if each in self.sizes else each for each in names)
        fits = value.ndim == len(names) and all(
            (spread and size == 1) or self.sizes.setdefault(each, size) == size
            for each, size in zip(names, value.shape)
        )
        if not fits:
            self.fail(f"`{name}` must have shape [{wanted}], but has {list(value.shape)}")
        if dtypes and value.dtype.name not in dtypes:
            self.fail(f"`{name}` must be {' or '.join(dtypes)}, but is {TO_TORCH[value.dtype]}")
        return value

    def indices(self, name: str, value: object, dimensions: str) -> jax.Array:
        indices = self.tensor(name, value, dimensions, INDICES)
        return (indices if indices.dtype == jnp.int32 else jnp.clip(indices, -(2**31), 2**31 - 1)).astype(
            jnp.int32
        )

    def not_empty(self, *dimensions: str) -> None:
        for dimension in dimensions:
            if not self.sizes[dimension]:
                self.fail(f"{dimension} is 0")

    def grouped_heads(self) -> int:
        """Return how many query heads share each key head."""
        heads, kv_heads = self.sizes["heads"], self.sizes["kv_heads"]
        if not kv_heads or heads % kv_heads:
            self.fail(f"the {heads} query heads are not a multiple of the {kv_heads} key and value heads")
        return heads // kv_heads

    def count(self, name: str, value: object, least: int = 1) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
            self.fail(f"`{name}` must be an integer of at least {least}, but is {_shown(value)}")
        return int(value)

    def count_or(self, default: int, name: str, value: object) -> int:
        return default if value is None else self.count(name, value)

    def number(self, name: str, value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or math.isnan(value):
            self.fail(f"`{name}` must be a Python number, but is {_shown(value)}")
        return float(value)

    def factor(self, name: str, value: object) -> float | None:
        """Return an optional soft cap or scale."""
        if value is not None and self.number(name, value) in (0, math.inf, -math.inf):
            self.fail(f"`{name}` must be finite and not 0, but is {value}", "Pass None to go without it.")
        return None if value is None else self.number(name, value)

    def flag(self, name: str, value: object) -> bool:
        if isinstance(value, jax.Array):
            self.fail(f"`{name}` must be True or False, but is a tensor")
        return bool(value)


def _shown(value: object) -> str:
    return "a tensor" if isinstance(value, jax.Array) else repr(value)
