"""Refs: where each element of a block, a scratch buffer or a view of one lies."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import kernels
from torch_pallas._private import refs as private_refs
from torch_pallas._private.types import Jaxpr, Var
from torch_pallas.backends.gpu.codegen import arrays, memory, tiles
from torch_pallas.backends.gpu.codegen.arrays import Array
from torch_pallas.backends.gpu.codegen.memory import Memory
from torch_pallas.backends.gpu.codegen.tiles import Window
from torch_pallas.backends.gpu.codegen.unit import unit
from torch_pallas.backends.gpu.ttir import arith, ops, tensors, text
from torch_pallas.backends.gpu.ttir.ops import I32, Shape, Value
from torch_pallas.backends.gpu.ttir.passes import CHECK
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.record import Operand
from torch_pallas.ir.window import covers

Reindex = Callable[[Window, Value], tuple[Window, Value]]  # takes indices and their mask one level outwards


@dataclass(eq=False)
class Register:
    """A ref whose contents stay in registers. Loops and branches carry them."""

    array: Array


@dataclass(frozen=True, eq=False)
class Ref:
    name: str
    shape: Shape
    dtype: Any
    storage: Memory | Register | None  # None for a semaphore
    steps: tuple[Reindex, ...] = ()
    scattered: bool = False  # whether two of its elements may be the same element of the storage

    def locate(self, window: Window, mask: Value | None = None) -> tuple[Window, Value]:
        active = arith.all_of(tiles.inside(window, self.shape), *([] if mask is None else [mask]))
        for step in reversed(self.steps):
            window, active = step(window, active)
        return window, active

    def seen(self, shape: Sequence[int], step: Reindex, **changes: Any) -> "Ref":
        return dataclasses.replace(self, shape=tuple(shape), steps=(*self.steps, step), **changes)


def suits_registers(jaxpr: Jaxpr, var: Var) -> bool:
    """Whether the ref is small, and only ever replaced as a whole."""
    for eqn in uses_of(jaxpr, var):
        if eqn.primitive.name not in ("get", "swap", "addupdate"):
            return False
        if eqn.primitive.name != "get" and not covers(private_refs.decode_access(eqn, eqn.invars).transforms):
            return False
    return tiles.fits(var.aval.shape)


def scratch_ref(name: str, jaxpr: Jaxpr, var: Var) -> Ref:
    shape, dtype = tuple(var.aval.shape), var.aval.dtype
    if not text.has_type(dtype):
        return Ref(name, shape, dtype, None)
    why = "Triton has no scratch memory"
    if suits_registers(jaxpr, var):
        if not unit().written_for_triton:  # where such refs are only the state of a `for_loop`
            unit().note(f"kept {name} in registers", why, argument=name)
        return Ref(name, shape, dtype, Register(arrays.in_registers(shape, tensors.constant(0, dtype))))
    unit().note(f"kept {name} in global memory", why, argument=name, cost="a buffer for each program")
    return Ref(name, shape, dtype, memory.allocate(shape, dtype))


def _from_end(index: Value, size: int) -> Value:
    return arith.select(arith.compare("lt", index, 0), arith.add(index, size), index)


def _clamped(start: Value, size: int, length: int) -> Value:
    """As the reference interpreter, count a negative start from the end and keep the window inside."""
    return arith.clamp(_from_end(start, size), 0, max(size - length, 0))


def block_ref(operand: Operand, storage: Memory, indices: Sequence[Array]) -> Ref:
    """The block of `operand` for which its index map gave `indices`."""
    starts = []
    for dim, size, side, index in zip(operand.block, operand.shape, operand.block_shape, indices):
        number = arrays.as_index(index.scalar)
        if isinstance(dim, pl.Element):
            starts.append(arith.sub(number, dim.padding[0]))
        else:
            blocks = -(-size // max(side, 1))
            name, counted = f"the blocks of {operand.name}", _from_end(number, blocks)
            _check_bounds(name, len(starts), counted, max(blocks, 1), arith.all_of())
            starts.append(arith.mul(_clamped(number, blocks, 1), side))

    def step(window: Window, mask: Value) -> tuple[Window, Value]:
        inner = iter(window)
        pairs = zip(operand.block, starts)
        return [at if isinstance(dim, pl.Squeezed) else arith.add(next(inner), at) for dim, at in pairs], mask

    return Ref(operand.name, operand.ref_shape, storage.dtype, storage, (step,))


def transformed(ref: Ref, seen: Sequence[Any], *, clamps: bool = True, warns: bool = False) -> Ref:
    """`ref` through indexers, reshapes and transposes.

    With `clamps`, a stray index is moved inside. A simulation raises at one, or with `warns` only warns.
    """
    for transform in seen:
        if isinstance(transform, private_refs.Indexer):
            ref = _indexed(ref, transform.indices, tuple(transform.int_indexer_shape), clamps, warns)
        elif (kind := kernels.transform_kind(transform)) == "reshape":
            ref = _reshaped(ref, tuple(transform.shape))
        elif kind == "transpose":
            ref = _transposed(ref, tuple(transform.permutation))
        elif kind != "hint":
            raise unit().refusal(
                f"it views {ref.name} through a {kind}", "Load the ref, then change the value."
            )
    return ref


def _reshaped(ref: Ref, shape: Shape) -> Ref:
    return ref.seen(shape, lambda window, mask: (tiles.before_reshape(window, ref.shape, shape), mask))


def _transposed(ref: Ref, order: Shape) -> Ref:
    back = np.argsort(order)
    return ref.seen([ref.shape[a] for a in order], lambda window, mask: ([window[a] for a in back], mask))


def _array(index: Any) -> Array:
    return (
        index
        if isinstance(index, Array)
        else arrays.literal(index, jax.ShapeDtypeStruct(np.shape(index), I32))
    )


def _indexed(ref: Ref, indices: Sequence[Any], picks: Shape, clamps: bool, warns: bool) -> Ref:
    """NumPy's rule: the dimensions of the integer indices go where those stand if together, or else first."""
    picked = [axis for axis, index in enumerate(indices) if not isinstance(index, pl.Slice)]
    first = picked[0] if picked and picked[-1] - picked[0] + 1 == len(picked) else 0
    sliced = [(index, size) for index, size in zip(indices, ref.shape) if isinstance(index, pl.Slice)]
    lengths = [size if isinstance(index.size, Array) else index.size for index, size in sliced]
    location = ops.location()

    def step(window: Window, mask: Value) -> tuple[Window, Value]:
        among = window[first : first + len(picks)]
        along = iter([*window[:first], *window[first + len(picks) :]])
        written, clamped = [], []
        for index, size in zip(indices, ref.shape):
            if isinstance(index, pl.Slice):
                start, position = arrays.as_index(_array(index.start).scalar), next(along)
                offset, dynamic = arith.mul(position, index.stride), isinstance(index.size, Array)
                if dynamic:
                    mask = arith.both(mask, arith.compare("lt", position, arrays.as_index(index.size.scalar)))
                reach = 0 if dynamic else (index.size - 1) * index.stride + 1
            else:
                array, offset, reach = _array(index), tensors.constant(0, I32), 1
                start = arrays.as_index(array.at(among[len(among) - len(array.shape) :]))
            wrapped = arith.select(arith.compare("lt", start, 0), arith.add(start, size), start)
            written.append(arith.add(offset, wrapped if clamps else start))
            clamped.append(arith.add(offset, _clamped(start, size, reach)) if clamps else written[-1])
        with ops.located(location):
            for dimension, (index, size) in enumerate(zip(written, ref.shape)):
                _check_bounds(ref.name, dimension, index, size, mask, warns)
        return clamped, arith.both(mask, tiles.inside(clamped, ref.shape))

    shape = [*lengths[:first], *picks, *lengths[first:]]
    return ref.seen(shape, step, scattered=ref.scattered or np.prod(picks) > 1)


def _check_bounds(
    name: str, dimension: int, index: Value, size: int, mask: Value, warns: bool = False
) -> None:
    outside = arith.both(mask, arith.binary("xor", arith.within(index, size), True))
    if tensors.number_of(outside) != 0:
        attrs = {"ref": name, "dimension": dimension, "size": size, "warns": warns}
        ops.append(ops.Op(CHECK, tensors.aligned(outside, index), attrs=attrs))
