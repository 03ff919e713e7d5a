"""Scalar prefetch tables that choose blocks: which are known to be in order."""

from torch_pallas._private import jaxprs
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call
from torch_pallas.layouts.tpu.pipeline.dimension_semantics import parallel_axes
from torch_pallas.layouts.tpu.pipeline.write_back import is_scheduled, loses_writes
from torch_pallas.rewrites.values import Tracked, fact, read_body

_KEEPING_ORDER = ("convert_element_type", "copy", "slice", "dynamic_slice")


def repair_schedules(call: Call, program: Program) -> Call:
    """Drop `dimension_semantics`, which `is_scheduled` takes as a promise, unless `program` bears it out."""
    if not call.dynamic_sizes or not getattr(call.compiler_params, "dimension_semantics", None):
        return call
    plain = call.replace(compiler_params=call.compiler_params.replace(dimension_semantics=None))
    blocked = call.blocked
    chosen = [
        ref for ref in blocked if analyse(call).placements[ref].data_dependent and loses_writes(plain, ref)
    ]
    counted = _counted_tables(call, program) if chosen else set()
    if all(is_scheduled(call, ref) and _steps_through(call, ref, counted) for ref in chosen):
        return call
    if not parallel_axes(call):
        return plain
    return plain.noting(
        "ran the grid in order",
        "a table that may not be sorted chooses an output's block",
        cost="a chip with two cores cannot share out the grid",
    )


def _counted_tables(call: Call, program: Program) -> set[int]:
    """The call's scalar prefetch arrays that `program` makes by repeating 0, 1, 2, ..., wherever it is used."""
    sites = [site for site in read_body(program.jaxpr, None).sites if site.eqn is call.original]
    tables = range(len(call.prefetch))
    return {n for n in tables if sites and all(_is_counted(s.inputs[call.dynamic_sizes + n]) for s in sites)}


def _is_counted(value: Tracked) -> bool:
    """Whether this is `jnp.repeat(jnp.arange(n), counts)`, or a slice or a roll of that."""
    site = value.maker
    if site is None:
        return False
    twice = site.first.maker if site.name == "dynamic_slice" else None
    if twice is not None and twice.name == "concatenate" and len(set(twice.inputs)) == 1:  # this is jnp.roll
        return twice.first.shape == value.shape and _is_counted(twice.first)
    if site.name in _KEEPING_ORDER:
        return _is_counted(site.first)
    source = site.first.maker if site.name == "gather" else None
    return source is not None and source.name == "iota" and _is_running_sum(site.inputs[1])


@fact
def _is_running_sum(value: Tracked) -> bool:
    """Whether the only array that the value is computed from, element by element, is a running count."""
    site = value.maker
    if site is None or site.name == "cumsum":
        return site is not None and site.first.maker is not None and site.first.maker.name == "scatter-add"
    arrays = [operand for operand in site.inputs if operand.shape]
    is_plain = site.name in ("add", "sub", "lt", "select_n", "broadcast_in_dim", "reshape", *_KEEPING_ORDER)
    return is_plain and bool(arrays) and all(map(_is_running_sum, arrays))


def _steps_through(call: Call, ref: int, counted: set[int]) -> bool:
    """Whether the index map only looks grid indices up in the `counted` tables, and adds offsets."""
    jaxpr, rank = jaxprs.opened(call.index_map_jaxpr(ref)), len(call.grid)
    ids, tables = set(map(id, jaxpr.invars[:rank])), {id(jaxpr.invars[rank + n]) for n in counted}
    for eqn in jaxpr.eqns:
        moving = [atom for atom in eqn.invars[1:] if not jaxprs.is_literal(atom)]
        if eqn.primitive.name == "get":
            if moving and (id(eqn.invars[0]) not in tables or not ids.issuperset(map(id, moving))):
                return False
        elif eqn.primitive.name not in ("add", "sub", "convert_element_type") or ids & set(
            map(id, eqn.invars)
        ):
            return False
    return True
