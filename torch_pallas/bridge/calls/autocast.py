"""Under `torch.autocast`, cast a call's tensors as `autocast=` or `torch.library.register_autocast` asks.

The casts come before the trace, since a function may not trace at all with the mixed dtypes that it is given.
"""

import functools
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torch_pallas._private import torch_state
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.keys.signature import mutated_of

# Given this for a handle, an op returns its operands, as they are once its autocast rule has run.
ECHO = "echo"


def is_asked_for(definition: Definition) -> bool:
    return definition.autocast is not False or torch_state.may_have_rules(definition.op.default)


def cast(
    definition: Definition, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    tensors: list[torch.Tensor] = []
    try:
        tree = trees.flatten((args, kwargs), torch.Tensor, tensors)
    except trees.Unhashable:
        # The call itself explains this, or else it is a nested one, on JAX's values.
        return args, kwargs
    dtypes = dtypes_for(definition, tree, tensors)
    if dtypes == [tensor.dtype for tensor in tensors]:
        return args, kwargs
    return trees.rebuild(tree, (tensor.to(dtype) for tensor, dtype in zip(tensors, dtypes)))


def dtypes_for(
    definition: Definition, tree: trees.Tree, tensors: Sequence[torch.Tensor]
) -> list[torch.dtype]:
    """Return the dtype that each tensor is to have. One that is updated in place keeps its own."""
    dtypes = [tensor.dtype for tensor in tensors]
    if not tensors or not is_on(tensors[0].device):
        return dtypes
    device, wanted = tensors[0].device, definition.autocast
    ambient = torch.get_autocast_dtype(device.type)
    if wanted is not False:
        wanted = ambient if wanted is True else wanted
        # As torch's own rules do, this leaves float64 alone.
        dtypes = [wanted if dtype.is_floating_point and dtype != torch.float64 else dtype for dtype in dtypes]
    if rule := torch_state.autocast_rule(definition.op.default, device.type):
        dtypes = list(_by_rule(definition.op.default, rule, device, ambient, tuple(dtypes)))
    for position in mutated_of(definition, tree) if definition.mutates else ():
        dtypes[position] = tensors[position].dtype
    return dtypes


def is_on(device: torch.device) -> bool:
    return bool(torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type))


@functools.lru_cache(1024)
def _by_rule(
    op: torch_state.Op,
    rule: Hashable,
    device: torch.device,
    ambient: torch.dtype,
    dtypes: tuple[torch.dtype, ...],
) -> tuple[torch.dtype, ...]:
    """Find the dtypes that a registered autocast rule casts to by running it, since torch does not expose them."""

    def echo() -> tuple[torch.dtype, ...]:
        with torch.inference_mode(), torch.autocast(device.type, ambient):
            empty = [torch.empty(0, dtype=dtype, device=device) for dtype in dtypes]
            return tuple(tensor.dtype for tensor in op(empty, ECHO))

    # A new thread is outside the caller's modes, tracers and transforms.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(echo).result()
