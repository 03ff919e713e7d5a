"""Reductions with a function of the user's."""

from typing import Any

import jax.numpy as jnp

from torch_pallas.ir.interpret import lifted
from torch_pallas.rewrites.rules import Decompositions
from torch_pallas.rewrites.values import Site

RULES = Decompositions()


@RULES.of("reduce", "as halvings")
def _reduce(site: Site, *args: Any) -> list[Any]:
    """Combine neighbours until one is left, so that the elements keep their order."""
    count, shape, axes = len(site.eqn.outvars), site.out.shape, sorted(site.params["dimensions"])
    combine = lifted(site.params["jaxpr"], len(shape) + 1)
    rows = [jnp.moveaxis(x, axes, range(len(axes))).reshape(-1, *shape) for x in args[:count]]
    starts = [jnp.full((1, *shape), start) for start in args[count : 2 * count]]
    while len(rows[0]) > 1:
        even = len(rows[0]) // 2 * 2
        paired = combine(*(x[first:even:2] for first in (0, 1) for x in rows))
        rows = [jnp.concatenate([pairs, x[even:]]) for pairs, x in zip(paired, rows)]
    return [x[0] for x in (combine(*starts, *rows) if len(rows[0]) else starts)]
