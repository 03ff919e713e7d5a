"""Index maps see a scalar prefetch table's first values, whatever the body writes to it."""

from collections.abc import Sequence
from typing import Any

from torch_pallas._private import jaxprs
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import without_input_fusion
from torch_pallas.ir.record import Call, Operand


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
    jaxpr, count, place = call.jaxpr, len(call.prefetch), len(call.grid) + table

    def reading_twin(operand: Operand) -> Operand:
        return operand.replace(
            index_map=lambda *step: operand.index_map(*step[:place], step[-1], *step[place + 1 : -1])
        )

    def before(*args: Any) -> Sequence[Any]:
        end = call.dynamic_sizes + count
        return [*args[:end], args[call.dynamic_sizes + table], *args[end:]]

    return call.replace(
        prefetch=(*call.prefetch, call.prefetch[table]),
        inputs=tuple(map(reading_twin, call.inputs)),
        outputs=tuple(map(reading_twin, call.outputs)),
        aliases=tuple((source + (source >= count), output) for source, output in call.aliases),
        body=lambda *refs: evaluate(jaxpr, [*refs[:count], *refs[count + 1 :]]),
        compiler_params=without_input_fusion(call.compiler_params),
    ).around(before=before)
