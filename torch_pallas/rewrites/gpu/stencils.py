"""Convolutions and pooling, as one shifted slice for each tap."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private.jaxprs import Equation


def _taps(
    x: Any, window: Sequence[int], dilation: Sequence[int], strides: Sequence[int], shape: Sequence[int]
) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Yield each position in the window, and what it sees of `x` for a result of `shape`."""
    for tap in itertools.product(*map(range, window)):
        starts = [offset * gap for offset, gap in zip(tap, dilation)]
        stops = [start + (size - 1) * stride + 1 for start, size, stride in zip(starts, shape, strides)]
        yield tap, lax.slice(x, starts, stops, strides)


def _pool(combine: Callable[..., Any], end: int | None, eqn: Equation, x: Any) -> Any:
    params = eqn.params
    ends = (
        (-np.inf, np.inf)
        if jnp.issubdtype(x.dtype, jnp.floating)
        else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    )
    config = [(low, high, gap - 1) for (low, high), gap in zip(params["padding"], params["base_dilation"])]
    spread = lax.pad(x, np.asarray(0 if end is None else ends[end], x.dtype), config)
    shape = eqn.outvars[0].aval.shape
    taps = _taps(
        spread, params["window_dimensions"], params["window_dilation"], params["window_strides"], shape
    )
    return functools.reduce(combine, (seen for _, seen in taps))


def _convolve(eqn: Equation, x: Any, weights: Any) -> Any:
    params, aval = eqn.params, eqn.outvars[0].aval
    x_order, weight_order, result_order = params["dimension_numbers"]
    x, weights = x.transpose(x_order), weights.transpose(weight_order)
    batch_groups, groups = params["batch_group_count"], params["feature_group_count"]
    if batch_groups > 1:
        x, groups = jnp.concatenate(jnp.split(x, batch_groups), axis=1), batch_groups
    config = [(low, high, gap - 1) for (low, high), gap in zip(params["padding"], params["lhs_dilation"])]
    x = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), *config])
    shape, window = [aval.shape[axis] for axis in result_order], weights.shape[2:]
    seen = (*x.shape[:2], *shape[2:])
    total = jnp.zeros((), jnp.promote_types(aval.dtype, np.int32 if aval.dtype.kind in "iu" else np.float32))
    for tap, part in _taps(
        x, (1, 1, *window), (1, 1, *params["rhs_dilation"]), (1, 1, *params["window_strides"]), seen
    ):
        total += jnp.einsum(
            "ngi...,goi->ngo...",
            part.reshape(len(part), groups, -1, *shape[2:]),
            weights[(..., *tap[2:])].reshape(groups, -1, weights.shape[1]),
            precision=params["precision"],
            preferred_element_type=total.dtype,
        )
    return total.reshape(shape).transpose(np.argsort(result_order)).astype(aval.dtype)


EXPANSIONS: dict[str, Callable[..., Any]] = {
    "reduce_window_sum": functools.partial(_pool, lax.add, None),
    "reduce_window_max": functools.partial(_pool, lax.max, 0),
    "reduce_window_min": functools.partial(_pool, lax.min, 1),
    "conv_general_dilated": _convolve,
}
