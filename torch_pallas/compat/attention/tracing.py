"""Trace a `score_mod` or a `mask_mod`, which is a torch function of scalars, into a list of steps.

    lambda s, b, h, q, kv: s + slopes[h]      score, batch, head, query, key, load(slopes, head), add(score, load)

The function is called on symbols that record what is done to them. Whatever it does to other tensors alone is ordinary
torch code, and each tensor that meets a symbol becomes an operand of the kernel. This is plain Python that Dynamo
can follow, so the same trace serves `torch.compile`. `mods.py` evaluates the steps.
"""

import json
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from torch_pallas.bridge.keys.signature import caller
from torch_pallas.errors import UnsupportedError

POSITIONS = ("batch", "head", "query", "key")
_MOST_UNROLLED = 16
_FOLDS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_FOLDS |= {"all": "logical_and", "any": "logical_or"}


class Mod(NamedTuple):
    """A traced function. Exported programs store `steps`, so the meaning of a step never changes."""

    # JSON. Each step is [operation, dtype, *earlier steps], or ["constant", dtype, number], or
    # ["load", dtype, tensor, *steps of its indices]. The last one is the result.
    steps: str
    tensors: tuple[Any, ...]


def trace(
    function: Callable[..., Any],
    device: torch.device,
    score: torch.dtype | None = None,
    narrows: bool = False,
) -> Mod:
    """Trace a `mask_mod`, or with the dtype of its `score` a `score_mod`. `narrows` reads int64 tensors as int32."""
    tape = _Tape("mask_mod" if score is None else "score_mod", device, narrows)
    inputs = [tape.add(name, torch.int32) for name in POSITIONS]
    inputs = inputs if score is None else [tape.add("score", score), *inputs]
    if torch.compiler.is_dynamo_compiling():
        from torch_pallas._private import dynamo_operators  # noqa: F401

        with _Indexing():
            result = function(*inputs)
    else:
        result = function(*inputs)
    if score is None and _dtype_of(tape.operand(result)) != torch.bool:
        tape.refuse(f"returns {_dtype_of(tape.operand(result))}, and must return a bool")
    tape.add("cast", score or torch.bool, tape.cast(result, score or torch.bool).number)
    tensors = tuple([x if x.dtype == tape.dtype_of(x) else x.to(tape.dtype_of(x)) for x in tape.tensors])
    if torch.compiler.is_dynamo_compiling():
        from torch_pallas.bridge.calls.constants import constant

        return Mod(constant(_as_text, tuple(tape.steps)), tensors)
    return Mod(_as_text(tape.steps), tensors)


def _as_text(steps: Sequence[tuple[Any, ...]]) -> str:
    rows = [(name, str(dtype).removeprefix("torch."), *rest) for name, dtype, *rest in steps]
    return json.dumps(rows, separators=(",", ":"))


class _Tape:
    def __init__(self, role: str, device: torch.device, narrows: bool) -> None:
        self.role, self.device, self.narrows = role, device, narrows
        self.steps: list[tuple[Any, ...]] = []
        self.tensors: list[torch.Tensor] = []

    def refuse(self, fault: str, remedy: str | None = None) -> NoReturn:
        raise UnsupportedError(f"flex_attention: `{self.role}` {fault}.", location=caller(), remedy=remedy)

    def add(self, name: str, dtype: torch.dtype, *rest: Any) -> "_Symbol":
        self.steps.append((name, dtype, *rest))
        return _Symbol(self, len(self.steps) - 1, dtype)

    def operand(self, x: Any) -> Any:
        """Return `x` as a symbol or a Python number."""
        if isinstance(x, (_Symbol, bool, int, float)):
            return x
        if isinstance(x, (numbers.Real, torch.SymInt, torch.SymFloat)):
            return int(x) if isinstance(x, (numbers.Integral, torch.SymInt)) else float(x)
        if isinstance(x, torch.Tensor) and x.numel() == 1:
            return self.load(x.reshape(()) if x.ndim else x, ())
        if isinstance(x, _Rows) and math.prod(x.rest) == 1:
            return x[(0,) * len(x.rest)]
        if isinstance(x, (torch.Tensor, _Rows, _Vector)):
            shape = list(x.shape if isinstance(x, torch.Tensor) else x.rest)
            self.refuse(f"computes with a tensor of shape {shape}", "Index it down to one element first.")
        return self.refuse(f"uses {x!r} as a number")

    def cast(self, x: Any, dtype: torch.dtype) -> "_Symbol":
        x = self.operand(x)
        if not isinstance(x, _Symbol):
            return self.add("constant", dtype, x)
        return x if x.dtype == dtype else self.add("cast", dtype, x.number)

    def apply(self, name: str, operands: Sequence[Any], kind: str = "same") -> "_Symbol":
        """Promote the operands as torch does. `kind` says whether the result is of that type, a float or a bool."""
        operands = [self.operand(x) for x in operands]
        dtype = _promoted(operands)
        dtype = torch.float32 if kind == "float" and not dtype.is_floating_point else dtype
        steps = [self.cast(x, dtype).number for x in operands]
        return self.add(name, torch.bool if kind == "bool" else dtype, *steps)

    def load(self, tensor: torch.Tensor, indices: Sequence["_Symbol"]) -> "_Symbol":
        if tensor.device != self.device:
            if tensor.ndim or tensor.device.type != "cpu":
                self.refuse(f"reads a tensor on {tensor.device}, but the queries are on {self.device}")
            tensor = tensor.to(self.device)
        known = [number for number, other in enumerate(self.tensors) if other is tensor]
        if not known:
            self.tensors.append(tensor)
        number = known[0] if known else len(self.tensors) - 1
        return self.add("load", self.dtype_of(tensor), number, *[index.number for index in indices])

    def dtype_of(self, tensor: torch.Tensor) -> torch.dtype:
        return torch.int32 if self.narrows and tensor.dtype == torch.int64 else tensor.dtype

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], is_method: bool) -> Any:
        if name == "__getitem__":
            return _Rows(self, args[0], ())[args[1]]
        if any(_length(x) for x in args):
            return self.unrolled(name, args, kwargs, is_method)
        key = name[2:-2] if name.startswith("__") else name.removeprefix("special_")
        if name.startswith("__r") and key not in _OPERATIONS:
            key, args = key[1:], (args[1], args[0])
        elif key == "where" and is_method:  # x.where(condition, other)
            args = (args[1], args[0], *args[2:])
        if key not in _OPERATIONS or kwargs.get("out") is not None:
            self.refuse(
                f"calls `{name}`, which cannot be translated into the kernel",
                "Use element-wise operations and indexing, or compute that value beforehand and index it.",
            )
        kwargs = {keyword: x for keyword, x in kwargs.items() if keyword != "out"}
        args = args if args or key == "where" else (kwargs.pop("input"),)
        return _OPERATIONS[key](self, *args, **kwargs)

    def unrolled(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], is_method: bool) -> Any:
        """Do for each element what is done to short vectors, as in `(points[q] - points[kv]).square().sum()`."""
        lengths = [_length(x) for x in args]
        if any(length not in (0, max(lengths)) for length in lengths):
            self.refuse(f"calls `{name}` on vectors of different lengths")
        rows = [[x[n] if length else x for x, length in zip(args, lengths)] for n in range(max(lengths))]
        if name not in _FOLDS:
            return _Vector(self, [self.call(name, row, kwargs, is_method) for row in rows])
        total = self.operand(rows[0][0])
        total = self.cast(total, torch.int32) if name == "sum" and total.dtype == torch.bool else total
        for row in rows[1:]:
            total = self.call(_FOLDS[name], (total, row[0]), {}, False)
        return total / len(rows) if name == "mean" else total


def _length(x: Any) -> int:
    """Of a vector that is short enough to unroll, and else 0."""
    shape: Sequence[int] = (
        x.shape if isinstance(x, torch.Tensor) else x.rest if isinstance(x, (_Rows, _Vector)) else ()
    )
    return shape[0] if len(shape) == 1 and 1 < shape[0] <= _MOST_UNROLLED else 0


def _dtype_of(x: Any) -> torch.dtype:
    if isinstance(x, _Symbol):
        return x.dtype
    if isinstance(x, (bool, float)):
        return torch.bool if isinstance(x, bool) else torch.float32
    return torch.int32 if -(2**31) <= x < 2**31 else torch.int64


def _rank(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _promoted(operands: Sequence[Any]) -> torch.dtype:
    dtype = torch.bool
    for x in operands:
        dtype = torch.promote_types(dtype, x.dtype) if isinstance(x, _Symbol) else dtype
    for x in operands:  # a Python number counts only where it is of a higher kind, or would not fit
        own = _dtype_of(x)
        if _rank(own) > _rank(dtype) or (own == torch.int64 and _rank(dtype) == 1):
            dtype = own
    return dtype


class _Traced:
    tape: _Tape

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [x for group in given if isinstance(group, (tuple, list)) for x in group]
        tape = [x.tape for x in given if isinstance(x, _Traced)][0]  # noqa: RUF015 (for Dynamo)
        name = _BUILT_IN[function] if function in _BUILT_IN else function.__name__.split(".")[0]
        return tape.call(name, args, kwargs or {}, function is torch.Tensor.where)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: self.tape.call(name, (self, *args), kwargs, True)

    def __bool__(self) -> bool:
        self.tape.refuse(
            "needs the value of one of its arguments, as `if`, `and`, `or`, `min`, `max` and a list's index do",
            "Use torch.where, &, |, torch.minimum and torch.maximum, and index tensors.",
        )

    __index__ = __float__ = __bool__


class _Symbol(_Traced):
    """A scalar that the function computes."""

    shape, ndim, requires_grad = torch.Size(), 0, False

    def __init__(self, tape: _Tape, number: int, dtype: torch.dtype) -> None:
        self.tape, self.number, self.dtype, self.device = tape, number, dtype, tape.device


class _Rows(_Traced):
    """A tensor of which symbols have indexed the first dimensions, as in `bias[h]` of `bias[h][q, kv]`."""

    def __init__(self, tape: _Tape, tensor: torch.Tensor, indices: tuple[_Symbol, ...]) -> None:
        self.tape, self.tensor, self.indices = tape, tensor, indices
        self.rest = tensor.shape[len(indices) :]

    def __getitem__(self, index: Any) -> Any:
        items, tensor, indices = (
            list(index) if isinstance(index, tuple) else [index],
            self.tensor,
            self.indices,
        )
        kept = 0  # dimensions that slices have passed over
        for place, item in enumerate(items):
            dim = len(indices) + kept
            if item is Ellipsis:
                kept += tensor.ndim - dim - (len(items) - place - 1)
            elif dim >= tensor.ndim:
                self.tape.refuse(f"gives too many indices to a tensor of shape {list(self.tensor.shape)}")
            elif isinstance(item, slice):
                tensor, kept = tensor[(*[slice(None)] * dim, item)], kept + 1
            elif isinstance(item, int):
                tensor = tensor.select(dim, item)
            else:
                symbol = self.tape.operand(item)
                if _rank(_dtype_of(symbol)) != 1:
                    self.tape.refuse(f"indexes a tensor with {_dtype_of(symbol)}, which is not an integer")
                tensor = tensor.movedim(dim, len(indices)) if kept else tensor
                indices = (*indices, self.tape.cast(symbol, _dtype_of(symbol)))
        return (
            self.tape.load(tensor, indices)
            if len(indices) == tensor.ndim
            else _Rows(self.tape, tensor, indices)
        )


class _Vector(_Traced):
    def __init__(self, tape: _Tape, items: list[_Symbol]) -> None:
        self.tape, self.items, self.rest = tape, items, (len(items),)

    def __getitem__(self, index: int) -> _Symbol:
        return self.items[int(index)]


class _Indexing(torch.overrides.TorchFunctionMode):
    """Dynamo does not look for `__torch_function__` inside a tuple of indices."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [*args, *(kwargs or {}).values()]
        given += [x for group in given if isinstance(group, (tuple, list)) for x in group]
        if any(isinstance(x, _Traced) for x in given):
            return _Traced.__torch_function__(function, types, args, kwargs)
        return function(*args, **(kwargs or {}))


def _operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.tape.call(name, (self, *others), {}, True)


_BINARY = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
_OTHER = "eq ne lt le gt ge neg pos abs invert"
for _name in [*_BINARY.split(), *(f"r{name}" for name in _BINARY.split()), *_OTHER.split()]:
    setattr(_Traced, f"__{_name}__", _operator(f"__{_name}__"))
# Dynamo may pass one of these in place of a tensor's method, and cannot read its name.
_BUILT_IN = {
    getattr(operator, f"__{name}__"): f"__{name}__" for name in f"{_BINARY} {_OTHER} getitem".split()
}


def _step(name: str, kind: str) -> Callable[..., _Symbol]:
    def operation(tape: _Tape, *args: Any, other: Any = None, **options: Any) -> _Symbol:
        if options:
            tape.refuse(
                f"calls `{name}` with `{'`, `'.join(options)}`, which cannot be translated into the kernel"
            )
        return tape.apply(name, args if other is None else (*args, other), kind)

    return operation


def _logical(name: str) -> Callable[..., _Symbol]:
    return lambda tape, *args: tape.apply(name, [tape.cast(x, torch.bool) for x in args])


def _scaled(name: str) -> Callable[..., _Symbol]:
    def operation(tape: _Tape, x: Any, other: Any, alpha: Any = 1) -> _Symbol:
        return tape.apply(name, (x, other if alpha == 1 else tape.apply("mul", (other, alpha))))

    return operation


def _where(tape: _Tape, condition: Any, input: Any, other: Any) -> _Symbol:
    sides = [tape.operand(input), tape.operand(other)]
    dtype = _promoted(sides)
    return tape.add(
        "where", dtype, tape.cast(condition, torch.bool).number, *[tape.cast(x, dtype).number for x in sides]
    )


def _divide(tape: _Tape, x: Any, other: Any, rounding_mode: str | None = None) -> _Symbol:
    if rounding_mode is None:
        return tape.apply("divide", (x, other), "float")
    return tape.apply({"floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode], (x, other))


def _power(tape: _Tape, x: Any, exponent: Any) -> _Symbol:
    if not isinstance(exponent, (int, float)) or exponent not in (1, 2, 3, 4):
        return tape.apply("pow", (x, exponent))
    product = x = tape.cast(x, _promoted([tape.operand(x), exponent]))
    for _ in range(int(exponent) - 1):
        product = product * x
    return product


def _clamp(tape: _Tape, x: Any, min: Any = None, max: Any = None) -> Any:
    """At a bound the whole gradient goes to `x`, where `maximum` would halve it."""
    x = x if min is None else _where(tape, tape.apply("lt", (x, min), "bool"), min, x)
    return x if max is None else _where(tape, tape.apply("gt", (x, max), "bool"), max, x)


def _to(tape: _Tape, x: Any, *args: Any, **kwargs: Any) -> Any:
    given = [y.dtype if isinstance(y, (_Symbol, torch.Tensor)) else y for y in (*args, *kwargs.values())]
    dtypes = [y for y in given if isinstance(y, torch.dtype)]
    return tape.cast(x, dtypes[0]) if dtypes else x


def _filled(tape: _Tape, like: Any, size: Any, fill_value: Any, dtype: Any = None, **_: Any) -> _Symbol:
    if any(side != 1 for side in ((size,) if isinstance(size, int) else size)):
        tape.refuse(f"makes a tensor of shape {size}, where only scalars can be translated")
    return tape.cast(fill_value, dtype or like.dtype)


def _extreme(name: str) -> Callable[..., Any]:
    def operation(tape: _Tape, x: Any, other: Any = None) -> Any:
        if not isinstance(other, (_Traced, torch.Tensor)):
            return tape.call(f"{name[:3]} over a dimension", (x,), {}, False)
        return tape.apply(name, (x, other))

    return operation


def _gelu(tape: _Tape, x: Any, approximate: str = "none") -> _Symbol:
    inner = (
        (x * 0.5**0.5).erf()
        if approximate == "none"
        else ((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()
    )
    return 0.5 * x * (1 + inner)


def _softplus(tape: _Tape, x: Any, beta: float = 1.0, threshold: float = 20.0) -> _Symbol:
    return _where(
        tape, x * beta > threshold, x, _divide(tape, tape.apply("logaddexp", (x * beta, 0), "float"), beta)
    )


def _cast_to(dtype: torch.dtype) -> Callable[..., _Symbol]:
    return lambda tape, x: tape.cast(x, dtype)


_STEPS = {
    "same": "mul neg abs sign floor ceil trunc round remainder fmod floor_divide maximum minimum and or xor invert "
    "lshift rshift detach",
    "float": "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan atan2 sinh cosh tanh asinh "
    "acosh atanh sigmoid erf erfc logaddexp hypot",
    "bool": "eq ne lt le gt ge isnan isinf isfinite",
}
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {"int": torch.int32, "long": torch.int64, "short": torch.int16, "bool": torch.bool}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _step(name, kind) for kind, names in _STEPS.items() for name in names.split()},
    **{name: _cast_to(dtype) for name, dtype in _CASTS.items()},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    "logical_not": _logical("invert"),
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "rsub": lambda tape, x, other: tape.apply("sub", (other, x)),
    "div": _divide,
    "pow": _power,
    "square": lambda tape, x: x * x,
    "reciprocal": lambda tape, x: 1 / x,
    "max": _extreme("maximum"),
    "min": _extreme("minimum"),
    "clamp": _clamp,
    "clamp_min": lambda tape, x, min: _clamp(tape, x, min),
    "clamp_max": lambda tape, x, max: _clamp(tape, x, None, max),
    "where": _where,
    "masked_fill": lambda tape, x, mask, value: _where(tape, mask, tape.cast(value, x.dtype), x),
    "lerp": lambda tape, x, end, weight: x + weight * (end - x),
    "relu": lambda tape, x, inplace=False: _where(tape, x <= 0, 0, x),
    "leaky_relu": lambda tape, x, negative_slope=0.01, inplace=False: _where(
        tape, x > 0, x, x * negative_slope
    ),
    "hardtanh": lambda tape, x, min_val=-1.0, max_val=1.0, inplace=False: _clamp(tape, x, min_val, max_val),
    "silu": lambda tape, x, inplace=False: x * x.sigmoid(),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid": lambda tape, x: -tape.apply("logaddexp", (-x, 0), "float"),
    "to": _to,
    "pos": lambda tape, x, **_: x,
    "new_full": _filled,
    "new_ones": lambda tape, x, size, **kwargs: _filled(tape, x, size, 1, **kwargs),
    "new_zeros": lambda tape, x, size, **kwargs: _filled(tape, x, size, 0, **kwargs),
    "new_tensor": lambda tape, x, data, **kwargs: _filled(tape, x, (), data, **kwargs),
    "full_like": lambda tape, x, fill_value, **kwargs: _filled(tape, x, (), fill_value, **kwargs),
    "ones_like": lambda tape, x, **kwargs: _filled(tape, x, (), 1, **kwargs),
    "zeros_like": lambda tape, x, **kwargs: _filled(tape, x, (), 0, **kwargs),
}
_SYNONYMS = {
    "div": "truediv true_divide divide",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "mul": "multiply",
    "sub": "subtract",
    "neg": "negative",
    "abs": "absolute",
    "sigmoid": "expit",
    "clamp": "clip",
    "to": "type type_as",
    "pos": "clone contiguous positive",
    "invert": "bitwise_not",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")},
}
_OPERATIONS |= {other: _OPERATIONS[name] for name, others in _SYNONYMS.items() for other in others.split()}
