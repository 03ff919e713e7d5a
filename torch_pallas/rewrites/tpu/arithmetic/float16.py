"""float16, which no TPU has. Memory holds its bits as uint16, and values are float32 rounded to its grid."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Atom, Equation, Jaxpr
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call, Operand
from torch_pallas.ir.regions import TRANSPARENT, rebuild
from torch_pallas.ir.traits import RESHAPES, names
from torch_pallas.rewrites.engine import refuse
from torch_pallas.rewrites.special import round_to, with_sign
from torch_pallas.rewrites.tpu.arithmetic.dots import FULL
from torch_pallas.rewrites.tpu.choices import Choices, Way
from torch_pallas.rewrites.values import PIPELINE, Site, Tracked

_WHY = "TPUs have no float16"
COPY_OF_BITS = "one copy of the array, to change its type"
_TIED_TO_THE_TYPE = ("nextafter", "reduce", PIPELINE)
_REBIAS = (127 - 15) << 23
_LEAST_NORMAL, _INFINITY = (127 - 14) << 23, 0xFF << 23  # as the bits of a float32
# These return some of their operands' elements, up to the sign.
_EXACT = RESHAPES | names(
    "transpose slice split concatenate stack unstack tile pad rev roll gather dynamic_slice "
    "dynamic_update_slice select_n max min clamp neg abs sign floor ceil round reduce_max reduce_min "
    "cummax cummin sort top_k stop_gradient copy"
)


def _is_half(thing: Any) -> bool:
    return isinstance(getattr(thing, "dtype", None), np.dtype) and thing.dtype == np.float16


def decode(stored: Any) -> Any:
    word = stored.astype(jnp.int32)
    size = word & 0x7FFF
    normal = (size << 13) + jnp.where(size >= 0x7C00, 2 * _REBIAS, _REBIAS)
    value = jnp.where(
        size < 0x400, size.astype(jnp.float32) * 2.0**-24, lax.bitcast_convert_type(normal, jnp.float32)
    )
    return with_sign(value, word << 16)


def encode(x: Array) -> Any:
    """Return the bits of a float32 that is already on float16's grid."""
    word = lax.bitcast_convert_type(x, jnp.int32)
    size = jnp.minimum(((word & 0x7FFFFFFF) - _REBIAS) >> 13, 0x7C00)
    size = jnp.where(abs(x) < 2.0**-14, (abs(x) * 2.0**24).astype(jnp.int32), size)
    return (jnp.where(x == x, size, 0x7E00) | ((word >> 16) & 0x8000)).astype(jnp.uint16)


def _round_and_encode(x: Array) -> Array:
    """Return the bits of the float16 that is nearest to any float32."""
    word = lax.bitcast_convert_type(x, jnp.int32)
    size = word & 0x7FFFFFFF
    normal = jnp.minimum((size + (0xFFF - _REBIAS) + ((size >> 13) & 1)) >> 13, 0x7C00)
    # The last bit of a float32 from 1/2 to 1 is worth as much as that of a subnormal float16.
    small = lax.bitcast_convert_type(abs(x) + 0.5, jnp.int32) - (126 << 23)
    magnitude = jnp.where(size < _LEAST_NORMAL, small, jnp.where(size > _INFINITY, 0x7E00, normal))
    return (magnitude | ((word >> 16) & 0x8000)).astype(jnp.uint16)


def _round_by_adding(x: Array) -> Array:
    """Adding 2**13 times the power of two below `x` leaves it ten bits, and the adder rounds to even."""
    power = jnp.clip(lax.bitcast_convert_type(x, jnp.int32) & _INFINITY, _LEAST_NORMAL, (127 + 16) << 23)
    shift = lax.bitcast_convert_type(power + (13 << 23), jnp.float32)
    size = (abs(x) + shift) - shift
    return with_sign(jnp.where(size >= 2.0**16, jnp.inf, size), x)


class _Rounding:
    """With `is_short`, a store takes its value from before the rounding, which is then often not needed."""

    def __init__(self, is_short: bool) -> None:
        self._is_short, self._sources = is_short, dict[int, tuple[Array, Array]]()

    def round(self, x: Array) -> Array:
        if not self._is_short:
            return round_to(x, 5, 10, subnormals=True)
        rounded = _round_by_adding(x)
        self._sources[id(rounded)] = x, rounded  # which keeps its id from being used again
        return rounded

    def encode(self, x: Array) -> Array:
        return _round_and_encode(self._sources[id(x)][0]) if id(x) in self._sources else encode(x)


def _wide(x: Array, atom: Atom) -> Any:
    is_literal = _is_half(atom.aval) and not isinstance(x, jax.core.Tracer | refs.View)
    return np.float32(np.float16(x)) if is_literal else x


def _access(eqn: Equation, args: Sequence[Any], rounding: _Rounding) -> list[Any]:
    access = refs.decode_access(eqn, args)
    if eqn.primitive.name == "addupdate":
        window = refs.view(access.ref, access.transforms)
        window[...] = rounding.encode(rounding.round(decode(window[...]) + access.value))
        return []
    value, other = (
        None if x is None else rounding.encode(jnp.asarray(x, jnp.float32))
        for x in (access.value, access.other)
    )
    loaded = refs.bind_access(eqn, refs.Access(access.ref, access.transforms, value, access.mask, other))
    return [decode(x) for x in loaded]


def _replay(rounding: _Rounding, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    results = evaluate(jaxpr, args, {"*": functools.partial(_visit, rounding)})
    return list(map(_wide, results, jaxprs.opened(jaxpr).outvars))


def _stored(allocation: Any) -> Any:
    if not _is_half(allocation):
        return allocation
    aval = allocation.get_ref_aval()
    return refs.Allocation(aval.update(inner_aval=aval.inner_aval.update(dtype=np.dtype(np.uint16))))


def _compute(eqn: Equation, args: list[Any], rounding: _Rounding) -> list[Any]:
    name, params = eqn.primitive.name, eqn.params
    if name == "run_scoped":
        inner, wanted = params["jaxpr"], [_stored(refs.Allocation(v.aval)) for v in refs.allocated_by(eqn)]
        axes = params["collective_axes"]
        return list(
            pl.run_scoped(
                lambda *scoped: _replay(rounding, inner, [*args, *scoped]), *wanted, collective_axes=axes
            )
        )
    if name in TRANSPARENT:
        return rebuild(eqn, args, functools.partial(_replay, rounding))
    halves = [_is_half(var.aval) for var in eqn.outvars]
    if name in refs.ACCESSES and (any(halves) or (name == "addupdate" and _is_half(eqn.invars[1].aval))):
        return _access(eqn, args, rounding)
    changed: dict[str, Any] = {
        key: np.dtype(np.float32)
        for key, value in params.items()
        if isinstance(value, np.dtype) and value == np.float16
    }
    if name in ("bitcast_convert_type", "bitcast"):
        x = encode(args[0]) if _is_half(eqn.invars[0].aval) else args[0]
        (x,) = jaxprs.bind(eqn, x, **dict.fromkeys(changed, np.dtype(np.uint16)))
        return [decode(x) if halves[0] else x]
    if name in ("dot_general", "conv_general_dilated") and any(_is_half(atom.aval) for atom in eqn.invars):
        changed["precision"] = FULL  # The default would round the operands to bfloat16.
    if name in _TIED_TO_THE_TYPE and any(_is_half(atom.aval) for atom in eqn.invars):
        raise refuse(
            Site(eqn, tuple(Tracked(a.aval) for a in eqn.invars), "a TPU"), _WHY, "Use bfloat16 or float32."
        )
    results = jaxprs.bind(eqn, *args, **changed)
    is_exact = name in _EXACT
    return [rounding.round(x) if half and not is_exact else x for x, half in zip(results, halves)]


def _visit(rounding: _Rounding, eqn: Equation, *args: Any) -> Any:
    results = _compute(eqn, list(map(_wide, args, eqn.invars)), rounding)
    return results if eqn.primitive.multiple_results else results[0]


def _as_bits(operands: Sequence[Operand]) -> tuple[Operand, ...]:
    return tuple(each.replace(dtype=np.dtype(np.uint16)) if _is_half(each) else each for each in operands)


def without_float16(call: Call, choices: Choices) -> Call:
    body = call.jaxpr
    uses = [e for e in jaxprs.equations(body) if any(_is_half(atom.aval) for atom in (*e.invars, *e.outvars))]
    if not uses and not any(map(_is_half, (*call.operands, *call.scratch))):
        return call
    halves = [_is_half(operand) for operand in call.outputs]
    changed = call.replace(
        prefetch=_as_bits(call.prefetch),
        inputs=_as_bits(call.inputs),
        outputs=_as_bits(call.outputs),
        scratch=tuple(_stored(refs.Allocation(v.aval)) for v in body.invars[len(call.operands) :]),
    ).around(
        lambda *args: [lax.bitcast_convert_type(x, jnp.uint16) if _is_half(x) else x for x in args],
        lambda *results: [
            lax.bitcast_convert_type(x, jnp.float16) if h else x for x, h in zip(results, halves)
        ],
    )
    is_short = choices.take(Way.SHORT_FLOAT16)
    changed = changed.with_traced(lambda *body_refs: _replay(_Rounding(is_short), body, body_refs))
    for operand in filter(_is_half, call.operands):
        changed = changed.noting(
            "float16 operand passed as its bits", _WHY, argument=operand.name, cost=COPY_OF_BITS
        )
    location = jaxprs.location_of(uses[0]) if uses else None
    return changed.noting("float16 arithmetic in float32, rounded after each operation", _WHY, location)
