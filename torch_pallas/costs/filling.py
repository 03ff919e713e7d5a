"""Values for tables that have none, which make the work full and even.

Group sizes share the rows evenly. Lengths and counts get the entry with which the kernel just covers its arrays:

    fori_loop(0, cdiv(lengths[b], 16), lambda j: ... pages[b, j] ...)     with `pages` of (8, 256): 4096

No kernel says what its tables mean, so entries are tried, each four times the last, and then bisected.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Atom
from torch_pallas.costs.registers import is_float, is_integer
from torch_pallas.ir.program import Program
from torch_pallas.ir.walk import Domain, Visit, walk

UNLIMITED = 4**12  # for a kernel that itself limits the work


class _Summed(Domain[int | None]):
    """The fact of a value is the position of the argument that it is, but for its dtype."""

    def __init__(self) -> None:
        self.found: set[int | None] = set()

    def unknown(self, var: Atom) -> None:
        return None

    def transfer(self, visit: Visit[int | None]) -> Sequence[int | None]:
        if visit.name == "cumsum":
            self.found.add(visit.args[0])
        is_same = (
            visit.name in ("convert_element_type", "copy", "max", "min") and len({*visit.args} - {None}) == 1
        )
        return [next(arg for arg in visit.args if arg is not None)] if is_same else self.unknowns(visit)


def even_groups(program: Program) -> dict[int, tuple[int, np.ndarray]]:
    """A vector of integers that goes into a `cumsum` is taken for group sizes. Return rows and sizes, by position.

    The rows are those of the longest matrix, or else the first dimension of the first array of floats.
    """
    avals, summed = program.in_avals, _Summed()
    vectors = [n for n, aval in enumerate(avals) if len(aval.shape) == 1 and is_integer(aval.dtype)]
    arrays = [
        aval.shape
        for aval in avals
        if len(aval.shape) > 1 and (is_float(aval.dtype) or aval.dtype.itemsize == 1)
    ]
    if not vectors or not arrays:
        return {}
    walk(program.jaxpr, summed, {jaxprs.opened(program.jaxpr).invars[n]: n for n in vectors})
    rows = max((shape[0] for shape in arrays if len(shape) == 2), default=arrays[0][0])
    counts = {n: avals[n].shape[0] for n in vectors if n in summed.found}
    return {
        n: (rows, np.diff(np.arange(count + 1) * rows // count))
        for n, count in counts.items()
        if 0 < count < rows
    }


class Reach(NamedTuple):
    """What a short run of the kernel showed."""

    work: float | None  # None if there was too much to follow
    shares: Mapping[int, float]  # for each index in the body, how far along its array it got


def fullest(probe: Callable[[int], Reach]) -> int:
    """1 if nothing bounds the work."""
    # An index that strays even for the least work, such as that of a prefetch, shows no bound.
    strays = {place for place, share in probe(1).shares.items() if share > 1}
    shares = lambda entry: {
        place: share for place, share in probe(entry).shares.items() if place not in strays
    }
    fits = lambda entry: max(shares(entry).values(), default=0) <= 1
    entry = 1
    while entry < UNLIMITED and fits(4 * entry) and probe(4 * entry).work is not None:
        entry *= 4
    if entry == UNLIMITED:
        return UNLIMITED if probe(entry).work == probe(entry // 4).work else 1
    if not fits(4 * entry):
        return _last(entry, 4 * entry, fits)
    # With too many turns to follow, go by the index that would be first to reach the end of its array.
    before, pairs = shares(entry // 4 or 1), shares(entry).items()
    lefts = [(1 - share) / (share - before[at]) for at, share in pairs if before.get(at, 1) < share < 1]
    if lefts:
        return round(entry + min(lefts) * (entry - entry // 4))
    # The kernel keeps its own indices in range, and goes round again.
    return _last(0, entry, lambda less: shares(less) != shares(entry)) + 1


def _last(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """`holds` is true of `low`, and false of `high`."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
