"""What each operation without effects computes, in NumPy."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from torch_pallas.backends.gpu.ttir.ops import BOOL, Op
from torch_pallas.backends.gpu.ttir.tensors import is_float, number_of
from torch_pallas.errors import UnsupportedError

Function = Callable[..., Any]


def _as(kind: str, function: Function) -> Function:
    """Triton's integers have no sign: each operation says whether it reads them as `i` or as `u`."""

    def apply(*args: Any) -> Any:
        dtype = args[0].dtype
        if dtype == BOOL:
            return function(*((-1 if kind == "i" else 1) * arg.astype(np.int8) for arg in args))
        return function(*(arg.view(f"{kind}{dtype.itemsize}") for arg in args))

    return apply


def _same(x: Any) -> Any:
    return x


_COMBINERS: dict[str, tuple[str | None, np.ufunc]] = {
    "addf": (None, np.add),
    "addi": (None, np.add),
    "subf": (None, np.subtract),
    "subi": (None, np.subtract),
    "mulf": (None, np.multiply),
    "muli": (None, np.multiply),
    "divf": (None, np.divide),
    "remf": (None, np.fmod),
    "maximumf": (None, np.maximum),
    "minimumf": (None, np.minimum),
    "andi": (None, np.bitwise_and),
    "ori": (None, np.bitwise_or),
    "xori": (None, np.bitwise_xor),
    "maxsi": ("i", np.maximum),
    "minsi": ("i", np.minimum),
    "maxui": ("u", np.maximum),
    "minui": ("u", np.minimum),
    "remsi": ("i", np.fmod),
    "remui": ("u", np.fmod),
    "divui": ("u", np.floor_divide),
    "shli": ("u", np.left_shift),
    "shrui": ("u", np.right_shift),
    "shrsi": ("i", np.right_shift),
}
# By their names in libdevice and ocml, where NumPy has no function of that name.
_LIBRARY: dict[str, Function] = {
    **{
        f"a{name}": getattr(np, f"arc{name}")
        for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")
    },
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": lambda x: np.copysign(np.floor(np.abs(x)) + (np.abs(x) % 1 >= 0.5), x),
    "erf": special.erf,
    "erfc": special.erfc,
    "erfinv": special.erfinv,
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, special.gammaln(x)),
}
_PLAIN: dict[str, Function] = {
    **{f"arith.{name}": _as(sign, f) if sign else f for name, (sign, f) in _COMBINERS.items()},
    **dict.fromkeys(("arith.extf", "arith.truncf", "arith.trunci", "arith.fptosi", "arith.fptoui"), _same),
    **dict.fromkeys(("arith.extsi", "arith.sitofp"), _as("i", _same)),
    **dict.fromkeys(("arith.extui", "arith.uitofp"), _as("u", _same)),
    "arith.divsi": _as("i", lambda a, b: (a - np.fmod(a, b)) // b),
    "arith.select": np.where,
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
    "math.absf": np.abs,
    "math.exp2": np.exp2,
    "tt.addptr": lambda pointer, offset: pointer + _as("i", _same)(offset),
    "tt.gather": lambda source, indices: source[indices],
}


def _combined(op: Op) -> Function:
    sign, ufunc = _COMBINERS[op.attrs["combine"].removeprefix("arith.")]
    function = functools.partial(
        ufunc.reduce if op.name == "tt.reduce" else ufunc.accumulate, axis=op.attrs["axis"]
    )
    return _as(sign, function) if sign else function


def _comparison(op: Op) -> Function:
    test = op.attrs["test"]
    relation = getattr(operator, test[-2:])
    return relation if op.name == "arith.cmpf" else _as("i" if test[0] == "s" else "u", relation)


def _dot(op: Op) -> Function:
    dtype = op.results[0].dtype
    wide = dtype if is_float(dtype) else np.float64
    return lambda a, b, c: c + (a.astype(wide) @ b.astype(wide)).astype(dtype)


def _assembly(op: Op) -> Function:
    raise UnsupportedError(
        "Inline assembly can be compiled but not simulated.",
        location=op.location,
        remedy="Run this kernel on a GPU, or write the operation with jax.numpy.",
    )


_WITH_ATTRIBUTES: dict[str, Callable[[Op], Function]] = {
    "arith.constant": lambda op: functools.partial(
        _same, np.full(op.results[0].shape, number_of(op.results[0]))
    ),
    "arith.cmpi": _comparison,
    "arith.cmpf": _comparison,
    "tt.make_range": lambda op: functools.partial(_same, np.arange(op.results[0].shape[0], dtype=np.int32)),
    "tt.splat": lambda op: lambda x: np.broadcast_to(x, op.results[0].shape),
    "tt.broadcast": lambda op: lambda x: np.broadcast_to(x, op.results[0].shape),
    "tt.expand_dims": lambda op: lambda x: x.reshape(op.results[0].shape),
    "tt.reshape": lambda op: lambda x: x.reshape(op.results[0].shape),
    "tt.trans": lambda op: lambda x: x.transpose(op.attrs["order"]),
    "tt.bitcast": lambda op: (
        _same if op.results[0].argument is not None else lambda x: x.view(op.results[0].dtype)
    ),
    "tt.reduce": _combined,
    "tt.scan": _combined,
    "tt.dot": _dot,
    "tt.extern_elementwise": lambda op: (
        _LIBRARY.get(op.attrs["function"]) or getattr(np, op.attrs["function"])
    ),
    "tt.elementwise_inline_asm": lambda op: np.tanh if op.attrs["asm"].startswith("tanh.") else _assembly(op),
}


def function_of(op: Op) -> Function:
    """A pointer is simulated as an int64 offset, in elements, into its argument."""
    function = _PLAIN.get(op.name) or _WITH_ATTRIBUTES[op.name](op)
    dtype = op.results[0].dtype if op.results[0].argument is None else np.dtype(np.int64)
    return lambda *args: np.asarray(function(*args)).astype(dtype, copy=False)
