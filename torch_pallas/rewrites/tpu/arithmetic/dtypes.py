"""Packed types, booleans, unsigned integers and scalars, which Mosaic supports for some operations only."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas.ir.traits import ARITHMETIC, COMPARISONS, RESHAPES, SHIFTS, names
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.tpu.chip import (
    LANES,
    SUBLANES,
    bits,
    is_float,
    is_integer,
    is_packed,
    is_unsigned,
    is_word,
    lacks_rule,
)
from torch_pallas.rewrites.tpu.movement.reshapes import is_free_reshape
from torch_pallas.rewrites.tpu.moves import narrow, part, settle, widen
from torch_pallas.rewrites.tpu.vector_layout import Form, expanded_shape, layout, source
from torch_pallas.rewrites.values import Site

RULES = Table()
SIGN = np.int32(-(2**31))
_EARLY_BFLOAT16 = names(
    "add add_any sub mul div max min clamp neg abs exp exp2 log tanh pow square integer_pow"
)
_WIDER = "the chip or libtpu lacks it for this type"


def _arithmetic_fails(site: Site) -> bool:
    dtype, name, chip = site.first.dtype, site.name, site.chip
    if not is_packed(dtype):
        broadcasts = len({value.shape for value in site.inputs}) > 1
        return dtype == jnp.bool_ and (name in ARITHMETIC or broadcasts)
    if not site.out.shape or lacks_rule(site):
        return True
    if dtype == jnp.bfloat16 and chip.early:
        if name in COMPARISONS:
            return chip.generation >= 5
        return name not in _EARLY_BFLOAT16 and not (
            chip.generation >= 6 and name in ("sqrt", "floor", "ceil")
        )
    if dtype == jnp.bfloat16:
        return name in ("is_finite", "rem", "reciprocal")
    if chip.early or is_float(dtype):
        return True
    if name in SHIFTS:
        return not chip.masks(dtype)
    return bits(dtype) != 16 or name not in ("add", "sub", "mul")


@RULES.rule(ARITHMETIC | COMPARISONS | SHIFTS, "in 32 bits", _WIDER, _arithmetic_fails)
def _wide_arithmetic(site: Site, *args: Any) -> Any:
    x, *rest = map(widen, args)
    spare = 32 - bits(site.first.dtype)
    if site.name in ("shift_right_logical", "clz", "population_count"):
        x = x & ((1 << (32 - spare)) - 1)
    elif site.name == "shift_right_arithmetic":
        x = (x << spare) >> spare
    elif site.name in ("max", "min") and not is_float(x.dtype):
        # libtpu would narrow a plain maximum again, and then refuse it.
        return narrow(x + site.bind(rest[0] - x, np.int32(0)), site.out.dtype)
    changed = {"out_dtype": None} if "out_dtype" in site.params else {}
    result = site.bind(x, *rest, **changed)
    return narrow(result - spare if site.name == "clz" else result, site.out.dtype)


def _cases_repeat(site: Site) -> bool:
    """Whether the cases repeat along a side of the register and the mask does not. libtpu would make it."""
    sides = zip(*(layout(value).offsets for value in site.inputs))
    return any(mask is not None and set(cases) == {None} for mask, *cases in sides)


def _select_fails(site: Site) -> bool:
    dtype, chip = site.out.dtype, site.chip
    if dtype == jnp.bool_:
        return chip.early and bool(site.out.shape)
    if not is_packed(dtype):
        return False
    if chip.early and chip.generation >= 5 and _cases_repeat(site):
        return True
    is_plain_bfloat16 = dtype == jnp.bfloat16 and site.first.shape
    return not site.out.shape or not (chip.masks(dtype) or is_plain_bfloat16 or not chip.early)


@RULES.rule("select_n", "in 32 bits", _WIDER, _select_fails)
def _wide_select(site: Site, which: Any, *cases: Any) -> Any:
    return narrow(site.bind(which, *map(widen, cases)), site.out.dtype)


def _packed_reshape_fails(site: Site) -> bool:
    dtype, chip, shape = site.out.dtype, site.chip, expanded_shape(site)
    old = source(site.first)
    if not shape:
        return bool(old.shape)
    if not old.shape or old.shape[-2:] == shape[-2:] and len(shape) > 1:
        return False
    if dtype == jnp.bool_:
        return not is_free_reshape(old, shape)
    if not chip.early and chip.gathers_sublanes:
        return False
    if chip.gathers_sublanes and layout(old).form is Form.COLUMN and shape == (*old.shape, 1):
        return False
    rows = [1 if len(each) < 2 else each[-2] for each in (old.shape, shape)]
    if old.shape[-1] != shape[-1] or layout(old).form is Form.COLUMN:
        return True
    return rows != [1, 1] and any(count % (32 // bits(dtype)) for count in rows)


def _is_ragged(site: Site) -> bool:
    """Whether a part of a concatenation or a slice ends inside a vector register."""
    if site.name == "pad":
        return True
    packing = 32 // bits(site.out.dtype)
    tile = (SUBLANES * packing, LANES) if site.out.ndim > 1 else (LANES * packing,)
    shapes = [v.shape for v in site.inputs] + [var.aval.shape for var in site.eqn.outvars]
    shapes.append(site.params.get("start_indices", ()))
    return any(size % side for shape in shapes for size, side in zip(shape[::-1], tile[::-1]))


def _move_fails(site: Site) -> bool:
    dtype, chip, name = site.out.dtype, site.chip, site.name
    if is_word(dtype):
        return False
    if name in RESHAPES:
        return _packed_reshape_fails(site)
    if name == "transpose":
        rank, order = site.out.ndim, site.params["permutation"]
        is_minor = set(order[-2:]) == {rank - 2, rank - 1}
        return dtype == jnp.bool_ or (chip.early and not (is_minor and chip.generation >= 4))
    if dtype == jnp.bool_:
        return name not in ("slice", "split") and _is_ragged(site)
    return _is_ragged(site) and (not chip.masks(dtype) or (chip.early and site.out.ndim == 1))


@RULES.rule(
    RESHAPES | {"transpose", "concatenate", "pad", "slice", "split"}, "in 32 bits", _WIDER, _move_fails
)
def _wide_move(site: Site, *args: Any) -> Any:
    def narrowed(x: Any) -> Any:
        # Once packed, a slice could be shifted to the corner of its register only with masks.
        is_shifted = site.name in ("slice", "split") and not site.chip.masks(site.out.dtype)
        return narrow(settle(x) if is_shifted else x, site.out.dtype)

    return jax.tree.map(narrowed, site.bind(*map(widen, args)))


@RULES.rule(
    "iota", "in int32", "Mosaic counts in 32-bit integers", lambda s: s.out.dtype not in ("int32", "uint32")
)
def _wide_iota(site: Site) -> Any:
    return site.bind(dtype=np.dtype(np.int32)).astype(site.out.dtype)


@RULES.rule(
    "max min", "on signed integers", _WIDER, lambda site: site.chip.early and site.out.dtype == jnp.uint32
)
def _unsigned_extreme(site: Site, *args: Any) -> Any:
    return (site.bind(*(x.astype(jnp.int32) ^ SIGN for x in args)) ^ SIGN).astype(jnp.uint32)


def _cast_fails(site: Site) -> bool:
    old, new = site.first.dtype, site.out.dtype
    if old == new:
        return False
    if is_packed(old) and is_packed(new) and is_float(old) and is_float(new) and bits(old) == bits(new):
        return True
    if not site.chip.early:
        return False
    is_unsigned_float = (is_unsigned(old) and is_float(new)) or (is_float(old) and is_unsigned(new))
    return is_unsigned_float or (old == jnp.bool_ and is_packed(new) and is_integer(new))


@RULES.rule("convert_element_type", "through 32-bit types", "Mosaic lacks this cast", _cast_fails)
def _cast(site: Site, x: Any) -> Any:
    new = site.out.dtype
    if x.dtype == jnp.bool_:
        return jnp.where(x, 1.0, 0.0).astype(jnp.int32).astype(new)
    if x.dtype == jnp.uint32:
        signed = x.astype(jnp.int32)
        high, low = lax.shift_right_logical(signed, 16), signed & 0xFFFF
        return (high.astype(jnp.float32) * 65536 + low.astype(jnp.float32)).astype(new)
    x = widen(x)
    if not is_unsigned(new):
        return x.astype(new)
    if is_packed(new):
        return jnp.clip(x, 0, jnp.iinfo(new).max).astype(jnp.int32).astype(new)
    large = (x - 2.0**31).astype(jnp.int32) ^ SIGN
    return jnp.where(x >= 2.0**31, large, jnp.maximum(x, 0).astype(jnp.int32)).astype(new)


@RULES.rule(
    "bitcast_convert_type",
    "as shifts",
    "Mosaic keeps the width in a bitcast",
    lambda site: bits(site.first.dtype) != bits(site.out.dtype),
)
def _resizing_bitcast(site: Site, x: Any) -> Any:
    old, new = bits(x.dtype), bits(site.out.dtype)
    words = widen(lax.bitcast_convert_type(x, jnp.dtype(f"int{old}")))
    if old > new:
        words = jnp.broadcast_to(words[..., None], site.out.shape)
        words = words >> (new * lax.broadcasted_iota(jnp.int32, words.shape, words.ndim - 1))
    else:
        pieces = [(part(words, -1, i, i + 1) & ((1 << old) - 1)) << (old * i) for i in range(new // old)]
        words = sum(pieces[1:], pieces[0]).reshape(site.out.shape)
    return lax.bitcast_convert_type(words.astype(f"int{new}"), site.out.dtype)


def _spreads_a_narrowed_scalar(site: Site) -> bool:
    cast = site.first.maker
    if not site.rewriting or site.first.shape or not site.out.shape or not is_packed(site.out.dtype):
        return False
    return cast is not None and cast.name == "convert_element_type" and is_word(cast.first.dtype)


@RULES.rule(RESHAPES, "before its cast", "the scalar unit holds 32 bits", _spreads_a_narrowed_scalar)
def _cast_after_broadcast(site: Site, x: Any) -> Any:
    assert site.first.maker is not None
    wide = site.first.maker.first
    return jnp.full(site.out.shape, wide.array, wide.dtype).astype(x.dtype)


def _needs_vector_unit(site: Site) -> bool:
    name, early = site.name, site.chip.early
    if site.out.shape:
        return False
    if name == "convert_element_type":
        return (
            early
            and is_packed(site.first.dtype)
            and is_float(site.first.dtype)
            and site.out.dtype != site.first.dtype
        )
    if name == "bitcast_convert_type":
        return early
    return name != "logistic" or not early


@RULES.rule(
    "pow logistic population_count convert_element_type bitcast_convert_type",
    "on a vector",
    "the scalar unit lacks it",
    _needs_vector_unit,
)
def _on_a_vector(site: Site, *args: Any) -> Any:
    if site.name == "convert_element_type" and isinstance(args[0], np.generic):
        return args[0].astype(site.out.dtype)
    result = site.bind(*(jnp.full((2 * SUBLANES, LANES), x) for x in args))
    return narrow(widen(result)[0, 0], site.out.dtype)
