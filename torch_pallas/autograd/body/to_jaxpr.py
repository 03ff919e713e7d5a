"""Trace the SSA form back into a jaxpr, as the body of a `pallas_call`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, refs
from torch_pallas.autograd.body.nodes import Block, Op, Ref, Span, SsaValue, window_shape
from torch_pallas.autograd.common import repeat
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.regions import CALLS, CUSTOM_CALLS, callee, switch
from torch_pallas.ir.window import nearest


class Env(dict[SsaValue, Any]):
    def __missing__(self, value: SsaValue) -> Any:
        if value.literal is None:
            raise KeyError(value)
        return value.literal


class _Platforms(tuple[Sequence[str] | None, ...]):
    """The index of a `lax.platform_dependent` branch, which is not known until lowering. None is the default."""


def allocation(ref: Ref) -> Any:
    """Return the scratch shape that allocates `ref` in `pallas_call` or `run_scoped`."""
    smem = "smem" in str(ref.space).lower()
    return (pltpu.SMEM if smem else pltpu.VMEM)(ref.shape, ref.dtype)


def run(block: Block, env: Env, args: Sequence[Any] = ()) -> list[Any]:
    env.update(zip(block.params, args, strict=True))
    scoped = [op.ref for op in block.ops if op.kind == "alloc"]

    def operations(*body_refs: Any) -> list[Any]:
        env.update(zip(scoped, body_refs))
        for op in block.ops:
            with contextlib.nullcontext() if op.eqn is None else jaxprs.as_equation(op.eqn):
                env.update(zip(op.outs, _RULES[op.kind](op, env) or (), strict=True))
        return [env[value] for value in block.results]

    return list(pl.run_scoped(operations, *map(allocation, scoped))) if scoped else operations()


def _index(op: Op, env: Env) -> tuple[Any, ...]:
    number = lambda value: env[value] if value.literal is None else int(value.literal)
    if op.is_whole:
        return (...,)
    return tuple(
        pl.ds(number(i.start), _size(i, env), i.stride) if isinstance(i, Span) else number(i)
        for i in op.window
    )


def _size(span: Span, env: Env) -> Any:
    return span.size if span.count is None else env[span.count]


def _masked(op: Op, env: Env) -> Any:
    """Return the view for a masked access. Plain indexing would refuse a static slice that runs past the ref."""
    if op.gathers:
        return env[op.ref].at[_index(op, env)]
    return refs.view(env[op.ref], [refs.Indexer(_index(op, env), op.ref.shape, ())])


def _staged(op: Op, env: Env) -> list[Any]:
    """Load or store a window of a ref in HBM, by DMA through a VMEM buffer."""
    view = env[op.ref].at[_index(op, env)]

    def through(buffer: Any, done: Any) -> list[Any]:
        used = tuple(pl.ds(0, _size(index, env)) for index in op.window if isinstance(index, Span))
        part = buffer.at[used] if op.counts else buffer

        def move(source: Any, destination: Any) -> None:
            pltpu.async_copy(source, destination, done).wait()

        if op.kind != "store":
            move(view, part)
        if op.kind == "load":
            return [buffer[...]]
        buffer[...] = env[op.ins[0]] + buffer[...] if op.kind == "add" else env[op.ins[0]]
        move(part, view)
        return []

    return pl.run_scoped(through, pltpu.VMEM(window_shape(op.window), op.ref.dtype), pltpu.SemaphoreType.DMA)


def _load(op: Op, env: Env) -> list[Any]:
    if op.ref.staged or op.counts:
        return _staged(op, env)
    if op.mask is None:
        return [env[op.ref][_index(op, env)]]
    return [refs.masked_load(_masked(op, env), None, env[op.mask], np.zeros((), op.ref.dtype))]


def _store(op: Op, env: Env) -> None:
    ref, index, value = env[op.ref], _index(op, env), jnp.asarray(env[op.ins[0]])
    if op.ref.staged or op.counts:
        _staged(op, env)
    elif op.kind == "add" and op.gathers:
        if op.mask is not None:
            value = jnp.where(env[op.mask], value, 0)
            index = tuple(
                i if isinstance(i, pl.Slice) else nearest(i, size) for i, size in zip(index, op.ref.shape)
            )
        refs.add_at(ref, index, value)
    else:
        value = _load(op, env)[0] + value if op.kind == "add" else value
        if op.mask is None:
            ref[index] = value
        else:
            refs.masked_store(_masked(op, env), None, value, env[op.mask])


def _cond(op: Op, env: Env) -> list[Any]:
    branches, index = [lambda block=block: run(block, env) for block in op.blocks], env[op.ins[0]]
    return switch(index, branches, index if isinstance(index, _Platforms) else None)


def _loop(op: Op, env: Env) -> list[Any]:
    count, *carry = (env[value] for value in op.ins)
    step = lambda iteration, carry: run(op.blocks[0], env, [iteration, *carry])
    if op.ins[0].literal is None:
        return repeat(count, step, carry)
    unroll = op.eqn is not None and op.eqn.params.get("unroll") in (0, op.eqn.params.get("length", -1))
    return repeat(int(count), step, carry, unroll)


def _count(op: Op, env: Env) -> list[Any]:
    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        goes_on, *carry = run(op.blocks[0], env, state[2])
        return goes_on.astype(np.int32), state[1] + 1, carry

    start = np.int32(1), np.int32(-1), [env[value] for value in op.ins]
    return [lax.while_loop(lambda state: state[0] != 0, step, start)[1]]


def _first_order(op: Op, env: Env) -> list[Any]:
    if op.primitive == "platform_index":
        return [_Platforms(op.eqn.params["platforms"])]
    args = [env[value] for value in op.ins]
    # The only call here is a seed and its random draws, from `draws.py`. It is inlined to keep their order.
    return (
        evaluate(callee(op.eqn), args) if op.primitive in CALLS - CUSTOM_CALLS else jaxprs.bind(op.eqn, *args)
    )


_RULES: dict[str, Callable[[Op, Env], Sequence[Any] | None]] = {
    "pure": _first_order,
    "effect": _first_order,
    "alloc": lambda op, env: None,
    "load": _load,
    "store": _store,
    "add": _store,
    "cond": _cond,
    "loop": _loop,
    "count": _count,
}
