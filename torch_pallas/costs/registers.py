"""How many registers and bytes an array takes on a chip, with its padding."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from torch_pallas._private.types import Equation
from torch_pallas.costs.chips import Chip
from torch_pallas.ir.operands import round_up
from torch_pallas.ir.traits import ELEMENTWISE

LANES, SUBLANES = 128, 8


def bits(dtype: np.dtype) -> int:
    """The width of an element in memory. A semaphore or a random key counts as one word."""
    if not isinstance(dtype, np.dtype):
        return 32
    if dtype.itemsize > 1 or dtype == np.bool_:
        return 8 * dtype.itemsize
    return int((jax.numpy.iinfo if is_integer(dtype) else jax.numpy.finfo)(dtype).bits)


def is_integer(dtype: np.dtype) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, np.integer))


def is_float(dtype: np.dtype) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, np.inexact))


def registers(shape: Sequence[int], chip: Chip, width: int = 32) -> float:
    """A TPU's register is 8 rows of 128 words. Triton pads each side to a power of two."""
    if chip.is_gpu:
        return math.prod(1 << max(size - 1, 0).bit_length() for size in shape) * width / 32 / LANES
    *leading, rows, lanes = shape if len(shape) > 1 else (-(-math.prod(shape) // LANES), LANES)
    return math.prod(leading) * math.ceil(rows * width / 32 / SUBLANES) * math.ceil(lanes / LANES)


def distinct_shape(eqn: Equation, operands: Sequence[tuple[int, ...] | None]) -> tuple[int, ...] | None:
    """The shape of the result with 1 wherever it repeats itself, given those of the operands. None if it does not.

    A mask that compares row numbers is the same in every register of a row, and the compiler computes it once.
    """
    name, full = (
        eqn.primitive.name,
        getattr(eqn.outvars[0].aval, "shape", ()) if len(eqn.outvars) == 1 else (),
    )
    shapes = [own or getattr(atom.aval, "shape", ()) for own, atom in zip(operands, eqn.invars)]
    if name == "iota":
        sizes = {eqn.params["dimension"]: full[eqn.params["dimension"]]}
    elif name == "broadcast_in_dim":
        sizes = dict(zip(eqn.params["broadcast_dimensions"], shapes[0]))
    elif name in ELEMENTWISE and full:
        sizes = dict(enumerate(np.broadcast_shapes((1,) * len(full), *shapes)))
    else:
        return None
    shape = tuple(sizes.get(axis, 1) for axis in range(len(full)))
    return None if shape == full else shape


def plain_bytes(shape: Sequence[int], dtype: np.dtype) -> int:
    return math.ceil(math.prod(shape) * bits(dtype) / 8)


def tiled_bytes(shape: Sequence[int], dtype: np.dtype, chip: Chip) -> int:
    """What a TPU moves for a kernel's block or array. An (n, 1) array is as large as an (n, 128) one."""
    if chip.is_gpu or not math.prod(shape):
        return plain_bytes(shape, dtype)
    *leading, rows, lanes = (1, 1, *shape)
    return plain_bytes(
        (*leading, rows if rows <= 4 else round_up(rows, SUBLANES), round_up(lanes, LANES)), dtype
    )
