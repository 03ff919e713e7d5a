"""Changes of shape that are several simpler ones."""

from typing import Any

from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.rewrites.rules import Decompositions
from torch_pallas.rewrites.values import Site

RULES = Decompositions()


@RULES.of("stack", "as a concatenation")
def _stack(site: Site, *parts: Any) -> Any:
    axis = site.params["axis"]
    return lax.concatenate([lax.expand_dims(part, [axis]) for part in parts], axis)


@RULES.of("unstack", "as slices")
def unstack(site: Site, x: Array) -> list[Any]:
    axis = site.params["axis"]
    return [lax.index_in_dim(x, index, axis, keepdims=False) for index in range(x.shape[axis])]


@RULES.of("reshape", "as a transpose and a reshape")
def permuted_reshape(site: Site, x: Array) -> Any:
    return x.transpose(site.params["dimensions"]).reshape(site.params["new_sizes"])
