"""`mutates=`: the function returns new values for some arguments, and we store them in the caller's tensors."""

from collections.abc import Sequence

import torch

from torch_pallas._private import torch_state
from torch_pallas.backends.dtypes import FOUR_BITS, TO_JAX
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.signature import Signature, caller
from torch_pallas.bridge.keys.trees import Tree
from torch_pallas.bridge.traces.tracing import Traced
from torch_pallas.errors import KernelError


def _entries(signature: Signature, results: Tree) -> tuple[Tree, ...]:
    """Split the function's result into one entry for each mutated argument, and then the rest."""
    names = signature.definition.mutates
    only = signature.arguments.get(names[0], (trees.NONE,))[0] if len(names) == 1 else None
    is_bare = only is not None and trees.leaf_paths(only) == trees.leaf_paths(results)
    return results.children if results.kind in ("tuple", "list") and not is_bare else (results,)


def returned_tree(signature: Signature, results: Tree) -> Tree:
    """Return the structure of what the caller gets."""
    if not signature.definition.mutates:
        return results
    rest = _entries(signature, results)[len(signature.definition.mutates) :]
    return trees.NONE if not rest else rest[0] if len(rest) == 1 else Tree("tuple", None, rest)


def faults_of(signature: Signature, traced: Traced) -> list[str]:
    """Return why the first results cannot be the new values."""
    definition = signature.definition
    entries = _entries(signature, traced.results)
    expected = [
        trees.leaf_paths(signature.arguments.get(name, (trees.NONE,))[0]) for name in definition.mutates
    ]
    faults = []
    if expected != [trees.leaf_paths(entry) for entry in entries[: len(expected)]]:
        faults.append(f"it returned {', '.join(trees.leaf_paths(traced.results, 'result'))}")
    for position, aval, dtype in zip(
        () if faults else signature.mutated, traced.program.out_avals, traced.dtypes
    ):
        spec = signature.specs[position]
        if (tuple(aval.shape), dtype) != spec:
            new, old = f"{TO_JAX[dtype]}{list(aval.shape)}", f"{TO_JAX[spec.dtype]}{list(spec.shape)}"
            faults.append(f"`{signature.names[position]}` is {old} and its new value is {new}")
    return faults


def check_results(signature: Signature, traced: Traced) -> None:
    definition = signature.definition
    if definition.mutates and (faults := faults_of(signature, traced)):
        raise KernelError(
            f"{definition.name} must return the new values of {', '.join(definition.mutates)} first, in that order.",
            location=definition.location,
            details=faults,
            remedy="Each new value has its argument's structure, shape and dtype. It may come later if it is aliased "
            'to the argument, is the only result of that shape, or is named, as in mutates={"state": 1}.',
        )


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
    """torch cannot copy its 4-bit types."""
    if tensor.dtype in FOUR_BITS:
        tensor, value = tensor.view(torch.uint8), value.view(torch.uint8)
    tensor.copy_(value)


def operands(mutated: Sequence[int], tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return the tensors to run on. A backward may need the old values, so it gets copies of them."""
    if not torch.is_grad_enabled() or not any([tensor.requires_grad for tensor in tensors]):  # noqa: C419
        return tensors
    return [tensor.clone() if position in mutated else tensor for position, tensor in enumerate(tensors)]
