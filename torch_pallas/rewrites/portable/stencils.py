"""Convolutions and pooling, as one shifted slice for each tap."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.types import Array
from torch_pallas.ir.traits import COMBINES, REDUCTIONS, identity_of
from torch_pallas.rewrites.rules import NO_RULE, Table
from torch_pallas.rewrites.values import Site

RULES = Table(("tpu", "gpu"))
_MOST_UNROLLED = 9  # taps, off a TPU; the gradient of a convolution's weights has one for each pixel


def _over_taps(site: Site, window: Sequence[int], step: Callable[[list[Any], Any], Any], state: Any) -> Any:
    """Run `step(tap, state)` for each position in the window, in row-major order. A TPU slices only fixed places."""

    def turn(number: Any, state: Any) -> Any:
        return step([number // math.prod(window[a + 1 :]) % size for a, size in enumerate(window)], state)

    count = math.prod(window)
    if count > _MOST_UNROLLED and site.chip.target.family != "tpu":
        return lax.fori_loop(0, count, turn, state)
    return functools.reduce(lambda state, number: turn(number, state), range(count), state)


def _seen(
    x: Array, tap: list[Any], dilation: Sequence[int], strides: Sequence[int], shape: Sequence[int]
) -> Any:
    """What one tap sees of `x`, for a result of `shape`."""
    starts = [offset * gap for offset, gap in zip(tap, dilation)]
    reach = [max((size - 1) * stride + 1, 0) for size, stride in zip(shape, strides)]
    if not all(isinstance(start, int) for start in starts):
        x, starts = lax.dynamic_slice(x, [jnp.int32(start) for start in starts], reach), [0] * x.ndim
    return lax.slice(x, starts, np.add(starts, reach).tolist(), strides)


def _wide(x: Array) -> Any:
    return x.astype(
        jnp.promote_types(x.dtype, np.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype
    )


def _spread(x: Array, filler: Any, padding: Sequence[tuple[int, int]], dilation: Sequence[int]) -> Any:
    config = [(low, high, gap - 1) for (low, high), gap in zip(padding, dilation)]
    return lax.pad(x, np.asarray(filler, x.dtype), config)


@RULES.rule("reduce_window_sum reduce_window_max reduce_window_min", "as shifted slices", NO_RULE)
def _pool(site: Site, x: Array) -> Any:
    combine, params, x = REDUCTIONS[site.name.replace("_window", "")], site.params, _wide(x)
    neutral = identity_of(combine, x.dtype)
    x = _spread(x, neutral, params["padding"], params["base_dilation"])

    def step(tap: list[Any], total: Array) -> Any:
        seen = _seen(x, tap, params["window_dilation"], params["window_strides"], site.out.shape)
        return COMBINES[combine].join(total, seen)

    start = jnp.full(site.out.shape, neutral)
    return _over_taps(site, params["window_dimensions"], step, start).astype(site.out.dtype)


@RULES.rule("select_and_scatter_add", "as shifted slices", NO_RULE)
def _pool_gradient(site: Site, cotangent: Array, x: Array) -> Any:
    """Each window's cotangent goes to its first greatest element, or its first least."""
    params, ones, shape, cotangent, x = site.params, [1] * x.ndim, cotangent.shape, _wide(cotangent), _wide(x)
    window, strides, keeps = params["window_dimensions"], params["window_strides"], params["select_prim"]
    neutral = identity_of("max" if keeps is lax.ge_p else "min", x.dtype)
    padded = _spread(x, neutral, params["padding"], ones)
    number = lambda tap: sum(at * math.prod(window[axis + 1 :]) for axis, at in enumerate(tap))

    def choose(tap: list[Any], state: tuple[Any, Any]) -> tuple[Any, Any]:
        (best, chosen), seen = state, _seen(padded, tap, ones, strides, shape)
        stays = keeps.bind(best, seen)
        return jnp.where(stays, best, seen), jnp.where(stays, chosen, jnp.int32(number(tap)))

    _, chosen = _over_taps(site, window, choose, (jnp.full(shape, neutral), jnp.zeros(shape, np.int32)))

    def scatter(tap: list[Any], total: Array) -> Any:
        part = _spread(jnp.where(chosen == number(tap), cotangent, 0), 0, [(0, 0)] * x.ndim, strides)
        if all(isinstance(at, int) for at in tap):
            return total + _spread(
                part, 0, [(at, n - m - at) for at, n, m in zip(tap, total.shape, part.shape)], ones
            )
        return total + lax.dynamic_update_slice(jnp.zeros_like(total), part, [jnp.int32(at) for at in tap])

    total = _over_taps(site, window, scatter, jnp.zeros(padded.shape, cotangent.dtype))
    return _spread(total, 0, [(-low, -high) for low, high in params["padding"]], ones).astype(site.out.dtype)


@RULES.rule("conv_general_dilated", "as a product for each tap", "there is no convolution in a kernel")
def _convolve(site: Site, x: Array, weights: Any) -> Any:
    """Features come last, so that they lie along a TPU's lanes."""
    params, is_float = site.params, jnp.issubdtype(site.out.dtype, jnp.inexact)
    dtype = jnp.promote_types(site.out.dtype, np.float32 if is_float else np.int32)
    (batch, feature, *space), (outputs, inputs, *window), out_spec = params["dimension_numbers"]
    x, weights = x.astype(dtype).transpose(batch, *space, feature), weights.astype(dtype)
    weights = weights.transpose(*window, inputs, outputs)
    if (batches := params["batch_group_count"]) > 1:
        x = jnp.moveaxis(x.reshape(batches, -1, *x.shape[1:]), 0, -2)
        x = x.reshape(*x.shape[:-2], -1)
    x = _spread(x, 0, [(0, 0), *params["padding"], (0, 0)], [1, *params["lhs_dilation"], 1])
    order = [out_spec[0], *out_spec[2:], out_spec[1]]
    *sides, count = (site.out.shape[axis] for axis in order)
    strides, dilation = [1, *params["window_strides"], 1], [1, *params["rhs_dilation"], 1]

    def step(tap: list[Any], total: Array) -> Any:
        seen = _seen(x, [0, *tap, 0], dilation, strides, (*sides, x.shape[-1]))
        return total + _in_groups(site, seen, weights[tuple(tap)], params["feature_group_count"] * batches)

    total = _over_taps(site, weights.shape[:-2], step, jnp.zeros((*sides, count), dtype))
    return total.transpose(np.argsort(order).tolist()).astype(site.out.dtype)


def _in_groups(site: Site, x: Array, matrix: Array, groups: int) -> Any:
    """Multiply each group of the last axis of `x` with its own columns of `matrix`."""
    (width, count), each = matrix.shape, matrix.shape[1] // groups
    if width == 1 and groups in (1, count):
        return x * matrix.reshape((1,) * (x.ndim - 1) + (count,))
    if site.chip.target.family != "tpu":
        x, matrix = x.reshape(*x.shape[:-1], groups, width), matrix.reshape(width, groups, each)
        product = jnp.einsum("...gi,igo->...go", x, matrix, precision=site.params["precision"])
        return product.reshape(*product.shape[:-2], count)
    pairs = [
        (x[..., g * width : (g + 1) * width], matrix[:, g * each : (g + 1) * each]) for g in range(groups)
    ]
    if each == 1:  # As in a depthwise convolution's gradient, where so many matmuls would fill VMEM.
        return jnp.concatenate([jnp.sum(rows * column.T[0], -1, keepdims=True) for rows, column in pairs], -1)
    return jnp.concatenate([jnp.dot(*pair, precision=lax.Precision.HIGHEST) for pair in pairs], -1)
