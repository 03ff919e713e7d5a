"""Pass memory between torch's CPU tensors and JAX's CPU arrays, with no copy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_pallas._private import torch_state, xla_cpu
from torch_pallas.backends.place import Runner
from torch_pallas.native import NATIVE

# XLA's CPU code assumes this of every buffer.
ALIGNMENT = 64


def to_jax(tensor: torch.Tensor, device: Any = None) -> Any:
    address = tensor.data_ptr()
    if (
        not address
        or address % ALIGNMENT
        or not tensor.is_contiguous()
        or tensor.is_neg()
        or tensor.is_conj()
    ):
        tensor = packed(tensor)
    return xla_cpu.import_buffer(torch_state.to_dlpack(tensor), device or xla_cpu.device(), None)


def packed(tensor: torch.Tensor) -> torch.Tensor:
    """Return a contiguous, aligned copy."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())


def to_torch(array: Any) -> torch.Tensor:
    return torch_state.from_dlpack(xla_cpu.export_buffer(array.block_until_ready()))


def on_tensors(function: Callable[[list[Any]], Sequence[Any]], device: Any = None) -> Runner:
    return lambda tensors: [to_torch(array) for array in function([to_jax(t, device) for t in tensors])]


def executable_runner(executable: Any) -> Runner:
    executable, device = xla_cpu.on_direct_device(executable), xla_cpu.direct_device()
    if NATIVE is None:
        return on_tensors(functools.partial(xla_cpu.execute, executable), device)
    to_buffer = torch_state.to_dlpack, packed, xla_cpu.import_buffer
    from_buffer = xla_cpu.export_buffer, torch_state.from_dlpack
    return NATIVE.cpu_runner(executable.execute_sharded, device, *to_buffer, *from_buffer)
