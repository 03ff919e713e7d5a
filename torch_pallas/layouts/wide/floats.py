"""Compute in float32 the float64 values that come only from JAX's 64-bit defaults.

An int64 operand turns on JAX's 64-bit defaults, under which `jnp.zeros(shape)` and `positions * 0.5` are float64.
In torch they are float32, and so they are here, on every target.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Equation
from torch_pallas.ir import flow
from torch_pallas.ir.program import Program
from torch_pallas.ir.regions import kind_of
from torch_pallas.ir.stand_in_types import StandIn, bind, retyped
from torch_pallas.layouts.tidying import emit_retyped

SINGLES: dict[np.dtype, np.dtype] = {np.dtype("f8"): np.dtype("f4"), np.dtype("c16"): np.dtype("c8")}
_BIAS = 1023 - 127  # between the two types' exponents


class _Singles(StandIn):
    def replaces(self, dtype: np.dtype) -> bool:
        return dtype in SINGLES

    def constant(self, value: np.ndarray) -> Any:
        """Round to float32, but never onto 0, 1 or infinity, so that open intervals such as `uniform`'s stay open."""
        with np.errstate(over="ignore"):
            single = value.astype(SINGLES[value.dtype])
        if value.dtype.kind == "f":
            is_lost = (single != value) & np.isin(abs(single), (0, 1, np.inf))
            inwards = np.nextafter(single, np.where(single > value, -np.inf, np.inf).astype(np.float32))
            single = np.where(
                is_lost, np.where(single == 0, np.sign(value) * np.finfo(np.float32).tiny, inwards), single
            )
        return single.astype(SINGLES[value.dtype])[()]

    def memory(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[tuple[int, ...], np.dtype]:
        return shape, SINGLES[dtype]

    def compute(self, eqn: Equation, *args: Any) -> list[Any]:
        if eqn.primitive.name == "pallas_call":
            return emit_retyped(self, eqn, args)
        if eqn.primitive.name == "bitcast_convert_type":
            old, new = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
            bits = (
                _double_bits(args[0])
                if self.is_in(eqn.invars[0].aval)
                else lax.bitcast_convert_type(args[0], np.uint64)
            )
            return [
                args[0]
                if old == new
                else _from_double_bits(bits)
                if new in SINGLES
                else lax.bitcast_convert_type(bits, new)
            ]
        changed: dict[str, Any] = dict(retyped(eqn, SINGLES))
        for key, inner in eqn.params.items():
            if jaxprs.is_jaxpr(inner):  # how a scatter or a reduction combines two elements
                avals = [
                    jax.ShapeDtypeStruct(v.aval.shape, SINGLES.get(v.aval.dtype, v.aval.dtype))
                    for v in jaxprs.opened(inner).invars
                ]
                closed = jaxprs.trace(lambda *x, inner=inner: self.replay(inner, x), avals)
                changed[key] = closed if hasattr(inner, "consts") else jaxprs.opened(closed)
        return bind(eqn, *args, **changed)


def _from_double_bits(bits: Array) -> Array:
    """Truncate, so that a number below 2 stays below 2."""
    exponent = ((bits >> 52) & 2047).astype(np.int32) - _BIAS
    fraction = jnp.where(exponent > 0, ((bits >> 29) & (2**23 - 1)).astype(np.int32), 0)
    size = jnp.where(
        (exponent > 254) & (exponent < 2047 - _BIAS), 255 << 23, (jnp.clip(exponent, 0, 255) << 23) | fraction
    )
    return lax.bitcast_convert_type(size | ((bits >> 63).astype(np.int32) << 31), np.float32)


def _double_bits(x: Array) -> Array:
    bits = lax.bitcast_convert_type(x, np.uint32).astype(np.uint64)
    exponent = (bits >> 23) & 255
    exponent = jnp.where(exponent == 0, 0, jnp.where(exponent == 255, 2047, exponent + _BIAS))
    return ((bits >> 31) << 63) | (exponent << 52) | ((bits & (2**23 - 1)) << 29)


def has_doubles(program: Program) -> bool:
    return _Singles("").first_use(program.jaxpr) is not None


def needs_doubles(program: Program) -> Equation | None:
    """Return an operation that would give another integer in float32, as `(positions / 3).astype(int)` does."""
    equations = list(jaxprs.equations(program.jaxpr))
    # The results of these are kept in refs or arrays that a change of type would not reach.
    for eqn in equations:
        is_opaque = kind_of(eqn) is not None and eqn.primitive.name in ("run_state", "core_map", "mpmd_map")
        is_recast = any(not isinstance(transform, refs.Indexer) for transform in refs.transforms_of(eqn))
        if (is_opaque or is_recast) and any(getattr(a.aval, "dtype", None) in SINGLES for a in eqn.invars):
            return eqn
    found: list[Equation] = []

    def transfer(eqn: Equation, labels: flow.Labels) -> flow.Labels:
        is_double = any(getattr(var.aval, "dtype", None) in SINGLES for var in eqn.outvars)
        if eqn.primitive.name == "convert_element_type":
            old, new = eqn.invars[0].aval, eqn.outvars[0].aval.dtype
            if (
                is_double
                and old.dtype.kind in "iu"
                and old.dtype.itemsize == 8
                and not jaxprs.is_literal(eqn.invars[0])
            ):
                return labels | {"from an integer"} if "from data" in labels else labels
            if "from an integer" in labels and old.dtype in SINGLES and new.kind in "iu":
                found.append(eqn)
        return labels

    inputs: Sequence[flow.Labels] = [frozenset({"from data"})] * len(program.in_avals)
    flow.propagate(program.jaxpr, inputs, transfer)
    return next(iter(found), None)


def in_singles(program: Program) -> Program:
    """Return the program in float32. Its float64 inputs and results, which can only be residuals, change too."""
    singles = _Singles("")
    if not has_doubles(program) and not any(map(singles.is_in, (*program.in_avals, *program.out_avals))):
        return program
    avals = [
        jax.ShapeDtypeStruct(a.shape, SINGLES[a.dtype]) if singles.is_in(a) else a for a in program.in_avals
    ]
    return program.retrace(lambda *args: singles.replay(program.jaxpr, args), avals)
