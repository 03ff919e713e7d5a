"""How a TPU tiles memory, and which blocks its compiler accepts. Measured against libtpu."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from torch_pallas.ir.operands import round_up
from torch_pallas.ir.record import Operand
from torch_pallas.rewrites.tpu.chip import LANES, SUBLANES, bits
from torch_pallas.rewrites.tpu.moves import next_power

REGISTER = LANES * SUBLANES


def is_plain(dtype: Any) -> bool:
    """Whether a dtype holds numbers, unlike a semaphore or a random key."""
    return isinstance(dtype, np.dtype) and not jax.dtypes.issubdtype(dtype, jax.dtypes.extended)


def packing(dtype: Any) -> int:
    """How many elements share a 32-bit word. Mosaic keeps a bool in a word of its own."""
    return max(1, 32 // bits(dtype))


@dataclass(frozen=True)
class Tiling:
    generation: int
    lenient: bool  # whether libtpu is recent enough to adopt XLA's vector tiling and to repack narrow types

    @property
    def repacks(self) -> bool:
        """Whether any fixed window of a narrow type can be loaded and stored."""
        return self.lenient and self.generation >= 5

    def rows(self, dtype: Any) -> int:
        """What the first row of a moving window must be a multiple of."""
        packed = packing(dtype)
        tall = self.generation >= 6 or packed > 4 or (self.lenient and packed == 4)
        return SUBLANES * (packed if tall else 1)

    def block_rows(self, dtype: Any) -> int:
        return self.rows(dtype) if packing(dtype) > 2 and not self.lenient else SUBLANES

    def least_rows(self, dtype: Any) -> int:
        return packing(dtype) * (2 if self.generation < 4 else 1)

    def vector_tile(self, length: int, dtype: Any) -> int:
        """The n of XLA's T(n) for a vector."""
        return min(max(next_power(length), LANES * self.least_rows(dtype)), REGISTER)

    def tiles(self, rank: int, dtype: Any) -> tuple[int, ...]:
        """For each dimension of a ref, what the start of a moving window must be a multiple of."""
        return (REGISTER,) if rank == 1 else (*[1] * (rank - 2), self.rows(dtype), LANES)[:rank]

    def copy_tiles(self, shape: Sequence[int], dtype: Any) -> tuple[int, ...]:
        """The same for a copy to or from an array in HBM, whose size must be a multiple too."""
        if len(shape) < 2:
            return self.tiles(len(shape), dtype)
        rows = self.short_rows(shape[-2], dtype) if shape[-2] <= 4 else SUBLANES * packing(dtype)
        return (*[1] * (len(shape) - 2), rows, 2 * LANES if self.is_too_narrow(shape, dtype) else LANES)

    def is_too_narrow(self, shape: Sequence[int], dtype: Any) -> bool:
        """Whether libtpu gives an array in HBM tiles of one row, which are half of what a v3 can address."""
        return self.generation < 4 and packing(dtype) == 1 and len(shape) > 1 and shape[-1] <= LANES

    def short_rows(self, rows: int, dtype: Any) -> int:
        """The height of a tile in an array of so many rows."""
        return max(min(next_power(rows), SUBLANES), self.least_rows(dtype))

    def allows(self, operand: Operand) -> bool:
        """Whether the block's shape is legal."""
        shape, block, dtype = operand.shape, operand.block_shape, operand.dtype
        if len(shape) != 1:
            minor = zip(block[-2:], shape[-2:], (self.block_rows(dtype), LANES))
            return bool(shape) and all(size == whole or size % tile == 0 for size, whole, tile in minor)
        [size], [length] = block, shape
        if size == length:
            return True
        if self.lenient:
            return size % REGISTER == 0 or size == self.vector_tile(size, dtype)
        tile = self.vector_tile(length, dtype)
        return size % tile == 0 and self.vector_tile(size, dtype) == tile

    def row_is_free(self, length: int, dtype: Any) -> bool:
        """Whether a vector and the matrix of one row are the same bytes, so that XLA need not copy."""
        same_padding = round_up(length, LANES) == round_up(length, self.vector_tile(length, dtype))
        return self.least_rows(dtype) == 1 and same_padding

    def bytes(self, shape: Sequence[int], dtype: Any) -> int:
        """What a buffer takes in VMEM, with its padding."""
        if len(shape) < 2:
            length = math.prod(shape)
            return round_up(length, self.vector_tile(length, dtype)) * 4 // packing(dtype)
        *leading, rows, lanes = shape
        tile = self.short_rows(rows, dtype)
        return math.prod(leading) * round_up(rows, tile) * round_up(lanes, LANES) * 4 // packing(dtype)
