"""`mutates=`: the function returns new values for some arguments, and we store them in the caller's tensors."""

from collections.abc import Sequence

import torch

from torch_pallas._private import torch_state
from torch_pallas.backends.dtypes import FOUR_BITS
from torch_pallas.bridge.keys.signature import Signature, caller
from torch_pallas.errors import KernelError


def check_writable(signature: Signature, tensors: Sequence[torch.Tensor]) -> None:
    """Refuse, before anything is written, whatever would make one of the stores fail or be ambiguous."""
    for position in signature.mutated:
        tensor, fault = tensors[position], None
        root = torch_state.root_of(tensor)
        if torch.is_grad_enabled() and root.requires_grad and root.is_leaf:
            fault = "is a leaf that requires grad: call the kernel under torch.no_grad()"
        elif tensor.is_inference() and not torch.is_inference_mode_enabled():
            fault = "was made under inference_mode, so it can be updated only there"
        elif (
            any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride()))
            and tensor.numel()
        ):
            fault = "is expanded, so its elements share memory: pass a .clone()"
        elif sum(tensors[other] is tensor for other in signature.mutated) > 1:
            fault = "is passed twice, so it would get two new values"
        if fault:
            raise KernelError(
                f"{signature.definition.name} updates `{signature.names[position]}` in place, but it {fault}.",
                location=caller(),
            )


def store(
    mutated: Sequence[int], tensors: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """Write the new values to the caller's tensors, and return the other results."""
    for position, result in zip(mutated, results):
        if result is tensors[position]:
            torch.autograd.graph.increment_version(result)
        else:
            copy(tensors[position], result)
    return list(results[len(mutated) :])


def copy(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """`Tensor.copy_`, also for torch's 4-bit dtypes, which torch cannot copy."""
    if tensor.dtype in FOUR_BITS:
        tensor, value = tensor.view(torch.uint8), value.view(torch.uint8)
    tensor.copy_(value)


def operands(mutated: Sequence[int], tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return the tensors to run on. A backward may need the old values, so it gets copies of them."""
    if not torch.is_grad_enabled() or not any([tensor.requires_grad for tensor in tensors]):  # noqa: C419
        return tensors
    return [tensor.clone() if position in mutated else tensor for position, tensor in enumerate(tensors)]
