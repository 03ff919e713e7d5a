"""Recognise index arrays such as `start + jnp.arange(n)`, so that a masked access can move a box.

Kernels in Triton's style index that way throughout, and a gather or scatter costs many times as much.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation
from torch_pallas.executor.indices import Index, index, plus


@dataclass(frozen=True)
class Ramp:
    """An integer array that counts up by one along `axis` from `start`, or that is `start` throughout."""

    start: Index
    axis: int | None = None


def _ramp_of(atom: Any, makers: Mapping[Any, Equation], read: Callable[[Any], Any]) -> Ramp | None:
    if atom.aval.dtype not in (np.int32, np.int64):
        return None
    if atom.aval.shape == ():
        return Ramp(index(read(atom)))
    eqn = None if jaxprs.is_literal(atom) else makers.get(atom)
    name = "" if eqn is None else eqn.primitive.name
    if eqn is None or name not in ("iota", "add", "broadcast_in_dim", "broadcast_to", "convert_element_type"):
        return None
    if name == "iota":
        return Ramp(0, eqn.params["dimension"])
    parts = []
    for operand in eqn.invars:
        part, shape = _ramp_of(operand, makers, read), operand.aval.shape
        if part is None:
            return None
        places = eqn.params.get("broadcast_dimensions", range(atom.aval.ndim - len(shape), atom.aval.ndim))
        parts.append(
            Ramp(part.start, None if part.axis is None or shape[part.axis] == 1 else places[part.axis])
        )
    if name != "add":
        return parts[0]
    axes = [part.axis for part in parts if part.axis is not None]
    return Ramp(plus(parts[0].start, parts[1].start), *axes) if len(axes) < 2 else None


def as_slices(
    eqn: Equation, access: refs.Access, makers: Mapping[Any, Equation], read: Callable[[Any], Any]
) -> Any:
    """Return the transforms of `access`, with slices for the last one's index arrays if they pick a box."""
    *earlier, last = access.transforms or [None]
    if not isinstance(last, refs.Indexer) or not last.int_indexer_shape:
        return access.transforms
    atoms = refs.decode_access(eqn, eqn.invars).transforms[-1].indices
    places = [n for n, atom in enumerate(atoms) if not isinstance(atom, pl.Slice)]
    found = {n: _ramp_of(atoms[n], makers, read) for n in places}
    ramps = {n: ramp for n, ramp in found.items() if ramp is not None}
    axes, sizes = [ramp.axis for ramp in ramps.values() if ramp.axis is not None], last.int_indexer_shape
    if len(ramps) <= places[-1] - places[0] or axes != list(range(len(sizes))):
        return access.transforms
    parts = list(last.indices)
    for n, ramp in ramps.items():
        parts[n] = ramp.start if ramp.axis is None else pl.Slice(ramp.start, sizes[ramp.axis])
    return (*earlier, refs.Indexer(tuple(parts), last.shape, ()))
