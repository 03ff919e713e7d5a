"""What a call's program depends on: the arguments' structure, statics, shapes and dtypes, and the place."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from torch_pallas._private import jax_config, jaxprs, symbols, torch_state
from torch_pallas.backends.dtypes import TO_JAX, TO_TORCH
from torch_pallas.backends.place import runtime_of
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.keys.space import Space, left_out
from torch_pallas.bridge.keys.statics import Static
from torch_pallas.bridge.keys.trees import Tree
from torch_pallas.errors import KernelError, Location
from torch_pallas.targets import CPU, Target


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Signature:
    definition: Definition
    tree: Tree  # of (args, kwargs)
    specs: tuple[Spec, ...]  # one for each tensor
    device: torch.device
    target: Target
    settings: jax_config.Settings
    # The last keywords of `tree`, which tuning chose for these shapes and this target.
    tuned: tuple[str, ...] = ()
    version: int = -1  # of the globals that the function reads; by default, their present one

    # Inside tp.lower_step, the chip for which the graph is recorded. Its blocks decide what a forward saves.
    recorded_for: Target | None = None

    def __post_init__(self) -> None:
        if self.version < 0:
            object.__setattr__(self, "version", self.definition.watch.current())

    @property
    def shaped_for(self) -> Target:
        """The target that decides the program's operands and results."""
        return self.recorded_for or self.target

    @property
    def is_outdated(self) -> bool:
        return self.version != self.definition.watch.current()

    @property
    def callers_tree(self) -> Tree:
        """The call's structure without the static arguments that tuning added."""
        if not self.tuned:
            return self.tree
        positional, keywords = self.tree.children
        count = len(keywords.children) - len(self.tuned)
        return Tree(
            "tuple",
            None,
            (positional, Tree("dict", Static(_keywords(self.tree)[:count]), keywords.children[:count])),
        )

    @functools.cached_property
    def arguments(self) -> dict[str, tuple[Tree, range]]:
        """Each argument that was passed, in the function's order, with the positions of its tensors."""
        return arguments_of(self.definition, self.tree)

    @functools.cached_property
    def names(self) -> list[str]:
        """What the user calls each tensor."""
        return tensor_names(self.definition, self.tree)

    @functools.cached_property
    def mutated(self) -> tuple[int, ...]:
        """The positions of the tensors that are updated in place, in the order of their new values."""
        return mutated_of(self.definition, self.tree)


def caller() -> Location | None:
    return jaxprs.caller_location((torch_state.TORCH_FOLDER,))


def split(definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Tree, list[Any]]:
    """Return the structure of a call and its tensors."""
    tensors: list[torch.Tensor] = []
    try:
        return trees.flatten((tuple(args), dict(kwargs)), torch.Tensor, tensors), tensors
    except trees.Unhashable as error:
        raise _unhashable(definition, args, kwargs, error.args[0]) from None


def with_keywords(tree: Tree, statics: Mapping[str, object]) -> Tree:
    """Return the structure of a call that also passes these."""
    positional, keywords = tree.children
    added = [trees.flatten(value, torch.Tensor, []) for value in statics.values()]
    names = Static((*_keywords(tree), *statics))
    return Tree("tuple", None, (positional, Tree("dict", names, (*keywords.children, *added))))


def left_to_tune(definition: Definition, tree: Tree) -> Space:
    """Return the part of the kernel's `tune=` that the call does not fix."""
    if not definition.tune:
        return ()
    return left_out(definition.tune, definition.signature, len(tree.children[0].children), _keywords(tree))


def _keywords(tree: Tree) -> tuple[str, ...]:
    context = tree.children[1].context
    assert context is not None
    return tuple(context.value)


def signature_of(
    definition: Definition, tree: Tree, tensors: Sequence[torch.Tensor], simulated: Target | None
) -> Signature:
    device = _common_device(definition, tree, tensors)
    for position, tensor in enumerate(tensors):
        if type(tensor).__name__ == "DTensor":
            raise KernelError(
                f"Argument `{tensor_names(definition, tree)[position]}` of {definition.name} is a DTensor.",
                location=caller(),
                remedy="Run the kernel on each shard with tp.sharded(kernel, mesh, in_specs=..., out_specs=...), "
                "or pass .full_tensor().",
            )
    if simulated is not None and device.type not in ("cpu", "meta"):
        raise KernelError(
            f"{definition.name} was called on {device.type} tensors under tp.simulate, which takes CPU tensors.",
            location=caller(),
            remedy="Move the tensors with .cpu(), or make this call outside tp.simulate.",
        )
    absent = device.type == "meta" or (device.type == "cuda" and not torch.cuda.is_available())
    target = simulated or (CPU if absent else runtime_of(device).target_of(device))
    return Signature(
        definition, tree, specs_of(definition, tree, tensors), device, target, jax_config.current()
    )


def signature_of_arrays(definition: Definition, tree: Tree, arrays: Sequence[Any]) -> Signature:
    """Return the signature of a call that is made on JAX's values, inside the trace of another."""
    specs = tuple(Spec(tuple(array.shape), TO_TORCH[array.dtype]) for array in arrays)
    return Signature(definition, tree, specs, torch.device("cpu"), CPU, jax_config.current())


def specs_of(definition: Definition, tree: Tree, tensors: Sequence[torch.Tensor]) -> tuple[Spec, ...]:
    for position, tensor in enumerate(tensors):
        if tensor.dtype not in TO_JAX or tensor.layout != torch.strided or tensor.is_nested:
            kind = "nested" if tensor.is_nested else tensor.layout if tensor.dtype in TO_JAX else tensor.dtype
            raise KernelError(
                f"Argument `{tensor_names(definition, tree)[position]}` of {definition.name} is a {kind} "
                "tensor, and JAX has no such array.",
                location=caller(),
                remedy="Convert it to a dense tensor of an ordinary dtype.",
            )
    return tuple(Spec(tuple(map(symbols.hint_of, tensor.shape)), tensor.dtype) for tensor in tensors)


def _common_device(definition: Definition, tree: Tree, tensors: Sequence[torch.Tensor]) -> torch.device:
    devices = [tensor.device for tensor in tensors] or [torch.get_default_device()]
    if len(set(devices)) > 1:
        raise KernelError(
            f"The tensors passed to {definition.name} are on different devices.",
            location=caller(),
            details=[
                f"`{name}` is on {device}" for name, device in zip(tensor_names(definition, tree), devices)
            ],
            remedy="Move them to one device with .to(device).",
        )
    return devices[0]


def _named(definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments by name, in the function's order. Those in *args are named `args[0]` and so on."""
    to_tune = dict(left_out(definition.tune, definition.signature, len(args), list(kwargs)))
    try:
        bound = definition.signature.bind(*args, **kwargs, **to_tune)
    except TypeError as error:
        is_method = next(iter(definition.signature.parameters), None) == "self"
        raise KernelError(
            f"{definition.name}{definition.signature} was called wrongly: {error}.",
            location=caller(),
            remedy="A kernel is not a method: drop `self`, and pass it what it needs." if is_method else None,
        ) from None
    named = {}
    for name, value in bound.arguments.items():
        kind = definition.signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            named.update({f"{name}[{position}]": item for position, item in enumerate(value)})
        else:
            named.update(value if kind is inspect.Parameter.VAR_KEYWORD else {name: value})
    return {name: value for name, value in named.items() if name not in to_tune}


def arguments_of(definition: Definition, tree: Tree) -> dict[str, tuple[Tree, range]]:
    positional, keywords = tree.children
    placed, start = [], 0
    for child in (*positional.children, *keywords.children):
        placed.append((child, range(start, start := start + len(trees.leaf_paths(child)))))
    count = len(positional.children)
    return _named(definition, placed[:count], dict(zip(_keywords(tree), placed[count:])))


def mutated_of(definition: Definition, tree: Tree) -> tuple[int, ...]:
    arguments = arguments_of(definition, tree)
    return tuple(
        position for name in definition.mutates if name in arguments for position in arguments[name][1]
    )


def tensor_names(definition: Definition, tree: Tree) -> list[str]:
    names: dict[int, str] = {}
    for name, (child, positions) in arguments_of(definition, tree).items():
        names.update(zip(positions, trees.leaf_paths(child, name)))
    return [names[position] for position in range(len(names))]


def _unhashable(
    definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any], value: object
) -> KernelError:
    if isinstance(value, torch.fx.Proxy):
        return KernelError(
            f"torch.fx.symbolic_trace cannot look inside {definition.name}, which needs real shapes.",
            location=caller(),
            remedy=f'Call torch.fx.wrap("{definition.name}") in the module that calls it, or use torch.export.',
        )

    def is_at_fault(argument: object) -> bool:
        try:
            trees.flatten(argument, torch.Tensor, [])
        except trees.Unhashable:
            return True
        return False

    name = next(name for name, argument in _named(definition, args, kwargs).items() if is_at_fault(argument))
    return KernelError(
        f"Argument `{name}` of {definition.name} holds an unhashable {type(value).__name__}. Whatever is not a "
        "torch tensor is static: it is part of the cache key, and must be hashable.",
        location=caller(),
        remedy="Pass it as a torch tensor, for instance with torch.as_tensor or torch.from_dlpack."
        if hasattr(value, "__array__")
        else "Use a tuple, a frozenset or a frozen dataclass.",
    )
