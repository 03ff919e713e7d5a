"""Store each row of a gradient, where a loop would otherwise add to it just once after it was filled with zeros.

grad[...] = 0
for t in range(256): grad[t] += g(t)        for t in range(256): grad[t] = g(t)
"""

from collections.abc import Sequence

import numpy as np

from torch_pallas.autograd.body.nodes import Op, Span, replaced, walk
from torch_pallas.autograd.body.steps import Steps


def without_zero_fills(ops: Sequence[Op]) -> Sequence[Op]:
    makers = {out: op for op in ops for out in op.outs}
    changed: dict[Op, Op | None] = {}
    for fill in (op for op in ops if op.kind == "store" and op.is_whole and op.ins[0] in makers):
        maker = makers[fill.ins[0]]
        uses = [op for op in walk(ops) if op.ref is fill.ref and op.kind != "alloc"]
        is_zero = maker.primitive == "broadcast_in_dim" and maker.ins[0].literal == 0
        # Loads that come after the addition's loop see the same either way.
        is_alone = (
            uses[0] is fill and uses[1:] and uses[1].kind == "add" and set(uses[1:]) - set(ops) == {uses[1]}
        )
        if is_zero and is_alone and _covers_once(uses[1], Steps.of(ops, (), ())):
            changed |= {fill: None, uses[1]: uses[1].replace(kind="store")}
    return replaced(ops, lambda op: changed.get(op, op)) if changed else ops


def _covers_once(add: Op, steps: Steps) -> bool:
    runs = steps.may_run[add]
    if add in steps.unsure or add.mask is not None or add.counts or add.gathers or not runs.all():
        return False
    spans = [index if isinstance(index, Span) else Span(index, 1) for index in add.window]
    cut = [(span, size) for span, size in zip(spans, add.ref.shape) if span.size != size or span.stride != 1]
    if len(cut) != 1 or cut[0][0].stride != 1 or (starts := steps[cut[0][0].start]) is None:
        return False
    ((span, size),), listed = cut, np.broadcast_arrays(starts.values, runs.values)[0]
    return size % span.size == 0 and np.array_equal(np.sort(listed, None), np.arange(0, size, span.size))
