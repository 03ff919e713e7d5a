"""Values that are known while tracing, such as the indices that `x[::2]` and `x.at[3]` compute."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from torch_pallas._private.types import Array
from torch_pallas.rewrites.values import Site, Tracked, fact

_LARGEST = 2**20


def _broadcast(site: Site, x: Array) -> Any:
    sizes = dict(zip(site.params["broadcast_dimensions"], x.shape))
    return x.reshape([sizes.get(axis, 1) for axis in range(site.out.ndim)])


def _iota(site: Site) -> Any:
    return np.indices(site.out.shape, sparse=True)[site.params["dimension"]]


def _slice(site: Site, x: Array) -> Any:
    strides = site.params["strides"] or [1] * x.ndim
    return x[tuple(map(slice, site.params["start_indices"], site.params["limit_indices"], strides))]


def _dynamic_slice(site: Site, x: Array, *starts: Array) -> Any:
    firsts = np.clip(np.array(starts, int), 0, np.subtract(x.shape, site.out.shape))
    return x[tuple(map(slice, firsts, firsts + site.out.shape))]


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda site, *operands: function(*operands)


_FOLDS: dict[str, Callable[..., Any]] = {
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "concatenate": lambda site, *parts: np.concatenate(parts, site.params["dimension"]),
    "stack": lambda site, *parts: np.stack(parts, site.params["axis"]),
    "rev": lambda site, x: np.flip(x, site.params["dimensions"]),
    "transpose": lambda site, x: x.transpose(site.params["permutation"]),
    "reshape": lambda site, x: x.transpose(site.params["dimensions"] or range(x.ndim)).reshape(
        site.out.shape
    ),
    "squeeze": lambda site, x: x.reshape(site.out.shape),
    "select_n": lambda site, which, *cases: np.choose(which.astype(int), cases),
    **dict.fromkeys(("convert_element_type", "copy", "device_put", "stage"), lambda site, x, *_: x),
    "dynamic_slice": _dynamic_slice,
    "add": _plain(np.add),
    "sub": _plain(np.subtract),
    "mul": _plain(np.multiply),
    "neg": _plain(np.negative),
    "max": _plain(np.maximum),
    "min": _plain(np.minimum),
    "lt": _plain(np.less),
    "ge": _plain(np.greater_equal),
}


@fact
def constant(value: Tracked) -> Any:
    """Return an integer or boolean value as a NumPy array, or None if it depends on the kernel's data."""
    site = value.meaning
    is_index = isinstance(value.dtype, np.dtype) and value.dtype.kind in "iub"
    if not is_index or math.prod(value.shape) > _LARGEST:
        return None
    if value.array is not None and not isinstance(value.array, jax.core.Tracer):
        return np.asarray(value.array, value.dtype)
    if site is None or site.name not in _FOLDS or len(site.eqn.outvars) > 1:
        return None
    operands = [constant(operand) for operand in site.inputs]
    if any(operand is None for operand in operands):
        return None
    with np.errstate(over="ignore"):
        return np.broadcast_to(
            np.asarray(_FOLDS[site.name](site, *operands)).astype(value.dtype), value.shape
        )
