"""Line up `in_specs` and `out_specs`, written as for `mark_sharding`, with a call's tensors."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.keys.signature import arguments_of, caller
from torch_pallas.bridge.keys.trees import Tree
from torch_pallas.errors import KernelError
from torch_pallas.sharding.axes import Axes

# For each dimension of a tensor, the mesh axes that it is split over.
Split = tuple[tuple[str, ...], ...]

_FORM = (
    "A spec has one entry for each dimension: None, a mesh axis or a tuple of axes, as in ('data', None). "
    "None alone means replicated."
)


class _Misfit(Exception):
    """`args[0]` says why one reading of the specs does not fit."""


@dataclass(frozen=True)
class Specs:
    axes: Axes
    inputs: Any
    outputs: Any

    def of_arguments(self, definition: Definition, tree: Tree, ranks: Sequence[int]) -> list[Split]:
        arguments = arguments_of(definition, tree)

        def read(entries: Mapping[str, Any]) -> list[Split]:
            splits: dict[int, Split] = {}
            for name, (child, positions) in arguments.items():
                if positions and name not in entries:
                    raise _Misfit(f"there is none for `{name}`")
                own = iter([ranks[position] for position in positions])
                splits.update(zip(positions, self._match(entries.get(name), child, name, own)))
            return [splits[position] for position in range(len(ranks))]

        remedy = f"Give one spec for each argument, in order, or a dict by name. {_FORM}"
        faults = []
        for entries in self._readings(definition, arguments):
            try:
                return read(entries)
            except _Misfit as misfit:
                faults.append(misfit.args[0])
        count = sum(bool(positions) for _, positions in arguments.values())
        fault = faults[0] if faults else f"it takes {count} tensor arguments, and they are {self.inputs!r}"
        raise KernelError(
            f"The in_specs of {definition.name} do not fit: {fault}.", location=caller(), remedy=remedy
        )

    def of_results(
        self, definition: Definition, readings: Sequence[tuple[Tree, Sequence[int]]]
    ) -> list[Split]:
        """Return the splits for the first of the (structure, ranks) that `out_specs` describes."""
        faults = []
        for tree, ranks in readings:
            # torch_xla's own shard_map wraps the spec of a lone result in a tuple.
            for shape in (tree, Tree("tuple", None, (tree,))):
                try:
                    return self._match(self.outputs, shape, "result", iter(ranks), shared=shape is tree)
                except _Misfit as misfit:
                    faults.append(misfit.args[0])
        raise KernelError(
            f"The out_specs of {definition.name} do not fit: {faults[0]}.",
            location=caller(),
            remedy=f"Give out_specs the structure of the result. {_FORM}",
        )

    def _readings(
        self, definition: Definition, arguments: Mapping[str, tuple[Tree, range]]
    ) -> Iterator[Mapping[str, Any]]:
        """Yield each way in which `in_specs` may name the arguments."""
        parameters = definition.signature.parameters
        holding = [name for name, (_, positions) in arguments.items() if positions]
        if isinstance(self.inputs, Mapping):
            yield self.inputs
            return
        if _is_sequence(self.inputs):
            starred = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values())
            every = list(arguments if starred else parameters)
            for names in (every[: len(self.inputs)], list(arguments), holding):
                if len(names) == len(self.inputs):
                    entries = dict(zip(names, self.inputs))
                    static = [
                        name for name in arguments if name not in holding and arguments[name][0] != trees.NONE
                    ]
                    if not any(entries.get(name) for name in static):
                        yield entries
        if len(holding) == 1 or not _is_sequence(self.inputs):
            yield dict.fromkeys(holding, self.inputs)

    def _match(
        self, spec: Any, tree: Tree, path: str, ranks: Iterator[int], shared: bool = True
    ) -> list[Split]:
        """With `shared`, one spec may stand for every tensor in `tree`."""
        own = [next(ranks) for _ in trees.leaf_paths(tree)]
        if tree.kind == "leaf" or not own:
            return [self._split(spec, path, rank) for rank in own]
        parts, steps = _parts(spec, tree), trees.child_paths(tree)
        try:
            if parts is None:
                raise _Misfit(f"`{path}` holds {len(tree.children)} items, and its spec is {spec!r}")
            rest = iter(own)
            return [
                s
                for p, c, step in zip(parts, tree.children, steps)
                for s in self._match(p, c, path + step, rest)
            ]
        except _Misfit as misfit:
            try:
                if shared:
                    return [self._split(spec, path, rank) for rank in own]
            except _Misfit:
                pass
            raise misfit from None

    def _split(self, spec: Any, path: str, rank: int) -> Split:
        if spec is None or isinstance(spec, jax.sharding.PartitionSpec) or spec in ((), []):
            spec = (*(spec or ()), *[None] * (rank - len(spec or ())))
        if not _is_sequence(spec) or len(spec) != rank:
            raise _Misfit(f"`{path}` has {rank} dimensions, and its spec is {spec!r}")
        entries = [() if entry is None else entry if _is_sequence(entry) else (entry,) for entry in spec]
        split = tuple(tuple(self._axis(axis, path) for axis in entry) for entry in entries)
        if len(used_axes([split])) < sum(map(len, split)):
            raise _Misfit(f"the spec of `{path}`, {spec!r}, uses a mesh axis twice")
        return split

    def _axis(self, axis: Any, path: str) -> str:
        names = self.axes.names
        if type(axis) is int and 0 <= axis < len(names):
            return names[axis]
        if not isinstance(axis, str) or axis not in names:
            raise _Misfit(f"the spec of `{path}` has {axis!r}, which is not an axis of the mesh {self.axes}")
        return axis


def used_axes(splits: Sequence[Split]) -> frozenset[str]:
    return frozenset(axis for split in splits for axes in split for axis in axes)


def _is_sequence(spec: Any) -> bool:
    return isinstance(spec, tuple | list) and not isinstance(spec, jax.sharding.PartitionSpec)


def _parts(spec: Any, tree: Tree) -> Sequence[Any] | None:
    """Return the spec of each child of `tree`, or None if `spec` has another structure."""
    if isinstance(spec, Mapping):
        by_step = {step: part for key, part in spec.items() for step in (f"[{key!r}]", f".{key}")}
        steps = trees.child_paths(tree)
        missing = [
            step
            for step, child in zip(steps, tree.children)
            if step not in by_step and trees.leaf_paths(child)
        ]
        return None if missing else [by_step.get(step) for step in steps]
    fields = dataclasses.fields(spec) if dataclasses.is_dataclass(spec) else ()
    items = spec if _is_sequence(spec) else [getattr(spec, field.name) for field in fields]
    fits = len(items) == len(tree.children) and not any(isinstance(item, str | int) for item in items)
    return items if fits else None
