"""JAX's gathers and scatters in torch. Indices stay on the card, so that the host need not wait."""

import math
from collections.abc import Sequence

import torch
from jax import lax

from torch_pallas._private.types import Equation
from torch_pallas.ir.traits import gather_axes


def _positions(shape: Sequence[int], device: torch.device) -> list[torch.Tensor]:
    """For each axis, the positions along it. Together they broadcast to `shape`."""
    axes = range(len(shape))
    return [torch.arange(shape[a], device=device).reshape([-1 if b == a else 1 for b in axes]) for a in axes]


def _window(
    x: torch.Tensor, starts: Sequence[torch.Tensor], shape: Sequence[int]
) -> tuple[torch.Tensor, ...]:
    sides = zip(_positions(shape, x.device), starts, x.shape, shape)
    return tuple(at if n == size else at + start.long().clamp(0, size - n) for at, start, size, n in sides)


def dynamic_slice(eqn: Equation, x: torch.Tensor, *starts: torch.Tensor) -> torch.Tensor:
    return x[_window(x, starts, eqn.params["slice_sizes"])]


def dynamic_update_slice(
    eqn: Equation, x: torch.Tensor, update: torch.Tensor, *starts: torch.Tensor
) -> torch.Tensor:
    return x.index_put(_window(x, starts, update.shape), update)


def _places(
    eqn: Equation, x: torch.Tensor, indices: torch.Tensor, shape: Sequence[int]
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Where each element of a gather's result or a scatter's updates lies in `x`, and whether it had to move."""
    (follows, rows, lasts), positions = gather_axes(eqn, shape), _positions(shape, x.device)
    zero = torch.zeros([1] * max(len(shape), 1), dtype=torch.int64, device=x.device)
    places, moved = [positions[follows[a]] if a in follows else zero for a in range(x.ndim)], zero.bool()
    for (axis, last), starts in zip(lasts.items(), indices.long().unbind(-1)):
        starts = starts.reshape([size if a in rows else 1 for a, size in enumerate(shape)])
        clamped = starts.clamp(0, last)
        places[axis], moved = places[axis] + clamped, moved | (clamped != starts)
    return places, moved


def gather(eqn: Equation, x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    shape = eqn.outvars[0].aval.shape
    places, moved = _places(eqn, x, indices, shape)
    gathered = x[tuple(places)]
    if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        gathered = gathered.masked_fill(
            moved, eqn.outvars[0].aval.dtype.type(eqn.params["fill_value"]).item()
        )
    return gathered.expand(shape) if shape else gathered.reshape(())


def scatter_add(eqn: Equation, x: torch.Tensor, indices: torch.Tensor, updates: torch.Tensor) -> torch.Tensor:
    places, moved = _places(eqn, x, indices, updates.shape)
    if eqn.params["mode"] != lax.GatherScatterMode.CLIP:
        updates = torch.where(moved, 0, updates)
    flat = sum(at * math.prod(x.shape[axis + 1 :]) for axis, at in enumerate(places))
    flat, updates = torch.broadcast_tensors(flat, updates)
    return x.flatten().index_add(0, flat.flatten(), updates.flatten()).reshape(x.shape)
