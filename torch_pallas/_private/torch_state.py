"""What torch is in the middle of: modes, transforms, tracers and the profiler."""

import ctypes
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeVar

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

Function = TypeVar("Function", bound=Callable[..., Any])
Op: TypeAlias = torch._ops.OpOverload

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)

in_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
is_any_autocast_on: Callable[[], bool] = torch._C._is_any_autocast_enabled

# While any of these is true, something watches the dispatcher and must see our custom op.
OBSERVERS: tuple[Callable[[], Any], ...] = (
    torch._C._len_torch_dispatch_stack,
    torch._C._is_torch_function_mode_enabled,
    torch._C._is_tracing,
    in_func_transform,
    is_profiling,
)
# The (object, attribute) that is zero or more inside `torch.autograd.forward_ad.dual_level`.
FORWARD_AD_LEVEL = (forward_ad, "_current_level")

# An op's kernel under this dispatch key is the first to run while any `torch.func` transform is on.
TRANSFORMS_KEY = "FuncTorchDynamicLayerFrontMode"

to_dlpack: Callable[[torch.Tensor], Any] = torch._C._to_dlpack
from_dlpack: Callable[[Any], torch.Tensor] = torch._C._from_dlpack


def in_forward_ad() -> bool:
    return bool(getattr(*FORWARD_AD_LEVEL) >= 0)


def is_carrying_tangents() -> bool:
    """Forward mode is on, and this is not the forward of an autograd.Function, which turns it off."""
    return in_forward_ad() and bool(torch._C._is_fwd_grad_enabled())


def below_autograd() -> AbstractContextManager[Any]:
    return torch._C._AutoDispatchBelowAutograd()


def unobserved() -> AbstractContextManager[Any]:
    """A context in which torch calls reach no mode, and so give real results even under fake tensors."""
    return torch.utils._python_dispatch._disable_current_modes()


def pytree_node(kind: type) -> Any:
    """Return the `flatten_fn` and `unflatten_fn` that torch has for a type, or None."""
    return _pytree.SUPPORTED_NODES.get(kind)


def may_have_rules(op: Op) -> bool:
    """A quick test that is true of every op that `torch.library.register_autocast` was used on."""
    return bool(op.py_kernels)


def autocast_rule(op: Op, device_type: str) -> Callable[..., object] | None:
    """Return what `torch.library.register_autocast` registered for the device, if it is still in force."""
    name = f"Autocast{torch._C._dispatch_key_for_device(device_type)}"
    key = getattr(torch._C.DispatchKey, name, None)
    is_registered = key in op.py_kernels and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return op.py_kernels[key] if is_registered else None


def version_of(tensor: torch.Tensor) -> int | None:
    """How often the tensor has been updated in place. torch does not count that under `inference_mode`."""
    return None if tensor.is_inference() else tensor._version


def root_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that a view is a view of. Any other tensor is its own root."""
    return tensor if tensor._base is None else tensor._base


def is_observed() -> bool:
    for observer in OBSERVERS:  # noqa: SIM110 (a generator costs more than the probes)
        if observer():
            return True
    return False


def is_recording_graph() -> bool:
    """Whether `make_fx` or `torch.jit.trace` is writing the ops that run into a graph."""
    proxy = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return proxy is not None or torch._C._is_tracing()


def compile_as(instance: Any, function: Callable[..., Any]) -> None:
    """Make `torch.compile(instance)` compile `function`, under a code object of its own.

    Dynamo counts recompilations by code object, and would otherwise count all kernels as one.
    """
    function.__code__ = function.__code__.replace()
    instance._torchdynamo_orig_callable = function
    instance._torchdynamo_wrapper_id = id(instance)


def bare_apply(function: type) -> Callable[..., Any]:
    """Return an autograd.Function's `apply` without its Python preamble, which is only for `torch.func`."""
    return super(torch.autograd.Function, function).apply


def opaque_to_dynamo(function: Function) -> Function:
    """Where Dynamo is active and has not inlined `function`, run it and all that it calls as plain Python.

    Unlike `torch.compiler.disable`, this costs nothing per call and does not import Dynamo.
    """
    frames = torch._C._dynamo.eval_frame
    skipped = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skipped)
    return function


is_legacy_batched: Callable[[torch.Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor


def legacy_batch_level() -> int:
    """The innermost level of the older vmap, which `is_grads_batched` and `vectorize=True` still use."""
    level = torch._C._vmapmode_increment_nesting() - 1
    torch._C._vmapmode_decrement_nesting()
    return int(level)


def legacy_unbatch(tensor: torch.Tensor) -> torch.Tensor:
    return torch._remove_batch_dim(tensor, legacy_batch_level(), 0, 0)


def legacy_batch(tensor: torch.Tensor) -> torch.Tensor:
    return torch._add_batch_dim(tensor, 0, legacy_batch_level())


def outside_transforms(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Unwrap the tensors of `torch.func` transforms that have returned, as `vjp`'s has before its backward."""
    return [torch._C._functorch.unwrap_if_dead(tensor) for tensor in tensors]


def address_of(symbol: str) -> int:
    """Find a function of one of the libraries that torch has loaded, such as its OpenMP runtime."""
    return ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), symbol), ctypes.c_void_p).value or 0
