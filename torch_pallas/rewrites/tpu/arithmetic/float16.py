"""Emulate float16, which no TPU has. Memory holds its bits as uint16, and values are float32 rounded to float16."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Equation
from torch_pallas.ir.record import Call
from torch_pallas.ir.stand_in_types import StandIn, retyped
from torch_pallas.ir.traits import RESHAPES, names
from torch_pallas.rewrites.engine import refuse
from torch_pallas.rewrites.special import round_to, with_sign
from torch_pallas.rewrites.tpu.arithmetic.dots import FULL
from torch_pallas.rewrites.tpu.choices import Choices, Way
from torch_pallas.rewrites.values import PIPELINE, Site, Tracked

_WHY = "TPUs have no float16"
COPY_OF_BITS = "one copy of the array, to change its type"
_TIED_TO_THE_TYPE = ("nextafter", "reduce", PIPELINE)
_BITS = np.dtype(np.uint16)
_REBIAS = (127 - 15) << 23
_LEAST_NORMAL, _INFINITY = (127 - 14) << 23, 0xFF << 23  # as the bits of a float32
# These return some of their operands' elements, up to the sign.
_EXACT = RESHAPES | names(
    "transpose slice split concatenate stack unstack tile pad rev roll gather dynamic_slice "
    "dynamic_update_slice select_n max min clamp neg abs sign floor ceil round reduce_max reduce_min "
    "cummax cummin sort top_k stop_gradient copy"
)


def decode(stored: Any) -> Any:
    word = stored.astype(jnp.int32)
    size = word & 0x7FFF
    normal = (size << 13) + jnp.where(size >= 0x7C00, 2 * _REBIAS, _REBIAS)
    value = jnp.where(
        size < 0x400, size.astype(jnp.float32) * 2.0**-24, lax.bitcast_convert_type(normal, jnp.float32)
    )
    return with_sign(value, word << 16)


def encode(x: Array) -> Any:
    """Return the float16 bits of a float32 that float16 represents exactly."""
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


class _Halves(StandIn):
    """With `is_short`, a store takes its value from before the rounding, which is then often not needed."""

    is_short = False

    def __init__(self) -> None:
        super().__init__("a TPU")
        self._sources: dict[int, tuple[Array, Array]] = {}

    def replaces(self, dtype: np.dtype) -> bool:
        return dtype == np.float16

    def constant(self, value: np.ndarray) -> Any:
        return value.astype(np.float32)[()]

    def memory(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[tuple[int, ...], np.dtype]:
        return shape, _BITS

    def compute(self, eqn: Equation, *args: Any) -> list[Any]:
        name, halves = eqn.primitive.name, [self.is_in(var.aval) for var in eqn.outvars]
        takes_half = any(self.is_in(atom.aval) for atom in eqn.invars)
        if name in refs.ACCESSES and (
            any(halves) or (name == "addupdate" and self.is_in(eqn.invars[1].aval))
        ):
            return self._access(eqn, refs.decode_access(eqn, args))
        changed = retyped(eqn, {np.dtype(np.float16): np.dtype(np.float32)})
        if name in ("bitcast_convert_type", "bitcast"):
            (x,) = jaxprs.bind(
                eqn, encode(args[0]) if takes_half else args[0], **dict.fromkeys(changed, _BITS)
            )
            return [decode(x) if halves[0] else x]
        if name in ("dot_general", "conv_general_dilated") and takes_half:
            changed["precision"] = FULL  # The default would round the operands to bfloat16.
        if name in _TIED_TO_THE_TYPE and takes_half:
            site = Site(eqn, tuple(Tracked(atom.aval) for atom in eqn.invars), self.target)
            raise refuse(site, _WHY, "Use bfloat16 or float32.")
        results = zip(jaxprs.bind(eqn, *args, **changed), halves)
        return [self._round(x) if half and name not in _EXACT else x for x, half in results]

    def _round(self, x: Array) -> Array:
        if not self.is_short:
            return round_to(x, 5, 10, subnormals=True)
        rounded = _round_by_adding(x)
        self._sources[id(rounded)] = x, rounded  # which keeps its id from being used again
        return rounded

    def _encode(self, x: Array) -> Array:
        return _round_and_encode(self._sources[id(x)][0]) if id(x) in self._sources else encode(x)

    def _access(self, eqn: Equation, access: refs.Access) -> list[Any]:
        if eqn.primitive.name == "addupdate":
            window = refs.view(access.ref, access.transforms)
            window[...] = self._encode(self._round(decode(window[...]) + access.value))
            return []
        value, other = (
            None if x is None else self._encode(jnp.asarray(x, jnp.float32))
            for x in (access.value, access.other)
        )
        loaded = refs.bind_access(eqn, refs.Access(access.ref, access.transforms, value, access.mask, other))
        return [decode(x) for x in loaded]


def without_float16(call: Call, choices: Choices) -> Call:
    halves = _Halves()
    use = halves.first_use(call.jaxpr)
    if use is None and not any(map(halves.is_in, (*call.operands, *call.scratch))):
        return call
    halves.is_short, outputs = choices.take(Way.SHORT_FLOAT16), call.outputs
    changed = halves.retyped_call(call).around(
        lambda *args: [lax.bitcast_convert_type(x, _BITS) if halves.is_in(x) else x for x in args],
        lambda *results: [
            lax.bitcast_convert_type(x, jnp.float16) if halves.is_in(o) else x
            for x, o in zip(results, outputs)
        ],
    )
    for operand in filter(halves.is_in, call.operands):
        changed = changed.noting(
            "float16 operand passed as its bits", _WHY, argument=operand.name, cost=COPY_OF_BITS
        )
    location = jaxprs.location_of(use) if use else None
    return changed.noting("float16 arithmetic in float32, rounded after each operation", _WHY, location)
