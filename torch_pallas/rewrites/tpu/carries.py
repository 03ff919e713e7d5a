"""Rewrites of the carries and results of loops and branches."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from torch_pallas._private import mosaic_rules
from torch_pallas._private.types import Array, Aval, Equation, Jaxpr
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.regions import is_batched_while, rebuild
from torch_pallas.ir.traits import ELEMENTWISE
from torch_pallas.rewrites.constants import constant
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.tpu.chip import is_packed
from torch_pallas.rewrites.tpu.movement import dynamic_slices
from torch_pallas.rewrites.tpu.moves import lay_flat, narrow, settle, widen
from torch_pallas.rewrites.tpu.vector_layout import Form, is_column, layout, only_reshapes, source
from torch_pallas.rewrites.values import Site, Tracked, fact

RULES = Table()


@RULES.rule(
    "while",
    "until every element is done",
    "Mosaic takes a scalar condition, and vmap made this one an array",
    lambda site: is_batched_while(site.eqn),
)
def _batched_while(site: Site, *args: Any) -> list[Any]:
    return rebuild(site.eqn, args, evaluate)


def _sliced_inside(site: Site) -> list[int]:
    """Return the positions of the operands that each step takes a dynamic slice of."""
    inner = [each for body in site.bodies for each in body.sites if each.name == "dynamic_slice"]
    sliced = [each.first for each in inner if any(constant(start) is None for start in each.inputs[1:])]
    return [site.inputs.index(value) for value in dict.fromkeys(sliced) if value in site.inputs]


@RULES.rule(
    "scan while",
    "with the values that it slices in scratch memory",
    "Mosaic takes dynamic slices of refs only",
    _sliced_inside,
)
def _hoist_slices(site: Site, *args: Any) -> list[Any]:
    arrays = [args[position] for position in _sliced_inside(site)]

    def loop(*buffers: Any) -> list[Any]:
        for ref, x in zip(buffers, arrays):
            dynamic_slices.fill(ref, x)

        def load(eqn: Equation, x: Array, *starts: Array) -> Any:
            ref = next((ref for ref, array in zip(buffers, arrays) if array is x), None)
            if ref is None:
                return NotImplemented
            sizes = eqn.params["slice_sizes"]
            known = [Tracked(atom.aval, array=start) for atom, start in zip(eqn.invars[1:], starts)]
            return dynamic_slices.load_window(
                ref, dynamic_slices.starts_of(known, starts, x.shape, sizes), sizes, x.dtype
            )

        return rebuild(site.eqn, args, lambda jaxpr, values: evaluate(jaxpr, values, {"dynamic_slice": load}))

    return list(pl.run_scoped(loop, *map(dynamic_slices.scratch_for, arrays)))


@fact
def _is_retiled(value: Tracked) -> bool:
    """Whether a packed value still has the layout that a reshape across lanes gave it: one row to a register."""
    site = value.maker
    if site is None or not value.shape or not is_packed(value.dtype):
        return False
    if only_reshapes(site):
        origin = source(value)
        return _is_retiled(origin) if origin.shape[-1] == value.shape[-1] else value.shape[-1] > 1
    return site.name in ELEMENTWISE and any(v.dtype == value.dtype and _is_retiled(v) for v in site.inputs)


def _is_awkward(values: Sequence[Tracked], site: Site) -> bool:
    """Whether Mosaic fails to find one layout for these values, which become one result of a loop or branch."""
    shape, dtype, chip = values[0].shape, values[0].dtype, site.chip
    if mosaic_rules.key_functions(dtype):
        return chip.early
    if not shape:
        return is_packed(dtype)
    if dtype == jnp.bool_ or (not chip.gathers_sublanes and any(map(is_column, values))):
        return True
    if not chip.early and len(shape) > 1 and any(map(_is_retiled, values)):
        return True
    is_odd = is_packed(dtype) or any(layout(v).thin or layout(v).form is Form.COLUMN for v in values)
    return chip.early and len(shape) == 1 and (is_odd or site.rewriting)


def _awkward_results(site: Site) -> dict[int, Sequence[Tracked]]:
    origins = [body.results for body in (site.bodies[1:] if site.name == "while" else site.bodies)]
    if site.name != "cond":
        origins.append(site.inputs[len(site.inputs) - len(site.eqn.outvars) :])
    return {i: values for i, values in enumerate(zip(*origins)) if _is_awkward(values, site)}


def _as_words(x: Array, dtype: Any) -> Any:
    return jax.random.key_data(x) if mosaic_rules.key_functions(dtype) else widen(jnp.asarray(x, dtype))


def _from_words(x: Array, aval: Aval) -> Any:
    generator = mosaic_rules.key_functions(aval.dtype)
    if generator:
        return jax.random.wrap_key_data(x.reshape(*aval.shape, *generator.key_shape), impl=generator.name)
    return narrow(x.reshape(aval.shape), aval.dtype)


@RULES.rule(
    "scan while cond",
    "with its results as 32-bit matrices",
    "Mosaic cannot carry masks, or vectors in this layout, out of a loop or branch",
    _awkward_results,
)
def _plain_results(site: Site, *args: Any) -> list[Any]:
    awkward, avals = _awkward_results(site), [var.aval for var in site.eqn.outvars]
    count, loops = len(avals), site.name != "cond"

    def pack(values: Sequence[Any], origin: int) -> list[Any]:
        values = list(values)
        for i, origins in awkward.items():
            x = _as_words(values[i], avals[i].dtype)
            x = lay_flat(x) if is_column(origins[origin]) else x
            x = settle(x) if not site.chip.early and _is_retiled(origins[origin]) else x
            values[i] = x[None] if x.ndim == 1 else x
        return values

    def unpack(values: Sequence[Any]) -> list[Any]:
        pairs = enumerate(zip(values, avals))
        return [_from_words(x, aval) if i in awkward else x for i, (x, aval) in pairs]

    def replay(jaxpr: Jaxpr, values: Sequence[Any]) -> list[Any]:
        results = evaluate(jaxpr, [*values[:-count], *unpack(values[-count:])] if loops else values)
        if jaxpr is site.params.get("cond_jaxpr"):
            return results
        return pack(results, 0 if loops else [b is jaxpr for b in site.params["branches"]].index(True))

    return unpack(rebuild(site.eqn, [*args[:-count], *pack(args[-count:], -1)] if loops else args, replay))
