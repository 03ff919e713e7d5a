"""Fetch no block for a step that skips its work.

While the branch that reads an input is not taken, the input's index map points at the block that is needed next.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from torch_pallas.autograd.body.dependence import prune
from torch_pallas.autograd.body.nodes import Block, Op, Ref, SsaValue, refs_in, walk
from torch_pallas.autograd.body.steps import Steps
from torch_pallas.autograd.body.to_jaxpr import Env, run
from torch_pallas.autograd.derived.kernel import Kernel
from torch_pallas.ir.record import Operand

_MOST_STEPS = 2**20  # that are listed to find where the next block lies


def without_idle_fetches(kernel: Kernel) -> Kernel:
    route = kernel.route
    moving = [axis for axis in route.axes if route.grid[axis] > 1]
    inputs, steps = dict(kernel.inputs), Steps.of(kernel.ops, kernel.ids, route.grid)
    for ref in (ref for ref in inputs if moving and ref not in kernel.aliases.values() and not ref.staged):
        users = [op for op in kernel.ops if any(inner.ref is ref for inner in walk([op]))]
        if all(_is_guard(op, ref) for op in users) and (test := _test(kernel, [op.ins[0] for op in users])):
            waiting = _waiting_place(kernel, steps, users, moving[-1])
            inputs[ref] = _parked(kernel, inputs[ref], moving[-1], test, waiting)
    return kernel.replace(inputs=inputs)


def _is_guard(op: Op, ref: Ref) -> bool:
    return op.kind == "cond" and len(op.blocks) == 2 and all(i.ref is not ref for i in walk(op.blocks[0].ops))


def _test(kernel: Kernel, conditions: Sequence[SsaValue]) -> Block | None:
    """What computes the conditions, if an index map can: scalars from the grid's indices and its tables."""
    ops = prune(kernel.ops, conditions)
    is_scalar = all(op.kind in ("pure", "load") and not any(out.shape for out in op.outs) for op in ops)
    is_scalar &= all(op.primitive != "platform_index" for op in ops)
    reads_tables = set(refs_in(ops, "load")) <= set(kernel.prefetch)
    return Block((), ops, conditions) if conditions and is_scalar and reads_tables else None


def _waiting_place(
    kernel: Kernel, steps: Steps, users: Sequence[Op], axis: int
) -> Callable[[list[Any]], Any]:
    """The index along `axis` that is most often that of the next step with work: the first, or another axis's."""
    route, known = kernel.route, [steps[op.ins[0]] for op in users]
    places: list[Callable[[list[Any]], Any]] = [lambda ids: np.int32(route.first(axis))]
    places += [lambda ids, a=a: ids[a] for a in route.axes if a != axis and route.grid[a] <= route.grid[axis]]
    if any(index is None for index in known) or np.prod(route.grid) > _MOST_STEPS:
        return places[0]
    listed = lambda values: route.in_order(np.broadcast_to(values, route.grid))
    works = np.any([listed(index.listed(route.grid)) for index in known if index is not None], 0)
    ids = list(map(listed, np.indices(route.grid, sparse=True)))
    following = np.append(ids[axis][works], 0)[np.cumsum(works)]
    return max(places, key=lambda place: np.count_nonzero(~works & (place(ids) == following)))


def _parked(
    kernel: Kernel, operand: Operand, axis: int, test: Block, place: Callable[[list[Any]], Any]
) -> Operand:
    def index_map(*args: Any) -> tuple[Any, ...]:
        ids, tables = list(args[: len(kernel.ids)]), args[len(kernel.ids) :]
        first, *others = run(test, Env([*zip(kernel.ids, ids), *zip(kernel.prefetch, tables)]))
        ids[axis] = jnp.where(sum(others, first) != 0, ids[axis], place(ids))
        return operand.index_map(*ids, *tables)

    return operand.replace(index_map=index_map)
