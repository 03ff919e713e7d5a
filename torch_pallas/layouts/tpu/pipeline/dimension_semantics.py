"""Compiler parameters: drop another back end's, and withdraw `parallel` from an axis that carries state."""

from collections.abc import Collection, Iterable

import numpy as np
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.ir import flow
from torch_pallas.ir.analyses.collisions import colliding_axes
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import COPIES, has_copies, has_ordered_effects, talks_to_others
from torch_pallas.ir.grid.per_step import ALWAYS
from torch_pallas.ir.record import Call, space_of
from torch_pallas.layouts.tpu.pipeline.write_back import keeps_writes


def repair_parameters(call: Call) -> Call:
    foreign = call.compiler_params is not None and not isinstance(call.compiler_params, pltpu.CompilerParams)
    if not foreign and call.options.get("backend", "mosaic_tpu") == "mosaic_tpu":
        return call
    options = {key: value for key, value in call.options.items() if key != "backend"}
    call = call.replace(compiler_params=None if foreign else call.compiler_params, options=options)
    return call.noting("dropped the compiler parameters", "they are for another back end")


def parallel_axes(call: Call) -> set[int]:
    semantics = getattr(call.compiler_params, "dimension_semantics", None) or ()
    return {axis for axis, kind in enumerate(semantics) if getattr(kind, "value", kind) == "parallel"}


def in_order(call: Call, axes: Iterable[int]) -> Call:
    """Make a chip run `axes` in order."""
    withdrawn, params = parallel_axes(call) & set(axes), call.compiler_params
    if not withdrawn:
        return call
    kinds = tuple(
        "arbitrary" if a in withdrawn else kind for a, kind in enumerate(params.dimension_semantics)
    )
    return call.replace(compiler_params=params.replace(dimension_semantics=kinds))


def repair_parallel_axes(call: Call, unused: Collection[int], cores: int) -> Call:
    """`unused` lists the outputs that the program drops, which some kernels use as scratch."""
    for ref in range(len(call.jaxpr.invars)) if parallel_axes(call) else ():
        if ref - call.first_output in unused and _starts_afresh(call, ref):
            continue
        axes = sorted(parallel_axes(call) & _shared_along(call, ref, cores))
        if axes:
            call = in_order(call, axes).noting(
                f"ran axis {', '.join(map(str, axes))} of the grid in order",
                'it is marked "parallel", but its steps share a ref that they write',
                argument=call.operands[ref].name if ref < len(call.operands) else None,
                cost="a chip with two cores cannot share out the axis",
            )
    return call


def _starts_afresh(call: Call, ref: int) -> bool:
    """Whether each run of steps that a core may be given replaces the ref before reading it."""
    usage, inner = analyse(call).usages[ref], len(call.grid) - 1 - max(parallel_axes(call), default=-1)
    fresh = usage.overwrites & ~usage.reads_old
    return bool(fresh.at({-1 - n: np.zeros(1, int) for n in range(inner)}).all())


def doubtful_scratch(call: Call) -> list[int]:
    """The scratch that may or may not carry something along a parallel axis, for all that the analysis sees."""
    analysis = analyse(call)
    if _is_written_for_each_core(call):
        return []
    is_exact = not call.dynamic_sizes and not has_ordered_effects(call)
    return [
        ref
        for ref in range(len(call.operands), len(call.jaxpr.invars))
        if space_of(call.jaxpr.invars[ref].aval) in ("vmem", "smem")
        and parallel_axes(call) & analysis.carried_axes(ref)
        and not _starts_afresh(call, ref)
        and not (is_exact and analysis.usages[ref].overwrites.any())
    ]


def _is_written_for_each_core(call: Call) -> bool:
    """Whether each of two cores keeps the state of its own copies in a table, as JAX's paged attention does."""
    keeps_state = any(map(analyse(call).is_written, range(len(call.prefetch))))
    return keeps_state and has_copies(call) and {call.grid[axis] for axis in parallel_axes(call)} <= {1, 2}


def _axes_told_apart(call: Call) -> set[int]:
    """The axes whose index the body uses for more than the addresses of copies.

    Along any other, a step cannot know that it is not the first, for which scratch holds nothing.
    """

    def transfer(eqn: Equation, labels: flow.Labels) -> flow.Labels:
        if eqn.primitive.name == "program_id":
            return frozenset({eqn.params["axis"]})
        return flow.NONE if eqn.primitive.name in COPIES else labels

    body_refs = call.jaxpr.invars
    body = jaxprs.part(body_refs, call.jaxpr.eqns, body_refs)
    return set(range(len(call.grid))) & flow.NONE.union(
        *flow.propagate(body, [flow.NONE] * len(body_refs), transfer)
    )


def _shared_along(call: Call, ref: int, cores: int) -> set[int]:
    analysis = analyse(call)
    if not len(call.prefetch) <= ref < len(call.operands):
        carried = set(analysis.carried_axes(ref))
        if space_of(call.jaxpr.invars[ref].aval) not in ("vmem", "smem") or not carried:
            return set()
        if ref in doubtful_scratch(call):
            return carried & _axes_told_apart(call) if cores > 1 else set()
        return set() if _starts_afresh(call, ref) or _is_written_for_each_core(call) else carried
    if not keeps_writes(call, ref):
        # Copies to HBM from two cores race, unless they are proved to lie apart.
        is_copied_to = cores > 1 and analysis.is_written(ref) and not talks_to_others(call)
        return set(colliding_axes(call)[ref]) if is_copied_to else set()
    if ref < call.first_output:
        return set(analysis.carried_axes(ref))
    met = analysis.visits(ref)
    return set(
        analysis.moving_axes - analysis.separating_axes(ref) if met is None else met.linked_axes(ALWAYS)
    )
