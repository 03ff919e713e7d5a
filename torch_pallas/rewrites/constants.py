"""Values that are known while tracing, such as the indices that `x[::2]` and `x.at[3]` compute."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from torch_pallas._private.types import Array
from torch_pallas.ir.grid.per_step import OPERATIONS
from torch_pallas.ir.traits import BITWISE, COMPARISONS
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


def _scatter(site: Site, x: Array, indices: Array, updates: Array) -> Any:
    """Only `x.at[i].set(...)` of a vector, with distinct indices in range."""
    places = indices.ravel()
    is_plain = x.ndim == 1 and not site.params["dimension_numbers"].update_window_dims
    if not is_plain or len({*places}) < len(places) or not np.all((places >= 0) & (places < len(x))):
        return None
    changed = x.copy()
    changed[places] = updates.ravel()
    return changed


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
    **{name: _plain(OPERATIONS[name]) for name in ("add", "sub", "mul", "neg", "max", "min")},
    **{name: _plain(OPERATIONS[name]) for name in (*COMPARISONS, *BITWISE)},
    "scatter": _scatter,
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
        folded = _FOLDS[site.name](site, *operands)
        return (
            None if folded is None else np.broadcast_to(np.asarray(folded).astype(value.dtype), value.shape)
        )
