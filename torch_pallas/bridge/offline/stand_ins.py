"""Record a step that was given meta tensors: on copies of its arguments, with `xla` tensors that have no memory."""

import contextlib
import copy
import gc
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_pallas._private import torch_xla_api
from torch_pallas.backends.dtypes import TO_JAX
from torch_pallas.bridge.keys.signature import caller
from torch_pallas.errors import KernelError

PASS_THEM = "Pass each meta tensor, module and optimizer as an argument: tp.lower_step(step, model, optimizer, batch)."
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.FrameType)


def tensors_in(root: object) -> list[torch.Tensor]:
    """Those that a deep copy would reach."""
    tensors, seen, waiting = [], {id(root)}, [root]
    while waiting:
        item = waiting.pop()
        if issubclass(type(item), torch.Tensor):
            tensors.append(item)
        elif not issubclass(type(item), _OPAQUE):
            fresh = {id(inner): inner for inner in gc.get_referents(item) if id(inner) not in seen}
            seen.update(fresh)
            waiting += fresh.values()
    return tensors  # type: ignore[return-value]


def has_meta(root: object) -> bool:
    return any(tensor.is_meta for tensor in tensors_in(root))


class StandIns:
    """One for each tensor, so that tied weights stay tied and an optimizer keeps its model's parameters."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}  # the memo of `copy.deepcopy`
        self.sources: dict[
            int, int
        ] = {}  # by a stand-in's `id`, the `tensor_id` of the graph's argument behind it

    def copy_of(self, root: Any) -> Any:
        """What holds no tensor that needs a stand-in is left as it is."""
        # An optimizer counts its steps in scalars on the CPU, and reads them.
        needed = [t for t in tensors_in(root) if t.is_meta or t.dim() or t.device.type != "cpu"]
        for tensor in needed:
            if id(tensor) not in self._copies:
                self._copies[id(tensor)] = self._stand_in(tensor)
        try:
            return copy.deepcopy(root, self._copies) if needed else root
        except (TypeError, RuntimeError) as error:
            raise KernelError(
                "tp.lower_step works on a copy of what holds meta tensors, and cannot copy a "
                f"{type(root).__name__}: {error}",
                remedy="Pass the modules, optimizers and tensors that it holds as arguments of their own.",
            ) from error

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.dtype not in TO_JAX:
            raise KernelError(
                f"tp.lower_step cannot stand in for a {type(tensor).__name__} of {tensor.dtype}."
            )
        stand_in, source = torch_xla_api.without_memory(tensor.shape, tensor.dtype)
        if isinstance(tensor, torch.nn.Parameter):
            stand_in = torch.nn.Parameter(stand_in, tensor.requires_grad)
        self.sources[id(stand_in)] = source
        vars(stand_in).update(vars(tensor))
        return stand_in.requires_grad_(tensor.requires_grad)


@contextlib.contextmanager
def leaving_no_trace(existing: Sequence[torch.Tensor]) -> Iterator[None]:
    """A graph that reads a stand-in aborts the process if it runs, so none may outlive this context.

    The `existing` xla tensors get their values and gradients back, and any other that the step kept is emptied.
    """
    restore_values = torch_xla_api.snapshot(existing)
    grads = [(tensor, tensor.grad) for tensor in existing if torch_xla_api.is_leaf(tensor)]
    try:
        yield
    finally:
        restore_values()
        for tensor, grad in grads:
            tensor.grad = grad
        for tensor in torch_xla_api.live_tensors():
            if torch_xla_api.pending([tensor]):
                tensor.data = torch.empty(0, dtype=tensor.dtype, device="cpu").to(tensor.device)
        torch_xla_api.drop_pending()


@contextlib.contextmanager
def refusing_meta(always: bool) -> Iterator[None]:
    """Unless `always`, the step is watched only if some meta module exists."""
    if always or any(
        issubclass(type(item), torch.nn.Parameter) and item.is_meta for item in gc.get_objects()
    ):
        with register_optimizer_step_pre_hook(_refuse_meta_parameters), _RefusingMixtures():
            yield
    else:
        yield


class _RefusingMixtures(torch.overrides.TorchFunctionMode):
    """torch lets a product of an `xla` tensor and a meta one through, and it never reaches the graph."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        items = [item for each in given for item in (each if type(each) in (list, tuple) else [each])]
        if {"meta", "xla"} <= {item.device.type for item in items if isinstance(item, torch.Tensor)}:
            raise KernelError(
                "The step uses a meta tensor that is not among its arguments.",
                location=caller(),
                remedy=PASS_THEM,
            )
        return func(*args, **(kwargs or {}))


def _refuse_meta_parameters(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """It would find no gradients and do nothing, and the step would look cheaper than it is."""
    if any(parameter.is_meta for group in optimizer.param_groups for parameter in group["params"]):
        raise KernelError(
            f"The step's {type(optimizer).__name__} holds meta tensors, and is not an argument.",
            remedy=PASS_THEM,
        )


def as_meta(result: object) -> object:
    """Return the step's result with a meta tensor for each of its `xla` ones."""
    on_device = [tensor for tensor in tensors_in(result) if tensor.device.type == "xla"]
    copies = {
        id(tensor): torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in on_device
    }
    return copy.deepcopy(result, copies) if copies else result
