"""Find the dimensions of a body along which no element of a result depends on any other."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Equation, OpenJaxpr, Var
from torch_pallas.ir.regions import CALLS, Loop, regions
from torch_pallas.ir.traits import ALONG, ELEMENTWISE, REDUCTIONS

Axis = tuple[Var, int]
Group = list[tuple[Any, int]]  # axes that an operation treats as one, element by element


def _shape(atom: Any) -> tuple[int, ...]:
    return tuple(getattr(atom.aval, "shape", ()))


def _same(eqn: Equation, but: Iterable[int] = ()) -> Iterator[Group]:
    shape = _shape(eqn.outvars[0])
    atoms = [atom for atom in (*eqn.invars, *eqn.outvars) if len(_shape(atom)) == len(shape)]
    for axis in set(range(len(shape))) - set(but):
        yield [(atom, axis) for atom in atoms if _shape(atom)[axis] == shape[axis]]


def _mapped(eqn: Equation, sources: Iterable[int]) -> Iterator[Group]:
    return ([(eqn.invars[0], source), (eqn.outvars[0], axis)] for axis, source in enumerate(sources))


def _without(eqn: Equation, dropped: Sequence[int]) -> Iterator[Group]:
    return _mapped(eqn, (axis for axis in range(len(_shape(eqn.invars[0]))) if axis not in dropped))


def _cut(eqn: Equation) -> Iterator[Group]:
    old, new = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
    return _same(eqn, (axis for axis in range(len(old)) if old[axis] != new[axis]))


def _stacked(whole: Any, parts: Sequence[Any], new: int) -> Iterator[Group]:
    for axis in range(len(_shape(parts[0]))):
        yield [(whole, axis + (axis >= new)), *((part, axis) for part in parts)]


def _broadcast(eqn: Equation) -> Iterator[Group]:
    operand, result = eqn.invars[0], eqn.outvars[0]
    sources = {axis: source for source, axis in enumerate(eqn.params["broadcast_dimensions"])}
    for axis, size in enumerate(_shape(result)):
        kept = axis in sources and _shape(operand)[sources[axis]] == size
        yield [(result, axis), *([(operand, sources[axis])] if kept else [])]


def _reshape(eqn: Equation) -> Iterator[Group]:
    old, new = _shape(eqn.invars[0]), _shape(eqn.outvars[0])
    places = {(math.prod(old[:axis]), size): axis for axis, size in enumerate(old)}
    for axis, size in enumerate(new):
        source = places.get((math.prod(new[:axis]), size))
        if source is not None and eqn.params["dimensions"] is None:
            yield [(eqn.invars[0], source), (eqn.outvars[0], axis)]


def _dot(eqn: Equation) -> Iterator[Group]:
    contracted, batch = eqn.params["dimension_numbers"]
    if eqn.invars[0] is eqn.invars[1] and contracted[0] != contracted[1]:
        return iter(())  # an axis is free on one side and summed on the other
    groups = [list(zip(eqn.invars, pair)) for pair in zip(*batch)]
    for atom, *used in zip(eqn.invars, contracted, batch):
        groups += [[(atom, axis)] for axis in range(len(_shape(atom))) if axis not in (*used[0], *used[1])]
    return ([*group, (eqn.outvars[0], axis)] for axis, group in enumerate(groups))


def _gather(eqn: Equation) -> Iterator[Group]:
    numbers, (operand, indices), result = eqn.params["dimension_numbers"], eqn.invars, eqn.outvars[0]
    if operand is indices:
        return
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
    for source, axis in enumerate(a for a in range(len(_shape(result))) if a not in numbers.offset_dims):
        yield [(indices, source), (result, axis), *([(operand, paired[source])] if source in paired else [])]


def _access(eqn: Equation) -> Iterator[Group]:
    access = refs.decode_access(eqn, eqn.invars)
    axes: list[int | None] = list(range(len(_shape(access.ref))))
    for indexer in access.transforms:
        if not isinstance(indexer, refs.Indexer):
            return
        # Rows that an array picks come first, and no other dimension can be followed through such an array.
        if indexer.int_indexer_shape and not all(
            isinstance(index, pl.Slice) for index in indexer.indices[1:]
        ):
            return
        picked: list[int | None] = [None] * len(indexer.int_indexer_shape)
        axes = picked + [
            axis if isinstance(index.size, int) and index.size == size else None
            for axis, index, size in zip(axes, indexer.indices, indexer.shape)
            if isinstance(index, pl.Slice)
        ]
    values = [v for v in (access.value, access.mask, access.other, *eqn.outvars) if v is not None]
    for position, axis in enumerate(axes):
        if axis is not None:
            yield [(access.ref, axis), *((v, position) for v in values if len(_shape(v)) == len(axes))]


def _scanned(eqn: Equation) -> list[Axis]:
    return [(atom, 0) for atom in jaxprs.variables(Loop(eqn).body.rows.values())]


def _nested(eqn: Equation) -> Iterator[Group]:
    """Values keep their axes across control flow, but for the one that a scan runs over."""
    for region in regions(eqn):
        carried = [var for var, _ in region.carries] if region.results else []
        for inside, outside in (
            *region.operands.items(),
            *zip(region.results, eqn.outvars),
            *zip(carried, eqn.outvars),
        ):
            extra = len(_shape(outside)) - len(_shape(inside))
            yield from ([(inside, axis), (outside, axis + extra)] for axis in range(len(_shape(inside))))


_RULES: dict[str, Callable[[Equation], Iterable[Group]]] = {
    **dict.fromkeys([*ELEMENTWISE, "iota"], _same),
    **dict.fromkeys(
        ALONG, lambda eqn: _same(eqn, np.atleast_1d(eqn.params[ALONG[eqn.primitive.name]]).tolist())
    ),
    **dict.fromkeys((*REDUCTIONS, "argmax", "argmin"), lambda eqn: _without(eqn, eqn.params["axes"])),
    **dict.fromkeys(("slice", "dynamic_slice"), _cut),
    **dict.fromkeys(refs.ACCESSES, _access),
    **dict.fromkeys(("cond", "scan", "while", *CALLS), _nested),
    "top_k": lambda eqn: _same(eqn, [eqn.params.get("axis", -1) % len(_shape(eqn.invars[0]))]),
    "stack": lambda eqn: _stacked(eqn.outvars[0], eqn.invars, eqn.params["axis"]),
    "unstack": lambda eqn: _stacked(eqn.invars[0], eqn.outvars, eqn.params["axis"]),
    "pad": lambda eqn: _same(
        eqn, (a for a, widths in enumerate(eqn.params["padding_config"]) if any(widths))
    ),
    "squeeze": lambda eqn: _without(eqn, eqn.params["dimensions"]),
    "transpose": lambda eqn: _mapped(eqn, eqn.params["permutation"]),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "dot_general": _dot,
    "gather": _gather,
}


def kept_by(eqn: Equation) -> dict[int, int]:
    """For an operation on one array: the dimensions that pass through it, each with its place in the result."""
    groups = ({id(atom): axis for atom, axis in group} for group in _RULES[eqn.primitive.name](eqn))
    return {group[id(eqn.invars[0])]: group[id(eqn.outvars[0])] for group in groups if len(group) == 2}


def _contracted(eqn: Equation) -> Iterator[Group]:
    return (list(zip(eqn.invars, pair)) for pair in zip(*eqn.params["dimension_numbers"][0]))


def _taken_whole(eqn: Equation) -> Iterator[Group]:
    numbers, operand = eqn.params["dimension_numbers"], eqn.invars[0]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = (axis for axis in range(len(_shape(operand))) if axis not in dropped)
    for source, axis in zip(kept, numbers.offset_dims):
        if (
            eqn.params["slice_sizes"][source] == _shape(operand)[source]
            and source not in numbers.start_index_map
        ):
            yield [(operand, source), (eqn.outvars[0], axis)]


# How each reduction combines the results of two parts of its operand.
FOLDS = {"dot_general": "add", **REDUCTIONS}
_GROWING: dict[str, Callable[[Equation], Iterable[Group]]] = {
    **dict.fromkeys(FOLDS, lambda eqn: ([(eqn.invars[0], axis)] for axis in eqn.params["axes"])),
    "dot_general": _contracted,
    "gather": _taken_whole,
}


def _scoped(eqn: Equation) -> Iterator[Group]:
    yield from _nested(eqn)
    yield from ([(var, axis)] for var in refs.allocated_by(eqn) for axis in range(len(_shape(var))))


def pointwise_dimensions(body: OpenJaxpr, growing: bool = False) -> list[dict[Var, int]]:
    """Return each such dimension as the axis that it is in every variable that has it.

    Calls that are not inlined may hide some. An operation with no rule ties up its axes. With `growing`, a dimension
    may also end in one of the `FOLDS`, or pass whole through a gather.
    """
    leaders: dict[Axis, Axis] = {}

    def find(axis: Axis) -> Axis:
        while leaders.setdefault(axis, axis) != axis:
            leaders[axis] = leaders[leaders[axis]]
            axis = leaders[axis]
        return axis

    tied: list[Axis] = []
    for eqn in jaxprs.equations(body):
        rules = [
            table.get(eqn.primitive.name)
            for table in (_RULES, _GROWING if growing else {"run_scoped": _scoped})
        ]
        groups = [group for rule in rules if rule for group in rule(eqn)]
        groups = [group for group in groups if not any(jaxprs.is_literal(atom) for atom, _ in group)]
        for group in groups:
            for axis in group:
                leaders[find(axis)] = find(group[0])
        seen = {axis for group in groups for axis in group}
        variables = jaxprs.variables((*eqn.invars, *eqn.outvars))
        variables += [var for inner in jaxprs.subjaxprs(eqn) for var in jaxprs.opened(inner).invars]
        tied += [(v, axis) for v in variables for axis in range(len(_shape(v))) if (v, axis) not in seen]
        tied += _scanned(eqn) if eqn.primitive.name == "scan" else []
    dimensions: dict[Axis, dict[Var, int]] = {}
    for var, position in list(leaders):
        if dimensions.setdefault(find((var, position)), {}).setdefault(var, position) != position:
            tied.append((var, position))
    refused = set(map(find, tied))
    return [axes for leader, axes in dimensions.items() if leader not in refused]
