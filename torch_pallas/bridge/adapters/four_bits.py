"""torch's 4-bit types. Programs take and give their bytes, and the user's function sees the numbers.

torch.float4_e2m1fn_x2 of shape [..., n]      is      jnp.float4_e2m1fn of shape [..., 2 * n], low half first
torch.int4 and torch.uint4                    are     jnp.int4 and jnp.uint4, in the low half of each byte
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from torch_pallas._private.types import Array, Shaped
from torch_pallas.backends.dtypes import FOUR_BITS
from torch_pallas.backends.place import Runner
from torch_pallas.errors import KernelError

_TO_TORCH = {ours: theirs for theirs, ours in FOUR_BITS.items()}


def torch_dtype(array: Shaped) -> torch.dtype | None:
    return _TO_TORCH.get(array.dtype)


def unpacked(data: Array, dtype: torch.dtype) -> Array:
    """Return a tensor's 4-bit elements, given the bytes that the program takes for it."""
    if dtype not in FOUR_BITS:
        return data
    if not dtype.is_floating_point:
        return data.astype(FOUR_BITS[dtype])
    return lax.bitcast_convert_type(data, FOUR_BITS[dtype]).reshape(
        *data.shape[:-1], 2 * (1, *data.shape)[-1]
    )


def packed(array: Array, name: str) -> Array:
    if (dtype := torch_dtype(array)) is None:
        return array
    if not dtype.is_floating_point:
        return lax.bitcast_convert_type(jnp.asarray(array).astype(np.int8), np.uint8)
    if (1, *array.shape)[-1] % 2:
        raise KernelError(
            f"`{name}` is {array.dtype}{list(array.shape)}, and torch packs such numbers in pairs along the last axis.",
            remedy="Pad that axis to an even size, or cast the result.",
        )
    return lax.bitcast_convert_type(array.reshape(*array.shape[:-1], array.shape[-1] // 2, 2), np.uint8)


def adapt(run: Runner, dtypes: Sequence[torch.dtype]) -> Runner:
    """Let a runner of bytes take any 4-bit tensors, and give results of `dtypes`."""

    def adapted(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = run([x.detach().view(torch.uint8) if x.dtype in FOUR_BITS else x for x in tensors])
        return [x.view(dtype) if dtype in FOUR_BITS else x for x, dtype in zip(results, dtypes)]

    return adapted
