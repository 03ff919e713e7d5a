"""Find the entry that makes a table of lengths or counts "full": the kernel then just covers its arrays.

    fori_loop(0, cdiv(lengths[b], 16), lambda j: ... pages[b, j] ...)     with `pages` of (8, 256): 4096

No kernel says what its tables mean, so entries are tried, each four times the last, and then bisected.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

UNLIMITED = 4**12  # for a kernel that itself limits the work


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
