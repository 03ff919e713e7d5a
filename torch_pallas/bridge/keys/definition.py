"""What the user wrote: the function, its options and its backward."""

import functools
import inspect
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from torch_pallas.bridge.keys.globals import Watch
from torch_pallas.bridge.keys.space import Space, checked_space
from torch_pallas.errors import KernelError, Location

NAMESPACE, OWN_NAMESPACE = "torch_pallas", "torch_pallas_compat"
Mutates = Sequence[str] | Mapping[str, int | str | None]


@dataclass(frozen=True, eq=False)
class Definition:
    """A kernel's function and options. A new option also needs a keyword of `tp.kernel` and a key in `Options`."""

    function: Callable[..., Any]
    op_name: str  # "namespace::name"
    mutates: tuple[str, ...] = ()
    fallback: bool = False
    rule: Callable[..., Any] | None = None  # from @kernel.backward
    autocast: bool | torch.dtype = False  # True stands for the ambient dtype
    optimize: bool | None = None  # None: only repairs and derived kernels take faster forms
    tune: Space = ()
    new_values: tuple[
        int | str | None, ...
    ] = ()  # for each name in `mutates`, the result that the user named
    # Whether it comes from a file of format 1, in which new values with no alias are the first results.
    is_from_format_1: bool = False
    validate: Callable[..., None] | None = None  # takes the call's own arguments, where they are CPU tensors

    @property
    def options(self) -> dict[str, object]:
        """The fields that differ from their defaults. Pickles hold these by name."""
        return {f.name: getattr(self, f.name) for f in fields(self)[2:] if getattr(self, f.name) != f.default}

    @property
    def is_ours(self) -> bool:
        """Whether it is one of compat's kernels."""
        return self.op_name.startswith(f"{OWN_NAMESPACE}::")

    @functools.cached_property
    def watch(self) -> Watch:
        """The globals and closure values that its traces have read."""
        return Watch()

    def wrapped_in(self, function: Callable[..., Any]) -> "Definition":
        """Return the kernel of a function that calls this one, with its backward, and gives the new values first."""
        return replace(self, function=function, rule=None, new_values=tuple(range(len(self.mutates))))

    @property
    def name(self) -> str:
        return self.op_name.partition("::")[2]

    @functools.cached_property
    def location(self) -> Location | None:
        return location_of(self.function)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.function)
        except ValueError:
            return inspect.signature(lambda *args, **kwargs: None)

    @functools.cached_property
    def op(self) -> Any:
        """The custom op's overload packet."""
        return getattr(getattr(torch.ops, self.op_name.partition("::")[0]), self.name)


def define(
    function: Callable[..., Any],
    name: str | None,
    mutates: Mutates = (),
    fallback: bool = False,
    tune: object = None,
    **later: Any,
) -> Definition:
    """Check the arguments of `tp.kernel`."""
    if not callable(function):
        raise KernelError(
            f"tp.kernel takes a function, but got {function!r}.",
            remedy='Pass options by keyword, as in @tp.kernel(name="mylib::rms_norm").',
        )
    if name is None:
        own = getattr(innermost(function), "__name__", type(function).__name__)
        name = re.sub(r"\W", "_", own.strip("<>_"), flags=re.ASCII)
        # torch's schema parser refuses Python's keywords, and its namespaces have attributes of their own.
        name = name if _is_usable(name) else f"kernel_{name}"
    op_name = name if "::" in str(name) else f"{NAMESPACE}::{name}"
    if not isinstance(name, str) or op_name.count("::") != 1 or not all(map(_is_usable, op_name.split("::"))):
        raise KernelError(
            f"{name!r} cannot name a torch op.",
            location=location_of(function),
            remedy='Use two identifiers, as in name="mylib::rms_norm".',
        )
    names = (mutates,) if isinstance(mutates, str) else tuple(mutates)
    new_values = tuple(mutates.values()) if isinstance(mutates, Mapping) else ()
    definition = Definition(function, op_name, names, fallback, new_values=new_values, **later)
    for argument, key in zip(names, new_values):
        if isinstance(key, bool) or not isinstance(key, int | str | None):
            raise KernelError(
                f"mutates gives {key!r} for {argument!r}, which is not the index or the key of a result.",
                location=definition.location,
            )
    cast = definition.autocast
    if not isinstance(cast, bool) and not (isinstance(cast, torch.dtype) and cast.is_floating_point):
        raise KernelError(
            f"autocast={cast!r} is not True, False or a floating torch dtype.",
            location=definition.location,
            remedy="Use autocast=torch.bfloat16, or autocast=True for the dtype of the torch.autocast block.",
        )
    if not isinstance(definition.optimize, bool | None):
        raise KernelError(
            f"optimize={definition.optimize!r} is not True, False or None.", location=definition.location
        )
    for position, argument in enumerate(definition.mutates):
        if argument not in definition.signature.parameters or argument in definition.mutates[:position]:
            raise KernelError(
                f"mutates names {argument!r} {'twice' if argument in definition.signature.parameters else 'wrongly'}: "
                f"the parameters of {definition.name} are {', '.join(definition.signature.parameters)}.",
                location=definition.location,
            )
    if tune is None:
        return definition
    return replace(
        definition, tune=checked_space(tune, definition.name, definition.signature, definition.location)
    )


def _is_usable(name: str) -> bool:
    reserved = keyword.iskeyword(name) or name in ("name", "none", "pass", "assert")
    return name.isascii() and name.isidentifier() and not reserved and not name.startswith("__")


def innermost(function: Callable[..., Any]) -> Callable[..., Any]:
    """Look through `functools.partial` and decorators."""
    function = inspect.unwrap(function)
    return innermost(function.func) if isinstance(function, functools.partial) else function


def location_of(function: Callable[..., Any]) -> Location | None:
    code = getattr(innermost(function), "__code__", None)
    if code is None:
        return None
    # The code object starts at the first decorator, and the `def` line says more.
    first, *later = (Location(code.co_filename, code.co_firstlineno + offset) for offset in range(12))
    if not first.source.startswith("@"):
        return first
    return next((line for line in later if line.source.startswith("def ")), first)
