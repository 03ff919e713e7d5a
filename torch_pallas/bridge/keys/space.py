"""The values to try for each static argument."""

import inspect
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from torch_pallas.bridge.keys import trees
from torch_pallas.errors import KernelError, Location

Space = tuple[tuple[str, tuple[object, ...]], ...]
Statics = dict[str, object]

_MOST_CANDIDATES = 10_000
_EXAMPLE = 'Give each static argument its values, as in {"block": (128, 256, 512)}.'


def checked_space(space: object, name: str, signature: inspect.Signature, location: Location | None) -> Space:
    """Return what the user gave as the space of the function `name`, or say what is wrong with it."""

    def fault(what: str, remedy: str | None = _EXAMPLE) -> KernelError:
        return KernelError(f"Cannot tune {name}: {what}.", location=location, remedy=remedy)

    if not isinstance(space, Mapping):
        raise fault(f"the space is {space!r}, not a dict")
    if not space:
        raise fault("the space is empty")
    parameters = signature.parameters.values()
    keywords = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    others = [p.name for p in parameters if p.name not in keywords]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    checked = []
    for parameter, given in space.items():
        if parameter not in keywords and not (
            takes_any and isinstance(parameter, str) and parameter not in others
        ):
            raise fault(
                f"it has no keyword parameter {parameter!r}", f"It has {', '.join(keywords) or 'none'}."
            )
        values = given.tolist() if isinstance(given, np.ndarray) else given
        if not isinstance(values, Sequence) or isinstance(values, str | bytes):
            raise fault(f"`{parameter}` has {given!r} where a tuple, list or range of values belongs")
        if not values:
            raise fault(f"`{parameter}` has no values")
        distinct: dict[trees.Tree, object] = {}
        for value in values[: _MOST_CANDIDATES + 1]:
            tensors: list[torch.Tensor] = []
            try:
                distinct.setdefault(trees.flatten(value, torch.Tensor, tensors), value)
            except trees.Unhashable:
                raise fault(f"the value {value!r} of `{parameter}` is not hashable") from None
            if tensors:
                raise fault(f"a value of `{parameter}` holds a tensor, and only static arguments are tuned")
        checked.append((parameter, tuple(distinct.values())))
    if math.prod(len(values) for _, values in checked) > _MOST_CANDIDATES:
        raise fault(
            f"the space has over {_MOST_CANDIDATES:,} candidates", "Give fewer values, such as powers of two."
        )
    return tuple(checked)


def candidates_of(space: Space) -> list[Statics]:
    names = [name for name, _ in space]
    return [dict(zip(names, values)) for values in itertools.product(*(values for _, values in space))]


def defaults_of(space: Space, signature: inspect.Signature) -> Statics | None:
    """The function's own values for the space's parameters, if it has one for each."""
    known = {name: p.default for name, p in signature.parameters.items() if p.default is not p.empty}
    return {name: known[name] for name, _ in space} if all(name in known for name, _ in space) else None


def left_out(space: Space, signature: inspect.Signature, count: int, keywords: Sequence[str]) -> Space:
    """The part of the space that a call with `count` positional arguments and these keywords does not fix."""
    positional = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    given = {*positional[:count], *keywords}
    return tuple(entry for entry in space if entry[0] not in given)
