"""Recognise an index array that is equivalent to a slice, such as `start + jnp.arange(n)`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Equation, Ref
from torch_pallas.ir.interpret import KEEP_CUSTOM, evaluate
from torch_pallas.ir.record import Call

_INTEGERS = (np.int32, np.int64)


@dataclass(frozen=True)
class Ramp:
    """The array whose first element is `start` and that rises by `steps[n]` along axis `n`."""

    start: Any
    steps: tuple[int, ...]


class Ramps:
    """Records which values are ramps while a body is replayed."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Ramp]] = {}  # holds each array, so that its id is not reused

    def _of(self, value: Array, rank: int = 0) -> Ramp | None:
        if np.ndim(value) == 0:
            constant = isinstance(value, int | np.ndarray | np.generic) or not hasattr(value, "aval")
            return Ramp(int(value) if constant else value, (0,) * rank)
        return self._seen.get(id(value), (None, None))[1]

    def follow(self, eqn: Equation, args: Sequence[Any]) -> Any:
        """An override for `evaluate` that binds the equation and records whether its result is a ramp."""
        aval = eqn.outvars[0].aval if len(eqn.outvars) == 1 else None
        if not getattr(aval, "shape", ()) or aval is None or aval.dtype not in _INTEGERS:
            return NotImplemented
        if any(getattr(atom.aval, "dtype", None) not in _INTEGERS for atom in eqn.invars):
            return NotImplemented
        operands = [self._of(arg, aval.ndim) for arg in args]
        known = [ramp for ramp in operands if ramp is not None]
        ramp = ramp_of(eqn, known) if len(known) == len(operands) else None
        if ramp is None:
            return _apply(eqn, args) if eqn.primitive.name == "broadcast_to" else NotImplemented
        result = _apply(eqn, args)
        self._seen[id(result)] = result, ramp
        return result

    def by_slices(self, access: refs.Access) -> refs.Access | None:
        """Return the same access with slices in place of its arrays of indices, if they are ramps."""
        *earlier, old = access.transforms
        if (indices := self._as_slices(old)) is None:
            return None
        new = refs.Indexer(indices, old.shape, ())
        fitted = lambda x: jnp.broadcast_to(x, old.get_indexer_shape()).reshape(new.get_indexer_shape())
        parts = {
            name: fitted(x) for name in ("value", "mask", "other") if (x := getattr(access, name)) is not None
        }
        return dataclasses.replace(access, transforms=(*earlier, new), **parts)

    def _as_slices(self, indexer: Any) -> tuple[Any, ...] | None:
        """Return slices and scalars that pick the same elements in the same order, if there are any."""
        count, indices, order = indexer.int_indexer_shape, [], []
        for index in indexer.indices:
            ramp = None if isinstance(index, pl.Slice) else self._of(index)
            if ramp is None and not isinstance(index, pl.Slice):
                return None
            rising = [] if ramp is None else [(a, step) for a, step in enumerate(ramp.steps) if step]
            if len(rising) > 1 or any(step < 0 for _, step in rising):
                return None
            if ramp is None or not rising:
                indices.append(index if ramp is None else ramp.start)
                continue
            axis = rising[0][0] + len(count) - jnp.ndim(index)
            indices.append(pl.Slice(ramp.start, count[axis], rising[0][1]))
            order.append(axis)
        arrays = [axis for axis, index in enumerate(indexer.indices) if not isinstance(index, pl.Slice)]
        in_place = (np.diff(arrays) == 1).all() and order == [a for a, size in enumerate(count) if size > 1]
        return tuple(indices) if in_place else None


def with_masked_ramps_as_slices(call: Call) -> Call:
    """Index by slices where a masked access uses ramps, as Triton-style kernels do. A gather costs far more.

    An access with no mask stays, since it clamps or wraps each index that is out of range.
    """
    if not any(map(_is_masked_gather, jaxprs.equations(call.jaxpr))):
        return call

    def body(*body_refs: Ref) -> None:
        ramps = Ramps()

        def rule(eqn: Equation, *args: Any) -> Any:
            return _by_slices(eqn, args, ramps) if _is_masked_gather(eqn) else ramps.follow(eqn, args)

        evaluate(call.jaxpr, body_refs, {"*": rule, **KEEP_CUSTOM})

    return call.replace(body=body)


def _is_masked_gather(eqn: Equation) -> bool:
    if eqn.primitive.name not in refs.ACCESSES:
        return False
    access = refs.decode_access(eqn, eqn.invars)
    return access.mask is not None and any(
        getattr(last, "int_indexer_shape", ()) for last in access.transforms[-1:]
    )


def _by_slices(eqn: Equation, args: Sequence[Any], ramps: Ramps) -> Any:
    sliced = ramps.by_slices(refs.decode_access(eqn, args))
    return (
        NotImplemented
        if sliced is None
        else refs.bind_access(eqn, sliced)[0].reshape(eqn.outvars[0].aval.shape)
    )


def _apply(eqn: Equation, args: Sequence[Any]) -> Any:
    # Pallas broadcasts index arrays with a primitive of its own, which only Triton lowers.
    if eqn.primitive.name == "broadcast_to":
        return jnp.broadcast_to(args[0], eqn.outvars[0].aval.shape)
    return jaxprs.bind(eqn, *args)[0]


def ramp_of(eqn: Equation, ramps: Sequence[Ramp]) -> Ramp | None:
    """Return the result of an operation on ramps, if that is a ramp."""
    ramp, shape = _result(eqn, ramps), eqn.outvars[0].aval.shape
    return ramp and Ramp(ramp.start, tuple(step * (size > 1) for step, size in zip(ramp.steps, shape)))


def axes_told_by(ramp: Ramp, shape: Sequence[int]) -> set[int]:
    """The axes along which the ramp rises, if each of its values gives away the position along all of them."""
    steps, reach = enumerate(ramp.steps, len(shape) - len(ramp.steps)), 0
    rising = sorted((abs(step), axis) for axis, step in steps if step)
    for step, axis in rising:
        if step <= reach:
            return set()
        reach += step * (shape[axis] - 1)
    return {axis for _, axis in rising}


def _result(eqn: Equation, ramps: Sequence[Ramp]) -> Ramp | None:
    name, shape = eqn.primitive.name, eqn.outvars[0].aval.shape
    if name == "iota":
        return Ramp(0, tuple(int(axis == eqn.params["dimension"]) for axis in range(len(shape))))
    if name in ("convert_element_type", "max_contiguous", "multiple_of"):
        return ramps[0]
    if name == "broadcast_in_dim":
        steps = dict(zip(eqn.params["broadcast_dimensions"], ramps[0].steps))
        return Ramp(ramps[0].start, tuple(steps.get(axis, 0) for axis in range(len(shape))))
    if name == "broadcast_to":
        return Ramp(ramps[0].start, (0,) * (len(shape) - len(ramps[0].steps)) + ramps[0].steps)
    if name in ("add", "sub"):
        (a, b), sign = ramps, 1 if name == "add" else -1
        start = a.start + b.start if name == "add" else a.start - b.start
        return Ramp(start, tuple(x + sign * y for x, y in zip(a.steps, b.steps)))
    if name == "mul":
        for a, b in (ramps, ramps[::-1]):
            if isinstance(b.start, int) and not any(b.steps):
                return Ramp(a.start * b.start, tuple(step * b.start for step in a.steps))
    return None
