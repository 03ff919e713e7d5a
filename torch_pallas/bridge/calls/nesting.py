"""A kernel called from another kernel's function, and so on JAX's values."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import torch

from torch_pallas._private import jaxprs
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.keys.signature import signature_of_arrays
from torch_pallas.bridge.traces.backward_rule import with_rule
from torch_pallas.bridge.traces.tracing import trace_once
from torch_pallas.bridge.tuning import automatic


def is_nested(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    arrays: list[Any] = []
    try:
        trees.flatten((tuple(args), dict(kwargs)), (*trees.ARRAYS, torch.Tensor), arrays)
    except trees.Unhashable:
        return False
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


def call(definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return what the function returns, with the user's backward attached."""
    kwargs = {**kwargs, **automatic.for_nested_call(definition, args, kwargs)}
    if definition.rule is None:
        return definition.function(*args, **kwargs)
    arrays: list[Any] = []
    tree = trees.flatten((tuple(args), dict(kwargs)), jax.Array, arrays)
    signature = signature_of_arrays(definition, tree, arrays)
    traced = trace_once(signature, jaxprs.x64_enabled())
    return trees.rebuild(traced.results, iter(with_rule(signature, traced)(*arrays)))
