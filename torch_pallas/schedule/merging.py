"""Merge steps by running the body once, on blocks that are longer in one dimension.

    grid (64, 8), blocks (128, 128)         grid (16, 2), blocks (512, 512) and (512, 128)
    total[...] += a[...] @ b[...]           the same line

The body must treat that dimension element by element, or fold it into totals as `parts.py` requires. The step's
index becomes a vector along the dimension, so masks such as `program_id(0) * 128 + arange(128) < n` still hold.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Atom, Equation, Ref, Var
from torch_pallas.ir.analyses.scalars import scalars_in
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.grid.per_step import PerStep, compute, grid_indices
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.record import Call, once_per_call, space_of
from torch_pallas.ir.regions import TRANSPARENT, rebuild
from torch_pallas.schedule import groups, tiles
from torch_pallas.schedule.dimensions import pointwise_dimensions
from torch_pallas.schedule.edges import Edges, edges_of
from torch_pallas.schedule.ops import Op, require
from torch_pallas.schedule.parts import check_cuts_do_not_show, totals_between

_MOST_SLABS = 32
_EXACT_IN_FLOATS = 2**20  # a TPU has no instruction that divides integers


@dataclass(frozen=True)
class Merge(Op):
    """`factor` neighbouring steps along `axis` become one."""

    axis: int
    factor: int

    def check(self, call: Call) -> None:
        groups.check_steps_may_merge(call, {self.axis: self.factor})
        found = _widening(call, self.axis)
        require(
            not found.stacked or self.factor <= _MOST_SLABS, "too many squeezed blocks would be written out"
        )
        require(_take_one_branch(call, found, self.factor), "merged steps may take different branches")
        is_alone = not (found.has_totals or found.edges.first or found.edges.last)
        require(
            (call.grid[self.axis] or 0) % self.factor == 0
            or (is_alone and groups.covers_short_group(call, self.axis, found.dims)),
            "the last step would be short, and its garbage could reach a result",
        )

    def rewrite(self, call: Call) -> Call:
        return _widening(call, self.axis).merged(call, self.factor)

    def describe(self, call: Call) -> str:
        way = "one longer reduction" if _widening(call, self.axis).has_totals else "one larger block"
        return f"{self.factor} along axis {self.axis} as {way}"


@dataclass(frozen=True, eq=False)
class _Widening:
    axis: int  # of the grid
    edges: Edges
    axes: Mapping[Var, int]  # where the dimension lies in each variable that has it
    dims: Mapping[int, int]  # and in each operand that moves along the axis
    # The operands that have a slab for each step, and where that axis lies in their new refs.
    stacked: Mapping[int, int]
    has_totals: bool
    tests: Sequence[Atom]  # the indices of the branches that depend on the step

    def merged(self, call: Call, factor: int) -> Call:
        variables, middle = self.edges.body.invars, self.edges.middle
        operands = {ref: groups.lengthened(call.operands[ref], dim, factor) for ref, dim in self.dims.items()}
        scratch = [
            tiles.resized_scratch(own, self.axes[var], own.shape[self.axes[var]] * factor)
            if var in self.axes
            else own
            for own, var in zip(call.scratch, variables[len(call.operands) :])
        ]

        def body(*given: Ref) -> None:
            seen = [_Slabs(ref, self.stacked[n]) if n in self.stacked else ref for n, ref in enumerate(given)]
            with groups.between_edges(self.edges, given, self.axis, factor):
                evaluate(
                    jaxprs.part(variables, middle, ()), seen, {"*": functools.partial(self._apply, factor)}
                )

        return groups.in_groups(call, {self.axis: factor}).apply(operands, body, scratch=tuple(scratch))

    def _apply(self, factor: int, eqn: Equation, *args: Array) -> object:
        name, varies = eqn.primitive.name, any(isinstance(arg, _OfStep) for arg in args)
        if name == "program_id" and eqn.params["axis"] == self.axis:
            return _OfStep(lambda index: index)
        if name == "cond" and isinstance(args[0], _OfStep):
            rules, index = (
                {"*": functools.partial(self._apply, factor)},
                args[0].at(pl.program_id(self.axis) * factor),
            )
            return rebuild(
                eqn, [index, *args[1:]], lambda branch, operands: evaluate(branch, operands, rules)
            )
        if name in TRANSPARENT:
            return NotImplemented
        if args and isinstance(args[0], _Slabs):
            return self._through_slabs(factor, eqn, args[0], args)
        if varies and not eqn.outvars[0].aval.shape:
            return _OfStep(lambda index: _spread(eqn, _at(index, args), jnp.shape(index)))
        if varies:
            return self._with_indices(factor, eqn, args)
        result = tiles.resized(eqn, args, self.axes, lambda size: size * factor)
        if name == "iota" and self.axes.get(eqn.outvars[0]) == eqn.params["dimension"]:
            positions = lax.broadcasted_iota(jnp.int32, result.shape, eqn.params["dimension"])
            return _divmod(positions, eqn.params["shape"][eqn.params["dimension"]])[1].astype(result.dtype)
        return result

    def _through_slabs(self, factor: int, eqn: Equation, slabs: "_Slabs", args: Sequence[Array]) -> Array:
        """Load or store each step's part of a value on its own."""
        access, axis, parts = refs.decode_access(eqn, args), self.axes[eqn.outvars[0]], []
        size = eqn.outvars[0].aval.shape[axis]
        for n in range(factor):
            value = (
                None
                if access.value is None
                else lax.slice_in_dim(access.value, n * size, (n + 1) * size, axis=axis)
            )
            slab = slabs.ref.at[(*[slice(None)] * slabs.position, n)]
            parts += refs.bind_access(eqn, replace(access, ref=slab, value=value))
        return lax.concatenate(parts, axis)

    def _with_indices(self, factor: int, eqn: Equation, args: Sequence[Array]) -> Array:
        """Apply an operation that spreads a scalar of the step over an array that has the dimension."""
        old, axis = eqn.outvars[0].aval.shape, self.axes[eqn.outvars[0]]
        shape = [size * factor if dim == axis else size for dim, size in enumerate(old)]
        line = lax.broadcasted_iota(jnp.int32, [n if dim == axis else 1 for dim, n in enumerate(shape)], axis)
        values = _at(pl.program_id(self.axis) * factor + _divmod(line, old[axis])[0], args)
        if eqn.primitive.name == "broadcast_in_dim":
            return jnp.broadcast_to(values[0], shape)
        return _spread(eqn, values, shape)


@dataclass(frozen=True)
class _Slabs:
    ref: Ref
    position: int  # of the axis that runs over the steps


@dataclass(frozen=True)
class _OfStep:
    """A scalar that depends on the index along the axis, as a function of that index or of an array of them."""

    at: Callable[[Array], Array]


def _at(index: Array, args: Sequence[Array]) -> list[Array]:
    return [arg.at(index) if isinstance(arg, _OfStep) else arg for arg in args]


def _spread(eqn: Equation, args: Sequence[Array], shape: Sequence[int]) -> Array:
    if shape:
        args = [
            lax.broadcast(np.asarray(a, v.aval.dtype), shape) if np.isscalar(a) else a
            for a, v in zip(args, eqn.invars)
        ]
        args = [jnp.broadcast_to(arg, shape) for arg in args]
    return jaxprs.bind(eqn, *args)[0]


def _divmod(positions: Array, size: int) -> tuple[Array, Array]:
    if size.bit_count() == 1:
        return positions >> size.bit_length() - 1, positions & size - 1
    if positions.size > _EXACT_IN_FLOATS:
        return lax.div(positions, np.int32(size)), lax.rem(positions, np.int32(size))
    quotients = ((positions.astype(jnp.float32) + 0.5) * np.float32(1 / size)).astype(jnp.int32)
    return quotients, positions - quotients * size


@once_per_call
def _widening(call: Call, axis: int) -> _Widening:
    dims = groups.followed_dims(call, axis) or {}
    require(dims, "the blocks of neighbouring steps do not lie side by side")
    positions = {ref: groups.ref_position(call.operands[ref], dim) for ref, dim in dims.items()}
    stacked = {
        ref: at
        for ref, at in positions.items()
        if isinstance(call.operands[ref].block[dims[ref]], pl.Squeezed)
    }
    require(stacked != positions, "no ref has a dimension that the axis moves along")
    body, analysis = inlined_body(call), analyse(call)
    dimensions, axes = pointwise_dimensions(body, growing=True), dict[Var, int]()
    for ref in sorted(positions.keys() - stacked.keys()):
        var, position = body.invars[ref], positions[ref]
        own = next((each for each in dimensions if each.get(var) == position), None)
        own = {var: position} if analysis.is_unused(ref) else own
        is_apart = own and all(axes.setdefault(other, at) == at for other, at in own.items())
        require(is_apart, "the body mixes the elements along the dimension")
    for var in (body.invars[ref] for ref in stacked if not analysis.is_unused(ref)):
        is_plain = var in axes and all(eqn.primitive.name in ("get", "swap") for eqn in uses_of(body, var))
        require(is_plain, "a squeezed block lacks the dimension")
    shared = []
    for ref, var in enumerate(body.invars):
        is_shared = ref < len(call.operands) or axis in analysis.carried_axes(ref)
        is_own = ref in dims or (not is_shared and space_of(var.aval) == "vmem")
        require(var not in axes or is_own, "a ref that the steps share has the dimension")
        shared += [var] * (is_shared and var not in axes)
    edges = edges_of(body, call.grid, axis)
    ends = edges.with_sources([*edges.first, *edges.last])
    require(jaxprs.used_by(ends).isdisjoint(axes), "the first or the last step takes its own block apart")
    totals = totals_between(edges, shared)
    tests = check_cuts_do_not_show(edges, totals, axes, axis)
    return _Widening(axis, edges, axes, dims, stacked, bool(totals.of), tests)


def _take_one_branch(call: Call, found: _Widening, factor: int) -> bool:
    """Whether each step takes the branches that the first of its group takes."""
    ids = grid_indices(call.grid)
    if not found.tests or (index := ids[found.axis]) is None:
        return not found.tests
    firsts = [*ids[: found.axis], index - compute("rem", index, PerStep.of(factor)), *ids[found.axis + 1 :]]
    own, first = (scalars_in(found.edges.body, each) for each in (ids, firsts))
    pairs = ((own[test], first[test]) for test in found.tests)
    return all(a is not None and b is not None and a.equals(b).all() for a, b in pairs)
