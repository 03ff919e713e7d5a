"""Rewrite each `dot_general` whose dimension numbers or dtypes the MXU lacks."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.tpu.chip import bits, is_float, is_integer, is_packed, is_unsigned
from torch_pallas.rewrites.tpu.moves import narrow, part, wide_type, widen
from torch_pallas.rewrites.tpu.vector_layout import layout, plain
from torch_pallas.rewrites.values import Site

RULES = Table()
FULL = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)
_EXACT_TERMS = 256  # so many products of bytes add up exactly in a float32


def _axes(site: Site, side: int) -> tuple[list[int], list[int], list[int]]:
    """Return an operand's batch, free and contracted axes."""
    contracted, batch = (list(pair[side]) for pair in site.params["dimension_numbers"])
    return batch, [a for a in range(len(site.inputs[side].shape)) if a not in contracted + batch], contracted


def _dot(site: Site, x: Array, y: Array, dtype: Any, **changed: Any) -> Any:
    return site.bind(x, y, preferred_element_type=jnp.dtype(dtype), **changed)


def _placed(x: Array, targets: Sequence[int], shape: Sequence[int]) -> Any:
    """Broadcast `x` to `shape`, with its axis `i` as axis `targets[i]`."""
    order = sorted(range(x.ndim), key=lambda axis: targets[axis])
    return lax.broadcast_in_dim(jnp.transpose(x, order), tuple(shape), sorted(targets))


def _as_result(site: Site, x: Array) -> Any:
    dtype = site.out.dtype
    return widen(x) if dtype == jnp.bool_ else x.astype(wide_type(dtype))


@RULES.rule(
    "dot_general", "as a broadcast product", "it contracts no axis", lambda site: not _axes(site, 0)[2]
)
def _outer(site: Site, *operands: Array) -> Any:
    factors, taken = [], len(_axes(site, 0)[0])
    for side, x in enumerate(operands):
        batch, free, _ = _axes(site, side)
        targets = dict(zip(batch + free, itertools.chain(range(len(batch)), itertools.count(taken))))
        factors.append(_placed(_as_result(site, x), [targets[a] for a in range(x.ndim)], site.out.shape))
        taken += len(free)
    return narrow(factors[0] * factors[1], site.out.dtype)


def _vector_fails(site: Site) -> bool:
    (batch, free, contracted), (_, other_free, _) = _axes(site, 0), _axes(site, 1)
    if free and other_free:
        return False
    is_float32 = all(value.dtype == jnp.float32 for value in (*site.inputs, site.out))
    rank = len(site.first.shape)
    if any(layout(value).form is not plain(value.shape).form for value in site.inputs):
        return True
    is_simple = (
        bool(site.out.shape)
        and not batch
        and contracted == [rank - 1]
        and rank <= 2
        and len(site.inputs[1].shape) <= 2
    )
    return not (
        is_float32 and is_simple and not (other_free and site.chip.early) and not _precision_fails(site)
    )


@RULES.rule("dot_general", "as a product and a sum", "Mosaic lacks this product with a vector", _vector_fails)
def _with_vector(site: Site, *operands: Array) -> Any:
    side = 1 if _axes(site, 1)[1] else 0
    (batch, free, contracted), (small_batch, _, small_contracted) = _axes(site, side), _axes(site, 1 - side)
    large, small = _as_result(site, operands[side]), _as_result(site, operands[1 - side])
    targets = dict(zip(small_batch + small_contracted, batch + contracted))
    product = large * _placed(small, [targets[axis] for axis in range(small.ndim)], large.shape)
    kept = sorted(batch + free)
    total = jnp.sum(product, contracted).transpose([kept.index(axis) for axis in batch + free])
    return narrow(total, site.out.dtype)


def _form_fails(site: Site) -> bool:
    (batch, free, contracted), (other_batch, other_free, _) = _axes(site, 0), _axes(site, 1)
    if not free or not other_free:
        return False
    leading = list(range(len(batch)))
    if len(contracted) > 1 or batch != leading or other_batch != leading or len(other_free) > 1:
        return True
    if len(free) > 1:
        return bool(batch) or contracted != [len(free)] or is_packed(site.first.dtype)
    return len(batch) > 1 and site.chip.early


@RULES.rule("dot_general", "as a matrix product", "Mosaic lacks this arrangement of axes", _form_fails)
def _as_matrices(site: Site, *operands: Array) -> Any:
    matrices, inner = [], []
    for side, x in enumerate(operands):
        batch, free, contracted = _axes(site, side)
        groups = [contracted, free] if x.ndim - 1 in free else [free, contracted]
        groups = [batch, *groups] if batch else groups
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        matrices.append(x.transpose(list(itertools.chain(*groups))).reshape(sizes))
        inner.append((groups.index(contracted),))
    outer = (0,) * (matrices[0].ndim - 2)
    return site.bind(*matrices, dimension_numbers=(tuple(inner), (outer, outer))).reshape(site.out.shape)


def _integers_fail(site: Site) -> bool:
    types = [value.dtype for value in site.inputs]
    if is_float(site.out.dtype) and any(map(is_float, types)):
        return False
    is_native = all(is_integer(t) and not is_unsigned(t) and bits(t) <= 8 for t in types)
    return not is_native or site.chip.generation < 5


def _bytes(x: Array) -> list[Any]:
    """Split integers into float32 bytes, low to high. The highest keeps the sign."""
    count = 1 if x.dtype == jnp.bool_ else max(bits(x.dtype) // 8, 1)
    words = x.astype(jnp.int32)
    pieces = [(words >> (8 * i)) & 0xFF for i in range(count - 1)] + [words >> (8 * (count - 1))]
    return [piece.astype(jnp.float32) for piece in pieces]


@RULES.rule(
    "dot_general", "as exact products of bytes", "the matrix unit lacks these integers", _integers_fail
)
def _of_integers(site: Site, x: Array, y: Array) -> Any:
    if is_float(site.out.dtype):
        return _dot(site, x.astype(jnp.float32), y.astype(jnp.float32), jnp.float32, precision=FULL).astype(
            site.out.dtype
        )
    (left,), (right,) = site.params["dimension_numbers"][0]
    total, size = jnp.zeros(site.out.shape, jnp.int32), x.shape[left]
    for (i, a), (j, b) in itertools.product(enumerate(_bytes(x)), enumerate(_bytes(y))):
        for start in range(0, size, _EXACT_TERMS) if i + j < 4 else ():
            stop = min(start + _EXACT_TERMS, size)
            terms = part(a, left, start, stop), part(b, right, start, stop)
            total += _dot(site, *terms, jnp.float32, precision=FULL).astype(jnp.int32) << (8 * (i + j))
    return narrow(total, site.out.dtype)


@RULES.rule(
    "dot_general",
    "with a 32-bit sum",
    "the matrix unit accumulates in 32 bits",
    lambda s: is_packed(s.out.dtype),
)
def _wide_sum(site: Site, x: Array, y: Array) -> Any:
    return _dot(site, x, y, wide_type(site.out.dtype)).astype(site.out.dtype)


def _precision_fails(site: Site) -> bool:
    precision = site.params["precision"]
    if precision is None:
        return False
    if not isinstance(precision, tuple) or precision[0] != precision[1]:
        return True
    return site.chip.early and precision[0] == lax.Precision.HIGH


@RULES.rule("dot_general", "at full precision", "Mosaic lacks the precision asked for", _precision_fails)
def _full_precision(site: Site, x: Array, y: Array) -> Any:
    return site.bind(x, y, precision=FULL)


def _operands_fail(site: Site) -> bool:
    x, y = site.inputs
    if x.dtype == y.dtype == jnp.float32 or not is_float(site.out.dtype):
        return False
    if site.params["precision"] and site.params["precision"][0] != lax.Precision.DEFAULT:
        return True
    is_row = len(y.shape) == 2 and y.shape[0] == 1 and site.params["dimension_numbers"][0] == ((1,), (1,))
    narrowest = {3: 32, 4: 16}.get(site.chip.generation, 4)
    is_odd = [
        bits(t) < narrowest or not (is_float(t) or (bits(t) <= 8 and not is_unsigned(t)))
        for t in (x.dtype, y.dtype)
    ]
    return is_row or any(is_odd)


@RULES.rule(
    "dot_general", "in float32", "the matrix unit lacks these types at this precision", _operands_fail
)
def _of_floats(site: Site, x: Array, y: Array) -> Any:
    return _dot(site, x.astype(jnp.float32), y.astype(jnp.float32), jnp.float32, precision=FULL)


@RULES.rule(
    "dot_general",
    "without its precision",
    "integer products are exact",
    lambda site: not is_float(site.out.dtype) and site.params["precision"] is not None,
)
def _exact_already(site: Site, x: Array, y: Array) -> Any:
    return site.bind(x, y, precision=None)
