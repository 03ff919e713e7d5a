"""The operations that change how a kernel is spelled, with a kernel on either side of each condition."""

# ruff: noqa: E501 (the bodies of kernels)
import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from schedule.support import assert_verdict, cases
from written import Data, halves, program

from torch_pallas._private.mosaic_rules import is_early_stack
from torch_pallas.ir.operands import inlined_body
from torch_pallas.schedule import (
    AsColumns,
    FinishInBranch,
    GatherFromRefs,
    GuardInside,
    Kind,
    LiftLoop,
    Narrow,
    StartFromNothing,
    StartInBranches,
    StoreRows,
    axes_of,
)
from torch_pallas.schedule.plain_form import in_plain_form

SUM = {"grid": (2, 3), "x": [(8, 6), (4, 2), "ij"], "out": [(8, 2), (4, 2), "i0"]}
KEPT = SUM | {"scratch": {"s": (4, 2)}}
WHOLE = {"x": [(4, 4)], "out": [(4, 4)]}
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
SHARED = {"x": [(4, 4), IN_HBM], "out": [(4, 4), IN_HBM], "aliases": {0: 0}}
PACED = {"grid": (2,), "x": [(8, 4), (4, 4), "i0"], "out": [(8, 4), (4, 4), "i0"], "aliases": {0: 0}}
NO_START = "no `where` starts"
integers = lambda *shape: jax.ShapeDtypeStruct(shape, np.int32)


@cases(
    (StartInBranches(), "out[...] = where(j == 0, 0, out[...]) + x[...]", SUM),
    (StartInBranches(), "out[...] = where(j > 0, out[...], 2.0) + x[...]", SUM),
    (StartInBranches(), "out[...] = where(j == 0, x[...] * 3, out[...]) + x[...]", SUM),
    (StartInBranches(), "t = x[...]\nout[...] = where(j == 0, t, out[...] + t)", SUM),
    (StartInBranches(), "t = x[...]\nout[...] = where(j > 0, jnp.maximum(t, out[...]), t)", SUM),
    (StartInBranches(), "t = x[...]\nout[...] = where(j == 0, t, out[...] * t)", SUM),
    (StartInBranches(), "t = x[...]\nout[...] = where(j == 0, t, out[...] - t)", SUM),
    (StartInBranches(), "t = x[...]\nout[...] = where(j == 0, t, out[...] + 2 * t)", SUM),
    (StartInBranches(), "t = x[...]\nout[...] = where(j == 0, t, (out[...] + t) * 2)", SUM),
    (StartInBranches(), "s[...] = x[...] * 2\nt = s[...]\nout[...] = where(j == 0, t, out[...]) + t", KEPT),
    (StartInBranches(), "out[...] = lax.select(jnp.broadcast_to(j == 0, (4, 2)), x[...], out[...]) + 1", SUM),
    (StartInBranches(), "when(j != 1, lambda: out.set(where(j == 0, x[...] * 2, out[...]) + x[...]))", SUM),
    (StartInBranches(), "t = x[...]\nwhen(j < 2, lambda: out.set(where(j == 0, t, out[...] + t)))", SUM),
    (StartInBranches(), "when(j < 2, lambda: out.set(where(j != 1, 0, out[...]) + x[...]))", SUM, NO_START),
    (StartInBranches(), "out[0] = x[0]\nwhen(j < 2, lambda: out.set(where(j == 0, 0, out[...]) + 1))", SUM, NO_START),
    (StartInBranches(), "when(x[0, 0] > 0, lambda: out.set(where(j == 0, 0, out[...]) + 1))", SUM, NO_START),
    (StartInBranches(), "out[...] = where(x[0, 0] > 0, 0, out[...]) + x[...]", SUM, NO_START),
    (StartInBranches(), "old = out[...]\nout[...] = where(j == 0, 0, old) + old", SUM, NO_START),
    (StartInBranches(), "old = out[...]\nout[...] = where(j == 0, old, old)", SUM, NO_START),
    (StartInBranches(), "out[0] = where(j == 0, 0, out[0]) + 1", SUM, NO_START),
    (StartInBranches(), "out[0] = where(j == 0, 0, out[...]).sum(0)", SUM, NO_START),
    (StartInBranches(), "s[...] = swap(out, where(j == 0, 0, out[...]))", KEPT, NO_START),
    (StartInBranches(), "out[...] = lax.select_n(j, x[...], out[...], x[...] * 2)", SUM, NO_START),
    (StartInBranches(), "out[...] = where(j == 0, 0, out[...]) + 1\npl.debug_print('a')", SUM, "prints"),
    (StartFromNothing(), "when(j == 0, lambda: out.set(x[...]))\nwhen(j > 0, lambda: out.set(out[...] + x[...]))", SUM),
    (StartFromNothing(), "when(j > 0, lambda: out.set(jnp.minimum(x[...], out[...])))\nwhen(j == 0, lambda: out.set(x[...]))", SUM),
    (StartFromNothing(), "lax.cond(j == 0, lambda: out.set(x[...] * 2), lambda: out.set(out[...] * (x[...] * 2)))", SUM),
    (StartFromNothing(), "when(j == 0, lambda: out.set(x[...].astype(int)))\nwhen(j > 0, lambda: out.set(out[...] + x[...].astype(int)))", SUM | {"out": [integers(8, 2), (4, 2), "i0"]}),
    *(
        (StartFromNothing(), f"when(j == 0, lambda: {first})\nwhen({test}, lambda: {later})", KEPT, "no two")
        for first, test, later in [
            ("out.set(x[...])", "j > 1", "out.set(out[...] + x[...])"),
            ("out.set(x[...])", "j >= 0", "out.set(out[...] + x[...])"),
            ("out.set(x[...])", "x[0, 0] > 0", "out.set(out[...] + x[...])"),
            ("out.set(x[...])", "j > 0", "out.set(out[...] - x[...])"),
            ("out.set(x[...] * 2)", "j > 0", "out.set(out[...] + x[...] * 3)"),
            ("out.set(x[...])", "j > 0", "s.set(s[...] + x[...])"),
            ("out.set(x[...])", "j > 0", "out.set(x[...])"),
            ("out.set(out[...] + x[...])", "j > 0", "out.set(out[...] + x[...])"),
            ("out.set(x[...])", "j > 0", "out.set(out[...] + out[...])"),
            ("out.set(x[...])", "j > 0", "out.set(out[:1] + x[...])"),
            ("out.set(x[...])", "j > 0", "(s.set(x[...]), out.set(out[...] + x[...]))"),
            ("out.at[0].set(x[0])", "j > 0", "out.at[0].set(out[0] + x[0])"),
            ("out.at[:2].set(x[:2])", "j > 0", "out.set(out[...] + x[:2][:1])"),
            ("out.at[0].set(x[0, 0] * jnp.ones(2))", "j > 0", "out.at[0].set(out[...][0] + x[0])"),
            ("out.set(out[...] * 2)", "j > 0", "out.set(out[...] + out[...] * 2)"),
            ("out.set(x[...])", "j > 0", "out.set(out[...] * 0 + 1)"),
            ("out.set(x[...])", "j > 0", "out.set(out[...] + x[...] * out[...])"),
        ]
    ),
    (FinishInBranch(1), "when(j == 0, lambda: s.set(x[...]))\ns[...] += x[...]\nout[...] = s[...] * 2", KEPT),
    (FinishInBranch(1), "when(j == 0, lambda: s.set(x[...]))\nt = s[...] + x[...]\ns[...] = t\nout[...] = t * x[...]", KEPT),
    (FinishInBranch(1), "when(j == 0, lambda: s.set(x[...]))\nold = s[...]\ns[...] = old + x[...]\nout[...] = old", KEPT),
    (FinishInBranch(1), "when(j == 0, lambda: s.set(x[...]))\ns[...] += x[...]\nwhen(i < 2, lambda: out.set(s[...]))", KEPT, "every store"),
    (FinishInBranch(1), "when(j == 0, lambda: s.set(x[...]))\ns[0] += x[0]\nout[...] = s[...] * 2", KEPT),
    (FinishInBranch(1), "when(j == 0, lambda: s.set(x[...]))\nrow = s[0] + x[0]\ns[0] = row\nout[...] = row + x[...]", KEPT),

    (StartFromNothing(), "lax.cond(x[0, 0] > 0, lambda: out.set(x[...]), lambda: out.set(out[...] + x[...]))", SUM, "no two"),
    (StartFromNothing(), "when(j == 0, lambda: out.set(x[...]))\nwhen(j > 0, lambda: out.set(out[...] + x[...]))\nwhen(j == 2, lambda: out.set(out[...] * 2))", SUM),
    (StartInBranches(), "out[...] = where(j == 0, 0, out[:1]) + x[...]", SUM, NO_START),
    (StartInBranches(), "out[...] = lax.clamp(j * 1.0, out[...], 9.0) + x[...]", SUM, NO_START),
    (FinishInBranch(1), "when(j == 0, lambda: out.set(x[...]))\nout[...] += x[...]", SUM, "every store"),
)  # fmt: skip
def test_starts_and_finishes(op, text, layout, why):
    if new := assert_verdict(op, text, layout, why):
        assert "cond" in [eqn.primitive.name for eqn in new.jaxpr.eqns]


def test_a_sum_that_starts_from_nothing_keeps_a_negative_zero():
    text = "t = -jnp.zeros((4, 2))\nout[...] = where(j == 0, t, out[...] + t)"
    new = assert_verdict(StartInBranches(), text, SUM)
    assert "select_n" not in str(inlined_body(new)) and "-0.0" in str(inlined_body(new))


def first(name, text, layout):
    names = [eqn.primitive.name for eqn in inlined_body(program(text, **layout).calls[0]).eqns]
    return next(n for n, each in enumerate(names) if each in name.split())


STEPS = {"grid": (3,), "x": [(4, 4)], "out": [(12, 4), (4, 4), "i0"]}
ZERO = "out[...] = x[...] * 0\n"


@pytest.mark.parametrize(
    "text, layout, why",
    [
        ("out[...] = loop(0, 4, lambda n, t: t + x[n] * n, x[...])", WHOLE, None),
        ("out[...] = loop(1, 4, lambda n, t: t + x[n] * n, x[...])", WHOLE, None),
        ("out[...] = loop(0, 4, lambda n, t: (t[0] + x[n] * t[1], t[1]), (x[...], x[0]))[0]", WHOLE, None),
        ("out[...] = x[...]\nout[...] = loop(0, 4, lambda n, t: t + out[0], out[...])", WHOLE, None),
        ("out[...] = lax.scan(lambda n, _: (n + 1, None), 2, length=3)[0] * x[...]", WHOLE, None),
        ("out[...] = lax.scan(lambda n, _: (n + 1, None), i, length=3)[0] * x[...]", STEPS, None),
        ("out[...] = loop(0, 3, lambda n, t: t * 2, 1.5) * x[...]", WHOLE, None),
        ("each(0, 4, lambda n: out.at[n].set(x[3 - n]))", WHOLE, None),
        ("out[...] = loop(0, i + 1, lambda n, t: t + x[n], x[...])", STEPS, None),
        ("out[...] = loop(i, 4, lambda n, t: t + x[n], x[...])", STEPS, None),
        ("out[...] = lax.while_loop(lambda n: n < 2, lambda n: n + 1, 2 * i) * x[...]", STEPS, None),
        ("out[...] = loop(0, 4, lambda n, t: (t[0] + t[1], t[1]), (x[...], (out.set(x[...] * 3), out[...])[1]))[0]", WHOLE, "computed again"),
        ("out[...] = loop(0, 3, lambda n, t: (t[0] + t[1], t[1] * 2), (x[...], 1.0))[0]", WHOLE, None),
        ("out[...] = x[...]\nout[...] += x[...]\neach(0, 4, lambda n: out.at[n].set(out[n] * 2))\nout[...] += 1", WHOLE, None),
        ("out[...] = loop(i - 1, 4, lambda n, t: t + n, x[...])", STEPS, "data decides"),
        ("out[...] = loop(0, x[0, 0].astype(int), lambda n, t: t + n, x[...])", WHOLE, "data decides"),
        ("out[...] = loop(x[0, 0].astype(int), 4, lambda n, t: t + n, x[...])", WHOLE, "data decides"),
        ("out[...] = lax.while_loop(lambda t: t[0, 0] < 9, lambda t: t + 1, x[...])", WHOLE, "each turn decides"),
        ("out[...] = lax.while_loop(lambda n: n < 5, lambda n: n + 2, i) * x[...]", STEPS, "each turn decides"),
        ("out[...] = loop(0, 1, lambda n, t: t + 1, x[...])", WHOLE, "one turn"),
        ("out[...] = lax.scan(lambda t, row: (t + row, None), x[...], x[...])[0]", WHOLE, "rows"),
        ("out[...] = lax.scan(lambda t, _: (t + 1, t), x[0], length=4)[1]", WHOLE, "rows"),
        ("out[...] = jax.random.uniform(loop(0, 3, lambda n, key: jax.random.fold_in(key, n), jax.random.key(0)), (4, 4))", WHOLE, "random key"),
        (ZERO + "t = out[...]\neach(0, 4, lambda n: out.set(out[...] + t + 1))", WHOLE, "computed again"),
        (ZERO + "t = out[...]\neach(0, 4, lambda n: out.set(out[...] + 1))\nout[...] += t", WHOLE, "computed again"),
        ("each(0, 4, lambda n: out.at[n].set(x[3 - n]))", PACED, "earlier turn"),
    ],
)  # fmt: skip
def test_a_loop_as_an_axis(text, layout, why):
    assert_verdict(LiftLoop(first("scan while", text, layout)), text, layout, why)


def guarded(inside):
    return ZERO + f"@pl.when(i != 1)\ndef _():\n    {inside}"


ROW = "lambda n: out.at[n].set(x[n] + n)"
KEEPS_DEAD_CODE = pytest.mark.skipif(not is_early_stack(), reason="newer JAX drops results that nothing uses")
COUNTING = "lax.while_loop(lambda n: n < {1}, lambda n: (out.at[n].set(x[n] + n), n + 1)[1], {0})"


@pytest.mark.parametrize(
    "text, layout, why",
    [
        (guarded(f"each(1, 4, {ROW})"), STEPS, None),
        (guarded(COUNTING.format(1, 3)), STEPS, None),
        (guarded("t = x[0] * 2; each(0, 3, lambda n: out.at[n].set(t + n))") + "\nwhen(i == 0, lambda: out.at[3].set(x[0]))", STEPS, None),
        (guarded("each(0, 3, lambda n: out.at[n].set(out[n] + x[n + 1] * x[0] + n))"), STEPS, None),
        (guarded("lax.fori_loop(1, 4, lambda n, t: (out.at[n].set(t + n), t)[1], x[0])"), STEPS, None),
        (guarded("t = out[0] * 2; each(0, 4, lambda n: out.at[n].set(t + 1))"), STEPS, "does more"),
        (guarded("t = swap(out, x[...]); each(0, 4, lambda n: out.at[n].set(x[0]))"), STEPS, "does more"),
        (f"out[0] = x[0] * lax.cond(i == 0, lambda: (each(0, 4, {ROW}), x[0, 0])[1], lambda: 1.0)", STEPS, "no `pl.when`"),
        (guarded(f"each(0, i, {ROW})"), STEPS, "no constant"),
        (guarded(f"each(i, 4, {ROW})"), STEPS, "no constant"),
        (guarded("lax.while_loop(lambda n: n * n < 9, lambda n: (out.at[n].set(x[0]), n + 1)[1], 0)"), STEPS, "no constant"),
        (guarded(f"out[0] = x[0]; each(1, 4, {ROW})"), STEPS, "does more"),
        (guarded("t = out[0]; each(0, 4, lambda n: out.at[n].set(t + 1))"), STEPS, "does more"),
        (guarded(f"each(0, 4, {ROW}); out[0] = x[1]"), STEPS, "end in a loop"),
        (guarded("loop(0, 4, lambda n, t: (out.at[n].set(t), t * 2)[1], x[0])"), STEPS, "carries"),
        (guarded("lax.scan(lambda _, row: (out.at[0].set(row), None), None, x[...])"), STEPS, "carries"),
        pytest.param(guarded("lax.scan(lambda *_: (None, x[0]), None, length=2)"), STEPS, "carries", marks=KEEPS_DEAD_CODE),
        (f"lax.cond(i == 0, lambda: each(0, 4, {ROW}), lambda: out.set(x[...]))", STEPS, "no `pl.when`"),
        (f"lax.switch(i, [lambda: None, lambda: each(0, 4, {ROW}), lambda: out.set(x[...])])", STEPS, "no `pl.when`"),
        (guarded(f"each(0, 4, {ROW})"), PACED, "earlier turn"),
    ],
)  # fmt: skip
def test_a_guard_inside_its_loop(text, layout, why):
    assert_verdict(GuardInside(first("cond", text, layout)), text, layout, why)


SCAN = "last, rows = lax.scan(lambda t, row: (t + row, t * row), x[0], x[...]{})\n"
TWO = WHOLE | {"out2": [(4, 4)]}
IDS = "ids = jnp.arange(3) * {} - 2\n"
TALL = {"x": [(6, 4)], "out": [(3, 4)]}
LANES = {"grid": (3,), "x": [(4, 12), (4, 4), "0i"], "out": [(4, 4)], "scratch": {"s": (4, 4)}}
FILL, TOP = "when(i == 0, lambda: s.set(jnp.ones((4, 4))))\n", "x[...].max(1, keepdims=True)"
USE = "\nout[...] = s[...] * x[...]"


@cases(
    (StoreRows(), SCAN.format("") + "out[...] = rows", WHOLE),
    (StoreRows(), SCAN.format(", reverse=True") + "out[...] = rows\nout2[...] = last + x[...]", TWO),
    (StoreRows(), SCAN.format("") + "out[...] = rows.astype(out.dtype)", {"x": [(4, 4)], "out": [halves(4, 4)]}),
    (StoreRows(), "a, b = lax.scan(lambda t, r: (t + r, (t, r * t)), x[0], x[...])[1]\nout[...], out2[...] = a * 2, b", TWO),
    (StoreRows(), SCAN.format("") + "out[...] = rows\nout2[...] = loop(0, 2, lambda n, t: t * t, x[...])", TWO),
    (StoreRows(), SCAN.format("") + "out[...] = rows\nout2[...] = lax.scan(lambda t, r: (t * r, t), x[1], x[...])[1]", TWO),
    (StoreRows(), SCAN.format("") + "out2[...] = swap(out, rows)", TWO, "no scan"),
    (StoreRows(), SCAN.format("") + "out[...] = rows * 2", WHOLE, "no scan"),
    (StoreRows(), SCAN.format("") + "out[...] = out2[...] = rows", TWO, "no scan"),
    (StoreRows(), SCAN.format("") + "out[...] = x[...]\nout[...] = rows", WHOLE, "no scan"),
    (StoreRows(), SCAN.format("") + "out[1:5] = rows", {"x": [(4, 4)], "out": [(5, 4)]}, "no scan"),
    (StoreRows(), SCAN.format("") + "out[0] = rows", {"x": [(4, 4)], "out": [(1, 4, 4)]}, "no scan"),
    (StoreRows(), SCAN.format("") + "out[...] = rows", PACED, "stored early"),
    (GatherFromRefs(), IDS.format(2) + "out[...] = x[...][ids]", TALL),
    (GatherFromRefs(), IDS.format(5) + "out[...] = x[...][ids]", TALL),
    (GatherFromRefs(), IDS.format(5) + "out[...] = jnp.take(x[...], ids, 0, fill_value=7.0)", TALL),
    (GatherFromRefs(), IDS.format(4) + "out[...] = jnp.take(x[...], ids, 0, mode='clip')", TALL),
    (GatherFromRefs(), IDS.format(1) + "out[...] = x[...][ids] + (x[...] * 2)[ids]", TALL),
    (GatherFromRefs(), IDS.format(1) + "out[...] = x[1:][ids]", TALL, "no rows"),
    (GatherFromRefs(), IDS.format(1) + "out[...] = x[...][:, ids][:4].T", TALL, "no rows"),
    (GatherFromRefs(), IDS.format(1) + "out[:, :2] = x[...][ids, :2]", TALL, "no rows"),
    (GatherFromRefs(), IDS.format(1) + "out[...] = x[...][ids[None]][0]", TALL, "no rows"),
    (GatherFromRefs(), IDS.format(1) + "out[...] = lax.gather(x[...], ids[:, None] + 2, lax.GatherDimensionNumbers((0,), (0,), (0,)), (1, 4)).T", TALL, "no rows"),
    (GatherFromRefs(), IDS.format(1) + "out[:, :2] = lax.gather(x[...], ids[:, None] + 2, lax.GatherDimensionNumbers((1,), (0,), (0,)), (1, 2))", TALL, "no rows"),
    (GatherFromRefs(), "out[...] = x[...][3 - jnp.arange(4)]", WHOLE, "no rows"),
    (GatherFromRefs(), IDS.format(1) + "t = x[...]\nx[...] = t * 2\nout[...] = t[ids]", TALL, "no rows"),
    (GatherFromRefs(), IDS.format(1) + "t = x[...]\nout[...] = t * 2\nout[:3] = t[ids]", SHARED, "aliased"),
    *(
        (AsColumns(), FILL + f"s[...] = {value}" + USE, LANES, why)
        for value, why in [
            (f"s[...] + {TOP}", None),
            ("jnp.maximum(s[...], x[...].sum(1)[:, None]) * 2", None),
            (f"jnp.concatenate([(s[...] + {TOP})[:, :2]] * 2, 1)", None),
            (f"jnp.tile((s[...] + {TOP})[:, :1], (1, 4))", None),
            (f"(s[...] + {TOP}).reshape(4, 2, 2).reshape(4, 4)", None),
            (f"lax.bitcast_convert_type(lax.bitcast_convert_type(s[...] + {TOP}, jnp.int32) | 1, jnp.float32)", None),
            ("s[...] + x[...]", "no scratch"),
            ("s[...] + x[...].max(0, keepdims=True)", "no scratch"),
            ("s[...] + x[...].max(1)", "no scratch"),
            (f"(s[...] + {TOP}).T", "no scratch"),
            (f"lax.reshape(s[...] + {TOP}, (4, 4), (1, 0))", "no scratch"),
            (f"jnp.concatenate([s[...][:, :2], (s[...] + {TOP})[:, :2]], 1)", "no scratch"),
            (f"(s[...] + {TOP}).reshape(2, 8).reshape(4, 4)", "no scratch"),
            ("lax.broadcast_in_dim(x[...].max(1), (4, 4), (1,))", "no scratch"),
            ("loop(0, 2, lambda n, t: t + x[...], s[...])", "no scratch"),
            (f"jnp.broadcast_to(s[0], (4, 4)) + {TOP}", "no scratch"),
        ]
    ),
    (AsColumns(), FILL + f"s[:, :2] = (s[...] + {TOP})[:, :2]" + USE, LANES, "no scratch"),
    (AsColumns(), FILL + "put(s, ..., x[...] > 0)" + USE, LANES, "no scratch"),
    (AsColumns(), FILL + f"s[...] += {TOP}\ns[0] = x[0]" + USE, LANES, "no scratch"),
    (AsColumns(), FILL + f"s[...] += {TOP}\nt[...] = x[...] * 2" + USE + " + t[...]", LANES | {"scratch": {"s": (4, 4), "t": (4, 4)}}),
    (AsColumns(), FILL + f"s[...] += {TOP}\nout[...] = s[...] * x[...] + x[0].max(keepdims=True)[None] * s[...].T", LANES),
    (AsColumns(), FILL + f"s[:2] = (s[...] + {TOP})[:2]" + USE, LANES, "no scratch"),
)  # fmt: skip
def test_values_that_need_not_be_made(op, text, layout, why):
    assert_verdict(op, text, layout, why)


ROWS = {"grid": (3,), "x": [(6, 4)], "out": [(6, 4), (2, 4), "i0"]}
LOOKUP = {"grid": (3,), "table": [4, -1, 2], "x": [(6, 4)], "out": [(3, 4), (1, 4), "i0"]}
BLOCKS = {"grid": (2, 2), "x": [(8, 4), (4, 4), lambda i, j: (1 - i, 0)], "out": [(4, 8), (2, 4), "ij"]}
take = lambda window: f"out[...] = x[{window}]"


@cases(
    (Narrow(0, 0), take("ds(2 * i, 2)"), ROWS),
    (Narrow(0, 0), take("ds(4 - 2 * i, 2)") + " * x[ds(4 - 2 * i, 2), :1]", ROWS),
    (Narrow(0, 0), "each(0, 2, lambda n: out.at[n].set(x[2 * i + 1] * n))", ROWS),
    (Narrow(0, 1), "out[...] = x[:2, ds(i, 1)] + jnp.zeros((2, 4))", ROWS),
    (Narrow(0, 0), take("ds(2 * j, 2)"), BLOCKS),
    (Narrow(1, 0), "out[ds(2 * i, 2)] = x[:2] * i", ROWS | {"out": [(6, 4)]}),
    (Narrow(1, 0), "out[0] = x[table[i]]", LOOKUP),
    (Narrow(1, 0), "out[0] = x[y[i]]", {"y": [integers(3)]} | {k: v for k, v in LOOKUP.items() if k != "table"}, "cannot compute"),
    (Narrow(2, 0), "out[0] = x[table[i] + y[0]]", {"y": [integers(3)]} | LOOKUP, "cannot compute"),
    (Narrow(1, 0), "table[i] = 1\nout[0] = x[table[i]]", LOOKUP, "cannot compute"),
    (Narrow(1, 0), "out[0] = x[ds(table[i], 2)].sum(0)", LOOKUP, "more than a row"),
    (Narrow(1, 0), "out[0] = x[table[i]]", LOOKUP | {"x": [(6, 4), (3, 4), lambda *_: (1, 0)]}, "more than a row"),
    (Narrow(2, 0), "out[table[i]] = x[0]", LOOKUP | {"out": [(6, 4)]}, "more than a row"),
    (Narrow(1, 0), "out[0] = x[i]", LOOKUP | {"x": [(6, 4), (3, 4), lambda i, t: (t[i], 0)]}, "data places the block"),
    (Narrow(0, 0), take("ds(2 * j, 2)"), BLOCKS | {"x": [(8, 4), (4, 4), lambda i, j: (i - 1, 0)]}, "places the block"),
    (Narrow(0, 0), take("ds(2 * j, 2)"), BLOCKS | {"x": [(8, 4), (4, 4), lambda i, j: (i + 1, 0)]}, "places the block"),
    (Narrow(0, 0), take("ds(i, 2)"), ROWS, "may overlap"),
    (Narrow(0, 0), take("ds(2 * i + 2, 2)"), ROWS, "may overlap"),
    (Narrow(0, 0), take("ds(2 * i - 2, 2)"), ROWS, "may overlap"),
    (Narrow(0, 0), take("ds(2 * i, 2)"), ROWS | {"x": [(7, 4)]}, "span two blocks"),
    (Narrow(0, 0), take("ds(2 * j, 2)"), BLOCKS | {"x": [(7, 4), (4, 4), "i0"]}, "span two blocks"),
    (Narrow(0, 0), take("ds(0 * i, 2, 2)"), ROWS, "cannot compute"),
    (Narrow(0, 0), take(":2"), ROWS, "cannot compute"),
    (Narrow(0, 0), take("ds(x[2 * i, 0].astype(int), 2)"), ROWS, "cannot compute"),
    (Narrow(0, 0), take("ds(2 * i, 2)") + " + x[ds(4 - 2 * i, 2)]", ROWS, "different windows"),
    (Narrow(0, 0), take("ds(2 * i, 2)") + " + x[2 * i]", ROWS, "different windows"),
    (Narrow(0, 0), take("ds(2 * i, 2)") + " + x[...].sum()", ROWS, "all of the block|cannot compute"),
    (Narrow(0, 0), "pltpu.sync_copy(x.at[ds(2 * i, 2)], out)", ROWS, "a copy"),
    (Narrow(0, 0), take("ds(2 * i, 2)"), ROWS | {"x": [(6, 4), IN_HBM]}, "no plain blocks"),
    (Narrow(0, 0), take("ds(2 * i, 2)"), ROWS | {"x": [(6, 4), (pl.Element(6), pl.Element(4)), "00"]}, "no plain blocks"),
    (Narrow(0, 0), "x[ds(2 * i, 2)] *= 2\n" + take("ds(2 * i, 2)"), ROWS, "updates an input"),
    (Narrow(0, 0), take("ds(2 * i, 2)"), ROWS | {"aliases": {0: 0}}, "updates an input"),
    (Narrow(1, 0), "out[ds(2 * i, 2)] = x[:2]", ROWS | {"out": [(6, 4)], "aliases": {0: 0}}, "updates an input"),
    (Narrow(0, 2), take("ds(2 * i, 2)"), ROWS, "no such block"),
    (Narrow(0, 0), take("ds(2 * i, 2)"), ROWS | {"grid": (Data(3),)}, "more than a row"),
)  # fmt: skip
def test_a_window_as_a_block(op, text, layout, why):
    assert_verdict(op, text, layout, why)


@pytest.mark.parametrize(
    "text, layout, kinds",
    [
        ("out[...] = loop(0, 4, lambda n, t: t + x[n], x[...] * 0)", WHOLE, [Kind.REDUCTION]),
        ("each(0, 4, lambda n: out.at[n].set(x[n]))", WHOLE, [Kind.PARALLEL]),
        (f"@pl.when(i != 1)\ndef _():\n    each(0, 4, {ROW})", STEPS, [Kind.PARALLEL] * 2),
        ("each(0, 2, lambda n: each(0, 2, lambda m: out.at[2 * n + m].set(x[m])))", WHOLE, [Kind.PARALLEL] * 2),
        ("out[...] = loop(0, 4, lambda n, t: t * t + x[n], x[...])", WHOLE, []),
        ("out[...] = loop(0, 4, lambda n, t: t + x[n], loop(0, 2, lambda n, t: t + 1, x[...]))", WHOLE, []),
    ],
)  # fmt: skip
def test_the_plain_form_lifts_a_loop_only_if_its_turns_can_be_shared_out(text, layout, kinds):
    plain = in_plain_form(program(text, **layout).calls[0], lifts=True)
    assert [order.kind for order in axes_of(plain)] == kinds
