"""Gather rows from a ref, where the body loads all of the ref and gathers from that.

    table[...][ids]         table[ids]

The gradient of the first is an array as large as the table, in each step.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Array, Equation, Ref, Var
from torch_pallas.ir.analyses import aliases
from torch_pallas.ir.effects import written_by
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.liveness import without_dead_code
from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.record import Call
from torch_pallas.schedule.ops import Op, require
from torch_pallas.schedule.starts import is_whole


def _of_rows(call: Call) -> Iterator[tuple[Equation, Var]]:
    """Each gather of fewer rows than a ref that is only read has, with that ref."""
    body = inlined_body(call)
    loaded = {eqn.outvars[0]: eqn.invars[0] for eqn in body.eqns if is_whole(eqn, "get")}
    for eqn in body.eqns:
        if eqn.primitive.name != "gather" or not jaxprs.is_among(eqn.invars[0], loaded):
            continue
        (table, ids), numbers = eqn.invars, eqn.params["dimension_numbers"]
        rows = lax.GatherDimensionNumbers(tuple(range(1, table.aval.ndim)), (0,), (0,))
        is_plain = (
            numbers == rows and ids.aval.ndim == 2 and eqn.params["slice_sizes"][1:] == table.aval.shape[1:]
        )
        if (
            is_plain
            and ids.aval.shape[0] < table.aval.shape[0]
            and loaded[table] not in written_by(body.eqns)
        ):
            yield eqn, loaded[table]


@dataclass(frozen=True)
class GatherFromRefs(Op):
    def check(self, call: Call) -> None:
        require(not aliases.shared_pairs(call), "an aliased input may change between its load and the gather")
        require(any(_of_rows(call)), "the body gathers no rows from a ref that it loads")

    def rewrite(self, call: Call) -> Call:
        body = inlined_body(call)
        sources = {id(eqn): body.invars.index(ref) for eqn, ref in _of_rows(call)}

        def new_body(*given: Ref) -> None:
            def gather(eqn: Equation, table: Array, ids: Array) -> Any:
                if id(eqn) not in sources:
                    return NotImplemented
                inside = jnp.clip(ids[:, 0], 0, len(table) - 1)
                rows = given[sources[id(eqn)]][inside]
                if eqn.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
                    return rows
                is_real = jnp.expand_dims(inside == ids[:, 0], range(1, rows.ndim))
                return jnp.where(is_real, rows, jnp.asarray(eqn.params["fill_value"], rows.dtype))

            evaluate(body, given, {"gather": gather})

        return without_dead_code(call.replace(body=new_body))

    def describe(self, call: Call) -> str:
        return "gathered rows from a ref, in place of loading all of it"
