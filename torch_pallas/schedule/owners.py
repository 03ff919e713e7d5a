"""Share out an output whose blocks a table chooses, as in the backward of a lookup.

The steps are sorted by their block, outside the kernel. Each block then has an owner, which runs that block's steps in
their order. No atomics are needed, and results repeat exactly.

    out[ids[i]] += x[i]        out[block] += x[order[first[block] + n]], for n < count[block]
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Equation, Ref
from torch_pallas.ir.analyses.collisions import colliding_axes
from torch_pallas.ir.analyses.scalars import is_integer_scalar
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import needed
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call, Operand
from torch_pallas.ir.window import nearest
from torch_pallas.schedule.ops import Op, check_refs_tell_all, require
from torch_pallas.schedule.remap import At, Remap


@dataclass(frozen=True)
class Owners(Op):
    """A new first axis of the grid runs over the blocks along dimension `dim` of the one output."""

    dim: int

    def sorted_axes(self, call: Call) -> list[int]:
        """The axes whose steps are sorted. Together they become the last axis."""
        ref = call.first_output
        return sorted(colliding_axes(call)[ref] | analyse(call).placements[ref].axes[self.dim])

    def check(self, call: Call) -> None:
        check_refs_tell_all(call)
        analysis, ref = analyse(call), call.first_output
        require(
            call.static_grid is not None and len(call.outputs) == 1, "it needs one output and a static grid"
        )
        require(call.outputs[0].is_tiled and 0 not in call.outputs[0].shape, "the output has no plain blocks")
        others = [axes for own, axes in enumerate(colliding_axes(call)) if own != ref]
        require(
            not any(others) and not any(map(analysis.is_written, range(ref))), "steps share another ref too"
        )
        require(
            all(source in call.blocked and analysis.is_unused(source) for source, _ in call.aliases),
            "an aliased input is read",
        )
        reads = (
            eqn for eqn in jaxprs.equations(call.index_map_jaxpr(ref)) if eqn.primitive.name in refs.READS
        )
        require(all(map(_is_one_entry, reads)), "the index map reads more than entries of a table")
        require(self.sorted_axes(call) and 0 not in call.grid, "no steps share a block")

    def rewrite(self, call: Call) -> Call:
        (old,), grid, axes = call.outputs, call.static_grid or (), self.sorted_axes(call)
        others, sizes = [axis for axis in range(len(grid)) if axis not in axes], [grid[axis] for axis in axes]
        blocks, steps, last = old.index_limit(self.dim), math.prod(sizes), len(others) + 1

        def along(axis: int, step: Array) -> Array:
            inner = (
                lax.div(step, np.int32(math.prod(sizes[axes.index(axis) + 1 :])))
                if axis != axes[-1]
                else step
            )
            return inner if axis == axes[0] else lax.rem(inner, np.int32(grid[axis]))

        def index(axis: int) -> Any:
            def of_turn(at: At, order: Ref, first: Ref, count: Ref) -> Array:
                return along(axis, order[jnp.minimum(first[at(0)] + at(last), steps - 1)])

            return of_turn

        tables = Operand.table("order", steps), Operand.table("first", blocks), Operand.table("count", blocks)
        new_grid, computed = (blocks, *(grid[axis] for axis in others), steps), {a: index(a) for a in axes}
        remap = Remap(call, new_grid, (None, *others, None), computed, tables)
        moved = remap.moved(old).index_map
        new = old.replace(
            index_map=lambda *step: tuple(step[0] if d == self.dim else i for d, i in enumerate(moved(*step)))
        )

        def owning(*given: Ref) -> None:
            @pl.when(pl.program_id(last) < given[2][pl.program_id(0)])
            def _() -> None:
                evaluate(call.jaxpr, given[3:], remap.rules(given[:3]))

        def before(*args: Array) -> list[Array]:
            def block_of(step: Array) -> Array:
                ids = [along(axis, step) if axis in axes else np.int32(0) for axis in range(len(grid))]
                return _block_index(call, self.dim, ids, args[: len(call.prefetch)])

            places = jnp.arange(steps, dtype=np.int32)
            keys, order = lax.sort_key_val(jax.vmap(block_of)(places), places)
            is_first = jnp.pad(keys[1:] != keys[:-1], (1, 0))
            added = lambda terms: (
                jnp.zeros(blocks, np.int32).at[keys].add(terms, mode="clip", wrap_negative_indices=False)
            )
            return [order, added(places * is_first), added(jnp.ones_like(places)), *args]

        donors = {source: call.operands[source].in_hbm() for source, _ in call.aliases}
        return remap.apply({**donors, call.first_output: new}, owning, compiler_params=None).around(before)

    def describe(self, call: Call) -> str:
        return f"gave each block of {call.outputs[0].name} a program of its own"


def _is_one_entry(eqn: Equation) -> bool:
    return (
        eqn.primitive.name == "get"
        and len(refs.transforms_of(eqn)) == 1
        and is_integer_scalar(eqn.outvars[0].aval)
    )


def _block_index(call: Call, dim: int, ids: list[Any], tables: tuple[Array, ...]) -> Array:
    """Run the output's index map on arrays."""
    jaxpr, blocks = call.index_map_jaxpr(call.first_output), call.outputs[0].index_limit(dim)
    result = jaxprs.opened(jaxpr).outvars[dim : dim + 1]
    part = jaxprs.part(jaxprs.parameters(jaxpr), needed(jaxpr.eqns, result), result)
    rules = {
        "get": lambda eqn, *args: (
            jnp.asarray(args[0]).at[refs.decode_access(eqn, args).transforms[0].indices].get(mode="clip")
        ),
        "program_id": lambda eqn: ids[eqn.params["axis"]],
        "num_programs": lambda eqn: np.int32(call.grid[eqn.params["axis"]] or 0),
    }
    return nearest(jnp.int32(evaluate(part, [*jaxprs.constants(jaxpr), *ids, *tables], rules)[0]), blocks)
