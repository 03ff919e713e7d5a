"""Every operation that is legal on a generated kernel keeps its results."""

import random

import numpy as np
from drawn_kernels import drawn_kernel, seeds
from eager import Eager, drawn

from torch_pallas import schedule as s
from torch_pallas.ir.operands import inlined_body
from torch_pallas.schedule.plain_form import in_plain_form


def operations(call):
    yield from (s.StartInBranches(), s.StartFromNothing(), s.AsColumns(), s.Owners(0), s.Owners(1))
    yield s.Reorder(tuple(reversed(range(len(call.grid)))))
    for axis, size in enumerate(call.grid):
        yield from (
            s.Merge(axis, 2),
            s.Split(axis, 2),
            s.FinishInBranch(axis),
            s.PartialSums(axis, 2, size // 2),
        )
        yield s.PartialSums(axis, size - 1, 1)
    for ref, dim, piece in ((ref, *cut) for ref in call.blocked[-3::2] for cut in [(0, 2), (1, 1)]):
        yield from (kind(ref, dim, piece) for kind in (s.Tile, s.TileReduction, s.TileFolds))
        yield s.Narrow(ref, dim)
    for position, eqn in enumerate(inlined_body(call).eqns):
        yield from {"cond": [s.GuardInside(position)], "scan": [s.LiftLoop(position)]}.get(
            eqn.primitive.name, ()
        )
        yield from [s.LiftLoop(position)] * (eqn.primitive.name == "while")


@seeds(80, 2000)
def test_each_legal_operation_keeps_the_results(seed):
    written = drawn_kernel(seed)
    (call,), args = written.calls, drawn(written.in_avals)
    expected, legal = Eager()(written, *args), [op for op in operations(call) if s.is_legal(call, op)]
    forms = {op: s.apply(call, op) for op in random.Random(seed).sample(legal, min(len(legal), 4))}
    for op, new in {**forms, "the plain form": in_plain_form(call, lifts=True)}.items():
        found = Eager()(written.repair_calls(lambda _, new=new: new), *args)
        np.testing.assert_allclose(found, expected, 1e-4, 1e-4, err_msg=str(op))
