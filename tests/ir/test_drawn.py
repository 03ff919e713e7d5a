"""What the analyses say of generated kernels, against what those kernels do."""

import random

import numpy as np
from drawn_kernels import draw, drawn_kernel, seeds
from eager import Eager, drawn
from written import program

from torch_pallas.ir.analyses.places import is_surely_filled
from torch_pallas.ir.analysis import analyse
from torch_pallas.schedule import Kind, axes_of
from torch_pallas.schedule.remap import Remap


def after_step(call, step, blocks):
    run, blocks = Eager(), [x.copy() for x in blocks]
    run.ids, run.grid = step, call.grid
    with np.errstate(all="ignore"):
        run.run(call.jaxpr, blocks)
    return blocks


@seeds(80, 2000)
def test_what_each_step_does_to_a_ref(seed):
    text, layout = draw(random.Random(seed), only_stores=seed % 4 > 0)
    (call,) = program(text, **layout).calls
    ref, blocks = call.first_output, drawn([var.aval for var in call.jaxpr.invars])
    usage, other = analyse(call).usages[ref], blocks[ref] + 9
    for step in np.ndindex(call.grid):
        _, reads_old, writes, overwrites = (each.listed(call.grid)[step] for each in usage.conditions)
        first, second = (
            after_step(call, step, [*blocks[:ref], x, *blocks[ref + 1 :]]) for x in (blocks[ref], other)
        )
        is_left = (first[ref] == blocks[ref]) & (second[ref] == other)
        assert writes or is_left.all(), text
        assert (
            reads_old or ((first[ref] == second[ref]) | is_left).all() and not (overwrites and is_left.any())
        ), text


@seeds(40, 2000)
def test_an_output_that_is_proved_to_be_filled_holds_nothing_unwritten(seed):
    text, layout = draw(random.Random(seed + 5000), only_stores=True)
    made, unwritten = program(text, **layout), Eager()
    (call,) = made.calls
    is_output = lambda aval: getattr(aval, "name", None) == call.outputs[0].name
    unwritten.blank = lambda shape, aval: np.full(shape, 777 if is_output(aval) else 1, aval.dtype)
    (result,) = unwritten(made, *drawn(made.in_avals))
    assert not is_surely_filled(call, call.first_output) or (result != 777).all(), text


@seeds(60, 2000)
def test_the_steps_of_a_parallel_axis_may_run_backwards(seed):
    made = drawn_kernel(seed + 5000)
    (call,), args = made.calls, drawn(made.in_avals)
    axes = [axis for axis, order in enumerate(axes_of(call)) if order.kind is Kind.PARALLEL]
    backwards = {axis: lambda at, axis=axis: call.grid[axis] - 1 - at(axis) for axis in axes}
    turned = made.repair_calls(lambda _: Remap.resized(call, {}, computed=backwards).apply())
    np.testing.assert_allclose(Eager()(turned, *args), Eager()(made, *args), 1e-5, 1e-5)
