"""Share out an output whose blocks a table chooses, as in the backward of a lookup.

Program `p` of `n` owns every `n`th block. It goes through all the steps in order, reads only the table for most,
and runs those whose block it owns. No atomics are needed, and results repeat exactly.

    out[ids[i]] += x[i]        out[ids[i] // n, p] += x[i], where ids[i] % n == p
"""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas.ir.analyses.collisions import colliding_axes
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call
from torch_pallas.schedule.ops import Op, check_refs_tell_all, require
from torch_pallas.schedule.remap import Remap


@dataclass(frozen=True)
class Owners(Op):
    """A new first axis of the grid runs over `count` owners of the blocks along dimension `dim` of the one output."""

    dim: int
    count: int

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

    def rewrite(self, call: Call) -> Call:
        return _owned(call, self.dim, self.count)

    def describe(self, call: Call) -> str:
        return f"shared out the blocks of {call.outputs[0].name} among {self.count} programs"


def _owned(call: Call, dim: int, owners: int) -> Call:
    (old,), remap = call.outputs, Remap.with_first_axis(call, owners)
    blocks, side, donors = old.index_limit(dim), old.block_shape[dim], [source for source, _ in call.aliases]
    turns = pl.cdiv(blocks, owners)
    padded = (*old.shape[:dim], turns * owners * side, *old.shape[dim + 1 :])

    def in_range(index: Any) -> Any:
        """As for any block on a GPU, an index counts from the end, and then moves to the nearest block."""
        index = jnp.asarray(index, np.int32)
        return jnp.clip(jnp.where(index < 0, index + blocks, index), 0, blocks - 1)

    def index_map(owner: Any, *step: Any) -> tuple[Any, ...]:
        indices = old.index_map(*step)
        return (
            *indices[:dim],
            lax.div(in_range(indices[dim]), np.int32(owners)),
            owner,
            0,
            *indices[dim + 1 :],
        )

    new = old.replace(
        shape=(*old.shape[:dim], turns, owners, side, *old.shape[dim + 1 :]),
        block=(*old.block[:dim], pl.Squeezed(), pl.Squeezed(), *old.block[dim:]),
        index_map=index_map,
    )

    def owning(*body_refs: Any) -> None:
        ids = [remap.index(axis) for axis in range(len(call.grid))]
        index = in_range(old.index_map(*ids, *body_refs[: len(call.prefetch)])[dim])

        @pl.when(lax.rem(index, np.int32(owners)) == pl.program_id(0))
        def _() -> None:
            evaluate(call.jaxpr, body_refs, remap.rules())

    def before(*args: Any) -> list[Any]:
        widths = [(0, size - own) for size, own in zip(padded, old.shape)]
        fitted = lambda x: (x if padded == old.shape else jnp.pad(x, widths)).reshape(new.shape)
        return [fitted(arg) if ref in donors else arg for ref, arg in enumerate(args)]

    def after(result: Any) -> list[Any]:
        return [lax.slice_in_dim(result.reshape(padded), 0, old.shape[dim], axis=dim)]

    placed = {ref: new.replace(name=call.operands[ref].name) for ref in (*donors, call.first_output)}
    return remap.apply(placed, owning, compiler_params=None).around(before, after)
