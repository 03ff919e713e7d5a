"""Run JAX code on torch's tensors through DLPack, which orders the two streams without the host."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax import lax

from torch_pallas._private import jaxprs
from torch_pallas.backends.dtypes import TO_TORCH, is_float8
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.program import Program


class Exchange:
    """A program compiled for one JAX device."""

    def __init__(self, program: Program, device: Any) -> None:
        for aval in (*program.in_avals, *program.out_avals):
            if aval.dtype not in TO_TORCH:
                raise UnsupportedError(
                    f"{program.name} keeps a value of type {aval.dtype} across a kernel, and torch has no such type.",
                    location=program.location,
                    remedy="Make that value after the kernel, or keep its raw data instead.",
                )

        def on_bytes(*args: Any) -> list[Any]:
            results = program(*(_bitcast(x, a.dtype, a.dtype) for x, a in zip(args, program.in_avals)))
            return [_bitcast(y, y.dtype, np.uint8) for y in results]

        self._program, self._device, self._function = program, device, jax.jit(on_bytes)

    def borrow(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the results as tensors whose memory is still JAX's."""
        with jaxprs.x64(self._program.x64), jax.default_device(self._device):
            arrays = [
                jax.dlpack.from_dlpack(x.view(torch.uint8) if is_float8(x.dtype) else x) for x in tensors
            ]
            results = self._function(*arrays)
        return [
            torch.from_dlpack(y).view(TO_TORCH[a.dtype]) for y, a in zip(results, self._program.out_avals)
        ]


def _bitcast(array: Any, declared: Any, dtype: Any) -> Any:
    """Older DLPack has no 8-bit floats, so an array that is `declared` as one crosses as bytes."""
    return lax.bitcast_convert_type(array, dtype) if is_float8(declared) else array
