"""Find refs that a loop only adds to. Its steps can then run at once, and their terms be summed."""

import collections
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Equation
from torch_pallas.ir.traits import for_sums
from torch_pallas.ir.window import covers


def total(terms: Any) -> Any:
    """Sum along the first dimension, where each term may itself be a sum of rows.

    XLA would join the two sums into one over two dimensions, which its older CPU compiler does not vectorize.
    """
    (half, odd), terms = divmod(len(terms), 2), terms.astype(for_sums(terms.dtype))
    pairs = (terms[:half] + terms[half : 2 * half]).sum(0, dtype=terms.dtype)
    return pairs + terms[-1] if odd else pairs


def only_added_to(ref: Any, eqns: Sequence[Equation]) -> bool:
    """Whether all that `eqns` do with the variable `ref` is `ref[...] += term`, once."""
    users = collections.defaultdict(list)
    for eqn in eqns:
        for var in jaxprs.variables(eqn.invars):
            users[var].append(eqn)
    accesses = users[ref]
    names = [eqn.primitive.name for eqn in accesses]
    if not jnp.issubdtype(ref.aval.dtype, jnp.number) or names not in (["addupdate"], ["get", "swap"]):
        return False
    if names == ["addupdate"]:
        return all(
            isinstance(t, refs.Indexer)
            for t in refs.decode_access(accesses[0], accesses[0].invars).transforms
        )
    load, store = accesses
    if not all(covers(refs.decode_access(eqn, eqn.invars).transforms) for eqn in accesses):
        return False
    adds = users[load.outvars[0]]
    if len(adds) != 1 or adds[0].primitive.name not in ("add", "add_any") or users[store.outvars[0]]:
        return False
    result = adds[0].outvars[0]
    same_shape = load.outvars[0].aval.shape == result.aval.shape
    return same_shape and store.invars[1] is result and len(users[result]) == 1
