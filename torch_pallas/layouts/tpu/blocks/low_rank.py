"""Repairs of refs with fewer than two dimensions, and of narrow types in SMEM."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Aval, Equation, Ref
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import Change, Relayout, change_operands
from torch_pallas.ir.record import Call, Operand, space_of
from torch_pallas.layouts.tpu.accesses.sites import survey
from torch_pallas.layouts.tpu.blocks import reshaping
from torch_pallas.layouts.tpu.tiling import Tiling, is_plain, packing
from torch_pallas.rewrites.tpu.moves import wide_type, widen


def repair_packed_vectors(call: Call, tiling: Tiling) -> Call:
    """View as one row each vector of a narrow type that Mosaic cannot unpack."""
    surveyed, changes, noted = survey(call, tiling), {}, call
    for ref, operand in enumerate(() if tiling.repacks else call.operands):
        packed = len(operand.shape) == 1 and packing(operand.dtype) > 1 and space_of(operand) != "smem"
        if (
            packed
            and ref not in surveyed.pinned
            and (surveyed.troubled(ref) or reshaping.has_elements(operand))
        ):
            changes[ref] = reshaping.with_unit_dimensions(operand, 2)
            noted = noted.noting(
                f"viewed the vector as {changes[ref].operand.shape}",
                f"Mosaic cannot unpack blocks of {operand.block_shape} from a vector of {operand.dtype}",
                argument=operand.name,
                cost="one copy of the array",
            )
    return change_operands(noted, changes)


def repair_scratch(call: Call, tiling: Tiling) -> Call:
    """Give two dimensions to each scalar or packed vector in VMEM that Mosaic cannot use as it is."""
    surveyed, jaxpr, first = survey(call, tiling), call.jaxpr, len(call.operands)
    troubled = {
        site.ref for site in surveyed.sites if _is_thin(site.aval) and (site.obstacle or not site.spans)
    }
    lifted = {ref for ref in troubled - surveyed.pinned if ref is None or ref >= first}
    if not lifted:
        return call

    def scoped(eqn: Equation, *args: Any) -> Any:
        avals = [var.aval for var in refs.allocated_by(eqn)]

        def run(*new: Array) -> list[Any]:
            views = [_as_before(ref, aval) if _is_thin(aval) else ref for ref, aval in zip(new, avals)]
            return evaluate(eqn.params["jaxpr"], [*args, *views], rules)

        made = [_as_matrix(aval) if _is_thin(aval) else refs.Allocation(aval) for aval in avals]
        return refs.run_scoped(eqn, run, made)

    def body(*body_refs: Ref) -> None:
        pairs = enumerate(zip(body_refs, jaxpr.invars))
        evaluate(jaxpr, [_as_before(ref, var.aval) if n in lifted else ref for n, (ref, var) in pairs], rules)

    rules = {"run_scoped": scoped} if None in lifted else {}
    scratch = (
        _as_matrix(allocation) if ref in lifted else allocation
        for ref, allocation in enumerate(call.scratch, first)
    )
    call = call.replace(body=body, scratch=tuple(scratch))
    return call.noting("gave scratch two dimensions", "a TPU has no refs of rank 0, and packs narrow vectors")


def _is_thin(aval: Aval) -> bool:
    if not is_plain(aval.dtype) or space_of(aval) not in ("vmem", "smem"):
        return False
    return not aval.shape or (len(aval.shape) == 1 and packing(aval.dtype) > 1 and space_of(aval) == "vmem")


def _as_matrix(allocation: Any) -> Any:
    return (pltpu.VMEM if space_of(allocation) == "vmem" else pltpu.SMEM)(
        (1, *(allocation.shape or (1,))), allocation.dtype
    )


def _as_before(ref: Any, aval: Any) -> Any:
    return ref.at[0] if aval.shape else ref.at[0, 0]


def repair_scalar_operands(call: Call, tiling: Tiling) -> Call:
    """Give each array in SMEM a dimension, and 32 bits where libtpu cannot address narrower elements."""
    changes, noted = {}, call
    for ref, operand in enumerate(call.operands):
        if space_of(operand) != "smem" or not is_plain(operand.dtype):
            continue
        narrow = packing(operand.dtype) > 1 and not tiling.lenient and len(operand.shape) < 2
        if narrow or not operand.shape:
            changes[ref] = _as_words(operand, narrow)
            what = "widened an array in SMEM to 32 bits" if narrow else "viewed a scalar in SMEM as (1,)"
            noted = noted.noting(what, "Mosaic cannot address it as it is", argument=operand.name)
    rules = dict.fromkeys(refs.READS | refs.WRITES, _converting)
    for ref in call.blocked:
        if ref not in changes and any(changed < len(call.prefetch) for changed in changes):
            changes[ref] = Change(_reading_through(call, ref, dict(changes), rules))
    return change_operands(noted, changes, rules)


def _as_words(operand: Operand, narrow: bool) -> Change:
    new = operand.replace(dtype=wide_type(operand.dtype)) if narrow else operand
    if not operand.shape:
        new = Operand.whole(new.name, new.replace(shape=(1,)), new.memory_space)
    relayout = Relayout(
        ("words", new.shape, new.dtype),
        lambda x: x.astype(new.dtype).reshape(new.shape),
        lambda x: x.astype(operand.dtype).reshape(operand.shape),
    )
    return Change(new, None if operand.shape else lambda ref, *step: ref.at[0], relayout)


def _reading_through(call: Call, ref: int, changes: dict[int, Change], rules: Any) -> Operand:
    jaxpr = call.index_map_jaxpr(ref)
    views = {
        len(call.grid) + n: new.view for n, new in changes.items() if n < len(call.prefetch) and new.view
    }

    def index_map(*step: Any) -> tuple[Any, ...]:
        return tuple(evaluate(jaxpr, [views[n](x) if n in views else x for n, x in enumerate(step)], rules))

    return call.operands[ref].replace(index_map=index_map)


def _converting(eqn: Equation, *args: Any) -> Any:
    access, dtype = refs.decode_access(eqn, args), eqn.outvars[0].aval.dtype
    if (
        jaxprs.aval_of(refs.split_view(access.ref)[0]).dtype
        == refs.decode_access(eqn, eqn.invars).ref.aval.dtype
    ):
        return NotImplemented
    parts = {
        k: widen(jnp.asarray(v, dtype)) for k in ("value", "other") if (v := getattr(access, k)) is not None
    }
    return refs.bind_access(eqn, dataclasses.replace(access, **parts))[0].astype(dtype)
