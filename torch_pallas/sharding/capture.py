"""A call on DTensors, as Dynamo traces it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_pallas._private.types import Array
from torch_pallas.bridge.calls.capture import put_together, take_apart
from torch_pallas.bridge.calls.constants import constant
from torch_pallas.sharding.dtensors import OnDeviceMesh, run


def call(runner: OnDeviceMesh, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    layout = constant(OnDeviceMesh.layout, runner, args, kwargs)
    return run(runner.kernel, runner.mesh, layout, _opened, (args, kwargs))


def _opened(value: Array) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    tensors: list[Any] = []
    parts = take_apart(value, tensors)
    return tensors, lambda others: put_together(_with_leaves(parts), iter(others))


def _with_leaves(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    kind, context, children = parts
    if isinstance(context, torch.Tensor):
        return "leaf", None, ()
    return kind, context, tuple([_with_leaves(child) for child in children])
