"""The JAX operations around kernels that torch does as well, on its own stream and allocator."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.backends.dtypes import TO_TORCH
from torch_pallas.backends.host import indexing

Function = Callable[..., Any]
Maker = Callable[[Equation, torch.device], Function | None]  # None where torch's meaning would differ

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NUMBERS = (*_FLOATS, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8)


def _result(eqn: Equation) -> tuple[tuple[int, ...], torch.dtype]:
    return tuple(eqn.outvars[0].aval.shape), TO_TORCH[eqn.outvars[0].aval.dtype]


def _reshape(eqn: Equation, device: torch.device) -> Function | None:
    shape, _ = _result(eqn)
    reorders = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
    return None if reorders else lambda x: x.reshape(shape)


def _fills(eqn: Equation) -> bool:
    """Whether `eqn` makes an array of one known number, which gets memory of its own."""
    if eqn.primitive.name != "broadcast_in_dim":
        return False
    return jaxprs.is_literal(eqn.invars[0]) and not eqn.invars[0].aval.shape and _result(eqn)[1] in _NUMBERS


def _broadcast(eqn: Equation, device: torch.device) -> Function:
    (shape, dtype), source = _result(eqn), eqn.invars[0]
    if _fills(eqn) and jaxprs.is_literal(source):
        number = np.asarray(source.val, source.aval.dtype).item()
        return lambda x: torch.full(shape, number, dtype=dtype, device=device)
    sizes = dict(zip(eqn.params["broadcast_dimensions"], source.aval.shape))
    spread = [sizes.get(axis, 1) for axis in range(len(shape))]
    return lambda x: x.reshape(spread).expand(shape)


def _slice(eqn: Equation, device: torch.device) -> Function:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"]
    index = tuple(map(slice, starts, eqn.params["limit_indices"], strides or [1] * len(starts)))
    return lambda x: x[index]


def _dynamic_slice(eqn: Equation, device: torch.device) -> Function | None:
    (shape, dtype), (source, *starts) = _result(eqn), eqn.invars
    known = [int(at.val) for at in starts if jaxprs.is_literal(at)]
    if len(known) < len(starts):
        return functools.partial(indexing.dynamic_slice, eqn) if dtype in _NUMBERS else None
    corner = [min(max(at, 0), size - n) for at, size, n in zip(known, source.aval.shape, shape)]
    index = tuple(slice(at, at + size) for at, size in zip(corner, shape))
    return lambda x, *starts: x[index]


def _indexed(function: Function) -> Maker:
    def make(eqn: Equation, device: torch.device) -> Function | None:
        plain = _result(eqn)[1] in _NUMBERS and all(atom.aval.size for atom in eqn.invars)
        return functools.partial(function, eqn) if plain and eqn.invars[0].aval.shape else None

    return make


def _dot(eqn: Equation, device: torch.device) -> Function | None:
    """torch has a switch of its own for the precision of float32, so it gets only products that ask for none."""
    (_, dtype), (contracted, batch) = _result(eqn), eqn.params["dimension_numbers"]
    same = all(TO_TORCH[atom.aval.dtype] == dtype for atom in eqn.invars)
    if not same or dtype not in _FLOATS or eqn.params["precision"] is not None:
        return None
    left, right = eqn.invars[0].aval.ndim, eqn.invars[1].aval.ndim
    paired = dict(zip([*contracted[1], *batch[1]], [*contracted[0], *batch[0]]))
    first, second = list(range(left)), [paired.get(axis, left + axis) for axis in range(right)]
    result = [*batch[0], *(label for label in (*first, *second) if label not in paired.values())]
    return lambda a, b: torch.einsum(a, first, b, second, result)


def _sort(eqn: Equation, device: torch.device) -> Function | None:
    axis, dtypes = eqn.params["dimension"], [TO_TORCH[atom.aval.dtype] for atom in eqn.invars]
    if eqn.params["num_keys"] > 1 or dtypes[0] in _FLOATS or not set(dtypes) <= set(_NUMBERS):
        return None

    def sort(*operands: torch.Tensor) -> list[torch.Tensor]:
        order = operands[0].argsort(dim=axis, stable=True)
        return [x.gather(axis, order) for x in operands]

    return sort


def _bitcast(eqn: Equation, device: torch.device) -> Function | None:
    shape, dtype = _result(eqn)
    return (lambda x: x.view(dtype)) if shape == eqn.invars[0].aval.shape else None


def _convert(eqn: Equation, device: torch.device) -> Function | None:
    source, (_, dtype) = TO_TORCH[eqn.invars[0].aval.dtype], _result(eqn)
    saturates = source.is_floating_point and not dtype.is_floating_point and dtype != torch.bool
    return None if saturates or not {source, dtype} <= {*_NUMBERS, torch.bool} else lambda x: x.to(dtype)


def _pad(eqn: Equation, device: torch.device) -> Function | None:
    (shape, dtype), config = _result(eqn), eqn.params["padding_config"]
    if any(min(low, high) < 0 for low, high, _ in config):
        return None
    index = tuple(slice(low, size - high, between + 1) for size, (low, high, between) in zip(shape, config))

    def pad(x: torch.Tensor, filler: torch.Tensor) -> torch.Tensor:
        padded = torch.empty(shape, dtype=dtype, device=device).copy_(filler)
        padded[index].copy_(x)
        return padded

    return pad


def _iota(eqn: Equation, device: torch.device) -> Function:
    (shape, dtype), axis = _result(eqn), eqn.params["dimension"]
    spread = [size if position == axis else 1 for position, size in enumerate(shape)]
    return lambda: torch.arange(shape[axis], device=device).to(dtype).reshape(spread).expand(shape)


def _on(dtypes: tuple[torch.dtype, ...], function: Function) -> Maker:
    def make(eqn: Equation, device: torch.device) -> Function | None:
        operand_types = {TO_TORCH[atom.aval.dtype] for atom in eqn.invars}
        return function if operand_types <= set(dtypes) and eqn.params.get("out_dtype") is None else None

    return make


def _shift_right(eqn: Equation, device: torch.device) -> Function | None:
    """Of bytes, by a constant that leaves some bits."""
    by = eqn.invars[1]
    is_plain = _result(eqn)[1] == torch.uint8 and jaxprs.is_literal(by) and not by.aval.shape and by.val < 8
    return torch.bitwise_right_shift if is_plain else None


def _reduction(function: Function) -> Maker:
    def make(eqn: Equation, device: torch.device) -> Function | None:
        axes, (_, dtype) = list(eqn.params["axes"]), _result(eqn)
        if not axes:  # which torch takes to mean all of them
            return torch.clone
        plain = dtype in _NUMBERS and 0 not in eqn.invars[0].aval.shape
        return (lambda x: function(x, axes).to(dtype)) if plain else None

    return make


def _select(eqn: Equation, device: torch.device) -> Function | None:
    plain = (
        len(eqn.invars) == 3
        and eqn.invars[0].aval.dtype == bool
        and _result(eqn)[1] in (*_NUMBERS, torch.bool)
    )
    return (lambda which, a, b: torch.where(which, b, a)) if plain else None


# The result of one of these may share memory with its operand.
_VIEWS: dict[str, Maker] = {
    **dict.fromkeys(("reshape", "squeeze", "copy", "stop_gradient", "name"), _reshape),
    "transpose": lambda eqn, device: lambda x: x.permute(eqn.params["permutation"]),
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "split": lambda eqn, device: lambda x: x.split([int(n) for n in eqn.params["sizes"]], eqn.params["axis"]),
    "unstack": lambda eqn, device: lambda x: x.unbind(eqn.params["axis"]),
    "real": lambda eqn, device: torch.real,
    "imag": lambda eqn, device: torch.imag,
    "bitcast_convert_type": _bitcast,
    "convert_element_type": _convert,
}
_ON_FLOATS = (
    *("div", "sqrt", "rsqrt", "floor", "ceil"),
    *("exp", "exp2", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf"),
)
_ON_NUMBERS = ("add", "sub", "mul", "neg", "abs", "square", "eq", "ne", "lt", "le", "gt", "ge")
_OTHERS: dict[str, Maker] = {
    **{name: _on(_FLOATS, getattr(torch, name)) for name in _ON_FLOATS},
    **{name: _on(_NUMBERS, getattr(torch, name)) for name in _ON_NUMBERS},
    **{
        name: _on(
            (torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64), getattr(torch, f"bitwise_{name}")
        )
        for name in ("and", "or", "not")
    },
    "shift_right_logical": _shift_right,
    "complex": _on((torch.float32, torch.float64), torch.complex),
    "add_any": _on(_NUMBERS, torch.add),
    "max": _on(_NUMBERS, torch.maximum),
    "min": _on(_NUMBERS, torch.minimum),
    "logistic": _on(_FLOATS, torch.sigmoid),
    "integer_pow": lambda eqn, device: _on(_FLOATS, lambda x: x ** eqn.params["y"])(eqn, device),
    "select_n": _select,
    "reduce_sum": _reduction(torch.sum),
    "reduce_max": _reduction(torch.amax),
    "reduce_min": _reduction(torch.amin),
    "concatenate": lambda eqn, device: lambda *parts: torch.cat(parts, eqn.params["dimension"]),
    "stack": lambda eqn, device: lambda *parts: torch.stack(parts, eqn.params["axis"]),
    "rev": lambda eqn, device: _on(_NUMBERS, lambda x: x.flip(eqn.params["dimensions"]))(eqn, device),
    "pad": _pad,
    "dot_general": _dot,
    "sort": _sort,
    "dynamic_update_slice": _indexed(indexing.dynamic_update_slice),
    "gather": _indexed(indexing.gather),
    **dict.fromkeys(("scatter-add", "scatter_add"), _indexed(indexing.scatter_add)),
    "iota": _iota,
}


def has_torch_types(eqn: Equation) -> bool:
    return all(getattr(atom.aval, "dtype", None) in TO_TORCH for atom in (*eqn.invars, *eqn.outvars))


def may_be_view(eqn: Equation) -> bool:
    return eqn.primitive.name in _VIEWS and not _fills(eqn)


def is_reshape(eqn: Equation) -> bool:
    keeps_order = eqn.primitive.name in ("reshape", "squeeze", "broadcast_in_dim")
    return keeps_order and eqn.invars[0].aval.size == eqn.outvars[0].aval.size


def torch_function(eqn: Equation, device: torch.device) -> Function | None:
    """Return a function of tensors that does what `eqn` does, or None."""
    make = _VIEWS.get(eqn.primitive.name) or _OTHERS.get(eqn.primitive.name)
    return make(eqn, device) if make is not None and has_torch_types(eqn) else None
