"""4-bit numbers on a target that lacks them. Each takes a whole byte, or a bfloat16, in the kernels and around them.

(w.astype(int4) + 1).astype(float32)      becomes      wrap(wrap(w) + 1).astype(float32)   on int8
"""

from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Equation
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Rewrite
from torch_pallas.ir.stand_in_types import StandIn, bind, retyped
from torch_pallas.ir.traits import MOVES
from torch_pallas.layouts.tidying import emit_retyped

INT4, UINT4, FLOAT4 = map(np.dtype, (jnp.int4, jnp.uint4, jnp.float4_e2m1fn))
_HOLDERS = {INT4: np.dtype(np.int8), UINT4: np.dtype(np.uint8), FLOAT4: np.dtype(jnp.bfloat16)}
# These give only their operands' elements.
_MOVES = refs.READS | refs.WRITES | MOVES | {"max", "min", "reduce_max", "reduce_min", "sort"}
_TIED_TO_THE_WIDTH = {
    "bitcast",
    "clz",
    "population_count",
    "shift_right_logical",
    "nextafter",
    "addupdate",
    "reduce",
}


def _in_range(x: Array, dtype: np.dtype) -> Array:
    """Convert to the holder of a 4-bit type, with the value that a cast to that type would give."""
    if dtype == FLOAT4:
        x = x.astype(np.float32)
        step = jnp.where(abs(x) < 2, 0.5, jnp.where(abs(x) < 4, 1.0, 2.0))
        return jnp.where(x == x, jnp.clip(jnp.round(x / step) * step, -6, 6), -0.0).astype(jnp.bfloat16)
    low = -8 if dtype == INT4 else 0
    if jnp.issubdtype(x.dtype, jnp.floating):
        return jnp.clip(x.astype(np.float32), low, low + 15).astype(np.int32).astype(_HOLDERS[dtype])
    x = x.astype(_HOLDERS[dtype])
    return ((x - low) & 15) + low


def _decoded(nibbles: Array, dtype: np.dtype) -> Array:
    if dtype != FLOAT4:
        return _in_range(nibbles, dtype)
    code = (nibbles & 7).astype(jnp.bfloat16)
    size = jnp.maximum(jnp.maximum(code / 2, code - 2), 2 * code - 8)  # 0, 0.5, 1, 1.5, 2, 3, 4, 6
    return jnp.where((nibbles & 8) != 0, -size, size)


def _encoded(x: Array, dtype: np.dtype) -> Array:
    if dtype != FLOAT4:
        return x.astype(np.uint8) & 15
    size = abs(x.astype(np.float32))
    code = jnp.minimum(jnp.minimum(2 * size, size + 2), size / 2 + 4).astype(np.int32)
    return jnp.where(jnp.signbit(x.astype(np.float32)), code + 8, code).astype(np.uint8)


def _bitcast(x: Array, old: np.dtype, new: np.dtype, shape: tuple[int, ...]) -> Array:
    """The first of two elements is the low half of a byte."""
    if old in _HOLDERS:
        nibbles = _encoded(x, old)
    else:
        data = lax.bitcast_convert_type(x, np.uint8)
        nibbles = jnp.stack([data & 15, data >> 4], -1).reshape(shape)
    if new in _HOLDERS:
        return _decoded(nibbles, new)
    pairs = nibbles.reshape(*shape, *[new.itemsize] * (new.itemsize > 1), 2)
    return lax.bitcast_convert_type(pairs[..., 0] + pairs[..., 1] * 16, new)


class _Bytes(StandIn):
    def __init__(self, target: str, lacking: Collection[np.dtype]) -> None:
        super().__init__(target)
        self._holders = {dtype: _HOLDERS[dtype] for dtype in lacking}

    def replaces(self, dtype: np.dtype) -> bool:
        return dtype in self._holders

    def constant(self, value: np.ndarray) -> Any:
        return value.astype(np.float32).astype(self._holders[value.dtype])[()]

    def memory(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[tuple[int, ...], np.dtype]:
        return shape, self._holders[dtype]

    def compute(self, eqn: Equation, *args: Any) -> list[Any]:
        name, outs = eqn.primitive.name, [var.aval for var in eqn.outvars]
        if name == "pallas_call":
            return emit_retyped(self, eqn, args)
        is_recast = not all(isinstance(transform, refs.Indexer) for transform in refs.transforms_of(eqn))
        if name in _TIED_TO_THE_WIDTH or is_recast or any(map(self.first_use, jaxprs.subjaxprs(eqn))):
            raise self.refusal(eqn, "such type")
        if name == "bitcast_convert_type":
            result = _bitcast(args[0], eqn.invars[0].aval.dtype, outs[0].dtype, outs[0].shape)
            return [result if self.is_in(outs[0]) else result.astype(outs[0].dtype)]
        if name == "convert_element_type" and self.is_in(outs[0]):
            return [_in_range(jnp.asarray(args[0]), outs[0].dtype)]
        results = bind(eqn, *args, **retyped(eqn, self._holders))
        return [
            _in_range(x, out.dtype) if self.is_in(out) and name not in _MOVES else x
            for x, out in zip(results, outs)
        ]


def without_four_bits(
    program: Program, target: str, lacking: Collection[np.dtype] = tuple(_HOLDERS)
) -> Program:
    """No torch tensor has 4-bit elements, so the program's own inputs and results stay as they are."""
    held = _Bytes(target, lacking)
    if not lacking or (use := held.first_use(program.jaxpr)) is None:
        return program
    what, cost = (
        "kept each 4-bit number in a wider type",
        "two or four times the memory, and a pass to unpack",
    )
    note = Rewrite.at(jaxprs.location_of(use), what, f"{target} has no such type", cost=cost)
    return program.retrace(lambda *args: held.replay(program.jaxpr, args)).replace(
        rewrites=(*program.rewrites, note)
    )
