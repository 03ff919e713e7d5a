"""Cut a dimension of a call's blocks into pieces, each of which is a step of its own.

blocks (512, 512), grid (4,)        blocks (128, 512), grid (4, 4)
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Equation, OpenJaxpr, Var
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import has_ordered_effects
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import Change, change_operands, inlined_body, padding, round_up
from torch_pallas.ir.record import Call, Operand, once_per_call
from torch_pallas.schedule.dimensions import pointwise_dimensions
from torch_pallas.schedule.ops import Illegal, Op, require
from torch_pallas.schedule.remap import Remap

# The parameter in which each primitive repeats its result's shape.
_SHAPES = {
    "broadcast_in_dim": "shape",
    "iota": "shape",
    "reshape": "new_sizes",
    "slice": "limit_indices",
    "dynamic_slice": "slice_sizes",
    "gather": "slice_sizes",
}


@dataclass(frozen=True, eq=False)
class Dimension:
    """A dimension of the body's refs and values."""

    size: int
    ref_axes: dict[int, int]  # for each ref that has it, which axis of the ref it is
    body: OpenJaxpr
    axes: dict[Var, int]  # the same for each variable of `body`


@once_per_call
def splittable(call: Call) -> list[Dimension]:
    """Return the dimensions that every written ref has and the body treats element by element, outermost first."""
    sources = (source for source, _ in _unequal_aliases(call))
    if has_ordered_effects(call) or not all(
        n in call.blocked and analyse(call).is_unused(n) for n in sources
    ):
        return []
    body = inlined_body(call)
    written = [var for ref, var in enumerate(body.invars) if analyse(call).is_written(ref)]
    pointwise, dimensions = pointwise_dimensions(body), []
    for first in (axes for axes in pointwise if written and written[0] in axes):
        axes, size = dict(first), written[0].aval.shape[first[written[0]]]
        # Results that share no operand are cut together.
        for var in written:
            for other in sorted(
                (o for o in pointwise if var in o), key=lambda o: o[var] != first[written[0]]
            ):
                if var.aval.shape[other[var]] == size and not other.keys() & axes.keys():
                    axes.update(other)
        ref_axes = {ref: axes[var] for ref, var in enumerate(body.invars) if var in axes}
        if size > 1 and all(var in axes for var in written) and _all_blocked(call, ref_axes):
            dimensions.append(Dimension(size, ref_axes, body, axes))
    return sorted(dimensions, key=lambda dimension: dimension.axes[written[0]])


def array_axis(operand: Operand, ref_axis: int) -> int:
    return [axis for axis, dim in enumerate(operand.block) if not isinstance(dim, pl.Squeezed)][ref_axis]


def _all_blocked(call: Call, ref_axes: dict[int, int]) -> bool:
    operands = [(call.operands[ref], axis) for ref, axis in ref_axes.items() if ref < len(call.operands)]
    return min(ref_axes) >= len(call.prefetch) and all(
        isinstance(operand.block[array_axis(operand, axis)], pl.Blocked) and operand.memory_space != pl.ANY
        for operand, axis in operands
    )


def must_divide(call: Call, dimension: Dimension) -> bool:
    """Whether a piece must divide the dimension. It need not where one block spans each array."""
    return any(
        call.operands[ref].shape[array_axis(call.operands[ref], axis)] > dimension.size
        for ref, axis in dimension.ref_axes.items()
        if ref < len(call.operands)
    )


def rounded(operand: Operand) -> Operand:
    sides = [dim.block_size if isinstance(dim, pl.Blocked) else 1 for dim in operand.block]
    return operand.replace(
        shape=tuple(round_up(size, max(side, 1)) for size, side in zip(operand.shape, sides))
    )


def _unequal_aliases(call: Call) -> list[tuple[int, int]]:
    shape = lambda ref: rounded(call.operands[ref]).shape
    return [(source, output) for output, source in call.donors.items() if shape(source) != shape(output)]


def in_whole_blocks(call: Call) -> Call:
    """Round the record's shapes up, so that a `Tile` pads nothing. The kernel gets the user's arrays, and masks."""
    operands = [*call.prefetch, *map(rounded, (*call.inputs, *call.outputs))]
    for source, output in _unequal_aliases(call):  # whose inputs are unused, or nothing would be splittable
        operands[source] = Operand.whole(operands[source].name, operands[output], pl.ANY)
    is_whole = all(old.shape == new.shape for old, new in zip(call.operands, operands))
    return call if is_whole else call.with_operands(operands, interface=None)


@dataclass(frozen=True)
class Tile(Op):
    """Cut dimension `dim` of ref `ref`, and all that goes with it. A new first grid axis runs over the pieces."""

    ref: int
    dim: int
    piece: int

    @staticmethod
    def along(dimension: Dimension, piece: int) -> "Tile":
        return Tile(*max(dimension.ref_axes.items()), piece)

    def dimension(self, call: Call) -> Dimension:
        for dimension in splittable(call):
            if dimension.ref_axes.get(self.ref) == self.dim:
                return dimension
        raise Illegal("the body mixes the elements along the dimension, or writes a ref that lacks it")

    def check(self, call: Call) -> None:
        dimension = self.dimension(call)
        require(
            dimension.size % self.piece == 0 or not must_divide(call, dimension),
            "pieces would span two blocks",
        )

    def rewrite(self, call: Call) -> Call:
        return _split(call, self.dimension(call), self.piece)

    def describe(self, call: Call) -> str:
        return f"split a dimension of {self.dimension(call).size} into blocks of {self.piece}"


def _split(call: Call, dimension: Dimension, piece: int) -> Call:
    parts, count = -(-dimension.size // piece), len(call.operands)
    remap = Remap.with_first_axis(call, parts)
    axes = {ref: array_axis(call.operands[ref], a) for ref, a in dimension.ref_axes.items() if ref < count}
    operands = {ref: _cut(remap.moved(call.operands[ref]), axis, piece, parts) for ref, axis in axes.items()}
    scratch = [
        resized_scratch(allocation, dimension.ref_axes[ref], piece)
        if ref in dimension.ref_axes
        else allocation
        for ref, allocation in enumerate(call.scratch, count)
    ]
    for source, _ in call.aliases:
        if source >= len(call.prefetch) and analyse(call).is_unused(source):
            operands[source] = call.operands[source].in_hbm()
            axes.pop(source, None)

    def scoped(eqn: Equation, *args: Any) -> Any:
        old = [(var, refs.Allocation(var.aval)) for var in refs.allocated_by(eqn)]
        new = (resized_scratch(a, dimension.axes[v], piece) if v in dimension.axes else a for v, a in old)
        return refs.run_scoped(eqn, lambda *made: evaluate(eqn.params["jaxpr"], [*args, *made], rules), new)

    rules = {
        **remap.rules(),
        "run_scoped": scoped,
        "*": resizing(dimension.axes, piece, lambda: pl.program_id(0)),
    }
    cut = remap.apply(operands, lambda *given: evaluate(dimension.body, given, rules), scratch=tuple(scratch))
    # A ragged last block may hold pieces that lie wholly outside the array.
    changes = {}
    for ref, axis in axes.items():
        shape = operands[ref].shape
        padded = _with(shape, axis, round_up(shape[axis], dimension.size))
        if padded[axis] > round_up(shape[axis], piece):
            changes[ref] = Change(operands[ref].replace(shape=padded), relayout=padding(shape, padded))
    return change_operands(cut, changes)


def _with(values: Sequence[Any], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def _cut(operand: Operand, axis: int, piece: int, parts: int) -> Operand:
    spans = operand.block[axis].block_size >= operand.shape[axis]

    def index_map(part: Any, *step: Any) -> tuple[Any, ...]:
        indices = operand.index_map(part, *step)
        return _with(indices, axis, part if spans else indices[axis] * parts + part)

    return operand.replace(block=_with(operand.block, axis, pl.Blocked(piece)), index_map=index_map)


def resized_scratch(scratch: Any, axis: int, size: int) -> Any:
    aval = scratch.get_ref_aval()
    inner = jax.core.ShapedArray(_with(aval.shape, axis, size), aval.dtype)
    return refs.Allocation(aval.update(inner_aval=inner))


def resizing(axes: Mapping[Var, int], piece: int, number: Callable[[], Any]) -> Callable[..., Any]:
    """The rule under which a body works on the piece that `number` gives."""

    def rule(eqn: Equation, *args: Any) -> Any:
        result = resized(eqn, args, axes, lambda size: piece)
        if eqn.primitive.name == "iota" and axes.get(eqn.outvars[0]) == eqn.params["dimension"]:
            return result + (number() * piece).astype(result.dtype)
        return result

    return rule


def resized(
    eqn: Equation, args: Sequence[Any], axes: Mapping[Var, int], size_of: Callable[[int], int]
) -> Any:
    """Apply `eqn` with each of `axes` at its new size. NotImplemented if it states no such size."""
    name = eqn.primitive.name
    if name in refs.ACCESSES:
        return _resized_access(eqn, args, axes, size_of)
    # A gather states the size of its window along each axis of its operand.
    var = eqn.invars[0] if name == "gather" else eqn.outvars[0] if name in _SHAPES else None
    if var is None or not jaxprs.is_among(var, axes):
        return NotImplemented
    if name == "gather" and axes[var] in eqn.params["dimension_numbers"].operand_batching_dims:
        return NotImplemented
    sizes = _with(eqn.params[_SHAPES[name]], axes[var], size_of(var.aval.shape[axes[var]]))
    return jaxprs.bind(eqn, *args, **{_SHAPES[name]: sizes})[0]


def _resized_access(
    eqn: Equation, args: Sequence[Any], axes: Mapping[Var, int], size_of: Callable[[int], int]
) -> Any:
    ref = refs.decode_access(eqn, eqn.invars).ref
    if (axis := axes.get(ref)) is None:
        return NotImplemented
    access, indexers, size = refs.decode_access(eqn, args), [], size_of(ref.aval.shape[axis])
    for old in access.transforms:
        indices = _with(old.indices, axis, pl.Slice(0, size))
        indexers.append(refs.Indexer(indices, _with(old.shape, axis, size), old.int_indexer_shape))
        axis = len(old.int_indexer_shape) + sum(isinstance(index, pl.Slice) for index in old.indices[:axis])
    return refs.bind_access(eqn, dataclasses.replace(access, transforms=tuple(indexers)))
