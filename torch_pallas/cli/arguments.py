"""Read a kernel's arguments from the command line. Nothing that is typed is run as code."""

import ast
import functools
import inspect
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import torch

from torch_pallas.backends.dtypes import TO_JAX
from torch_pallas.bridge.kernel import Kernel
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.signature import Spec, arguments_of, left_to_tune
from torch_pallas.bridge.keys.space import checked_space
from torch_pallas.bridge.tuning.running import is_table
from torch_pallas.cli import tensors
from torch_pallas.cli.loading import load
from torch_pallas.cli.request import WrongCall
from torch_pallas.cli.tensors import Described
from torch_pallas.errors import KernelError

_TENSOR = r"([A-Za-z_][\w.]*)\s*\[([^\[\]]*)\]"
_ALONE = re.compile(_TENSOR + r"(?:\s*[=:](.*))?", re.DOTALL)
# Strings are matched first, so that their text is left alone.
_NESTED = re.compile(r"""('[^']*'|"[^"]*")|""" + _TENSOR + r"(?:\s*=\s*(\[[^\]]*\]|[\w.+-]+))?")
_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf, "nan": math.nan}
_MODULES = {"jax": jax, "jnp": jax.numpy, "lax": jax.lax, "np": np, "math": math, "torch": torch}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: lambda base, power: base**power if abs(power) < 1000 else math.pow(base, power),
}
_CONTAINERS: dict[type, type] = {ast.Tuple: tuple, ast.List: list}


@dataclass(frozen=True)
class Invocation:
    """A kernel with its arguments, whose tensors have no values yet."""

    kernel: Kernel[Any]
    tree: trees.Tree
    tensors: list[Described]

    def given(self, values: Sequence[torch.Tensor]) -> tuple[Kernel[Any], tuple[Any, ...], dict[str, Any]]:
        """Return the first three arguments of `tp.lower` or `tp.check_backward`."""
        args, kwargs = trees.rebuild(self.tree, iter(values))
        return self.kernel, args, kwargs

    @property
    def abstract(self) -> tuple[Kernel[Any], tuple[Any, ...], dict[str, Any]]:
        """Meta tensors, but for the integers whose values were given, which an estimate reads."""
        generator = torch.Generator().manual_seed(0)
        has_values = lambda each: each.fill and is_table(Spec(each.shape, each.dtype))
        return self.given(
            [tensors.filled(t, t.fill or "", generator) if has_values(t) else t.meta for t in self.tensors]
        )


def invocation(reference: str, words: Sequence[str], space: Sequence[str] = ()) -> Invocation:
    """`space` holds words such as `block=128,256`, which add to the kernel's own `tune=`."""
    kernel, module = load(reference)
    if space:
        kernel = _with_space(kernel, space, vars(module))
    args, kwargs = parse(words, vars(module), kernel.definition.signature.parameters)
    described: list[Described] = []
    try:
        tree = trees.flatten((tuple(args), kwargs), Described, described)
        arguments_of(kernel.definition, tree)
    except trees.Unhashable as error:
        raise WrongCall(f"A {type(error.args[0]).__name__} cannot be a static argument.") from None
    except KernelError as error:
        remedy = 'Give each tensor as one quoted word, such as "f32[8, 128]", and each keyword as name=value.'
        raise WrongCall(error.summary, location=kernel.definition.location, remedy=remedy) from None
    if fixed := _space(space, vars(module)).keys() - dict(left_to_tune(kernel.definition, tree)).keys():
        raise WrongCall(f"`{min(fixed)}` is both in the space and among the arguments.")
    if not described and any(isinstance(arg, str | tuple | list | int) for arg in args):
        raise WrongCall(f"None of {' '.join(words)} is a tensor.", remedy='Write a tensor as "f32[8, 128]".')
    return Invocation(kernel, tree, described)


def _with_space(kernel: Kernel[Any], words: Sequence[str], namespace: Mapping[str, Any]) -> Kernel[Any]:
    definition, space = kernel.definition, _space(words, namespace)
    try:
        added = checked_space(space, definition.name, definition.signature, definition.location)
    except KernelError as error:
        raise WrongCall(error.summary, location=error.location, remedy=error.remedy) from None
    return Kernel(replace(definition, tune=tuple((dict(definition.tune) | dict(added)).items())))


def _space(words: Sequence[str], namespace: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
    space: dict[str, Sequence[Any]] = {}
    for word in words:
        name, equals, text = (part.strip() for part in word.partition("="))
        if not equals or not name.isidentifier():
            raise WrongCall(
                f"Cannot read the space {word!r}.", remedy="Write it as --space block=128,256,512."
            )
        if name in space:
            raise WrongCall(f"`{name}` is given twice.")
        if re.search(r"[(\[]", text):
            values = _value(text, namespace)
            space[name] = values if isinstance(values, tuple | list) else [values]
        else:
            tensors.refuse_thousands(text, word)
            space[name] = [_value(part.strip(), namespace) for part in text.split(",") if part.strip()]
        if any(isinstance(value, Described) for value in space[name]):
            raise WrongCall(f"A value of `{name}` is a tensor, and only static arguments are tuned.")
    return space


def parse(
    words: Sequence[str],
    namespace: Mapping[str, Any],
    parameters: Mapping[str, inspect.Parameter] | None = None,
) -> tuple[list[Any], dict[str, Any]]:
    """`namespace` is the kernel's module, where dotted names such as `Mode.FAST` are looked up."""
    args: list[Any] = []
    kwargs, parameters = {}, parameters or {}
    positional = (p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD))
    for word in _rejoined(words):
        keyword = re.fullmatch(r"([^\W\d]\w*)\s*=(.*)", word, re.DOTALL)
        text = word if keyword is None else keyword[2].strip()
        _refuse_comma_in_number(
            text, next(positional, None) if keyword is None else parameters.get(keyword[1])
        )
        if keyword is None:
            args.append(_value(text, namespace))
        elif keyword[1] in kwargs:
            raise WrongCall(f"`{keyword[1]}` is given twice.")
        else:
            kwargs[keyword[1]] = _value(text, namespace)
    return args, kwargs


def _refuse_comma_in_number(text: str, parameter: inspect.Parameter | None) -> None:
    """`8,128` is a tuple, but not where the function takes a number, or where its parts look like one number's."""
    if not re.fullmatch(r"[+-]?[\d.]+(,[\d.]+)+([eE][+-]?\d+)?", text):
        return
    tensors.refuse_thousands(text, text)
    takes_number = parameter is not None and (
        parameter.annotation in (int, float, "int", "float")
        or (parameter.annotation is parameter.empty and type(parameter.default) in (int, float))
    )
    if takes_number or re.fullmatch(r"[+-]?(\d{1,3}(,\d{3})+\.\d*|\d+,\d+[eE].*)", text):
        raise WrongCall(
            f"{text} is ambiguous: its comma may be part of one number, or separate the items of a tuple.",
            remedy=f"Write a number as 1000 or 0.5, and a tuple as ({text.replace(',', ', ')}).",
        )


def _rejoined(words: Sequence[str]) -> list[str]:
    """The shell splits an unquoted `f32[8, 128]` at its space."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1].count("[") > joined[-1].count("]"):
            word = f"{joined.pop()} {word}"
        joined.append(word.strip())
    return joined


def _value(text: str, namespace: Mapping[str, Any]) -> Any:
    if text.startswith("@"):
        return tensors.from_file(text[1:])
    if alone := _ALONE.fullmatch(text):
        return tensors.described(*alone.groups())
    if re.fullmatch(r"[1-9]\d*(x\d+)+", text):
        return tuple(map(int, text.split("x")))
    placeholders: dict[str, Described] = {}

    def hold(match: re.Match[str]) -> str:
        if match[1] is not None:
            return match[1]
        placeholders[name := f"_tensor_{len(placeholders)}"] = tensors.described(*match.groups()[1:])
        return name

    source = _NESTED.sub(hold, text)
    tensors.refuse_thousands(_NESTED.sub("_", source), text)
    try:
        return _evaluate(ast.parse(source, mode="eval").body, placeholders, namespace)
    except (SyntaxError, ValueError, TypeError, ArithmeticError):
        if re.fullmatch(r"(?!\d)[\w./-]*", text):
            return text
    raise WrongCall(
        f"Cannot read the argument {text!r}.",
        remedy='Write a tensor as "f32[8, 128]", and anything else as a Python literal, such as 1e-6 or (8, 128).',
    )


def _evaluate(
    node: ast.AST | None, placeholders: Mapping[str, Described], namespace: Mapping[str, Any]
) -> Any:
    inner = functools.partial(_evaluate, placeholders=placeholders, namespace=namespace)
    if isinstance(node, ast.Constant):
        return node.value
    if isinstance(node, ast.Tuple | ast.List):
        return _CONTAINERS[type(node)](map(inner, node.elts))
    if isinstance(node, ast.Dict):
        return {inner(key): inner(value) for key, value in zip(node.keys, node.values)}
    if isinstance(node, ast.UnaryOp | ast.BinOp) and type(node.op) in _OPERATORS:
        operands = [*map(inner, [node.operand] if isinstance(node, ast.UnaryOp) else [node.left, node.right])]
        if all(isinstance(operand, int | float) for operand in operands):
            return _OPERATORS[type(node.op)](*operands)
    if isinstance(node, ast.Name | ast.Attribute):
        name = ast.unparse(node)
        return placeholders[name] if name in placeholders else _named(name, namespace)
    raise ValueError


def _named(name: str, namespace: Mapping[str, Any]) -> Any:
    root, *attributes = name.split(".")
    # A bare `half` or `long` is more likely a mode than a dtype.
    if (dtype := tensors.dtype_called(name)) is not None and (attributes or re.search(r"\d", name)):
        return TO_JAX[dtype]
    owner = namespace.get(root, _MODULES.get(root))
    if not attributes or owner is None:
        return _WORDS.get(name.lower(), name)
    try:
        return functools.reduce(getattr, attributes, owner)
    except AttributeError as error:
        raise WrongCall(f"Cannot read the argument {name}: {error}.") from None
