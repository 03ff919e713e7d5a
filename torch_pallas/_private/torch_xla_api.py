"""torch_xla's lazy graph. Nothing here imports torch_xla until it is called."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch


def _native() -> Any:
    import torch_xla

    return torch_xla._XLAC


def tpu_kind(device: torch.device) -> str | None:
    """Return the PJRT name of the chip behind an `xla` device, or None where it is not a TPU."""
    from torch_xla import runtime

    if (runtime.device_type() or "").upper() != "TPU":
        return None
    # Under SPMD the tensors are on a virtual device, so ask about a real one.
    return str(_native()._xla_device_kind(_native()._xla_get_runtime_devices()[0]))


def hlo_proto(lowered: Any) -> bytes:
    return bytes(lowered.compiler_ir("hlo").as_serialized_hlo_module_proto())


def computation_caller(name: str, proto: bytes) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
    """Return a function that adds the HLO module to the lazy graph, applied to a list of tensors."""
    computation = _native()._xla_op_computation_from_module_proto(name, proto)
    return functools.partial(_call, _native()._xla_user_computation, f"xla::{name}", computation)


def _call(function: Any, name: str, computation: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return function(name, tensors, computation)
