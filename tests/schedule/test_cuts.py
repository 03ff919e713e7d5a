"""The operations that cut or merge steps, with a kernel on either side of each condition."""

# ruff: noqa: E501 (the bodies of kernels)
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from schedule.support import assert_verdict, cases
from written import Data, halves, program

from torch_pallas.ir.operands import inlined_body
from torch_pallas.layouts.tpu.optimize.batching import Batch
from torch_pallas.schedule import (
    Merge,
    Owners,
    PartialSums,
    Reorder,
    Separate,
    Split,
    Stage,
    Tile,
    TileFolds,
    TileReduction,
)
from torch_pallas.schedule.stages import without_repeats

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
ELEMENTS = pl.Element(4), pl.Element(2)
SUM = {"grid": (2, 4), "x": [(8, 8), (4, 2), "ij"], "out": [(8, 1), (4, 1), "i0"]}
KEPT = SUM | {"scratch": {"s": (4, 1)}}
MAP = {"grid": (4,), "x": [(8, 4), (2, 4), "i0"], "out": [(8, 4), (2, 4), "i0"]}
WHOLE = {"x": [(4, 4)], "out": [(4, 4)]}
S, M = "x[...].sum(1, keepdims=True)", "x[...].max(1, keepdims=True)"
START = "when(j == 0, lambda: out.set(jnp.ones_like(out)))\n"
add = lambda term: START + f"out[...] += {term}"
IN_SCRATCH = START.replace("out", "s") + f"s[...] += {S}\nwhen(j == 3, lambda: out.set(s[...] * 2))"
TRIPLE = {"grid": (2, 2, 2), "x": [(2, 2, 2), (1, 1, 1), "ijk"], "scratch": {"s": (1, 1, 1)}, "out": [(2, 2, 2), (1, 1, 1), "ijk"]}  # fmt: skip
RUNNING = "when({0} == 0, lambda: s.set(x[...]))\ns[...] = s[...] * 2 + x[...]\nout[...] = s[...]"


@cases(
    (Reorder((1, 0, 2)), RUNNING.format("k"), TRIPLE),
    (Reorder((0, 2, 1)), RUNNING.format("k"), TRIPLE, "come between"),
    (Reorder((2, 1, 0)), RUNNING.format("j + k"), TRIPLE, "change places"),
    (Reorder((1, 0, 2)), RUNNING.format("j + k"), TRIPLE, "come between"),
    (Reorder((1, 0)), add(S), SUM | {"grid": (Data(2), 4)}),
    (Reorder((1, 0)), "out[...] = x[...] + 1", {"grid": (2, 2), "x": [(4, 4), IN_HBM], "out": [(4, 4), IN_HBM], "aliases": {0: 0}}, "aliased input"),
    (Split(1, 2), add(f"{S} * pl.num_programs(1) + j"), SUM),
    (Split(1, 2), add(f"{S} * pl.num_programs(0)"), SUM | {"grid": (Data(2), 4)}),
    (Split(0, 2), add(S), SUM | {"grid": (Data(2), 4)}, "known multiple"),
    (Merge(0, 2), "out[...] = x[...] * i", MAP),
    (Merge(0, 2), "out[...] = x[...]\nwhen(i < 2, lambda: out.set(x[...] * 3))\nout[...] += 1", MAP),
    (Merge(0, 2), "out[...] = x[...]\nwhen(i < 3, lambda: out.set(x[...] * 3))\nout[...] += 1", MAP, "different branches"),
    (Merge(0, 2), "out[...] = x[...]\nwhen(table[0] < i, lambda: out.set(x[...] * 3))\nout[...] += 1", MAP | {"table": [1]}, "different branches"),
    (Merge(0, 2), "out[...] = x[...]\nwhen(table[0] > 0, lambda: when(i < 3, lambda: out.set(x[...] * 3)))", MAP | {"table": [1]}, "different branches"),
    (Merge(0, 2), "out[...] = x[...]\nwhen(i < 2, lambda: out.set(x[...] * 3))\nwhen(i < 3, lambda: out.set(out[...] * 5))\nout[...] += 1", MAP, "different branches"),
    (Merge(0, 2), "out[...] = x[...]\nwhen(x[...].sum() > 0, lambda: out.set(x[...] * 3))\nout[...] += 1", MAP, "one piece"),
    (Merge(0, 2), "out[...] = x[...]\nwhen(table[0] > 0, lambda: when(i < 2, lambda: out.set(x[...] * 3)))", MAP | {"table": [1]}, "different branches"),
    (Merge(0, 2), "out[...] = x[...] * (i + 0.5) + jnp.maximum(i, 2)", MAP),
    (Merge(0, 2), "out[...] = x[...]", MAP | {"x": [(8, 4), (pl.Element(2), pl.Element(4)), "i0"]}, "side by side"),
    (Merge(0, 2), "out[...] = x[...]", MAP | {"x": [(8, 16), (2, 4), "ii"]}, "side by side"),
    (Merge(0, 2), "out[...] = x[...]", MAP | {"x": [(8, 4), pl.BlockSpec((2, 4), lambda i: (i, 0), memory_space=pltpu.SMEM)]}, "side by side"),
    (Merge(0, 2), "out[...] = x[...] * y[0, 0]", {"y": [(4, 2, 4), (None, 2, 4), "i00"]} | MAP, "lacks the dimension"),
    (Merge(0, 2), "out[...] = x[...]", {"grid": (4,), "x": [(4, 4), (None, 4), "i0"], "out": [(4, 4), (None, 4), "i0"]}, "no ref has"),
    (Merge(0, 3), "out[...] = out2[...] = x[...]", MAP | {"out2": [(12, 4), (2, 4), "i0"]}, "would be short"),
    (Merge(0, 3), "when(i == 0, lambda: out2.set(jnp.ones_like(out2)))\nout[...] = x[...]", MAP | {"out2": [(1, 4)]}, "would be short"),
    (Merge(0, 3), "out[...] = x[...] * lax.broadcasted_iota(jnp.int32, (7, 4), 0) + i", {"grid": (6,), "x": [(42, 4), (7, 4), "i0"], "out": [(42, 4), (7, 4), "i0"]}),
    (Merge(0, 2), "out[...] = x[...] + table[i]", MAP | {"table": [1, 2, 3, 4]}, "more than a mask"),
    (Merge(0, 2), "out[...] = x[...] + jnp.full((1, 4), i)", MAP, "more than a mask"),
    (Merge(0, 2), "out[...] = x[...] + (jnp.arange(4) * i)", MAP, "more than a mask"),
    (Merge(0, 3), "out[...] = x[...] + lax.broadcasted_iota(jnp.int32, (2, 4), 0) + 8 * i", MAP),
    (Merge(0, 2), "out[...] = x[...] + lax.broadcasted_iota(jnp.int32, (3, 4), 0) * i", {"grid": (4,), "x": [(12, 4), (3, 4), "i0"], "out": [(12, 4), (3, 4), "i0"]}),
    (Merge(0, 2), "pl.run_scoped(lambda t: (t.set(y[...] * 2), out.set(x[...] + t[...])) and None, pltpu.VMEM((1, 4), jnp.float32))", {"y": [(1, 4)]} | MAP, "mixes"),
    (Merge(0, 2), "out[...] = x[...]", MAP | {"grid": (Data(4),)}, "data decides"),
    (Merge(0, 2), "s[...] = x[...]\nout[...] = s[...]", MAP | {"scratch": {"s": (2, 4)}}),
    (Merge(0, 2), "out[...] = x[...] * y[...]", {"y": [(4, 2, 4), (None, 2, 4), "i00"]} | MAP),
    (Merge(0, 33), "out[...] = x[...] * y[...]", {"y": [(4, 2, 4), (None, 2, 4), "i00"]} | MAP, "too many"),
    (Merge(1, 3), add(S), SUM, "would be short"),
    (Merge(1, 3), "out[...] = x[...]\nwhen(j == 3, lambda: out2.set(jnp.ones_like(out2)))", SUM | {"out": [(8, 8), (4, 2), "ij"], "out2": SUM["out"]}, "would be short"),
    (Merge(1, 2), add("(x[...].sum(1)[None].T * 3 / 2)"), SUM),
    (Merge(1, 2), add(f"stop(-{S}) + x[...].sum(1).reshape(4, 1)"), SUM),
    (Merge(1, 2), add("(x[...] @ x[...].T).sum(1, keepdims=True)"), SUM),
    (Merge(1, 2), add("x[...].astype(jnp.bfloat16).astype(jnp.float32).sum(1, keepdims=True)"), SUM),
    (Merge(1, 2), add(f"{S}.astype(int).astype(float)"), SUM, "`convert_element_type` takes"),
    (Merge(1, 2), add("(x[...] @ x[...].T).max(1, keepdims=True)"), SUM, "`reduce_max` takes"),
    (Merge(1, 2), add(f"2 / {S}"), SUM, "`div` takes"),
    (Merge(1, 2), add(f"{S} * {S}"), SUM, "`mul` takes"),
    (Merge(1, 2), add(f"jnp.eye(4) @ {S}"), SUM, "`dot_general` takes"),
    (Merge(1, 2), START + f"out[...] = jnp.maximum(out[...], -{M})", SUM, "`neg` takes"),
    (Merge(1, 2), add("x[...].astype(jnp.float16).sum(1, jnp.float16, keepdims=True)"), SUM, "overflow"),
    (Merge(1, 2), add(f"loop(0, 2, lambda n, t: t * 2, {S})"), SUM, "a loop takes"),
    (Batch(0, 2), "out[...] = x[...] - x[...].max() * i", MAP),
    (Batch(0, 3), "out[...] = x[...] - x[...].max()", MAP),
    (Batch(0, 2), "out[...] = x[...]\nwhen(i < 3, lambda: out.set(x[...] * 3))", MAP, "differ in a branch"),
    (Tile(0, 0, 1), "out[...] = x[...] * 2", MAP),
    (Tile(0, 1, 3), "out[...] = x[...] * lax.broadcasted_iota(jnp.int32, (2, 4), 1)", MAP),
    (Tile(0, 0, 2), "out[...] = jnp.take_along_axis(x[...], (x[...] > 0).astype(int), 1)", WHOLE),
    (Tile(0, 0, 2), "out[...] = x[...][:, jnp.arange(4) // 2]", WHOLE, "mixes"),
    (Tile(0, 0, 2), "pl.run_scoped(lambda t: (t.set(x[...] * 2), out.set(t[...])) and None, pltpu.VMEM((4, 4), jnp.float32))", WHOLE),
    (Tile(1, 0, 2), "out[...] += 1", WHOLE | {"aliases": {0: 0}}),
    (Tile(1, 0, 2), "out[...] = x[...] + 1", WHOLE | {"aliases": {0: 0}}),
    (Tile(0, 0, 2), "out[...] = x[...]", WHOLE | {"x": [(4, 4), IN_HBM]}, "mixes"),
    (Tile(0, 0, 2), "out[...] = x[...]", WHOLE | {"x": [(4, 4), (pl.Element(4), pl.Element(4)), lambda: (0, 0)]}, "mixes"),
    (Tile(1, 0, 2), "out[...] = x[...] * table[...][:, None]", WHOLE | {"table": [1, 2, 3, 4]}, "mixes"),
    (Tile(1, 0, 2), "out[...] = x[:4] + 1", {"grid": (2,), "x": [(6, 4)], "out": [(6, 4), (4, 4), "i0"], "aliases": {0: 0}}, "mixes"),
    (Tile(0, 0, 2), "out[...] = x[...]\nout2[...] = jnp.ones((2, 3))", WHOLE | {"out2": [(2, 3)]}, "mixes"),
    (Tile(0, 0, 3), "out[...] = x[:, :4] * 2", {"grid": (2,), "x": [(4, 4)], "out": [(8, 4), (4, 4), "i0"]}, "two blocks"),
    (Tile(1, 0, 2), "out[...] = x[...] + 1", {"grid": (2,), "x": [(8, 4), (4, 4), "i0"], "out": [(4, 4), (4, 4), "00"]}),
    (Tile(2, 1, 2), "out[...] = y[...] + 1", {"grid": (2,), "x": [(6, 4), (3, 4), "i0"], "y": [(4, 4)], "out": [(6, 4), (4, 4), "i0"], "aliases": {0: 0}}),
    (Tile(1, 1, 2), "out[...] = x[...].sum(0) + jnp.ones((4, 4))", {"grid": (2,), "x": [(6, 4), (2, 4), "i0"], "out": [(6, 4), (4, 4), "i0"], "aliases": {0: 0}}, "mixes"),
    (Tile(0, 1, 2), "out[...] = x[jnp.arange(4) // 2]", WHOLE),
    (Tile(0, 1, 2), "out[...] = x[...][jnp.arange(4) // 2]", WHOLE, "mixes"),
    (Tile(0, 0, 2), "pl.debug_print('a')\nout[...] = x[...]", WHOLE, "mixes"),
)  # fmt: skip
def test_the_order_and_size_of_steps(op, text, layout, why):
    assert_verdict(op, text, layout, why)


DEEP = SUM | {"grid": (2, 2), "x": [(8, 8), (4, 4), "ij"]}
COLUMN = {"x": [(4, 4)], "out": [(4, 1)]}
PEAK = """\
when(j == 0, lambda: s.set(jnp.full_like(s, -jnp.inf)), lambda: out.set(jnp.zeros_like(out)))
t = where(lax.broadcasted_iota(jnp.int32, (4, 4), 1) < 2, -jnp.inf, x[...])
old = s[...]
s[...] = top = jnp.maximum(old, t.max(1, keepdims=True))
out[...] = out[...] * exp(old - top) + exp({}).sum(1, keepdims=True)"""


@cases(
    (TileReduction(0, 1, 2), add(f"{S} * (j + 1)"), DEEP),
    (TileReduction(0, 1, 2), add(S), DEEP | {"x": [(8, 8), (4, 4), lambda i, j: (i, 1 - j)]}),
    (TileReduction(0, 1, 2), add(S), DEEP | {"x": [(8, 12), (4, 4), "ij"]}),
    (TileReduction(0, 1, 2), add(S), DEEP | {"x": [(8, 8), (4, 4), lambda i, j: (i, j - 1)]}),
    (TileReduction(1, 1, 2), add(S), DEEP | {"table": [-1, 0], "x": [(8, 8), (4, 4), lambda i, j, t: (i, t[j])]}),
    (TileReduction(0, 1, 2), add(S), DEEP | {"x": [(8, 9), (pl.Element(4), pl.Element(4)), lambda i, j: (4 * i, 5 * j)]}),
    (TileReduction(0, 1, 2), add("x[:4].sum(1, keepdims=True)"), DEEP | {"x": [(8, 4), IN_HBM]}),
    (TileReduction(0, 1, 2), add(S) + "\nwhen(j == 1, lambda: when(i == 1, lambda: out.set(out[...] * 2)))", DEEP),
    (TileReduction(0, 1, 2), PEAK.format("t - top"), DEEP | {"scratch": {"s": (4, 1)}}),
    (TileReduction(0, 1, 2), PEAK.format("t + -top"), DEEP | {"scratch": {"s": (4, 1)}}, "more than a subtraction"),
    (TileReduction(0, 1, 2), PEAK.format("-top - -t"), DEEP | {"scratch": {"s": (4, 1)}}, "more than a subtraction"),

    (TileReduction(0, 1, 2), add(S), DEEP | {"x": [(8, 8), (4, 4), lambda i, j: (i, 0)]}),

    (TileReduction(0, 1, 2), add(f"{S} * lax.cond(j == 0, lambda: 2.0, lambda: 3.0)"), DEEP),
    (TileReduction(0, 1, 3), add(S), DEEP, "would be short"),
    (TileReduction(0, 1, 2), add(S), DEEP | {"grid": (2, Data(2))}, "no last axis"),
    (TileReduction(0, 1, 2), f"out[...] += {S}", COLUMN, "no last axis"),
    (TileReduction(0, 1, 2), START + f"out[...] = (out[...] + {S}).astype(out.dtype)", DEEP | {"out": [halves(8, 1), (4, 1), "i0"]}, "narrow float"),
    (TileReduction(0, 1, 2), "out[...] = x[...] * 2", MAP | {"aliases": {0: 0}}, "earlier piece"),
    (TileFolds(0, 1, 2), f"out[...] = {S} * {M}", COLUMN),
    (TileFolds(0, 1, 2), "out[...] = -(-x[...] ** 2).max(1, keepdims=True) + i", {"grid": (2,), "x": [(8, 4), (4, 4), "i0"], "out": [(8, 1), (4, 1), "i0"]}),
    (TileFolds(0, 1, 2), f"out[...] = {S}\nout2[...] = x[...] * jnp.arange(4)", COLUMN | {"out2": [(4, 4)]}),
    (TileFolds(0, 1, 2), f"out[...] = (x[...] - {M}).sum(1, keepdims=True)", COLUMN, "only all the pieces"),
    (TileFolds(0, 1, 2), "out[...] = jnp.ones((4, 1))\nout[...] = (x[...] * out[...]).sum(1, keepdims=True)", COLUMN, "only all the pieces"),
    (TileFolds(0, 1, 2), f"when(True & (y[0] < 9), lambda: out.set({S}))", {"x": [(4, 4)], "y": [(1,)], "out": [(4, 1)]}, "inside a branch"),
    (TileFolds(0, 1, 2), "t, by = lax.cond(y[0] > 0, lambda: (x[...] * 2, y[0]), lambda: (x[...], -y[0]))\nout[...] = t.sum(1, keepdims=True) * by", {"x": [(4, 4)], "y": [(1,)], "out": [(4, 1)]}, "inside a branch"),
    (TileFolds(0, 1, 2), "t = x[...].astype(jnp.bfloat16)\nout[...] = (t @ t.T)[:, :1].astype(out.dtype)", COLUMN, "narrow float"),
    (PartialSums(1, 2, 2), IN_SCRATCH, KEPT),
    (PartialSums(1, 2, 1), IN_SCRATCH, KEPT),
    (PartialSums(1, 3, 1), add(S) + f"\ns[...] = {M}\nwhen(j == 3, lambda: out.set(out[...] * s[...]))", KEPT),
    (PartialSums(1, 2, 2), add(S) + f"\ns[...] = {M}\nwhen(j == 3, lambda: out.set(out[...] * s[...]))", KEPT, "last step"),
    (PartialSums(1, 2, 2), add(S) + "\nout2[...] = x[...] * 2\nwhen(j == 3, lambda: out.set(out[...] * out2[:, :1]))", SUM | {"out2": SUM["x"]}),
    (PartialSums(1, 2, 2), add(S) + "\nout2[...] = x[...] * 2", SUM | {"out2": SUM["x"]}),
    (PartialSums(1, 3, 1), add(S) + "\nout2[0] = x[0] * 2", {"y": SUM["x"]} | SUM | {"out2": SUM["x"], "aliases": {0: 1}}),
    (PartialSums(1, 2, 2), add(S) + "\nout2[0] = x[0] * 2", {"y": SUM["x"]} | SUM | {"out2": SUM["x"], "aliases": {0: 1}}),
    (PartialSums(1, 2, 2), f"out[...] += {S}", {"y": [(12, 1)]} | SUM | {"out": [(12, 1), (4, 1), "i0"], "aliases": {0: 0}}),
    (PartialSums(1, 3, 1), f"out[...] += {S}", {"y": [(12, 1)]} | SUM | {"out": [(12, 1), (4, 1), "i0"], "aliases": {0: 0}}, "one for each index"),
    (PartialSums(1, 3, 1), f"out[...] += {S}", {"y": [(8, 2)]} | SUM | {"out": [(8, 2), (4, 1), lambda i, j: (i, j % 2)], "aliases": {0: 0}}, "one for each index"),
    (PartialSums(1, 2, 2), "x[...] *= 2\n" + add(S), {"y": [(4,)]} | SUM, "writes to an input"),
    (PartialSums(1, 2, 2), add(S) + "\nwhen(j == 3, lambda: out.set(out[...] * 2))", SUM),
    (PartialSums(1, 2, 1), "when(j + k == 0, lambda: s.set(x[...]))\ns[...] += x[...]\nwhen(j + k == 2, lambda: out.set(s[...]))", TRIPLE | {"out": [(2, 1, 1), (1, 1, 1), "i00"]}),
    (PartialSums(1, 2, 2), add(S), SUM | {"grid": (Data(2), 4)}, "data decides"),
    (PartialSums(0, 2, 2), "out[...] += x[0]", {"grid": (4,), "y": [(4,)], "x": MAP["x"], "out": [(4,), IN_HBM], "aliases": {0: 0}}, "no plain blocks"),
    (PartialSums(0, 2, 2), "out[...] += x[0]", {"grid": (4,), "y": [(4,)], "x": MAP["x"], "out": [(4,), (pl.Element(4),), "0"], "aliases": {0: 0}}, "no plain blocks"),
    (PartialSums(1, 3, 1), add(S) + "\nout2[...] = x[...]", SUM | {"out2": [(8, 8), ELEMENTS, lambda i, j: (4 * i, 2 * j)]}, "output overlap"),
    (PartialSums(1, 3, 1), add(S), SUM | {"x": [(8, 8), ELEMENTS, lambda i, j: (4 * i, j)]}),
)  # fmt: skip
def test_reductions_in_pieces(op, text, layout, why):
    assert_verdict(op, text, layout, why)


PRODUCTS = {"grid": (2, 3), "x": [(4, 4), (2, 4), "i0"], "y": [(6, 4), (2, 4), "j0"], "out": [(4, 4), (2, 4), "i0"]}  # fmt: skip


@pytest.mark.parametrize(
    "value, layout, why",
    [
        ("x[...] @ y[...].T", PRODUCTS, None),
        ("(y[...] @ x[...].T).T * j", PRODUCTS, None),
        ("x[...] @ x[...].T", PRODUCTS, None),
        ("x[:, :2] + j", PRODUCTS, None),
        ("jnp.ones((2, 2))", PRODUCTS, None),
        ("x[...] @ y[...].T * table[j]", PRODUCTS | {"table": [3, 1, 2]}, None),
        ("x[0, :2]", PRODUCTS, "no matrix"),
        ("out[:, :2]", PRODUCTS, "that the kernel writes"),
        ("s[...]", PRODUCTS | {"scratch": {"s": (2, 2)}}, "an output or a scratch"),
        ("out2[...]", PRODUCTS | {"out2": [(2, 2)]}, "an output or a scratch"),
        ("x[...] @ y[...].T", PRODUCTS | {"grid": (2, Data(3))}, "data decides"),
        ("x[...] @ y[...].T", PRODUCTS | {"grid": (2, 1), "aliases": {0: 0}}, "earlier step"),
    ],
)
def test_a_value_in_an_earlier_kernel(value, layout, why):
    text = START + f"out[...] += sin({value}) @ y[...]"
    names = [eqn.primitive.name for eqn in inlined_body(program(text, **layout).calls[0]).eqns]
    assert_verdict(Stage(names.index("sin")), text, layout, why)


def test_an_array_that_two_kernels_stage_is_made_once():
    text = START + "out[...] += sin(x[...] @ y[...].T) @ y[...]"
    one = program(text, **PRODUCTS)
    position = [eqn.primitive.name for eqn in inlined_body(one.calls[0]).eqns].index("sin")
    thrice = one.retrace(lambda x, y: [*one(x, y), *one(x, y), *one(x * 2, y)])
    staged = thrice.repair_calls(Stage(position).rewrite)
    assert (len(staged.calls), len(without_repeats(staged).calls)) == (6, 5)


BOTH = MAP | {"out2": MAP["out"], "scratch": {"s": (2, 4)}}
BY_TABLE = {"grid": (4,), "table": [2, 0, 2, -1], "y": [(4, 4), IN_HBM], "x": [(4, 4), (1, 4), "i0"], "aliases": {1: 0}}  # fmt: skip
chosen = lambda index, block=(1, 4): BY_TABLE | {"out": [(4, 4), block, index]}
UPDATE = "out[...] = out[...] * 2 + x[...] * i"


@cases(
    (Separate(0), "s[...] = x[...] * 2\nout[...] = s[...]\nout2[...] = x[...] + i", BOTH),
    (Separate(1), "s[...] = x[...] * 2\nout[...] = s[...]\nout2[...] = x[...] + i", BOTH),
    (Separate(0), "s[...] = x[...] * 2\nout[...] = out2[...] = s[...]", BOTH, "same written ref"),
    (Separate(0), "out[...] = x[...]\nout2[...] = out[...]", BOTH, "same written ref"),
    (Separate(0), "out[...] = x[...]", BOTH, "same written ref"),
    (Separate(1), "out[...] = x[...]", BOTH, "same written ref"),
    (Separate(0), "out[...] = x[...]", MAP, "one output"),
    (Owners(0), UPDATE, chosen(lambda i, t: (t[i], 0))),
    (Owners(0), UPDATE, chosen(lambda i, t: (t[3 - i] // 2 + pl.num_programs(0) - 4, 0))),
    (Owners(0), UPDATE, chosen(lambda i, t: (t[i], 0)) | {"grid": (Data(4),)}, "static grid"),
    (Owners(0), UPDATE, chosen(lambda i, t: (t[i], 0), (pl.Element(1), pl.Element(4))), "no plain blocks"),
    (Owners(0), UPDATE, chosen(lambda i, t: (t[...].sum() % 4, 0)), "more than entries"),
    (Owners(1), UPDATE, chosen("i0"), "no steps share"),
    (Owners(0), "table[0] = 1\n" + UPDATE, chosen(lambda i, t: (t[i], 0)), "another ref too"),
)  # fmt: skip
def test_outputs_apart(op, text, layout, why):
    assert_verdict(op, text, layout, why)


@pytest.mark.parametrize("op, kept", [(Owners(0), False), (Split(0, 2), True), (PartialSums(0, 2, 2), False)])
def test_fusion_of_inputs_is_asked_for_only_while_the_inputs_stay(op, kept):
    layout = chosen(lambda i, t: (t[i], 0)) | {
        "params": pltpu.CompilerParams(allow_input_fusion=[False, True])
    }
    new = assert_verdict(op, "out[...] += x[...]", layout)
    assert bool(getattr(new.compiler_params, "allow_input_fusion", None)) == kept
