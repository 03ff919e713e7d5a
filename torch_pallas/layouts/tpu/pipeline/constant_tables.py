"""Tell the analyses what a call's constant tables hold, as those of a block-sparse attention do.

Index maps and branches that read such a table are then as well known as those that read only the grid, and a grid
whose size is a constant is static.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_pallas.ir.effects import written_refs
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call, Operand
from torch_pallas.ir.validate import strays
from torch_pallas.rewrites.constants import constant
from torch_pallas.rewrites.values import Site
from torch_pallas.schedule.remap import Remap


def with_constant_tables(call: Call, sites: Sequence[Site]) -> Call:
    """`sites` are the operations of the program. Return `call` itself if it has no such table."""
    uses, count = [site for site in sites if site.eqn is call.original], call.dynamic_sizes
    if len(uses) != 1:
        return call
    values = [constant(value) for value in uses[0].inputs[: count + len(call.prefetch)]]
    written = written_refs(call.jaxpr)
    tables = [
        table if ref in written else table.replace(values=values[count + ref])
        for ref, table in enumerate(call.prefetch)
    ]
    if all(table.values is None for table in tables):
        return call
    known = _with_tables(call, tables, values[:count])
    return (
        call if any(strays(known)) else known
    )  # the guards of indices from data see to a block out of range


def _with_tables(call: Call, tables: Sequence[Operand], values: Sequence[Any]) -> Call:
    count = len(values)
    if not count or any(size is None or size < 1 for size in values):
        return call.replace(prefetch=tuple(tables), original=call.original)
    sizes = dict(zip(call.dynamic_axes, map(int, values)))
    rules = {"num_programs": lambda eqn: np.int32(sizes[eqn.params["axis"]])}
    static = Remap.resized(call, sizes).apply(
        body=lambda *refs: evaluate(call.jaxpr, refs, rules), prefetch=tuple(tables)
    )
    return static.around(before=lambda *args: args[count:])
