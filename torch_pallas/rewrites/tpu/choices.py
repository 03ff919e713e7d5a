"""Alternative lowerings for some operations. The search tries each, and keeps it if the estimate improves."""

import enum
from dataclasses import dataclass, field


class Way(enum.Enum):
    """Each value says what the way does, for reports."""

    ROW_LOADS = "gathered or scattered rows by one access for each"
    BYTE_PRODUCTS = "gathered by one-hot products of single bytes"
    LANE_GATHERS = "moved lanes by gathers within registers"
    STRIDED_ROWS = "moved rows by strided loads and stores"
    KEYS_ALONE = "sorted keys without their positions"
    DOWN_ROWS = "transposed, to scan or sort down the rows"
    SHORT_ERFC = "computed erf and erfc with one exponential"
    SHORT_FLOAT16 = "rounded to float16 by one addition, or as part of the store"
    WIDE_BLOCKS = "fetched wider blocks in place of a copy of the array"


INEXACT = frozenset({Way.SHORT_ERFC})  # these change the last bits of a result, so they need optimize=True


@dataclass(frozen=True)
class Choices:
    taken: frozenset[Way] = frozenset()
    offered: set[Way] = field(default_factory=set, compare=False)  # those that apply to the call

    def take(self, way: Way) -> bool:
        """Note that `way` applies here, and return whether it is enabled. Call this after all other conditions."""
        self.offered.add(way)
        return way in self.taken
