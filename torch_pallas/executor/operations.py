"""Pallas's operations on values, in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private import debugging, jaxprs, kernels
from torch_pallas._private.types import Equation
from torch_pallas.executor.indices import clamp, index, typed
from torch_pallas.executor.machine import Machine
from torch_pallas.executor.memory.views import bitcast

PRINTS = frozenset({"debug_print", "debug_callback"})


def _axis_index(machine: Machine, eqn: Equation) -> Any:
    name = eqn.params["axis_name"]
    return typed(machine.cores[name]) if name in machine.cores else NotImplemented


def _roll(eqn: Equation, x: Any, shift: Any) -> Any:
    axis, stride, shift = eqn.params["axis"], eqn.params["stride"], typed(index(shift))
    if stride is None:
        return jnp.roll(x, shift, axis)
    shifts = shift + stride * lax.broadcasted_iota(np.int32, x.shape, eqn.params["stride_axis"])
    return jnp.take_along_axis(
        x, (lax.broadcasted_iota(np.int32, x.shape, axis) - shifts) % x.shape[axis], axis
    )


def _repeat(eqn: Equation, x: Any) -> Any:
    """A TPU repeats the whole array, as newer interpreters do. That of jax 0.7.1 repeats each element."""
    return jnp.tile(x, [eqn.params["repeats"] if axis == eqn.params["axis"] else 1 for axis in range(x.ndim)])


def _reciprocal(eqn: Equation, x: Any) -> Any:
    if eqn.params["approx"]:
        return jnp.reciprocal(jnp.asarray(x, jnp.bfloat16)).astype(eqn.outvars[0].aval.dtype)
    return jnp.reciprocal(x)


def _dynamic_slice(machine: Machine, eqn: Equation, x: Any, *starts: Any) -> Any:
    """XLA joins a slice of a slice into one, and would then clamp only to the outer array."""
    limits = np.subtract(x.shape, eqn.params["slice_sizes"])
    return jaxprs.bind(
        eqn, x, *(typed(clamp(index(start), int(limit))) for start, limit in zip(starts, limits))
    )[0]


def _unsigned(bits: int) -> Any:
    return jnp.dtype(f"uint{bits}")


def _pack(eqn: Equation, *parts: Any) -> Any:
    packed, word = eqn.params["packed_dtype"], eqn.outvars[0].aval.dtype
    bits = kernels.bits_of(packed)
    fields = (lax.bitcast_convert_type(part.astype(packed), _unsigned(bits)).astype(word) for part in parts)
    return sum(field << (n * bits) for n, field in enumerate(fields))


def _unpack(eqn: Equation, x: Any) -> Any:
    packed = eqn.params["packed_dtype"]
    bits = kernels.bits_of(packed)
    field = lax.bitcast_convert_type(x, _unsigned(kernels.bits_of(x.dtype))) >> (eqn.params["index"] * bits)
    return lax.bitcast_convert_type(field.astype(_unsigned(bits)), packed).astype(
        eqn.params["unpacked_dtype"]
    )


def _assembly(eqn: Equation, *args: Any) -> Any:
    """The one piece of assembly that Pallas itself writes is `approx_tanh`."""
    return [jnp.tanh(*args)] if eqn.params["asm"].startswith("tanh.approx.") else NotImplemented


def _print(machine: Machine, eqn: Equation, *args: Any) -> Any:
    if machine.mode.printing:
        return debugging.print_in_order(eqn, *args) if "fmt" in eqn.params else NotImplemented
    return machine.leave_out(eqn, "print")


_HINTS = ("multiple_of", "max_contiguous", "remove_memory_space", "with_memory_space_constraint")
_PROOF_AIDS = ("assume_for_verification", "pretend_for_verification")
_SCHEDULING = (
    "delay",
    "debug_barrier",
    "debug_barrier_p",
    "add_dependency",
    "request_p_state",
    "trace_value",
)

# Each is a function of an equation and its operands.
ON_VALUES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_HINTS, lambda eqn, x: x),
    **dict.fromkeys((*_SCHEDULING, "free_ref"), lambda eqn, *args: []),
    **dict.fromkeys(_PROOF_AIDS, lambda eqn, *args: args[0] if eqn.outvars else []),
    **dict.fromkeys(("elementwise_inline_asm", "elementwise_inline_asm_p"), _assembly),
    "roll": _roll,
    "repeat": _repeat,
    "reciprocal": _reciprocal,
    "bitcast": lambda eqn, x: bitcast(x, eqn.params["ty"], eqn.params.get("dim", -2)),
    "pack_elementwise": _pack,
    "unpack_elementwise": _unpack,
}
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(ON_VALUES, lambda machine, eqn, *args: ON_VALUES[eqn.primitive.name](eqn, *args)),
    **dict.fromkeys(PRINTS, _print),
    "program_id": lambda machine, eqn: typed(machine.ids[eqn.params["axis"]]),
    "num_programs": lambda machine, eqn: typed(machine.sizes[eqn.params["axis"]]),
    "axis_index": _axis_index,
    "dynamic_slice": _dynamic_slice,
}
