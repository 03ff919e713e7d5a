"""Read a `pallas_call` equation into a record."""

from collections.abc import Sequence
from typing import Any, TypeVar

from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, pallas, refs
from torch_pallas._private.types import Equation, Ref
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.record import DERIVED, Call, Operand

T = TypeVar("T")


def read(eqn: Equation) -> Call:
    mapping, body = eqn.params["grid_mapping"], eqn.params["jaxpr"]
    names, avals = pallas.ref_names_of(eqn), [var.aval for var in body.invars]
    scalars, inputs = mapping.num_index_operands, mapping.num_inputs
    blocked = [_operand(name, block) for name, block in zip(names[scalars:], mapping.block_mappings)]
    rules, last = _plain_axes(mapping), scalars + inputs
    # The refs of the program that the body closes over become its last inputs.
    closure = [Operand.whole(f"outer ref {n}", var.aval, pl.ANY) for n, var in enumerate(body.constvars)]

    def replay(*body_refs: Ref) -> None:
        end = last + len(closure)
        evaluate(body, [*body_refs[last:end], *body_refs[:last], *body_refs[end:]], rules)

    return Call(
        name=pallas.name_of(eqn),
        location=jaxprs.location_of(eqn),
        grid=pallas.grid_of(eqn),
        prefetch=tuple(Operand.whole(n, a, a.memory_space) for n, a in zip(names[:scalars], avals)),
        inputs=(*blocked[:inputs], *closure),
        outputs=tuple(blocked[inputs:]),
        scratch=tuple(refs.Allocation(aval) for aval in avals[scalars + len(blocked) :]),
        body=replay,
        aliases=tuple(eqn.params["input_output_aliases"]),
        compiler_params=_with_batch_semantics(pallas.compiler_params_of(eqn), mapping),
        options=pallas.options_of(eqn),
        original=None if closure else eqn,
        is_derived=DERIVED in jaxprs.scopes_of(eqn),
        interface=([atom.aval for atom in arguments(eqn, eqn.invars)], [var.aval for var in eqn.outvars]),
    )


def arguments(eqn: Equation, args: Sequence[T]) -> list[T]:
    """Put one value for each operand of `eqn` in the order in which its record takes them."""
    count = len(eqn.params["jaxpr"].constvars)
    return [*args[count:], *args[:count]]


def _operand(name: str, mapping: Any) -> Operand:
    array = pallas.array_of(mapping)
    jaxpr, structure = pallas.index_map_of(mapping)
    return Operand(
        name=name,
        shape=tuple(array.shape),
        dtype=array.dtype,
        block=tuple(mapping.block_shape),
        index_map=lambda *args: structure(evaluate(jaxpr, args)),
        memory_space=pallas.memory_space_of(mapping),
        pipeline_mode=mapping.pipeline_mode,
    )


def _plain_axes(mapping: Any) -> Rules:
    """Rules that number the axes as the grid does. The user's numbers skip those that `vmap` added."""
    rules: dict[str, Any] = {}
    visible = [axis for axis in range(len(mapping.grid)) if axis not in mapping.vmapped_dims]
    if mapping.vmapped_dims:
        rules["program_id"] = lambda eqn: pl.program_id(visible[eqn.params["axis"]])
        rules["num_programs"] = lambda eqn: pl.num_programs(visible[eqn.params["axis"]])
    if mapping.grid_names:
        axes = dict(zip(reversed(mapping.grid_names), reversed(visible)))

        def axis_index(eqn: Equation) -> Any:
            name = eqn.params["axis_name"]
            return pl.program_id(axes[name]) if name in axes else NotImplemented

        rules["axis_index"] = axis_index
    return rules


def _with_batch_semantics(params: Any, mapping: Any) -> Any:
    semantics = getattr(params, "dimension_semantics", None)
    if semantics is None or len(semantics) == len(mapping.grid):
        return params
    given = iter(semantics)
    axes = range(len(mapping.grid))
    return params.replace(
        dimension_semantics=tuple("parallel" if a in mapping.vmapped_dims else next(given) for a in axes)
    )
