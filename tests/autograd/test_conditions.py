"""Kernels on either side of each condition under which a derived backward takes a short cut, or gives up."""

# ruff: noqa: E501 (the bodies of kernels)
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from autograd.test_differences import SQUARE, assert_backward_is_right, changes, primal_of, rows, softmax
from eager import Eager, drawn, floats
from jax.experimental import pallas as pl
from written import SCOPE, Data, halves, program

from torch_pallas import autograd
from torch_pallas.autograd.body.dependence import repeating
from torch_pallas.autograd.body.nodes import walk
from torch_pallas.autograd.derived import Form, Underivable, derivation, derive
from torch_pallas.autograd.derived.from_call import read_kernel
from torch_pallas.autograd.derived.settling import settled
from torch_pallas.targets import TARGETS

IN_HBM = pl.BlockSpec(memory_space=pl.ANY)
SAFE = "where(top == -jnp.inf, 0, top)"


@pytest.mark.parametrize(
    "changed, is_settled",
    [
        ({"weights": f"exp(x[...] - {SAFE})", "fade": f"exp(old - {SAFE})"}, True),
        ({"weights": "exp(x[...] - where(jnp.isfinite(top), top, 0))"}, True),
        ({"weights": "exp(x[...] - jnp.concatenate([top] * 3, 1))"}, True),
        ({"weights": "exp(x[...].T - top.T).T"}, True),
        ({"top": "jnp.maximum(old[:, 0], x[...].max(1))[:, None]"}, True),
        ({"top": "jnp.maximum(old.T, x[...].T.max(0, keepdims=True)).T"}, True),
        ({"weights": "exp(x[...] - top * jnp.log(jnp.float32(2.0)) / jnp.log(jnp.float32(2.0)))"}, True),
        ({"weights": "exp(x[...] - where(top == 1, 0, top))"}, False),
        ({"weights": "exp(x[...] - where(top == -jnp.inf, 1, top))"}, False),
        ({"weights": "exp(x[...] - where(top == -jnp.inf, top, 0))"}, False),
        ({"weights": "exp(x[...] - where(old == -jnp.inf, 0, top))"}, False),
        ({"weights": "exp(x[...] - where(-top == -jnp.inf, 0, top))"}, False),
        ({"weights": "exp(x[...] - top) * (x[...] == top)"}, False),
        ({"weights": "exp(x[...] - top / jnp.inf)"}, False),
        ({"top": "jnp.maximum(old * 2, x[...].max(1)[:, None])"}, False),
        ({"top": "jnp.maximum(old, jnp.maximum(old, x[...].max(1)[:, None]))"}, False),
        ({"top": "jnp.maximum(old, x[...].max(1)[:, None])\ntop = jnp.maximum(old, x[:, :1])"}, True),
        ({"kept": "top\njnp.maximum(old, x[:, :1]) + 1\nmass[...] += exp(jnp.maximum(old, x[:, :1]) - top)"}, False),
        ({"kept": "top\nmass[jnp.arange(3) // 2] = mass[...]"}, False),
        ({"kept": "top\nmass[...] += mass[2 - jnp.arange(3)]"}, False),
        ({"kept": "top\nout[...] = total[...] / mass[...]"}, False),
    ],
    ids=lambda x: ", ".join(x.values()) if isinstance(x, dict) else None,
)  # fmt: skip
def test_spellings_of_a_running_maximum(changed, is_settled):
    assert bool(settled(primal_of(forward := softmax(**changed)))) == is_settled
    if is_settled:
        assert_backward_is_right(forward)


@pytest.mark.parametrize(
    "changed",
    [
        {"kept": "top\nmass[:2] *= 2"},
        {"kept": "top\nmass[0] = x[0, :1] ** 2 + 1"},
        {"kept": "top\ntotal[:, :1] = jnp.zeros((3, 1))"},
        {"kept": "top\ntotal[:, :1] = y[:, :1]"},
        {"kept": "top\nstore(total, ..., y[...], x[...] > 0)"},
        {"kept": "top\nstore(total, ..., total[...] * 2, x[...] > 0)"},
        {"kept": "top\nadd_to(mass, ..., exp(x[:, :1] - top))"},
        {"kept": "top\nadd_to(mass, ..., exp(x[:, :1] - old))"},
        {"kept": "top\nadd_to(peak, ..., top * 0.5)"},
        {"kept": "top\nwhen(j == 1, lambda: peak.set(top + 1))"},
        {"kept": "top\nwhen(j == 1, lambda: mass.set(mass[...] + 1))"},
        {"kept": "top\nwhen(j == 1, lambda: peak.set(jnp.full((3, 1), -9.0)))"},
        {"kept": "top\nwhen(x[0, 0] > 0, lambda: mass.set(mass[...] * exp(top - old)))"},
        {"kept": "top\neach(0, 2, lambda n: mass.set(mass[...] + exp(x[:, ds(n, 1)] - top)))"},
        {"kept": "top\neach(0, 2, lambda n: peak.set(jnp.maximum(peak[...], y[:, ds(n, 1)])))"},
        {"kept": "top\nwhen(j == 1, lambda: total.set(total[...] + mass[...] * top))"},
        {"kept": "top + 0 * x[:, :1]"},
        {"kept": "where(j == 1, old, top)"},
        {"kept": "top.astype(int).astype(top.dtype)"},
        {"fade": "-exp(old - top)"},
        {"fade": "exp(old - top) * 2"},
        {"fade": "exp(old - top) * y[:, :1] ** 2"},
        {"fade": "exp(old - top + y[:, :1])"},
        {"fade": "(exp(old - top) + exp(old - top))"},
        {"fade": "(exp(old - top) * jnp.ones((3, 2))).sum(1, keepdims=True)"},
        {"fade": "(exp(old - top) @ jnp.full((1, 1), 2.0))"},
        {"fade": "where(y[:, :1] > 0, exp(old - top), 2 * exp(old - top))"},
        {"fade": "where(y[:, :1] > 0, exp(old - top), 0)"},
        {"fade": "1 / exp(top - old)"},
        {"fade": "exp(old - top) ** 2"},
        {"weights": "exp(x[...] - top) * where(x[...] > 0, 0.0, 1.0) + where(x[...] > 0, 2.0, 0.0)"},
        {"weights": "exp(x[...] - 2 * top / 2)"},
        {"weights": "exp(x[...] - 1 / top)"},
        {"weights": "exp(x[...] - top) + 0 / (2 + x[...])"},
        {"weights": "exp(x[...] - top.T)"},
        {"weights": "exp(x[...] - jnp.concatenate([top, top, old], 1))"},
        {"weights": "exp(x[...] - top[::-1])"},
        {"finish": "total[...]"},
        {"finish": "total[...] / mass[...] + peak[...]"},
        {"finish": "total[...] / (mass[...] + 0.5)"},
        {"finish": "total[...] / mass[...].T"},
        {"finish": "total[...] * exp(peak[...])"},
        {"finish": "total[...] / (mass[...] + 0.5)", "top": "jnp.maximum(stop(old), x[...].max(1)[:, None])"},
        {"finish": "total[...] / (mass[...] + 0.5)", "top": "jnp.maximum(x[...].max(1)[:, None], old)"},
        {"finish": "total[...] / (mass[...] + 0.5)", "top": "jnp.maximum(jnp.maximum(old, x[:, :1]), x[:, 1:2])"},
        {"finish": "total[...] / (mass[...] + 0.5)", "start": "jnp.full((3, 1), 0.7)"},
        {"start": "y[:, :1]", "mass": 1.0},
        {"mass": 1.0},
    ],
    ids=lambda x: ", ".join(map(str, x.values())),
)  # fmt: skip
def test_whatever_is_done_with_a_running_maximum_has_its_gradient(changed):
    assert_backward_is_right(softmax(**changed))


ONLINE = """\
@pl.when(j == 0)
def _():
    {start}
old = peak[...]
top = jnp.maximum(old, x[...].max(1, keepdims=True))
peak[...], mass[...] = top, mass[...] * exp(old - top) + exp(x[...] - top).sum(1, keepdims=True)
when(j == 2, lambda: out.set(peak[...] + jnp.log(mass[...])))"""


@pytest.mark.parametrize(
    "start, is_lean",
    [
        ("peak[...], mass[...] = y[...], jnp.ones((3, 1))", True),
        ("peak[...], mass[...], spare[...] = y[...], exp(y[...]), y[...]", True),
        ("peak[...] = y[...]; mass[...] = exp(peak[...])", False),
        ("peak[...], mass[:2], mass[2] = y[...], y[:2] ** 2, y[2] ** 2", False),
        ("peak[...] = y[...]; peak[...] = 2 * y[...]; mass[...] = jnp.ones((3, 1))", False),
    ],
)
def test_a_start_is_made_an_update_only_where_it_just_sets_the_totals(start, is_lean):
    scratch = dict.fromkeys(("peak", "mass", "spare"), (3, 1))
    forward = program(
        ONLINE.format(start=start), (1, 3), scratch, x=((3, 9), (3, 3), "ij"), y=[(3, 1)], out=[(3, 1)]
    )
    saved = assert_backward_is_right(forward).calls[0].outputs[1:]
    assert all(np.prod(operand.shape) == 3 for operand in saved) == is_lean


@pytest.mark.parametrize(
    "text",
    [
        "out[...] = x[...]\nadd_to(out, (jnp.arange(4) // 2,), sin(x[...]))",
        "out[...] = x[...] * 0\neach(0, 2, lambda n: add_to(out, ds(2 * n, 2), sin(x[:2] * n)))",
        "out[...] = jnp.ones((4, 4))\neach(0, 4, lambda n: add_to(out, n, sin(x[n])))\nout[...] *= x[...]",
        "out[...] = loop(0, 4, lambda n, c: c + take(x, n, y[...] > 0) ** 2, y[...] + jnp.zeros((4, 4)))",
        "out[...] = loop(0, 4, lambda n, c: lax.cond(y[n] > 0, lambda: c * x[n], lambda: c), y[...] + jnp.zeros((4, 4)))",
        "out[...] = loop(0, 4, lambda n, c: c + sin(x[n]), x[...] ** 2)",
        "out[...] = loop(0, 4, lambda n, c: c + sin(x[n, :2]).sum(), y[...] + jnp.zeros((4, 4)))",
        "out[...] = sin(x[...])\nstore(out, ..., x[...] ** 2, x[...] > 0)\nout[...] *= out[...]",
        "out[...] = sin(x[...])\nstore(out, ..., x[...] ** 2, x[...] > 0)\nout[...] *= y[...]",
        "out[...] = jnp.full((4, 4), y[0])\nadd_to(out, ..., sin(x[...]))\nout[...] *= x[...]",
        "out[...] = jnp.full((4, 4), 2.0)\nadd_to(out, ..., sin(x[...]))\nout[...] *= x[...]",
        "at = jnp.arange(4) // 2\nout[...] = x[...]\nt = out[at]\nadd_to(out, (at,), sin(t))\nout[...] *= out[...]",
        "out[...] = x[...]\neach(0, 2, lambda n: out.at[n].set(out[0] * out[1] + y[n]))",
        "out[...] = x[...]\nadd_to(out, 1, x[0] * x[1])",
        "out[...] = sin(x[...])\nout[0] = out[1]\nout[2] = out[2]",
        "out[...] = sin(x[...])\nout[0] = out[1] + x[0]\nout[2] = out[2] + x[0, 0]",
        "out[...] = sin(x[...])\nt = out[...]\nout[0] = x[1]\nout[...] = t + x[...]",
        "t = sin(x[...])\nout[...] = sum(t[n % 4 :: 2].sum(0) * n for n in range(9)) + t",
        "t = sin(x[...])\nout[...] = sum(t[n % 3, 1:].sum() * t[n % 4] for n in range(9)) + t",
        "t = sin(x[...])\nout[...] = loop(0, 3, lambda n, c: c * lax.dynamic_slice(t, (2 * n, 1), (2, 4)).sum(), t)",
        "t = x[...] > 0\nout[...] = loop(0, 3, lambda n, c: c * sin(c) * lax.dynamic_slice(t, (n, 0), (1, 4)), x[...])",
        "out[...] = lax.dynamic_slice(sin(x[...]), ((x[0, 0] > 0) + 0, 0), (1, 4)) * x[...]",
        "out[...] = lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, sin(s[1])), (1, x[...]))[1]",
        "out[...] = lax.while_loop(lambda s: s[0] < 5, lambda s: (s[0] + 2, sin(s[1])), (0, x[...]))[1]",
        "out[...] = x[...] * (x[...].astype(int) @ jnp.ones((4, 4), int) + 1)",
        "out[...] = x.at[1:][-1] * x.at[:3][jnp.int32(-1) * (x[0, 0] < 9)] + x[...]",
        "out[...] = x[...] * 0\neach(0, 4, lambda n: out.at[n].set(x[n] * x[3 - n]))",
        "out[...] = x[...] * 0\neach(0, 4, lambda n: when(n != 2, lambda: out.at[n].set(sin(x[n]))))",
        "out[...] = x[...] * 0\neach(0, 2, lambda n: out.at[:2].set(out[:2] + sin(x[ds(n, 2, 2)])))",
        "out[...] = x[...] * 0\neach(0, 2, lambda n: out.at[:2].set(out[:2] + sin(x[ds(n, 2)])))",
        "out[...] = x[...] * 0\neach(0, 4, lambda n: out.at[n].set(sin(x[(y[n] > 0) + 0])))",
        "out[...] = loop(0, 4, lambda n, c: c + sin(x[n // 2]), y[...] + jnp.zeros((4, 4)))",
        "out[...] = loop(0, 2, lambda n, c: c + sin(x[n, ds(0, 2, 2)]).sum(), y[...] + jnp.zeros((4, 4)))",
    ],
)  # fmt: skip
def test_the_backward_of_a_body(text):
    assert_backward_is_right(program(text, x=[(4, 4)], y=[(4,)], out=[(4, 4)]))


@pytest.mark.parametrize(
    "text, kinds",
    [
        ("out[...] = out[...] + x[...]", ["add"]),
        ("out[0] = x[0] + out[0]", ["add"]),
        ("out[0] = out[1] + x[0]", ["store"]),
        ("out[...] = x[...] + x[...]", ["store"]),
        ("out[...] = out[...] + x[0, 0]", ["store"]),
        ("at = jnp.arange(4) // 2\nout[at] = out[at] + x[...]", ["store"]),
        ("t = out[0]\nout[1] = x[0]\nout[0] = t + x[0]", ["store", "store"]),
    ],
)
def test_which_stores_are_additions(text, kinds):
    kernel = read_kernel(program(text, **SQUARE).calls[0], Form())
    assert [op.kind for op in walk(kernel.ops) if op.kind in ("store", "add")] == kinds


@pytest.mark.parametrize(
    "index, repeats",
    [
        ("m, n", False),
        ("3 - m, 2 * n", False),
        ("0, 4 * m + n", False),
        ("0, m * -5 + n + 20", False),
        ("0, 3 * m + n", True),
        ("m, m + n", True),
        ("m, 0 * n", True),
        ("m // 2, n", True),
        ("m * (x[0, 0] > 9), n", True),
    ],
)
def test_of_the_stores_to_one_element_only_the_last_has_a_gradient(index, repeats):
    text = f"n, m = jnp.arange(4)[None], jnp.arange(4)[:, None]\nout[...] = jnp.zeros((4, 24))\nout[{index}] = sin(x[...])"
    forward = program(text, x=[(4, 4)], out=[(4, 24)])
    assert bool(repeating(read_kernel(forward.calls[0], Form()).ops)) == repeats
    assert_backward_is_right(forward)


element = lambda size, index, padding=(0, 0): ((size, 3), (pl.Element(2, padding), pl.Element(3)), index)
STATE = (
    "when(j == 0, lambda: s.set(jnp.ones((2, 3))))\ns[...] = sin(s[...] * y[...]) + x[...]\nout[...] = s[...]"
)
ACROSS = "when(j == 0, lambda: out.set(jnp.zeros((2, 3))))\nout[...] += sin(x[...] * y[...])"
TWO = {"x": rows(6), "y": rows(8, "j0"), "out": rows(6)}
GRIDS = {
    "windows that start in padding": ("out[...] = jnp.nan_to_num(x[...]) ** 2", (3,), {"x": element(5, lambda i: (2 * i, 0), (1, 0)), "out": rows(6)}),
    "windows that overlap and end in padding": ("out[...] = sin(jnp.nan_to_num(x[...]))", (4,), {"x": element(3, lambda i: (i, 0), (1, 1)), "out": rows(8)}),
    "an output that starts in padding": ("out[...] = sin(x[...]) * y[0, 0]", (3,), {"x": rows(6), "y": [(1, 1)], "out": element(5, lambda i: (2 * i, 0), (1, 0))}),
    "windows from a table": ("out[...] = sin(x[...])", (3,), {"table": [3, 0, 2], "x": element(5, lambda i, t: (t[i], 0)), "out": rows(6, lambda i, t: (i, 0))}),
    "an output that is written in a loop of unknown length": ("each(0, 1 + (x[0, 0] > -9), lambda n: out.set(sin(x[...] * (n + 1))))", (2,), {"x": rows(4), "out": rows(4)}),
    "an output whose rows are written at a stride": ("out[ds(0, 2, 2)] = sin(x[...])\nout[ds(1, 2, 2)] = x[...]\nout[ds(0, 2, 2)] = x[...] ** 2", (2,), {"x": rows(4), "out": rows(8, height=4)}),
    "a sum whose start repeats a row": ("when(j == 0, lambda: out.at[jnp.arange(4) // 2].set(jnp.concatenate([x[...], sin(x[...])])))\nout[...] += sin(x[...] * y[...])", (3, 4), TWO),
    "a sum that starts again": (ACROSS.replace("j == 0", "j % 2 == 0"), (3, 4), TWO),
    "a band with blocks that no step takes": (ACROSS, (3, 3), TWO),
    "a band of vectors": (ACROSS, (3, 4), TWO | {"y": ((12,), (3,), "j")}),
    "a band that is gathered from": (ACROSS.replace("y[...]", "y[jnp.arange(2) * 0]"), (3, 4), TWO),
    "a state that is read at a moving row": ("when(j == 0, lambda: s.set(x[...]))\nout[...] = sin(s[j % 2] * y[...])", (3, 4), TWO | {"out": ((6, 12), (2, 3), "ij"), "scratch": {"s": (2, 3)}}),
    "an input that only the other branch reads": ("lax.cond(j <= i, lambda: out.set(sin(x[...])), lambda: out.set(sin(y[...])))", (3, 4), TWO | {"out": ((6, 12), (2, 3), "ij")}),
    "an input behind a branch on data": ("out[...] = x[...]\nwhen(x[0, 0] > 0, lambda: out.set(sin(y[...])))", (3, 4), TWO | {"out": ((6, 12), (2, 3), "ij")}),
    "an input behind a branch on a sum": ("out[...] = x[...]\nwhen((jnp.arange(3) * j).sum() > 2, lambda: out.set(sin(y[...])))", (3, 4), TWO | {"out": ((6, 12), (2, 3), "ij")}),
    "an input behind a switch": ("lax.switch(j, [lambda: out.set(x[...]), lambda: out.set(sin(y[...])), lambda: out.set(y[...] ** 2)])", (3, 4), TWO | {"out": ((6, 12), (2, 3), "ij")}),
    "an input that is written": ("x[...] = sin(x[...])\nout[...] = x[...] * y[...]", (3, 4), TWO | {"out": ((6, 12), (2, 3), "ij")}),
    "stores that overlap by a row": ("out[:3] = sin(jnp.concatenate([x[...], x[:1]]))\nout[1:] = jnp.concatenate([x[...], x[:1]]) ** 2", (2,), {"x": rows(4), "out": rows(8, height=4)}),
    "one row stored twice, by a negative index": ("out[0] = x[0]\nout[1] = sin(x[1])\nout[i * 0 - 1] = x[0] ** 2", (2,), {"x": rows(4), "out": rows(4)}),
    "rows stored in loops whose length is the step": ("each(0, 2, lambda n: out.at[n].set(x[n]))\neach(0, i, lambda n: out.at[n].set(sin(x[n])))", (3,), {"x": rows(6), "out": rows(6)}),
    "an aliased sum": ("add_to(out, ..., sin(y[...]))\nwhen(j == 3, lambda: out.set(sin(out[...])))", (3, 4), TWO | {"aliases": {0: 0}}),
    "an aliased output that is written in part": ("out[0] = sin(y[0])", (3, 1), TWO | {"aliases": {0: 0}}),
    "a block at the smaller index": ("out[...] = x[...]\nwhen(j <= i, lambda: out.set(sin(y[...] * x[...])))", (3, 4), TWO | {"y": rows(6, lambda i, j: (jnp.minimum(i, j), 0)), "out": ((6, 12), (2, 3), "ij")}),
    "a table along an axis whose size is data": ("out[...] = sin(x[...])", (Data(2),), {"table": [1, 0, 9], "x": rows(4, lambda i, t: (t[i], 0)), "out": rows(4, lambda i, t: (i, 0))}),
    "a reversed axis whose size is data": ("out[...] = sin(x[...] * y[...])", (Data(2), 1), {"x": rows(4, lambda i, j: (1 - i, 0)), "y": rows(8), "out": rows(4)}),
    "a padded input that is written": ("x[...] += y[...]\nout[...] = jnp.nan_to_num(x[...])", (3, 4), TWO | {"x": element(5, lambda i, j: (2 * i, 0), (1, 0))}),
    "a later block that is read unwritten, in vain": ("when(i + j == 0, lambda: out.set(x[...]))\nout[...] *= x[...]\nout[1 - jnp.arange(2)] = sin(y[...])", (3, 4), TWO),
    "a scratch that is never written, and read in vain": ("out[...] = sin(x[...])\nwhen(j == 0, lambda: out.set(x[...] * s[...]))", (3, 4), TWO | {"scratch": {"s": (2, 3)}}),
    "repeated rows in a loop over what it writes": ("out[...] = x[...]\neach(0, 2, lambda n: out.at[jnp.arange(2) // 2].set(sin(out[...])))", (3,), {"x": rows(6), "out": rows(6)}),
    "a grid whose size is data": (ACROSS + " * pl.num_programs(1)", (3, Data(3)), TWO),
}  # fmt: skip


@pytest.mark.parametrize("target", [None, "v5e", "sm90"])
@pytest.mark.parametrize("name", GRIDS)
def test_the_backward_of_a_grid(name, target):
    text, grid, operands = GRIDS[name]
    assert_backward_is_right(program(text, grid, **operands), target)


LONG = {"x": rows(8), "y": rows(24, "j0"), "out": rows(8), "scratch": {"s": (2, 3)}}


@pytest.mark.parametrize(
    "text, changed, has_stripes",
    [
        (STATE, {}, True),
        (STATE + "\nout2[...] = jnp.ones((2, 3), int)", {"out2": (jax.ShapeDtypeStruct((8, 3), np.int32), (2, 3), "i0")}, True),
        (STATE, {"x": rows(10)}, True),
        (STATE, {"x": element(8, lambda i, j: (i, 0))}, True),
        (STATE, {"x": rows(8, lambda i, j: (i // 2 + i % 2, 0))}, True),
        (STATE, {"out": rows(8, lambda i, j: ((3 * i) % 4, 0))}, False),
        (STATE, {"aliases": {0: 0}}, False),
        ("y[...] *= 1\n" + STATE, {"y": ((24, 12), (2, 3), "ji")}, False),
    ],
    ids=range(8),
)  # fmt: skip
def test_stripes_cut_only_an_axis_that_runs_along_every_output(text, changed, has_stripes, monkeypatch):
    monkeypatch.setattr(derivation, "_SMALL", 1)
    whole = program(text, (4, 12), **LONG | changed)
    backward = assert_backward_is_right(whole.retrace(lambda *args: whole(*args)[:1]))
    assert (backward.calls[-1].grid[0] < 4) == has_stripes


@pytest.mark.parametrize(
    "text, layout, why",
    [
        ("out[...] = x.at[jnp.arange(4)][...] + x.at[jnp.arange(4)][0]", {}, "arrays of indices made"),
        ("out[...] = x.at[0][jnp.arange(4)] + x[...]", {}, "indexes a view with arrays"),
        ("pltpu.sync_copy(x.reshape(2, 8).reshape(4, 4), out)", {"x": [(4, 4), IN_HBM]}, "ref in HBM"),
        ("pltpu.prng_seed(1)\nout[...] = loop(0, 2, lambda n, c: c * pltpu.prng_random_bits((4, 4)), x[...])", {}, "inside a loop"),
        ("out[...] = x[...]", {"grid": (Data(2),)}, "no operand bounds"),
        ("out[...] = x[...]", {"grid": (0,)}, "it is empty"),
        ("out[...] = x[...]", {"y": [(0, 4)]}, "it is empty"),
        ("out[...] = x[...]", {"grid": (2,), "x": [(8, 4), (4, 4), lambda i: (pl.program_id(0), 0)]}, "asks for `program_id`"),
    ],
    ids=range(8),
)  # fmt: skip
def test_what_has_no_derived_backward_is_named(text, layout, why):
    (call,) = program(text, **{"x": [(4, 4)], "y": [(1,)]} | layout | {"out": [(4, 4)]}).calls
    with pytest.raises(Underivable, match=why):
        derive(call, (False,) * call.dynamic_sizes + (True, False), Form())


def test_a_cast_is_undone_only_where_it_comes_back_to_its_own_type():
    text = "when(j == 0, lambda: out.set(jnp.zeros_like(out)))\nout[...] += x[...] @ y[...].astype(jnp.float32).T"
    layout = {"x": rows(4), "y": (halves(4, 3), (2, 3), "j0"), "out": ((4, 2), (2, 2), "i0")}
    forward = program(text, (2, 2), **layout)
    (x, y), (weights,) = drawn(forward.in_avals), drawn(forward.out_avals, 1)
    grad_x, grad_y = Eager()(autograd.pullback(forward, (True, True), (True,), None), x, y, weights)
    np.testing.assert_allclose(grad_x, weights @ y.astype(np.float32).reshape(2, 2, 3).sum(0), 1e-5)
    np.testing.assert_allclose(grad_y.astype(np.float32), np.tile(weights.T @ x, (2, 1)), 1e-2)


def test_the_tangent_of_a_function_with_a_custom_vjp(monkeypatch):
    square = jax.custom_vjp(jnp.square)
    square.defvjp(lambda x: (x * x, x), lambda x, grad: (2 * x * grad,))
    monkeypatch.setitem(SCOPE, "square", square)
    forward = program("out[...] = square(sin(x[...]))", **SQUARE)
    args, direction = drawn(forward.in_avals), drawn(forward.in_avals, 1)
    found = Eager(in_doubles=True)(autograd.pushforward(forward, (True,)), *args, *direction)
    np.testing.assert_allclose(found[-1], changes(forward, args, direction)[0], 1e-5, 1e-6)


@pytest.mark.parametrize(
    "text, grid, axes, size",
    [
        ("y[...] += x[...]\nout[...] = y[...]", (), (0, None), 2),
        ("out[...] = x[...] * y[...] * pl.num_programs(0)", (Data(2),), (None, 0), 2),
        ("out[...] = x[...] * y[...]", (), (0, 0), 0),
    ],
)
def test_a_batch(text, grid, axes, size):
    forward = program(text, grid, x=[(2, 3)], y=[(2, 3)], out=[(2, 3)])
    args = drawn([floats(2, 3) if axis is None else floats(size, 2, 3) for axis in axes])
    members = ([x if axis is None else x[n] for x, axis in zip(args, axes)] for n in range(size))
    expected = np.reshape([Eager()(forward, *each) for each in members], (size, 2, 3))
    np.testing.assert_allclose(Eager()(autograd.batched(forward, axes, size), *args)[0], expected)


@pytest.mark.parametrize("target", ["cpu", "v5e", "sm90"])
@pytest.mark.parametrize(
    "text, changed",
    [
        (ACROSS, {}),
        (ACROSS, {"x": rows(5), "out": rows(5)}),
        (ACROSS, {"y": element(5, lambda i, j: (j, 0))}),
        (ACROSS, {"table": [1, 0, 1, 3], "x": [(6, 3), (2, 3), lambda i, j, t: (i, 0)], "y": rows(8, lambda i, j, t: (t[j], 0)), "out": [(6, 3), (2, 3), lambda i, j, t: (i, 0)]}),
        (STATE, {"scratch": {"s": (2, 3)}}),
        ("out[...] = loop(0, 2, lambda n, c: sin(c * y[n]), x[...] * y[...])", {"out": ((6, 12), (2, 3), "ij")}),
    ],
    ids=range(6),
)  # fmt: skip
def test_bfloat16_inputs_get_the_float32_gradients_rounded(text, changed, target):
    def gradients(typed, text):
        layout = TWO | changed
        layout |= {name: [typed(*layout[name][0]), *layout[name][1:]] for name in "xy"}
        forward = program(text, (3, 4), **layout)
        args = [x.astype(jnp.bfloat16) for x in drawn(forward.in_avals)]
        backward = autograd.pullback(forward, (True, True), (True,), TARGETS[target])
        return Eager()(backward, *args, *drawn(forward.out_avals, 1))

    widened = re.sub(r"\b([xy]\[(\.\.\.|n)\])", r"\1.astype(jnp.float32)", text)
    for found, expected in zip(gradients(halves, widened), gradients(floats, text), strict=True):
        assert found.dtype == jnp.bfloat16
        np.testing.assert_allclose(found.astype(np.float32), expected, 1e-2, 1e-2 * abs(expected).max())
