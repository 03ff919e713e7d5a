"""Loads, stores, atomics and copies."""

import dataclasses
from typing import Any

from torch_pallas._private import kernels
from torch_pallas._private import refs as private_refs
from torch_pallas._private.refs import Access
from torch_pallas._private.types import Equation
from torch_pallas.backends.gpu.codegen import arrays, tiles
from torch_pallas.backends.gpu.codegen.arrays import Array
from torch_pallas.backends.gpu.codegen.memory import Memory
from torch_pallas.backends.gpu.codegen.refs import Ref, Register, transformed
from torch_pallas.backends.gpu.codegen.tiles import Window
from torch_pallas.backends.gpu.codegen.unit import Emitter, unit
from torch_pallas.backends.gpu.ttir import arith, casts, tensors
from torch_pallas.backends.gpu.ttir.ops import Value
from torch_pallas.executor.memory.views import bitcast


def _at(array: Array | None, window: Window) -> Any:
    """Masks and values broadcast as in NumPy."""
    return None if array is None else array.at(window[len(window) - len(array.shape) :])


def read(ref: Ref, mask: Array | None = None, other: Array | None = None, **options: Any) -> Array:
    storage = ref.storage
    if isinstance(storage, Register) and mask is None:
        source = storage.array
        return arrays.computed(ref, lambda window: source.at(ref.locate(window)[0]), [source], view=True)
    if not isinstance(storage, Memory):
        raise unit().refusal(f"it reads {ref.name}, which is a semaphore or is bitcast under a mask")

    def formula(window: Window) -> Value:
        value = storage.load(*ref.locate(window, _at(mask, window)), **options)
        if mask is None or other is None:
            return value
        filler = casts.convert(_at(other, window), ref.dtype)
        return value if zero_padded else arith.select(_at(mask, window), value, filler)

    zero_padded = other is None or (other.tensor is not None and tensors.number_of(other.tensor) == 0)
    if storage.key is not None or options.get("volatile"):
        return arrays.frozen(ref, formula, zero_padded=zero_padded)
    array = arrays.computed(ref, formula, [a for a in (mask, other) if a], zero_padded=zero_padded)
    # Another window of a gather would gather its indices too.
    return dataclasses.replace(array, shuffles=True) if ref.scattered and array.tensor else array


def write(ref: Ref, value: Array, mask: Array | None = None) -> None:
    storage = ref.storage
    if isinstance(storage, Register):
        whole = (1,) * (len(ref.shape) - len(value.shape)) + value.shape
        moved = lambda window: _at(value, tiles.before_reshape(window, ref.shape, storage.array.shape))
        same = whole == value.shape == storage.array.shape
        storage.array = value if same else arrays.frozen(storage.array, moved)
        return
    assert storage is not None

    def store(window: Window) -> None:
        place, active = ref.locate(window, _at(mask, window))
        storage.store(place, _at(value, window), active)

    tiles.each_window(ref.shape, store, disjoint=not ref.scattered)


def _update(kind: str, ref: Ref, value: Array, mask: Array | None, *, used: bool) -> Array | None:
    storage = ref.storage
    assert isinstance(storage, Memory)

    def update(window: Window) -> Value:
        place, active = ref.locate(window, _at(mask, window))
        # Every lane counts, even where all have one address and one value.
        amount = tensors.aligned(casts.convert(_at(value, window), ref.dtype), *window)[0]
        return storage.update(kind, place, amount, active)

    if used:
        return arrays.frozen(ref, update)
    tiles.each_window(ref.shape, update)
    return None


def _decoded(eqn: Equation, args: tuple[Any, ...]) -> tuple[Ref, Access]:
    access = private_refs.decode_access(eqn, args)
    ref, seen, clamps = access.ref, access.transforms, "tree" in eqn.params
    casts_at = [n for n, transform in enumerate(seen) if kernels.transform_kind(transform) == "bitcast"]
    if len(casts_at) == 1 and eqn.primitive.name in private_refs.READS:
        # Reading through a bitcast is reading from the bitcast value.
        source, dtype = read(transformed(ref, seen[: casts_at[0]])), seen[casts_at[0]].dtype
        (value,) = unit().apply(lambda x: bitcast(x, dtype), source)
        ref, seen = Ref(ref.name, value.shape, value.dtype, Register(value)), seen[casts_at[0] + 1 :]
    return transformed(ref, seen, clamps=clamps, warns=clamps and id(eqn) in unit().updates_at_data), access


def _load(eqn: Equation, *args: Any) -> Array:
    ref, access = _decoded(eqn, args)
    volatile = bool(eqn.params.get("is_volatile"))
    options = {"volatile": True, "hints": ("isVolatile = true",)} if volatile else {}
    return read(ref, access.mask, access.other, **options)


def _swap(eqn: Equation, *args: Any) -> Array | None:
    ref, access = _decoded(eqn, args)
    old = read(ref, access.mask, access.mask and access.value) if eqn.outvars[0] in unit().used else None
    write(ref, access.value, access.mask)
    return old


def _add_update(eqn: Equation, *args: Any) -> list[Array]:
    ref, access = _decoded(eqn, args)
    if ref.scattered:
        _update("add", ref, access.value, None, used=False)
    else:
        write(ref, unit().apply(lambda old, more: old + more, read(ref), access.value)[0])
    return []


def _atomic(eqn: Equation, *args: Any) -> Array | None:
    ref, access = _decoded(eqn, args)
    used = eqn.outvars[0] in unit().used
    return _update(eqn.params["atomic_type"].value, ref, access.value, access.mask, used=used)


def _compare_and_swap(eqn: Equation, ref: Ref, expected: Array, new: Array) -> Array:
    assert isinstance(ref.storage, Memory)
    return arrays.in_registers(
        (), ref.storage.compare_and_swap(ref.locate([])[0], expected.scalar, new.scalar)
    )


def _start_copy(eqn: Equation, *args: Any) -> list[Array]:
    copy = private_refs.decode_copy(eqn, args)
    if copy.device is not None:
        raise unit().refusal("it copies to another device", "Move the exchange out of the kernel.")
    unit().note("made each asynchronous copy a load and a store", "Triton has no DMA or semaphores")
    source, destination = (transformed(*private_refs.split_view(v)) for v in (copy.source, copy.destination))
    value = read(source)
    if eqn.params.get("add"):
        (value,) = unit().apply(lambda old, more: old + more, read(destination), value)
    write(destination, value)
    return []


def _signal(eqn: Equation, *args: Any) -> list[Array]:
    if eqn.params["args_tree"].unflatten(args)[3] is not None:
        raise unit().refusal("it signals another device", "Move the exchange out of the kernel.")
    return []


RULES: dict[str, Emitter] = {
    **dict.fromkeys(private_refs.READS, _load),
    **dict.fromkeys(private_refs.WRITES, _swap),
    "addupdate": _add_update,
    "atomic_rmw": _atomic,
    "atomic_cas": _compare_and_swap,
    "dma_start": _start_copy,
    "semaphore_signal": _signal,
    # A copy is complete when it starts, so there is nothing to wait for.
    **dict.fromkeys(("dma_wait", "semaphore_wait"), lambda eqn, *args: []),
}
