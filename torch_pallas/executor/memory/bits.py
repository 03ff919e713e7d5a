"""Store large bfloat16 and 8-bit float arrays as unsigned integers, so that XLA updates slices of them in place.

XLA's CPU compiler would otherwise widen the whole array to move one box, on every step of a loop.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.executor.indices import Index

_SMALLEST = 2**15


def words_for(array: Array) -> np.dtype | None:
    """Return the unsigned dtype to store `array` in, or None to keep its own dtype."""
    name = getattr(array.dtype, "name", "")
    if name.startswith(("bfloat16", "float8")) and math.prod(array.shape) >= _SMALLEST:
        return np.dtype(f"uint{8 * array.dtype.itemsize}")
    return None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bits:
    words: Any
    dtype: Any = field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.words.shape)

    def take(self, starts: Sequence[Index], sizes: Sequence[int], mode: Any) -> Any:
        return lax.bitcast_convert_type(mode.take(self.words, starts, sizes), self.dtype)

    def place(self, box: Array, starts: Sequence[Index], mode: Any) -> "Bits":
        return Bits(
            mode.place(self.words, lax.bitcast_convert_type(box, self.words.dtype), starts), self.dtype
        )


def packed(array: Array) -> Any:
    words = None if isinstance(array, Bits) else words_for(array)
    return array if words is None else Bits(lax.bitcast_convert_type(array, words), array.dtype)
