"""Parts of a ref whose place is known while tracing, and whether several of them cover another."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.jaxprs import Equation, Var
from torch_pallas.ir import loops
from torch_pallas.ir.scalars import Known, apply_known, lookup

Box = tuple[tuple[int, int], ...]  # a start and a stop for each dimension

_MOST_CELLS = 2**16


def boxes_of(transforms: Sequence[Any], env: dict[Var, Known]) -> list[Box]:
    """The boxes that an access takes for each value of its starts. Empty where they are not known."""
    if len(transforms) != 1 or not isinstance(transforms[0], refs.Indexer) or not transforms[0].indices:
        return []
    starts, lengths = [], []
    for index in transforms[0].indices:
        start, length, stride = (
            (index.start, index.size, index.stride) if isinstance(index, pl.Slice) else (index, 1, 1)
        )
        known = lookup(env, start) if hasattr(start, "aval") else np.asarray(start)
        if known is None or stride != 1 or not isinstance(length, int) or getattr(start, "shape", ()):
            return []
        starts.append(known)
        lengths.append(length)
    corners = np.stack(np.broadcast_arrays(*starts), axis=-1).reshape(-1, len(starts))
    if len(corners) > _MOST_CELLS or (corners < 0).any() or (corners + lengths > transforms[0].shape).any():
        return []
    return [tuple((int(at), int(at) + n) for at, n in zip(corner, lengths)) for corner in corners]


def swept_by(loop: Equation, outer: dict[Var, Known]) -> Iterator[tuple[Any, list[Box]]]:
    """Yield each ref among the operands of a loop of known length, with boxes that it surely stores to."""
    body, operands = jaxprs.bindings(loop)[-1]
    fixed_number = lambda atom: None if (known := lookup(outer, atom)) is None or known.ndim else known
    if loop.primitive.name == "scan":
        fixed, counters, turns = jaxprs.scan_counts(loop)[0], loops.scan_counters(loop), loop.params["length"]
    elif (counted := loops.while_counter(loop)) is not None:
        fixed, counters = loop.params["body_nconsts"], [counted[0]]
        start, stop = fixed_number(operands[body.invars[fixed + counted[0]]]), fixed_number(counted[1])
        turns = 0 if start is None or stop is None else stop - start
    else:
        return
    if not 0 < turns <= _MOST_CELLS:
        return
    env = {var: fixed_number(operands[var]) for var in body.invars[:fixed]}
    for counter in (body.invars[fixed + position] for position in counters):
        start = fixed_number(operands[counter])
        env[counter] = None if start is None else start + np.arange(turns)
    for eqn in body.eqns:
        env.update(zip(eqn.outvars, apply_known(eqn, [lookup(env, atom) for atom in eqn.invars], ())))
        if eqn.primitive.name == "swap" and eqn.invars[0] in operands:
            yield operands[eqn.invars[0]], boxes_of(refs.decode_access(eqn, eqn.invars).transforms, env)


def covered(box: Box, parts: Sequence[Box]) -> bool:
    volume = lambda sides: math.prod(stop - start for start, stop in sides)
    if not parts or sum(map(volume, parts)) < volume(box):
        return False
    cuts = [np.unique([side, *(part[axis] for part in parts)]) for axis, side in enumerate(box)]
    if math.prod(map(len, cuts)) > _MOST_CELLS:
        return False
    cells = np.zeros([len(cut) - 1 for cut in cuts], bool)
    cells_of = lambda sides: tuple(slice(*np.searchsorted(cut, side)) for cut, side in zip(cuts, sides))
    for part in parts:
        cells[cells_of(part)] = True
    return bool(cells[cells_of(box)].all())
