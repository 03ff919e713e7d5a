"""Compiler parameters: drop another back end's, and withdraw `parallel` from an axis that carries state."""

from collections.abc import Collection, Iterable

import numpy as np
from jax.experimental.pallas import tpu as pltpu

from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.record import Call
from torch_pallas.layouts.ordering import has_ordered_effects
from torch_pallas.layouts.tpu.sequence import keeps_writes, moving_axes, separating_axes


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


def repair_parallel_axes(call: Call, unused: Collection[int]) -> Call:
    """`unused` lists the outputs that the program drops, which some kernels use as scratch."""
    for ref in range(len(call.prefetch), len(call.jaxpr.invars)) if parallel_axes(call) else ():
        if ref - call.first_output in unused and _starts_afresh(call, ref):
            continue
        axes = sorted(parallel_axes(call) & _shared_along(call, ref))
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
    return bool(fresh[(..., *[0] * min(inner, fresh.ndim))].all())


def _shared_along(call: Call, ref: int) -> set[int]:
    analysis = analyse(call)
    if ref >= len(call.operands):
        # The claim stands unless the analysis has seen where the scratch starts afresh.
        followed = not call.dynamic_sizes and not has_ordered_effects(call)
        return (
            set(analysis.carried_axes(ref)) if followed and analysis.usages[ref].overwrites.any() else set()
        )
    if not keeps_writes(call, ref):
        return set()
    if ref < call.first_output:
        return set(analysis.carried_axes(ref))
    numbers = analysis.block_numbers(ref)
    if numbers is None:
        return set(moving_axes(call)) - separating_axes(call, ref)
    steps = np.argsort(numbers, kind="stable")
    shared = np.diff(numbers[steps]) == 0
    indices = np.unravel_index(steps, [size or 0 for size in call.grid])
    return {axis for axis, index in enumerate(indices) if np.diff(index)[shared].any()}
