"""torch_xla's lazy graph. Nothing here imports torch_xla until it is called."""

import contextlib
import functools
import gc
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_pallas._private import hardware
from torch_pallas.errors import KernelError

_NARROWING = {
    **dict.fromkeys([torch.float32, torch.float64], ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")),
    **dict.fromkeys([torch.int64, torch.uint64], ("XLA_USE_32BIT_LONG",)),
}
_XLA_TYPES = {
    torch.bool: "pred",
    torch.bfloat16: "bf16",
    **{getattr(torch, f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"s{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"u{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"complex{bits}"): f"c{bits}" for bits in (64, 128)},
}


def _native() -> Any:
    import torch_xla

    return torch_xla._XLAC


def tpu_kind(device: torch.device) -> str | None:
    """Return the PJRT name of the chip behind an `xla` device, or None where it is not a TPU."""
    from torch_xla import runtime

    if (runtime.device_type() or "").upper() != "TPU":
        return None
    return _kind(_native()._xla_device_kind, str(device), runtime.is_spmd())


@functools.cache
def _kind(ask: Callable[[str], str], device: str, is_spmd: bool) -> str:
    try:
        return ask(device)
    except RuntimeError as error:
        if not is_spmd:
            raise
        # Every torch device is then the virtual one, which has no kind.
        if chip := hardware.tpu() or hardware.declared_tpu():
            return f"TPU {chip}"
        raise KernelError(
            "In SPMD mode torch_xla does not say which TPU this is, and the PCI bus lists none.",
            remedy="Name it, as in TPU_ACCELERATOR_TYPE=v5litepod-8.",
        ) from error


def switch_that_narrows(dtype: torch.dtype) -> str | None:
    """Return the variable, if one is set, under which the graph holds such tensors in a narrower type."""
    # This is how torch_xla parses the variable.
    is_set = lambda name: re.match(r"true$|\s*[+-]?0*[1-9]", os.environ.get(name, ""))
    return next(filter(is_set, _NARROWING.get(dtype, ())), None)


def spmd_devices() -> int | None:
    """Return how many devices each graph is partitioned over, or None outside SPMD mode."""
    from torch_xla import runtime

    return int(runtime.global_runtime_device_count()) if runtime.is_spmd() else None


def has_peers() -> bool:
    """Whether other processes run the same program."""
    from torch_xla import runtime

    return bool(runtime.process_count() > 1)


def compute(tensors: Sequence[torch.Tensor], wait: bool) -> None:
    """Run the graph of these tensors alone. What else the caller has traced stays lazy."""
    _native()._xla_sync_multi(list(tensors), devices=[], wait=wait, sync_xla_data=True)
    if wait:
        _native()._xla_wait_device_ops(devices=[])


def is_split(tensor: torch.Tensor) -> bool:
    """Whether the tensor is known to be sharded. One that the graph has yet to compute may become so."""
    return "devices=" in _native()._get_xla_sharding_spec(tensor)


def hlo_proto(lowered: Any) -> bytes:
    return bytes(lowered.compiler_ir("hlo").as_serialized_hlo_module_proto())


def computation_caller(name: str, proto: bytes) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
    """Return a function that adds the HLO module to the lazy graph, applied to a list of tensors."""
    computation = _native()._xla_op_computation_from_module_proto(name, proto)
    return functools.partial(_call, _native()._xla_user_computation, f"xla::{name}", computation)


def _call(function: Any, name: str, computation: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return function(name, tensors, computation)


def live_tensors() -> list[torch.Tensor]:
    """Return the `xla` tensors that Python can still reach, and their gradients."""
    reachable = [
        item
        for item in gc.get_objects()
        if issubclass(type(item), torch.Tensor) and item.device.type == "xla"
    ]
    plain = [tensor for tensor in reachable if type(tensor) in (torch.Tensor, torch.nn.Parameter)]
    # What a custom op returned lives on inside torch's functional wrapper, where the user cannot reach it.
    plain = [tensor for tensor in plain if torch._is_functional_tensor(tensor)] or plain
    grads = [tensor.grad for tensor in plain if is_leaf(tensor) and tensor.grad is not None]
    return list({id(tensor): tensor for tensor in (*plain, *grads)}.values())


def refresh_views() -> None:
    """Put each view of an updated tensor into the lazy graph. torch otherwise waits until the view is used."""
    for tensor in filter(torch._is_functional_tensor, live_tensors()):
        torch._sync(tensor)


def snapshot(tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    """Return a function that gives `tensors` their present values back, and keeps views tied to their bases."""
    bases = [tensor._base if tensor._is_view() else tensor for tensor in tensors]
    saved = [(base, base.detach().clone()) for base in bases]

    def restore() -> None:
        refresh_views()
        for base, value in [(base, value) for base, value in saved if pending([base])]:
            if (base.shape, base.dtype) == (value.shape, value.dtype):
                base.detach().copy_(value)
            else:
                base.data = value
        refresh_views()
        _native()._xla_sync_multi(pending([*bases, *tensors]), devices=[], wait=True)

    return restore


def is_leaf(tensor: torch.Tensor) -> bool:
    """`Tensor.is_leaf` raises for a parameter's view that was made under `no_grad`, once the parameter is updated."""
    return not (tensor._is_view() and tensor._base.requires_grad) and tensor.is_leaf


def tensor_id(tensor: torch.Tensor) -> int:
    """Identifies the tensor's present value. An update in place gives it another."""
    return int(_native()._xla_get_tensor_id(tensor))


def pending(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return those that the lazy graph has yet to compute."""
    flags = _native()._check_tensor_need_materialization(list(tensors))
    return list({tensor_id(tensor): tensor for tensor, flag in zip(tensors, flags) if flag}.values())


def without_memory(shape: Sequence[int], dtype: torch.dtype) -> tuple[torch.Tensor, int]:
    """Return a tensor that has no values, and the `tensor_id` of the graph's argument that it stands for.

    Reading a bare placeholder aborts the process, and `mark_sharding` reads it. Behind a view, which lowers to
    nothing, a read is an execution like any other, which `only_tracing` refuses.
    """
    from torch_xla.core import xla_builder

    name = _XLA_TYPES.get(dtype) or "f8" + str(dtype).partition("_")[2]
    try:
        placeholder = _native()._xla_create_placeholder_tensor(xla_builder.mkshape(name, tuple(shape)).shape)
    except RuntimeError as error:
        raise KernelError(f"torch_xla has no tensors of {dtype}.") from error
    return torch.view_copy(placeholder, shape), tensor_id(placeholder)


def drop_pending() -> None:
    """Forget all that the lazy graph has yet to compute."""
    _native()._clear_pending_irs(str(torch.empty(0, device="cpu").to("xla").device))


def graph_of(outputs: Sequence[torch.Tensor]) -> tuple[str, list[int]]:
    """Return the StableHLO that computes `outputs`, and the `tensor_id` of each of its arguments."""
    from torch_xla.core import xla_model

    return xla_model.get_stablehlo(list(outputs)), list(
        _native()._get_tensors_xla_device_data_node(list(outputs))[0]
    )


def is_eager() -> bool:
    return bool(_native()._get_use_eager_mode())


@contextlib.contextmanager
def one_step() -> Iterator[None]:
    """In eager mode, run the block as one graph. Only the end of a step reuses the memory of an updated tensor."""
    import torch_xla

    _native()._set_use_eager_mode(False)
    try:
        yield
        torch_xla.sync()
    finally:
        _native()._set_use_eager_mode(True)


def run_pending() -> bool:
    """Start all that the lazy graph holds, so that nothing is left which needs the old value of a buffer."""
    import torch_xla

    torch_xla.sync(reset_scope=False)
    return True


def donated(tensor: torch.Tensor) -> torch.Tensor:
    """In a graph for `openxla`, return an input whose memory the results may take. Dynamo traces this."""
    return torch.ops.xla.dynamo_set_buffer_donor_(tensor, True)


@contextlib.contextmanager
def only_tracing() -> Iterator[None]:
    """In this context the graph only grows: whatever would run it raises a `RuntimeError`."""
    native = _native()
    allowed, eager = native._get_allow_execution(), native._get_use_eager_mode()
    native._set_allow_execution(False)
    native._set_use_eager_mode(False)
    try:
        yield
    finally:
        native._set_allow_execution(allowed)
        native._set_use_eager_mode(eager)
