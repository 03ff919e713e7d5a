"""Loads, stores, atomics, copies and semaphores."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_pallas._private import kernels, refs
from torch_pallas._private.types import Equation
from torch_pallas.errors import UnsupportedError
from torch_pallas.executor.control import allocate, repeat
from torch_pallas.executor.machine import Machine
from torch_pallas.executor.memory.storage import Cell, dense, strong
from torch_pallas.executor.memory.views import Points, View

COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "add": jnp.add,
    "max": jnp.maximum,
    "min": jnp.minimum,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
    "xor": jnp.bitwise_xor,
    "xchg": lambda old, new: new,
}


def _view(machine: Machine, eqn: Equation, args: Any) -> tuple[View, refs.Access]:
    access = refs.decode_access(eqn, args)
    masked = access.mask is not None or eqn.primitive.name.startswith("masked")
    return View.of(access.ref, access.transforms, machine.mode, masked=masked), access


def _read(machine: Machine, view: View) -> Any:
    return machine.mode.detached(view.get(), view.cell) if view.cell in machine.to_be_written else view.get()


def _load(machine: Machine, eqn: Equation, *args: Any) -> Any:
    view, access = _view(machine, eqn, args)
    value = _read(machine, view)
    if access.mask is None or access.other is None:
        return value
    return jnp.where(access.mask, value, strong(access.other, view.dtype))


def _swap(machine: Machine, eqn: Equation, *args: Any) -> Any:
    view, access = _view(machine, eqn, args)
    old = _read(machine, view) if eqn.outvars[0] in machine.needed else None
    view.put(access.value, access.mask)
    return old if old is None or access.mask is None else jnp.where(access.mask, old, access.value)


def _update(view: View, kind: str, value: Any, mask: Any = None, *, result_used: bool = False) -> Any:
    """Combine `value` into the view and return what it held. Repeated indices all count, in order."""
    old, value = view.get(), jnp.broadcast_to(strong(value, view.dtype), view.shape)
    if not isinstance(view.stages[-1], Points):
        view.put(COMBINERS[kind](old, value), mask)
    elif kind in ("add", "max", "min") and not result_used:
        view.put(value, mask, combine=kind)
    else:
        seen, values = Cell(old.reshape(-1)), value.reshape(-1)
        wanted = jnp.broadcast_to(True if mask is None else mask, view.shape).reshape(-1)

        def update_one(n: Any) -> None:
            point = view.element(n)
            seen.value = seen.value.at[n].set(point.get())
            point.put(COMBINERS[kind](seen.value[n], values[n]), wanted[n])

        repeat(len(values), [view.cell, seen], update_one)
        return seen.value.reshape(view.shape)
    return old


def _add(machine: Machine, eqn: Equation, *args: Any) -> None:
    view, access = _view(machine, eqn, args)
    _update(view, "add", access.value)


def _atomic(machine: Machine, eqn: Equation, *args: Any) -> Any:
    view, access = _view(machine, eqn, args)
    used = eqn.outvars[0] in machine.needed
    return _update(view, eqn.params["atomic_type"].value, access.value, access.mask, result_used=used)


def _compare_and_swap(machine: Machine, eqn: Equation, ref: Any, expected: Any, value: Any) -> Any:
    view = View.of(ref, (), machine.mode)
    old = view.get()
    view.put(value, old == expected)
    return old


def _remote(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"This kernel {what}, and plain JAX runs each core's kernel alone.",
        remedy='Run it on CPU tensors inside `with tp.simulate("v5e"):`, or on a TPU.',
    )


def _is_alone(machine: Machine) -> bool:
    """Whether the mesh has one device and the kernel one core, which can then address only itself."""
    mesh = jax.sharding.get_abstract_mesh()
    return not mesh.empty and mesh.size == 1 and (not machine.cores or set(machine.sizes) == {1})


def _count(machine: Machine, semaphore: Any, transforms: Any, change: Any) -> None:
    if machine.counts_semaphores and semaphore is not None:
        _update(View.of(semaphore, transforms, machine.mode), "add", change)


def _copy(machine: Machine, eqn: Equation, *args: Any) -> None:
    """A DMA completes when it starts, so a wait only updates its semaphore."""
    copy, starts = refs.decode_copy(eqn, args), eqn.primitive.name == "dma_start"
    if copy.device is not None and not _is_alone(machine):
        raise _remote("copies to another device")
    if not starts and not machine.counts_semaphores:
        return
    source, destination = (View.of(ref, (), machine.mode) for ref in (copy.source, copy.destination))
    if starts:
        shape = [min(sizes) for sizes in zip(source.shape, destination.shape)]
        value, written = _read(machine, source.limited(shape)), destination.limited(shape)
        written.put(written.get() + value if eqn.params.get("add") else value)
        _count(machine, copy.source_semaphore, (), math.prod(destination.shape))
    _count(machine, copy.semaphore, (), math.prod(destination.shape) * (1 if starts else -1))


def _signal(machine: Machine, eqn: Equation, *args: Any) -> None:
    semaphore, transforms, amount, device, *core = kernels.semaphore_arguments(eqn, args)
    if any(part is not None for part in core) or (device is not None and not _is_alone(machine)):
        raise _remote("signals another core or device")
    _count(machine, semaphore, transforms, amount)


def _wait(machine: Machine, eqn: Equation, *args: Any) -> None:
    semaphore, transforms, amount, *decrement = kernels.semaphore_arguments(eqn, args)
    _count(machine, semaphore, transforms, -amount * (decrement[0] if decrement else np.int32(1)))


def _read_semaphore(machine: Machine, eqn: Equation, *args: Any) -> Any:
    semaphore, transforms = kernels.semaphore_arguments(eqn, args)
    return View.of(semaphore, transforms, machine.mode).get()


def _fresh(machine: Machine, eqn: Equation) -> Cell:
    return allocate(machine, eqn.outvars)[0]


def _freeze(machine: Machine, eqn: Equation, cell: Cell) -> Any:
    return dense(cell.value)


def _new_ref(machine: Machine, eqn: Equation, value: Any) -> Cell:
    return Cell(strong(value, eqn.outvars[0].aval.dtype))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(refs.READS, _load),
    **dict.fromkeys(refs.WRITES, _swap),
    **dict.fromkeys(("dma_start", "dma_wait"), _copy),
    **dict.fromkeys(refs.FILLED, _new_ref),
    **dict.fromkeys((*refs.EMPTY, "get_barrier_semaphore"), _fresh),
    "addupdate": _add,
    "atomic_rmw": _atomic,
    "atomic_cas": _compare_and_swap,
    "semaphore_signal": _signal,
    "semaphore_wait": _wait,
    "semaphore_read": _read_semaphore,
    "freeze": _freeze,
}
