"""`torch.func.vmap` of a program: each `pallas_call` gets one more grid axis, which runs over the batch."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Equation
from torch_pallas.autograd.common import Arrays, Flags, holds, inlined, pruned
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.emit import emit
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.program import Program
from torch_pallas.ir.read import read
from torch_pallas.ir.record import Call, Operand
from torch_pallas.ir.regions import CUSTOM_CALLS
from torch_pallas.layouts.meshes import on_grids_if_possible
from torch_pallas.schedule.remap import Remap


def batched(program: Program, axes: Sequence[int | None], size: int) -> Program:
    """Return `program` for inputs with a batch along `axes`. Every output has its batch along axis 0."""
    program = on_grids_if_possible(program)
    avals = [_with_batch(aval, axis, size) for aval, axis in zip(program.in_avals, axes, strict=True)]
    mapped = jax.vmap(lambda *args: evaluate(program.jaxpr, args, _RULES), tuple(axes), axis_size=size)
    with jaxprs.x64(program.x64):
        traced = jaxprs.trace(mapped, avals)
    made = pruned(program, inlined(traced, lambda eqn: eqn.primitive.name == "custom_vmap_call"), avals)
    return made.replace(rewrites=program.rewrites)


def _with_batch(array: Any, axis: int | None, size: int) -> Any:
    if axis is None:
        return array
    axis %= len(array.shape) + 1
    return jax.ShapeDtypeStruct((*array.shape[:axis], size, *array.shape[axis:]), array.dtype)


def _kernel(eqn: Equation, *args: Any) -> list[Any]:
    @jax.custom_batching.custom_vmap
    def kernel(*args: Any) -> list[Any]:
        return jaxprs.bind(eqn, *args)

    @kernel.def_vmap
    def _(size: int, batch: Sequence[bool], *args: Any) -> tuple[list[Any], list[bool]]:
        if not any(batch):
            return kernel(*args), [False] * len(eqn.outvars)
        return _run_batch(read(eqn), size, tuple(batch), args), [True] * len(eqn.outvars)

    return kernel(*args)


def _custom(eqn: Equation, *args: Any) -> list[Any]:
    """Batch the kernels inside a `custom_jvp` or `custom_vjp` call, and leave the user's rule for JAX to batch."""
    inner = eqn.params["call_jaxpr"]
    if not holds(inner, "pallas_call"):
        return jaxprs.bind(eqn, *args)
    ruled = jaxprs.trace(lambda *args: evaluate(inner, args, _RULES), inner.in_avals)
    return jaxprs.bind(eqn, *args, call_jaxpr=ruled)


_RULES: Rules = {
    "pallas_call": _kernel,
    "custom_vmap_call": jaxprs.bind,
    **dict.fromkeys(CUSTOM_CALLS, _custom),
}


def _run_batch(call: Call, size: int, batch: Flags, args: Arrays) -> list[Any]:
    if size == 0:
        return [jnp.zeros((0, *operand.shape), operand.dtype) for operand in call.outputs]
    dynamic = call.dynamic_sizes
    # Each example needs its own copy of every input that the kernel writes to.
    own = tuple(
        has or call.is_aliased(ref) or analyse(call).is_written(ref)
        for ref, has in enumerate(batch[dynamic:])
    )
    arrays = [
        jnp.broadcast_to(arg, (size, *arg.shape)) if needs and not has else arg
        for arg, has, needs in zip(args[dynamic:], batch[dynamic:], own)
    ]
    limits = [
        jnp.broadcast_to(arg, (size,)).astype(jnp.int32) for arg in args[:dynamic] if any(batch[:dynamic])
    ]
    sizes = [limit.max() for limit in limits] or args[:dynamic]
    return emit(_with_batch_axis(call, size, own, len(limits)), [*sizes, *limits, *arrays])


def _with_batch_axis(call: Call, size: int, own: Flags, limits: int) -> Call:
    """Put a batch axis first in the grid. `limits` new scalar prefetch arrays hold each example's grid sizes."""
    rank, scalars = len(call.grid), len(call.prefetch)
    dynamic = call.dynamic_axes[:limits]

    def members(member: Any, body_refs: Sequence[Any]) -> list[Any]:
        return [ref.at[member] if has else ref for ref, has in zip(body_refs[limits:], own[:scalars])]

    def operand(old: Operand, has: bool) -> Operand:
        def index_map(member: Any, *rest: Any) -> tuple[Any, ...]:
            ids = list(rest[:rank])
            for axis, limit in zip(dynamic, rest[rank:]):
                ids[axis] = jnp.maximum(jnp.minimum(ids[axis], limit[member] - 1), 0)
            indices = old.index_map(*ids, *members(member, rest[rank:]))
            return (member, *indices) if has else indices

        if not has:
            return old.replace(index_map=index_map)
        if refs.in_main_memory(old.memory_space):
            return Operand.whole(old.name, _with_batch(old, 0, size), old.memory_space)
        return old.replace(shape=(size, *old.shape), block=(pl.Squeezed(), *old.block), index_map=index_map)

    def body(*body_refs: Any) -> None:
        member, flags = pl.program_id(0), [*own[scalars:], *[True] * len(call.outputs)]
        rest = list(body_refs[limits + scalars :])
        for n, (old, has) in enumerate(zip(call.operands[scalars:], flags)):
            rest[n] = rest[n].at[member] if has and refs.in_main_memory(old.memory_space) else rest[n]
        sizes = {axis: limit[member] for axis, limit in zip(dynamic, body_refs)}
        remap.run_within(sizes, [*members(member, body_refs), *rest])

    sizes = (Operand.whole("grid size", jax.ShapeDtypeStruct((size,), jnp.dtype("int32"))),) * limits
    remap, flags = Remap.with_first_axis(call, size, sizes), [*own, *[True] * len(call.outputs)]
    tables = [
        Operand.whole(o.name, _with_batch(o, 0, size), o.memory_space) if has else o
        for o, has in zip(call.prefetch, own)
    ]
    placed = {ref: operand(call.operands[ref], flags[ref]) for ref in call.blocked}
    return remap.apply(placed, body, prefetch=(*sizes, *tables))
