"""What the analysis says of axes and loops, and the checks of the operations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuzz import schedules
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas import schedule
from torch_pallas.ir.program import Program
from torch_pallas.schedule import Illegal, Kind
from torch_pallas.schedule.edges import edges_of


def call_of(update, dtype=jnp.float32, grid=(2, 6), rows=lambda i, k: (i, 0)):
    """`update(x, out, scratch, k)` follows a first step that clears both."""

    def body(x, out, scratch):
        k = pl.program_id(1)

        @pl.when(k == 0)
        def _():
            out[...], scratch[...] = jnp.zeros_like(out), jnp.zeros_like(scratch)

        update(x, out, scratch, k)

    specs = {"in_specs": [pl.BlockSpec((4, 4), lambda i, k: (i, k))], "out_specs": pl.BlockSpec((4, 4), rows)}
    shape = jax.ShapeDtypeStruct((8, 4), dtype)
    kernel = pl.pallas_call(body, shape, grid=grid, scratch_shapes=[pltpu.VMEM((4, 4), dtype)], **specs)
    return Program.trace(lambda x: [kernel(x)], [jax.ShapeDtypeStruct((8, 24), dtype)]).calls[0]


def add(x, out, *_):
    out[...] += x[...]


def softmax(rate=1.0, fade_rate=1.0, fades=lambda k: True):
    def update(x, out, peak, k):
        top = jnp.maximum(peak[...], x[...])
        pl.when(fades(k))(
            lambda: out.set(
                out[...] * jnp.exp(fade_rate * (peak[...] - top)) + jnp.exp(rate * (x[...] - top))
            )
        )
        peak[...] = top

    return update


REDUCTIONS = {
    "`out` is a sum": add,
    "`out` is a minimum": lambda x, out, *_: out.set(jnp.minimum(x[...], out[...])),
    "`out` is a product": lambda x, out, *_: out.set(out[...] * x[...]),
    "`scratch` is a sum": lambda x, out, scratch, k: (add(x, scratch), out.set(scratch[...] * 2)),
    "`out` is a sum relative to `scratch`": softmax(2.0, 2.0),
}
SERIAL = {
    "decays": lambda x, out, *_: out.set(out[...] / 2 + x[...]),
    "alternates": lambda x, out, *_: out.set(x[...] - out[...]),
    "transposes": lambda x, out, *_: out.set(out[...].T + x[...]),
    "doubles": lambda x, out, *_: out.set(out[...] + out[...]),
    "shifts rows": lambda x, out, *_: out.__setitem__(0, out[1] + x[0]),
    "moves with the step": lambda x, out, _, k: out.__setitem__(k % 4, out[(k + 1) % 4] + x[0]),
    "restarts": lambda x, out, _, k: out.set(jnp.where(k == 3, 0, out[...]) + x[...]),
    "is clipped": lambda x, out, *_: (add(x, out), out.set(jnp.maximum(out[...], 0))),
    "is truncated": lambda x, out, *_: out.set((out[...] + x[...]).astype(jnp.int32).astype(jnp.float32)),
    "decides a branch": lambda x, out, *_: pl.when(out[0, 0] < 1)(lambda: add(x, out)),
    "is summed again": lambda x, out, scratch, _: (add(x, scratch), add(scratch, out)),
    "decays in a loop": lambda x, out, *_: out.set(
        lax.fori_loop(0, 2, lambda _, t: t / 2 + x[...], out[...])
    ),
    "has two rates": softmax(1.0, 1 + 2**-20),
    "misses a rise": softmax(fades=lambda k: k % 2 == 0),
}


@pytest.mark.parametrize("why", REDUCTIONS)
def test_a_reduction_names_its_totals(why):
    rows, steps = schedule.axes_of(call_of(REDUCTIONS[why]))
    assert (rows.kind, steps.kind) == (Kind.PARALLEL, Kind.REDUCTION) and why in steps.why


@pytest.mark.parametrize("name", SERIAL)
def test_a_total_that_does_more_is_serial(name):
    order = schedule.axes_of(call_of(SERIAL[name]))[1]
    assert order.kind is Kind.SERIAL and order.why.startswith(("`out`", "`scratch`"))


def test_a_serial_axis_names_the_line():
    assert "out[...] / 2" in schedule.axes_of(call_of(SERIAL["decays"]))[1].location.source


LOOPS = {
    Kind.PARALLEL: lambda x, out, *_: lax.fori_loop(0, 4, lambda n, _: out.__setitem__(n, x[n]), None),
    Kind.REDUCTION: lambda x, out, *_: out.set(lax.fori_loop(0, 4, lambda n, total: total - x[n], x[...])),
    Kind.SERIAL: lambda x, out, *_: lax.fori_loop(
        1, 4, lambda n, _: out.__setitem__(n, out[n - 1] + x[n]), None
    ),
}


@pytest.mark.parametrize("kind", LOOPS)
def test_the_kind_of_a_loop(kind):
    assert [order.kind for _, order in schedule.loops_of(call_of(LOOPS[kind]))] == [kind]


@pytest.mark.parametrize(
    ("call", "op", "why"),
    [
        (lambda: call_of(SERIAL["decays"]), schedule.PartialSums(1, 2, 3), "the axis is serial"),
        (lambda: call_of(add, jnp.float16), schedule.PartialSums(1, 2, 3), "narrow float"),
        (lambda: call_of(REDUCTIONS["`scratch` is a sum"]), schedule.PartialSums(1, 2, 3), "the last step"),
        (lambda: call_of(add, rows=lambda i, k: (0, 0)), schedule.PartialSums(1, 2, 3), "outer axis"),
        (lambda: call_of(add, rows=lambda i, k: (0, 0)), schedule.Reorder((1, 0)), "change places"),
        (lambda: call_of(REDUCTIONS["`scratch` is a sum"]), schedule.Reorder((1, 0)), "come between"),
        (lambda: call_of(add), schedule.Split(1, 4), "multiple"),
        (lambda: call_of(add), schedule.Merge(1, 2), "has the dimension"),
        (lambda: call_of(SERIAL["transposes"]), schedule.Tile(1, 0, 2), "mixes the elements"),
        (
            lambda: call_of(lambda x, out, *_: out.set(out[...] + x[...].max())),
            schedule.TileReduction(0, 1, 2),
            "folded",
        ),
    ],
)
def test_a_refusal_names_its_check(call, op, why):
    with pytest.raises(Illegal, match=why):
        schedule.apply(call(), op)


@pytest.mark.parametrize(
    ("update", "name"),
    [
        (lambda x, out: jnp.maximum(out, -x.max(1, keepdims=True)), "neg"),
        (lambda x, out: out + 1 / x.sum(1, keepdims=True), "div"),
    ],
)
def test_a_result_for_one_piece_may_only_be_scaled_as_a_sum(update, name):
    call = call_of(lambda x, out, *_: out.set(update(x[...], out[...])))
    with pytest.raises(Illegal, match=f"`{name}` takes a result for one piece"):
        schedule.apply(call, schedule.TileReduction(0, 1, 2))


def test_a_branch_for_the_first_step_after_the_update_is_no_prologue():
    def update(x, out, _, k):
        out[...] += x[...]
        pl.when(k == 0)(lambda: out.set(out[...] * 3))

    call = call_of(update)
    assert len(edges_of(call.jaxpr, call.grid, 1).first) == 1


def test_a_short_last_group_of_steps_may_not_reach_a_total_that_has_no_prologue():
    x, total = jax.ShapeDtypeStruct((4, 24), np.float32), jax.ShapeDtypeStruct((4, 1), np.float32)
    body = lambda x, out: out.set(out[...] + x[...].sum(1, keepdims=True))
    kernel = pl.pallas_call(body, total, grid=(6,), in_specs=[pl.BlockSpec((4, 4), lambda k: (0, k))])
    (call,) = Program.trace(lambda x: [kernel(x)], [x]).calls
    assert schedule.is_legal(call, schedule.Merge(0, 3)) and not schedule.is_legal(call, schedule.Merge(0, 4))


def test_a_tiled_reduction_is_a_longer_axis_with_the_same_result():
    call = call_of(lambda x, out, *_: out.set(out[...] + x[...] @ x[...].T))
    tiled = schedule.apply(call, schedule.TileReduction(0, 1, 2))
    assert tiled.grid[-1] > call.grid[-1] and schedule.axes_of(tiled)[-1].kind is Kind.REDUCTION
    x = np.random.default_rng(0).uniform(-1, 1, (8, 24)).astype(np.float32)
    program = Program.trace(lambda x: schedules.emit(tiled, [x]), [x])
    blocks = x.reshape(2, 4, 24)
    np.testing.assert_allclose(
        schedules.interpreted(program, [x])[0], (blocks @ blocks.mT).reshape(8, 4), atol=1e-5
    )


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 200))]
)
def test_random_schedules_agree_with_the_interpreter(seed):
    faults = [fault for _, fault in schedules.trials(seed)]
    assert faults and not any(faults), faults
