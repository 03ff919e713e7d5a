"""`jax.random` with its default keys, which gives the same numbers as on any other device."""

import functools
from typing import Any

import jax
import numpy as np

from torch_pallas._private import gpu, random_keys
from torch_pallas._private.types import Equation
from torch_pallas.backends.gpu.codegen import arrays
from torch_pallas.backends.gpu.codegen.arrays import Array
from torch_pallas.backends.gpu.codegen.tiles import Window
from torch_pallas.backends.gpu.codegen.unit import Emitter, unit
from torch_pallas.backends.gpu.ttir import arith, casts, tensors
from torch_pallas.backends.gpu.ttir.ops import I32, Value

_WORD, _KEY = np.dtype(np.uint32), np.dtype(np.uint64)


def _keys(eqn: Equation, words: Array) -> Array:
    def formula(window: Window) -> Value:
        low, high = (casts.convert(words.at([*window, tensors.constant(n, I32)]), _KEY) for n in range(2))
        return arith.binary("or", low, arith.binary("shift_left", high, 32))

    return arrays.computed(eqn.outvars[0].aval, formula, [words])


def _words(keys: Array) -> Array:
    def formula(window: Window) -> Value:
        shift = casts.convert(arith.mul(arith.both(window[-1], 1), 32), _KEY)
        return casts.convert(arith.binary("shift_right_logical", keys.at(window[:-1]), shift), _WORD)

    return arrays.computed(jax.ShapeDtypeStruct((*keys.shape, 2), _WORD), formula, [keys])


def _written_out(eqn: Equation, *operands: Array) -> Any:
    if len(eqn.outvars) > 1:
        raise unit().refusal("it draws several streams of random bits at once")
    given = [_words(x) if gpu.key_functions(atom.aval.dtype) else x for x, atom in zip(operands, eqn.invars)]
    (result,) = unit().apply(functools.partial(random_keys.on_words, eqn), *given)
    result = result if eqn.primitive.name == "random_bits" else _keys(eqn, result)
    return [result] if eqn.primitive.multiple_results else result


RULES: dict[str, Emitter] = {
    **dict.fromkeys(random_keys.OPERATIONS, _written_out),
    "random_wrap": _keys,
    "random_unwrap": lambda eqn, keys: _words(keys),
    "random_clone": lambda eqn, keys: keys,
}
