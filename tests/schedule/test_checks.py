"""Each condition of the schedule layer's proofs, with a kernel on either side of it. Nothing here is compiled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from eager import Eager, drawn, floats, spec
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from written import SCOPE, program

from torch_pallas import schedule
from torch_pallas._private import jaxprs
from torch_pallas.ir.emit import emit
from torch_pallas.ir.program import Program
from torch_pallas.schedule import (
    Illegal,
    Kind,
    Merge,
    Owners,
    PartialSums,
    Reorder,
    Split,
    Tile,
    TileReduction,
)
from torch_pallas.schedule.dimensions import pointwise_dimensions
from torch_pallas.schedule.edges import edges_of
from torch_pallas.schedule.groups import scratch_copies
from torch_pallas.schedule.remap import Remap

START = "pl.when(k == 0)(lambda: [ref.set(jnp.full_like(ref, 1)) for ref in (out, peak, mass)] and None)\n"


def kernel(text, out=(8, 1), index="i0", block=(4, 1), grid=(2, 6), start=START, dtype=np.float32, **options):
    """The body is `text`, on a block `x` of 4 by 3 at (i, k), an output, and the scratch columns `peak` and `mass`."""

    def body(*refs):
        names = ["x", *["donor"] * (len(refs) - 4), "out", "peak", "mass"]
        exec(start + text, SCOPE | dict(zip(names, refs)) | {"i": pl.program_id(0), "k": pl.program_id(1)})

    result, donors = jax.ShapeDtypeStruct(out, dtype), len(options.get("input_output_aliases", ()))
    call = pl.pallas_call(
        body,
        result,
        grid=grid,
        in_specs=[spec((4, 3), "ij"), *[spec(block, index)] * donors],
        out_specs=spec(block, index),
        scratch_shapes=[pltpu.VMEM((4, 1), dtype)] * 2,
        **options,
    )
    avals = [jax.ShapeDtypeStruct((8, 3 * grid[1]), dtype), *[result] * donors]
    return Program.trace(lambda *args: [call(*args)], avals).calls[0]


def results_of(call, args):
    return Eager()(Program.trace(lambda *args: emit(call, args), args), *args)


def assert_keeps_results(call, *ops, args=None):
    args, changed = args or drawn(call.argument_types), call
    for op in ops:
        changed = schedule.apply(changed, op, "a test")
    expected = results_of(call, args)
    assert not np.isnan(expected[0]).any()
    np.testing.assert_allclose(results_of(changed, args), expected, 1e-5, 1e-5)


S, M = "x[...].sum(1, keepdims=True)", "x[...].max(1, keepdims=True)"
FINISH = "\npl.when(k == pl.num_programs(1) - 1)(lambda: out.set(mass[...] * 2))"


def softmax(
    weights="exp(x[...] - top)", fade="exp(old - top)", top=f"jnp.maximum(old, {M})", last="peak[...] = top"
):
    update = f"mass[...] = mass[...] * {fade} + ({weights}).sum(1, keepdims=True)"
    return f"old = peak[...]\ntop = {top}\n{update}\n{last}" + FINISH.replace("* 2", "+ peak[...]")


SAFE = "where(top == -jnp.inf, 0, top)"
REDUCTIONS = [
    f"out[...] = {S} + out[...] - {M}",
    f"out[...] *= 1 + {S} / 8",
    f"out[...] = jnp.minimum(out[...], {S})",
    f"out[...] = jnp.maximum(out[...], {S} + 0.5)",
    f"out[...] = where({S} > 0, out[...] + {S}, out[...])",
    f"out[...] = lax.cond(x[0, 0] > 0, lambda: out[...] + {S}, lambda: out[...] - 1)",
    f"out[...] = lax.fori_loop(0, 2, lambda n, total: total + n * {S}, out[...])",
    f"out[...] = (out[...].reshape(2, 2) + {S}.reshape(2, 2)).reshape(4, 1)",
    f"out[k % 4] += {S}[0]",
    f"out[...] = where(k > 0, out[...] + {S}, {M})",
    f"mass[...] += {S}\nout[...] = mass[...] * 2",
    f"mass[...] += {S}" + FINISH,
    softmax(),
    softmax("jnp.exp2(x[...] - top)", "jnp.exp2(old - top)"),
    softmax("exp(-(top - x[...]) * 3)", "exp(3 * (old - top))"),
    softmax("exp(x[...] / 2 - top * 0.5)", "exp((old - top) * 0.5)"),
    softmax("where(x[...] > 0, exp(x[...] - top), 0)"),
    softmax("-exp(x[...] - top) * x[...] / 2 + exp(-top)"),
    softmax("exp(x[...] - top) @ jnp.ones((3, 2))"),
    softmax("exp(x[...]) / exp(top)"),
    softmax(f"exp(x[...] - {SAFE})", f"exp(old - {SAFE})"),
    softmax("exp(x[...] - where(jnp.isfinite(top), top, 0))"),
    softmax("exp(x[...] - where(top > -jnp.inf, top, 0))"),
    softmax().replace(
        "mass[...] = mass[...] * exp(old - top) +", "mass[...] *= exp(old - top)\nmass[...] +="
    ),
    f"add_to(out, ..., {S})",
]
SERIAL = [
    f"out[...] = {S}\nmass[...] += out[...] * mass[...]",
    f"out[...] = where(out[...] > 0, out[...] + {S}, out[...])",
    f"out[...] = where({S} > 0, out[...] + {S}, jnp.maximum(out[...], {S}))",
    f"mass[...] += 1\nout[...] = where({S} > 0, out[...] + {S}, mass[...] + {S})",
    "out[0] = where(x[0, 0] > 0, out[0] + 1, out[1] + 1)",
    f"out[...] = where({S} > 0, out[...] + {S}, 0)",
    f"out[...] = (out[...] + {S}) * {M}",
    f"out[...] += {S}\nout[...] *= {M}",
    f"out[...] = where(k > 1, out[...] + {S}, {M})",
    f"out[...] = lax.reshape(out[...].reshape(2, 2), (4, 1), (1, 0)) + {S}",
    "out[...] = (out[...] + x[...]).max(1, keepdims=True)",
    "out[out[0, 0].astype(int) % 4] += 1",
    "out[k % 2] = out[k % 3] + 1",
    "peak[0] += 1\nout[peak[0, 0].astype(int) % 4] += 1",
    "out[0] += 1\nout[1] = x[0, :1]",
    "out[...], mass[...] = mass[...] + 1, out[...] + 1",
    "out[...] = lax.while_loop(lambda t: t[0, 0] < 9, lambda t: t + 1, out[...])",
    "out[...] += lax.scan(lambda c, row: (c + row, None), 0.0, out[:, 0])[0]",
    "out[...] += lax.scan(lambda c, _: (c + 1, c), out[...], length=2)[1][0]",
    "out[...] = lax.fori_loop(0, 3, lambda n, c: (c[1] + 1, c[0]), (out[...], x[:, :1]))[0]",
    "out[...] += 1\npl.debug_print('a step')",
    softmax("exp(x[...] - old)"),
    softmax("exp(x[...] - where(top == 1, 0, top))"),
    softmax("exp(x[...] - where(top == x[:, :1], 0, top))"),
    softmax("exp(x[...] - where(top == -jnp.inf, 1, top))"),
    softmax("exp(x[...] - where(top == -jnp.inf, x[:, :1], top))"),
    softmax("exp(x[...] - where(top == -jnp.inf, top, 0))"),
    softmax("exp(x[...] - where(old == -jnp.inf, 0, top))"),
    softmax("exp(x[...] - where(-top == -jnp.inf, 0, top))"),
    softmax("exp(x[...] + where(top == -jnp.inf, 0, -top))"),
    softmax("exp(x[...] - where(top == -jnp.inf, 0, x[:, :1]))"),
    softmax("exp((x[...] - top) * jnp.inf)"),
    softmax(fade="(exp(old - top).T @ exp(top - top.T))[:, :1]"),
    softmax(fade="exp(old - top) * exp(old)"),
    softmax(fade="exp(old - top) * 2"),
    softmax().replace("mass[...] * exp(old - top)", f"(mass[...] + {S}) * exp(old - top)"),
    softmax()
    .replace("mass[...] = mass[...] *", "mass[:2] = (mass[...] *")
    .replace("keepdims=True)\npeak", "keepdims=True))[:2]\npeak"),
    softmax(last="peak[...] = where(x[0, 0] > 0, top, old)"),
    f"add_to(out, ..., out[...] * {S})",
    "out[...] += jnp.sort(jnp.concatenate([out[...], x[...]], 1), 1)[:, :1]",
    "out[...] += jnp.split(out[...], 2)[0].sum()",
    softmax("exp(x[...] + top)", "exp(top - old)"),
    softmax("exp(x[...] - top) + 1"),
    softmax("exp(x[...] - top) + exp(2 * (x[...] - top))"),
    softmax("exp(x[...] - top) * exp(x[...] - top)"),
    softmax("exp(x[...] - top) * exp(old - top)"),
    softmax("where(x[...] > 0, exp(x[...] - top), 1)"),
    softmax("where(x[...] > 0, exp(x[...] - top), exp(x[...] - old))"),
    softmax("x[...] / exp(x[...] - top)"),
    softmax("jnp.tanh(exp(x[...] - top))"),
    softmax("exp(x[...] * top)"),
    softmax("exp((x[...] - top).astype(jnp.bfloat16).astype(jnp.float32))"),
    softmax("jnp.exp2(x[...] - top)"),
    softmax("exp(2 * x[...] - 2 * top)", "exp(2 * old - 2 * top)"),
    softmax("exp(x[...] - top.T[:, :3])"),
    softmax("x[...]"),
    softmax(fade="1"),
    softmax(fade="(2 * exp(old - top))"),
    softmax(fade="exp(old - top + 1)"),
    softmax(fade="exp(old - 0.5 * top)"),
    softmax(fade="exp(old - top) * exp(old - top)"),
    softmax(fade="exp(old - top).T.reshape(4, 1)[::-1]"),
    softmax(top=f"jnp.minimum(old, {M})"),
    softmax(last="peak[...] = jnp.maximum(top, 1)"),
    softmax(last="peak[...] = top.astype(jnp.bfloat16).astype(jnp.float32)"),
    softmax(last="peak[...] = top\nmass[...] += 1"),
    softmax(last="pl.when(k % 2 == 0)(lambda: peak.set(top))"),
    softmax(last="peak[...] = top\nmass[...] = where(x[0, 0] > 0, mass[...], mass[...] * exp(top - old))"),
    softmax("exp(x[...] - top) * exp(-old)"),
    softmax("exp(x[...] - top) * mass[...]"),
    softmax("exp(x[...] - top) * (top == -jnp.inf)"),
    softmax("exp(x[...] - top).astype(int).astype(float)"),
    softmax("exp(x[...] - top) + exp(x[...])"),
    softmax("where(x[...] > 0, exp(x[...] - top), x[...])"),
    softmax("where(x[...] > 0, where(x[...] > 1, exp(x[...] - top), 0), exp(x[...] - old))"),
    softmax(fade="exp(old - top) * x[:, :1]"),
    softmax(last="peak[...] = top\nmass[0] = mass[0]"),
    softmax(fade="exp(old - top + x[:, :1])"),
    softmax(fade="(exp(old - top) @ jnp.ones((1, 1)))"),
    "old, was = peak[...], mass[...]\npeak[...] = top = jnp.maximum(old, x[:, :1])\n"
    "mass[...] = where(x[0, 0] > 0, was * exp(old - top), was)" + FINISH,
    "old = peak[...]\npeak[...] = top = jnp.maximum(old, x[:, :1])\nmass[...] += exp(x[:, 1:2] + top)"
    + FINISH,
    "old = peak[...]\nmass[...] += exp(x[:, 1:2] + old)\npeak[...] = jnp.maximum(old, x[:, :1])" + FINISH,
    f"out[...] = (out[...] + {S}).astype(int).astype(float)",
    "mass[0] += 1\nout[0] = where(x[0, 0] > 0, out[0] + 1, mass[0] + 1)",
    "out[0] = where(x[0, 0] > 0, out[0] + 1, out[1] + 1)\nout[1] += 1",
    "out[...] = take(out, ..., x[:, :1] > 0) + 1",
    "out[...] += 1\nput(out, ..., x[:, :1] > 0)",
    "out[mass[0, 0].astype(int) % 4] += 1\nmass[...] += 1",
    "x[0, 0] = 1.0\nold = out[x[0, 0].astype(int)]\nx[0, 0] = 2.0\nout[x[0, 0].astype(int)] = old + 1",
    f"mass[...] += {S}\npl.when(k == 4)(lambda: out.set(mass[...]))",
    f"mass[...] += {S}\nout[k % 4] = mass[0]",
]


@pytest.mark.parametrize("text", REDUCTIONS)
def test_a_reduction_may_be_shared_out(text):
    assert_keeps_results(kernel(text), PartialSums(1, 2, 2))


@pytest.mark.parametrize("text", SERIAL)
def test_what_only_looks_like_a_reduction_is_serial(text):
    assert schedule.axes_of(kernel(text))[1].kind is Kind.SERIAL


@pytest.mark.parametrize(
    ("text", "has_finish", "dead"),
    [
        (f"out[...] += {S}", False, 0),
        (f"out[...] += {S}\npl.when(k == 5)(lambda: out.set(out[...] / 2))", True, 0),
        (f"mass[...] += {S}" + FINISH, True, 1),
    ],
)
def test_what_the_last_step_does(text, has_finish, dead):
    order = schedule.axes_of(kernel(text))[1]
    assert (order.has_finish, len(order.dead)) == (has_finish, dead)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (f"mass[...] += {S}" + FINISH, Kind.REDUCTION),
        (f"mass[...] = mass[...] / 2 + {S}" + FINISH, Kind.SERIAL),
    ],
)
def test_the_second_of_two_steps_is_judged_without_its_epilogue(text, kind):
    assert schedule.axes_of(kernel(text, grid=(2, 2)))[1].kind is kind


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("lax.fori_loop(0, 4, lambda n, _: out.__setitem__(0, out[0] + x[n, 0]), None)", Kind.REDUCTION),
        ("lax.fori_loop(0, 4, lambda n, _: out.__setitem__(0, x[n, :1]), None)", Kind.SERIAL),
        ("out[0, 0] = lax.fori_loop(0, 4, lambda n, t: t * 2 + x[n, 0], 0.0)", Kind.SERIAL),
        ("lax.fori_loop(0, 4, lambda n, _: pl.debug_print('a turn') or None, None)", Kind.SERIAL),
        ("out[0, 0] = lax.while_loop(lambda t: t < 9, lambda t: t + x[0, 0], 0.0)", Kind.SERIAL),
        ("out[0, 0] = lax.fori_loop(0, k, lambda n, t: t + x[0, 0], 0.0)", Kind.REDUCTION),
    ],
)
def test_the_kind_of_a_loop(text, kind):
    assert [order.kind for _, order in schedule.loops_of(kernel(text))] == [kind]


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("out[...] += 1", 1, 0),
        ("pl.when(k == 0)(lambda: x.set(x[...] * 2))\nout[...] += 1" + FINISH, 2, 1),
        ("pl.when(k < 2)(lambda: x.set(x[...] * 2))\npl.when(k >= 4)(lambda: out.set(x[:, :1]))", 1, 0),
        ("pl.when(k == 5)(lambda: out.set(mass[...]))\nmass[...] += 1", 1, 0),
        ("v = mass[...]\npl.when(k == 5)(lambda: out.set(v))", 1, 0),
        ("pl.debug_print('{}', lax.cond(k == 5, lambda: (out.set(x[:, :1]), 1.0)[1], lambda: 0.0))", 1, 0),
        ("v = pltpu.prng_random_bits((4, 1))\npl.when(k == 5)(lambda: out.set(v * 1.0))", 1, 0),
        ("v = x[:, :1]\npl.when((k == 5) & (i == 0))(lambda: out.set(v))", 1, 1),
        ("pl.debug_print('a')\npl.when(k == 0)(lambda: pl.debug_print('b') or None)", 1, 0),
    ],
)
def test_which_branches_are_a_prologue_or_an_epilogue(text, first, last):
    call = kernel(text)
    edges = edges_of(call.jaxpr, call.grid, 1)
    assert (len(edges.first), len(edges.last)) == (first, last)


EACH = {"out": (8, 18), "index": "ij", "block": (4, 3), "start": ""}
DONOR = {"input_output_aliases": {1: 0}, "start": ""}
IOTA = "lax.broadcasted_iota(jnp.int32, (4, 3), 1)"
LEGAL = [
    (f"out[...] = x[...] * {IOTA} + k * i", EACH, [Merge(1, 4)]),
    (f"out[...] = where(3 * k + {IOTA} < 10, x[...], pl.num_programs(1))", EACH, [Merge(1, 3), Merge(0, 2)]),
    ("out[...] = x[...] + lax.broadcasted_iota(jnp.int32, (4, 3), 0) + i", EACH, [Merge(0, 2)]),
    ("out[...] = x[...] + jnp.full((4, 3), k)", EACH, [Merge(1, 2)]),
    (f"out[...] = x[...] * {IOTA} + k - i * pl.num_programs(0)", EACH, [Split(1, 2), Reorder((2, 0, 1))]),
    (f"out[...] = x[...] * {IOTA} + k", EACH, [Tile(1, 1, 1), Tile(1, 0, 2)]),
    (f"out[...] += {S} * k", {}, [Split(1, 3)]),
    (f"out[...] -= (2 * {S} + {S}) / 3", {}, [Merge(1, 3)]),
    (f"out[...] = jnp.maximum(out[...], {M})", {}, [Merge(1, 2), TileReduction(0, 1, 2)]),
    (f"out[...] += (x[...] * {IOTA}).sum(1, keepdims=True)", {}, [TileReduction(0, 1, 1)]),
    (f"mass[...] += {S}\npl.when(k == 5)(lambda: out.set(mass[...] + k))", {}, [Merge(1, 3)]),
    (f"mass[...] += {S}" + FINISH, {}, [Tile(1, 0, 2), TileReduction(0, 1, 1)]),
    (f"mass[...] += {S}" + FINISH, {}, [Merge(0, 2)]),
    (f"mass[...] += {S}" + FINISH, {}, [Tile(1, 0, 2), Reorder((1, 0, 2))]),
    (f"out[...] += {S} * k", {}, [PartialSums(1, 3, 2)]),
    (f"out[...] += {S}", DONOR, [PartialSums(1, 2, 3)]),
    (f"out[...] = jnp.minimum(out[...], {S})", DONOR, [PartialSums(1, 2, 2)]),
    (f"out[...] += {S}", {"out": (4, 1), "index": "00", **DONOR}, [PartialSums(0, 2, 1)]),
    (softmax("where(k < 4, 0, exp(x[...] - top))"), {}, [PartialSums(1, 2, 2)]),
]


@pytest.mark.parametrize(("text", "options", "ops"), LEGAL)
def test_a_legal_schedule_keeps_the_results(text, options, ops):
    assert_keeps_results(kernel(text, **options), *ops)


def test_a_maximum_that_no_run_has_raised_stays_at_its_start():
    start = "pl.when(k == 0)(lambda: (peak.set(jnp.full((4, 1), -3e38)), mass.set(jnp.zeros((4, 1))))[0])\n"
    x = np.where(np.arange(8)[:, None] % 2, -np.inf, drawn([floats(8, 18)])[0]).astype(np.float32)
    assert_keeps_results(kernel(softmax(), start=start), PartialSums(1, 2, 2), args=[x])


def test_a_maximum_at_the_least_number_is_kept_where_any_column_has_a_term():
    least = np.finfo(np.float32).min
    text = """when(j == 0, lambda: out.set(jnp.full((4, 1), -jnp.inf)), lambda: out2.set(jnp.zeros((4, 2))))
old = out[...]
out[...] = top = jnp.maximum(old, x[:, :1])
out2[...] = out2[...] * exp(old - top) + exp(x[:, :1] - top) * jnp.arange(2)"""
    (call,) = program(text, (1, 4), x=[(4, 4), (4, 1), "ij"], out=[(4, 1)], out2=[(4, 2)]).calls
    x = np.full((4, 4), least)
    peak, _ = results_of(schedule.apply(call, PartialSums(1, 2, 1)), [x])
    assert (peak == least).all()


ROUNDED = f"out[...] = (out[...] + {S}).astype(jnp.bfloat16).astype(jnp.float32)"
ILLEGAL = [
    (ROUNDED, {}, PartialSums(1, 2, 3), "narrow float"),
    (f"out[...] *= {S}", {"dtype": jnp.bfloat16}, PartialSums(1, 2, 3), "narrow float"),
    (f"out[...] += {S}", {}, PartialSums(1, 2, 4), "last step"),
    (f"out[...] += {S}", {}, PartialSums(1, 7, 0), "last step"),
    (softmax(), {}, PartialSums(1, 2, 3), "last step"),
    (f"x[...] *= 2\nout[...] += {S}", {}, PartialSums(1, 2, 3), "writes to an input"),
    (f"out[...] += {S}", {"out": (12, 1)}, PartialSums(1, 2, 2), "one for each index"),
    ("out[...] += 1\npl.debug_print('a step')", {}, Reorder((0, 1)), "prints"),
    ("out[...] += 1\npl.debug_print('a step')", {}, Tile(1, 0, 2), "mixes"),
    (f"out[...] += {S}\npl.debug_print('a step')", {}, TileReduction(0, 1, 1), "prints"),
    (f"out[...] += {S} + donor[...]", DONOR, PartialSums(1, 2, 3), "aliased input"),
    (f"out[...] += {S}", {"out": (4, 1), "index": "00", **DONOR}, Merge(0, 2), "change places"),
    (f"out[...] += {S}", {}, Merge(1, 4), "short"),
    ("out[...] = x[...]", {**EACH, "out": (8, 24)}, Merge(1, 4), "short"),
    ("out[...] = x[...]", {**EACH, "index": lambda i, k: (i, 5 - k)}, Merge(1, 2), "side by side"),
    ("out[...] = x[...][:, ::-1]", EACH, Merge(1, 2), "mixes"),
    ("out[...] = x[...]\npl.when(k == 5)(lambda: out.set(-x[...]))", EACH, Merge(1, 2), "its own block"),
    ("pl.when(k % 2 == 0)(lambda: out.set(x[...]))", EACH, Merge(1, 2), "different branches"),
    (f"out[...] += {S} * k", {}, Merge(1, 2), "spread over the dimension"),
    (f"out[...] += {S} + mass[k % 4]", {}, Merge(1, 2), "more than a mask"),
    (f"out[...] = x[...] - {S}", EACH, Merge(1, 2), "spread over the dimension"),
    (f"out[...] += {S} + 1", {}, Merge(1, 2), "`add` takes"),
    (f"out[...] += {S} * {S}", {}, Merge(1, 2), "`mul` takes"),
    (f"out[...] += {S} + {M}", {}, Merge(1, 2), "`add` takes"),
    (f"out[...] += {S}.max(0, keepdims=True)", {}, Merge(1, 2), "`reduce_max` takes"),
    (f"out[...] += {S}.astype(int).astype(float)", {}, Merge(1, 2), "`convert_element_type` takes"),
    (f"out[...] += lax.div({S}, 2)", {"dtype": np.int32}, Merge(1, 2), "`div` takes"),
    (f"out[...] += {S}\nout[...] += 1", {}, Merge(1, 2), "not folded"),
    (f"out[...] += lax.cond(i > 0, lambda: {S}, lambda: -{S})", {}, Merge(1, 2), "gives a result"),
    (f"out[...] += lax.fori_loop(0, 2, lambda n, t: t * t, {S})", {}, Merge(1, 2), "a loop takes"),
    ("out[:, 0] += lax.reduce_sum(x[...], (1,))", {"dtype": np.float16}, Merge(1, 2), "overflow"),
    (f"out[...] = out[...] / 2 + {S}", {}, TileReduction(0, 1, 1), "the steps share"),
    (f"out[...] += {S}", {}, TileReduction(0, 1, 2), "would be short"),
    (f"out[...] += {S}", {}, Tile(1, 0, 3), "two blocks"),
    (f"out[...] += {S}\nmass[0] = x[0, :1]", {}, Tile(1, 0, 2), "mixes"),
    (f"out[...] += {S}\nmass[...] += 1", {}, Owners(0), "another ref"),
    (f"out[...] += {S}\nx[...] *= 2", {"start": ""}, Owners(0), "another ref"),
    ("out[...] = x[...] + donor[...]", EACH | DONOR, Owners(0), "aliased input is read"),
]


@pytest.mark.parametrize(("text", "options", "op", "why"), ILLEGAL)
def test_an_illegal_schedule_is_refused(text, options, op, why):
    with pytest.raises(Illegal, match=why):
        op.check(kernel(text, **options))


@pytest.mark.parametrize(
    "index",
    [
        "x[...][jnp.arange(4) // 2, :, :]",
        "x[...][1 - jnp.arange(2), :2]",
        "lax.gather(x[...], jnp.arange(2)[None], lax.GatherDimensionNumbers((1, 2), (0,), (0, 1)), (1, 4, 4))",
    ],
)
def test_which_dimensions_pass_whole_through_a_gather(index):
    written = f"t = {index}\nout[0] = t.sum(0)[:2].sum()"
    body = program(written, x=[(2, 4, 4)], out=[(1,)]).calls[0].jaxpr
    (gather,) = (eqn for eqn in body.eqns if eqn.primitive.name == "gather")
    part = jaxprs.part(gather.invars, [gather], gather.outvars)
    table, rows = gather.invars[0], gather.outvars[0]
    kept = {own[table] for own in pointwise_dimensions(part, True) if table in own and rows in own}
    assert kept == ({1, 2} if index.endswith(":]") else {2})


def test_merged_steps_need_scratch_of_their_own_where_an_inner_axis_hands_it_on():
    call = kernel(f"mass[...] += {S}" + FINISH)
    assert scratch_copies(call, {0: 2}) == {3: [0]}
    assert scratch_copies(call, {1: 2}) == scratch_copies(call, {0: 2, 1: 6}) == {}


def test_each_owner_adds_to_its_own_blocks():
    options = {"out": (18, 1), "index": lambda i, k: ((i + 2 * k) % 5, 0), **DONOR}
    assert_keeps_results(kernel(f"out[...] += {S} * k", **options), Owners(0))


def test_a_short_last_block_is_tiled():
    assert_keeps_results(kernel("out[...] = x[...] + i", **EACH | {"out": (5, 18)}), Tile(1, 0, 2))


def test_a_new_grid_keeps_each_axis_with_its_semantics_and_its_size():
    def body(out):
        out[...] = jnp.full((1, 1), 10 * pl.program_id(0) + pl.num_programs(1), np.float32)

    params = pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary"))
    options = {"out_specs": spec((1, 1), "ij"), "compiler_params": params}
    sizes = [np.int32(2), np.int32(3)]
    (call,) = Program.trace(
        lambda *grid: [pl.pallas_call(body, floats(2, 3), grid=grid, **options)()], sizes
    ).calls
    turned = Remap(call, (None, 1, None), (1, None, 0)).apply()
    assert turned.compiler_params.dimension_semantics == ("arbitrary", "parallel", "parallel")
    np.testing.assert_array_equal(results_of(turned, sizes)[0], [[3] * 3, [13] * 3])


@pytest.mark.parametrize(
    ("function", "kept"),
    [
        (lambda x: jnp.tanh(x) * x, {0: 0, 1: 1, 2: 2}),
        (lambda x: x.transpose(2, 0, 1), {0: 1, 1: 2, 2: 0}),
        (lambda x: x + x.transpose(0, 2, 1), {0: 0}),
        (lambda x: x - x.sum(1, keepdims=True), {0: 0, 2: 2}),
        (lambda x: x.argmax(1), {0: 0, 2: 1}),
        (lambda x: x.cumsum(2)[::-1], {1: 1}),
        (lambda x: x[:, 1:], {0: 0, 2: 2}),
        (lambda x: x[1], {1: 0, 2: 1}),
        (lambda x: x.reshape(8, 4), {2: 1}),
        (lambda x: x.reshape(4, 2, 4), {2: 2}),
        (lambda x: lax.reshape(x, (2, 4, 4), (0, 2, 1)), {}),
        (lambda x: jnp.stack([x, x], 1), {0: 0, 1: 2, 2: 3}),
        (lambda x: x[:, :, 3 - jnp.arange(4)], {}),
        (lambda x: jnp.unstack(x, axis=1)[0], {0: 0, 2: 1}),
        (lambda x: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]), {0: 0, 2: 2}),
        (lambda x: lax.top_k(x, 4)[0], {0: 0, 1: 1}),
        (lambda x: jnp.einsum("bij,bkj->bik", x, jnp.ones((2, 4, 4))), {0: 0, 1: 1}),
        (lambda x: jnp.einsum("bij,bjk->bik", x, x), {}),
        (lambda x: jnp.take_along_axis(x, x.astype(int), 2, mode="clip"), {0: 0, 1: 1}),
        (lambda x: jnp.take_along_axis(x, x.astype(int), 0, mode="clip"), {1: 1, 2: 2}),
        (lambda x: lax.scan(lambda c, row: (c + row, c), jnp.zeros((4, 4)), x)[1], {1: 1, 2: 2}),
        (lambda x: lax.fori_loop(0, 2, lambda n, c: c.transpose(0, 2, 1), x), {0: 0}),
    ],
)
def test_which_dimensions_a_body_treats_element_by_element(function, kept):
    shape = jax.eval_shape(function, floats(2, 4, 4))
    call = pl.pallas_call(lambda x, out: out.set(function(x[...])), shape)
    body = Program.trace(lambda x: [call(x)], [floats(2, 4, 4)]).calls[0].jaxpr
    x, out = body.invars
    assert {own[x]: own[out] for own in pointwise_dimensions(body) if x in own and out in own} == kept
