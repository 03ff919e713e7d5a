"""Index maps see a scalar prefetch table's first values, whatever the body writes to it."""

from torch_pallas._private import jaxprs
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.operands import Refs
from torch_pallas.ir.record import Call


def repair_written_tables(call: Call) -> Call:
    """Give the index maps their own copy of each table that the body writes to."""
    for table in range(len(call.prefetch)):
        maps = (jaxprs.opened(call.index_map_jaxpr(n)) for n in call.blocked)
        if analyse(call).is_written(table) and any(
            list(uses_of(jaxpr, jaxpr.invars[len(call.grid) + table])) for jaxpr in maps
        ):
            call = _with_twin(call, table).noting(
                "gave the index maps a copy of a table",
                "the body writes to it, and the index maps would see that",
                argument=call.prefetch[table].name,
            )
    return call


def _with_twin(call: Call, table: int) -> Call:
    refs = Refs(call)
    refs.prefetch["twin"], refs.moved[table] = call.prefetch[table], "twin"
    return refs.apply(lambda *args: {"twin": args[call.dynamic_sizes + table]})
