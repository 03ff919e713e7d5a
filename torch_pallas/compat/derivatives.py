"""Gradients for the kernels that are made for inference."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.tree_util import Partial

from torch_pallas.autograd.common import merge, pick
from torch_pallas.autograd.derived import Form
from torch_pallas.autograd.reversible import Reversible
from torch_pallas.compat import blocks
from torch_pallas.errors import KernelWarning
from torch_pallas.targets import CPU


def differentiated_as(
    plain: Callable[..., jax.Array], fast: Callable[..., jax.Array], *arrays: jax.Array
) -> jax.Array:
    """Return `fast(*arrays)`, whose derivatives are those of `plain`, the same function with no kernel."""
    function = jax.custom_jvp(fast)
    function.defjvp(lambda primals, tangents: (function(*primals), jax.jvp(plain, primals, tangents)[1]))
    return function(*arrays)


def derived_from(trained: Callable[..., Any], fast: Callable[..., Any], *operands: Any) -> Any:
    """Return `fast(*operands)`. Where a gradient is wanted, `trained` runs instead, with its derived backward."""
    (arrays, structure), shapes = jax.tree.flatten(operands), []

    def flat(function: Callable[..., Any], *arrays: jax.Array) -> list[jax.Array]:
        results, shape = jax.tree.flatten(function(*structure.unflatten(arrays)))
        shapes.append(shape)
        return results

    def forward(*given: Any) -> tuple[Any, Any]:
        reversible = Reversible(form=Form(blocks.tpu() or (CPU if blocks.is_cpu() else None)))
        values, moving = [x.value for x in given], tuple(x.perturbed for x in given)
        jaxpr = jax.make_jaxpr(functools.partial(flat, trained))(*values)
        run = lambda *some: reversible(jaxpr, merge(moving, some, values))
        results, pullback = jax.vjp(run, *pick(moving, values))
        for note in reversible.notes:
            warnings.warn(str(note), KernelWarning, stacklevel=2)
        return results, Partial(lambda pullback, grads: tuple(merge(moving, pullback(grads))), pullback)

    def backward(pullback: Any, grads: list[Any]) -> Any:
        return pullback([jnp.zeros(g.shape, g.dtype) if isinstance(g, SymbolicZero) else g for g in grads])

    function = jax.custom_vjp(lambda *arrays: flat(fast, *arrays))
    function.defvjp(forward, backward, symbolic_zeros=True)
    results = function(*arrays)
    return shapes[0].unflatten(results)
