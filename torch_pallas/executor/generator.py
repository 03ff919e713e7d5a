"""A stand-in for a TPU's random generator: the same seeds give the same bits, though not the chip's."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, kernels
from torch_pallas._private.types import Equation, OpenJaxpr, Ref
from torch_pallas.executor.machine import Machine
from torch_pallas.executor.memory.storage import Cell
from torch_pallas.ir.interpret import Rules, evaluate
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import Replay


class _StateInRef:
    """Holds the generator's state in a ref of the kernel, in place of a `Cell`."""

    def __init__(self, ref: Any) -> None:
        self._ref = ref

    @property
    def value(self) -> Any:
        return self._ref[...]

    @value.setter
    def value(self, words: Any) -> None:
        self._ref[...] = words


def state_for(body: OpenJaxpr) -> dict[str, Cell]:
    """Return the hidden state that the generator needs in `body`: none, if it is not used."""
    for eqn in jaxprs.equations(body):
        name = eqn.primitive.name
        if name.startswith("prng_") or (name == "random_bits" and _chip_generator(eqn)):
            return {"generator": Cell(jnp.zeros(2, np.uint32))}
    return {}


def _chip_generator(eqn: Equation) -> Any:
    return kernels.chip_generator(eqn.invars[0].aval.dtype)


def _key(words: Any) -> Any:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def _words(seed: Any) -> Sequence[Any]:
    is_key = jaxprs.is_key(jnp.asarray(seed).dtype)
    return list(jnp.asarray(jax.random.key_data(seed) if is_key else seed).astype(np.uint32).reshape(-1))


def _seed(machine: Machine, eqn: Equation, *seeds: Any) -> None:
    key = _key(jnp.zeros(2, np.uint32))
    for word in (word for seed in seeds for word in _words(seed)):
        key = jax.random.fold_in(key, word)
    machine.hidden["generator"].value = jax.random.key_data(key)


def _bits(machine: Machine, eqn: Equation) -> Any:
    state = machine.hidden["generator"]
    following, drawn = jax.random.split(_key(state.value))
    state.value = jax.random.key_data(following)
    return lax.bitcast_convert_type(jax.random.bits(drawn, eqn.params["shape"], np.uint32), np.int32)


def _bits_of_key(machine: Machine, eqn: Equation, key: Any) -> Any:
    impl = _chip_generator(eqn)
    if impl is None:
        return NotImplemented
    width, shape = eqn.params["bit_width"], eqn.params["shape"]
    draw = jaxprs.trace(lambda key: [impl.random_bits(key, width, shape) for _ in eqn.outvars], [key])
    drawn = [lax.bitcast_convert_type(bits, np.uint32) for bits in machine.run(draw, [key])]
    return drawn if eqn.primitive.multiple_results else drawn[0]


def _new_key(machine: Machine, eqn: Equation, seed: Any) -> Any:
    """The key of JAX's stateful generator holds nothing, and only a TPU's lowering accepts its type."""
    impl = kernels.chip_generator(eqn.outvars[0].aval.dtype)
    return NotImplemented if impl is None or impl.key_shape else _key(jnp.zeros(2, np.uint32))


def _fold_in(machine: Machine, eqn: Equation, key: Any, data: Any) -> Any:
    impl = _chip_generator(eqn)
    if impl is None:
        return NotImplemented
    return machine.run(jaxprs.trace(lambda *args: [impl.fold_in(*args)], [key, data]), [key, data])[0]


def _round_at_random(machine: Machine, eqn: Equation, x: Any, bits: Any) -> Any:
    """Stochastic rounding: pick one of the two neighbours of `x` in the narrow type, weighted by closeness."""
    dtype = eqn.params["target_dtype"]
    info, size = jnp.finfo(dtype), jnp.abs(x)
    step = jnp.ldexp(jnp.ones_like(x), jnp.maximum(jnp.frexp(size)[1] - 1, info.minexp) - info.nmant)
    below = jnp.floor(size / step) * step
    chance = (bits & np.uint32(0xFFFF)).astype(x.dtype) / 2**16
    rounded = jnp.copysign(jnp.where((size - below) / step + chance >= 1, below + step, below), x)
    return jnp.where(jnp.isfinite(rounded), rounded, x).astype(dtype)


RULES: dict[str, Callable[..., Any]] = {
    "prng_seed": _seed,
    "prng_random_bits": _bits,
    "prng_split": lambda machine, eqn, key: _words(key),
    "prng_join": lambda machine, eqn, *words: kernels.key_of_words(jnp.stack(words), eqn.params["impl"]),
    "random_seed": _new_key,
    "random_bits": _bits_of_key,
    "random_fold_in": _fold_in,
    "stochastic_round": _round_at_random,
}


def on_ref(rules: Mapping[str, Callable[..., Any]], state: Ref, run: Replay) -> Rules:
    """Turn the executor's `rules` into ones for `evaluate`, inside a kernel that keeps the generator in `state`."""
    machine = types.SimpleNamespace(hidden={"generator": _StateInRef(state)}, run=run)

    def apply(eqn: Equation, *args: Any) -> Any:
        result = rules[eqn.primitive.name](machine, eqn, *args)
        return [] if result is None else result

    return dict.fromkeys(rules, apply)


def without_generator(call: Call) -> Call:
    """Make a kernel draw the bits that the executor draws, on a target with no generator of its own."""
    jaxpr = call.jaxpr

    def body(*body_refs: Ref) -> None:
        run = lambda jaxpr, args: evaluate(jaxpr, args, rules)
        rules: Rules = on_ref(RULES, body_refs[-1], run)
        run(jaxpr, body_refs[:-1])

    if not state_for(jaxpr):
        return call
    return call.replace(body=body, scratch=(*call.scratch, pltpu.SMEM((2,), np.uint32))).noting(
        "drew random bits with Threefry", "only a TPU has a generator of its own"
    )
