"""Differentiate a call with a dynamic grid, by running the largest grid that its operands allow and skipping steps."""

from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from torch_pallas._private import jaxprs, refs
from torch_pallas.autograd.body.nodes import Underivable
from torch_pallas.autograd.common import Arrays, Flags
from torch_pallas.autograd.custom import VjpRule
from torch_pallas.ir.analysis import Placement, analyse
from torch_pallas.ir.emit import emit
from torch_pallas.ir.record import Call, Operand
from torch_pallas.schedule.remap import Remap


def within_bounds(call: Call, moving: Flags, derive: Callable[[Call, Flags], VjpRule]) -> VjpRule:
    """The forward is the user's call, and saves only its arguments. The backward recomputes any checkpoints."""
    count = call.dynamic_sizes
    rule = derive(_bounded(call), (False, *moving[count:]))

    def pullback(args: Arrays, cotangents: Arrays) -> list[Any]:
        _, back = rule([jnp.stack(args[:count]).astype(np.int32), *args[count:]])
        return [*[None] * count, *back(cotangents)[1:]]

    return lambda args: (emit(call, args), Partial(pullback, args))


def _bounded(call: Call) -> Call:
    """Return the call on a static grid. A new scalar prefetch array holds the true sizes. Extra steps do nothing."""
    rank, dynamic = len(call.grid), call.dynamic_axes
    bounds = {axis: min(_limits(call, axis), default=-1) for axis in dynamic}
    if -1 in bounds.values():
        raise Underivable("the size of its grid is not static, and no operand bounds it")

    def operand(old: Operand, placement: Placement) -> Operand:
        def index_map(*args: Any) -> tuple[Any, ...]:
            ids, sizes = list(args[:rank]), args[rank]
            for n, axis in enumerate(dynamic if placement.data_dependent else ()):
                ids[axis] = jnp.maximum(jnp.minimum(ids[axis], sizes[n] - 1), 0)
            # A skipped step still fetches its block, which must therefore exist.
            return tuple(
                jnp.clip(index, 0, old.index_limit(dim) - 1) if may_stray(placement, dim) else index
                for dim, index in enumerate(old.index_map(*ids, *args[rank + 1 :]))
            )

        return old.replace(index_map=index_map)

    def may_stray(placement: Placement, dim: int) -> bool:
        return placement.indices[dim] is None and placement.follows[dim] is None

    def body(sizes: Any, *body_refs: Any) -> None:
        remap.run_within({axis: sizes[n] for n, axis in enumerate(dynamic)}, body_refs)

    blocked = {ref: operand(call.operands[ref], analyse(call).placements[ref]) for ref in call.blocked}
    remap = Remap.resized(call, bounds, tables=(Operand.table("grid size", len(dynamic)),))
    return remap.apply(blocked, body)


def _limits(call: Call, axis: int) -> Iterator[int]:
    """Yield the sizes of `axis` past which an index map would run off its operand, or off a table that it reads."""
    for ref in call.blocked:
        follows, index_map = analyse(call).placements[ref].follows, jaxprs.opened(call.index_map_jaxpr(ref))
        yield from (
            call.operands[ref].index_limit(dim) for dim, followed in enumerate(follows) if followed == axis
        )
        for eqn in (eqn for eqn in index_map.eqns if eqn.primitive.name == "get"):
            for indexer in refs.decode_access(eqn, eqn.invars).transforms[:1]:
                pairs = zip(indexer.indices, indexer.shape) if isinstance(indexer, refs.Indexer) else ()
                yield from (size for index, size in pairs if index is index_map.invars[axis])
