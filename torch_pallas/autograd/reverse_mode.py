"""The forward and backward programs of a program."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax

from torch_pallas._private import derivatives, jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.autograd.common import (
    Arrays,
    Flags,
    differentiating,
    inlined,
    is_inexact,
    like,
    merge,
    pick,
    pruned,
    zeros,
)
from torch_pallas.autograd.custom import is_ours
from torch_pallas.autograd.derived import Form
from torch_pallas.autograd.residuals import Cut
from torch_pallas.autograd.reversible import Reversible
from torch_pallas.ir.program import Program
from torch_pallas.targets import Target


@dataclass(frozen=True)
class Gradient:
    """A program's reverse mode.

    `backward(used)`, where `used` marks the outputs that get a cotangent, is a program from (*saved values,
    *those cotangents) to the gradient of each wanted input.
    """

    forward: Program  # from the inputs to the outputs and any further residuals
    saved: tuple[int, ...]  # what the backward needs, as indices into [*inputs, *forward's results]
    backward: Callable[[Flags], Program]


def gradient(
    program: Program, wanted: Flags, *, reference: bool = False, target: Target | None = None
) -> Gradient:
    """Differentiate `program` with respect to the wanted inputs, or raise `GradientError`.

    With `reference`, every kernel gets the reference gradient, whatever rule the user put around it. The kernels
    are shaped for `target`, or with none, suit any.
    """
    reversible = Reversible(reference, Form(target))
    inputs, outputs = program.in_avals, program.out_avals
    floating = tuple(map(is_inexact, outputs))
    moving = [like(aval) for aval in pick(wanted, inputs)]

    def linearized(*values: Any) -> list[Any]:
        args, tangents = values[: len(inputs)], values[len(inputs) :]

        def function(*some: Any) -> tuple[Arrays, Arrays]:
            results = reversible.program(program, merge(wanted, some, args))
            return pick(floating, results), results

        primals, linear, results = jax.linearize(function, *pick(wanted, args), has_aux=True)
        return [*merge(floating, primals, results), *linear(*tangents)]

    with differentiating(program):
        whole = jaxprs.trace(linearized, [*inputs, *moving])
        flat = derivatives.without_dead_code(jaxprs.trace(inlined(whole, _is_transparent), whole.in_avals))
        cut = Cut.of(flat, len(inputs), len(outputs))
        forward = pruned(program, cut.forward, inputs)
    saved = [[*inputs, *forward.out_avals][index] for index in cut.saved]
    notes = tuple(dict.fromkeys(reversible.notes))

    @cache
    def backward(used: Flags) -> Program:
        def transposed(*values: Any) -> list[Any]:
            linear = lambda *tangents: pick(pick(floating, used), cut.linear(values[: len(saved)], tangents))
            cotangents = pick(pick(used, floating), values[len(saved) :])
            if not cotangents:
                return [zeros(aval) for aval in moving]
            # JAX transposes and torch takes the adjoint, which differ for complex numbers.
            return _conjugates(jax.linear_transpose(linear, *moving)(_conjugates(cotangents)))

        with differentiating(program):
            traced = jaxprs.trace(transposed, [*saved, *map(like, pick(used, outputs))])
            made = pruned(program, inlined(traced, is_ours), traced.in_avals)
        return made.replace(name=f"{program.name}_backward", rewrites=notes)

    return Gradient(forward, cut.saved, lambda used: backward(tuple(used)))


def pullback(program: Program, wanted: Flags, used: Flags, target: Target | None = None) -> Program:
    """Return a program from (*inputs, *cotangents of the used outputs) to the wanted inputs' gradients."""
    derived, inputs = gradient(program, wanted, target=target), len(program.in_avals)
    backward = derived.backward(used)

    def both(*values: Any) -> list[Any]:
        kept = [*values[:inputs], *derived.forward(*values[:inputs])]
        return backward(*(kept[index] for index in derived.saved), *values[inputs:])

    made = pruned(backward, both, [*program.in_avals, *backward.in_avals[len(derived.saved) :]])
    return made.replace(rewrites=backward.rewrites)


def _conjugates(arrays: Arrays) -> list[Any]:
    return [array.conj() if array.dtype.kind == "c" else array for array in arrays]


def _is_transparent(eqn: Equation) -> bool:
    return is_ours(eqn) or eqn.primitive.name in ("jit", "pjit", "closed_call")
