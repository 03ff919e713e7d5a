"""Write a call with only the operations that the code generator has rules for, and no calls of functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from torch_pallas._private import debugging, gpu, jaxprs, pallas, random_keys, refs, windows
from torch_pallas._private.types import Array, Equation, Jaxpr
from torch_pallas.backends.cpu import sorting
from torch_pallas.backends.cpu.codegen.body import OPERATIONS
from torch_pallas.backends.cpu.codegen.instructions import NotNative
from torch_pallas.executor import operations
from torch_pallas.ir.effects import COPIES, is_remote
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call, Operand
from torch_pallas.ir.regions import CALLS, CONTROL_FLOW, Kind, kind_of
from torch_pallas.ir.traits import IDENTITIES
from torch_pallas.rewrites.registry import decomposition_for
from torch_pallas.targets import CPU

_SIGNALS = ("semaphore_signal", "semaphore_wait")


def without_copies(call: Call) -> Call:
    """Replace each local DMA by a load and a store, so that the dependence analysis sees it."""

    def rule(eqn: Equation, *args: Any) -> Any:
        if is_remote(eqn):
            raise _refusal(eqn, "it copies or signals to another device or core")
        if eqn.primitive.name == "dma_start":
            copy = refs.decode_copy(eqn, args)
            if not all(
                isinstance(n, int) for ref in (copy.source, copy.destination) for n in refs.shape_of(ref)
            ):
                return NotImplemented
            value = copy.source[...]
            copy.destination[...] = copy.destination[...] + value if eqn.params.get("add") else value
        return []

    rules = dict.fromkeys((*COPIES, *_SIGNALS), rule)
    return call if jaxprs.primitives_in(call.jaxpr).isdisjoint(rules) else call.replaying(rules)


def in_plain_operations(call: Call) -> Call:
    maps = {ref: call.index_map_jaxpr(ref) for ref in call.blocked}
    if not any(
        _replacement(eqn) for jaxpr in (call.jaxpr, *maps.values()) for eqn in jaxprs.equations(jaxpr)
    ):
        return call

    def plain(ref: int) -> Operand:
        return call.operands[ref].replace(index_map=lambda *step: tuple(_run(maps[ref], step)))

    return call.replaying(_RULES).with_operands([*call.prefetch, *map(plain, call.blocked)])


def _run(jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
    return evaluate(jaxpr, args, _RULES)


def _rule(eqn: Equation, *args: Any) -> Any:
    replacement = _replacement(eqn)
    if replacement is None or eqn.primitive.name in CALLS:
        return NotImplemented
    typed = [
        x if isinstance(x, jax.core.Tracer) else np.asarray(x, atom.aval.dtype)[()]
        for x, atom in zip(args, eqn.invars)
    ]
    return _run(jaxprs.trace(lambda: jax.tree.leaves(replacement(eqn, *typed)), []), [])


_RULES = {"*": _rule}


def _refusal(eqn: Equation, why: str) -> NotNative:
    error = NotNative(why)
    error.location = jaxprs.location_of(eqn)
    return error


def _is_key(atom: Any) -> bool:
    return jaxprs.is_key(getattr(atom.aval, "dtype", None))


def _replacement(eqn: Equation) -> Callable[..., Any] | None:
    """Return a function of the equation and its operands that stands for it, or None if it has a rule."""
    name = eqn.primitive.name
    if name in _ALWAYS:
        return _ALWAYS[name]
    if name == "cond" and (branch := gpu.platform_branch(eqn, "cpu")) is not None:
        return lambda eqn, index, *args: evaluate(branch, args)
    if name in CONTROL_FLOW:
        return _same if name in CALLS else None
    if name in OPERATIONS and name not in refs.ACCESSES and any(map(_is_key, eqn.outvars)):
        return _on_each_word
    if name == "dot_general":
        return _in_narrow_type if _narrow_type(eqn) is not None else None
    is_resizing = name == "bitcast_convert_type" and eqn.invars[0].aval.shape != eqn.outvars[0].aval.shape
    if name in OPERATIONS and not is_resizing and not (name == "reshape" and eqn.params["dimensions"]):
        return None
    if name == "digamma" and eqn.outvars[0].aval.dtype == np.float64:
        raise _refusal(eqn, "native code has `digamma` only in float32")
    if (plain := jaxprs.in_plain_operations(eqn)) is not None:
        return lambda eqn, *args: evaluate(plain, args)
    if kind_of(eqn) is Kind.KERNEL or (decomposition := decomposition_for(eqn, CPU)) is None:
        raise _refusal(eqn, f"native code has nothing for its `{name}` operation")
    if any(map(_is_key, eqn.outvars)):
        return _on_each_word
    return lambda eqn, *args: decomposition(*args)


def _same(eqn: Equation, *args: Any) -> Any:
    return args


def _on_each_word(eqn: Equation, *args: Any) -> Any:
    """A random key is an array of its words, along a last axis."""
    axes = [-1 if _is_key(atom) else None for atom in eqn.invars]
    return jax.vmap(functools.partial(jaxprs.bind, eqn), axes, -1)(*args)


def _narrow_type(eqn: Equation) -> Any:
    """The type to which a product's precision rounds its operands, where XLA's CPU compiler honours that."""
    names = {"BF16_BF16_F32": jnp.bfloat16, "F16_F16_F16": jnp.float16}
    dtype = names.get(getattr(eqn.params["precision"], "name", ""))
    return None if all(atom.aval.dtype == dtype for atom in eqn.invars) else dtype


def _in_narrow_type(eqn: Equation, *operands: Array) -> Any:
    narrow = (x.astype(_narrow_type(eqn)) for x in operands)
    return jaxprs.bind(eqn, *narrow, precision=None, preferred_element_type=eqn.outvars[0].aval.dtype)


def _check(eqn: Equation, *args: Any) -> list[Any]:
    if debugging.is_active_check(eqn):
        raise _refusal(eqn, "it has a check that is turned on")
    return []


def _print(eqn: Equation, *args: Any) -> list[Any]:
    raise _refusal(eqn, "it prints")


def _as_in_executor(eqn: Equation, *args: Any) -> Any:
    result = operations.ON_VALUES[eqn.primitive.name](eqn, *args)
    if result is NotImplemented:
        raise _refusal(eqn, "it holds assembly for a GPU")
    return result


def _repeat(eqn: Equation, x: Array) -> Array:
    counts = eqn.params["reps"]
    spread = x.reshape([size for own in x.shape for size in (1, own)])
    return jnp.broadcast_to(spread, [size for pair in zip(counts, x.shape) for size in pair]).reshape(
        eqn.outvars[0].aval.shape
    )


_ALWAYS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(operations.ON_VALUES, _as_in_executor),
    **dict.fromkeys(operations.PRINTS, _print),
    **dict.fromkeys(
        (*IDENTITIES, "name", "optimization_barrier", "sharding_constraint", "device_put"), _same
    ),
    **dict.fromkeys(("random_wrap", "random_unwrap", "random_clone"), _same),
    **dict.fromkeys(random_keys.OPERATIONS, random_keys.on_words),
    "atomic_cas": lambda eqn, *args: windows.compare_and_swap(*args),
    "broadcast_to": lambda eqn, x: jnp.broadcast_to(x, eqn.outvars[0].aval.shape),
    "check": _check,
    "erf_inv": lambda eqn, x: pallas.erf_inv(x.astype(jnp.promote_types(x.dtype, np.float32))).astype(
        x.dtype
    ),
    "platform_index": lambda eqn: np.int32(0),
    "sort": sorting.sort,
    "tile": _repeat,
    "top_k": sorting.top_k,
}
