"""Run JAX code on torch's tensors through DLPack, which orders the two streams without the host."""

from collections.abc import Sequence
from typing import Any

import jax
import torch

from torch_pallas._private import jaxprs
from torch_pallas.backends.cpu.handoff import as_bytes, from_bytes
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
            return [
                as_bytes(y)
                for y in program(*(from_bytes(x, a.dtype) for x, a in zip(args, program.in_avals)))
            ]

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
