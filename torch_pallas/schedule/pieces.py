"""Cut a dimension that a body folds, such as a product's depth or attention's keys, into pieces that run in turn.

TileReduction       total += a[...] @ b[...]        the same line, on a last axis with more steps
TileFolds           out[...] = x[...].sum(0)        a new last axis, and an accumulator for the sum
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Equation, Jaxpr, OpenJaxpr, Ref, Var
from torch_pallas.ir import effects
from torch_pallas.ir.analyses import aliases
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.record import Call, Operand
from torch_pallas.ir.regions import nested, regions
from torch_pallas.ir.traits import COMBINES, for_sums, identity_of
from torch_pallas.ir.window import nearest
from torch_pallas.schedule.dimensions import FOLDS, pointwise_dimensions
from torch_pallas.schedule.edges import Edges, edges_where
from torch_pallas.schedule.ops import Illegal, Op, check_refs_tell_all, require
from torch_pallas.schedule.parts import check_cuts_do_not_show, totals_between
from torch_pallas.schedule.remap import At, Remap
from torch_pallas.schedule.tiles import array_axis, resizing
from torch_pallas.schedule.totals import Totals

Axes = Mapping[Var, int]  # where the dimension lies in each variable that has it


@dataclass(frozen=True)
class _InPieces(Op):
    """Dimension `dim` of ref `ref`, and all that goes with it, is taken `piece` elements at a time."""

    ref: int
    dim: int
    piece: int

    def describe(self, call: Call) -> str:
        return f"looped over dimension {self.dim} of `{call.ref_names[self.ref]}` in pieces of {self.piece}"

    def _dimension(self, call: Call) -> tuple[OpenJaxpr, Axes, int]:
        """The body, the dimension and the number of pieces."""
        check_refs_tell_all(call)
        require(not aliases.shared_pairs(call), "an aliased input may show what an earlier piece wrote")
        body = inlined_body(call)
        var = body.invars[self.ref]
        for axes in pointwise_dimensions(body, growing=True):
            if axes.get(var) == self.dim:
                require(var.aval.shape[self.dim] % self.piece == 0, "the last piece would be short")
                return body, axes, var.aval.shape[self.dim] // self.piece
        raise Illegal("the body does more with the dimension than to fold it")

    def _cut(
        self,
        remap: Remap,
        part: Callable[[At], Array],
        run: Callable[[list[Ref], Array], None],
        **changes: Any,
    ) -> Call:
        """Give the body one piece of each ref, as a smaller block where that needs no padding and else as a view."""
        call = remap.call
        body, axes, parts = self._dimension(call)
        wide = {ref: axes[var] for ref, var in enumerate(body.invars) if var in axes}

        def smaller(ref: int) -> Operand:
            old, axis = remap.moved(call.operands[ref]), array_axis(call.operands[ref], wide[ref])
            follows = analyse(call).placements[ref].follows[axis] == len(remap.grid) - 1

            def index_map(*step: Any) -> tuple[Any, ...]:
                indices, count = list(old.index_map(*step)), old.index_limit(axis)
                whole = nearest(jnp.asarray(indices[axis], np.int32), count)
                is_plain = follows and count * parts == remap.grid[-1]
                indices[axis] = (
                    step[len(remap.grid) - 1] if is_plain else whole * parts + part(step.__getitem__)
                )
                return tuple(indices)

            block = [pl.Blocked(self.piece) if dim == axis else each for dim, each in enumerate(old.block)]
            return old.replace(block=tuple(block), index_map=index_map)

        placed = {ref: smaller(ref) for ref in wide if _has_whole_blocks(call, ref, wide[ref])}

        def new_body(*given: Ref) -> None:
            number = part(pl.program_id)
            window = pl.ds(pl.multiple_of(number * self.piece, self.piece), self.piece)
            seen = [
                r.at[(*[slice(None)] * wide[n], window)] if n in wide and n not in placed else r
                for n, r in enumerate(given)
            ]
            run(seen, number)

        return remap.apply(placed, new_body, **changes)


def _has_whole_blocks(call: Call, ref: int, ref_axis: int) -> bool:
    if ref not in call.blocked or refs.in_main_memory(call.operands[ref].memory_space):
        return False
    operand, axis = call.operands[ref], array_axis(call.operands[ref], ref_axis)
    index = analyse(call).placements[ref].indices[axis]
    is_inside = index is None or 0 <= index.min() <= index.max() < operand.index_limit(axis)
    is_whole = (
        isinstance(operand.block[axis], pl.Blocked) and operand.shape[axis] % operand.block_shape[axis] == 0
    )
    return is_whole and is_inside and not call.is_aliased(ref)


class TileReduction(_InPieces):
    """Each step of the last axis becomes one for each piece. The body must only fold the dimension into totals.

    A branch that opens or closes the body, and does not see the dimension, runs with the first or the last piece.
    """

    def _found(self, call: Call) -> tuple[Edges, Totals, Axes, int]:
        body, axes, parts = self._dimension(call)
        require(call.grid and call.grid[-1], "the grid has no last axis of a known size")

        def is_narrow_branch(position: int) -> bool:
            eqn = body.eqns[position]
            sources = effects.needed(body.eqns, (), lambda other: other is eqn)
            return (
                eqn.primitive.name == "cond" and not eqn.outvars and jaxprs.used_by(sources).isdisjoint(axes)
            )

        edges = edges_where(body, is_narrow_branch, is_narrow_branch)
        return edges, totals_between(edges, [var for var in body.invars if var not in axes]), axes, parts

    def check(self, call: Call) -> None:
        edges, totals, axes, _ = self._found(call)
        for total in totals.of.values():
            total.check_may_regroup()
        require(all(totals.shifts.values()), "a running maximum is taken away by more than a subtraction")
        check_cuts_do_not_show(edges, totals, axes, None)

    def rewrite(self, call: Call) -> Call:
        edges, totals, axes, parts = self._found(call)
        axis, variables, count = len(call.grid) - 1, edges.body.invars, np.int32(parts)
        remap = Remap.resized(
            call, {axis: (call.grid[axis] or 0) * parts}, computed={axis: lambda at: lax.div(at(axis), count)}
        )

        def run(given: list[Ref], number: Array) -> None:
            def replay(branch: Jaxpr, args: Sequence[Any]) -> None:
                evaluate(branch, args, remap.rules())

            def edge(eqns: Sequence[Equation], is_due: Array) -> None:
                def rule(eqn: Equation, index: Array, *args: Any) -> Any:
                    """A branch keeps its own test outermost, where the analysis of edges looks for it."""
                    if eqn not in eqns:
                        return NotImplemented
                    for n, branch in ((n, b.jaxpr) for n, b in enumerate(regions(eqn)) if b.jaxpr.eqns):
                        pl.when(is_due & (index == n))(functools.partial(replay, branch, args))
                    return []

                edges.replay(eqns, given, {**remap.rules(), "cond": rule})

            resized = resizing(axes, self.piece, lambda: number)

            def rule(eqn: Equation, *args: Any) -> Any:
                if id(eqn) not in totals.shifts:
                    return resized(eqn, *args)
                # All of a piece may be masked where its block was not, and `-inf - -inf` is NaN.
                return jaxprs.bind(eqn, args[0], jnp.where(args[1] == -np.inf, 0, args[1]))[0]

            edge(edges.first, number == 0)
            evaluate(jaxprs.part(variables, edges.middle, ()), given, {**remap.rules(), "*": rule})
            edge(edges.last, number == parts - 1)

        return self._cut(remap, lambda at: lax.rem(at(axis), count), run)


class TileFolds(_InPieces):
    """A new last axis runs over the pieces, and each fold gets an accumulator. The last piece does all that is left."""

    def _found(self, call: Call) -> tuple[list[Equation], list[Equation], list[Equation]]:
        """The folds, all that each piece runs, and what only the last runs."""
        body, axes, _ = self._dimension(call)
        is_wide = lambda eqn: not jaxprs.used_by([eqn], eqn.outvars).isdisjoint(axes)
        folds = [eqn for eqn in body.eqns if is_wide(eqn) and any(var not in axes for var in eqn.outvars)]
        inner = (each for eqn in body.eqns for each in nested(eqn) if each.primitive.name in FOLDS)
        is_hidden = any(is_wide(eqn) and eqn.outvars[0] not in axes for eqn in inner)
        require(
            not is_hidden and all(e.primitive.name in FOLDS for e in folds),
            "a fold is inside a branch or a loop",
        )
        results = [eqn.outvars[0] for eqn in folds]
        require(all(for_sums(v.aval.dtype) == v.aval.dtype for v in results), "a fold gives a narrow float")
        each = effects.needed(body.eqns, results, lambda eqn: is_wide(eqn) and effects.writes(eqn))
        rest = [eqn for eqn in body.eqns if eqn not in folds]
        late = effects.needed(rest, (), lambda eqn: effects.writes(eqn) and not is_wide(eqn))
        narrow = effects.written_by(body.eqns).difference(axes)
        require(
            jaxprs.used_by(each).isdisjoint([*results, *narrow]),
            "a piece needs what only all the pieces give",
        )
        return folds, each, late

    def check(self, call: Call) -> None:
        self._found(call)

    def rewrite(self, call: Call) -> Call:
        (body, axes, parts), (folds, each, late) = self._dimension(call), self._found(call)
        results, rank = [eqn.outvars[0] for eqn in folds], len(call.grid)
        remap = Remap.with_last_axis(call, parts)

        def run(given: list[Ref], number: Array) -> None:
            own, totals = given[: len(body.invars)], given[len(body.invars) :]

            @pl.when(number == 0)
            def _() -> None:
                for eqn, total in zip(folds, totals):
                    total[...] = jnp.full(total.shape, identity_of(FOLDS[eqn.primitive.name], total.dtype))

            rules = {"*": resizing(axes, self.piece, lambda: number)}
            for eqn, total, term in zip(
                folds, totals, evaluate(jaxprs.part(body.invars, each, results), own, rules)
            ):
                total[...] = COMBINES[FOLDS[eqn.primitive.name]].join(total[...], term)

            @pl.when(number == parts - 1)
            def _() -> None:
                evaluate(jaxprs.part([*body.invars, *results], late, ()), [*own, *(t[...] for t in totals)])

        scratch = (*call.scratch, *(pltpu.VMEM(var.aval.shape, var.aval.dtype) for var in results))
        return self._cut(remap, lambda at: at(rank), run, scratch=scratch)
